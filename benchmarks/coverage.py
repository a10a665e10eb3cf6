"""How often the saving's 95% interval covers the truth, and an adaptive sweep's regret and GPU time.

The first table is on the simulated V100, whose truth is known. The second sets the interval beside Welch's on the runs
that remain once outliers are set aside. Its real repeats need pace/a100-activity.csv under SWEEPCTL_DATA.
"""

import csv
import functools
import itertools
import random
import statistics
import sys
from collections import defaultdict

from benchmarks.common import DATA, show
from orchestrator.answers.effects import effect
from orchestrator.answers.intervals import ratio_interval
from orchestrator.answers.points import points_of
from orchestrator.answers.quantities import ENERGY
from orchestrator.records import Run
from tests.support.simulated import answer_of, known_plan, regret_pct, timed_runs_of, true_energy_j

RECORDING = DATA / "pace/a100-activity.csv"
TRUE_J = {None: 100.0} | {900 + 100 * i: 80.0 + 2 * i for i in range(8)}
"""The made-up sweep to which noise is added: energy by clock."""
SWEEPS_PER_SEED = 4
REPEATS = (3, 5)
NEIGHBOURS = 4
"""A recorded point's truth is read from a line through this many clocks on each side of it, without the point."""


def adaptive_row(seeds):
    _, full_s = timed_runs_of(known_plan("grid"), 0)
    plan = known_plan("adaptive")
    regrets = []
    times_s = []
    covered = 0
    for seed in range(seeds):
        runs, took_s = timed_runs_of(plan, seed)
        answer = answer_of(runs, plan.spec)
        mhz = answer["setting"]["graphics_mhz"]
        low, high = answer["energy_saving_ci_pct"]
        regrets.append(regret_pct(mhz))
        times_s.append(took_s)
        if answer["confirmed"] and low <= 100 * (1 - true_energy_j(mhz) / true_energy_j(None)) <= high:
            covered += 1
    return {
        "seeds": seeds,
        "mean regret %": statistics.fmean(regrets),
        "worst %": max(regrets),
        "within 1%": sum(regret <= 1 for regret in regrets),
        "most GPU time": f"1/{full_s / max(times_s):.0f}",
        "coverage %": 100 * covered / seeds,
    }


def summaries_of(energies_j):
    """From each clock's repeats."""
    runs = [
        Run(graphics_mhz=mhz, baseline=mhz is None, energy_j=energy_j, time_s=1.0)
        for mhz, repeats in energies_j.items()
        for energy_j in repeats
    ]
    return {summary.point.setting.graphics_mhz: summary for summary in points_of(runs)}


def coverage_row(noise, repeats, pairs):
    """`pairs` gives a point, its baseline and the true ratio of their energies."""
    ours = []
    trimmed = []
    for point, baseline, true_ratio in pairs:
        low_pct, high_pct = effect(point, baseline).saving.interval_pct
        ours.append(low_pct <= 100 * (1 - true_ratio) <= high_pct)
        low, high = ratio_interval(point.values(ENERGY), baseline.values(ENERGY))
        trimmed.append(low <= true_ratio <= high)
    row = {"noise": noise, "repeats": repeats, "intervals": len(ours)}
    return row | {"sweepctl %": 100 * statistics.fmean(ours), "trimmed first %": 100 * statistics.fmean(trimmed)}


def noisy_pairs(draw_error, repeats, sweeps):
    for _ in range(sweeps):
        points = summaries_of({mhz: [j * (1 + draw_error()) for _ in range(repeats)] for mhz, j in TRUE_J.items()})
        baseline = points.pop(None)
        yield from ((point, baseline, TRUE_J[mhz] / TRUE_J[None]) for mhz, point in points.items())


def recorded_energies():
    """By program, then by clock."""
    programs = defaultdict(lambda: defaultdict(list))
    with RECORDING.open() as file:
        for row in csv.DictReader(file):
            programs[row["workload"]][int(row["graphics_mhz"])].append(float(row["energy_j"]))
    return programs


def smoothed(energies_j):
    """The truth at each clock that has enough neighbours."""
    clocks = sorted(energies_j)
    true_j = {}
    for i in range(NEIGHBOURS, len(clocks) - NEIGHBOURS):
        around = [*clocks[i - NEIGHBOURS : i], *clocks[i + 1 : i + 1 + NEIGHBOURS]]
        slope, level = statistics.linear_regression(around, [statistics.fmean(energies_j[mhz]) for mhz in around])
        true_j[clocks[i]] = level + slope * clocks[i]
    return true_j


def recorded_errors(energies_j):
    """For each clock of one program, the share by which each repeat is off the truth."""
    return [[energy_j / true_j - 1 for energy_j in energies_j[mhz]] for mhz, true_j in smoothed(energies_j).items()]


def resampled_pairs(programs, repeats, sweeps, rng):
    """Sweeps whose errors are drawn one by one from those of a recorded program."""
    for energies_j in programs.values():
        errors = [error for point in recorded_errors(energies_j) for error in point]
        yield from noisy_pairs(functools.partial(rng.choice, errors), repeats, sweeps // len(programs))


def recorded_pairs(programs):
    """Every two clocks of a program, with their repeats as they were measured."""
    for energies_j in programs.values():
        points = summaries_of(energies_j)
        true_j = smoothed(energies_j)
        for low, high in itertools.combinations(true_j, 2):
            yield points[low], points[high], true_j[low] / true_j[high]


def error_correlation(energies_j):
    """Between two repeats of the same clock. An interval from repeats takes it to be zero."""
    pairs = [pair for point in recorded_errors(energies_j) for pair in itertools.permutations(point, 2)]
    return statistics.correlation(*zip(*pairs, strict=True))


def interval_rows(programs, sweeps):
    rng = random.Random(0)
    rows = [
        coverage_row(f"normal, {spread:.0%}", n, noisy_pairs(functools.partial(rng.gauss, 0, spread), n, sweeps))
        for spread in (0.01, 0.08)
        for n in REPEATS
    ]
    if programs:
        rows += [coverage_row("A100, resampled", n, resampled_pairs(programs, n, sweeps, rng)) for n in REPEATS]
        rows.append(coverage_row("A100, as recorded", 3, recorded_pairs(programs)))
    return rows


def program_rows(programs):
    return [
        {"program": name, "correlation": error_correlation(energies_j)}
        | coverage_row("as recorded", 3, recorded_pairs({name: energies_j}))
        for name, energies_j in programs.items()
    ]


def main(seeds):
    show("Adaptive search against the full study", [adaptive_row(seeds)])
    programs = recorded_energies() if RECORDING.exists() else {}
    show("Coverage of the saving's 95% interval", interval_rows(programs, SWEEPS_PER_SEED * seeds))
    if programs:
        show("The A100's programs, and how far their repeats err together", program_rows(programs))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 500)

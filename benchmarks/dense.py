"""On a dense grid, the coverage and width of intervals from the curve, beside those from each point's own repeats.

A recording has no known truth, so there are three tests. The first two need pace/a100-activity.csv under SWEEPCTL_DATA.

- Shifted: a smooth curve through a program's 61 clocks is the truth. The recorded errors are moved along it, each
  clock's three together and in their order, so whatever they share stays.
- Held out: the sweep is every other clock as recorded, and the truth is the smooth curve through the rest. That truth
  is itself noisy, so this understates coverage.
- Simulated: every clock of the V100, whose curve has corners that no parabola follows.
"""

import csv
import statistics
import sys
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from scipy.interpolate import make_lsq_spline

from benchmarks.common import DATA, show
from orchestrator.analysis.curve import along_curves
from orchestrator.analysis.effects import change
from orchestrator.analysis.quantities import ENERGY, TIME
from orchestrator.analysis.summary import summarise
from orchestrator.records import Run
from tests.support.simulated import known_plan, runs_of, true_energy_j

RECORDING = DATA / "pace/a100-activity.csv"
COLUMNS = {ENERGY: "energy_j", TIME: "time_s"}
PIECES = 4
"""Of the cubic spline that stands for the truth."""


class Program(NamedTuple):
    clocks: np.ndarray
    values: dict[str, np.ndarray]
    """For energy and for time, a row of repeats for each clock."""


class Outcome(NamedTuple):
    covered: bool
    width_pct: float


def recorded_programs(path=RECORDING):
    rows = defaultdict(lambda: defaultdict(list))
    with path.open() as file:
        for row in csv.DictReader(file):
            rows[row["workload"]][int(row["graphics_mhz"])].append(row)
    programs = {}
    for program, by_clock in rows.items():
        clocks = sorted(by_clock)
        values = {n: [[float(row[column]) for row in by_clock[mhz]] for mhz in clocks] for n, column in COLUMNS.items()}
        programs[program] = Program(np.array(clocks), {name: np.array(table) for name, table in values.items()})
    return programs


def smooth_curve(clocks, repeats):
    knots = np.pad(np.linspace(clocks[0], clocks[-1], PIECES + 1), 3, mode="edge")
    spline = make_lsq_spline(clocks, np.log(repeats.mean(axis=1)), knots)
    return lambda at: np.exp(spline(at))


def runs_from(clocks, values):
    """As an import has them, with the top clock as the baseline."""
    return [
        Run(graphics_mhz=int(mhz), baseline=bool(mhz == clocks[-1]), energy_j=float(energy_j), time_s=float(time_s))
        for mhz, energies_j, times_s in zip(clocks, values[ENERGY], values[TIME], strict=True)
        for energy_j, time_s in zip(energies_j, times_s, strict=True)
    ]


def truth_from(clocks, curves):
    return {name: dict(zip(clocks.tolist(), curve(clocks), strict=True)) for name, curve in curves.items()}


def shifted(program, step=1):
    curves = {name: smooth_curve(program.clocks, repeats) for name, repeats in program.values.items()}
    truths = {name: curve(program.clocks)[:, None] for name, curve in curves.items()}
    for by in range(0, len(program.clocks), step):
        values = {name: true * np.roll(program.values[name] / true, by, axis=0) for name, true in truths.items()}
        yield runs_from(program.clocks, values), truth_from(program.clocks, curves)


def held_out(program):
    for swept, rest in ((slice(2, -1, 2), slice(1, None, 2)), (slice(1, -1, 2), slice(0, None, 2))):
        curves = {name: smooth_curve(program.clocks[rest], repeats[rest]) for name, repeats in program.values.items()}
        values = {name: repeats[swept] for name, repeats in program.values.items()}
        yield runs_from(program.clocks[swept], values), truth_from(program.clocks[swept], curves)


def simulated(seeds):
    plan = known_plan("grid")
    truth = {mhz: true_energy_j(mhz) for mhz in (None, *(setting.graphics_mhz for setting in plan.settings))}
    return ((runs_of(plan, seed), {ENERGY: truth}) for seed in range(seeds))


def outcomes(summaries, name, truth):
    baseline = next(summary for summary in summaries if summary.baseline)
    for summary in summaries:
        if interval_pct := change(summary, baseline, name).interval_pct:
            true_ratio = truth[summary.point.setting.graphics_mhz] / truth[baseline.point.setting.graphics_mhz]
            low, high = interval_pct
            yield Outcome(low <= 100 * (true_ratio - 1) <= high, high - low)


def rows_of(test, sweeps):
    """Each sweep is its runs, and the truth by quantity and clock."""
    found = defaultdict(lambda: defaultdict(list))
    for runs, truths in sweeps:
        own = summarise(runs)
        for method, summaries in (("curve", along_curves(own)), ("repeats", own)):
            for name, truth in truths.items():
                found[name][method] += outcomes(summaries, name, truth)
    rows = []
    for name, methods in found.items():
        row = {"test": test, "of": COLUMNS[name], "intervals": len(methods["curve"])}
        for method, every in methods.items():
            row[f"{method}: covers %"] = 100 * statistics.fmean(outcome.covered for outcome in every)
            row[f"{method}: width"] = statistics.median(outcome.width_pct for outcome in every)
        rows.append(row)
    return rows


def main(seeds):
    programs = recorded_programs() if RECORDING.exists() else {}
    rows = []
    for test, sweeps_of in (("shifted", shifted), ("held out", held_out)):
        rows += rows_of(test, (sweep for program in programs.values() for sweep in sweeps_of(program)))
    show(
        "95% intervals against the baseline; widths are medians, in points",
        rows + rows_of("simulated", simulated(seeds)),
    )
    if programs:
        show("Shifted, by program", [row for name, one in programs.items() for row in rows_of(name, shifted(one))])


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20)

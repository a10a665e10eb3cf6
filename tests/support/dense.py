"""Dense sweeps whose truth is known or can be estimated, and how often their intervals cover it."""

import csv
import statistics
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from scipy.interpolate import make_lsq_spline

from orchestrator.answers.curve import along_curves
from orchestrator.answers.effects import change
from orchestrator.answers.points import points_of
from orchestrator.answers.quantities import ENERGY, TIME
from orchestrator.records import Run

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


def recorded_programs(path):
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
        own = points_of(runs)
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

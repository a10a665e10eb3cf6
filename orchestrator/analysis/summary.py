"""Repeats gathered into points, with outliers set aside."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from orchestrator.analysis import finite
from orchestrator.analysis.intervals import relative_half_width, relative_variance
from orchestrator.analysis.quantities import ENERGY, TIME, Quantities, mean_quantities, number, quantities_of
from orchestrator.knobs import Knob, every_knob
from orchestrator.records import Point, Run, Setting, params_key

OUTLIER_FLOOR = 0.08
"""A run this close to its point's median is never an outlier."""
OUTLIER_DEVIATIONS = 6
DEVIATIONS_PER_MEDIAN_GAP = 1.48
"""For normal noise, the standard deviation over the median absolute deviation."""
FEWEST_TO_OUTVOTE = 3


@dataclass(eq=False)
class Summary:
    """One point's usable runs. A repeated row of a replayed table counts once.

    Means leave the outliers out. Intervals keep them, because the runs that remain understate the noise.
    """

    point: Point
    baseline: bool
    runs: list[Run] = field(default_factory=list)
    outliers: list[Run] = field(default_factory=list)

    @cached_property
    def each(self) -> list[Quantities]:
        return [quantities_of(run) for run in self.runs]

    @cached_property
    def mean(self) -> Quantities:
        return mean_quantities(self.each)

    def mean_of(self, name: str) -> float | None:
        return number(self.mean, name)

    def values(self, name: str) -> list[float]:
        return [value for run in self.each if (value := number(run, name)) is not None]

    def outlying_values(self, name: str) -> list[float]:
        return [value for run in self.outliers if (value := number(quantities_of(run), name)) is not None]

    def half_width(self, name: str) -> float | None:
        """From the mean to the farther end of the interval of all runs."""
        values = self.values(name) + self.outlying_values(name)
        share = relative_half_width(values)
        mean = self.mean_of(name)
        if share is None or mean is None:
            return None
        centre = finite.mean(values)
        return finite.finite_or_none(share * abs(centre) + abs(centre - mean))

    def flags(self) -> list[str]:
        return sorted({flag for run in self.runs for flag in run.flags})

    def achieved(self) -> dict[Knob, float]:
        """What the card ran at, for each knob that can be observed."""
        means = {knob: self.mean_of(knob.achieved) for knob in every_knob() if knob.achieved}
        return {knob: mean for knob, mean in means.items() if mean is not None}

    def never_bound(self, knob: Knob) -> bool:
        """Whether every run says that this knob, a ceiling, was never reached."""
        return all(knob.unbound_flag in run.flags for run in self.runs)


def typical_spread(summaries: Iterable[Summary], name: str) -> float | None:
    """The median coefficient of variation between repeats."""
    variances = [v for summary in summaries if (v := relative_variance(summary.values(name))) is not None]
    return math.sqrt(statistics.median(variances)) if variances else None


def _outlying_runs(summaries: list[Summary], name: str) -> set[int]:
    """The `id()` of each run that lies far from the median of its own point."""
    gaps: dict[int, float] = {}
    for summary in summaries:
        values = summary.values(name)
        if len(values) < max(FEWEST_TO_OUTVOTE, len(summary.runs)):
            continue
        if middle := finite.mean([statistics.median_low(values), statistics.median_high(values)]):
            gaps |= {id(run): abs(value / middle - 1) for run, value in zip(summary.runs, values, strict=True)}
    if not gaps:
        return set()
    deviation = DEVIATIONS_PER_MEDIAN_GAP * statistics.median(gaps.values())
    return {run for run, gap in gaps.items() if gap > max(OUTLIER_FLOOR, OUTLIER_DEVIATIONS * deviation)}


def _set_aside(summary: Summary, outlying: set[int]) -> Summary:
    ordinary = [run for run in summary.runs if id(run) not in outlying]
    unusual = [run for run in summary.runs if id(run) in outlying]
    if 0 < len(unusual) < len(ordinary):
        return Summary(summary.point, summary.baseline, ordinary, unusual)
    return summary


def _order(summary: Summary) -> tuple[object, ...]:
    params = [(name, isinstance(value, str), value) for name, value in summary.point.params.items()]
    values = [summary.point.setting.value(knob) for knob in reversed(every_knob())]
    return params, not summary.baseline, [-math.inf if value is None else value for value in values]


def summarise(runs: Iterable[Run], objective: str = ENERGY) -> list[Summary]:
    """Points in the order of their parameters, then baseline first, then by setting."""
    points: dict[str, Summary] = {}
    replayed = set()
    for run in runs:
        point = run.point
        row = run.details.get("recorded_row")
        if run.usable and (row is None or (point.key, row) not in replayed):
            replayed.add((point.key, row))
            points.setdefault(point.key, Summary(point, run.baseline)).runs.append(run)
    summaries = sorted(points.values(), key=_order)
    outlying = {run for name in {ENERGY, TIME, objective} for run in _outlying_runs(summaries, name)}
    return [_set_aside(summary, outlying) for summary in summaries]


def baselines(summaries: Iterable[Summary]) -> dict[str, Summary]:
    """By the key of their parameters."""
    return {params_key(summary.point.params): summary for summary in summaries if summary.baseline}


def metric_names(summaries: Sequence[Summary]) -> list[str]:
    return list(dict.fromkeys(name for summary in summaries for run in summary.runs for name in run.metrics))


def change_pct(summary: Summary, baseline: Summary | None, name: str) -> float | None:
    ours = summary.mean_of(name)
    theirs = baseline.mean_of(name) if baseline else None
    if ours is None or not theirs:
        return None
    return finite.finite_or_none(100 * (ours / abs(theirs) - math.copysign(1, theirs)))


def saving_pct(summary: Summary, baseline: Summary | None) -> float | None:
    extra_pct = change_pct(summary, baseline, ENERGY)
    return None if extra_pct is None else 0.0 - extra_pct


def lines(summaries: Iterable[Summary], knob: Knob) -> list[dict[float, Summary]]:
    """Points that differ in this knob only, by its value in ascending order."""
    found: dict[tuple[str, Setting], dict[float, Summary]] = defaultdict(dict)
    for summary in summaries:
        setting = summary.point.setting
        if (value := setting.value(knob)) is not None:
            found[params_key(summary.point.params), setting.with_value(knob, None)][value] = summary
    return [{value: line[value] for value in sorted(line)} for line in found.values()]

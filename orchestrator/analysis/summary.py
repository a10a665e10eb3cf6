"""Repeats gathered into points, with outliers set aside; variation and drift."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from orchestrator.analysis.goal import ENERGY, POWER, TIME, Figures, figures, mean_figures
from orchestrator.analysis.intervals import relative_half_width, relative_variance, t_quantile
from orchestrator.records import Point, Run, params_key

OUTLIER_FLOOR = 0.08
OUTLIER_SPREADS = 6


@dataclass(eq=False)
class Summary:
    """One point's usable runs. A repeated row of a replayed table counts once."""

    point: Point
    baseline: bool
    runs: list[Run] = field(default_factory=list)
    outliers: list[Run] = field(default_factory=list)

    @cached_property
    def each(self) -> list[Figures]:
        return [figures(run) for run in self.runs]

    @cached_property
    def mean(self) -> Figures:
        return mean_figures(self.each)

    def values(self, name: str) -> list[float]:
        return [value for seen in self.each if isinstance(value := seen.get(name), int | float)]

    def half_width(self, name: str) -> float | None:
        width = relative_half_width(self.values(name))
        return None if width is None else width * abs(self.mean[name])

    def flags(self) -> list[str]:
        return sorted({flag for run in self.runs for flag in run.flags})


def typical_spread(summaries: Iterable[Summary], name: str) -> float | None:
    """The median coefficient of variation between repeats."""
    variances = [v for summary in summaries if (v := relative_variance(summary.values(name))) is not None]
    return math.sqrt(statistics.median(variances)) if variances else None


def _set_outliers_aside(summaries: list[Summary], names: Sequence[str]) -> list[Summary]:
    """With three repeats or more, a run far from the median of its own point is left out of the means."""
    odd: set[int] = set()
    for name in names:
        gaps: dict[int, float] = {}
        for summary in summaries:
            values = summary.values(name)
            if len(values) == len(summary.runs) >= 3 and (middle := statistics.median(values)):
                gaps |= {id(run): abs(value / middle - 1) for run, value in zip(summary.runs, values, strict=True)}
        if gaps:
            limit = max(OUTLIER_FLOOR, OUTLIER_SPREADS * 1.48 * statistics.median(gaps.values()))
            odd |= {run for run, gap in gaps.items() if gap > limit}
    kept = []
    for summary in summaries:
        ordinary, unusual = ([run for run in summary.runs if (id(run) in odd) == which] for which in (False, True))
        minority = 0 < len(unusual) < len(ordinary)
        kept.append(Summary(summary.point, summary.baseline, ordinary, unusual) if minority else summary)
    return kept


def summarise(runs: Iterable[Run], objective: str = ENERGY) -> list[Summary]:
    """Points in the order of their parameters, then baseline first, then by setting."""
    points: dict[str, Summary] = {}
    replayed = set()
    for run in runs:
        point, row = run.point, run.details.get("recorded_row")
        if run.usable and (row is None or (point.key, row) not in replayed):
            replayed.add((point.key, row))
            points.setdefault(point.key, Summary(point, run.baseline)).runs.append(run)

    def order(summary: Summary) -> tuple[Any, ...]:
        params = [(name, isinstance(v, str), v) for name, v in summary.point.params.items()]
        return params, not summary.baseline, [value or 0 for value in reversed(summary.point.setting)]

    return _set_outliers_aside(sorted(points.values(), key=order), list(dict.fromkeys((ENERGY, TIME, objective))))


def baselines(summaries: Iterable[Summary]) -> dict[str, Summary]:
    return {params_key(summary.point.params): summary for summary in summaries if summary.baseline}


def change_pct(summary: Summary, baseline: Summary | None, name: str) -> float | None:
    ours, theirs = summary.mean.get(name), baseline.mean.get(name) if baseline else None
    return 100 * (ours - theirs) / abs(theirs) if ours is not None and theirs else None


def point_rows(summaries: list[Summary]) -> list[dict[str, Any]]:
    """One row for each point. Energy and time are per unit of work where work is counted."""
    reference, rows = baselines(summaries), []
    for summary in summaries:
        baseline, mean = reference.get(params_key(summary.point.params)), summary.mean
        energy_pct = change_pct(summary, baseline, ENERGY)
        row: dict[str, Any] = summary.point.setting._asdict() | summary.point.params
        row |= {"baseline": summary.baseline, "runs": len(summary.runs), "outliers": len(summary.outliers)}
        for column, name in (("time_s", TIME), ("energy_j", ENERGY), ("power_w", POWER)):
            row |= {column: mean[name], column.replace("_", "_ci_"): summary.half_width(name)}
        row |= {"energy_saving_pct": energy_pct and -energy_pct, "slowdown_pct": change_pct(summary, baseline, TIME)}
        row |= {"achieved_mhz": mean["achieved_mhz"], "flags": ";".join(summary.flags())}
        rows.append(row | {name: mean[name] for run in summary.runs for name in run.metrics if name not in row})
    return rows


def drift(summaries: list[Summary]) -> dict[str, Any] | None:
    """How the baseline's energy moved from its first run to its last, by a line through all of them."""
    points = [
        (run.started_at, seen[ENERGY] / summary.mean[ENERGY] - 1)
        for summary in summaries
        if summary.baseline and len(summary.runs) > 1
        for run, seen in zip(summary.runs, summary.each, strict=True)
        if run.started_at and seen[ENERGY]
    ]
    if len({when for when, _ in points}) < 2:
        return None
    times, offsets = zip(*points, strict=True)
    shares = [(when - min(times)) / (max(times) - min(times)) for when in times]
    slope, level = statistics.linear_regression(shares, offsets)
    freedom = len(points) - 1 - sum(summary.baseline and len(summary.runs) > 1 for summary in summaries)
    width = None
    if freedom > 0:
        scatter = sum((y - level - slope * x) ** 2 for x, y in zip(shares, offsets, strict=True)) / freedom
        width = 100 * t_quantile(freedom) * math.sqrt(scatter / (statistics.pvariance(shares) * len(shares)))
    return {
        "energy_pct": 100 * slope,
        "ci_pct": width,
        "significant": width is not None and abs(100 * slope) > max(width, 1),
    }


def lines(summaries: Iterable[Summary], knob: int) -> list[list[Summary]]:
    """Points that differ in one knob only, in its order."""
    found = defaultdict(list)
    for summary in summaries:
        setting = summary.point.setting
        if setting[knob] is not None:
            found[params_key(summary.point.params), setting[:knob], setting[knob + 1 :]].append(summary)
    return [sorted(line, key=lambda summary: summary.point.setting[knob] or 0) for line in found.values()]

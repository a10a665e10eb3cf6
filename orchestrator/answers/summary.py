"""Repeats gathered into points, with outliers set aside."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from orchestrator.answers import finite
from orchestrator.answers.intervals import Error, Ratio, combined, ratio_of_means, relative_variance
from orchestrator.answers.quantities import (
    COSTS,
    ENERGY,
    TIME,
    Quantities,
    mean_quantities,
    quantities_of,
    reading_names,
    values_of,
)
from orchestrator.knobs import Knob, every_knob
from orchestrator.records import Point, Run, params_key

OUTLIER_FLOOR = 0.08
"""A run this close to its point's median is never an outlier."""
OUTLIER_DEVIATIONS = 6
DEVIATIONS_PER_MEDIAN_GAP = 1.48
"""For normal noise, the standard deviation over the median absolute deviation."""
FEWEST_TO_OUTVOTE = 3
NEGLIGIBLE_FAILURES = 0.02
"""Among the thousands of runs of a large study, a few more failures than the baseline's are chance."""


class Place:
    """A point, with what it takes to find its baseline and its neighbours."""

    def __init__(self, point: Point) -> None:
        self.point = point
        self.params_key = params_key(point.params)
        values = point.setting.to_json()
        self.lines = {
            name: ((self.params_key, *(other for key, other in values.items() if key != name)), value)
            for name, value in values.items()
            if value is not None
        }
        """For each knob that is set: what the points that differ in it alone have in common, and its value."""
        self.params_order = [(name, isinstance(value, str), value) for name, value in point.params.items()]
        self.setting_order = [-math.inf if value is None else value for value in reversed(values.values())]


class Summary:
    """One point's usable runs. A repeated row of a replayed table counts once.

    Means leave the outliers out. Intervals keep them, because the runs that remain understate the noise.
    """

    def __init__(self, place: Place, baseline: bool, runs: list[Run], each: list[Quantities]) -> None:
        self.place = place
        self.point = place.point
        self.baseline = baseline
        self.runs = runs
        self.each = each
        """The quantities of each repeat."""
        self.outliers: list[Run] = []
        self.outlying: list[Quantities] = []
        self.failures = 0
        """The attempts at this point in which the job failed."""
        self.levelling_variance = 0.0
        """What levelling its sittings adds to the variance of a ratio to the baseline, in variances of one run."""
        self.source: Summary | None = None
        """The point with all its runs and their plain means, if this is derived from one."""
        self._values: dict[str, list[float]] = {}
        self._means: dict[str, float | None] = {}
        self._scatters: dict[str, float | None] = {}

    @property
    def own(self) -> "Summary":
        return self.source or self

    def only(self, wanted: Callable[[Run], bool]) -> "Summary":
        """The same point with some of its runs."""
        kept = [i for i, run in enumerate(self.runs) if wanted(run)]
        part = Summary(self.place, self.baseline, [self.runs[i] for i in kept], [self.each[i] for i in kept])
        part.outliers = list(filter(wanted, self.outliers))
        part.outlying = [seen for run, seen in zip(self.outliers, self.outlying, strict=True) if wanted(run)]
        part.failures, part.levelling_variance = self.failures, self.levelling_variance
        return part

    @property
    def failure_share(self) -> float:
        own = self.own
        return own.failures and own.failures / (own.failures + own.run_count + own.outlier_count)

    def fails_more_than(self, other: "Summary | None") -> bool:
        return self.failure_share > (other.failure_share if other else 0) + NEGLIGIBLE_FAILURES

    @property
    def count(self) -> int:
        return len(self.each)

    @property
    def run_count(self) -> int:
        return len(self.runs)

    @property
    def outlier_count(self) -> int:
        return len(self.outliers)

    @property
    def freedom(self) -> int:
        """The degrees of freedom of its scatter."""
        return self.count - 1

    def weight(self, name: str) -> float:
        """How many repeats its mean is worth."""
        return self.count

    @property
    def mean(self) -> Quantities:
        return mean_quantities(self.each) | {name: self.mean_of(name) for name in COSTS}

    def mean_of(self, name: str) -> float | None:
        if name not in self._means:
            self._means[name] = self._mean_of(name)
        return self._means[name]

    def _mean_of(self, name: str) -> float | None:
        values = self.values(name)
        return finite.mean(values) if values else None

    def values(self, name: str) -> list[float]:
        if name not in self._values:
            self._values[name] = values_of(self.each, name)
        return self._values[name]

    def every_value(self, name: str) -> list[float]:
        """With the outliers."""
        return self.values(name) + values_of(self.outlying, name) if self.outlying else self.values(name)

    def scatter(self, name: str) -> float | None:
        """The relative variance of one repeat."""
        if name not in self._scatters:
            self._scatters[name] = relative_variance(self.values(name))
        return self._scatters[name]

    def ratio_to(self, other: "Summary", name: str) -> Ratio | None:
        return self._with_levelling(ratio_of_means(self.every_value(name), other.every_value(name)), other, name)

    def _with_levelling(self, ratio: Ratio | None, other: "Summary", name: str) -> Ratio | None:
        share = self.own.levelling_variance
        if not (ratio and ratio.error and share and (variance := other.scatter(name))):
            return ratio
        return Ratio(ratio.value, combined([ratio.error, Error(share * variance, max(1, other.freedom - 1))]))

    def half_width(self, name: str) -> float | None:
        """From the mean to the farther end of the interval of all runs."""
        values = self.every_value(name)
        error = Error.of_mean(values)
        mean = self.mean_of(name)
        if error is None or mean is None:
            return None
        centre = finite.mean(values)
        return finite.finite_or_none(error.half_width * abs(centre) + abs(centre - mean))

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
    variances = [variance for summary in summaries if (variance := summary.scatter(name)) is not None]
    return math.sqrt(statistics.median(variances)) if variances else None


def _outlying_runs(summaries: Sequence[Summary], name: str) -> set[int]:
    """The `id()` of each run that lies far from the median of its own point."""
    judged: list[Run] = []
    gaps: list[float] = []
    for summary in summaries:
        if summary.count < FEWEST_TO_OUTVOTE or len(values := summary.values(name)) < summary.count:
            continue
        ordered = sorted(values)
        if middle := ordered[(len(values) - 1) // 2] / 2 + ordered[len(values) // 2] / 2:
            judged += summary.runs
            gaps += [abs(value / middle - 1) for value in values]
    if not gaps:
        return set()
    farthest = max(OUTLIER_FLOOR, OUTLIER_DEVIATIONS * DEVIATIONS_PER_MEDIAN_GAP * statistics.median(gaps))
    return {id(run) for run, gap in zip(judged, gaps, strict=True) if gap > farthest}


def _set_aside(summary: Summary, outlying: set[int]) -> Summary:
    unusual = [i for i, run in enumerate(summary.runs) if id(run) in outlying]
    if not 0 < len(unusual) < summary.count - len(unusual):
        return summary
    kept = summary.only(lambda run: id(run) not in outlying)
    kept.outliers, kept.outlying = [summary.runs[i] for i in unusual], [summary.each[i] for i in unusual]
    return kept


def in_order(summary: Summary) -> tuple[object, ...]:
    """By parameters, then baseline first, then by setting."""
    return summary.place.params_order, not summary.baseline, summary.place.setting_order


Places = dict[tuple[object, ...], Place]
"""The points that have been met, by how their runs spell them. A study's cards share one."""


def gather(runs: Iterable[Run], places: Places | None = None) -> list[Summary]:
    """Each point with all its usable runs."""
    places = {} if places is None else places
    readings = reading_names()
    points: dict[str, Summary] = {}
    replayed: dict[tuple[str, object], int] = {}
    failures: Counter[str] = Counter()
    for run in runs:
        if not run.usable:
            failures[run.point.key] += run.job_failed
            continue
        params = repr(run.params) if run.params else None
        knobs = repr(run.details["knobs"]) if "knobs" in run.details else None
        spelling = run.graphics_mhz, run.memory_mhz, run.power_limit_w, params, knobs
        if (place := places.get(spelling)) is None:
            place = places[spelling] = Place(run.point)
        key = place.point.key
        if (summary := points.get(key)) is None:
            summary = points[key] = Summary(place, run.baseline, [], [])
        if (row := run.details.get("recorded_row")) is not None:
            if (key, row) in replayed:
                summary.runs[replayed[key, row]] = run  # the later one says whether the search confirmed this point
                continue
            replayed[key, row] = summary.count
        summary.runs.append(run)
        summary.each.append(quantities_of(run, readings))
    for key in failures.keys() & points.keys():
        points[key].failures = failures[key]
    return sorted(points.values(), key=in_order)


def without_outliers(gathered: list[Summary], objective: str = ENERGY) -> list[Summary]:
    outlying = {run for name in {ENERGY, TIME, objective} for run in _outlying_runs(gathered, name)}
    return [_set_aside(summary, outlying) for summary in gathered] if outlying else gathered


def baselines(summaries: Iterable[Summary]) -> dict[str, Summary]:
    """By the key of their parameters."""
    return {summary.place.params_key: summary for summary in summaries if summary.baseline}


def metric_names(summaries: Sequence[Summary]) -> list[str]:
    return list({name: None for summary in summaries for run in summary.runs for name in run.metrics})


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
    found: dict[object, dict[float, Summary]] = defaultdict(dict)
    for summary in summaries:
        if on_line := summary.place.lines.get(knob.name):
            found[on_line[0]][on_line[1]] = summary
    return [{value: line[value] for value in sorted(line)} for line in found.values()]

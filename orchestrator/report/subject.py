"""The sweeps that a chart or table is of: each one's label, chosen points, and what can be drawn of them."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

from orchestrator import units
from orchestrator.answers import effects, finite
from orchestrator.answers.answer import Recommendation, Winner, card_of, gpus_of, title_of
from orchestrator.answers.contest import Contest
from orchestrator.answers.goal import goal_of, limits_of
from orchestrator.answers.intervals import relative_variance
from orchestrator.answers.points import comparisons
from orchestrator.answers.quantities import ENERGY, OURS, POWER, TIME, number, unit_of_work
from orchestrator.answers.study import card_names
from orchestrator.answers.summary import Summary, baselines, metric_names
from orchestrator.errors import InputError, suggest
from orchestrator.knobs import every_knob
from orchestrator.records import Json, Params, Point, Scalar
from orchestrator.report.charts import Dot, RuleLine, Style
from orchestrator.results.loaded import Results
from orchestrator.spec.model import ENERGY_PER_TOKEN, Goal

UNSET = "unset"
"""Stands for a knob that was left as it was found."""
VALUES_LISTED = 12
EFFICIENCY = OURS + "work-per-joule"
VARIATION = OURS + "run-variation"
RATES = {"gflops": "GFLOP", "gbytes_per_s": "GB", "units_per_s": None}
"""Each with what it counts; None for the job's own unit."""
MOST_OWN_METRICS = 2
LARGEST_DRAWN = 1e150
"""The arithmetic of drawing overflows on larger values. The tables have them."""
BY_SWEEP, NO_PANELS = "sweep", "none"
SAME_AS = {"power_w": POWER}
BOUND = re.compile(r"\s*(\w+)\s*[<>]=?\s*(-?\d+\.?\d*(?:e[+-]?\d+)?)\s*")
"""A rule that is a line on a chart."""


def coordinates(point: Point) -> Json:
    return point.setting.to_json() | point.params


def value_text(value: Scalar | None) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.10g}"
    return UNSET if value is None else str(value)


def place_text(values: Json) -> str:
    """Such as "300 W, n=512". Knobs that are not set are not named."""
    knobs = {knob.name: knob for knob in every_knob()}
    return ", ".join(
        knobs[name].text(value) if name in knobs else f"{name}={value_text(value)}"
        for name, value in values.items()
        if value is not None
    )


def _means(text: str, name: str, value: Scalar | None) -> bool:
    if text in (value_text(value), str(value)):
        return True
    number = units.finite(text)
    for knob in every_knob():
        if knob.name == name:
            with contextlib.suppress(ValueError):
                number = knob.parse(text)
    return number is not None and not isinstance(value, bool) and number == value


@dataclass(frozen=True)
class PointFilter:
    wanted: Mapping[str, list[Scalar | None]] = field(default_factory=dict)

    @classmethod
    def among(cls, points: Sequence[Point], pairs: Sequence[tuple[str, str]]) -> Self:
        """From names, each with one value or several between commas. Every one must occur among the points."""
        places = [coordinates(point) for point in points] if pairs else []
        names = {name for place in places for name, value in place.items() if value is not None}
        wanted: dict[str, list[Scalar | None]] = {}
        for name, listed in pairs:
            if name not in names:
                raise InputError(f"--where: no point has {name!r}. {suggest(name, names)}")
            values = list(dict.fromkeys(place[name] for place in places if name in place))
            for text in [listed] if listed in values else listed.split(","):
                if not (found := [value for value in values if _means(text.strip(), name, value)]):
                    known = units.some_of(list(map(value_text, values)), VALUES_LISTED)
                    raise InputError(f"--where: no point has {name}={text}. Choose from: {known}.")
                wanted.setdefault(name, []).extend(found)
        return cls(wanted)

    def keeps(self, place: Json, baseline: bool) -> bool:
        """A baseline stays whatever its setting, since the other points are judged against it."""
        exempt = {knob.name for knob in every_knob()} if baseline else ()
        return all(
            place[name] in values for name, values in self.wanted.items() if name in place and name not in exempt
        )


@dataclass(frozen=True)
class View:
    """What to draw, and how."""

    normalise: bool = False
    panels: Sequence[str] = ()
    """Knobs or parameters, BY_SWEEP or NO_PANELS. With none, panels are made where one scale would hide curves."""
    run_ids: Sequence[int] = ()
    style: Style = field(default_factory=Style)


class Plotted(NamedTuple):
    key: str
    name: str
    unit: str = ""
    usual: bool = True
    """If not, it is drawn only when asked for by name."""

    @property
    def title(self) -> str:
        return f"{self.name} ({self.unit})" if self.unit else self.name


class PlottedValue(NamedTuple):
    value: float
    low: float | None = None
    high: float | None = None


def drawable(value: float | None) -> float | None:
    return value if value is not None and abs(value) < LARGEST_DRAWN else None


def _divided(amount: float | None, cost: PlottedValue | None) -> PlottedValue | None:
    if not amount or cost is None or cost.value <= 0:
        return None
    if cost.low is None or cost.high is None or cost.low <= 0:
        return PlottedValue(amount / cost.value)
    return PlottedValue(amount / cost.value, amount / cost.high, amount / cost.low)


class Subject:
    def __init__(
        self,
        label: str,
        results: Results,
        recommendation: Recommendation | None,
        selection: PointFilter,
        each_group: bool = False,
    ) -> None:
        """With `each_group`, as for --per, every group's answer counts although there is one overall."""
        self._each_group = each_group
        self.label = label
        self.results = results
        self.recommendation = recommendation
        self.title = title_of(results.sweeps)
        self.selection = selection

    # An export of runs or samples needs none of what follows, so each is worked out when it is first used.
    @cached_property
    def goal(self) -> Goal:
        return self.recommendation.goal if self.recommendation else goal_of(self.results.sweep)

    @cached_property
    def places(self) -> dict[Summary, Json]:
        """The chosen points, with their knobs and parameters."""
        every = {summary: coordinates(summary.point) for summary in self.results.summaries}
        return {summary: place for summary, place in every.items() if self.selection.keeps(place, summary.baseline)}

    @cached_property
    def axes(self) -> list[str]:
        """The knobs and parameters that vary."""
        places = self.places.values()
        names = dict.fromkeys(name for place in places for name in place)
        return [name for name in names if len({place.get(name) for place in places} - {None}) > 1]

    @cached_property
    def _baselines(self) -> dict[str, Summary]:
        return baselines(self.results.summaries)

    @cached_property
    def _metrics(self) -> list[str]:
        return metric_names(self.results.summaries)

    @cached_property
    def _rate(self) -> str | None:
        return next((rate for rate in RATES if rate in self._metrics), None)

    @cached_property
    def _winning(self) -> set[str]:
        if self.recommendation and not self.recommendation.cards_comparable:
            return set()  # no card's answer is that of a mean over models
        if (
            self.recommendation
            and not self.recommendation.one_workload
            and len(self._baselines) == len(self.results.summaries)
        ):
            return set()  # each point would win a contest of one
        return {winner.measured.key for _, winner in self.answers() if winner}

    def answers(self) -> list[tuple[Params, Winner | None]]:
        """The answer, or where there is one for each model of card or amount of work, those that were chosen."""
        if (whole := self.recommendation) is None:
            return [({}, None)]
        if whole.cards_comparable:
            return self._answers_in(whole)
        named = zip(card_names(whole.sweeps), whole.cards, strict=True)
        return [({"card": name} | params, one) for name, card in named for params, one in self._answers_in(card.own)]

    def _answers_in(self, recommendation: Recommendation) -> list[tuple[Params, Winner | None]]:
        overall = recommendation.overall.winner
        chosen = overall is None or self.selection.keeps(overall.point.params, baseline=True)
        if not recommendation.groups or (recommendation.one_workload and chosen and not self._each_group):
            return [({}, overall)]
        groups = [group for group in recommendation.groups if self.selection.keeps(group.params, baseline=True)]
        return [(group.params, group.answer.winner) for group in groups]

    def baseline_of(self, summary: Summary) -> Summary | None:
        return self._baselines.get(summary.place.params_key)

    def wins(self, summary: Summary) -> bool:
        return summary.point.key in self._winning

    @cached_property
    def breaking(self) -> set[Summary]:
        """The points whose means break a limit of the goal, or at which the job fails more than at the baseline."""
        has_failures = any(summary.failures for summary in self.places)
        if self.goal.max_slowdown_pct is None and not limits_of(self.goal) and not has_failures:
            return set()
        contest = Contest([evidence for evidence, _ in self.compared.values()], self.goal)
        return {summary for summary in self.places if contest.breaks_a_limit(self.compared[summary][0])}

    @cached_property
    def compared(self) -> dict[Summary, tuple[Summary, Summary | None]]:
        return comparisons(self.results.summaries)

    @property
    def warnings(self) -> list[str]:
        return self.recommendation.warnings if self.recommendation else []

    @cached_property
    def measures(self) -> dict[str, Plotted]:
        unit = unit_of_work(self.results.sweep)
        found = [
            Plotted(ENERGY, "Energy", f"J/{unit}"),
            Plotted(TIME, "Time", f"s/{unit}"),
            Plotted(POWER, "Power", "W"),
        ]
        units = "units of work" if unit == "unit of work" else plural(unit)
        counted = (RATES[self._rate] if self._rate else None) or units
        if self._rate:
            found.append(Plotted(self._rate, "Throughput", f"{counted}/s"))
        found.append(Plotted(EFFICIENCY, "Work per joule", f"{counted}/J"))
        declared = [
            name for name in self._metrics if name in self.results.sweep.spec.get("workload", {}).get("metrics", ())
        ]
        in_goal = [self.goal.objective, *(name for limit in limits_of(self.goal) for name in limit.rule.names)]
        usual = {*declared[:MOST_OWN_METRICS], *in_goal}
        for name in self._metrics:
            if name == ENERGY_PER_TOKEN:
                found.append(Plotted(name, "Energy per token", "J/token"))
            elif name != self._rate:
                found.append(Plotted(name, name, usual=name in usual))
        found.append(Plotted(VARIATION, "Variation in energy", "CV, %"))
        return {measure.key: measure for measure in found}

    def _work(self, summary: Summary) -> float | None:
        """What is done for the point's energy."""
        if self._rate is None or RATES[self._rate] is None:
            return 1.0
        pairs = [(number(one, self._rate), number(one, TIME)) for one in summary.each]
        amounts = [rate * time_s for rate, time_s in pairs if rate and time_s and drawable(rate * time_s)]
        return finite.mean(amounts) if amounts else None

    def _absolute(self, summary: Summary, key: str) -> PlottedValue | None:
        if key == EFFICIENCY:
            return _divided(self._work(summary), self._absolute(summary, ENERGY))
        if key == VARIATION:
            variance = relative_variance(summary.every_value(ENERGY))
            return None if variance is None else PlottedValue(100 * variance**0.5)
        if (mean := summary.mean_of(key)) is None:
            return None
        width = summary.half_width(key)
        return PlottedValue(mean, mean - width, mean + width) if width else PlottedValue(mean)

    def _relative(self, summary: Summary, key: str) -> PlottedValue | None:
        """In percent of the baseline, with the baseline's own uncertainty in the interval."""
        if (baseline := self.baseline_of(summary)) is None:
            return None
        if key == EFFICIENCY:  # the same parameters do the same work
            return _divided(100 * 100, self._relative(summary, ENERGY))
        change = effects.change(summary, baseline, key)
        return (
            None
            if change.pct is None
            else PlottedValue(*(100 + pct for pct in (change.pct, *(change.interval_pct or ()))))
        )

    def reading(self, summary: Summary, key: str, normalised: bool = False) -> PlottedValue | None:
        found = self._relative(summary, key) if normalised else self._absolute(summary, key)
        return found if found and drawable(found.value) is not None else None

    def dot(self, summary: Summary, x: float | str, reading: PlottedValue) -> Dot:
        low, high = drawable(reading.low), drawable(reading.high)
        if low is None or high is None:
            low = high = None
        marks = self.wins(summary), summary.baseline, summary in self.breaking
        return Dot(x, reading.value, str(summary.point), low, high, *marks)

    def slowdown_label(self) -> str:
        return f"limit: {self.goal.max_slowdown_pct:g}% slower"

    def limits(self, key: str, baseline: Summary | None, normalised: bool) -> list[RuleLine]:
        """The lines that the goal draws across a chart of this quantity, for the points that have this baseline."""
        level = baseline.mean_of(key) if baseline else None
        bounds = [
            (float(found[2]), f"limit: {limit.text}")
            for limit in limits_of(self.goal)
            if (found := BOUND.fullmatch(limit.rule.text)) and SAME_AS.get(found[1], found[1]) == key
        ]
        if self.goal.max_slowdown_pct is not None and level and key in (TIME, self._rate):
            stretch = 1 + self.goal.max_slowdown_pct / 100
            bounds.append((level * stretch if key == TIME else level / stretch, self.slowdown_label()))
        if normalised:
            bounds = [(round(100 * value / level, 9), label) for value, label in bounds] if level else []
        return [RuleLine(value, label, is_limit=True) for value, label in bounds if drawable(value) is not None]


def warnings_of(subjects: Sequence[Subject]) -> list[str]:
    """Each after its sweep's label, if there are several sweeps."""
    return [f"{one.label}: {text}" if len(subjects) > 1 else text for one in subjects for text in one.warnings]


def plural(unit: str) -> str:
    if unit.endswith(("ch", "sh", "ss")):
        return f"{unit}es"
    return f"{unit[:-1]}ies" if unit.endswith("y") and unit[-2:-1] not in "aeiou" else f"{unit}s"


def _labels(opened: Sequence[Results], given: Sequence[str]) -> list[str]:
    """Those given, or else the first of the models, names, titles, cards and ids that tell the sweeps apart."""
    if given:
        if not len(given) == len(set(given)) == len(opened):
            raise InputError(f"--label: give a different one for each sweep, {len(opened)} in all, in their order.")
        return list(given)
    for labels in (
        [gpus_of(one.sweeps) for one in opened],
        [one.sweep.name for one in opened],
        [title_of(one.sweeps) for one in opened],
        [card_of(one.sweeps) or "all cards" for one in opened],
        [f"{one.sweep.host}, {card_of(one.sweeps) or 'all cards'}" for one in opened],
        [f"{one.sweep.name} ({one.sweep.id})" for one in opened],
    ):
        if len(set(labels)) == len(labels):
            return labels
    return [f"{one.sweep.name} ({place})" for place, one in enumerate(opened, 1)]


def subjects_of(
    opened: Sequence[Results],
    recommendations: Sequence[Recommendation | None],
    where: Sequence[tuple[str, str]] = (),
    labels: Sequence[str] = (),
    each_group: bool = False,
) -> list[Subject]:
    selection = PointFilter()
    if where:
        selection = PointFilter.among([summary.point for results in opened for summary in results.summaries], where)
    named = zip(_labels(opened, labels), opened, recommendations, strict=True)
    subjects = [
        Subject(label, results, recommendation, selection, each_group) for label, results, recommendation in named
    ]
    for subject in subjects if where else ():
        if not any(selection.keeps(place, baseline=False) for place in subject.places.values()):
            raise InputError(f"--where leaves no point of {subject.title}. Choose values that it has.")
    return subjects

"""Sweeps side by side."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from orchestrator.answers import effects
from orchestrator.answers.answer import Estimate, Recommendation, card_of
from orchestrator.answers.finite import finite_or_none
from orchestrator.answers.goal import goal_text
from orchestrator.answers.intervals import Ratio, mean_ratio, weighted_ratio
from orchestrator.answers.pooled import Pooled
from orchestrator.answers.quantities import ENERGY, TIME
from orchestrator.answers.summary import Summary
from orchestrator.answers.tally import Tally
from orchestrator.answers.work import UNNAMED_UNIT, is_counted, measure_of, workload_of
from orchestrator.errors import InputError
from orchestrator.records import Json, Point
from orchestrator.units import some_of

ANSWER_KEYS = (
    *("setting", "params", "energy_saving_pct", "energy_saving_ci_pct", "slowdown_pct", "slowdown_ci_pct"),
    *("energy_j", "time_s", "power_w", "goal", "found", "beats_baseline", "ties", "notes"),
    *("idle_pct", "whole_run", "active_window", "limits", "one_workload", "groups", "warnings"),
)


class MeasuredPoints(NamedTuple):
    """What one sweep or study measured, and what it could not."""

    points: Sequence[Summary]
    tally: Tally


@dataclass(frozen=True)
class ComparedSweep:
    label: str
    recommendation: Recommendation

    def to_json(self) -> Json:
        sweep = self.recommendation.sweep
        answer = replace(self.recommendation, cards=[]).to_json() | {"found": self.recommendation.found}
        return {
            "label": self.label,
            "sweep": sweep.id,
            "name": sweep.name,
            "simulated": sweep.simulated,
            "gpu_name": sweep.gpu_name,
            "host": sweep.host,
            "driver": sweep.driver,
            **{key: answer.get(key) for key in ANSWER_KEYS},
        }


@dataclass(frozen=True)
class Change:
    """More is worse in both."""

    energy: Estimate
    time: Estimate

    def __str__(self) -> str:
        return f"energy {self.energy}, time {self.time}"

    def to_json(self) -> Json:
        return self.energy.to_json("energy_change") | self.time.to_json("time_change")


@dataclass(frozen=True)
class Difference:
    """One sweep against the first, at the points that both have."""

    label: str
    reference: str
    """The first's label."""
    points: list[tuple[Point, Change]]
    overall: Change
    """The mean over those points."""
    broken: list[Point]
    """The points that the first measured, and at which this one fails more or has no valid run."""

    @property
    def breakage(self) -> list[str]:
        at = some_of([str(point) for point in self.broken])
        return [f"{self.label}: the job fails more than in the first, or no run is valid, at {at}"] if at else []

    def past(self, threshold_pct: float) -> list[str]:
        """What got worse by more than this. One point among many counts only if its whole interval did."""
        found = self.breakage
        for name, overall in (("energy", self.overall.energy), ("time", self.overall.time)):
            if (overall.pct or 0) > threshold_pct and (overall.interval_pct is None or overall.interval_pct[0] > 0):
                found.append(f"{self.label}: {name} rose by {overall} on average")
        for point, change in self.points:
            for name, one in (("energy", change.energy), ("time", change.time)):
                if one.interval_pct and one.interval_pct[0] > threshold_pct:
                    found.append(f"{self.label}: {name} rose by {one} at {point}")
        return found

    def to_json(self) -> Json:
        points = [{"setting": at.setting.to_json(), "params": at.params, **one.to_json()} for at, one in self.points]
        broken = [{"setting": at.setting.to_json(), "params": at.params} for at in self.broken]
        return {"label": self.label, **self.overall.to_json(), "points": points, "broken": broken}


@dataclass(frozen=True)
class Comparison:
    entries: list[ComparedSweep]
    notes: list[str]
    differences: list[Difference] = field(default_factory=list)
    threshold_pct: float | None = None

    @property
    def regressions(self) -> list[str]:
        if self.threshold_pct is None:
            return []
        return [text for difference in self.differences for text in difference.past(self.threshold_pct)]

    def to_json(self) -> Json:
        return {
            "sweeps": [entry.to_json() for entry in self.entries],
            "changes": finite_or_none([difference.to_json() for difference in self.differences]),
            "threshold_pct": self.threshold_pct,
            "regressions": self.regressions,
            "notes": self.notes,
        }


def _labels(recommendations: Sequence[Recommendation]) -> list[str]:
    """Each one's title, with whatever else tells it from the others."""
    sweeps = [recommendation.sweep for recommendation in recommendations]
    differing = [name for name in ("host", "driver") if len({getattr(sweep, name) for sweep in sweeps}) > 1]
    texts = [
        ", ".join([one.title, *(f"{name} {value}" for name in differing if (value := getattr(one.sweep, name)))])
        for one in recommendations
    ]
    cards = [card_of(one.sweeps) for one in recommendations]
    if len(set(zip(texts, cards, strict=True))) > len(set(texts)):
        texts = [", ".join(filter(None, parts)) for parts in zip(texts, cards, strict=True)]
    return [f"{text} ({s.id})" if texts.count(text) > 1 else text for text, s in zip(texts, sweeps, strict=True)]


def _mean_change(pairs: Sequence[tuple[Summary, Summary]], name: str) -> Estimate:
    known = [(after, before) for after, before in pairs if after.mean_of(name) and before.mean_of(name)]
    ratios = [ratio for after, before in known if (ratio := after.ratio_to(before, name)) and ratio.value > 0]
    if not ratios:
        return Estimate()
    mean = weighted_ratio(ratios, [1.0] * len(ratios))
    errors = [ratio.error for ratio in ratios if ratio.error]
    if errors and isinstance(known[0][0], Pooled):
        # The same cards are behind every point, so more points do not make the mean any surer.
        mean = Ratio(mean.value, sorted(errors)[len(errors) // 2])
    elif mean.error is None:  # with no repeats, the points' own scatter is all there is to go on
        mean = mean_ratio([ratio.value for ratio in ratios])
    return effects.estimate(mean)


def _difference(label: str, reference: str, after: MeasuredPoints, before: MeasuredPoints) -> Difference | None:
    earlier, later = ({summary.point.key: summary for summary in one.points} for one in (before, after))
    pairs = [(summary, earlier[key]) for key, summary in later.items() if key in earlier]
    spoilt = [(point, earlier[key], later.get(key)) for key, point in after.tally.spoilt.items() if key in earlier]
    broken = [point for point, was, now in spoilt if now is None or now.fails_more_than(was)]
    if not pairs and not broken:
        return None
    points = [(a.point, Change(effects.change(a, b, ENERGY), effects.change(a, b, TIME))) for a, b in pairs]
    overall = Change(_mean_change(pairs, ENERGY), _mean_change(pairs, TIME))
    return Difference(label, reference, points, overall, broken)


def _unlike_measures(entries: Sequence[ComparedSweep], measured: Sequence[MeasuredPoints], place: int) -> str | None:
    """Why the joules of the sweep at this place are not for what those of the first are, if so."""
    first, other = (measure_of(entries[at].recommendation.sweep, measured[at].points[0]) for at in (0, place))
    both_counted = all(is_counted(measured[at].points[0]) for at in (0, place))
    if first == other or (both_counted and UNNAMED_UNIT in (first, other)):
        return None
    return f"{entries[place].label} is measured per {other}, and {entries[0].label} per {first}"


def compare(
    recommendations: Sequence[Recommendation],
    measured: Sequence[MeasuredPoints] = (),
    threshold_pct: float | None = None,
) -> Comparison:
    """Given what each `measured`, the later ones are set against the first. A threshold vouches for equal work."""
    sweeps = [recommendation.sweep for recommendation in recommendations]
    if threshold_pct is not None and sweeps[0].id in [sweep.id for sweep in sweeps[1:]]:
        raise InputError(
            f"--threshold: {sweeps[0].id} would be compared with itself. A name means its newest study, so give the "
            "reference one a name of its own with `sweepctl rename`."
        )
    labels = _labels(recommendations)
    entries = list(map(ComparedSweep, labels, recommendations))
    workloads = [workload_of(sweep) for sweep in sweeps]
    notes = [f"{entry.label}: {warning}" for entry in entries for warning in entry.recommendation.warnings]
    if len(set(workloads) - {None}) > 1:
        notes.append("The workloads differ, so compare percentages and not joules.")
    elif None in workloads and len({sweep.name for sweep in sweeps}) > 1:
        notes.append(
            "An import does not say what was run. If the workloads differ, compare percentages and not joules."
        )
    if len({goal_text(recommendation.goal) for recommendation in recommendations}) > 1:
        notes.append("The goals differ. Give one goal for all with --minimize or --max-slowdown.")
    if len({sweep.simulated for sweep in sweeps}) > 1:
        notes.append("Simulated and measured sweeps are mixed here.")
    differences = []
    for place, (label, workload, after) in list(enumerate(zip(labels, workloads, measured, strict=False)))[1:]:
        if threshold_pct is None and workload and workloads[0] and workload != workloads[0]:
            continue
        if why := _unlike_measures(entries, measured, place):
            if threshold_pct is not None:
                raise InputError(f"--threshold: {why}. Count and mark the work alike in both.")
            notes.append(f"{why}, so compare percentages and not joules.")
        elif difference := _difference(label, labels[0], after, measured[0]):
            differences.append(difference)
            notes += [f"{text}." for text in difference.breakage if threshold_pct is None]
        elif threshold_pct is not None:
            raise InputError(f"--threshold: {label} has no point in common with {labels[0]}. Sweep the same settings.")
    if differences and len({sweep.gpu_uuid for sweep in sweeps}) > 1 and not recommendations[0].cards:
        notes.append("The cards are not the same, so each change includes the difference between them.")
    return Comparison(entries, notes, differences, threshold_pct)

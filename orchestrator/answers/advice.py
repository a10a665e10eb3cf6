"""One default setting for a weighted mix of applications, and its exceptions."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.answers import effects, usage
from orchestrator.answers.answer import Answer, Effect, doubts_among
from orchestrator.answers.best import Question, answer_among
from orchestrator.answers.caveats import ORIGINS, on_unequal_work
from orchestrator.answers.contest import Contest, Slowdown
from orchestrator.answers.curve import Estimated, filled_in
from orchestrator.answers.finite import finite_or_none
from orchestrator.answers.goal import goal_of, with_limit
from orchestrator.answers.intervals import Ratio, weighted_ratio
from orchestrator.answers.points import evidence_of
from orchestrator.answers.quantities import ENERGY, POWER, TIME
from orchestrator.answers.study import is_adaptive
from orchestrator.answers.summary import Place, Summary
from orchestrator.answers.work import lucky_points
from orchestrator.errors import InputError, SweepctlError
from orchestrator.records import UNTOUCHED, Json, Origin, Point, Setting, Sweep
from orchestrator.units import some_of


class Application(NamedTuple):
    name: str
    weight: float
    sweep: Sweep
    summaries: list[Summary]
    """Its points, all with the same parameters."""
    failed_at: Collection[str] = ()
    """The keys of the points at which the job ever failed."""
    warnings: Sequence[str] = ()
    """What weakens every answer from its sweep."""


class Cost(NamedTuple):
    """Of one application at one setting, as shares of its baseline's."""

    summary: Summary
    energy: float
    time: float


class CostCurve:
    """One application's cost at each setting. Leaving the GPU alone is always among them."""

    def __init__(self, application: Application, wanted: Sequence[Setting]) -> None:
        self.name, self.weight, self.sweep, self._measured, failed_at, warnings = application
        self.has_failed = bool(failed_at)
        self.why_unequal = on_unequal_work(self.sweep, self._measured)
        """Why its slowdown at any setting is unknown, if its runs did unequal work."""
        self.warnings = [*filter(None, [self.why_unequal]), *warnings]
        summaries = evidence_of(self._measured)
        if is_adaptive(self.sweep):
            points = (Point(setting, summaries[0].point.params) for setting in wanted)
            summaries = filled_in(summaries, [Place(point) for point in points if point.key not in failed_at])
        known = [s for s in summaries if s.mean_of(ENERGY) and s.mean_of(TIME)]
        baseline = next((summary for summary in known if summary.baseline), None)
        if baseline is None:
            raise SweepctlError(f"{self.name} has no valid baseline, so its savings are unknown. Leave it out.")
        self.baseline = baseline
        goal = goal_of(self.sweep)
        if goal.objective != "energy" or goal.maximize:
            goal = goal.model_copy(update={"minimize": None, "maximize": None})
        self._contest = Contest(known, goal)
        self.costs = {UNTOUCHED: Cost(baseline, 1.0, 1.0)}
        for summary in known:
            energy, time = ((summary.mean_of(name) or 0) / (baseline.mean_of(name) or 1) for name in (ENERGY, TIME))
            self.costs[summary.point.setting] = Cost(summary, energy, time)

    def allows(self, setting: Setting) -> bool:
        """Whether it works there, and keeps its sweep's `require` and `max_power`."""
        return self.costs[setting].summary in self._contest.allowed

    def slowdown(self, setting: Setting) -> Slowdown:
        """In whichever window it is worse."""
        return max(self._contest.slowdowns(self.costs[setting].summary), key=sum)

    def keeps(self, setting: Setting, limit_pct: float | None) -> bool:
        if self.why_unequal and limit_pct is not None:
            return setting.untouched
        return all(one.keeps(limit_pct) for one in self._contest.slowdowns(self.costs[setting].summary))

    def answer(self, limit_pct: float | None) -> Answer:
        """What `best` says of it alone."""
        question = Question(with_limit(self._contest.goal, limit_pct), with_trade_off=False)
        return answer_among(self.sweep, self._measured, question)

    def ratio(self, setting: Setting, name: str) -> Ratio | None:
        """None where this is its baseline."""
        cost = self.costs[setting]
        if cost.summary is self.baseline:
            return None
        measured = cost.summary.ratio_to(self.baseline, name)
        return Ratio(cost.energy if name == ENERGY else cost.time, measured.error if measured else None)

    def effect(self, setting: Setting) -> Effect:
        return effects.effect(self.costs[setting].summary, self.baseline)

    def active_effect(self, setting: Setting) -> Effect | None:
        windows = effects.windows(self.sweep, self.costs[setting].summary, self.baseline)
        return windows.active if windows and not windows.judged_on_active else None

    def is_lucky(self, setting: Setting) -> bool:
        summaries = [cost.summary for cost in self.costs.values()]
        return any(self.costs[setting].summary in lucky_points(summaries, name) for name in (ENERGY, TIME))


class Mix:
    def __init__(self, applications: Sequence[Application]) -> None:
        models = sorted({application.sweep.gpu_name for application in applications} - {None}, key=str)
        if len(models) > 1:
            raise InputError(f"A setting is for one model, and these are {models[0]} and {models[1]}. Advise on each.")
        self.measured = list(dict.fromkeys(s.point.setting for one in applications for s in one.summaries))
        self.curves = [CostCurve(application, self.measured) for application in applications]
        self._total = sum(curve.weight for curve in self.curves)
        self.shared = [s for s in self.curves[0].costs if all(s in curve.costs for curve in self.curves)]
        """The settings that every application has."""
        self.settings = [s for s in self.shared if s.untouched or all(curve.allows(s) for curve in self.curves)]
        """Those at which none fails or breaks a limit of its own."""

    def share(self, curve: CostCurve) -> float:
        return curve.weight / self._total

    def energy(self, setting: Setting) -> float:
        return sum(self.share(curve) * curve.costs[setting].energy for curve in self.curves)

    def time(self, setting: Setting) -> float:
        return sum(self.share(curve) * curve.costs[setting].time for curve in self.curves)

    def slowdown(self, setting: Setting) -> Slowdown:
        """The weighted mean. The applications were measured apart, so their errors partly cancel."""
        each = [(self.share(curve), curve.slowdown(setting)) for curve in self.curves]
        margin = math.hypot(*(share * one.margin for share, one in each))
        return Slowdown(sum(share * one.ratio for share, one in each), margin)

    def effect(self, settings: Sequence[Setting]) -> Effect:
        """With one setting for each application."""

        def mean(name: str) -> Ratio:
            ratios = [curve.ratio(setting, name) for curve, setting in zip(self.curves, settings, strict=True)]
            changed = [(ratio, self.share(curve)) for ratio, curve in zip(ratios, self.curves, strict=True) if ratio]
            if not changed:
                return Ratio(1.0, None)
            part = sum(share for _, share in changed)
            theirs = weighted_ratio([ratio for ratio, _ in changed], [share for _, share in changed])
            value = part * theirs.value + 1 - part
            return Ratio(value, theirs.error and theirs.error.times(part * theirs.value / value))

        return Effect(effects.estimate(mean(ENERGY), -1), effects.estimate(mean(TIME)))

    def total_saving_pct(self, setting: Setting) -> float | None:
        """Of the mix's joules, where the weights are GPU hours. Applications that draw more then count for more."""
        powers_w = [curve.baseline.mean_of(POWER) for curve in self.curves]
        joules = [curve.weight * power_w for curve, power_w in zip(self.curves, powers_w, strict=True) if power_w]
        if len(joules) < len(self.curves):
            return None
        after = sum(part * curve.costs[setting].energy for part, curve in zip(joules, self.curves, strict=True))
        return 100 * (1 - after / sum(joules))


@dataclass(frozen=True)
class Member:
    name: str
    share: float
    sweep: Sweep
    at_default: Effect
    own: Setting | None
    """Only an exception has a setting of its own."""
    at_own: Effect | None

    def to_json(self) -> Json:
        return {"name": self.name, "sweep": self.sweep.id, "weight": self.share, **self.at_default.to_json()}

    def exception_json(self) -> Json:
        assert self.own is not None and self.at_own is not None
        own = {"setting": self.own.to_json(), **self.at_own.to_json(), "exec": usage.exec_line(self.own)}
        return self.to_json() | own | {"at_default": self.at_default.to_json()}


@dataclass(frozen=True)
class Advice:
    setting: Setting
    max_slowdown_pct: float | None
    effect: Effect
    """The weighted means, with every application at the default."""
    total_saving_pct: float | None
    with_exceptions: Effect
    members: list[Member]
    notes: list[str]
    warnings: list[str]
    """The applications' own, which are among the notes."""

    @property
    def exceptions(self) -> list[Member]:
        return [member for member in self.members if member.own is not None]

    @property
    def simulated(self) -> bool:
        return any(member.sweep.simulated for member in self.members)

    def to_json(self) -> Json:
        return finite_or_none(
            {
                "setting": self.setting.to_json(),
                "simulated": self.simulated,
                "max_slowdown_pct": self.max_slowdown_pct,
                **self.effect.to_json(),
                "total_energy_saving_pct": self.total_saving_pct,
                "hold": usage.hold_line(self.setting),
                "exceptions": [member.exception_json() for member in self.exceptions],
                "with_exceptions": self.with_exceptions.to_json(),
                "applications": [member.to_json() for member in self.members],
                "notes": self.notes,
                "warnings": self.warnings,
            }
        )


def _notes(mix: Mix, default: Setting, used: Sequence[Setting], effect: Effect, limit_pct: float | None) -> list[str]:
    notes = []
    shared, measured = (len(set(settings) - {UNTOUCHED}) for settings in (mix.shared, mix.measured))
    if shared < measured:
        fewest = min(mix.curves, key=lambda curve: len(curve.costs))
        remedy = "" if fewest.sweep.origin == Origin.IMPORTED or fewest.has_failed else "; `sweepctl extend` adds more"
        notes.append(
            f"The default is chosen among the {shared} of {measured} settings that every application has. "
            f"{fewest.name} has fewest{remedy}."
        )
    for curve in mix.curves:
        if barred := [str(setting) for setting in mix.shared if not (setting.untouched or curve.allows(setting))]:
            notes.append(f"{curve.name} fails, or breaks a limit of its sweep's goal, at {some_of(barred)}.")
        if not default.untouched and (active := curve.active_effect(default)):
            notes.append(f"{curve.name} leaves the GPU idle for a time. In its active window: {active}.")
        if not curve.allows(default):
            notes.append(f"{curve.name} breaks a limit of its sweep's goal even on an untouched GPU.")
    saving_pct, slowdown_pct = effect.saving.interval_pct, effect.slowdown.interval_pct
    if default.untouched:
        notes.append("No setting that they share saves energy within the limit: leave the GPUs as they are.")
    elif saving_pct is None:
        notes.append("Too few repeats for an interval. The best of many single runs flatters its saving a little.")
    elif saving_pct[0] < 0:
        notes.append("The saving's interval includes zero. More repeats would narrow it.")
    if slowdown_pct and limit_pct is not None and slowdown_pct[1] > limit_pct:
        notes.append(f"The slowdown's interval reaches past the {limit_pct:g}% limit.")
    pairs = list(zip(mix.curves, used, strict=True))
    if lucky := [f"{curve.name} at {setting}" for curve, setting in pairs if curve.is_lucky(setting)]:
        notes.append(f"Its neighbours or repeats do not bear out the result of {some_of(lucky)}. Measure it again.")
    if estimated := [curve.name for curve in mix.curves if isinstance(curve.costs[default].summary, Estimated)]:
        notes.append(f"The default was read from between the two nearest settings of {some_of(estimated)}.")
    origins = dict.fromkeys(curve.sweep.origin for curve in mix.curves)
    return notes + [ORIGINS[origin] for origin in origins if origin in ORIGINS]


def _default(mix: Mix, limit_pct: float | None) -> Setting:
    if len(mix.curves) == 1:
        winner = mix.curves[0].answer(limit_pct).winner
        return winner.measured.setting if winner and winner.beats_baseline else UNTOUCHED
    quick = [setting for setting in mix.settings if mix.slowdown(setting).keeps(limit_pct)]
    allowed = [setting for setting in quick if all(curve.allows(setting) for curve in mix.curves)]
    return min(allowed, key=lambda setting: (mix.energy(setting), mix.time(setting)), default=UNTOUCHED)


def advise(mix: Mix, max_slowdown_pct: float | None) -> Advice:
    """The setting with the greatest mean saving whose mean slowdown keeps the limit."""
    default = _default(mix, max_slowdown_pct)
    members, used, warnings = [], [], []
    for curve in mix.curves:
        is_exception = not curve.keeps(default, max_slowdown_pct)
        answer = curve.answer(max_slowdown_pct) if is_exception or len(mix.curves) == 1 else Answer(None)
        winner = answer.winner if answer.winner and answer.winner.beats_baseline else None
        own = (winner.point.setting if winner else UNTOUCHED) if is_exception else None
        used.append((winner.measured.setting if winner else UNTOUCHED) if is_exception else default)
        at_own = curve.effect(used[-1]) if is_exception else None
        members.append(Member(curve.name, mix.share(curve), curve.sweep, curve.effect(default), own, at_own))
        warnings += [
            f"{curve.name}: {doubt}" for doubt in dict.fromkeys([*doubts_among(answer.notes), *curve.warnings])
        ]
    effect = mix.effect([default] * len(members))
    notes = warnings + _notes(mix, default, used, effect, max_slowdown_pct)
    total_saving_pct = mix.total_saving_pct(default)
    if len(mix.curves) == 1 and winner:
        default = winner.point.setting  # without a cap that never bound
    if held_back := [member.name for member in members if _needs_more(member.own, default)]:
        notes.append(
            f"A held setting is where jobs start, and a held cap is their ceiling, so {some_of(held_back)} must run "
            "on GPUs without the hold."
        )
    return Advice(default, max_slowdown_pct, effect, total_saving_pct, mix.effect(used), members, notes, warnings)


def _needs_more(own: Setting | None, default: Setting) -> bool:
    """Whether `exec` cannot give an exception its setting while the default is held."""
    if own is None:
        return False
    if any(own.value(knob) is None for knob, _ in default.items()):
        return True
    return (own.power_limit_w or 0) > (default.power_limit_w or 0)

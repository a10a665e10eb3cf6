"""One default setting for a weighted mix of applications, and its exceptions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.analysis import effects, usage
from orchestrator.analysis.answer import Effect
from orchestrator.analysis.caveats import ORIGINS
from orchestrator.analysis.curve import Estimated, filled_in
from orchestrator.analysis.finite import finite_or_none
from orchestrator.analysis.goal import ROUNDING
from orchestrator.analysis.intervals import Ratio, weighted_ratio
from orchestrator.analysis.luck import lucky_points
from orchestrator.analysis.quantities import ENERGY, POWER, TIME
from orchestrator.analysis.study import is_adaptive
from orchestrator.analysis.summary import Place, Summary
from orchestrator.errors import InputError, SweepctlError
from orchestrator.records import Json, Origin, Point, Setting, Sweep
from orchestrator.units import some_of

UNTOUCHED = Setting()


class Application(NamedTuple):
    name: str
    weight: float
    sweep: Sweep
    summaries: list[Summary]
    """Its points, all with the same parameters."""


class Cost(NamedTuple):
    """Of one application at one setting, as shares of its baseline's."""

    summary: Summary
    energy: float
    time: float


class Curve:
    """One application's cost at each setting. Leaving the GPU alone is always among them."""

    def __init__(self, application: Application, wanted: Sequence[Setting]) -> None:
        self.name, self.weight, self.sweep, summaries = application
        if is_adaptive(self.sweep):
            params = summaries[0].point.params
            summaries = filled_in(summaries, [Place(Point(setting, params)) for setting in wanted])
        known = [s for s in summaries if s.mean_of(ENERGY) and s.mean_of(TIME)]
        baseline = next((summary for summary in known if summary.baseline), None)
        if baseline is None:
            raise SweepctlError(f"{self.name} has no valid baseline, so its savings are unknown. Leave it out.")
        self.baseline = baseline
        self.costs = {UNTOUCHED: Cost(baseline, 1.0, 1.0)}
        for summary in known:
            energy, time = ((summary.mean_of(name) or 0) / (baseline.mean_of(name) or 1) for name in (ENERGY, TIME))
            self.costs[summary.point.setting] = Cost(summary, energy, time)

    def ratio(self, setting: Setting, name: str) -> Ratio | None:
        """None where this is its baseline."""
        cost = self.costs[setting]
        if cost.summary is self.baseline:
            return None
        measured = cost.summary.ratio_to(self.baseline, name)
        return Ratio(cost.energy if name == ENERGY else cost.time, measured.error if measured else None)

    def effect(self, setting: Setting) -> Effect:
        return effects.effect(self.costs[setting].summary, self.baseline)

    def best_within(self, most_time: float) -> Setting:
        allowed = [setting for setting, cost in self.costs.items() if cost.time <= most_time]
        return min(allowed, key=lambda setting: (self.costs[setting].energy, self.costs[setting].time))

    def is_lucky(self, setting: Setting) -> bool:
        summaries = [cost.summary for cost in self.costs.values()]
        return any(self.costs[setting].summary in lucky_points(summaries, name) for name in (ENERGY, TIME))


class Mix:
    def __init__(self, applications: Sequence[Application]) -> None:
        models = sorted({application.sweep.gpu_name for application in applications} - {None}, key=str)
        if len(models) > 1:
            raise InputError(f"A setting is for one model, and these are {models[0]} and {models[1]}. Advise on each.")
        self.measured = list(dict.fromkeys(s.point.setting for one in applications for s in one.summaries))
        self.curves = [Curve(application, self.measured) for application in applications]
        self._total = sum(curve.weight for curve in self.curves)
        self.settings = [s for s in self.curves[0].costs if all(s in curve.costs for curve in self.curves)]
        """Those that every application has."""

    def share(self, curve: Curve) -> float:
        return curve.weight / self._total

    def energy(self, setting: Setting) -> float:
        return sum(self.share(curve) * curve.costs[setting].energy for curve in self.curves)

    def time(self, setting: Setting) -> float:
        return sum(self.share(curve) * curve.costs[setting].time for curve in self.curves)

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
            }
        )


def _notes(mix: Mix, default: Setting, used: Sequence[Setting], effect: Effect, limit_pct: float | None) -> list[str]:
    notes = []
    shared, measured = (len(set(settings) - {UNTOUCHED}) for settings in (mix.settings, mix.measured))
    if shared < measured:
        fewest = min(mix.curves, key=lambda curve: len(curve.costs))
        remedy = "" if fewest.sweep.origin == Origin.IMPORTED else "; `sweepctl extend` adds more"
        notes.append(
            f"The default is chosen among the {shared} of {measured} settings that every application has. "
            f"{fewest.name} has fewest{remedy}."
        )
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


def advise(mix: Mix, max_slowdown_pct: float | None) -> Advice:
    """The setting with the greatest mean saving whose mean slowdown keeps the limit."""
    most_time = float("inf") if max_slowdown_pct is None else 1 + max_slowdown_pct / 100 + ROUNDING
    allowed = [setting for setting in mix.settings if mix.time(setting) <= most_time]
    default = min(allowed, key=lambda setting: (mix.energy(setting), mix.time(setting)))
    members = []
    for curve in mix.curves:
        own = curve.best_within(most_time) if curve.costs[default].time > most_time else None
        at_own = None if own is None else curve.effect(own)
        members.append(Member(curve.name, mix.share(curve), curve.sweep, curve.effect(default), own, at_own))
    used = [default if member.own is None else member.own for member in members]
    effect = mix.effect([default] * len(members))
    notes = _notes(mix, default, used, effect, max_slowdown_pct)
    if held_back := [member.name for member in members if _needs_more(member.own, default)]:
        notes.append(
            f"A held setting is where jobs start, and a held cap is their ceiling, so {some_of(held_back)} must run "
            "on GPUs without the hold."
        )
    return Advice(default, max_slowdown_pct, effect, mix.total_saving_pct(default), mix.effect(used), members, notes)


def _needs_more(own: Setting | None, default: Setting) -> bool:
    """Whether `exec` cannot give an exception its setting while the default is held."""
    if own is None:
        return False
    if any(own.value(knob) is None for knob, _ in default.items()):
        return True
    return (own.power_limit_w or 0) > (default.power_limit_w or 0)

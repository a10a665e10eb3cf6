"""The recommendation as typed records, and its JSON."""

from dataclasses import dataclass, field

from orchestrator.analysis.drift import Drift
from orchestrator.analysis.finite import finite_or_none
from orchestrator.analysis.goal import goal_text
from orchestrator.analysis.quantities import Quantities
from orchestrator.records import Json, Params, Point, Setting, Sweep
from orchestrator.spec.model import Goal
from orchestrator.units import cell_text, percent_text, some_of


@dataclass(frozen=True)
class Estimate:
    """A change against the baseline, with its 95% interval."""

    pct: float | None = None
    interval_pct: tuple[float, float] | None = None

    def __str__(self) -> str:
        if self.pct is None:
            return "unknown"
        if self.interval_pct is None:
            return f"{percent_text(self.pct)}%"
        low, high = map(percent_text, self.interval_pct)
        return f"{percent_text(self.pct)}% ({low} to {high})"


@dataclass(frozen=True)
class Effect:
    saving: Estimate = Estimate()
    slowdown: Estimate = Estimate()

    def __str__(self) -> str:
        return f"energy saving {self.saving}, slowdown {self.slowdown}"

    def to_json(self) -> Json:
        return {
            "energy_saving_pct": self.saving.pct,
            "energy_saving_ci_pct": self.saving.interval_pct,
            "slowdown_pct": self.slowdown.pct,
            "slowdown_ci_pct": self.slowdown.interval_pct,
        }


@dataclass(frozen=True)
class Windows:
    """The effect over the whole run and from the GPU's first work to its last, for a job that leaves it long idle."""

    idle_pct: float
    whole: Effect
    active: Effect
    judged_on_active: bool
    """Which of the two the choice and the winner's own effect rest on."""


def _values_text(values: Quantities) -> str:
    return ", ".join(f"{name} = {'missing' if value is None else cell_text(value)}" for name, value in values.items())


@dataclass(frozen=True)
class Breach:
    run_id: int | None
    values: Quantities


@dataclass(frozen=True)
class LimitCheck:
    """How a point stands against one limit: by its means, and run by run."""

    limit: str
    means: Quantities
    runs: int
    breaches: list[Breach]

    def __str__(self) -> str:
        standing = f"{_values_text(self.means)} on average"
        if not self.breaches:
            return f"{standing}, and no run broke it"
        breaches = some_of([_values_text(breach.values) for breach in self.breaches])
        return f"{standing}, but {len(self.breaches)} of {self.runs} runs broke it ({breaches})"

    def to_json(self) -> Json:
        breaches = [{"run_id": breach.run_id, "values": breach.values} for breach in self.breaches]
        return {"limit": self.limit, "values": self.means, "runs": self.runs, "breaches": breaches}


@dataclass(frozen=True)
class Winner:
    point: Point
    """What to use. It lacks a ceiling that was set during the runs but never bound."""
    measured: Point
    beats_baseline: bool
    confirmed: bool
    runs: int
    objective_value: float | None
    objective_change_pct: float | None
    effect: Effect
    windows: Windows | None
    energy_j: float | None
    time_s: float | None
    power_w: float | None
    achieved: dict[str, float]
    """What the card ran at, by the name of the knob."""
    limits: list[LimitCheck]
    ties: list[Point]
    apply: list[str]
    undo: list[str]

    def to_json(self) -> Json:
        windows = self.windows
        return {
            **_point_json(self.point),
            "measured_setting": self.measured.setting.to_json(),
            "beats_baseline": self.beats_baseline,
            "confirmed": self.confirmed,
            "runs": self.runs,
            "objective_value": self.objective_value,
            "objective_change_pct": self.objective_change_pct,
            **self.effect.to_json(),
            "idle_pct": windows.idle_pct if windows else None,
            "whole_run": windows.whole.to_json() if windows else None,
            "active_window": windows.active.to_json() if windows else None,
            "energy_j": self.energy_j,
            "time_s": self.time_s,
            "power_w": self.power_w,
            "achieved": self.achieved,
            "limits": [check.to_json() for check in self.limits],
            "ties": [_point_json(tie) for tie in self.ties],
            "apply": self.apply,
            "undo": self.undo,
        }


def _point_json(point: Point) -> Json:
    return {"setting": point.setting.to_json(), "params": point.params}


@dataclass(frozen=True)
class Answer:
    winner: Winner | None
    """None if no point meets the goal's limits."""
    notes: list[str] = field(default_factory=list)

    def to_json(self) -> Json:
        if self.winner is None:
            return {"found": False, **_point_json(Point(Setting(), {})), **Effect().to_json(), "notes": self.notes}
        return {"found": True, **self.winner.to_json(), "notes": self.notes}


@dataclass(frozen=True)
class Group:
    """The answer among the runs that share these parameters."""

    params: Params
    answer: Answer


@dataclass(frozen=True)
class Recommendation:
    sweep: Sweep
    goal: Goal
    overall: Answer
    one_workload: bool
    """If not, only the answers of the groups mean anything."""
    drift: Drift | None
    groups: list[Group]

    def to_json(self) -> Json:
        sweep = self.sweep
        return finite_or_none(
            {
                "sweep": sweep.id,
                "name": sweep.name,
                "simulated": sweep.simulated,
                "origin": sweep.origin,
                "goal": goal_text(self.goal),
                **self.overall.to_json(),
                "one_workload": self.one_workload,
                "drift": _drift_json(self.drift) if self.drift else None,
                "groups": [{"for": group.params, **group.answer.to_json()} for group in self.groups],
            }
        )


def _drift_json(drift: Drift) -> Json:
    return {"energy_pct": drift.energy_pct, "ci_pct": drift.half_width_pct, "significant": drift.significant}

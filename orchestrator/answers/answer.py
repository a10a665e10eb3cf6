"""The recommendation as typed records, and its JSON."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto

from orchestrator.answers.bound import Bottleneck
from orchestrator.answers.drift import Drift
from orchestrator.answers.finite import finite_or_none
from orchestrator.answers.goal import goal_text
from orchestrator.answers.quantities import Quantities
from orchestrator.records import Json, Params, Point, Setting, Sweep
from orchestrator.spec.model import Goal
from orchestrator.status import Status
from orchestrator.units import cell_text, percent_text, some_of


class Doubt(str):
    """A note that weakens an answer. Whatever shows or applies the answer passes these on, as its warnings."""


def doubts_among(notes: Iterable[str]) -> list[str]:
    return [note for note in notes if isinstance(note, Doubt)]


@dataclass(frozen=True)
class Estimate:
    """A change against the baseline, with its 95% interval."""

    pct: float | None = None
    interval_pct: tuple[float, float] | None = None

    def to_json(self, name: str) -> Json:
        return {f"{name}_pct": self.pct, f"{name}_ci_pct": self.interval_pct}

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
        return self.saving.to_json("energy_saving") | self.slowdown.to_json("slowdown")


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


class Basis(StrEnum):
    """What an effect's intervals rest on."""

    REPEATS = auto()
    CURVE = auto()
    CARDS = auto()


@dataclass(frozen=True)
class Winner:
    point: Point
    """What to use. It lacks a ceiling that was set during the runs but never bound."""
    measured: Point
    beats_baseline: bool
    confirmed: bool
    runs: int
    cards: int
    basis: Basis
    objective_value: float | None
    objective_change_pct: float | None
    effect: Effect
    windows: Windows | None
    energy_j: float | None
    time_s: float | None
    power_w: float | None
    baseline_power_w: float | None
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
            "intervals_from": self.basis,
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
class TradeOffStep:
    """One choice on the way from the baseline to the winner."""

    max_slowdown_pct: float | None
    point: Point
    effect: Effect

    def to_json(self) -> Json:
        return {"max_slowdown_pct": self.max_slowdown_pct, **_point_json(self.point), **self.effect.to_json()}


@dataclass(frozen=True)
class TradeOff:
    steps: list[TradeOffStep]
    knee: TradeOffStep


@dataclass(frozen=True)
class Answer:
    winner: Winner | None
    """None if no point meets the goal's limits, or if the points cannot compete. The first note then says why."""
    notes: list[str] = field(default_factory=list)
    trade_off: TradeOff | None = None
    bottleneck: Bottleneck | None = None

    def to_json(self) -> Json:
        nothing = {**_point_json(Point(Setting(), {})), **Effect().to_json()}
        return {
            "found": self.winner is not None,
            **(self.winner.to_json() if self.winner else nothing),
            "trade_off": [step.to_json() for step in self.trade_off.steps] if self.trade_off else [],
            "knee": self.trade_off.knee.to_json() if self.trade_off else None,
            "bound": self.bottleneck.bound if self.bottleneck else None,
            "notes": self.notes,
            "warnings": doubts_among(self.notes),
        }


@dataclass(frozen=True)
class Group:
    """The answer among the runs that share these parameters."""

    params: Params
    answer: Answer

    def to_json(self) -> Json:
        return {"for": self.params, **self.answer.to_json()}


@dataclass(frozen=True)
class CardAnswer:
    own: "Recommendation"
    at_study_setting: Effect | None
    """What the study's setting does on this card."""

    def to_json(self) -> Json:
        own, sweep = self.own, self.own.sweep
        return {
            "sweep": sweep.id,
            **{name: getattr(sweep, name) for name in ("host", "gpu_uuid", "gpu_name")},
            **own.overall.to_json(),
            "found": own.found,
            "groups": [group.to_json() for group in own.groups],
            "at_study_setting": self.at_study_setting.to_json() if self.at_study_setting else None,
        }


def gpus_of(sweeps: Sequence[Sweep]) -> str:
    models = " and ".join(dict.fromkeys(sweep.gpu_name or "unnamed GPU" for sweep in sweeps))
    return f"{len(sweeps)} × {models}" if len(sweeps) > 1 else models


def card_of(sweeps: Sequence[Sweep]) -> str:
    """Such as `GPU 3`. It is empty for a study, and for an import that names no card."""
    number = Status.of(sweeps[0]).card_number if len(sweeps) == 1 else ""
    return number and f"GPU {number}"


def title_of(sweeps: Sequence[Sweep]) -> str:
    """Of a sweep or a study."""
    return replace(sweeps[-1], gpu_name=gpus_of(sweeps)).title if len(sweeps) > 1 else sweeps[0].title


_WINNER_KEYS = (
    *("measured_setting", "beats_baseline", "confirmed", "runs", "intervals_from", "objective_value"),
    *("objective_change_pct", "idle_pct", "whole_run", "active_window", "energy_j", "time_s", "power_w", "achieved"),
)
_WINNER_LISTS = ("limits", "ties", "apply", "undo")


@dataclass(frozen=True)
class Recommendation:
    sweep: Sweep
    """Of a study, the last."""
    goal: Goal
    overall: Answer
    one_workload: bool
    """Whether all points do the same work. If not, there is no overall winner, and the groups have the answers."""
    drift: Drift | None
    groups: list[Group]
    cards: list[CardAnswer] = field(default_factory=list)
    """Empty unless it is a study of several."""
    cards_comparable: bool = True
    """Whether the cards are of one model and share a setting. If not, only each card has an answer."""
    exec_line: str | None = None
    """The command that runs a job at the overall winner's setting."""

    @property
    def found(self) -> bool:
        if not self.cards_comparable:
            return any(card.own.found for card in self.cards)
        if not self.one_workload:
            return any(group.answer.winner for group in self.groups)
        return self.overall.winner is not None

    @property
    def warnings(self) -> list[str]:
        return doubts_among(self.overall.notes)

    @property
    def sweeps(self) -> list[Sweep]:
        return [card.own.sweep for card in self.cards] or [self.sweep]

    @property
    def title(self) -> str:
        return title_of(self.sweeps)

    def to_json(self) -> Json:
        sweep = self.sweep
        # Scripts that see `found` read a winner's keys, so they are there, empty, where the answers lie below.
        blank: Json = dict.fromkeys(_WINNER_KEYS) | {key: [] for key in _WINNER_LISTS} if self.found else {}
        return finite_or_none(
            {
                "sweep": sweep.id,
                "name": sweep.name,
                "simulated": sweep.simulated,
                "origin": sweep.origin,
                "goal": goal_text(self.goal),
                **(blank if self.overall.winner is None else {}),
                **self.overall.to_json(),
                "found": self.found,
                "exec": self.exec_line,
                "one_workload": self.one_workload,
                "drift": _drift_json(self.drift) if self.drift else None,
                "groups": [group.to_json() for group in self.groups],
                "cards": [card.to_json() for card in self.cards],
            }
        )


def _drift_json(drift: Drift) -> Json:
    return {"energy_pct": drift.energy_pct, "ci_pct": drift.half_width_pct, "significant": drift.significant}

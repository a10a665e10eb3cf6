"""The values that pass between layers: settings, points, runs and sweeps."""

import json
import os
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from functools import cached_property
from typing import Any, NamedTuple, Self, cast

from orchestrator.documents import Provenance, StoredSpec
from orchestrator.flags import BROKEN_JOB, Flag, Verdict
from orchestrator.knobs import Knob, every_knob

Scalar = bool | int | float | str
Params = dict[str, Scalar]
Json = dict[str, Any]
"""A JSON object at an edge: as it is stored, sent or printed."""
LONGEST_NAME = 200
"""Of a sweep or a lease."""


class State(StrEnum):
    """Where a sweep stands."""

    QUEUED = auto()
    WAITING = auto()
    RUNNING = auto()
    PAUSED = auto()
    DONE = auto()
    FAILED = auto()
    CANCELLED = auto()


class Origin(StrEnum):
    MEASURED = auto()
    SIMULATED = auto()
    REPLAYED = auto()
    IMPORTED = auto()
    PROFILED = auto()


class Stage(StrEnum):
    SEARCH = auto()
    CONFIRM = auto()
    PROFILE = auto()


class RunStatus(StrEnum):
    FINISHED = auto()
    FAILED = auto()


KNOBS = ("graphics_mhz", "memory_mhz", "power_limit_w")
"""The knobs that have columns of their own. `knobs.every_knob()` lists them all."""
ACTIVE = (State.QUEUED, State.WAITING, State.RUNNING)
ENDED = (State.DONE, State.FAILED, State.CANCELLED)
LABELS = ("tags", "labelled_at")
LAST_LINES = ". Its last lines:\n"
SITTING = "sitting"
"""The key of `Run.sitting` among a run's details."""
RUN_COLUMNS = (
    *("repeat", "baseline", "simulated", "time_s", "energy_j", "power_w", "achieved_mhz", "energy_source", "verdict"),
    *("flags", "uncertainty_j", "above_idle_j", "idle_power_w", "cpu_energy_j", "executions", "window_s"),
    *("achieved_memory_mhz", "enforced_limit_w", "temperature_c", "utilization_pct", "mechanism", "stage"),
    *("attempt", "status", "error", "started_at", "run_id"),
)
RESERVED_NAMES = frozenset({"sweep", "gpu_uuid", *KNOBS, *RUN_COLUMNS})


class _Columns(NamedTuple):
    graphics_mhz: int | None = None
    memory_mhz: int | None = None
    power_limit_w: float | None = None


class Setting(_Columns):
    """What is set on the GPU. None leaves a knob as it was found.

    As a tuple it holds the knobs in KNOBS. Any other is given by name, and `value`, `items` and `to_json` cover all.
    """

    others: dict[str, float]

    def __new__(
        cls,
        graphics_mhz: int | None = None,
        memory_mhz: int | None = None,
        power_limit_w: float | None = None,
        **others: float | None,
    ) -> Self:
        setting = super().__new__(cls, graphics_mhz, memory_mhz, power_limit_w)
        setting.others = {name: value for name, value in sorted(others.items()) if value is not None}
        return setting

    @classmethod
    def of(cls, values: Json) -> Self:
        """From knobs' names to their values."""
        return cls(**values)

    @classmethod
    def _make(cls, values: Any) -> Self:  # type: ignore[override]
        return cls(*values)

    def value(self, knob: Knob) -> float | None:
        return getattr(self, knob.name) if knob.name in KNOBS else self.others.get(knob.name)

    def items(self) -> list[tuple[Knob, float]]:
        """The knobs that are set, with their values."""
        return [(knob, value) for knob in every_knob() if (value := self.value(knob)) is not None]

    def with_value(self, knob: Knob, value: float | None) -> "Setting":
        return Setting.of(self.to_json() | {knob.name: value})

    def to_json(self) -> dict[str, float | None]:
        return {knob.name: self.value(knob) for knob in every_knob()} | self.others

    @property
    def untouched(self) -> bool:
        return not self.others and all(value is None for value in self)

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and self.others == getattr(other, "others", {})

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return super().__hash__()

    def __str__(self) -> str:
        return ", ".join(knob.text(value) for knob, value in self.items()) or "baseline"


UNTOUCHED = Setting()


def params_key(params: Params) -> str:
    return json.dumps(params, sort_keys=True, separators=(",", ":"))


def params_text(params: Params) -> str:
    return " ".join(f"{name}={value}" for name, value in params.items())


@dataclass(frozen=True)
class Point:
    setting: Setting
    params: Params

    @cached_property
    def key(self) -> str:
        """The point's identity within a sweep."""
        columns = ["-" if value is None else f"{value:.10g}" for value in self.setting]
        others = [f"{name}={value:.10g}" for name, value in self.setting.others.items()]
        return "/".join([*columns, params_key(self.params), *others])

    def __str__(self) -> str:
        return f"{self.setting} {params_text(self.params)}".strip()


class Sample(NamedTuple):
    """One row of telemetry. Time counts from the start of the run's window; `gpu` is the position in the sweep."""

    gpu: int
    t_us: int
    power_mw: int | None
    graphics_mhz: int | None = None
    memory_mhz: int | None = None
    temperature_c: int | None = None
    utilization_pct: int | None = None
    event_reasons: int | None = None
    energy_mj: int | None = None


@dataclass
class Run:
    """One measurement of a point. Time and energy are per execution of the workload."""

    repeat: int = 0
    attempt: int = 0
    stage: str = Stage.SEARCH
    status: str = RunStatus.FINISHED
    baseline: bool = False
    graphics_mhz: int | None = None
    memory_mhz: int | None = None
    power_limit_w: float | None = None
    mechanism: str | None = None
    params: Params = field(default_factory=dict)
    metrics: dict[str, float | None] = field(default_factory=dict)
    started_at: float | None = None
    wall_s: float | None = None
    window_s: float | None = None
    executions: float | None = None
    time_s: float | None = None
    energy_j: float | None = None
    power_w: float | None = None
    uncertainty_j: float | None = None
    above_idle_j: float | None = None
    idle_power_w: float | None = None
    cpu_energy_j: float | None = None
    energy_source: str | None = None
    achieved_mhz: float | None = None
    achieved_memory_mhz: float | None = None
    enforced_limit_w: float | None = None
    temperature_c: float | None = None
    utilization_pct: float | None = None
    verdict: str = Verdict.VALID
    flags: list[str] = field(default_factory=list)
    error: str | None = None
    details: Json = field(default_factory=dict)
    id: int | None = None

    @property
    def setting(self) -> Setting:
        return Setting(self.graphics_mhz, self.memory_mhz, self.power_limit_w, **self.details.get("knobs", {}))

    @setting.setter
    def setting(self, setting: Setting) -> None:
        self.graphics_mhz, self.memory_mhz, self.power_limit_w = setting
        self.details.pop("knobs", None)
        if setting.others:
            self.details["knobs"] = setting.others

    @property
    def active_time_s(self) -> float | None:
        """From the GPU's first work to its last, per execution."""
        return self.details.get("active_time_s")

    @property
    def active_energy_j(self) -> float | None:
        return self.details.get("active_energy_j")

    @property
    def point(self) -> Point:
        return Point(self.setting, self.params)

    @property
    def usable(self) -> bool:
        return self.status == RunStatus.FINISHED and self.verdict != Verdict.INVALID

    @property
    def job_failed(self) -> bool:
        """Whether the job crashed, hung or gave a wrong result. A fault of the measurement does not count."""
        if self.status == RunStatus.FAILED:
            return Flag.UNSUPPORTED not in self.flags
        return not BROKEN_JOB.isdisjoint(self.flags)

    @property
    def sitting(self) -> int:
        """0, or the number of the extension that measured it."""
        return int(self.details.get(SITTING, 0))


def without_output(message: str | None) -> str | None:
    """A message without the job's output that it quotes. Output can hold secrets, so only its owner sees it."""
    return message and message.partition(LAST_LINES)[0]


def new_id() -> str:
    """A sweep id: random, so that nodes can share or merge databases, and led by a letter, so that it stays text."""
    return "s" + os.urandom(5).hex()


@dataclass
class Sweep:
    id: str
    name: str
    state: str = State.QUEUED
    reason: str | None = None
    origin: str = Origin.MEASURED
    owner: str | None = None
    host: str | None = None
    gpu_uuid: str | None = None
    gpu_name: str | None = None
    driver: str | None = None
    seed: int = 0
    runs_planned: int = 0
    runs_done: int = 0
    created_at: float = 0.0
    ended_at: float | None = None
    spec: StoredSpec = field(default_factory=StoredSpec)
    provenance: Provenance = field(default_factory=Provenance)

    @property
    def simulated(self) -> bool:
        return self.origin in (Origin.SIMULATED, Origin.REPLAYED)

    @property
    def gpu_count(self) -> int:
        """How many GPUs each of its runs measured together."""
        return max(1, len(self.provenance.get("gpus") or ()))

    @property
    def title(self) -> str:
        """Name and GPU, marked unless sweepctl measured it on hardware."""
        mark: dict[str, str] = {
            Origin.SIMULATED: " [simulated]",
            Origin.REPLAYED: " [simulated: replayed]",
            Origin.IMPORTED: " [imported]",
        }
        return f"{self.name} on {self.gpu_name or 'an unnamed GPU'}{mark.get(self.origin, '')}"

    def status(self) -> Json:
        """What `status` reports: everything but the bulky parts."""
        brief = {name: value for name, value in vars(self).items() if name not in ("spec", "provenance")}
        return brief | {"simulated": self.simulated}


class Labelled(NamedTuple):
    """What `rename` and `tag` change. The database has the last word on these, since any node may change them."""

    name: str
    provenance: Provenance
    """Its `tags`, and `labelled_at`, as far as it has them."""

    @classmethod
    def of(cls, name: str, provenance: Provenance) -> Self:
        return cls(
            name,
            cast(Provenance, {key: value for key, value in provenance.items() if key in LABELS and value is not None}),
        )


@dataclass
class Sum:
    """One GPU's energy over a long time, and how much of the time that covers."""

    energy_j: float = 0.0
    metered_s: float = 0.0
    from_counter: bool = True
    power_w: float | None = None
    """At the last reading."""
    idle_j: float = 0.0
    idle_s: float = 0.0
    """The part of both in which the GPU did no work."""

    def plus(self, other: "Sum", sign: int = 1) -> "Sum":
        added = ("energy_j", "metered_s", "idle_j", "idle_s")
        return replace(self, **{name: getattr(self, name) + sign * getattr(other, name) for name in added})

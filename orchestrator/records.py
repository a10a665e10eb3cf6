"""The values that pass between layers: settings, points, runs and sweeps."""

import json
import secrets
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

Scalar = bool | int | float | str
Params = dict[str, Scalar]

KNOBS = ("graphics_mhz", "memory_mhz", "power_limit_w")
ENDED = ("done", "failed", "cancelled")
LAST_LINES = ". Its last lines:\n"
RUN_COLUMNS = (
    *("repeat", "baseline", "simulated", "time_s", "energy_j", "power_w", "achieved_mhz", "energy_source", "verdict"),
    *("flags", "uncertainty_j", "above_idle_j", "idle_power_w", "cpu_energy_j", "executions", "window_s"),
    *("achieved_memory_mhz", "enforced_limit_w", "temperature_c", "utilization_pct", "mechanism", "stage"),
    *("attempt", "status", "error", "started_at", "run_id"),
)
RESERVED_NAMES = frozenset({"sweep", "gpu_uuid", *KNOBS, *RUN_COLUMNS})


class Setting(NamedTuple):
    """What is set on the GPU. None leaves a knob as it was found."""

    graphics_mhz: int | None = None
    memory_mhz: int | None = None
    power_limit_w: float | None = None

    @property
    def untouched(self) -> bool:
        return self == (None, None, None)

    def __str__(self) -> str:
        forms = ("{:g} MHz", "memory {:g} MHz", "{:g} W")
        return ", ".join(form.format(v) for form, v in zip(forms, self, strict=True) if v is not None) or "baseline"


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
        return "/".join("-" if v is None else f"{v:.10g}" for v in self.setting) + "/" + params_key(self.params)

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
    stage: str = "search"
    status: str = "finished"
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
    verdict: str = "valid"
    flags: list[str] = field(default_factory=list)
    error: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    id: int | None = None

    @property
    def setting(self) -> Setting:
        return Setting(self.graphics_mhz, self.memory_mhz, self.power_limit_w)

    @property
    def point(self) -> Point:
        return Point(self.setting, self.params)

    @property
    def usable(self) -> bool:
        return self.status == "finished" and self.verdict != "invalid"


def without_output(message: str | None) -> str | None:
    """A message without the job's output that it quotes. Output can hold secrets, so only its owner sees it."""
    return message and message.partition(LAST_LINES)[0]


def new_id() -> str:
    """A sweep id: random, so that nodes can share or merge databases, and led by a letter, so that it stays text."""
    return "s" + secrets.token_hex(5)


@dataclass
class Sweep:
    id: str
    name: str
    state: str = "queued"
    reason: str | None = None
    origin: str = "measured"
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
    spec: dict[str, Any] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)

    @property
    def simulated(self) -> bool:
        return self.origin in ("simulated", "replayed")

    @property
    def title(self) -> str:
        """Name and GPU, marked unless sweepctl measured it on hardware."""
        mark = {"simulated": " [simulated]", "replayed": " [simulated: replayed]", "imported": " [imported]"}
        return f"{self.name} on {self.gpu_name or 'an unnamed GPU'}{mark.get(self.origin, '')}"

    def status(self) -> dict[str, Any]:
        """What `status` reports: everything but the bulky parts."""
        brief = {name: value for name, value in vars(self).items() if name not in ("spec", "provenance")}
        return brief | {"simulated": self.simulated}

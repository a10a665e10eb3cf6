"""What every GPU, real or simulated, offers its callers."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from orchestrator.errors import InputError, SweepctlError

Knob = Literal["power_limit", "application_clocks", "memory_lock", "graphics_lock"]
Value = tuple[int, ...]
"""Milliwatts for the limit, (memory, graphics) MHz for application clocks, (low, high) MHz for a lock."""

POWER_CAP = 0x4
POWER_BRAKE = 0x80
BOARD_LIMIT = 0x200
THERMAL = 0x20 | 0x40
HARDWARE_SLOWDOWN = 0x8
RELIABILITY = 0x400


class GpuError(SweepctlError):
    """The driver failed a call."""


class GpuLostError(GpuError):
    """The GPU is unreachable."""


class RefusedError(GpuError):
    """A setter was turned down, and changed nothing."""

    exit_status = 2


class UnsupportedError(RefusedError):
    """This card or driver lacks the control."""


@dataclass
class GpuInfo:
    index: int
    uuid: str
    name: str
    driver: str
    clocks_mhz: dict[int, list[int]] = field(default_factory=dict)
    """Ascending graphics clocks at each memory clock."""
    memory_mhz: int | None = None
    min_limit_w: float | None = None
    max_limit_w: float | None = None
    default_limit_w: float | None = None
    power_limit_w: float | None = None
    application_clocks_mhz: list[int] | None = None
    default_application_clocks_mhz: list[int] | None = None
    has_graphics_lock: bool = True
    has_memory_lock: bool = False
    power_is_averaged: bool = False
    persistence: bool | None = None
    mig: bool | None = None
    memory_bytes: int | None = None
    refusal: str | None = None
    """Why no setter can work for this process, when that is known without calling one."""
    origin: str = "measured"

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "GpuInfo":
        info = cls(**data)
        info.clocks_mhz = {int(memory): clocks for memory, clocks in info.clocks_mhz.items()}
        return info

    def graphics_clocks(self, memory_mhz: int | None = None) -> list[int]:
        """The graphics clocks at a memory clock, by default the one in use."""
        chosen = memory_mhz or self.memory_mhz
        return self.clocks_mhz.get(chosen or 0) or self.clocks_mhz.get(max(self.clocks_mhz, default=0), [])

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.name})"


class Controls(NamedTuple):
    """The settings that can be read back. Clock locks cannot."""

    power_limit_mw: int | None
    enforced_limit_mw: int | None
    application_clocks_mhz: Value | None


class State(NamedTuple):
    """The readings that cost microseconds."""

    t_s: float
    power_w: float | None
    graphics_mhz: int | None
    memory_mhz: int | None
    temperature_c: int | None
    utilization_pct: int | None
    event_reasons: int | None


class Gpu(Protocol):
    info: GpuInfo

    def write(self, knob: Knob, value: Value | None) -> None:
        """Set a knob, or with None reset it."""

    def controls(self) -> Controls: ...

    def state(self) -> State: ...

    def drain(self) -> list[tuple[float, float]]:
        """The driver's buffered (time, watts) samples since the last call."""

    def energy_j(self) -> float | None: ...

    def processes(self) -> list[int]: ...


def select(gpus: list[GpuInfo], wanted: int | str) -> GpuInfo:
    """The GPU with an NVML index or a UUID. As in CUDA, "GPU-" and enough of a UUID to tell it apart will do."""
    text = str(wanted).strip().lower()
    for gpu in gpus:
        if text in (str(gpu.index), gpu.uuid.lower(), gpu.uuid.lower().removeprefix("gpu-")):
            return gpu
    begun = [gpu for gpu in gpus if len(text) > len("gpu-") and gpu.uuid.lower().startswith(text)]
    if len(begun) == 1:
        return begun[0]
    present = ", ".join(f"{gpu.index} ({gpu.uuid})" for gpu in gpus) or "none"
    raise InputError(
        f"gpus: there is {'more than one' if begun else 'no'} GPU {wanted}. Present: {present}. See `sweepctl gpus`."
    )

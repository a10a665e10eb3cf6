"""What every GPU, real or simulated, offers its callers."""

import enum
import functools
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, Protocol, runtime_checkable

from orchestrator.errors import InputError, SweepctlError
from orchestrator.hardware import GpuInfo
from orchestrator.knobs import Value

Writes = dict[str, Value]
"""Values by the names of their controls, in the order of writing."""
DRIVER_TIMEOUT_S = 15.0
BUSY_PCT = 30
SHORTEST_ACTIVITY_S = 0.12
"""The counters refresh every 100 ms, and two readings of one refresh say nothing."""


class Throttle(enum.Flag):
    """Why the clock is lower than it could be."""

    NONE = 0
    POWER_CAP = enum.auto()
    POWER_SUPPLY = enum.auto()
    """The board or its supply asked for less power."""
    THERMAL = enum.auto()
    HARDWARE = enum.auto()
    """The hardware protects itself, for another or an unstated reason."""


# 0x2 no longer shows a lock, and 0x400 shows on healthy cards, so neither has a meaning here.
_MEANINGS = {
    0x4: Throttle.POWER_CAP,
    0x40: Throttle.THERMAL,  # by the hardware
    0x20: Throttle.THERMAL,  # by the driver
    0x80: Throttle.POWER_SUPPLY,  # the external power brake
    0x200: Throttle.POWER_SUPPLY,  # the board's limit
    0x8: Throttle.HARDWARE,  # it can also show while the clock changes
}


@functools.cache
def throttle_of(bits: int) -> Throttle:
    throttle = Throttle.NONE
    for bit, meaning in _MEANINGS.items():
        if bits & bit:
            throttle |= meaning
    return throttle


@functools.cache
def bits_of(throttle: Throttle) -> int:
    return sum(bit for bit, meaning in _MEANINGS.items() if meaning in throttle)


class GpuError(SweepctlError):
    """The driver failed a call."""


class GpuLostError(GpuError):
    """The GPU is unreachable."""


class RefusedError(GpuError):
    """A setter was turned down, and changed nothing."""

    exit_status = 2


class UnsupportedError(RefusedError):
    """This card or driver lacks the control."""


class UnknownOrderError(InputError):
    """Nobody can tell which cards some numbers mean."""


class Controls(NamedTuple):
    """The settings that can be read back. Clock locks cannot."""

    values: Writes
    enforced_limit_mw: int | None
    """The lowest of all limits on power: ours, and others such as the chassis's."""
    modes: Mapping[str, str] = MappingProxyType({})
    """Settings that sweepctl reads and never writes, in words: "persistence mode" may be "on"."""


class GpuState(NamedTuple):
    """The readings that cost microseconds."""

    t_s: float
    power_w: float | None
    graphics_mhz: int | None
    memory_mhz: int | None
    temperature_c: int | None
    utilization_pct: int | None
    event_reasons: int | None
    """`throttle`, as samples store it."""
    enforced_limit_mw: int | None = None
    """Read only while power holds the clock down, which is when it matters."""
    memory_utilization_pct: int | None = None

    @property
    def throttle(self) -> Throttle:
        return Throttle.NONE if self.event_reasons is None else throttle_of(self.event_reasons)


class GpuProcess(NamedTuple):
    """A process that has the GPU open."""

    pid: int
    graphics: bool = False
    """It only draws, as a desktop does."""


class Activity(NamedTuple):
    """How much of the card was at work, as means over a stretch of time."""

    graphics_pct: float | None = None
    """The share of the time in which any kernel ran."""
    sm_pct: float | None = None
    """The same for each multiprocessor, averaged over all of them. Waiting for memory counts as work."""
    dram_pct: float | None = None
    """Memory traffic, as a share of the most that the memory can carry."""
    occupancy_pct: float | None = None
    integer_pct: float | None = None
    tensor_pct: float | None = None
    fp64_pct: float | None = None
    fp32_pct: float | None = None
    fp16_pct: float | None = None


class ActivityCounters(Protocol):
    """A card's performance counters. They need no rights, and reading them changes nothing."""

    name: str
    failure: str | None
    """Why the latest reading failed. Counters can come back, so a failure is no reason to stop asking."""

    def read(self) -> Activity | None:
        """The means since the call before, which must be `SHORTEST_ACTIVITY_S` ago. None on the first call."""

    def close(self) -> None: ...


@runtime_checkable
class HasCounters(Protocol):
    def open_counters(self) -> ActivityCounters | None:
        """None if the card has none. Each caller gets a stream of readings of its own."""


def counters_of(gpu: "Gpu") -> ActivityCounters | None:
    return gpu.open_counters() if isinstance(gpu, HasCounters) else None


@runtime_checkable
class HasProcessUtilization(Protocol):
    def process_utilization(self) -> dict[int, int]:
        """By PID, in proportion to the time in which its kernels ran since the call before."""


def utilization_by_process(gpu: "Gpu") -> dict[int, int]:
    """Empty where the card does not say."""
    return gpu.process_utilization() if isinstance(gpu, HasProcessUtilization) else {}


class Gpu(Protocol):
    info: GpuInfo

    def write(self, control: str, value: Value | None) -> None:
        """Set a control, or with None reset it."""

    def controls(self) -> Controls: ...

    def state(self) -> GpuState: ...

    def drain(self) -> list[tuple[float, float]]:
        """The driver's buffered (time, watts) samples since the last call."""

    def energy_j(self) -> float | None: ...

    def has_contexts(self) -> bool:
        """Whether some process has memory on the card, listed or not."""

    def clients(self) -> list[GpuProcess] | None:
        """None if the list cannot be read, which is not the same as nobody."""


def works_unlisted(gpu: Gpu) -> bool:
    """Whether a card on which no process of note is listed is busy all the same.

    A list leaves out what lies beyond the caller's container, and may leave out the clients of an MPS server.
    """
    return (gpu.state().utilization_pct or 0) >= BUSY_PCT and gpu.has_contexts()


def matching(gpus: Sequence[GpuInfo], wanted: int | str) -> list[GpuInfo]:
    """The GPUs that an index, a UUID or a MIG id could mean. As in CUDA, the start of an id will do."""
    text = str(wanted).strip().lower()
    if text.startswith("mig-gpu-"):  # the older form, MIG-GPU-UUID/INSTANCE/INSTANCE
        text = text.removeprefix("mig-").partition("/")[0]
    for gpu in gpus:
        if text in (str(gpu.index), gpu.uuid.lower(), gpu.uuid.lower().removeprefix("gpu-")):
            return [gpu]
    if len(text) <= len("gpu-"):
        return []
    return [gpu for gpu in gpus if any(uuid.lower().startswith(text) for uuid in (gpu.uuid, *gpu.mig_uuids))]


def select(gpus: Sequence[GpuInfo], wanted: int | str) -> GpuInfo:
    """The one GPU that `wanted` means."""
    found = matching(gpus, wanted)
    if len(found) == 1:
        return found[0]
    present = ", ".join(f"{gpu.index} ({gpu.uuid})" for gpu in gpus) or "none"
    raise InputError(
        f"gpus: there is {'more than one' if found else 'no'} GPU {wanted}. Present: {present}. See `sweepctl gpus`."
    )


def select_each(gpus: Sequence[GpuInfo], wanted: Iterable[int | str]) -> list[GpuInfo]:
    """The GPUs that are wanted, in that order, each once."""
    chosen = [select(gpus, one) for one in wanted]
    return list({gpu.uuid: gpu for gpu in chosen}.values())

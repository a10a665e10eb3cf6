"""The knobs that a setting can turn. Each is defined once, here, and every other layer asks this table.

A knob is what a spec sweeps. A control is what a driver writes: the graphics clock has two, a lock and the
application clocks. How a back end spells a control is that back end's business.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from orchestrator import units
from orchestrator.flags import Flag
from orchestrator.hardware import GpuInfo

Value = tuple[int, ...]
"""A control's arguments: milliwatts for the limit, (memory, graphics) MHz for application clocks, (low, high) MHz
for a lock."""
Chosen = Mapping[str, float]
"""The values that one setting gives, by the names of their knobs."""
UNKNOWN = -(2**31)
"""Stands in a Value for a number that cannot be had. It is printed as a placeholder, and never written."""
POWER_STEP_W = 25.0


class Control:
    """Something that a driver sets. As defined here it can be read back, and is undone by writing what was found."""

    readable = True
    has_reset = False
    not_applied = Flag.SETTINGS_CHANGED
    """The flag of a run in which it read back otherwise than it was written."""

    def __init__(self, name: str, label: str, arguments: int = 1) -> None:
        self.name = name
        """Its key in journals and in a run's `mechanism`."""
        self.label = label
        self.arguments = arguments

    def available(self, gpu: GpuInfo) -> bool:
        """Whether the card may have it. A knob's range says whether it is of any use."""
        return True

    def found(self, gpu: GpuInfo) -> Value | None:
        """Its value when the card was surveyed."""
        return None

    def as_found(self, gpu: GpuInfo, value: Value) -> GpuInfo:
        """The card's description, had this value been found."""
        return gpu

    def default(self, gpu: GpuInfo) -> Value | None:
        """What its reset call leaves, if it has one and that can be read."""
        return None

    def way_back(self, gpu: GpuInfo, found: Value | None, return_lock_mhz: Value | None) -> Value | None:
        """What undoes a write: a value, or None for the reset call. Custody, `plan` and `best` all ask here."""
        return (UNKNOWN,) if found is None else found

    def text(self, value: Value) -> str:
        return ", ".join(map(str, value))


class _PowerLimit(Control):
    not_applied = Flag.CAP_NOT_APPLIED

    def found(self, gpu: GpuInfo) -> Value | None:
        return None if gpu.power_limit_w is None else (round(gpu.power_limit_w * 1000),)

    def as_found(self, gpu: GpuInfo, value: Value) -> GpuInfo:
        return replace(gpu, power_limit_w=value[0] / 1000)

    def text(self, value: Value) -> str:
        return f"{value[0] / 1000:g} W"


class _ApplicationClocks(Control):
    has_reset = True
    not_applied = Flag.CLOCK_NOT_APPLIED

    def available(self, gpu: GpuInfo) -> bool:
        return gpu.application_clocks_mhz is not None

    def found(self, gpu: GpuInfo) -> Value | None:
        return None if gpu.application_clocks_mhz is None else tuple(gpu.application_clocks_mhz)

    def as_found(self, gpu: GpuInfo, value: Value) -> GpuInfo:
        return replace(gpu, application_clocks_mhz=list(value), memory_mhz=value[0])

    def default(self, gpu: GpuInfo) -> Value | None:
        return None if gpu.default_application_clocks_mhz is None else tuple(gpu.default_application_clocks_mhz)

    def way_back(self, gpu: GpuInfo, found: Value | None, return_lock_mhz: Value | None) -> Value | None:
        # Only the reset call gives auto boost back, so it is used whenever the defaults were in force.
        return None if found == self.default(gpu) else found

    def text(self, value: Value) -> str:
        return f"{super().text(value)} MHz"


class _MemoryLock(Control):
    readable = False
    has_reset = True

    def available(self, gpu: GpuInfo) -> bool:
        return gpu.has_memory_lock

    def way_back(self, gpu: GpuInfo, found: Value | None, return_lock_mhz: Value | None) -> Value | None:
        return None


class _GraphicsLock(Control):
    readable = False
    has_reset = True

    def available(self, gpu: GpuInfo) -> bool:
        return gpu.has_graphics_lock

    def way_back(self, gpu: GpuInfo, found: Value | None, return_lock_mhz: Value | None) -> Value | None:
        return return_lock_mhz

    def text(self, value: Value) -> str:
        return f"{value[-1]} MHz"


LIMIT = _PowerLimit("power_limit", "power limit")
APPLICATION_CLOCKS = _ApplicationClocks("application_clocks", "application clocks", arguments=2)
MEMORY_LOCK = _MemoryLock("memory_lock", "memory clock lock", arguments=2)
GRAPHICS_LOCK = _GraphicsLock("graphics_lock", "graphics clock lock", arguments=2)
LOCKS = frozenset({MEMORY_LOCK, GRAPHICS_LOCK})

# In the order of writing: the limit is in force before a clock rises, and locks go on top of application clocks.
_controls: dict[str, Control] = {
    control.name: control for control in (LIMIT, APPLICATION_CLOCKS, MEMORY_LOCK, GRAPHICS_LOCK)
}


class Range(NamedTuple):
    """The values of a knob that a card allows."""

    low: float
    high: float
    listed: tuple[int, ...] = ()
    """Ascending. If there are any, the card takes no others."""
    step: float = 1
    """The spacing of "all" where none are listed."""
    reachable: float | None = None
    """Where "max" ends, if the card is known to fall short of `high`."""


@dataclass(frozen=True, eq=False)
class Knob:
    name: str
    """Its key in specs, JSON and exports. It ends in the unit."""
    label: str
    """What people call it, as on a chart's axis."""
    unit: str
    template: str
    """How a value is printed within a setting."""
    parse: Callable[[object], float]
    allowed: Callable[[GpuInfo, Chosen], Range | None]
    """Its range on a card, given the value of the knob that it depends on. None if the card lacks it."""
    found: Callable[[GpuInfo], float | None]
    """The value that the card works at when the knob is left alone."""
    controls: Mapping[Control, Callable[[GpuInfo, Chosen], Value]]
    """The controls that can set it, best first, each with what to write."""
    depends_on: "Knob | None" = None
    takes_shares: bool = False
    """Whether a spec may give it as a share of the value found, like "70%"."""
    achieved: str | None = None
    """The attribute of a run that holds what the card really did."""
    unbound_flag: Flag | None = None
    """The flag of a run in which its value made no difference."""

    def text(self, value: float) -> str:
        return self.template.format(value)

    def control_on(self, gpu: GpuInfo, avoided: Collection[Control] = ()) -> Control | None:
        """The control that sets it on this card, if any does."""
        return next((control for control in self.controls if control not in avoided and control.available(gpu)), None)


_knobs: dict[str, Knob] = {}


def register(knob: Knob) -> Knob:
    """Add a knob. It must happen before `orchestrator.spec` is imported, which makes a key for each."""
    _knobs[knob.name] = knob
    for control in knob.controls:
        _controls.setdefault(control.name, control)
    return knob


def every_knob() -> list[Knob]:
    return list(_knobs.values())


def knob_named(name: str) -> Knob:
    return _knobs[name]


def every_control() -> list[Control]:
    return list(_controls.values())


def control_named(name: str) -> Control:
    return _controls[name]


def _memory_chosen(chosen: Chosen) -> int | None:
    return round(chosen[MEMORY_CLOCK.name]) if MEMORY_CLOCK.name in chosen else None


def _graphics_range(gpu: GpuInfo, chosen: Chosen) -> Range | None:
    clocks = gpu.graphics_clocks(_memory_chosen(chosen))
    if not clocks:
        return None
    reachable_mhz = None
    if gpu.reachable_mhz is not None:
        reachable_mhz = next((clock for clock in clocks if clock >= gpu.reachable_mhz), None)
    if gpu.found_lock_mhz is not None:
        reachable_mhz = min(gpu.found_lock_mhz[1], reachable_mhz or clocks[-1])
    return Range(clocks[0], clocks[-1], tuple(clocks), reachable=reachable_mhz)


def _graphics_found(gpu: GpuInfo) -> float | None:
    """Left alone, a card boosts as high as it can."""
    allowed = _graphics_range(gpu, {})
    if allowed is None:
        return None
    return allowed.high if allowed.reachable is None else allowed.reachable


def _memory_range(gpu: GpuInfo, chosen: Chosen) -> Range | None:
    clocks = tuple(sorted(gpu.clocks_mhz))
    return Range(clocks[0], clocks[-1], clocks) if clocks else None


def _limit_range(gpu: GpuInfo, chosen: Chosen) -> Range | None:
    if gpu.min_limit_w is None or gpu.max_limit_w is None or gpu.power_limit_w is None:
        return None
    return Range(gpu.min_limit_w, gpu.max_limit_w, step=POWER_STEP_W, reachable=gpu.ceiling_w)


def _clock_pair(gpu: GpuInfo, chosen: Chosen) -> Value:
    """Application clocks are set as a pair, so the half that was not chosen stays as near as it can to what it is."""
    memory_mhz = _memory_chosen(chosen)
    if memory_mhz is None:
        memory_mhz = UNKNOWN if gpu.memory_mhz is None else gpu.memory_mhz
    if GRAPHICS_CLOCK.name in chosen:
        return memory_mhz, round(chosen[GRAPHICS_CLOCK.name])
    found_mhz = UNKNOWN if gpu.application_clocks_mhz is None else gpu.application_clocks_mhz[1]
    supported = gpu.clocks_mhz.get(memory_mhz, [found_mhz])
    return memory_mhz, min(supported, key=lambda clock: abs(clock - found_mhz))


def _locked_at(clock_mhz: float) -> Value:
    return round(clock_mhz), round(clock_mhz)


MEMORY_CLOCK: Knob = Knob(
    name="memory_mhz",
    label="memory clock",
    unit="MHz",
    template="memory {:g} MHz",
    parse=units.megahertz,
    allowed=_memory_range,
    found=lambda gpu: gpu.memory_mhz,
    controls={MEMORY_LOCK: lambda gpu, chosen: _locked_at(chosen["memory_mhz"]), APPLICATION_CLOCKS: _clock_pair},
    achieved="achieved_memory_mhz",
)
GRAPHICS_CLOCK: Knob = Knob(
    name="graphics_mhz",
    label="graphics clock",
    unit="MHz",
    template="{:g} MHz",
    parse=units.megahertz,
    allowed=_graphics_range,
    found=_graphics_found,
    controls={GRAPHICS_LOCK: lambda gpu, chosen: _locked_at(chosen["graphics_mhz"]), APPLICATION_CLOCKS: _clock_pair},
    depends_on=MEMORY_CLOCK,
    achieved="achieved_mhz",
)
POWER_LIMIT: Knob = Knob(
    name="power_limit_w",
    label="power limit",
    unit="W",
    template="{:g} W",
    parse=units.watts,
    allowed=_limit_range,
    found=lambda gpu: gpu.power_limit_w,
    controls={LIMIT: lambda gpu, chosen: (round(chosen["power_limit_w"] * 1000),)},
    takes_shares=True,
    unbound_flag=Flag.CAP_NOT_BINDING,
)
register(GRAPHICS_CLOCK)
register(MEMORY_CLOCK)
register(POWER_LIMIT)

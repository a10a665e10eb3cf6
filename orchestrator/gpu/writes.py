"""From a setting to the writes that realise it, and to those that undo them."""

from collections.abc import Collection, Iterable, Sequence

from orchestrator.gpu.device import UnsupportedError, Writes
from orchestrator.hardware import GpuInfo
from orchestrator.knobs import GRAPHICS_LOCK, LIMIT, LOCKS, MEMORY_LOCK, Control, Value, control_named, every_control
from orchestrator.records import Setting

Undo = dict[str, Value | None]
"""For each control that was written, the value that puts it back, or None for its reset call."""
LIMIT_ROUNDING_MW = 1000
"""A card may round the limit that it is given to a whole watt."""
UNENFORCED_RATIO = 1.25
"""A card whose mean draw is this far over its limit does not enforce it. A capped H100 overshoots only for moments."""


def differ(control: str, one: Value | None, other: Value | None) -> bool:
    """Whether two values of a control are known to be different."""
    if one is None or other is None:
        return False
    return abs(one[0] - other[0]) >= LIMIT_ROUNDING_MW if control == LIMIT.name else one != other


def avoided_by(mechanism: str) -> frozenset[Control]:
    """The controls that a spec's `mechanism` rules out from the start."""
    return LOCKS if mechanism == "application" else frozenset()


def writes_for(gpu: GpuInfo, setting: Setting, avoided: Collection[Control] = (), ranged: bool = False) -> Writes:
    """With `ranged` a lock reaches down to the lowest listed clock, so that an empty card can idle."""
    chosen = {knob.name: value for knob, value in setting.items()}
    values = {}
    for knob, _ in setting.items():
        control = knob.control_on(gpu, avoided)
        if control is None:
            raise UnsupportedError(f"{gpu} has no way to set its {knob.label}. Leave {knob.name} out.")
        values[control] = knob.controls[control](gpu, chosen)
    for lock, listed_mhz in ((GRAPHICS_LOCK, gpu.graphics_clocks()), (MEMORY_LOCK, gpu.clocks_mhz)):
        if ranged and lock in values:
            values[lock] = (min([*listed_mhz, *values[lock]]), values[lock][1])
    return {control.name: values[control] for control in every_control() if control in values}


def undo_for(
    gpu: GpuInfo, written: Iterable[str], return_lock_mhz: Sequence[int] | None = None, found: Writes | None = None
) -> Undo:
    """What puts these controls back to `found`, by default to how the card was surveyed, with its hold."""
    return_lock = tuple(return_lock_mhz or gpu.found_lock_mhz or ()) or None
    undo: Undo = {}
    for control in map(control_named, written):
        if control.name in gpu.held:
            undo[control.name] = tuple(gpu.held[control.name])
            continue
        value = control.found(gpu) if found is None else found.get(control.name)
        undo[control.name] = control.way_back(gpu, value, return_lock)
    return undo

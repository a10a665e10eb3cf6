"""From a setting to the writes that realise it, and to those that undo them."""

from collections.abc import Collection, Iterable, Sequence

from orchestrator.gpu.device import GpuInfo, UnsupportedError, Value, Writes
from orchestrator.knobs import LOCKS, Control, control_named, every_control
from orchestrator.records import Setting

Undo = dict[str, Value | None]
"""For each control that was written, the value that puts it back, or None for its reset call."""


def avoided_by(mechanism: str) -> frozenset[Control]:
    """The controls that a spec's `mechanism` rules out from the start."""
    return LOCKS if mechanism == "application" else frozenset()


def writes_for(gpu: GpuInfo, setting: Setting, avoided: Collection[Control] = ()) -> Writes:
    chosen = {knob.name: value for knob, value in setting.items()}
    values = {}
    for knob, _ in setting.items():
        control = knob.control_on(gpu, avoided)
        if control is None:
            raise UnsupportedError(f"{gpu} has no way to set its {knob.label}. Leave {knob.name} out.")
        values[control] = knob.controls[control](gpu, chosen)
    return {control.name: values[control] for control in every_control() if control in values}


def undo_for(
    gpu: GpuInfo, written: Iterable[str], return_lock_mhz: Sequence[int] | None = None, found: Writes | None = None
) -> Undo:
    """What puts these controls back to `found`, by default to how the card was surveyed, with its hold."""
    return_lock = None if return_lock_mhz is None else tuple(return_lock_mhz)
    undo: Undo = {}
    for control in map(control_named, written):
        if control.name in gpu.held:
            undo[control.name] = tuple(gpu.held[control.name])
            continue
        value = control.found(gpu) if found is None else found.get(control.name)
        undo[control.name] = control.way_back(gpu, value, return_lock)
    return undo

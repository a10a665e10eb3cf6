"""The lines with which a user applies a measured setting and undoes it: the very writes that custody makes."""

from dataclasses import dataclass, field, replace

from orchestrator.gpu.backend import backend_for
from orchestrator.gpu.device import GpuInfo
from orchestrator.gpu.layers import Found, effective
from orchestrator.gpu.writes import undo_for, writes_for
from orchestrator.knobs import GRAPHICS_LOCK, MEMORY_LOCK, UNKNOWN
from orchestrator.records import Json, Origin, Setting, Sweep


@dataclass
class Instructions:
    apply: list[str] = field(default_factory=list)
    undo: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)


def _recorded_gpu(sweep: Sweep, recorded: Json, used: set[str]) -> GpuInfo:
    """The card as its sweep recorded it. An imported sweep records little, and the lines then hold placeholders."""
    unnamed = {"index": 0, "uuid": "0", "name": sweep.gpu_name or "unnamed", "driver": sweep.driver or ""}
    gpu = GpuInfo.from_json(unnamed | recorded | {"origin": sweep.origin})
    if gpu.application_clocks_mhz is None:
        unknown = [UNKNOWN, UNKNOWN]
        gpu = replace(gpu, application_clocks_mhz=unknown, default_application_clocks_mhz=unknown)
    return replace(gpu, has_graphics_lock=GRAPHICS_LOCK.name in used, has_memory_lock=MEMORY_LOCK.name in used)


def instructions_for(sweep: Sweep, setting: Setting, mechanism: str | None) -> Instructions:
    """`mechanism` is that of a run at this setting: the names of the controls that were written, joined by +."""
    used = set(mechanism.split("+")) if mechanism else {GRAPHICS_LOCK.name}
    backend = backend_for(sweep.provenance.get("simulate") if sweep.origin == Origin.SIMULATED else None)
    lines = Instructions()
    for recorded in sweep.provenance.get("gpus") or [{}]:
        gpu = _recorded_gpu(sweep, recorded, used)
        writes = writes_for(gpu, setting, ranged=True)
        undo = undo_for(gpu, writes, sweep.provenance.get("return_lock_mhz"))
        targets = effective(gpu, Found({}), {}, writes)
        lines.apply += [backend.command_text(gpu, control, value) for control, value in targets.items()]
        lines.undo += [backend.command_text(gpu, control, value) for control, value in undo.items()]
        lines.caveats += [text for text in backend.command_caveats(gpu, writes) if text not in lines.caveats]
    return lines

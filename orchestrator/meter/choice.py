"""The GPUs to meter for a program: those named, or else the one that it is taken to use."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from orchestrator.errors import InputError
from orchestrator.gpu.backend import Backend, backend_for
from orchestrator.gpu.device import Gpu, UnknownOrderError, select
from orchestrator.hardware import GpuInfo


@dataclass
class GpuChoice:
    gpus: Sequence[Gpu]
    environment: dict[str, str] = field(default_factory=dict)
    """What makes a child process see only these GPUs. Empty if none was named."""
    doubt: str | None = None
    """Why the program may be using another GPU."""
    only_if_used: bool = False


def default_gpu(backend: Backend, present: Sequence[GpuInfo]) -> tuple[GpuInfo, str | None]:
    """The first GPU that this process's environment shows, or else GPU 0; and why a program may use another."""
    visible = backend.visible(present, os.environ)
    if visible == []:
        if shown := os.environ.get("CUDA_VISIBLE_DEVICES", "").strip():
            raise InputError(
                f"CUDA_VISIBLE_DEVICES={shown} names no GPU here. Correct it, or name one that `sweepctl gpus` lists."
            )
        gpu = select(present, 0)
        return gpu, f"CUDA_VISIBLE_DEVICES hides every GPU from the program, and {gpu} is measured"
    gpu = visible[0] if visible else present[0] if present else select(present, 0)
    if visible is None and (doubt := backend.doubt_about_visible(present, os.environ)):
        return gpu, f"{doubt}, which is measured"
    if visible and len(visible) > 1:
        return gpu, f"only {gpu} is measured, of the {len(visible)} visible"
    return gpu, None


def _candidates(backend: Backend, present: Sequence[GpuInfo]) -> Sequence[GpuInfo] | None:
    """All that a program may use, where that is more than one."""
    try:
        visible = backend.visible(present, os.environ)
    except UnknownOrderError:
        visible = None
    candidates = present if visible is None else visible
    return candidates if len(candidates) > 1 else None


def choose_gpus(named: Sequence[int | str], by_use: bool = False) -> GpuChoice:
    """With `by_use` and none named, all that the program may use. Its caller then finds out which it did."""
    backend = backend_for()
    if named:
        gpus = backend.open(named, with_clocks=False)
        return GpuChoice(gpus, backend.job_environment([gpu.info for gpu in gpus], "uuid", os.environ))
    present = {gpu.info.uuid: gpu for gpu in backend.open(with_clocks=False)}
    infos = [gpu.info for gpu in present.values()]
    if by_use and (candidates := _candidates(backend, infos)):
        return GpuChoice([present[info.uuid] for info in candidates], only_if_used=True)
    chosen, doubt = default_gpu(backend, infos)
    return GpuChoice([present[chosen.uuid]], doubt=doubt)

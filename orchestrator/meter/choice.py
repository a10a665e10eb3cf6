"""The GPUs to meter for a program: those named, or else the one that it is taken to use."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from orchestrator.errors import InputError
from orchestrator.gpu.backend import Backend, backend_for
from orchestrator.gpu.device import Gpu, GpuInfo, select


@dataclass
class Choice:
    gpus: Sequence[Gpu]
    environment: dict[str, str] = field(default_factory=dict)
    """What makes a child process see only these GPUs. Empty if none was named."""
    doubt: str | None = None
    """Why the program may be using another GPU."""

    @property
    def caveat(self) -> str | None:
        if any(gpu.info.mig for gpu in self.gpus):
            return "the GPU is split by MIG, and its energy is the whole card's, other instances included"
        return None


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
    gpu = visible[0] if visible else select(present, 0)
    if doubt := backend.doubt_about_visible(present, os.environ):
        return gpu, f"{doubt}, which is measured"
    if visible and len(visible) > 1:
        return gpu, f"only {gpu} is measured, of the {len(visible)} visible"
    return gpu, None


def choose_gpus(named: Sequence[int | str]) -> Choice:
    backend = backend_for()
    if named:
        gpus = backend.open(named)
        return Choice(gpus, backend.job_environment([gpu.info for gpu in gpus], "uuid", os.environ))
    present = backend.open()
    chosen, doubt = default_gpu(backend, [gpu.info for gpu in present])
    return Choice([gpu for gpu in present if gpu.info.uuid == chosen.uuid], doubt=doubt)

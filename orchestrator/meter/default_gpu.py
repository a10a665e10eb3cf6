"""The GPU that a program is taken to use when nobody has named one."""

import os

from orchestrator.gpu.nvidia.nvml import NvmlGpu, discover, pick


def open_default_gpu() -> tuple[NvmlGpu, str | None]:
    """The first GPU in CUDA_VISIBLE_DEVICES, or else GPU 0; and why the program may be using another."""
    visible = [word for word in map(str.strip, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")) if word]
    present, first = discover(), next(iter(visible), "0")
    (gpu,) = pick(present, [first])
    # NVML counts along the bus and CUDA puts the fastest card first, so they agree only among cards of one kind.
    unlike = len({one.info.name for one in present}) > 1
    if unlike and first.isdigit() and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        return gpu, f"the GPUs here differ, so CUDA's device {first} may not be {gpu.info}, which is measured"
    return gpu, f"only {gpu.info} is measured, of the {len(visible)} visible" if len(visible) > 1 else None

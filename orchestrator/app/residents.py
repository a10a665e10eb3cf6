"""Who else is on a GPU, in words for `plan` and `doctor`."""

from collections.abc import Sequence

from orchestrator.gpu.device import Client, GpuInfo


def warnings_about(
    gpu: GpuInfo, clients: list[Client] | None, ignore_patterns: Sequence[str], attach: Sequence[str | int] = ()
) -> tuple[list[str], list[str]]:
    if clients is None:
        return [f"The processes on {gpu} cannot be listed, so nobody can tell whether it is in use."], []
    return [], []

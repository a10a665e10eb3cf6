"""Whether this process may change a GPU, as far as that can be known without calling a setter."""

from pathlib import Path

from orchestrator.gpu.rights import NEEDS_ROOT, refusal_to_sweep

_CAP_SYS_ADMIN = 21


def privileged() -> bool:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text(errors="replace").splitlines())
    return bool(int(status["CapEff"], 16) >> _CAP_SYS_ADMIN & 1)


def _kernel_drives(uuid: str) -> bool:
    try:
        cards = Path("/proc/driver/nvidia/gpus").glob("*/information")
        return any(uuid in path.read_text(errors="replace") for path in cards)
    except OSError:
        return False


def refusal_for(uuid: str) -> str | None:
    if reason := refusal_to_sweep(uuid):
        return reason
    return NEEDS_ROOT if not privileged() and _kernel_drives(uuid) else None

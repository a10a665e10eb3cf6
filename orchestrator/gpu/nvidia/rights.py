"""Whether this process may change a GPU, as far as that can be known without calling a setter."""

import os
from pathlib import Path

NEEDS_ROOT = "changing clocks or limits needs root (CAP_SYS_ADMIN). Use sudo, or get access to a root daemon"
_CAP_SYS_ADMIN = 21


def forbidden(uuid: str) -> str | None:
    """Why the environment forbids setters on this GPU, if it does."""
    if os.environ.get("SWEEPCTL_READ_ONLY", "").strip().lower() not in ("", "0", "false", "no", "off"):
        return "SWEEPCTL_READ_ONLY is set, so no setting may change. Sweep parameters only, or use --simulate"
    prefix = os.environ.get("SWEEPCTL_SETTER_UUID_PREFIX")
    if prefix is not None and not (prefix and uuid.startswith(prefix)):
        return f"SWEEPCTL_SETTER_UUID_PREFIX allows setters only on UUIDs that start with {prefix!r}"
    return None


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
    if reason := forbidden(uuid):
        return reason
    return NEEDS_ROOT if not privileged() and _kernel_drives(uuid) else None

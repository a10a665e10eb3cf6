"""Why a setter may not be called, whatever the driver."""

import os

NEEDS_ROOT = "changing clocks or limits needs root (CAP_SYS_ADMIN). Use sudo, or get access to a root daemon"


def forbidden(uuid: str) -> str | None:
    """Why the environment forbids setters on this GPU, if it does."""
    if os.environ.get("SWEEPCTL_READ_ONLY", "").strip().lower() not in ("", "0", "false", "no", "off"):
        return "SWEEPCTL_READ_ONLY is set, so no setting may change"
    prefix = os.environ.get("SWEEPCTL_SETTER_UUID_PREFIX")
    if prefix is not None and not (prefix and uuid.startswith(prefix)):
        return f"SWEEPCTL_SETTER_UUID_PREFIX allows setters only on UUIDs that start with {prefix!r}"
    return None


def refusal_to_sweep(uuid: str) -> str | None:
    """The same, with what a sweep can do instead."""
    reason = forbidden(uuid)
    return reason and f"{reason}. Sweep parameters only, or use --simulate"

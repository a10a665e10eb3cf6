"""What the terminal and the live page both say beside the state of a sweep or a lease."""

from datetime import datetime

from orchestrator.lease.records import LeaseRecord
from orchestrator.records import ENDED, State
from orchestrator.status import Status
from orchestrator.units import duration_text, energy_text, finite

NOTABLE_WAIT_S = 3.0
"""Shorter waits come and go with every run, and would only flicker."""
LONGEST_QUOTE = 160


def _waiting_text(status: Status) -> str:
    """What a running sweep waits for, for how long, and the job's last line."""
    if not status.waiting_for or (status.waiting_s or 0) < NOTABLE_WAIT_S:
        return ""
    text = f"waiting {duration_text(status.waiting_s)} for {status.waiting_for}"
    if status.last_line:
        return f"{text}; last line: {status.last_line[-LONGEST_QUOTE:]}"
    return text


def sweep_note(status: Status) -> str:
    """The one thing most worth knowing beside a sweep's state."""
    if status.stopping in (State.PAUSED, State.CANCELLED):
        return f"being {status.stopping}; {status.reason or 'its GPU is being put back'}"
    if status.reason and (status.waiting_s or 0) >= NOTABLE_WAIT_S and status.state == State.WAITING:
        return f"{status.reason} (for {duration_text(status.waiting_s)} now)"
    note = status.reason or _waiting_text(status)
    if status.recurs_at and status.state in ENDED:
        return "; ".join(
            filter(None, (note, f"recurs at {datetime.fromtimestamp(status.recurs_at):%a %Y-%m-%d %H:%M}"))
        )
    return note


def _percent_text(lease: LeaseRecord, name: str) -> str | None:
    """The summary is the borrower's own word, and may hold anything."""
    summary = lease.account.summary
    if (pct := finite(summary.get(f"{name}_pct"))) is None:
        return None
    match summary.get(f"{name}_ci_pct"):
        case [low, high] if None not in (ends := (finite(low), finite(high))):
            return f"{pct:.1f}% ({ends[0]:.1f} to {ends[1]:.1f})"
    return f"{pct:.1f}%"


def lease_note(lease: LeaseRecord) -> str:
    parts = [lease.reason] if lease.reason else []
    saving, slowdown = _percent_text(lease, "energy_saving"), _percent_text(lease, "slowdown")
    if saving and slowdown:
        parts.append(f"saving {saving}, slowdown {slowdown}")
    elif lease.account.saved_j is not None:
        parts.append(f"saved about {energy_text(lease.account.saved_j)}")
    return "; ".join([*(part.removesuffix(".") for part in parts[:-1]), *parts[-1:]])

"""A sweep's progress as text: one line, or a row of a live table."""

from collections.abc import Sequence

from orchestrator.cli import output
from orchestrator.records import Json, State
from orchestrator.status import Status
from orchestrator.units import duration_text

NOTABLE_WAIT_S = 3.0
"""Shorter waits come and go with every run, and would only flicker."""
LONGEST_QUOTE = 160


def title(status: Status) -> str:
    return f"{status.name} [simulated]" if status.simulated else status.name


def runs_text(status: Status) -> str:
    return f"{status.runs_done}/{status.runs_planned}"


def time_left(status: Status) -> str:
    return "" if status.time_left_s is None else duration_text(status.time_left_s)


def waiting_text(status: Status) -> str:
    """What a running sweep waits for, for how long, and the job's last line."""
    if not status.waiting_for or (status.waiting_s or 0) < NOTABLE_WAIT_S:
        return ""
    text = f"waiting {duration_text(status.waiting_s)} for {status.waiting_for}"
    if status.last_line:
        return f"{text}; last line: {status.last_line[-LONGEST_QUOTE:]}"
    return text


def note(status: Status) -> str:
    """The one thing most worth knowing beside a sweep's state."""
    if status.stopping in (State.PAUSED, State.CANCELLED):
        return f"being {status.stopping}; {status.reason or 'its GPU is being put back'}"
    if status.reason and (status.waiting_s or 0) >= NOTABLE_WAIT_S and status.state == State.WAITING:
        return f"{status.reason} (for {duration_text(status.waiting_s)} now)"
    return status.reason or waiting_text(status)


def progress_line(status: Status) -> str:
    line = f"{title(status)} ({status.id}): {status.state}, {runs_text(status)} runs on {status.card}"
    if left := time_left(status):
        line += f", {left} left"
    if remark := note(status):
        line += f": {remark}"
    return line


def study_json(statuses: Sequence[Status]) -> Json:
    """The status of the sweep that most needs attention, with all of them under `sweeps`."""
    unfinished = [status for status in statuses if status.state != State.DONE]
    return (unfinished or statuses)[-1].to_json() | {"sweeps": [status.to_json() for status in statuses]}


def tell_study(statuses: Sequence[Status], as_json: bool) -> None:
    lines = []
    for status in statuses:
        lines.append(progress_line(status))
        lines += [f"  warning: {warning}" for warning in status.warnings]
    output.tell(as_json, study_json(statuses), "\n".join(lines))


def sparkline(values: Sequence[float]) -> str:
    return "".join("▁▂▃▄▅▆▇█"[min(7, int(8 * value / max(values)))] for value in values)

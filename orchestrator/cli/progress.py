"""A sweep's progress as text: one line, or a row of a live table."""

from collections.abc import Sequence

from orchestrator.cli import output
from orchestrator.records import Json, State
from orchestrator.report.status_text import sweep_note
from orchestrator.status import Status
from orchestrator.units import duration_text


def title(status: Status) -> str:
    return f"{status.name} [simulated]" if status.simulated else status.name


def runs_text(status: Status) -> str:
    return f"{status.runs_done}/{status.runs_planned}"


def time_left(status: Status) -> str:
    return "" if status.time_left_s is None else duration_text(status.time_left_s)


def progress_line(status: Status) -> str:
    line = f"{title(status)} ({status.id}): {status.state}, {runs_text(status)} runs on {status.card}"
    if left := time_left(status):
        line += f", {left} left"
    if note := sweep_note(status):
        line += f": {note}"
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

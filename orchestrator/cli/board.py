"""Sweeps as text: one line each, the list of `status`, and the live table of `watch` and `run`."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from orchestrator.cli import output
from orchestrator.records import Json, State, without_output
from orchestrator.status import Status, sweep_note
from orchestrator.units import duration_text

WIDE = 110
"""From this many columns on, there is room for a longer name and a longer trace of power."""
NAME_WIDTH = 14
TRACE_WIDTH = 8
MOST_WRAPPED_ROWS = 2
"""With more sweeps than this, each keeps to one line."""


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


def _places(statuses: Sequence[Status]) -> list[str]:
    """Each sweep's card by its number, after its node's name if there are several nodes."""
    hosts = [(status.host or "").partition(".")[0] for status in statuses]
    if len(set(filter(None, hosts))) < 2:
        return [status.card_number for status in statuses]
    return [":".join(filter(None, (host, one.card_number))) for host, one in zip(hosts, statuses, strict=True)]


def print_list(statuses: Sequence[Status]) -> None:
    columns: dict[str, list[str | None]] = {
        "id": [status.id for status in statuses],
        "name": [title(status) for status in statuses],
        "state": [status.state for status in statuses],
        "runs": [runs_text(status) for status in statuses],
        "date": [f"{datetime.fromtimestamp(status.created_at):%Y-%m-%d}" for status in statuses],
        "owner": [status.owner for status in statuses],
        "GPU": [f"{place} {one.model}".strip() for place, one in zip(_places(statuses), statuses, strict=True)],
        "tags": [" ".join(status.tags) for status in statuses],
        "note": [without_output(sweep_note(status)) or time_left(status) for status in statuses],
    }
    filled = {name: cells for name, cells in columns.items() if any(cells)}
    output.table("", list(filled), list(zip(*filled.values(), strict=True)))


def _short_title(status: Status, width: int) -> str:
    """The name gives way, and never the mark of a simulation."""
    if len(status.name) <= width:
        return title(status)
    return f"{status.name[: width - 1]}…{title(status).removeprefix(status.name)}"


def _power(status: Status, readings: int) -> str:
    watts = status.power_w
    return f"{sparkline(watts[-readings:])} {watts[-1]:.0f} W" if watts else ""


def live_table(statuses: Sequence[Status], width: int) -> Any:
    """Only the last column is ever cut, so that cards can be told apart however narrow the terminal."""
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    scale = 1 if width < WIDE else 2
    columns = {
        "sweep": [_short_title(status, NAME_WIDTH if width < WIDE else width // 4) for status in statuses],
        "GPU": _places(statuses),
        "state": [str(status.state) for status in statuses],
        "runs": [runs_text(status) for status in statuses],
        "left": [time_left(status) for status in statuses],
        "power": [_power(status, scale * TRACE_WIDTH) for status in statuses],
    }
    heading = []
    if len(statuses) > 1 and len(set(map(title, statuses))) == 1:
        heading.append(Text(output.printable(title(statuses[0]))))
        del columns["sweep"]
    taken = sum(2 + max(map(len, (name, *cells))) for name, cells in columns.items())
    columns["now"] = ["; ".join(filter(None, (one.point, without_output(sweep_note(one))))) for one in statuses]

    table = Table(box=None, pad_edge=False, header_style="bold")
    for name in list(columns)[:-1]:
        table.add_column(name, no_wrap=True)
    one_line = len(statuses) > MOST_WRAPPED_ROWS
    table.add_column(
        "now", no_wrap=one_line, overflow="ellipsis" if one_line else "fold", max_width=max(3, width - taken)
    )
    for row in zip(*columns.values(), strict=True):
        table.add_row(*(Text(output.printable(cell)) for cell in row))
    return Group(*heading, table)

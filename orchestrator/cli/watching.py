"""Following sweeps: status, watch, wait and logs."""

import sys
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

import typer

from orchestrator import units
from orchestrator.cli import output
from orchestrator.cli.output import Json, SweepName
from orchestrator.errors import SweepctlError, UnavailableError
from orchestrator.paths import Home
from orchestrator.records import ENDED, without_output
from orchestrator.results.sources import Remote, Status, locate, sources
from orchestrator.scheduler.spool import ACTIVE, OVERDUE

T = TypeVar("T")
RECENT = 20
NONE_YET = "No sweeps yet. `sweepctl init` writes a starter spec."
POLL_S = 0.2
OUTAGE_S = 60.0
MaybeSweep = Annotated[str | None, typer.Argument(metavar="SWEEP", show_default=False)]


def _name(status: Status) -> str:
    return status["name"] + " [simulated]" * status["simulated"]


def _left(status: Status) -> str:
    return units.duration_text(status["time_left_s"]) if status.get("time_left_s") is not None else ""


def progress_line(status: Status) -> str:
    line = f"{_name(status)} ({status['id']}): {status['state']}, {status['runs_done']}/{status['runs_planned']} runs"
    return line + f", {_left(status)} left" * bool(_left(status)) + f": {status['reason']}" * bool(status["reason"])


def sparkline(values: Sequence[float]) -> str:
    return "".join("▁▂▃▄▅▆▇█"[min(7, int(8 * value / max(values)))] for value in values)


def progress_grid(statuses: Sequence[Status]) -> Any:
    rows = []
    for status in statuses:
        watts = status.get("power_w") or []
        power = f"{sparkline(watts[-16:])} {watts[-1]:.0f} W" if watts else ""
        now = without_output(status["reason"]) or status.get("point") or ""
        rows.append(
            [
                _name(status),
                status["state"],
                f"{status['runs_done']}/{status['runs_planned']}",
                _left(status),
                power,
                now,
            ]
        )
    return output.grid(["sweep", "state", "runs", "left", "power", "now"], rows)


def _listing(everything: bool) -> tuple[list[Status], int]:
    """Running sweeps first, then the newest. Also returns how many were left out."""
    found = {
        s["id"]: s
        for source in reversed(sources(Home.find()))
        for s in source.statuses(0 if everything else 5 * RECENT)
    }
    ordered = sorted(found.values(), key=lambda status: (status["state"] != "running", -status["created_at"]))
    shown = ordered if everything else ordered[: max(RECENT, sum(status["state"] == "running" for status in ordered))]
    return shown, len(ordered) - len(shown)


def status(
    sweep: MaybeSweep = None,
    everything: Annotated[bool, typer.Option("--all", help="List every sweep, not only the recent ones.")] = False,
    as_json: Json = False,
) -> None:
    """Show the progress of one sweep, or list them.

    \b
    sweepctl status
    sweepctl status train-clocks --json
    """
    if sweep is not None:
        found = locate(sweep)[1]
        return output.tell(as_json, found, progress_line(found))
    statuses, more = _listing(everything or as_json)
    if as_json or not statuses:
        return output.tell(as_json, statuses, f"{NONE_YET}{Home.find().sudo_hint}")
    rows = [
        [
            s["id"],
            _name(s),
            s["state"],
            f"{s['runs_done']}/{s['runs_planned']}",
            s["owner"],
            s["gpu_name"],
            without_output(s["reason"]) or _left(s),
        ]
        for s in statuses
    ]
    output.table("", ["id", "name", "state", "runs", "owner", "GPU", "note"], rows)
    return output.say("… and more; --all lists them.") if more else None


def _patiently(ask: Callable[[], T]) -> T:
    """Ride out a restart of the daemon or the database."""
    deadline_s = time.monotonic() + OUTAGE_S
    while True:
        try:
            return ask()
        except UnavailableError:
            if time.monotonic() > deadline_s:
                raise
            time.sleep(POLL_S)


def wait(
    sweep: SweepName,
    timeout: Annotated[str | None, typer.Option(metavar="TIME", help="Give up after this long.")] = None,
    as_json: Json = False,
) -> None:
    """Block until a sweep ends. Exit 0 if it is done.

    \b
    sweepctl wait train-clocks --timeout 8h && sweepctl report train-clocks
    """
    timeout_s = output.parsed("--timeout", units.seconds, timeout)
    deadline_s = time.monotonic() + (float("inf") if timeout_s is None else timeout_s)
    sweep_id = locate(sweep)[1]["id"]
    while True:
        source, found = _patiently(lambda: locate(sweep_id))
        # Only a daemon can carry a paused sweep on while we wait.
        stranded = found["state"] == "paused" and (found["reason"] == OVERDUE or not isinstance(source, Remote))
        if found["state"] in ENDED or stranded:
            break
        if time.monotonic() > deadline_s:
            raise SweepctlError(f"Gave up waiting after {timeout}. {progress_line(found)}")
        time.sleep(POLL_S)
    output.tell(as_json, found, progress_line(found))
    raise typer.Exit(int(found["state"] != "done"))


def watch(sweep: MaybeSweep = None, as_json: Json = False) -> None:
    """A live table with power and time left, until all is done.

    \b
    sweepctl watch train-clocks
    """
    sweep_id = sweep and locate(sweep)[1]["id"]

    def current() -> list[Status]:
        return _patiently(lambda: [locate(sweep_id)[1]] if sweep_id else _listing(False)[0])

    if as_json:
        return output.emit(current())
    if not sys.stdout.isatty():
        return output.console().print(progress_grid(current()))
    from rich.live import Live

    with Live(console=output.console(), auto_refresh=False) as live:
        while True:
            statuses = current()
            live.update(progress_grid(statuses), refresh=True)
            if not any(status["state"] in ACTIVE for status in statuses):
                return None
            time.sleep(0.5)


def logs(
    sweep: SweepName,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the sweep stops.")] = False,
    as_json: Json = False,
) -> None:
    """Print a sweep's log, with its workload's output.

    \b
    sweepctl logs train-clocks --follow
    """
    sweep_id, offset, parts = locate(sweep)[1]["id"], 0, []

    def more() -> tuple[Status, dict[str, Any]]:
        source, found = locate(sweep_id)
        return found, source.log(sweep_id, offset)

    while True:
        found, chunk = _patiently(more)
        offset = chunk["offset"]
        parts.append(chunk["text"]) if as_json else print(output.printable(chunk["text"]), end="", flush=True)
        if not chunk["text"]:
            if not follow or found["state"] not in ACTIVE:
                break
            time.sleep(POLL_S)
    if as_json:
        output.emit({"sweep": sweep_id, "text": "".join(parts)})

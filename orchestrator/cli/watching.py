"""Following sweeps: status, watch, wait and logs."""

import sys
import time
from typing import Annotated

import typer

from orchestrator import units
from orchestrator.app import following
from orchestrator.cli import output
from orchestrator.cli.output import Json, SweepName
from orchestrator.cli.progress import note, progress_grid, progress_line, runs_text, tell_study, time_left, title
from orchestrator.errors import SweepctlError
from orchestrator.paths import Home
from orchestrator.records import ACTIVE, State, without_output
from orchestrator.results.sources import find_study
from orchestrator.status import Status

NONE_YET = "No sweeps yet. `sweepctl init` writes a starter spec."
MaybeSweep = Annotated[str | None, typer.Argument(metavar="SWEEP", show_default=False)]


def _row(status: Status) -> list[str | None]:
    remark = without_output(note(status)) or time_left(status)
    return [status.id, title(status), status.state, runs_text(status), status.owner, status.gpu_name, remark]


def status(
    sweep: MaybeSweep = None,
    everything: Annotated[bool, typer.Option("--all", help="List older sweeps that have ended too.")] = False,
    as_json: Json = False,
) -> None:
    """Show the progress of one study, or list the unfinished and the recent sweeps.

    \b
    sweepctl status
    sweepctl status train-clocks --json
    """
    if sweep is not None:
        tell_study(find_study(sweep).statuses, as_json)
        return
    statuses, more = following.listing(everything or as_json)
    if as_json:
        output.emit([one.to_json() for one in statuses])
    elif not statuses:
        output.say(f"{NONE_YET}{Home.find().sudo_hint}")
    else:
        output.table("", ["id", "name", "state", "runs", "owner", "GPU", "note"], [_row(one) for one in statuses])
        if more:
            output.say("… and more; --all lists them.")


def wait(
    sweep: SweepName,
    timeout: Annotated[str | None, typer.Option(metavar="TIME", help="Give up after this long.")] = None,
    as_json: Json = False,
) -> None:
    """Block until a study ends. Exit 0 if all of it is done.

    \b
    sweepctl wait train-clocks --timeout 8h && sweepctl report train-clocks
    """
    timeout_s = output.parsed("--timeout", units.seconds, timeout)
    ids = following.ids_of(sweep)
    ended = following.wait(ids, timeout_s)
    statuses = following.current(ids)
    if not ended:
        raise SweepctlError(f"Gave up waiting after {timeout}. " + "\n".join(map(progress_line, statuses)))
    tell_study(statuses, as_json)
    raise typer.Exit(0 if all(one.state == State.DONE for one in statuses) else 1)


def watch(sweep: MaybeSweep = None, as_json: Json = False) -> None:
    """A live table with power and time left, until all is done.

    \b
    sweepctl watch train-clocks
    """
    ids = following.ids_of(sweep) if sweep else None

    def current() -> list[Status]:
        return following.current(ids) if ids else following.patiently(lambda: following.listing(False).statuses)

    if as_json:
        output.emit([one.to_json() for one in current()])
        return
    if not sys.stdout.isatty():
        output.console().print(progress_grid(current()))
        return
    from rich.live import Live

    with Live(console=output.console(), auto_refresh=False) as live:
        while True:
            statuses = current()
            live.update(progress_grid(statuses[: live.console.height]), refresh=True)
            if not any(one.state in ACTIVE for one in statuses):
                return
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
    ids = following.ids_of(sweep)
    texts = dict.fromkeys(ids, "")
    last_shown = ids[0] if len(ids) == 1 else None
    for sweep_id, text in following.log_chunks(ids, follow):
        if as_json:
            texts[sweep_id] += text
            continue
        if sweep_id != last_shown:
            print(f"==> {sweep_id} <==")
            last_shown = sweep_id
        print(output.printable(text), end="", flush=True)
    if as_json:
        each = [{"sweep": sweep_id, "text": text} for sweep_id, text in texts.items()]
        output.emit(each[-1] | {"sweeps": each})

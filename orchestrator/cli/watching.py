"""Following sweeps: status, watch, wait and logs."""

import sys
import time
from typing import Annotated

import typer

from orchestrator import units
from orchestrator.app import filtering, following
from orchestrator.cli import board, holding, output
from orchestrator.cli.output import Json, SweepName
from orchestrator.cli.progress import progress_line, tell_study
from orchestrator.errors import NotFoundError, SweepctlError
from orchestrator.paths import Home
from orchestrator.records import ACTIVE, State
from orchestrator.results.sources import find_study
from orchestrator.status import Status

NONE_YET = "No sweeps yet. `sweepctl init` writes a starter spec."
MaybeSweep = Annotated[str | None, typer.Argument(metavar="SWEEP", show_default=False)]


def _states(texts: list[str] | None) -> list[str]:
    words = [word.strip() for text in texts or () for word in text.split(",")]
    return [output.one_of("--state", word, [str(state) for state in State]) for word in words]


def status(
    sweep: MaybeSweep = None,
    everything: Annotated[bool, typer.Option("--all", help="List older sweeps that have ended too.")] = False,
    name: Annotated[str | None, typer.Option(metavar="PATTERN", help="Only these names: 'dgemm*'.")] = None,
    user: Annotated[str | None, typer.Option(metavar="PATTERN", help="Only these owners.")] = None,
    host: Annotated[str | None, typer.Option(metavar="PATTERN", help="Only these nodes: 'gpu0[1-4]'.")] = None,
    gpu: Annotated[str | None, typer.Option(metavar="CARD", help="An index, a UUID's start, or a model: h100.")] = None,
    tags: Annotated[list[str] | None, typer.Option("--tag", metavar="TAG", help="Only with this tag.")] = None,
    states: Annotated[list[str] | None, typer.Option("--state", metavar="A,B", help="Only in these states.")] = None,
    since: Annotated[str | None, typer.Option(metavar="WHEN", help="Made since: 2026-03-01, or 7d ago.")] = None,
    until: Annotated[str | None, typer.Option(metavar="WHEN", help="Made up to then.")] = None,
    as_json: Json = False,
) -> None:
    """Show the progress of one study, or list the unfinished and the recent sweeps.

    \b
    sweepctl status
    sweepctl status train-clocks --json
    sweepctl status --name 'dgemm*' --gpu h100 --state done --since 7d
    """
    period = output.parsed("--since", filtering.start_of, since), output.parsed("--until", filtering.end_of, until)
    wanted = filtering.Filter(name, user, host, gpu, tuple(tags or ()), tuple(_states(states)), *period)
    if sweep is not None:
        if not (statuses := list(filter(wanted.passes, find_study(sweep).statuses))):
            raise NotFoundError(f"No sweep of {sweep!r} passes these filters.")
        tell_study(statuses, as_json)
        return
    statuses, more = following.listing(everything or as_json, wanted)
    if as_json:
        output.emit([one.to_json() for one in statuses])
        return
    if statuses:
        board.print_list(statuses)
        if more:
            output.say("… and more; --all lists them.")
    elif wanted == filtering.NO_FILTER:
        output.say(f"{NONE_YET}{Home.find().sudo_hint}")
    else:
        output.say("No sweep passes these filters.")
    if wanted == filtering.NO_FILTER:
        holding.show_holds()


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
    study = following.Followed(sweep)
    ended = study.wait(timeout_s)
    statuses = study.statuses()
    if not ended:
        raise SweepctlError(f"Gave up waiting after {timeout}. " + "\n".join(map(progress_line, statuses)))
    tell_study(statuses, as_json)
    raise typer.Exit(0 if all(one.state == State.DONE for one in statuses) else 1)


def watch(sweep: MaybeSweep = None, as_json: Json = False) -> None:
    """A live table with power and time left, until all is done.

    \b
    sweepctl watch train-clocks
    """
    study = following.Followed(sweep) if sweep else None

    def current() -> list[Status]:
        return study.statuses() if study else following.patiently(lambda: following.listing(False).statuses)

    if as_json:
        output.emit([one.to_json() for one in current()])
        return
    if not sys.stdout.isatty():
        console = output.console()
        console.print(board.live_table(current(), console.width))
        return
    from rich.live import Live

    with Live(console=output.console(), auto_refresh=False) as live:
        while True:
            statuses = current()
            live.update(board.live_table(statuses[: live.console.height], live.console.width), refresh=True)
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

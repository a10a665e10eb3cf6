"""Following sweeps: status, watch, wait and logs."""

import sys
import time
from typing import Annotated, Any

import typer

from orchestrator import units
from orchestrator.cli import board, holding, lease_board, output
from orchestrator.cli.board import progress_line, tell_study
from orchestrator.cli.output import Json, SweepName
from orchestrator.errors import NotFoundError, SweepctlError
from orchestrator.leases import leasing
from orchestrator.leases.finding import find
from orchestrator.leases.records import TUNINGS, LeaseKind, LeaseRecord, Selection
from orchestrator.paths import Home
from orchestrator.records import ACTIVE, State
from orchestrator.results import listing
from orchestrator.results.sources import find_study
from orchestrator.status import Status
from orchestrator.transport import unreadable_results

NONE_YET = "No sweeps yet. `sweepctl init` writes a starter spec, and `sweepctl tune` needs none."
RECENT_LEASES = 20
RECENT_TUNINGS = 5
TUNINGS_TIMEOUT_S = 1.0
"""Past tunings are in the database, and one that hangs must not hold `status` up."""
MaybeSweep = Annotated[str | None, typer.Argument(metavar="SWEEP", show_default=False)]


def _states(texts: list[str] | None) -> list[str]:
    words = [word.strip() for text in texts or () for word in text.split(",")]
    return [output.one_of("--state", word, [str(state) for state in State]) for word in words]


def _active_leases() -> list[LeaseRecord]:
    """A daemon that is too busy to say is no reason to show no sweeps."""
    try:
        return leasing.active_leases()
    except SweepctlError as error:
        output.warn(f"The leases cannot be listed. {error}")
        return []


def _listed_leases(wanted: listing.Filter, everything: bool) -> list[LeaseRecord]:
    """Those in force, and the latest tunings, since they are results as sweeps are."""
    active = list(filter(wanted.passes, _active_leases()))
    limit = RECENT_TUNINGS + len(active) if wanted == listing.NO_FILTER and not everything else None
    try:
        tunings = leasing.recorded_leases(Selection(kind=TUNINGS, limit=limit), TUNINGS_TIMEOUT_S)
    except SweepctlError:  # without its database, a daemon still lists what runs
        return active
    shown = {lease.id for lease in active}
    ended = [lease for lease in tunings if lease.id not in shown and wanted.passes(lease)]
    return active + (ended if everything else ended[:RECENT_TUNINGS])


def _list_leases(wanted: listing.Filter, everything: bool, as_json: bool) -> None:
    if everything or as_json or wanted != listing.NO_FILTER:
        leases = [lease for lease in leasing.each_recorded(Selection(since=wanted.since)) if wanted.passes(lease)]
    else:
        leases = Selection().among([*_active_leases(), *leasing.recorded_leases(Selection(limit=RECENT_LEASES + 1))])
    if as_json:
        output.emit([lease.to_json() for lease in leases])
        return
    shown = [lease for rank, lease in enumerate(leases) if everything or rank < RECENT_LEASES or lease.ended_at is None]
    if shown:
        lease_board.print_list(shown)
    else:
        output.say("No such lease is on record. `sweepctl exec` and `sweepctl tune` make them.")
    if len(shown) < len(leases):
        output.say("… and more; --all lists them.")


def _tell_one(reference: str, wanted: listing.Filter, as_json: bool) -> None:
    found = find(reference)
    if isinstance(found, LeaseRecord):
        output.tell(as_json, found.to_json(), lease_board.line(found))
        return
    if not (statuses := list(filter(wanted.passes, found.statuses))):
        raise NotFoundError(f"No sweep of {reference!r} passes these filters.")
    tell_study(statuses, as_json)
    if not as_json:
        for lease in _active_leases():
            if lease.name == reference and lease.kind != LeaseKind.SWEEP:
                output.say(lease_board.line(lease))


def status(
    sweep: MaybeSweep = None,
    everything: Annotated[bool, typer.Option("--all", help="List older sweeps and tunings too.")] = False,
    name: Annotated[str | None, typer.Option(metavar="PATTERN", help="Only these names: 'dgemm*'.")] = None,
    user: Annotated[str | None, typer.Option(metavar="PATTERN", help="Only these owners.")] = None,
    host: Annotated[str | None, typer.Option(metavar="PATTERN", help="Only these nodes: 'gpu0[1-4]'.")] = None,
    gpu: Annotated[str | None, typer.Option(metavar="CARD", help="An index, a UUID's start, or a model: h100.")] = None,
    tags: Annotated[list[str] | None, typer.Option("--tag", metavar="TAG", help="Only with this tag.")] = None,
    states: Annotated[list[str] | None, typer.Option("--state", metavar="A,B", help="Only in these states.")] = None,
    since: Annotated[str | None, typer.Option(metavar="WHEN", help="Made since: 2026-03-01, or 7d ago.")] = None,
    until: Annotated[str | None, typer.Option(metavar="WHEN", help="Made up to then.")] = None,
    leases: Annotated[bool, typer.Option("--leases", help="List leases and tunings, past ones too.")] = False,
    as_json: Json = False,
) -> None:
    """Show the progress of one study or lease, or list what runs and the recent sweeps and tunings.

    \b
    sweepctl status
    sweepctl status train-clocks --json
    sweepctl status --name 'dgemm*' --gpu h100 --state done --since 7d
    """
    period = output.parsed("--since", listing.start_of, since), output.parsed("--until", listing.end_of, until)
    wanted = listing.Filter(name, user, host, gpu, tuple(tags or ()), tuple(_states(states)), *period)
    if sweep is not None:
        _tell_one(sweep, wanted, as_json)
        return
    if leases:
        _list_leases(wanted, everything, as_json)
        return
    statuses, more = listing.listing(everything or as_json, wanted)
    if as_json:
        output.emit([one.to_json() for one in statuses])
        return
    listed = _listed_leases(wanted, everything)
    if statuses:
        board.print_list(statuses)
        if more:
            output.say("… and more; --all lists them.")
    if listed:
        if statuses:
            output.say()
        lease_board.print_list(listed)
    if not statuses and not listed:
        unfiltered = wanted == listing.NO_FILTER
        output.say(unreadable_results(Home.find()) or (NONE_YET if unfiltered else "No sweep passes these filters."))
    if wanted == listing.NO_FILTER:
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
    study = listing.Followed(sweep, find_study(sweep))
    ended = study.wait(
        timeout_s, lambda paused: output.warn(f"{paused.label} is paused; waiting for a `sweepctl resume`.", "")
    )
    statuses = study.statuses()
    if not ended:
        raise SweepctlError(f"Gave up waiting after {timeout}. " + "\n".join(map(progress_line, statuses)))
    tell_study(statuses, as_json)
    raise typer.Exit(0 if all(one.state == State.DONE for one in statuses) else 1)


class _Watched:
    """One study, one lease, or with no reference all that goes on."""

    def __init__(self, reference: str | None) -> None:
        self._study: listing.Followed | None = None
        self.lease: LeaseRecord | None = None
        if reference is None:
            return
        found = find(reference)
        if isinstance(found, LeaseRecord):
            self.lease = found
        else:
            self._study = listing.Followed(reference, found)

    def sweeps(self) -> list[Status]:
        if self.lease:
            return []
        if self._study:
            return self._study.statuses()
        return listing.with_retries(lambda: listing.listing(False).statuses)

    def leases(self) -> list[LeaseRecord]:
        if self._study:
            return []
        active = listing.with_retries(leasing.active_leases)
        if self.lease is None:
            return active
        ours = [lease for lease in active if lease.id == self.lease.id]
        return ours or [leasing.lease_now(self.lease).without_details()]


def _screen(statuses: list[Status], leases: list[LeaseRecord], width: int) -> Any:
    from rich.console import Group

    tables = [board.live_table(statuses, width)] if statuses or not leases else []
    return Group(*lease_board.live_lines(leases), *tables)


def watch(sweep: MaybeSweep = None, as_json: Json = False) -> None:
    """A live table of sweeps and leases, with power and time left, until all is done.

    \b
    sweepctl watch train-clocks
    """
    watched = _Watched(sweep)
    if as_json:
        shown = watched.leases() if watched.lease else watched.sweeps()
        output.emit([one.to_json() for one in shown])
        return
    if not sys.stdout.isatty():
        console = output.console()
        console.print(_screen(watched.sweeps(), watched.leases(), console.width))
        return
    from rich.live import Live

    with Live(console=output.console(), auto_refresh=False) as live:
        while True:
            statuses, leases = watched.sweeps(), watched.leases()
            live.update(_screen(statuses[: live.console.height], leases, live.console.width), refresh=True)
            if not any(one.state in ACTIVE for one in statuses) and not any(one.state in ACTIVE for one in leases):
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
    ids = [status.id for status in find_study(sweep).statuses]
    texts = dict.fromkeys(ids, "")
    last_shown = ids[0] if len(ids) == 1 else None
    for sweep_id, text in listing.log_chunks(ids, follow):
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

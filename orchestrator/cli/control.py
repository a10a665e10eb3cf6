"""pause, resume and cancel."""

from typing import NoReturn

import typer

from orchestrator.cli import lease_board, output
from orchestrator.cli.board import progress_line, tell_study
from orchestrator.cli.launch import AcceptChanges
from orchestrator.cli.output import Json, SweepName
from orchestrator.leases import leasing
from orchestrator.leases.finding import find_to_cancel
from orchestrator.records import ENDED, State
from orchestrator.results.sources import FoundStudy, find_study
from orchestrator.status import Status
from orchestrator.sweep import control


def _say_delay(statuses: list[Status]) -> None:
    for status in statuses:
        output.warn(progress_line(status), "")


def _stop(reference: str, found: FoundStudy, state: State, as_json: bool) -> NoReturn:
    statuses = control.stop(reference, found, state, _say_delay)
    tell_study(statuses, as_json)
    for status in statuses:
        if status.elsewhere and status.state not in (state, *ENDED):
            output.warn(f"{status.label} is on {status.host}, and goes on. Give the same command there.")
    stopped = all(status.state in (state, *control.FINAL) and not status.quarantined for status in statuses)
    raise typer.Exit(0 if stopped else 1)


def pause(sweep: SweepName, as_json: Json = False) -> None:
    """Stop a sweep for now and put the GPU back. Finished runs stay.

    \b
    sweepctl pause train-clocks
    """
    _stop(sweep, find_study(sweep), State.PAUSED, as_json)


def cancel(sweep: SweepName, as_json: Json = False) -> None:
    """End a sweep and its recurrence for good, or a lease. Finished runs stay, and a leased job runs on.

    \b
    sweepctl cancel train-clocks
    """
    found = find_to_cancel(sweep)
    if isinstance(found, FoundStudy):
        _stop(sweep, found, State.CANCELLED, as_json)
    lease = leasing.cancel_lease(found)
    output.tell(as_json, lease.to_json(), lease_board.line(lease))
    raise typer.Exit(1 if lease.ended_at is None else 0)


def resume(sweep: SweepName, accept_changes: AcceptChanges = False, as_json: Json = False) -> None:
    """Continue a paused or failed sweep, here or in the daemon.

    \b
    sweepctl resume train-clocks
    """
    from orchestrator.cli import terminal

    with terminal.watching() as observer:
        outcome = control.resume(sweep, accept_changes, observer)
    terminal.conclude(outcome, as_json)

"""pause, resume and cancel: through the daemon, another terminal's `run`, or directly."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli import output
from orchestrator.cli.launch import context
from orchestrator.cli.output import Json, SweepName
from orchestrator.cli.watching import progress_line
from orchestrator.errors import DeniedError, InputError, SweepctlError
from orchestrator.paths import Home

if TYPE_CHECKING:
    from orchestrator.scheduler.foreground import Foreground
    from orchestrator.scheduler.spool import Ticket

STOP_PATIENCE_S = 20.0


def _unsupervised(home: Home, sweep_id: str) -> tuple["Foreground", "Ticket"]:
    from orchestrator.processes import Identity
    from orchestrator.scheduler.foreground import Foreground
    from orchestrator.spec.policy import load_config

    foreground = Foreground(home, load_config(home.config))
    if (ticket := foreground.spool.load(sweep_id)) is None:
        raise DeniedError(f"{sweep_id} was not started under {home.root}, so only its results can be read here.")
    if not ticket.foreground and foreground.spool.claimed("daemon"):
        raise InputError("The daemon is starting or stopping. Try again in a moment.")
    if ticket.foreground and (caller := Identity.of_caller()).uid == ticket.identity["uid"]:
        ticket.identity["env"] = caller.env
    return foreground, ticket


def _stop(reference: str, action: str, state: str, as_json: bool) -> None:
    from orchestrator.results.sources import Remote, locate
    from orchestrator.scheduler.spool import ACTIVE, Spool

    home = Home.find()
    (source, status), spool = locate(reference, home), Spool(home)
    sweep_id = status["id"]
    if spool.claimed(sweep_id):
        spool.request_file(sweep_id).write_text(state)
    elif isinstance(source, Remote):
        source.client.call("sweeps", sweep_id, action, body={})
    else:
        foreground, ticket = _unsupervised(home, sweep_id)
        foreground.stop(ticket, state)
        for why in foreground.supervisor.quarantine.values():
            raise SweepctlError(why)
    deadline_s = time.monotonic() + STOP_PATIENCE_S
    while (status := source.status(sweep_id))["state"] in ACTIVE and time.monotonic() < deadline_s:
        time.sleep(0.05)
    output.tell(as_json, status, progress_line(status))
    raise typer.Exit(int(status["state"] not in (state, "done") or "is quarantined" in (status["reason"] or "")))


def pause(sweep: SweepName, as_json: Json = False) -> None:
    """Stop a sweep for now and put the GPU back. Finished runs stay.

    \b
    sweepctl pause train-clocks
    """
    _stop(sweep, "pause", "paused", as_json)


def cancel(sweep: SweepName, as_json: Json = False) -> None:
    """End a sweep, and its recurrence, for good. Finished runs stay.

    \b
    sweepctl cancel train-clocks
    """
    _stop(sweep, "cancel", "cancelled", as_json)


def resume(
    sweep: SweepName,
    accept_changes: Annotated[
        bool, typer.Option("--accept-changes", help="Go on although the driver changed.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Continue a paused or failed sweep; with no daemon, here.

    \b
    sweepctl resume train-clocks
    """
    from orchestrator.results.sources import Remote, locate

    home = Home.find()
    source, status = locate(sweep, home)
    if status["state"] != "done" and isinstance(source, Remote):
        status = source.client.call("sweeps", status["id"], "resume", body=context(accept_changes=accept_changes))
    if status["state"] == "done" or isinstance(source, Remote):
        return output.tell(as_json, status, progress_line(status))
    from orchestrator.cli import terminal
    from orchestrator.gpu import probe
    from orchestrator.scheduler import admission

    foreground, ticket = _unsupervised(home, status["id"])
    if accept_changes and not ticket.simulate:
        admission.accept_changes(ticket, probe.survey())
    terminal.supervise(foreground, [ticket])
    return terminal.conclude(foreground, [ticket], as_json)

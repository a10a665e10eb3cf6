"""Pausing, resuming and cancelling a study: through the daemon, another terminal's `run`, or directly."""

import time
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from orchestrator.app.submitting import context
from orchestrator.daemon.client import Client
from orchestrator.errors import DeniedError, InputError, SweepctlError, SweepctlWarning, UnavailableError
from orchestrator.paths import Home
from orchestrator.records import ACTIVE, Origin, State
from orchestrator.results.sources import Found, Local, Remote, find_study
from orchestrator.status import Status
from orchestrator.users import caller_name

if TYPE_CHECKING:
    from orchestrator.app.running import Finished, Observer
    from orchestrator.scheduler.foreground import Foreground
    from orchestrator.scheduler.tickets import Ticket

STOP_PATIENCE_S = 20.0
MOST_NAMED = 8
QUIET_S = 1.0
"""A stop that takes longer than this says what it is waiting for."""
FINAL = (State.DONE, State.CANCELLED)


def unsupervised(home: Home, statuses: list[Status]) -> tuple["Foreground", list["Ticket"]]:
    from orchestrator.processes import Identity
    from orchestrator.scheduler.foreground import Foreground
    from orchestrator.scheduler.site import Site
    from orchestrator.scheduler.spool import DAEMON

    foreground, caller = Foreground.in_home(home, Site(home.config)), Identity.of_caller()
    tickets = [ticket for status in statuses if (ticket := foreground.spool.load(status.id))]
    if not tickets and statuses[-1].origin == Origin.IMPORTED:
        raise DeniedError(f"{statuses[-1].name} was imported, so only its results can be read. Import a fuller table.")
    if not tickets:
        raise DeniedError(f"{statuses[-1].id} was not started under {home.root}, so only its results can be read here.")
    for ticket in tickets:
        if not ticket.foreground and foreground.spool.claimed(DAEMON):
            raise InputError("The daemon is starting or stopping. Try again in a moment.")
        if ticket.foreground and caller.uid == ticket.identity.uid:
            ticket.renew_env(caller.env)
    return foreground, tickets


def _stop_unsupervised(home: Home, statuses: list[Status], state: State) -> None:
    """Whatever the death of their supervisor left changed is put back too."""
    from orchestrator.gpu import probe

    foreground, tickets = unsupervised(home, statuses)
    open_ones = [t for t in tickets if t.state not in FINAL or (state == State.CANCELLED and t.recurs_at)]
    uuids = [uuid for ticket in tickets if ticket.state in ACTIVE and not ticket.simulate for uuid in ticket.uuids]
    foreground.stop(open_ones or tickets[-1:], state)
    reports = [probe.restore(uuid) for uuid in uuids]
    if failures := [
        report.message for report in reports if report.state == probe.RestoreState.FAILED or report.abandoned
    ]:
        raise SweepctlError(" ".join(failures))


def _await_stop(found: Found, on_delay: Callable[[list[Status]], None]) -> list[Status]:
    """Wait for the GPUs to be back, unless it is known that the driver will keep them."""
    began_s, told = time.monotonic(), False
    while True:
        statuses = [found.source.study(status.id)[0] for status in found.statuses]
        waited_s = time.monotonic() - began_s
        pending = [one for one in statuses if one.state in ACTIVE and not one.unresponsive and not one.elsewhere]
        if not pending or waited_s > STOP_PATIENCE_S:
            return statuses
        if waited_s > QUIET_S and not told:
            on_delay(pending)
            told = True
        time.sleep(0.05)


def _warn_of_namesakes(reference: str, found: Found) -> None:
    """A name means one study, and someone who submitted it twice may think that both have been stopped."""
    newest, meant = found.statuses[-1], {status.id for status in found.statuses}
    if newest.name != reference:
        return
    try:
        listed = found.source.statuses(limit=1)
    except UnavailableError:
        return
    namesakes = [one for one in listed if (one.name, one.owner) == (reference, newest.owner) and one.id not in meant]
    if going_on := [one.id for one in namesakes if one.state in ACTIVE or one.recurs_at]:
        named = ", ".join(going_on[:MOST_NAMED]) + (" and more" if len(going_on) > MOST_NAMED else "")
        message = f"Earlier sweeps named {reference!r} go on: {named}. Stop them by id."
        warnings.warn(message, SweepctlWarning, stacklevel=2)


def stop(reference: str, state: State, on_delay: Callable[[list[Status]], None] = lambda _: None) -> list[Status]:
    """Pause or cancel the sweep with this id, or the whole study of this name."""
    home = Home.find()
    found, spool = find_study(reference, home), Local(home).spool
    in_terminals = [status for status in found.statuses if spool.claimed(status.id)]
    if in_terminals:
        for status in in_terminals:
            spool.request(status.id, state)
    elif isinstance(found.source, Remote):
        action = "pause" if state == State.PAUSED else "cancel"
        found.source.client.call("sweeps", reference, action, body={}, user=caller_name())
    else:
        _stop_unsupervised(home, found.statuses, state)
    _warn_of_namesakes(reference, found)
    return _await_stop(found, on_delay)


def _resume_borrowed(client: Client, reference: str, accept_changes: bool, observer: "Observer") -> "Finished | None":
    """A sweep that began in its owner's shell goes on there. None for any other."""
    from orchestrator.app import borrowing, running

    if borrowing.find_lender(Home.find()) is None:
        return None
    borrowed = borrowing.resume(client, reference, accept_changes)
    return None if borrowed is None else running.supervise_borrowed(borrowed, observer)


def resume(reference: str, accept_changes: bool, observer: "Observer") -> "list[Status] | Finished":
    """The statuses of sweeps that the daemon carries on or that are done, or else how they ended when run here."""
    home = Home.find()
    source, statuses = find_study(reference, home)
    if all(status.state == State.DONE for status in statuses):
        return statuses
    if isinstance(source, Remote):
        if (finished := _resume_borrowed(source.client, reference, accept_changes, observer)) is not None:
            return finished
        body = context(accept_changes=accept_changes)
        answer = source.client.call("sweeps", reference, "resume", body=body, user=caller_name())
        return [Status.from_json(status) for status in answer["sweeps"]]
    from orchestrator.app.running import supervise
    from orchestrator.gpu import probe
    from orchestrator.scheduler import admission, transitions

    foreground, tickets = unsupervised(home, statuses)
    for ticket in [ticket for ticket in tickets if ticket.state not in FINAL] or tickets[-1:]:
        transitions.check_resumable(ticket.label, ticket.state)
        foreground.supervisor.admit(ticket, through_daemon=False)
        if accept_changes and not ticket.simulate:
            admission.accept_changes(ticket, probe.survey(wanted=ticket.uuids))
    return supervise(foreground, tickets, observer)

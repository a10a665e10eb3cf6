"""Sweeps that come again by a cron line."""

import copy
import dataclasses
import logging

from orchestrator.errors import InputError
from orchestrator.records import State
from orchestrator.scheduler.queue import Queue
from orchestrator.scheduler.tickets import Ticket, derived_id
from orchestrator.scheduler.timetable import set_times
from orchestrator.spec import cron, nights

log = logging.getLogger("sweepctl")


def series_of(ticket: Ticket) -> str:
    """What every occurrence of one submission shares, on all its cards."""
    return ticket.provenance.get("series") or ticket.provenance.get("study") or ticket.id


def successor_of(ticket: Ticket, now: float) -> Ticket:
    """The next occurrence. Its id follows from this one's, so a crash cannot make it twice."""
    series = series_of(ticket)
    successor = Ticket(
        id=derived_id(ticket.id),
        name=ticket.name,
        spec=ticket.spec,
        gpus=copy.deepcopy(ticket.gpus),
        seed=ticket.seed,
        identity=dataclasses.replace(ticket.identity),
        owner=ticket.owner,
        created_at=now,
        runs_planned=ticket.runs_planned,
        foreground=False,
        simulate=ticket.simulate,
        tied_to=ticket.tied_to,
        provenance=ticket.provenance | {"series": series, "study": derived_id(f"{series}/{ticket.recurs_at}")},
    )
    set_times(successor, now, fired=True)
    return successor


async def recur(ticket: Ticket, queue: Queue, now: float) -> None:
    """Queue the next occurrence. One that falls due while the last is unfinished is skipped."""
    if ticket.unfinished and not ticket.overdue:
        ticket.recurs_at = cron.next_recurrence(ticket.timing.cron or "", now, nights.zone(ticket.timing.timezone))
        queue.touch(ticket)
        return
    try:
        successor = successor_of(ticket, now)
    except InputError:
        log.info("%s does not recur again: its stop_by time has passed", ticket.id)
    else:
        if queue.find(successor.id) is None:
            await queue.add([successor])
            if ticket.recurs_at is None:  # the series was cancelled meanwhile
                successor.recurs_at = None
                queue.change(successor, State.CANCELLED)
    ticket.recurs_at = None
    queue.touch(ticket)

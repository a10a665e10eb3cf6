"""Series: sweeps that come again by a cron line. Each night is admitted afresh, from the spec as it was submitted."""

import copy
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace

from orchestrator.documents import StoredSpec
from orchestrator.errors import SweepctlError, UnavailableError
from orchestrator.records import State
from orchestrator.spec import cron, nights
from orchestrator.spec.model import ALL_GPUS
from orchestrator.store.archive import Archive
from orchestrator.store.tickets import MOST_WARNINGS, Series, Ticket, derived_id
from orchestrator.sweep import admission, timetable
from orchestrator.sweep.admission import AdmittedStudy, Draft
from orchestrator.sweep.scheduling.queue import Queue

Admit = Callable[[StoredSpec, str | None], Awaitable[AdmittedStudy]]
"""Plans a spec for the GPUs, or for the simulated card, as they are now. It raises what refuses it."""
LOOKS_BACK_S = (60, 3600, 86400, 32 * 86400)
MISSED = "The firing of {} was missed, since its stop_by time came before it could be queued."
log = logging.getLogger("sweepctl")


def newest_nights(ticket: Ticket, queue: Archive) -> list[Ticket]:
    """The tickets that carry this one's series, one for each card, newest last."""
    series_id = ticket.series.id if ticket.series else ticket.provenance.get("series") or ticket.provenance.get("study")
    carriers = (one for one in queue.tickets.values() if one.recurs_at and one.identity.uid == ticket.identity.uid)
    return sorted(
        (one for one in carriers if one.series and one.series.id == series_id), key=lambda one: one.created_at
    )


def _next_firing(ticket: Ticket, after: float) -> float:
    return cron.next_recurrence(ticket.timing.cron or "", after, nights.zone(ticket.timing.timezone))


def _last_firing(ticket: Ticket, due_at: float, now: float) -> float:
    """Of the firings that a daemon slept through, only the last counts."""
    recent = (_next_firing(ticket, now - back_s) for back_s in LOOKS_BACK_S if now - back_s > due_at)
    fired_at = next((firing for firing in recent if firing <= now), due_at)
    while (later := _next_firing(ticket, fired_at)) <= now:
        fired_at = later
    return fired_at


def _is_too_late(ticket: Ticket, fired_at: float, now: float) -> bool:
    stop_by = nights.moment(ticket.timing.stop_by or "", fired_at, nights.zone(ticket.timing.timezone))
    return stop_by - timetable.CLOSING_MARGIN_S <= now


async def _admitted(series: Series, free: list[Ticket], admit: Admit) -> list[tuple[Draft, str | None]]:
    """Each card's draft, or else its last night's with the refusal. One card's trouble does not stop the others."""
    asked = [([last], series.spec | {"gpus": [*last.uuids]}) for last in free]
    drafts: list[tuple[Draft, str | None]] = []
    for lasts, spec in [(free, series.spec)] if series.spec["gpus"] == [ALL_GPUS] else asked:
        try:
            drafts += [(draft, None) for draft in (await admit(spec, lasts[0].simulate)).drafts]
        except UnavailableError:
            raise
        except SweepctlError as refusal:
            again = (Draft(spec, copy.deepcopy(last.gpus), last.runs_planned, last.knob_values) for last in lasts)
            drafts += [(draft, str(refusal)) for draft in again]
    return drafts


def _night(draft: Draft, last: Ticket, series: Series, fired_at: float, now: float, place: str) -> Ticket:
    """Its id follows from the series, the firing and the card, so that a crash cannot make it twice."""
    firing = f"{series.id}/{fired_at}"
    sweep_id = derived_id(f"{place}/{last.identity.uid}/{firing}/{[gpu.uuid for gpu in draft.gpus]}")
    night = admission.make_ticket(sweep_id, draft, last.simulate, last.identity, derived_id(firing), foreground=False)
    night.seed, night.tied_to, night.owner, night.created_at = last.seed, last.tied_to, last.owner, now
    night.provenance["series"] = series.id
    timetable.set_times(night, now, fired_at)
    return night


def _pass_on(tickets: list[Ticket], queue: Queue, recurs_at: float | None) -> None:
    for ticket in tickets:
        if ticket.recurs_at is not None:
            ticket.recurs_at = recurs_at
            queue.touch(ticket)


async def fire(due: Ticket, queue: Queue, admit: Admit, now: float) -> None:
    """Queue the next night of a series. A card whose last night is unfinished is skipped."""
    carriers = newest_nights(due, queue)
    newest, fired_at = carriers[-1], _last_firing(due, due.recurs_at or now, now)
    assert newest.series
    series, recurs_at = newest.series, _next_firing(due, fired_at)
    if due.timing.stop_by and _is_too_late(due, fired_at, now):
        if _is_too_late(due, recurs_at, recurs_at):
            log.info("%s does not recur again: its stop_by time has passed", due.id)
            return _pass_on(carriers, queue, None)
        missed = MISSED.format(timetable.clock_text(fired_at, due))
        log.warning("%s: %s", due.id, missed)
        newest.warnings = [*newest.warnings, missed][-MOST_WARNINGS:]
        return _pass_on(carriers, queue, recurs_at)

    carried = {uuid for ticket in carriers for uuid in ticket.uuids}
    left_out = sorted({*series.left_out, *series.cards} - carried)
    # Only after a crash has a card two tickets that carry the series. The older is then handed over below.
    latest = list({tuple(ticket.uuids): ticket for ticket in carriers}.values())
    busy = [t for t in latest if (t.start_at or 0) == fired_at or (t.unfinished and not timetable.is_overdue(t, now))]
    free = [ticket for ticket in latest if ticket not in busy]
    closed = {*left_out, *(uuid for ticket in busy for uuid in ticket.uuids)}
    drafts = await _admitted(series, free, admit) if free else []
    cancelled = {uuid for ticket in free if ticket.recurs_at is None for uuid in ticket.uuids}  # meanwhile
    new = []
    for draft, refusal in drafts if any(ticket.recurs_at for ticket in free) else ():
        if (closed | cancelled).isdisjoint(gpu.uuid for gpu in draft.gpus):
            new.append(night := _night(draft, newest, series, fired_at, now, queue.spool.place))
            if refusal:
                night.state, night.reason, night.ended_at = State.FAILED, refusal, now
                night.hook_due = bool(night.timing.on_end)
    cards = [uuid for ticket in (*busy, *new) for uuid in ticket.uuids]
    for night in new:
        night.series = replace(series, cards=cards, left_out=sorted({*left_out, *cancelled}))
    await queue.add([night for night in new if queue.find(night.id) is None])
    stopped = {uuid for ticket in free if ticket.recurs_at is None for uuid in ticket.uuids}
    for night in (night for night in new if not stopped.isdisjoint(night.uuids)):  # while it was being stored
        night.recurs_at = None
        queue.change(night, State.CANCELLED)
    _pass_on([ticket for ticket in carriers if ticket not in busy], queue, None)
    return _pass_on(busy, queue, recurs_at)

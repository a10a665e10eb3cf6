"""When a ticket may run, and the alarms that wake the supervisor then."""

import functools
import logging
from collections.abc import Callable
from datetime import UTC, datetime
from typing import NamedTuple

from apscheduler.schedulers.asyncio import AsyncIOScheduler

from orchestrator.errors import InputError
from orchestrator.spec import cron, nights
from orchestrator.store.tickets import Ticket

CLOSING_MARGIN_S = 2.0
"""A runner stops this long before its time is up, so that the GPU is back by then."""
NEARLY_ALL = 0.9
"""The share of a window that a sweep must have had, for that window to count as whole."""


class Wait(NamedTuple):
    until: float
    reason: str


class Slot(NamedTuple):
    """Time in which to run."""

    deadline: float | None
    whole_window: bool = False
    """No later window will be much longer."""
    from_opening: bool = False
    """It is nearly all of this window, although another may be longer."""


def set_times(ticket: Ticket, now: float, fired_at: float | None = None) -> None:
    """Fix a ticket's start, stop and recurrence. A night of a series has those of its firing, however late it is."""
    timing, zone = ticket.timing, nights.zone(ticket.timing.timezone)
    start_at = now = now if fired_at is None else fired_at
    if fired_at is None:
        if timing.start_at:
            start_at = nights.moment(timing.start_at, now, zone)
        if start_at >= nights.NEVER:
            raise InputError(f"schedule.start_at is after the year {nights.LAST_YEAR}. Choose an earlier time.")
        if timing.cron:
            start_at = cron.next_recurrence(timing.cron, max(now, start_at - 1), zone)
    ticket.start_at = start_at
    if timing.cron:
        ticket.recurs_at = cron.next_recurrence(timing.cron, start_at, zone)
    ticket.stop_by = nights.moment(timing.stop_by, max(now, start_at), zone) if timing.stop_by else None
    if ticket.stop_by is not None and ticket.stop_by <= max(now, start_at):
        raise InputError("schedule.stop_by is not after the start. Choose a later time.")


def is_overdue(ticket: Ticket, now: float) -> bool:
    return ticket.stop_by is not None and now >= ticket.stop_by - CLOSING_MARGIN_S


@functools.lru_cache(maxsize=256)
def _stretches(windows: tuple[str, ...], zone: str | None, minute: int) -> list[tuple[float, float]]:
    """A long queue has few distinct windows, so they are worked out once a minute."""
    return nights.stretches(windows, 60 * minute, nights.zone(zone))


def clock_text(when: float, ticket: Ticket) -> str:
    local = datetime.fromtimestamp(when, UTC).astimezone(nights.zone(ticket.timing.timezone))
    return f"{local:%a %Y-%m-%d %H:%M %Z}"


def slot_for(ticket: Ticket, now: float) -> Wait | Slot:
    if ticket.start_at and ticket.start_at > now:
        return Wait(ticket.start_at, f"starts at {clock_text(ticket.start_at, ticket)}")
    last_moment = ticket.stop_by - CLOSING_MARGIN_S if ticket.stop_by else None
    if not ticket.timing.window:
        return Slot(last_moment)
    stretches = _stretches(ticket.timing.window, ticket.timing.timezone, int(now // 60))
    opens, closes = next(stretch for stretch in stretches if stretch[1] > now)
    if opens > now:
        return Wait(opens, f"its window opens at {clock_text(opens, ticket)}")
    if now >= closes - CLOSING_MARGIN_S:
        return Wait(closes, "its window is closing")
    if last_moment and last_moment < closes - CLOSING_MARGIN_S:
        return Slot(last_moment)
    longest_s = max(end - start for start, end in stretches)
    left_s = closes - now + CLOSING_MARGIN_S
    return Slot(closes - CLOSING_MARGIN_S, left_s >= NEARLY_ALL * longest_s, left_s >= NEARLY_ALL * (closes - opens))


class Alarms:
    """APScheduler calls these back on the event loop, by the wall clock and however late it is."""

    def __init__(self) -> None:
        self._scheduler = AsyncIOScheduler(timezone=UTC, job_defaults={"misfire_grace_time": None})
        self._set: dict[str, float] = {}
        # It warns of every tick that it skips on a loaded machine, and the next tick makes up for it.
        logging.getLogger("apscheduler").setLevel(logging.ERROR)

    def start(self) -> None:
        self._scheduler.start()

    def stop(self) -> None:
        # Shutting down takes a turn of the loop. An alarm that began in it would be cancelled, with a traceback.
        self._scheduler.pause()
        self._scheduler.shutdown(wait=False)

    def at(self, when: float, name: str, call: Callable[[], None]) -> None:
        """Set an alarm, or move the one of this name."""

        async def ring() -> None:
            if self._set.get(name) == when:
                del self._set[name]
            call()

        if self._set.get(name) != when:
            self._set[name] = when
            run_date = datetime.fromtimestamp(min(when, nights.NEVER), UTC)
            self._scheduler.add_job(ring, "date", run_date=run_date, id=name, replace_existing=True)

    def every(self, period_s: float, call: Callable[[], None]) -> None:
        async def ring() -> None:
            call()

        self._scheduler.add_job(ring, "interval", seconds=period_s)

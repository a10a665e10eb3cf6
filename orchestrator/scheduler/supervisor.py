"""Deciding what runs when. The daemon and `sweepctl run` are both this class."""

import asyncio
import contextlib
import copy
import functools
import logging
import os
import secrets
import time
from collections import Counter
from collections.abc import Coroutine
from datetime import UTC, datetime
from typing import Any

import psutil
from apscheduler.schedulers.asyncio import AsyncIOScheduler

from orchestrator import processes
from orchestrator.errors import InputError, NotFoundError, SweepctlError
from orchestrator.gpu import probe
from orchestrator.gpu.device import GpuInfo
from orchestrator.paths import Home
from orchestrator.scheduler import admission
from orchestrator.scheduler.hook import run_hook
from orchestrator.scheduler.queue import Live, Queue
from orchestrator.scheduler.runner_process import Outcome, RunnerProcess, in_driver_thread
from orchestrator.scheduler.spool import ACTIVE, OVERDUE, Ticket
from orchestrator.spec import nights
from orchestrator.spec.model import Spec
from orchestrator.spec.policy import Config
from orchestrator.sweep.messages import (
    Beat,
    Event,
    Order,
    Progress,
    Sensors,
    Stalled,
)

CYCLE_S = 0.5
CLOSING_MARGIN_S = 2.0
"""A runner stops this long before its time is up, so that the GPU is back by then."""
RETRY_S = 2.0
LONGEST_RETRY_S = 30.0
MOST_DEATHS = {"crashed": 3, "killed": 25}
log = logging.getLogger("sweepctl")


class Supervisor:
    def __init__(self, home: Home, config: Config, queue: Queue, database_url: str) -> None:
        self.home, self.config, self.queue, self._database_url = home, config, queue, database_url
        self.quarantine: dict[str, str] = {}
        self.refused: set[str] = set()
        self._shifts: dict[str, RunnerProcess] = {}
        self._wanted: dict[str, tuple[str, str | None]] = {}
        self._held: dict[str, tuple[float, float, str]] = {}
        """For a GPU that was busy: when to look again, how long the last pause was, and why."""
        self._deaths: dict[str, Counter[str]] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._wake = asyncio.Event()
        self._closing = False
        self._scheduler = AsyncIOScheduler(timezone=UTC, job_defaults={"misfire_grace_time": None})

    @property
    def idle(self) -> bool:
        return not self._shifts and not any(t.state in ACTIVE or t.hook_due for t in self.queue.tickets.values())

    def wake(self) -> None:
        self._wake.set()

    async def _alarm(self) -> None:
        self.wake()

    def _wake_at(self, when: float) -> None:
        if not self._scheduler.get_job(str(when)):
            self._scheduler.add_job(self._alarm, "date", run_date=datetime.fromtimestamp(when, UTC), id=str(when))

    def _in_background(self, name: str, work: Coroutine[Any, Any, None]) -> None:
        if name in self._tasks:
            work.close()
        else:
            self._tasks[name] = asyncio.create_task(work)

    async def serve(self) -> None:
        """Cycle until `shut_down`. A background task that fails ends the supervisor, and its runners restore."""
        self._scheduler.start()
        while not self._closing or self._shifts:
            self._wake.clear()
            for name in [name for name, task in self._tasks.items() if task.done()]:
                self._tasks.pop(name).result()
            began_s = time.monotonic()
            if not self._closing:
                self.cycle(time.time())
            self._in_background("flush", self.queue.flush())
            # A cycle looks at every ticket. With a long queue and many wake-ups, it gets a tenth of the time.
            await asyncio.sleep(min(CYCLE_S, 9 * (time.monotonic() - began_s)))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), CYCLE_S)
        self._scheduler.shutdown(wait=False)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.queue.flush(), 5)

    def shut_down(self) -> None:
        """Stop every runner. The daemon's sweeps go on at its next start; a foreground one is paused."""
        self._closing = True
        for ticket in list(self.queue.tickets.values()):
            if ticket.state in ACTIVE and ticket.foreground:
                self.stop(ticket, "paused", f"interrupted; `sweepctl resume {ticket.id}` continues")
            elif ticket.id in self._shifts:
                self.stop(ticket, "waiting", "the daemon is not running")
        self.wake()

    def cycle(self, now: float) -> None:
        tickets = sorted(self.queue.tickets.values(), key=lambda t: (-t.schedule["priority"], t.created_at))
        taken = {uuid for ticket in tickets if ticket.id in self._shifts for uuid in ticket.uuids}
        opening = functools.cache(lambda windows, zone: nights.next_opening(list(windows), now, nights.zone(zone)))
        for ticket in tickets:
            if ticket.hook_due:
                self._in_background(f"hook {ticket.id}", self._hook(ticket))
            if ticket.recurs_at and ticket.recurs_at <= now:
                self._in_background(f"recur {ticket.id}", self._recur(ticket))
            if ticket.state in ACTIVE and not _tie_holds(ticket):
                self.stop(ticket, "paused", "the job that it is tied to has ended")
            if ticket.state not in ACTIVE or ticket.id in self._shifts:
                continue
            if ticket.stop_by and now >= ticket.stop_by - CLOSING_MARGIN_S:
                self._settle(ticket, "paused", OVERDUE)
                continue
            windows, zone = tuple(ticket.schedule["window"]), ticket.schedule.get("timezone")
            opens, closes = opening(windows, zone) if windows else (now, None)
            if reason := self._obstacle(ticket, now, opens, closes):
                self.queue.change(ticket, "waiting", reason)
                continue
            if taken.isdisjoint(ticket.uuids):
                self._start(ticket, min(filter(None, (closes, ticket.stop_by)), default=None))
            else:
                self.queue.change(ticket, "queued")
            taken.update(ticket.uuids)  # also while it queues, so that a sweep on several GPUs gets its turn
        for uuid in list(self.quarantine):
            self._in_background(f"restore {uuid}", self._retry_restore(uuid))

    def _obstacle(self, ticket: Ticket, now: float, opens: float, closes: float | None) -> str | None:
        for until, what in ((ticket.start_at or 0, "starts"), (opens, "its window opens")):
            if until > now:
                self._wake_at(until)
                when = datetime.fromtimestamp(until, UTC).astimezone(nights.zone(ticket.schedule.get("timezone")))
                return f"{what} at {when:%a %Y-%m-%d %H:%M %Z}"
        if closes and now >= closes - CLOSING_MARGIN_S:
            return "its window is closing"
        for uuid in ticket.uuids:
            if uuid in self.quarantine:
                return f"{uuid} is quarantined: {self.quarantine[uuid]}"
        holds = [
            hold for key in (ticket.id, *ticket.uuids) if (hold := self._held.get(key)) and hold[0] > time.monotonic()
        ]
        return holds[0][2] if holds else None

    def _start(self, ticket: Ticket, until: float | None) -> None:
        when_busy = ticket.spec["protocol"].get("when_busy")
        changes = any(ticket.spec["sweep"].get(knob) for knob in ("graphics_mhz", "memory_mhz", "power_limit_w"))
        order = Order(
            sweep_id=ticket.id,
            spec=Spec.model_validate(ticket.spec),
            gpus=[GpuInfo.from_json(gpu) for gpu in ticket.gpus],
            seed=ticket.seed,
            identity=processes.Identity(**ticket.identity),
            home=str(self.home.root),
            database_url=self._database_url,
            config=self.config,
            simulate=ticket.simulate,
            token=secrets.token_hex(8),
            # The daemon never changes a setting under someone else's process, whatever the spec says.
            wait_when_busy=(changes and not ticket.foreground)
            or (when_busy == "wait" if when_busy else changes or not ticket.foreground),
            forgiven_before=ticket.forgiven_before,
            deadline=until and until - CLOSING_MARGIN_S,
            supervisor_pid=os.getpid(),
            through_daemon=not ticket.foreground,
        )
        self.queue.live[ticket.id] = Live()
        self._shifts[ticket.id] = RunnerProcess(
            order, self.config.driver_timeout_s, lambda event: self._hear(ticket, event)
        )
        if not any(key in self._held for key in (ticket.id, *ticket.uuids)):
            self.queue.change(ticket, "running")
        self._in_background(f"shift {order.token}", self._attend(ticket))

    def _hear(self, ticket: Ticket, event: Event) -> None:
        live = self.queue.live[ticket.id]
        if isinstance(event, Stalled):
            self.queue.change(ticket, "waiting" if event.reason else "running", event.reason)
        elif isinstance(event, Sensors):
            ticket.provenance = ticket.provenance | {"sensors": event.by_uuid}
        elif isinstance(event, Progress):
            ticket.runs_done, live.point = event.runs_done, event.point or live.point
            ticket.runs_planned = max(ticket.runs_planned, ticket.runs_done + bool(event.point))
            if event.took_s is not None:
                live.took_s.append(event.took_s)
                self._forget_trouble(ticket)
        elif isinstance(event, Beat) and event.power_w:
            live.power_w.append(round(event.power_w, 1))

    def _forget_trouble(self, ticket: Ticket) -> None:
        self._deaths.pop(ticket.id, None)
        for key in (ticket.id, *ticket.uuids):
            self._held.pop(key, None)

    async def _attend(self, ticket: Ticket) -> None:
        try:
            outcome = await self._shifts[ticket.id].run()
            self.quarantine |= outcome.stuck
            for uuid, why in outcome.stuck.items():
                log.error("%s is quarantined: %s", uuid, why)
            self._settle(ticket, *self._verdict(ticket, outcome))
        finally:
            del self._shifts[ticket.id], self.queue.live[ticket.id]
            self._wanted.pop(ticket.id, None)
            self.wake()

    def _verdict(self, ticket: Ticket, outcome: Outcome) -> tuple[str, str | None]:
        kind, reason = outcome.kind, outcome.reason
        wanted = self._wanted.get(ticket.id)
        if outcome.stuck:
            stuck = " ".join(f"{uuid} is quarantined: {why}" for uuid, why in outcome.stuck.items())
            state = "cancelled" if wanted and wanted[0] == "cancelled" else "failed"
            return state, stuck if kind == "unrestored" else f"{reason or kind}. {stuck}"
        if kind == "done":
            ticket.runs_planned = ticket.runs_done
            return "done", reason
        if wanted:
            return wanted
        if refused := kind == "refused" or (kind == "locked" and ticket.foreground):
            self.refused.add(ticket.id)
        if refused or kind in ("failed", "unrestored"):
            return "failed", reason
        if kind in (*MOST_DEATHS, "stopped") and ticket.foreground:
            return "paused", f"{reason}; the GPU is restored, and `sweepctl resume {ticket.id}` continues"
        deaths = self._deaths.setdefault(ticket.id, Counter())
        deaths[kind] += 1
        if deaths[kind] >= MOST_DEATHS.get(kind, float("inf")):
            return "failed", f"{reason}, {deaths[kind]} times in a row"
        for key in ticket.uuids if kind in ("busy", "locked") else [ticket.id] * (kind in ("unavailable", "crashed")):
            pause_s = min(LONGEST_RETRY_S, 1.3 * self._held[key][1]) if key in self._held else RETRY_S
            self._held[key] = (time.monotonic() + pause_s, pause_s, reason or kind)
        return "waiting", reason

    def _settle(self, ticket: Ticket, state: str, reason: str | None) -> None:
        if state not in ACTIVE:
            self._forget_trouble(ticket)
        ticket.hook_due = bool(ticket.schedule.get("on_end")) and (
            state not in (*ACTIVE, "paused") or reason == OVERDUE
        )
        self.queue.change(ticket, state, reason)

    def stop(self, ticket: Ticket, state: str, reason: str | None) -> None:
        """Pause or cancel. A running sweep takes the new state only once its GPU is back."""
        if state == "cancelled" and ticket.recurs_at:
            ticket.recurs_at = None
            self.queue.touch(ticket)
        elif ticket.state in ("done", "cancelled") and ticket.state != state:
            raise InputError(f"{ticket.name} ({ticket.id}) is already {ticket.state}.")
        if shift := self._shifts.get(ticket.id):
            if self._wanted.get(ticket.id, ("",))[0] != "cancelled":
                self._wanted[ticket.id] = (state, reason)
            shift.stop()
        elif ticket.state not in ("done", "cancelled"):
            self._settle(ticket, state, reason)
        self.wake()

    def resume(self, ticket: Ticket) -> None:
        if ticket.state in ("done", "cancelled"):
            raise InputError(f"{ticket.name} ({ticket.id}) is {ticket.state} and cannot be resumed. Start it anew.")
        if ticket.id in self._shifts:
            if self._wanted.get(ticket.id, ("",))[0] == "paused":
                self._wanted[ticket.id] = ("queued", None)
            return
        ticket.forgiven_before = time.time()
        if ticket.stop_by and ticket.stop_by - CLOSING_MARGIN_S <= time.time():
            ticket.stop_by = None
        self._settle(ticket, "queued", None)
        self.queue.touch(ticket)
        self.wake()

    async def _retry_restore(self, uuid: str) -> None:
        report = await in_driver_thread(probe.restore, uuid, self.config.driver_timeout_s, 0.0)
        if report["state"] in (*probe.CLEAN, "busy"):  # whoever holds the lock restores before anything else
            log.info("%s: %s", uuid, report["message"])
            del self.quarantine[uuid]
            self.wake()
        else:
            self.quarantine[uuid] = report["message"]
            await asyncio.sleep(RETRY_S)

    async def _hook(self, ticket: Ticket) -> None:
        with contextlib.suppress(TimeoutError):  # the command may well read the results
            await asyncio.wait_for(asyncio.shield(self.queue.flush()), 5)
        await run_hook(ticket, self.home)
        ticket.hook_due = False
        self.queue.touch(ticket)
        self.wake()

    async def _recur(self, ticket: Ticket) -> None:
        """Start the next occurrence. One that falls due while the last is unfinished is skipped."""
        now, schedule = time.time(), ticket.schedule
        if ticket.state in ACTIVE or (ticket.state == "paused" and ticket.reason != OVERDUE):
            ticket.recurs_at = nights.next_recurrence(schedule["cron"], now, nights.zone(schedule.get("timezone")))
            self.queue.touch(ticket)
            return
        successor = copy.deepcopy(ticket)
        vars(successor).update(id=admission.derived_id(ticket.id), state="queued", reason=None, runs_done=0)
        vars(successor).update(created_at=now, ended_at=None, hook_due=False, mirrored=True, forgiven_before=0.0)
        try:
            admission.set_times(successor, now, fired=True)
            await self._add_once(successor)
        except InputError:
            log.info("%s does not recur again: its stop_by time has passed", ticket.id)
        except SweepctlError:
            await asyncio.sleep(RETRY_S)
            return
        ticket.recurs_at = None
        self.queue.touch(ticket)
        self.wake()

    async def _add_once(self, ticket: Ticket) -> None:
        try:
            await self.queue.ask(self.queue.store.sweep, ticket.id)
        except NotFoundError:
            await self.queue.add([ticket])
        if self.queue.find(ticket.id) is None:  # a crash came between the database and the spool
            self.queue.touch(ticket)


def _tie_holds(ticket: Ticket) -> bool:
    if not ticket.tied_to:
        return True
    try:
        process = psutil.Process(int(ticket.tied_to[0]))
        return abs(process.create_time() - ticket.tied_to[1]) < 2 and processes.alive(process)
    except psutil.Error:
        return False

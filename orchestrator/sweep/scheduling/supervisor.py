"""Deciding what runs when. The daemon and `sweepctl run` are both this class.

It looks at the queue only when something has happened: a request, a runner's end, or an alarm. Whatever goes wrong
while it attends to one ticket fails that ticket alone.
"""

import asyncio
import contextlib
import logging
import os
import secrets
import time
from collections.abc import Coroutine, Iterator
from typing import Any

from orchestrator.backoff import Backoff
from orchestrator.documents import Provenance
from orchestrator.errors import InputError, SweepctlError, UnavailableError
from orchestrator.gpu import standing
from orchestrator.gpu.quarantine import Quarantine
from orchestrator.leases.loan import LenderContext, Loan
from orchestrator.leases.queue import Claim, LeaseQueue
from orchestrator.leases.service import flush_lease_spool
from orchestrator.leases.spool import LeaseSpool
from orchestrator.paths import Home
from orchestrator.records import ACTIVE, ENDED, Setting, State
from orchestrator.spec import gate
from orchestrator.spec.policy import Site
from orchestrator.status import quarantine_text
from orchestrator.store.spool import DAEMON_AWAY, interrupted
from orchestrator.store.tickets import MOST_WARNINGS, OVERDUE, StateChange, Ticket
from orchestrator.sweep import messages, timetable
from orchestrator.sweep.extending import drop_extension
from orchestrator.sweep.messages import RunnerOrder, RunnerOutcome
from orchestrator.sweep.scheduling import transitions
from orchestrator.sweep.scheduling.hook import run_hook
from orchestrator.sweep.scheduling.queue import NOT_STARTED, Live, Queue, Turn
from orchestrator.sweep.scheduling.recurrence import Admit, fire
from orchestrator.sweep.scheduling.runner_process import RUNNER, Ending, RunnerProcess
from orchestrator.sweep.scheduling.transitions import Rest, Situation
from orchestrator.sweep.timetable import Slot, Wait

LOOK_AROUND_S = 0.5
"""How often we look at what sends no event: tied processes, the configuration file and the database."""
RETRY_S = 2.0
HOLD_CHANGED = "a hold on its GPU has changed"
UNEVEN_SHARE = "the daemon has yet to bring its GPU back to an even share of the total"
EVENING_S = 30.0
"""How long a sweep in the foreground waits for that. The daemon needs about ten seconds."""
NEVER_EVEN = (
    "Its GPU has not come back to its even share of the total. See that the daemon runs and that `sweepctl hold` "
    "shows no fault, and resume."
)
log = logging.getLogger("sweepctl")
log.addHandler(logging.NullHandler())  # only the daemon keeps a log


def waits_when_busy(ticket: Ticket) -> bool:
    changes_settings = bool(ticket.knob_values)
    if changes_settings and not ticket.foreground:
        return True  # the daemon never changes a setting under someone else's process, whatever the spec says
    if when_busy := ticket.spec["protocol"].get("when_busy"):
        return bool(when_busy == "wait")
    return changes_settings or not ticket.foreground


def _wanted_on(ticket: Ticket) -> list[standing.Wanted | None]:
    return [] if ticket.simulate else list(map(standing.wanted, ticket.uuids))


def _holds_on(ticket: Ticket) -> list[Setting]:
    return [wanted.setting if wanted else Setting() for wanted in _wanted_on(ticket)]


class Supervisor:
    def __init__(
        self,
        home: Home,
        site: Site,
        queue: Queue,
        store_at: str,
        simulated_only: bool = False,
        runner: str = RUNNER,
    ) -> None:
        self.home, self.site, self.queue = home, site, queue
        self._store_at, self._simulated_only, self._runner_module = store_at, simulated_only, runner
        self.quarantine = Quarantine(lambda: site.config.driver_timeout_s, self._correct_reasons)
        self.leases = LeaseQueue(
            LenderContext(home, site, LeaseSpool(home), self.quarantine, simulated_only), self.wake
        )
        self.refused: set[str] = set()
        self._backoff = Backoff()
        self._alarms = timetable.Alarms()
        self._runners: dict[str, RunnerProcess] = {}
        self._holds_at_start: dict[str, list[Setting]] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self.admit_night: Admit | None = None
        """How the daemon plans a series' next night. Nothing recurs without it."""
        self._policy = site.config.policy
        self._wake = asyncio.Event()
        self._closing = False

    @property
    def idle(self) -> bool:
        return not self._runners and not any(t.state in ACTIVE or t.hook_due for t in self.queue.tickets.values())

    def wake(self) -> None:
        self._wake.set()

    def admit(self, ticket: Ticket, through_daemon: bool) -> None:
        demand = gate.Demand(ticket.gpus, ticket.knob_values, through_daemon, ticket.site_sensors)
        gate.admit(demand, self.site.config, self._simulated_only)

    async def serve(self) -> None:
        """Attend to the queue until `shut_down`."""
        self._alarms.start()
        self._alarms.every(LOOK_AROUND_S, self._look_around)
        for uuid in {uuid for ticket in self.queue.tickets.values() for uuid in ticket.unrestored}:
            self._correct_reasons(uuid)  # it may have been put back while no supervisor ran
        while not self._closing or self._runners or self.leases.loans:
            self._wake.clear()
            began_s = time.monotonic()
            if not self._closing:
                self._cycle(time.time())
            self._in_background("flush", self._flush())
            # A cycle looks at every ticket. With a long queue and many wake-ups, it gets a tenth of the time.
            await asyncio.sleep(min(0.5, 9 * (time.monotonic() - began_s)))
            await self._wake.wait()
        self._alarms.stop()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._flush(), 5)
            self.queue.close()

    async def _flush(self) -> None:
        await self.queue.flush()
        await flush_lease_spool(self.leases.spool, self.queue)

    def shut_down(self) -> None:
        """Stop every runner. The daemon's sweeps go on at its next start; a foreground one is paused."""
        self._closing = True
        self.leases.shut_down()
        for ticket in list(self.queue.tickets.values()):
            if ticket.state in ACTIVE and ticket.foreground:
                self.stop(ticket, State.PAUSED, interrupted(ticket.id))
            elif ticket.id in self._runners and not ticket.wanted:
                self.stop(ticket, State.WAITING, DAEMON_AWAY)
        self.wake()

    def stop(self, ticket: Ticket, state: State, reason: str | None = None) -> None:
        """Pause or cancel. A running sweep takes the new state only once its GPU is back."""
        if state == State.CANCELLED and ticket.recurs_at:
            ticket.recurs_at = None
            self.queue.touch(ticket)
        else:
            transitions.check_stoppable(ticket.label, ticket.state, state)
        if runner := self._runners.get(ticket.id):
            runner.stop()
            ticket.wanted = transitions.request_after(ticket.wanted, StateChange(state, reason))
            self.queue.touch(ticket)
        elif ticket.state not in transitions.FINAL:
            self._settle(ticket, state, reason)
            if ticket.borrowed:  # its owner's process may be stopped, while its runner measures on
                self.leases.end_sweeps_of(ticket.identity.uid, ticket.uuids, f"{ticket.label} was {state}.")
        self.wake()

    def stop_for_good(self, ticket: Ticket, state: State) -> None:
        """Pause or cancel at a user's word, so that no restart forgets it."""
        self.stop(ticket, state)
        try:
            self.queue.spool.save(ticket)
        except OSError:
            try:
                self.queue.spool.request(ticket.id, state)
            except OSError as error:
                raise UnavailableError(
                    f"{ticket.label} is being stopped, but that cannot be written to {self.home.root}: "
                    f"{error.strerror}. A restart would forget it, so make room and give the command again."
                ) from None

    def resume(self, ticket: Ticket) -> None:
        transitions.check_resumable(ticket.label, ticket.state)
        if ticket.id in self._runners:
            if ticket.wanted:
                ticket.wanted = transitions.request_after(ticket.wanted, StateChange(State.QUEUED))
            return
        self.refused.discard(ticket.id)
        ticket.forgiven_before = time.time()
        ticket.wasted_windows = 0
        ticket.unrestored = {}
        if timetable.is_overdue(ticket, time.time()):
            ticket.stop_by = None
        self._settle(ticket, State.QUEUED, None)
        self.queue.touch(ticket)
        self.wake()

    def _in_background(self, name: str, work: Coroutine[Any, Any, None]) -> None:
        if name in self._tasks:
            work.close()
        else:
            self._tasks[name] = asyncio.create_task(work)
            self._tasks[name].add_done_callback(lambda _: self._tasks.pop(name))

    @contextlib.contextmanager
    def _contained(self, ticket: Ticket) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.exception("%s could not be scheduled", ticket.id)
            reason = str(error) if isinstance(error, SweepctlError) else f"it could not be scheduled: {error!r}"
            ticket.recurs_at, ticket.hook_due = None, False
            if ticket.id in self._runners:
                self.stop(ticket, State.FAILED, reason)
            elif ticket.state not in transitions.FINAL:
                self.queue.change(ticket, State.FAILED, reason)
            self.queue.touch(ticket)

    def _look_around(self) -> None:
        policy_changed = self.site.config.policy is not self._policy
        self._policy = self.site.config.policy
        for ticket in [t for t in self.queue.tickets.values() if t.state in ACTIVE and not t.wanted]:
            if ticket.tied_to and not ticket.tied_to.is_running():
                self.stop(ticket, State.PAUSED, "the job that it is tied to has ended")
            elif ticket.id in self._runners and _holds_on(ticket) != self._holds_at_start[ticket.id]:
                self.stop(ticket, State.WAITING, HOLD_CHANGED)
            elif policy_changed and ticket.id in self._runners:
                with self._contained(ticket):
                    self._pass_gate(ticket)
        self.leases.look_around()
        self._in_background("flush", self._flush())

    def _pass_gate(self, ticket: Ticket) -> bool:
        try:
            self.admit(ticket, through_daemon=not ticket.foreground)
        except InputError as refusal:
            self.refused.add(ticket.id)
            self.stop(ticket, State.FAILED, str(refusal))
            return False
        return True

    def _claim_of(self, ticket: Ticket) -> Claim:
        only_trying = self._backoff.troubled([ticket.id, *ticket.uuids]) and ticket.state != State.RUNNING
        return Claim(f"{ticket.owner}'s sweep {ticket.label}", brief=only_trying or bool(ticket.wanted))

    def _cycle(self, now: float) -> None:
        """Sweeps and leases stand in one queue, where a lease has the default priority."""
        policy = self.site.config.policy

        def place(entry: Ticket | Loan) -> tuple[int, float]:
            if isinstance(entry, Loan):
                return 0, entry.record.created_at
            return -policy.priority_for(entry.identity.uid, entry.timing.priority), entry.created_at

        taken = self.leases.claims()
        for ticket in (self.queue.tickets[sweep_id] for sweep_id in self._runners):
            taken |= dict.fromkeys(ticket.uuids, self._claim_of(ticket))
        entries: list[Ticket | Loan] = [*self.queue.tickets.values(), *self.leases.waiting()]
        waiting: list[tuple[float, Ticket, str | None]] = []
        for entry in sorted(entries, key=place):
            if isinstance(entry, Loan):
                self.leases.consider(entry, now, taken)
                continue
            with self._contained(entry):
                if entry.state in ACTIVE and entry.id not in self._runners:
                    ahead = next((taken[uuid].label for uuid in entry.uuids if uuid in taken), None)
                    waiting.append((self._consider(entry, now, taken), entry, ahead and f"its GPU is taken by {ahead}"))
                self._arrange_follow_up(entry, now)
        in_order = (one for one in sorted(waiting, key=lambda one: one[0]) if one[1].state in NOT_STARTED)
        self.queue.turns = {ticket.id: Turn(number, why) for number, (_, ticket, why) in enumerate(in_order, 1)}

    def _arrange_follow_up(self, ticket: Ticket, now: float) -> None:
        if ticket.hook_due:
            self._in_background(f"hook {ticket.id}", self._run_hook(ticket))
        if ticket.recurs_at is None or ticket.series is None or ticket.foreground:
            return
        if ticket.recurs_at > now:
            self._wake_at(ticket.recurs_at)
        else:
            self._in_background(f"series {ticket.identity.uid} {ticket.series.id}", self._fire(ticket))

    def _wake_at(self, when: float) -> None:
        self._alarms.at(when, f"wake {when}", self.wake)

    def _consider(self, ticket: Ticket, now: float, taken: dict[str, Claim]) -> float:
        """Start a ticket, or say why it does not start yet. Returns the time before which its schedule forbids it."""
        if ticket.wanted:  # the supervisor that was asked has died since
            self._settle(ticket, *ticket.wanted)
            self.wake()
            return now
        if timetable.is_overdue(ticket, now):
            self._settle(ticket, State.PAUSED, OVERDUE, overdue=True)
            return now
        if ticket.stop_by:
            self._wake_at(ticket.stop_by - timetable.CLOSING_MARGIN_S)
        slot = timetable.slot_for(ticket, now)
        stuck = [uuid for uuid in ticket.uuids if uuid in self.quarantine.reasons]
        if isinstance(slot, Wait):
            self._wake_at(slot.until)
            self.queue.change(ticket, State.WAITING, slot.reason)
        elif stuck:
            reason = quarantine_text(stuck[0], self.quarantine.reasons[stuck[0]])
            self._settle(ticket, State.FAILED if ticket.foreground else State.WAITING, reason)
        elif pause := self._backoff.in_force([ticket.id, *ticket.uuids], now):
            self._wake_at(pause.until)
            self.queue.change(ticket, State.WAITING, pause.reason)
        elif not taken.keys().isdisjoint(ticket.uuids):
            self.leases.make_way(ticket.uuids, self._claim_of(ticket).label)
            self.queue.change(ticket, State.QUEUED)
            for uuid in ticket.uuids:  # so that a sweep on several GPUs gets its turn
                taken.setdefault(uuid, self._claim_of(ticket))
        elif any(wanted and wanted.is_uneven for wanted in _wanted_on(ticket)):  # its baseline is about to move
            self._await_even_share(ticket, now)
        elif self._pass_gate(ticket):
            self._start(ticket, slot)
            taken |= dict.fromkeys(ticket.uuids, self._claim_of(ticket))
        return slot.until if isinstance(slot, Wait) else now

    def _await_even_share(self, ticket: Ticket, now: float) -> None:
        if ticket.reason != UNEVEN_SHARE:
            self.queue.change(ticket, State.WAITING, UNEVEN_SHARE)
            ticket.changed_at = now
        if ticket.foreground and now - (ticket.changed_at or now) > EVENING_S:
            self._settle(ticket, State.FAILED, NEVER_EVEN)
        self._wake_at(now + RETRY_S)

    def note_baseline(self, ticket: Ticket) -> None:
        """Record what the sweep's GPUs are kept at now, which may not be what they were when it was submitted."""
        noted: Provenance = {"return_lock_mhz": self.site.config.policy.return_lock_mhz}
        if not ticket.simulate and (cards := ticket.provenance.get("gpus")):
            now = [standing.with_hold(gpu) for gpu in ticket.gpus]
            if any(card.get("held", {}) != gpu.held for card, gpu in zip(cards, now, strict=True)):
                kept = [{"held": gpu.held, "power_limit_w": gpu.power_limit_w} for gpu in now]
                if ticket.runs_done:
                    noted["baseline_moved"] = True
                else:
                    noted["gpus"] = list(map(dict.__or__, cards, kept))
        ticket.provenance = ticket.provenance | noted

    def _start(self, ticket: Ticket, slot: Slot) -> None:
        self.note_baseline(ticket)
        order = RunnerOrder(
            sweep_id=ticket.id,
            spec=ticket.spec,
            gpus=ticket.gpus,
            seed=ticket.seed,
            identity=ticket.identity,
            home=str(self.home.root),
            store_at=self._store_at,
            config=self.site.config,
            simulate=ticket.simulate,
            token=secrets.token_hex(8),
            wait_when_busy=waits_when_busy(ticket),
            forgiven_before=ticket.forgiven_before,
            deadline=slot.deadline,
            supervisor_pid=os.getpid(),
            through_daemon=not ticket.foreground,
            extension=ticket.provenance.get("extension", {}),
        )
        live = self.queue.live[ticket.id] = Live()
        runner = RunnerProcess(
            self._runner_module, order, lambda event: self._hear(ticket, live, event), live.fall_silent
        )
        self._runners[ticket.id], self._holds_at_start[ticket.id] = runner, _holds_on(ticket)
        # After trouble it counts as running only once its runner says so, or each retry would flicker.
        if not self._backoff.troubled([ticket.id, *ticket.uuids]):
            self.queue.change(ticket, State.RUNNING)
        self._in_background(f"runner {order.token}", self._attend(ticket, runner, slot))

    def _hear(self, ticket: Ticket, live: Live, event: messages.Event) -> None:
        live.unresponsive = False
        match event:
            case messages.Beat(power_w=power_w) if power_w:
                live.power_w.append(round(power_w, 1))
            case messages.WaitingForJob():
                live.activity = event
            case messages.Caution(text=text):
                self._warn(ticket, text)
            case messages.Stalled(reason=reason):
                self.queue.change(ticket, State.WAITING if reason else State.RUNNING, reason)
            case messages.CardsFound():
                ticket.provenance = ticket.provenance | {"sensors": event.sensors}
                ticket.note_found(event.cards, event.has_runs)
                self.queue.touch(ticket)
            case messages.Counted(workload=counted):
                ticket.provenance = ticket.provenance | {"counted": counted}
                self.queue.touch(ticket)
            case messages.RunProgress():
                self._note_progress(ticket, live, event)

    def _note_progress(self, ticket: Ticket, live: Live, progress: messages.RunProgress) -> None:
        ticket.runs_done = progress.runs_done
        if progress.point is not None:
            live.point = progress.point
            ticket.runs_planned = max(ticket.runs_planned, progress.runs_done + 1)
        if progress.took_s is not None:
            live.took_s.append(progress.took_s)
            ticket.wasted_windows = 0
            self._backoff.forget([ticket.id, *ticket.uuids])

    def _warn(self, ticket: Ticket, text: str) -> None:
        if text not in ticket.warnings and len(ticket.warnings) < MOST_WARNINGS:
            ticket.warnings.append(text)
            self.queue.touch(ticket)

    async def _attend(self, ticket: Ticket, runner: RunnerProcess, slot: Slot) -> None:
        ending = await runner.run()
        del self._runners[ticket.id]
        if self._holds_at_start.pop(ticket.id) != _holds_on(ticket):  # a runner that may not set it leaves room
            self._backoff.pause(ticket.uuids, HOLD_CHANGED, time.time())
        live = self.queue.live.pop(ticket.id)
        for uuid, why in ending.left_changed.items():
            log.error(quarantine_text(uuid, why))
            self.quarantine.add(uuid, why, runner.order.token)
        with self._contained(ticket):
            if ending.outcome == RunnerOutcome.CLOSED and slot.from_opening and not live.took_s:
                self._warn(ticket, f"{transitions.WASTED_WINDOW}.")
                if slot.whole_window:
                    ticket.wasted_windows += 1
            self._move_on(ticket, ending)
        self.wake()

    def _move_on(self, ticket: Ticket, ending: Ending) -> None:
        situation = Situation(
            sweep_id=ticket.id,
            outcome=ending.outcome,
            reason=ending.reason,
            foreground=ticket.foreground,
            wanted=ticket.wanted,
            left_changed=bool(ending.left_changed),
            times_in_a_row=self._backoff.count(ticket.id, ending.outcome),
            wasted_windows=ticket.wasted_windows,
        )
        step = transitions.after_runner(situation)
        reason = step.reason
        if ending.left_changed or ending.outcome == RunnerOutcome.UNRESTORED:
            ticket.unrestored, ticket.cause = ending.left_changed, step.reason
            reason = ticket.reason_with(ending.left_changed)
        if step.state == State.DONE:
            ticket.runs_planned = ticket.runs_done
        if step.refused:
            self.refused.add(ticket.id)
        if step.rest != Rest.NOTHING:
            keys = ticket.uuids if step.rest == Rest.GPUS else [ticket.id]
            self._backoff.pause(keys, step.reason or ending.outcome, time.time())
        self._settle(ticket, step.state, reason)

    def _settle(self, ticket: Ticket, state: State, reason: str | None, overdue: bool = False) -> None:
        if state not in ACTIVE:
            self._backoff.forget([ticket.id, *ticket.uuids])
        was_refused = state == State.FAILED and ticket.id in self.refused
        if (state == State.CANCELLED or was_refused) and drop_extension(ticket):
            state, reason = State.DONE, f"its extension was {f'refused: {reason}' if was_refused else 'cancelled'}"
        ticket.wanted = None
        ticket.overdue = overdue
        ticket.hook_due = bool(ticket.timing.on_end) and (state in ENDED or overdue)
        self.queue.change(ticket, state, reason)

    def _correct_reasons(self, uuid: str) -> None:
        for ticket in [ticket for ticket in self.queue.tickets.values() if uuid in ticket.unrestored]:
            still_stuck = self.quarantine.reasons
            ticket.unrestored = {gpu: still_stuck[gpu] for gpu in ticket.unrestored if gpu in still_stuck}
            self.queue.change(ticket, ticket.state, ticket.reason_with(ticket.unrestored))
        self.wake()

    async def _run_hook(self, ticket: Ticket) -> None:
        with contextlib.suppress(TimeoutError):  # the command may well read the results
            await asyncio.wait_for(asyncio.shield(self.queue.flush()), 5)
        with self._contained(ticket):
            await run_hook(ticket, self.home)
            ticket.hook_due = False
            self.queue.touch(ticket)
        self.wake()

    async def _fire(self, ticket: Ticket) -> None:
        with self._contained(ticket):
            try:
                if self.admit_night and ticket.recurs_at:
                    await fire(ticket, self.queue, self.admit_night, time.time())
            except UnavailableError:
                await asyncio.sleep(RETRY_S)
        self._wake_at(time.time())

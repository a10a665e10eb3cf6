"""Some work under one setting, and the account of it. It is the watcher of `exec` and `orchestrator.hold`."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace

from orchestrator.applying.choosing import Choice, choose
from orchestrator.applying.executing import ExecOptions, JobFigures
from orchestrator.errors import SweepctlError
from orchestrator.gpu.backend import backend_for
from orchestrator.gpu.standing import Baseline
from orchestrator.gpu.writes import UNENFORCED_RATIO
from orchestrator.hardware import GpuInfo
from orchestrator.job.summary import LiveSummary
from orchestrator.job.wrapper import Environment, Figures, WatcherReady, Wrapper, serve
from orchestrator.leases import leasing
from orchestrator.leases.borrower import KeptLease
from orchestrator.leases.estimate import Saving, estimate
from orchestrator.leases.records import SAVED_ON, SAVING_NOTE, Account, Grant, Terms
from orchestrator.meter.watch import GpuWatch, used_since
from orchestrator.records import Setting, Sum

LOOK_S = 1.0
"""How often `look` wants calling."""
ACCOUNT_PERIOD_S = 10.0
CAP_SETTLED_S = 2.0
START_TIMEOUT_S = 30.0
READ_TIMEOUT_S = 0.5
LAST_READ_TIMEOUT_S = 2.0
LEAST_COVERAGE = 0.98
"""Of the time. With less the energy is not the job's, and is given only as a lower bound."""
SLACK_S = 0.25
"""The readings are taken just outside the work, by a process that may have to wait for a core."""


class BackgroundWatch:
    """Watches on a thread, so that a driver that hangs costs only the figures and never keeps a lease."""

    def __init__(self, uuids: Sequence[str]) -> None:
        self._questions: queue.SimpleQueue[Future[list[Sum] | None]] = queue.SimpleQueue()
        threading.Thread(target=self._serve, args=[uuids], name="sweepctl-tally", daemon=True).start()

    def read(self, timeout_s: float) -> list[Sum] | None:
        """Each GPU's sums as of now, or None if they do not come in time."""
        answer: Future[list[Sum] | None] = Future()
        self._questions.put(answer)
        try:
            return answer.result(timeout_s)
        except TimeoutError:
            return None

    def _serve(self, uuids: Sequence[str]) -> None:
        watches = []
        with contextlib.suppress(SweepctlError):
            watches = [GpuWatch(gpu) for gpu in backend_for().open(uuids, with_clocks=False)]
        period_s = min((watch.period_s for watch in watches), default=None)
        while True:
            answer = None
            with contextlib.suppress(queue.Empty):
                answer = self._questions.get(timeout=period_s)
            for watch in watches:
                (watch.read if answer else watch.look)(time.monotonic())
            if answer:
                answer.set_result([replace(watch.sum) for watch in watches] or None)


class MeteredLease:
    """Making one waits for the grant, or raises the refusal. After that nothing here raises."""

    def __init__(self, terms: Terms, choice: Choice, gpus: list[GpuInfo], tell: Callable[[str], None]) -> None:
        self._expected, self._tell = choice.expected, tell
        self.outcome = JobFigures(Setting(), gpus, best=None if choice.expected is None else choice.expected.source)
        for warning in choice.warnings:
            self._warn(warning)
        self._looking = threading.Lock()
        self._is_metering = False
        self._gpus = BackgroundWatch([gpu.uuid for gpu in gpus])
        self._lease: KeptLease | None = None
        self._grant: Grant | None = None
        if choice.setting:
            self._lease = leasing.kept_lease(replace(terms, setting=choice.setting), gpus, self._hear)
            granted = self._lease.take()
            self._grant = granted.grant
            self._note_moves()
            self._lease.keep()
            self.outcome.setting, self.outcome.lease, self.outcome.held_s = granted.setting, granted.grant.id, 0.0
        self._first = self._gpus.read(START_TIMEOUT_S)
        self._began_s = self._accounted_s = time.monotonic()
        self._sums = [Sum() for _ in gpus]
        self._held, self._credited = self._sums, self._sums
        """What was metered while the lease was in force, and the part before anything else overruled its setting."""
        self._was_in_force, self._told_unenforced = self._lease is not None, False
        self._is_metering = True

    def _hear(self, text: str) -> None:
        """News of the lease comes on its own thread. Reading at once keeps what follows out of the time in force."""
        self.look()
        self._note_moves()
        self._tell(text)

    def _note_moves(self) -> None:
        """The first can be heard before the grant has been handed over."""
        moves = self._lease.latest.moves if self._lease and self._lease.latest else []
        self.outcome.warnings += [text for text in dict.fromkeys(moves) if text not in self.outcome.warnings]

    def _warn(self, text: str) -> None:
        self.outcome.warnings.append(text)
        self._tell(text)

    def _read(self, timeout_s: float) -> None:
        outcome = self.outcome
        before, before_s = self._sums, outcome.time_s
        outcome.time_s = time.monotonic() - self._began_s
        if self._first is not None and (sums := self._gpus.read(timeout_s)) is not None:
            self._sums = list(map(used_since, sums, self._first))
        metered_s = min(one.metered_s for one in self._sums)
        if self._was_in_force:
            outcome.held_s = (outcome.held_s or 0.0) + outcome.time_s - before_s
            steps = [now.plus(then, -1) for now, then in zip(self._sums, before, strict=True)]
            self._held = list(map(Sum.plus, self._held, steps))
            if not self._has_moved():
                self._credited = list(map(Sum.plus, self._credited, steps))
        if self._lease:
            self._was_in_force, outcome.ended_early = self._lease.in_force is not None, self._lease.first_loss
        metered_j = sum(one.energy_j for one in self._sums) if metered_s > 0 else None
        complete = metered_s >= LEAST_COVERAGE * outcome.time_s - SLACK_S
        outcome.energy_j, outcome.energy_at_least_j = (metered_j, None) if complete else (None, metered_j)
        outcome.power_w = None if outcome.energy_j is None else outcome.energy_j / metered_s

    def _has_moved(self) -> bool:
        lease = self._lease.latest if self._lease else None
        if lease is None or self._grant is None:
            return False
        is_as_granted = [*map(Baseline.exactly, lease.grant.gpus)] == [*map(Baseline.exactly, self._grant.gpus)]
        return bool(lease.moves) or not is_as_granted or lease.setting != self.outcome.setting

    def _unenforced(self) -> str | None:
        cap_w = self.outcome.setting.power_limit_w
        for gpu, held in zip(self.outcome.gpus, self._held, strict=True):
            if cap_w and held.metered_s >= CAP_SETTLED_S and held.energy_j > UNENFORCED_RATIO * cap_w * held.metered_s:
                drawn_w = held.energy_j / held.metered_s
                return f"{gpu} drew {drawn_w:.0f} W under its limit of {cap_w:g} W, so it does not enforce that limit."
        return None

    def _warn_if_unenforced(self) -> None:
        if not self._told_unenforced and (warning := self._unenforced()):
            self._told_unenforced = True
            self._warn(warning)

    def _saving(self) -> Saving:
        if self._expected is None or self._grant is None or self._unenforced():
            return Saving()
        return estimate(self._expected, self._grant.gpus, self._credited)

    def _account(self, exit_status: int | None = None, final: bool = False) -> Account:
        outcome = self.outcome
        outcome.saved_j, outcome.saved_ci_j, warning, saved_on = self._saving()
        summary = {SAVED_ON: saved_on, SAVING_NOTE: warning or self._unenforced()}
        by_gpu = {gpu.uuid: one.energy_j for gpu, one in zip(outcome.gpus, self._held, strict=True) if one.metered_s}
        return Account(
            time_s=outcome.held_s,
            energy_j=sum(by_gpu.values()) if by_gpu else None,
            gpu_energy_j=by_gpu,
            power_w=outcome.power_w,
            saved_j=outcome.saved_j,
            saved_ci_j=outcome.saved_ci_j,
            basis=outcome.best,
            exit_status=exit_status,
            summary={name: value for name, value in summary.items() if value},
            final=final,
        )

    def look(self) -> None:
        with self._looking:
            if self._is_metering:
                self._look()

    def _look(self) -> None:
        changed = self._lease is not None and self._was_in_force != (self._lease.in_force is not None)
        if not changed and time.monotonic() - self._accounted_s < ACCOUNT_PERIOD_S:
            return
        self._accounted_s = time.monotonic()
        self._read(READ_TIMEOUT_S)
        if self._lease:
            self._lease.report(self._account())
        self._warn_if_unenforced()

    def finish(self, exit_status: int | None = None, saw_the_end: bool = True) -> JobFigures:
        """Without `saw_the_end` the job runs on unwatched, so what was metered is no account of it."""
        outcome = self.outcome
        with self._looking:
            self._is_metering = False
            self._read(LAST_READ_TIMEOUT_S)
        if self._lease and self._lease.latest:
            self._lease.close(self._account(exit_status, final=True) if saw_the_end else None)
            ended = self._lease.latest.ended
            outcome.ended_early, outcome.restored = self._lease.first_loss, bool(ended and ended.restored)
        self._warn_if_unenforced()
        if warning := self._saving().warning:
            self._warn(warning)
        if outcome.energy_j is None:
            self._warn("The GPU's energy could not be read for all of the time, so the job's total is unknown.")
        elif outcome.rough:
            outcome.warnings.append("The energy of so short a job is rough. `sweepctl measure` is made for that.")
        return outcome


def _watch(wrapper: Wrapper) -> None:
    request: ExecOptions = wrapper.request
    with wrapper.abandonable():
        gpus = leasing.chosen_gpus(request.gpus)
        choice = choose(request.asked_setting, gpus)
        terms = Terms(
            request.name or (request.program if choice.expected is None else choice.expected.name),
            request.kind,
            [gpu.uuid for gpu in gpus],
            wait=request.wait,
            duration_s=request.duration_s,
            attach=request.attach,
            for_pid=wrapper.pid,
            attach_if_allowed=choice.attach,
        )
        metered = MeteredLease(terms, choice, gpus, wrapper.tell)
    if request.gpus is not None:
        wrapper.send(Environment(backend_for().job_environment(gpus, "index", os.environ)))
    summary, running = LiveSummary(request.summary), {"exit_status": None, "killed_by": None}
    summary.write(running | metered.outcome.to_json())
    wrapper.send(Environment(summary.variables))
    wrapper.send(Figures(metered.outcome))
    wrapper.send(WatcherReady())
    offered_s = 0.0
    while not wrapper.wait(LOOK_S):
        metered.look()
        if metered.outcome.time_s != offered_s:
            offered_s = metered.outcome.time_s
            wrapper.offer(Figures(metered.outcome))
            summary.write(running | metered.outcome.to_json())
    assert wrapper.ended
    wrapper.send(Figures(metered.finish(wrapper.ended.exit_status, saw_the_end=not wrapper.has_died), final=True))


def main() -> None:
    serve(_watch)

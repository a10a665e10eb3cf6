"""The watcher of `tune`: it finds the GPUs that the job uses, keeps a lease on them, and runs the loop."""

import contextlib
import importlib
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import psutil

from orchestrator.clock import Clock
from orchestrator.errors import InputError, SweepctlError
from orchestrator.gpu import allocation
from orchestrator.gpu.backend import backend_for
from orchestrator.gpu.device import GpuError, UnknownOrderError
from orchestrator.gpu.journal import still_changed
from orchestrator.hardware import GpuInfo
from orchestrator.job.family import Family
from orchestrator.job.summary import LiveSummary
from orchestrator.job.wrapper import Environment, Figures, Tell, WatcherReady, Wrapper, serve
from orchestrator.leases import leasing
from orchestrator.leases.borrower import KeptLease, Lease
from orchestrator.leases.events import Cause
from orchestrator.leases.records import Account, LeaseKind, LeaseRecord, Terms, new_lease_id
from orchestrator.records import Json, Origin, Setting, State
from orchestrator.spec.rules import Rule
from orchestrator.tuning.card import CardReader
from orchestrator.tuning.commentary import Commentary, ObservationCsv
from orchestrator.tuning.host import JobProcesses
from orchestrator.tuning.loop import Follower, Loop, Settable, described
from orchestrator.tuning.observer import JobObserver
from orchestrator.tuning.records import Decision, Observation
from orchestrator.tuning.sources.source import PaceSource, start_thread
from orchestrator.tuning.text import closing_lines
from orchestrator.tuning.tunings import StoredTuning, earlier_tuning, report_page
from orchestrator.tuning.wrapper import ClosingReport, TuneOptions, goal_of, options_of
from orchestrator.units import duration_text
from orchestrator.users import caller_name, caller_uid

MODELLED_NAME = "modelled-training"
PLANNING = ("orchestrator.tuning.belief", "orchestrator.tuning.budget")
ADOPTED = "The site tuned this job unasked. SWEEPCTL_AUTO=off in a job's environment keeps it from that."
LOOK_S = 0.5
SILENT_S = 5.0
"""The loop has hung if it made no observation for so long. That is counted in looks, to leave out time suspended."""
ADOPTED_CALM = 5
"""An adopted job is looked at, and reported on, this many times less often."""
SLOW_SETTING_S = 2.0
"""If a change of setting takes longer, the lender was hanging, and the time is not known to be the new setting's."""
STOP_TIMEOUT_S = 5.0
DRIVER_RETRY_S = 60.0
UNREACHABLE_AFTER_S = 2.0
REPORT_PERIODS_S = (3.0, 60.0)
SUMMARY_PERIODS_S = (1.0, 5.0)
REPORT_SHARE = 0.05
"""An account carries the whole timeline, so the wait between two grows with the job's age, within these bounds."""


class _LeaseSetter:
    """Applies the tuner's settings so that no failure reaches the job."""

    def __init__(self, lease: KeptLease, processes: JobProcesses, tell: Tell) -> None:
        self._lease, self._processes, self._tell = lease, processes, tell
        self.has_set = False
        self._attach = lease.terms.attach
        self._wanted = list(lease.terms.gpus)
        self._suspended = False
        self._offered: tuple[Lease, Settable] | None = None
        self._refusal: str | None = None
        self.doubtful_loss_s = 0.0
        self._known_s = time.monotonic()
        """Up to when it is known, or has been counted as doubtful, what was in force."""
        self._given_back: Lease | None = None

    @property
    def setting(self) -> Setting:
        lease, in_force = self._lease.latest, self._lease.in_force
        if lease and not in_force and lease is not self._given_back:
            if lease.ended and (lease.ended.restored or not still_changed(gpu.uuid for gpu in lease.grant.gpus)):
                self._given_back = lease
            else:
                self._doubt(lease, [lease.setting])
        self._known_s = time.monotonic()
        return in_force.setting if in_force else Setting()

    def _doubt(self, lease: Lease, settings: Sequence[Setting]) -> None:
        """Any of these may have been in force lately. A cap, like a clock, slows work by at most its ratio."""
        choices = lease.grant.choices
        shares = [value / max(choices[knob.name]) for setting in settings for knob, value in setting.items()]
        self.doubtful_loss_s += (time.monotonic() - self._known_s) * (1 - min(shares, default=1.0))
        self._known_s = time.monotonic()

    def suspend(self, suspended: bool) -> None:
        """While nobody watches the job, its GPUs go back."""
        self._suspended = suspended
        self._lease.want([] if suspended else self._wanted)

    def offer(self, gpus: Sequence[GpuInfo]) -> Settable | None:
        self._wanted = [gpu.uuid for gpu in gpus] or self._wanted
        if self._processes.unseen and os.geteuid() == 0:  # the lender cannot see them either
            self._lease.terms = replace(self._lease.terms, attach=[*self._attach, *self._processes.unseen])
        self.suspend(self._suspended)
        lease = self._lease.in_force
        if lease is None or self._suspended or [gpu.uuid for gpu in lease.grant.gpus] != self._wanted:
            return None
        if self._offered is None or self._offered[0] is not lease:
            self._offered = lease, Settable(lease.grant.gpus, lease.grant.choices)
        return self._offered[1]

    def apply(self, setting: Setting) -> None:
        if self._offered is None:
            return
        lease, self.has_set = self._offered[0], self.has_set or not setting.untouched
        before, self._known_s = lease.setting, time.monotonic()
        try:
            lease.apply(setting)
        except (SweepctlError, OSError, RuntimeError) as error:  # the last if a lender of our own has just closed
            if isinstance(error, InputError) and not setting.untouched:
                is_first, self._refusal = self._refusal is None, f"{setting} was refused. {error}"
                if is_first:
                    self._tell(self._refusal)
            elif lease is self._lease.in_force:
                lease.release()
        if time.monotonic() - self._known_s > SLOW_SETTING_S:
            self._doubt(lease, [before, setting])

    def notes(self) -> list[str]:
        """Ask before the lease is released in the ordinary way."""
        notes = [self._refusal] if self._refusal else []
        if (reason := self._lease.first_loss) is None:
            return notes
        if self._lease.latest is None:
            return [*notes, f"The job was not tuned. {reason}"]
        if self._lease.regained:
            return [*notes, f"The job was not tuned for a part of its time. {reason}"]
        return [*notes, f"The tuning stopped before the job did. {reason}"]


def _recaller(request: TuneOptions, name: str, tell: Tell) -> Callable[[GpuInfo], Json | None]:
    looked = request.fresh

    def recall(gpu: GpuInfo) -> Json | None:
        nonlocal looked
        if looked:
            return None
        looked = True
        try:
            earlier = earlier_tuning(name, gpu, request.adopted_for)
        except (SweepctlError, OSError, ImportError) as error:  # the last during an upgrade
            tell(f"Earlier tunings cannot be read, so this one starts afresh. {error}")
            return None
        return earlier.tuning.memory if earlier else None

    return recall


def _stored(loop: Loop, lease_id: str, name: str, notes: Sequence[str], exit_status: int | None) -> StoredTuning:
    """A dry run, and a job that never had a lease, are stored nowhere and have no id."""
    tuning, gpus, now = loop.tuning(notes), [card.gpu.info for card in loop.observer.used], time.time()
    account = replace(loop.account(tuning), exit_status=exit_status)
    began_at, origin = now - loop.observer.time_s, gpus[0].origin if gpus else Origin.MEASURED
    record = LeaseRecord(
        id=lease_id,
        name=name,
        kind=LeaseKind.TUNE,
        state=State.DONE,
        owner=caller_name(),
        host=socket.gethostname(),
        gpu_uuid=",".join(gpu.uuid for gpu in gpus),
        # Records are ordered by their creation, so one in virtual time is created now, however long it lasted.
        created_at=now if origin == Origin.SIMULATED else began_at,
        origin=origin,
        gpu_name=gpus[0].name if gpus else None,
        driver=gpus[0].driver if gpus else None,
        setting=tuning.outcome.setting,
        granted_at=began_at,
        ended_at=now,
        account=account,
    )
    return StoredTuning(record, tuning)


def _watched_in_part(stored: StoredTuning, time_s: float, has_set: bool) -> StoredTuning:
    """Nobody knows what was in force while the driver was silent, so nothing is claimed of the whole job."""
    outcome = replace(stored.tuning.outcome, energy_j=None, saved_j=None)
    if has_set:
        unknown: Json = dict.fromkeys(("slowdown_pct", "slowdown_ci_pct", "energy_saving_pct", "energy_saving_ci_pct"))
        outcome = replace(outcome, tuned=True, limit_kept=None, **unknown)
    tuning = replace(stored.tuning, outcome=outcome)
    exit_status = stored.lease.account.exit_status
    unmetered = Account(time_s, exit_status=exit_status, summary=tuning.summary(), details=tuning.details())
    return StoredTuning(replace(stored.lease, account=unmetered), tuning)


def _final(stored: StoredTuning) -> Account:
    stored.lease.account = replace(stored.lease.account, final=True)
    return stored.lease.account


def _closing(stored: StoredTuning, request: TuneOptions) -> ClosingReport:
    lines = closing_lines(stored.lease, stored.tuning)
    if not request.wants_page and stored.lease.id and stored.tuning.outcome.comparisons:
        lines.append(f"  For pictures: `sweepctl report {stored.lease.id} -o tuning.html`")
    return ClosingReport(stored.to_json(), lines)


def _followers(loop: Loop, trace: ObservationCsv | None, tell: Tell, talkative: bool) -> list[Follower]:
    commentary = Commentary(loop, tell, running=talkative)
    return [commentary, trace.add] if trace else [commentary]


def _trace_of(request: TuneOptions) -> ObservationCsv | None:
    return None if request.trace_fd is None else ObservationCsv(request.trace_fd, str(request.trace))


def tune_model(model: str, request: TuneOptions, tell: Tell) -> ClosingReport:
    """A modelled job in virtual time needs no wrapper."""
    from orchestrator.tuning.modelled import ModelledJob

    name, trace = request.name or MODELLED_NAME, _trace_of(request)
    job = ModelledJob(model.lower(), backend_for(model).survey(wanted=request.gpus or [0]))
    setter = None if request.dry_run else job
    loop = Loop(job.observer(), options_of(request), setter, _recaller(request, name, tell))
    loop.run(job.run_for, _followers(loop, trace, tell, request.verbose))
    notes = ["Simulated: a modelled job on a modelled card, in virtual time."]
    if request.command:
        notes.append("The command was not run.")
    if setter:
        notes.append(f"Against the same job left alone, the model's true figures are: {job.true_effect()}.")
    stored = _stored(loop, new_lease_id() if setter else "", name, notes, exit_status=0)
    _final(stored)
    if setter:
        leasing.record_lease(stored.lease)
    if trace:
        trace.close()
    return _closing(stored, request)._replace(page=report_page(stored) if request.wants_page else None)


class Host(Protocol):
    """Whoever has a job tuned: the wrapper of `tune`, or the node's watcher."""

    request: Any
    pid: int
    job_pid: int | None

    @property
    def is_stopped(self) -> bool: ...

    @property
    def send(self) -> Callable[[object], None]: ...

    @property
    def offer(self) -> Callable[[object], None]: ...

    def tell(self, text: str) -> None: ...

    def wait(self, timeout_s: float | None) -> bool: ...

    def abandonable(self) -> contextlib.AbstractContextManager[None]: ...


class JobTuning:
    """The loop runs on a thread of its own, so that a driver that hangs cannot keep the GPUs from going back."""

    def __init__(self, wrapper: Host, source: PaceSource | None) -> None:
        self._wrapper, self._source = wrapper, source
        self.latest: StoredTuning | None = None
        """The last account that was made."""
        self._is_shared = False
        self._request: TuneOptions = wrapper.request
        self._name = self._request.name or "job"
        self._trace = _trace_of(self._request)
        self._summary, self._summary_due_s = LiveSummary(self._request.summary), 0.0
        self._lease: KeptLease | None = None
        self._setter: _LeaseSetter | None = None
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        self._notes: list[str] = []
        self._silent_s, self._calm = 0.0, 1 if self._request.adopted_for is None else ADOPTED_CALM
        self._report_due_s, self._began_s = 0.0, time.monotonic()
        self._processes = JobProcesses([], ())
        self._loop = self._new_loop(JobObserver([], False, self._processes, source, Clock()))

    @property
    def final_cause(self) -> Cause | None:
        return self._lease.final_cause if self._lease else None

    @property
    def why_untuned(self) -> str | None:
        """Why it has never had its GPUs."""
        return self._lease.first_loss if self._lease and self._lease.latest is None else None

    def note_sharing(self, is_shared: bool) -> None:
        """Whether other jobs work on its GPUs, whose pace no signal follows."""
        self._is_shared = self._processes.is_shared = is_shared

    def _new_loop(self, observer: JobObserver) -> Loop:
        request = self._request
        recall = _recaller(request, self._name, self._wrapper.tell)
        return Loop(observer, options_of(request), self._setter, recall, request.dry_run)

    def _note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)
            self._wrapper.tell(text)

    def announce_summary(self) -> None:
        self._summary.write(self._stored().to_json())
        self._wrapper.send(Environment(self._summary.variables))

    def begin(self) -> None:
        """Open the GPUs. Naming one that is not there is a bad flag, and nothing else is an error."""
        request = self._request
        try:
            present = backend_for().survey()
        except SweepctlError as absence:
            return self._do_without(absence)
        try:
            gpus = allocation.usable(present, None if request.gpus is None else list(request.gpus))
        except InputError as absence:
            if isinstance(absence, UnknownOrderError) and request.gpus is None:  # the job's processes will show them
                return self._open_or_do_without(present)
            if request.gpus and present and not _is_unreachable(request.gpus):
                raise
            return self._do_without(absence)
        if request.gpus:
            self._wrapper.send(Environment(backend_for().job_environment(gpus, "index", os.environ)))
        return self._open_or_do_without(gpus)

    def _open_or_do_without(self, gpus: Sequence[GpuInfo]) -> None:
        try:
            self._open(gpus)
        except SweepctlError as failure:
            self._do_without(failure)

    def _do_without(self, absence: SweepctlError) -> None:
        if self._request.pid is not None:
            raise absence
        self._note(f"The job runs untuned. {absence}")
        if self._request.dry_run and self._source and self._thread is None:  # what the job says can still be shown
            self._start_loop([])

    def _open(self, gpus: Sequence[GpuInfo]) -> None:
        request, wrapper = self._request, self._wrapper
        opened = backend_for().open([gpu.uuid for gpu in gpus], with_clocks=False)
        self._processes = JobProcesses(opened, request.attach, request.adopted_for)
        self.note_sharing(self._is_shared)
        if request.pid is not None:
            self._processes.family = Family(request.pid)
            if not request.gpus and not any(map(self._processes.uses, opened)):
                raise InputError(
                    f"--pid: no GPU lists process {request.pid} or a child of it. If it has yet to start its work, "
                    "or runs in a container, name its GPUs with --gpus."
                )
        where = f"{self._name} on {' + '.join(map(str, gpus))}" if request.gpus else self._name
        goal_text = described(options_of(request))
        opening = f"Watching {where}. Nothing is set." if request.dry_run else f"Tuning {where} for {goal_text}."
        wrapper.tell(opening if request.pid is None else f"{opening} Ctrl-C leaves the job running.")
        if not request.gpus and all(gpu.clients() is None for gpu in opened):
            self._note("The job runs untuned, since no GPU lists its processes. Name the job's own with --gpus.")
        if not request.dry_run:
            for module in PLANNING:  # now, since an upgrade may take them away while the job runs
                importlib.import_module(module)
            self._borrow(gpus)
        self._start_loop([CardReader(gpu, backend_for().counters) for gpu in opened])

    def _start_loop(self, cards: Sequence[CardReader]) -> None:
        observer = JobObserver(cards, bool(self._request.gpus), self._processes, self._source, Clock())
        observer.start()
        self._began_s = time.monotonic()
        self._loop = self._new_loop(observer)
        self._thread = start_thread("tune", self._run)

    def _borrow(self, gpus: Sequence[GpuInfo]) -> None:
        """GPUs that are named or waited for are taken before the job starts, and others when it works on them."""
        request = self._request
        at_once = bool(request.gpus or request.wait) and self._wrapper.job_pid is None
        owner_uid = _owner_of(request.pid)
        foreign = request.pid is not None and owner_uid != caller_uid()
        terms = Terms(
            self._name,
            LeaseKind.TUNE if request.adopted_for is None else LeaseKind.AUTO,
            [gpu.uuid for gpu in gpus] if at_once else [],
            wait=request.wait,
            duration_s=request.duration_s if request.pid is None else None,
            attach=[*request.attach, request.pid] if foreign and request.pid else request.attach,
            for_uid=owner_uid if foreign and os.geteuid() == 0 else None,
            for_pid=request.pid or self._wrapper.pid,
        )
        self._lease = lease = leasing.kept_lease(terms, gpus, self._wrapper.tell)
        self._setter = _LeaseSetter(lease, self._processes, self._wrapper.tell)
        if at_once:
            try:
                with self._wrapper.abandonable() if request.wait else contextlib.nullcontext():
                    lease.take()
            except (SweepctlError, OSError) as refusal:
                lease.refused(refusal)
        lease.keep()

    def _run(self) -> None:
        request = self._request
        talkative = request.verbose or request.dry_run or request.pid is not None
        followers = [*_followers(self._loop, self._trace, self._wrapper.tell, talkative), self._report]
        try:
            self._loop.run(self._stopping.wait, followers)
        except Exception as error:  # whatever it is, the GPUs must go back and the job must run on
            self._note(f"The GPU could no longer be watched: {error or type(error).__name__}. The job runs on.")

    def _stored(self, exit_status: int | None = None) -> StoredTuning:
        notes = [*(self._setter.notes() if self._setter else ()), *self._notes]
        if self._request.adopted_for is not None:
            notes.insert(0, ADOPTED)
        if self._trace and self._trace.failure:
            notes.append(self._trace.failure)
        latest = self._lease and self._lease.latest
        return _stored(self._loop, latest.grant.id if latest else "", self._name, notes, exit_status)

    def _report(self, seen: Observation, decision: Decision) -> None:
        """Keep `status` and `savings` up to date."""
        self._silent_s, age_s = 0.0, self._loop.observer.time_s
        if self._request.summary and age_s >= self._summary_due_s:
            self._summary_due_s = age_s + min(SUMMARY_PERIODS_S[1], max(SUMMARY_PERIODS_S[0], REPORT_SHARE * age_s))
            self._summary.write(self._stored().to_json())
        if age_s < self._report_due_s:
            return
        shortest_s, longest_s = REPORT_PERIODS_S
        self._report_due_s = age_s + min(longest_s, max(shortest_s, self._calm * REPORT_SHARE * age_s))
        stored = self.latest = self._stored()
        self._wrapper.offer(Figures(ClosingReport(stored.to_json(), [])))
        if self._lease:
            account = stored.lease.account
            doing = {"phase": decision.phase, "state": decision.state, "reason": decision.reason}
            self._lease.report(replace(account, summary=account.summary | doing))

    def follow(self) -> None:
        """Until the job ends, see that somebody is watching it whenever its GPUs are ours."""
        wrapper, retry_at_s = self._wrapper, time.monotonic() + DRIVER_RETRY_S
        while not wrapper.wait(self._calm * LOOK_S):
            if self._thread is None and time.monotonic() >= retry_at_s:
                with contextlib.suppress(InputError):
                    self.begin()
                retry_at_s = time.monotonic() + DRIVER_RETRY_S
            if wrapper.job_pid is not None and self._processes.family is None:
                token = next(iter(self._source.environment.items()), None) if self._source else None
                self._processes.family = Family(wrapper.job_pid, token)
            self._silent_s += self._calm * LOOK_S
            if self._setter and self._thread:
                hung = self._silent_s > SILENT_S or not self._thread.is_alive()
                self._setter.suspend(hung or wrapper.is_stopped)

    def finish(self, exit_status: int | None) -> StoredTuning:
        self._stopping.set()
        time_s, cut_short = time.monotonic() - self._began_s, False
        if self._thread:
            cut_short = not self._thread.is_alive()
            self._thread.join(0 if self._silent_s > SILENT_S else STOP_TIMEOUT_S)
            if self._thread.is_alive():  # it is still inside the driver, and nothing of its may be freed
                cut_short = True
                self._notes.append("The NVIDIA driver stopped answering. Check the kernel log.")
            else:
                self._loop.observer.close()
        if self._lease:
            self._lease.release()
        if cut_short:
            self._notes.append(f"The GPU was watched for only {duration_text(self._loop.observer.time_s)}.")
        stored = self._stored(exit_status)
        if cut_short or self._thread is None:
            stored = _watched_in_part(stored, time_s, bool(self._setter and self._setter.has_set))
        if self._lease:
            self._lease.close(_final(stored))
        self.latest = stored
        return stored


def _is_unreachable(wanted: Sequence[int | str]) -> bool:
    """Whether a GPU that was named is there, and lost or hung."""
    try:
        backend_for().survey(UNREACHABLE_AFTER_S, wanted)
    except SweepctlError as error:
        return isinstance(error, GpuError)
    return False


def _owner_of(pid: int | None) -> int | None:
    with contextlib.suppress(psutil.Error):
        return None if pid is None else psutil.Process(pid).uids().real
    return None


def _watch(wrapper: Wrapper) -> None:
    request: TuneOptions = wrapper.request
    metric_names = {name for rule in goal_of(request.goal).require for name in Rule(rule).names}
    source = None
    try:
        source = request.pace.open(request.copies, metric_names, attached=request.pid is not None)
    except OSError as error:
        wrapper.tell(f"The job's own count of its work cannot be heard: {error.strerror or error}.")
    with contextlib.closing(source) if source else contextlib.nullcontext():
        if source:
            wrapper.send(Environment(source.environment))
        tuning = JobTuning(wrapper, source)
        tuning.announce_summary()
        tuning.begin()
        wrapper.send(WatcherReady())
        tuning.follow()
        assert wrapper.ended
        stored = tuning.finish(wrapper.ended.exit_status)
    closing = _closing(stored, request)
    wrapper.send(Figures(closing, final=True))
    if request.wants_page and not wrapper.has_died:  # last, since drawing is what a limit on memory would end
        wrapper.send(Figures(closing._replace(page=report_page(stored)), final=True))


def main() -> None:
    serve(_watch)

"""Adopting jobs: each is tuned as by `tune --pid`, on an ordinary lease and on threads of the node's watcher.

A process for each would cost as much memory again as all the rest of the service.
"""

import contextlib
import math
import os
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from orchestrator.answers.goal_changes import GoalChanges
from orchestrator.answers.usage import auto_word_in
from orchestrator.auto.choosing import Candidate, Manner, choose, could_save_j
from orchestrator.auto.identity import JobProcess
from orchestrator.auto.messages import Tuned
from orchestrator.errors import SweepctlError
from orchestrator.gpu.allocation import run_slurm
from orchestrator.job.family import Family
from orchestrator.leases.events import Cause
from orchestrator.paths import Home
from orchestrator.processes import ProcessId
from orchestrator.spec.policy import Auto
from orchestrator.tuning.host import JobProcesses, is_kernel
from orchestrator.tuning.sources.source import start_thread
from orchestrator.tuning.traits import Mean
from orchestrator.tuning.wrapper import TuneOptions
from orchestrator.usage.records import TUNED, CardReading

ASK_SLURM_S = 60.0
"""How often a job's comment is read again, since its owner can change it."""
RETRY_S = 60.0
"""After a tuning that ended by itself."""
BUSY_MEMORY_S = 300.0
CANCELLED = "its tuning was cancelled"


class Adoption:
    """One job's tuning. It stands where `tune` has its wrapper, and nobody hears what it says."""

    has_died = is_stopped = False

    def __init__(self, candidate: Candidate, auto_: Auto) -> None:
        from orchestrator.tuning.watcher import JobTuning

        process = candidate.process
        assert process.root
        self.job, self.terms = process.job, _terms(candidate, auto_)
        self.pid = os.getpid()
        self.job_pid: int | None = None
        self.request = TuneOptions(
            pid=process.root.pid,
            name=process.job.name,
            gpus=candidate.uuids,
            goal=GoalChanges(max_slowdown=f"{auto_.max_slowdown_pct:f}%"),
            rest_of_node_w=auto_.rest_of_node_w,
            adopted_for=process.uid,
        )
        self.problem: str | None = None
        self._stop = threading.Event()
        self.tuning = JobTuning(self, None)
        self.tuning.note_sharing(not candidate.is_alone)
        self.thread = start_thread("adoption", self._run)

    def tell(self, text: str) -> None:
        """What matters is in the tuning's notes."""

    def send(self, message: object) -> None:
        """There is no job to start."""

    offer = send

    def abandonable(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @property
    def ended(self) -> bool:
        return self._stop.is_set()

    def wait(self, timeout_s: float | None) -> bool:
        return self._stop.wait(timeout_s)

    def _run(self) -> None:
        try:
            self.tuning.begin()
            self.tuning.follow()
        except Exception as error:  # whatever it is, the GPUs must go back and the other jobs be served
            self.problem = str(error) or type(error).__name__
        finally:
            self.tuning.finish(None)

    def stop(self) -> None:
        self._stop.set()


def _terms(candidate: Candidate, auto_: Auto) -> tuple[object, ...]:
    """When any of these changes, the tuning begins again."""
    return candidate.uuids, auto_.max_slowdown_pct, auto_.rest_of_node_w


@dataclass
class _Known:
    """What has been learned of a job since it first used a GPU."""

    process: JobProcess
    first_s: float
    manner: Manner | None = None
    busy: Mean = field(default_factory=lambda: Mean(BUSY_MEMORY_S))
    word: str | None = None
    """What its Slurm comment says: off, tune or nothing. None until Slurm has answered."""
    asked_s: float = -math.inf
    retry_at_s: float = 0.0
    problem: str | None = None

    def ask_slurm(self) -> None:
        with contextlib.suppress(SweepctlError, OSError, ValueError):
            said = run_slurm("squeue", "--noheader", f"--jobs={self.process.slurm_job}", "--format=%U %k")
            comments = [line.partition(" ")[2] for line in said.splitlines() if line.startswith(f"{self.process.uid} ")]
            self.word = auto_word_in(" ".join(comments)) or ""


def _manner_of(root: ProcessId) -> Manner:
    if is_kernel(root.pid):
        return Manner.NOTEBOOK
    processes = JobProcesses([], ())
    processes.family = Family(root.pid)
    return Manner.BATCH if processes.read(()).listens is False else Manner.SERVER


class Adopter:
    """Only one thread may call it."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._known: dict[ProcessId, _Known] = {}
        self._adoptions: dict[ProcessId, Adoption] = {}
        self._told: dict[ProcessId, object] = {}
        self._chosen: dict[ProcessId, Candidate] = {}
        self._reasons: dict[str, str] = {}
        """By a job's id, why it may not be tuned."""
        self._notes: dict[str, str] = {}
        self._limit_pct = 0.0
        self.tuned: deque[Tuned] = deque()
        self._cancelled = self._read_cancelled()

    def _read_cancelled(self) -> set[ProcessId]:
        """A cancellation lasts as long as its job, whatever happens to the daemon."""
        roots = set()
        for path in (self._home.root / "cancelled").glob("*-*"):
            pid, _, started_at = path.name.partition("-")
            with contextlib.suppress(ValueError, OSError):
                root = ProcessId(int(pid), float(started_at))
                roots.add(root) if root.is_running() else path.unlink()
        return roots

    def _cancel(self, root: ProcessId) -> None:
        self._cancelled = self._read_cancelled() | {root}
        with contextlib.suppress(OSError):
            (self._home.private("cancelled") / f"{root.pid}-{root.started_at}").touch()

    def _refusal(self, root: ProcessId, known: _Known, now_s: float, is_due: bool) -> str | None:
        if root in self._cancelled:
            return CANCELLED
        if os.geteuid() not in (0, known.process.uid):
            return "the daemon does not run as root"
        if known.process.slurm_job and is_due:
            if now_s - known.asked_s >= ASK_SLURM_S:
                known.asked_s = now_s
                start_thread("squeue", known.ask_slurm)
            if known.word in (None, "off"):
                return "its Slurm comment cannot be read" if known.word is None else "its comment says sweepctl:off"
        return known.problem if now_s < known.retry_at_s else None

    def _note_jobs(self, present: Mapping[str, Sequence[JobProcess]], now_s: float) -> dict[ProcessId, _Known]:
        """A job keeps its age while it is off the GPUs, as a server does between two models."""
        here = {one.root: one for processes in present.values() for one in processes if one.root}
        # A Slurm job's new step must not count as unread, which would end the tuning of its other steps.
        words = {
            (one.process.job.id, one.process.uid): one.word for one in self._known.values() if one.word is not None
        }
        self._known = {root: known for root, known in self._known.items() if root in here or root.is_running()}
        return {
            root: self._known.setdefault(root, _Known(process, now_s, word=words.get((process.job.id, process.uid))))
            for root, process in here.items()
        }

    def step(self, present: Mapping[str, Sequence[JobProcess]], card_refusals: Mapping[str, str], auto_: Auto) -> None:
        now_s = time.monotonic()
        here, refusals = self._note_jobs(present, now_s), dict(card_refusals)
        ages_s = {root: now_s - known.first_s for root, known in here.items()}
        for processes in present.values():
            roots = {one.root for one in processes if one.root}
            is_due = any(ages_s[root] >= auto_.min_job_time_s for root in roots)  # a young job shares an old one's fate
            for root in roots:
                if why := self._refusal(root, here[root], now_s, is_due):
                    refusals[here[root].process.job.id] = why
        self._chosen, self._reasons = choose(present, ages_s, auto_, refusals)
        wanted = {root: one for root, one in self._chosen.items() if "tune" in (auto_.mode, here[root].word)}
        self._follow(wanted, auto_, now_s)
        self._limit_pct = auto_.max_slowdown_pct
        opted_in = {known.process.job.id for known in here.values() if known.word == "tune"}
        self._notes = {
            job: f"not tuned: {why}" for job, why in self._reasons.items() if auto_.mode == "tune" or job in opted_in
        }
        for adoption in self._adoptions.values():
            if why := adoption.tuning.why_untuned:
                self._notes[adoption.job.id] = f"not tuned: {why}"
            elif not adoption.ended:
                self._notes[adoption.job.id] = TUNED

    def _collect(self, root: ProcessId, adoption: Adoption) -> None:
        latest = adoption.tuning.latest
        if latest is not None and latest is not self._told.get(root) and latest.lease.id:
            self._told[root] = latest
            lease = latest.lease.without_details()
            if not lease.reason and root in self._known and (why := self._reasons.get(adoption.job.id)):
                lease.reason = f"It stopped because {why}."
            self.tuned.append(Tuned(adoption.job, adoption.request.adopted_for or 0, lease))

    def _follow(self, wanted: Mapping[ProcessId, Candidate], auto_: Auto, now_s: float) -> None:
        for root, adoption in list(self._adoptions.items()):
            is_over, candidate = not adoption.thread.is_alive(), wanted.get(root)
            self._collect(root, adoption)
            if is_over:
                del self._adoptions[root]
                self._told.pop(root, None)
                if adoption.problem and root in self._known:
                    self._known[root].problem, self._known[root].retry_at_s = adoption.problem, now_s + RETRY_S
                    wanted = {other: one for other, one in wanted.items() if other != root}
            elif adoption.ended:
                continue
            elif cause := adoption.tuning.final_cause:
                if cause is Cause.REVOKED:
                    self._cancel(root)
                adoption.stop()
            elif candidate is None or _terms(candidate, auto_) != adoption.terms:
                adoption.stop()
            else:
                adoption.tuning.note_sharing(not candidate.is_alone)
        for root in wanted.keys() - self._adoptions.keys():
            if root.is_running():
                self._adoptions[root] = Adoption(wanted[root], auto_)

    def tunes(self, uuid: str) -> bool:
        return any(uuid in (adoption.request.gpus or ()) for adoption in self._adoptions.values())

    def annotated(self, reading: CardReading) -> CardReading:
        """With what is being done to each job, and for one that is only watched, what tuning might save."""
        shares = [share._replace(note=self._notes.get(share.job.id, "")) for share in reading.shares]
        estimate_j = 0.0
        for root, candidate in self._chosen.items():
            if reading.uuid in candidate.uuids and root not in self._adoptions:
                known = self._known[root]
                known.manner = known.manner or _manner_of(root)
                known.busy.add(reading.utilization_pct, reading.time_s)
                estimate_j = could_save_j(reading, known.manner, (known.busy.value or 0.0) / 100, self._limit_pct)
        return reading._replace(shares=shares, could_save_j=estimate_j)

    def close(self, timeout_s: float) -> None:
        """End every tuning, and wait for their last accounts."""
        deadline_s = time.monotonic() + timeout_s
        for adoption in self._adoptions.values():
            adoption.stop()
        for root, adoption in self._adoptions.items():
            adoption.thread.join(max(0.0, deadline_s - time.monotonic()))
            self._collect(root, adoption)

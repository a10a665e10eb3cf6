"""What a sweep does about other processes on its GPUs: wait, flag the run, or stop and say what to add to the spec."""

import contextlib
import glob
import json
import signal
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from orchestrator.errors import SweepctlError
from orchestrator.flags import Flag
from orchestrator.gpu.device import Gpu
from orchestrator.job.neighbours import Neighbours, Resident, SeenProcesses, listing
from orchestrator.records import Run
from orchestrator.sweep.channel import Channel, Interrupted
from orchestrator.sweep.messages import RunnerOutcome

PERIOD_S = 1.0
LOOK_PERIOD_S = 0.25
LOOKS_BEFORE_GIVING_UP = 3
_OTHERS_NEED_POLICY = (
    "Through the daemon you may attach only your own processes, unless the administrator sets "
    "allow_attaching_others under [policy]."
)


class OtherGpus:
    """It asks from a thread, because a card that hangs is no business of a sweep on a healthy one.

    The thread takes no lock that a child needs between fork and exec: it only calls the driver.
    """

    def __init__(self, open_all: Callable[[], Sequence[Gpu]], ours: Collection[str]) -> None:
        self._open_all = open_all
        self._ours = ours
        self._gpus: list[Gpu] | None = None
        self._thread: threading.Thread | None = None
        self._due_s = 0.0
        self._working: list[tuple[str, int]] = []

    def _ask(self) -> None:
        if self._gpus is None:
            self._gpus = []
            with contextlib.suppress(SweepctlError):
                self._gpus = [gpu for gpu in self._open_all() if gpu.info.uuid not in self._ours]
        for gpu in self._gpus:
            with contextlib.suppress(SweepctlError):
                pids = [client.pid for client in gpu.clients() or () if not client.graphics]
                if pids and gpu.state().utilization_pct != 0:  # an idle context, which frameworks leave, is no load
                    self._working += [(str(gpu.info), pid) for pid in pids]

    def working(self, now_s: float) -> list[tuple[str, int]]:
        """Each loaded GPU with each of its processes, as found since the last call. It never waits."""
        if self._thread and self._thread.is_alive():
            return []
        found, self._working = self._working, []
        if now_s >= self._due_s and self._gpus != []:
            self._due_s = now_s + PERIOD_S
            self._thread = threading.Thread(target=self._ask, name="sweepctl-other-gpus", daemon=True)
            # A thread inherits the signal mask. A signal delivered to this one would not wake the main thread.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            try:
                self._thread.start()
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return found


@dataclass(frozen=True)
class SharingRules:
    waits: bool = False
    """A stranger makes the sweep wait, and a run beside one is invalid."""
    told_to_measure: bool = False
    """The spec says when_busy = "measure", and may."""
    changes_settings: bool = False
    through_daemon: bool = False


def attach_line(strangers: Iterable[Resident]) -> str:
    """By name, since the process will have another number next time. One that cannot be seen has only "*"."""
    patterns = {glob.escape(stranger.script or stranger.name or "") or "*" for stranger in strangers}
    return f"attach = {json.dumps(sorted(patterns), ensure_ascii=False)}"


class Sharing:
    def __init__(
        self,
        neighbours: Neighbours,
        rules: SharingRules,
        channel: Channel,
        other_gpus: OtherGpus | None = None,
        is_first_run: bool = True,
    ) -> None:
        self._neighbours = neighbours
        self._rules = rules
        self._channel = channel
        self._other_gpus = other_gpus
        self._is_first_run = is_first_run
        self._list_was_readable = False
        self._look_due_s = 0.0
        self._before_run = SeenProcesses()
        self._during_run = SeenProcesses()
        self._during_window = SeenProcesses()
        self._loaded_elsewhere: set[str] = set()

    def begin_run(self) -> None:
        """Raises Interrupted if the GPUs must be left alone."""
        for _ in range(LOOKS_BEFORE_GIVING_UP):
            company = self._neighbours.look()
            if not company.unknown:
                self._list_was_readable = True
                break
        for stranger in company.denied:
            if stranger.pid in self._neighbours.claims.attach:
                raise Interrupted(
                    RunnerOutcome.REFUSED, f"workload.attach: {stranger} is not yours. {_OTHERS_NEED_POLICY}"
                )
        if self._rules.waits and company.strangers:
            raise Interrupted(RunnerOutcome.BUSY, self._busy_reason(company))
        if self._rules.waits and self._rules.changes_settings and company.unknown:
            raise self._will_not_change_blind()
        self._before_run = company
        self._during_run = SeenProcesses()

    def _busy_reason(self, company: SeenProcesses) -> str:
        reason = f"someone else is using the GPU: {listing(company.strangers)}"
        if company.denied:
            return f"{reason}. {_OTHERS_NEED_POLICY}"
        if all(map(self._neighbours.claims.may_attach, company.strangers)):
            return f"{reason}. If that is part of this job, add {attach_line(company.strangers)} under [workload]"
        return reason

    def _will_not_change_blind(self) -> Interrupted:
        problem = "the GPU's list of processes cannot be read"
        if self._list_was_readable:
            return Interrupted(RunnerOutcome.BUSY, f"{problem} at the moment")
        remedy = 'add when_busy = "measure" under [protocol]'
        if self._rules.through_daemon:
            remedy += " and use `sudo sweepctl run`; the daemon never changes a GPU blind"
        return Interrupted(
            RunnerOutcome.REFUSED,
            f"Nothing was changed: {problem}, so someone else's job may be running on it. This is usual in a "
            f"container, under WSL and with MIG. If you know that the GPU is yours alone, {remedy}.",
        )

    def begin_window(self) -> None:
        self._during_window = SeenProcesses()
        self._loaded_elsewhere = set()
        self.look()

    def look(self) -> None:
        company = self._neighbours.look()
        self._during_run.add(company)
        self._during_window.add(company)

    def poll(self, now_s: float) -> None:
        if now_s >= self._look_due_s:
            self._look_due_s = now_s + LOOK_PERIOD_S
            self.look()
        if self._other_gpus:
            for gpu, pid in self._other_gpus.working(now_s):
                if gpu not in self._loaded_elsewhere and self._neighbours.is_the_jobs(pid):
                    self._loaded_elsewhere.add(gpu)

    def flag(self, run: Run) -> None:
        """Note on a finished run, and tell the sweep's owner, who else was there."""
        seen, caution = self._during_window, self._channel.caution
        if seen.strangers:
            run.details["shared_with"] = listing(seen.strangers)
        if seen.strangers and self._rules.waits:
            run.flags.append(Flag.FOREIGN_PROCESS)
            run.error = f"the GPU was also used by {listing(seen.strangers)}"
        elif seen.strangers:
            run.flags.append(Flag.SHARED_GPU)
            caution(
                "The GPU is shared with another process, whose energy is counted as the job's. If it is part of the "
                f"job, add {attach_line(seen.strangers)} under [workload]."
            )
        if seen.unknown:
            run.flags.append(Flag.PROCESSES_UNKNOWN)
            caution("The GPU's list of processes cannot be read, so another job's energy may be counted as this one's.")
        if seen.drawing:
            run.flags.append(Flag.GRAPHICS_CLIENT)
        if names := sorted({client.name or "unnamed" for client in seen.drawing if not client.ignored}):
            caution(f"The GPU also draws for {', '.join(names)}. That energy is counted as the job's.")
        for gpu in sorted(self._loaded_elsewhere):
            run.flags.append(Flag.OTHER_GPU_LOADED)
            caution(
                f"The job also loads {gpu}, which is neither set nor measured. Add it to `gpus`, with together = true."
            )

    def end_run(self, end_job_until: Callable[[Callable[[], bool]], bool]) -> None:
        """After a sweep's first run, stop if a stranger came and went with the job: every run would meet it.

        `end_job_until` ends the job's processes, waits a little for a condition, and says whether it came to hold.
        """
        is_first_run, self._is_first_run = self._is_first_run, False
        if not is_first_run:
            return
        seen = self._during_run
        claims = self._neighbours.claims
        if claims.attach and not (seen.attached or seen.denied or seen.unknown or self._before_run.attached):
            self._channel.caution(f"workload.attach {list(claims.attach)} matched no process on the GPU.")
        newcomers = seen.strangers - self._before_run.strangers
        if not newcomers or self._rules.told_to_measure:
            return
        if end_job_until(lambda: not newcomers & self._neighbours.look().strangers):
            raise Interrupted(RunnerOutcome.FAILED, self._came_and_went(newcomers))

    def _came_and_went(self, strangers: set[Resident]) -> str:
        reason = (
            f"The first run shared the GPU with {listing(strangers)}, which came and went with the job although "
            "sweepctl did not start it. That is how Docker and other daemons start a job."
        )
        if not strangers <= self._during_run.denied:
            reason += f" If it is yours, add this line under [workload]: {attach_line(strangers)}"
        if not all(map(self._neighbours.claims.may_attach, strangers)):
            reason += f"\n{_OTHERS_NEED_POLICY}"
        return reason

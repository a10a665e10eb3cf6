"""Watching one card of the node: its energy, and the jobs among which that is divided."""

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future

from orchestrator.auto.identity import JobProcess, identify, unseen
from orchestrator.gpu.device import Gpu, GpuProcess, utilization_by_process
from orchestrator.job.neighbours import Resident
from orchestrator.meter.watch import GpuWatch
from orchestrator.processes import ProcessId
from orchestrator.usage.records import CardReading, NodeJob, Share, Split

LOOK_S = 1.0
LOOKS_PER_READING = 2
"""The driver's buffer of samples holds a little over that time."""
COUNTER_PERIOD_S = 60.0
"""A read of the counter costs as much as several samples. It is also read when a job that has stayed a while leaves."""
LEAST_COUNTED_S = 5.0
IDENTIFY_TIMEOUT_S = 1.0
SETTLED_S = 10.0
"""A card whose jobs have stayed this long, and are not tuned, is looked at only when it is read."""


def _identified(client: GpuProcess, ignore_patterns: Sequence[str]) -> JobProcess | Resident:
    """On a thread of its own, since a process can keep a reader of its arguments waiting for ever."""
    found: Future[JobProcess | Resident] = Future()
    threading.Thread(target=lambda: found.set_result(identify(client, ignore_patterns)), daemon=True).start()
    try:
        return found.result(IDENTIFY_TIMEOUT_S)
    except TimeoutError:
        return unseen(client.pid)


def shares_of(processes: Iterable[JobProcess], weights: Counter[NodeJob]) -> list[Share]:
    lineages: dict[NodeJob, frozenset[int]] = defaultdict(frozenset)
    for process in processes:
        lineages[process.job] |= process.lineage
    total = sum(weights[job] for job in lineages)
    return [
        Share(job, weights[job] / total if total else 1 / len(lineages), lineage=lineage)
        for job, lineage in lineages.items()
    ]


class CardWatch:
    """Only `look` and `read` call the driver. Another thread may take `readings`, and read the other attributes."""

    def __init__(self, gpu: Gpu, ignore_patterns: Callable[[], Sequence[str] | None]) -> None:
        """While `ignore_patterns` gives None, only the power is wanted and no process is looked at."""
        self.gpu, self._ignore_patterns = gpu, ignore_patterns
        self.readings: deque[CardReading] = deque()
        self.processes: list[JobProcess] | None = []
        """None while they cannot be listed."""
        self.is_tuned = False
        self.answered_s = self._counted_s = self._read_s = self._changed_s = self._checked_s = time.monotonic()
        self._watch = GpuWatch(gpu, COUNTER_PERIOD_S)
        self._watch.read(self._read_s)
        self._entered = self._watch.so_far
        self._known: dict[GpuProcess, tuple[ProcessId | None, JobProcess | Resident]] = {}
        self._looks = 0
        self._state = gpu.state()

    def _list(self, with_check: bool) -> list[JobProcess] | None:
        """`with_check` sees that no known number has gone to another process. The driver lists one after its end."""
        patterns = self._ignore_patterns()
        if (clients := [] if patterns is None else self.gpu.clients()) is None:
            return None
        known = {}
        for client in clients:
            entry = self._known.get(client)
            if entry is None or (with_check and ProcessId.of(client.pid) not in (None, entry[0])):
                entry = ProcessId.of(client.pid), _identified(client, patterns or ())
            known[client] = entry
        self._known = known
        return [found for _, found in known.values() if isinstance(found, JobProcess)]

    def look(self) -> bool:
        """Call it every LOOK_S. True if the processes have changed. It raises GpuError."""
        self._looks += 1
        is_due, before, now_s = self._looks >= LOOKS_PER_READING, self.processes, time.monotonic()
        if not is_due and before and not self.is_tuned and now_s - self._changed_s > SETTLED_S:
            return False
        with_check = now_s - self._checked_s > SETTLED_S
        self._checked_s = now_s if with_check else self._checked_s
        now = self._list(with_check)
        if now != before:
            self._changed_s = now_s
            # A newcomer's work began at some time since the look before, so a card that was free is taken to be its.
            self.read(before or now or [], is_last=bool(before))
            self.processes = now
        elif is_due:
            self.read(now or [])
        self.answered_s = time.monotonic()
        return now != before

    def _divided(self, processes: Sequence[JobProcess]) -> tuple[list[Share], Split | None]:
        jobs, weights = [process.job for process in processes], Counter[NodeJob]()
        if len(set(jobs)) < 2:
            return shares_of(processes, weights), None
        utilised = utilization_by_process(self.gpu)
        for client, (_, found) in self._known.items():
            if isinstance(found, JobProcess) and found.job in jobs:
                weights[found.job] += utilised.get(client.pid, 0)
        return shares_of(processes, weights), Split.BY_UTILISATION if weights.total() else Split.EVENLY

    def read(self, processes: Sequence[JobProcess], is_last: bool = False) -> None:
        """Give the time since the reading before to these processes' jobs."""
        watch, now_s, self._looks = self._watch, time.monotonic(), 0
        states, sampled_j = watch.sample(now_s)
        if sampled_j is None or watch.is_due_to_count(now_s) or (is_last and now_s - self._counted_s > LEAST_COUNTED_S):
            watch.count(now_s)
            self._counted_s = now_s
        step, self._entered = watch.so_far.plus(self._entered, -1), watch.so_far
        time_s, self._read_s, state = now_s - self._read_s, now_s, states[-1]
        ends, self._state = (self._state, state), state
        is_idle = all(end.utilization_pct == 0 for end in ends)
        self.readings.append(
            CardReading(
                self.gpu.info.uuid,
                time.time(),
                time_s,
                step.energy_j if step.metered_s else None,
                state.utilization_pct,
                *self._divided(processes),
                limit_w=state.enforced_limit_mw and state.enforced_limit_mw / 1000,
                idle_w=min(end.power_w or 0.0 for end in ends) if is_idle else None,
            )
        )

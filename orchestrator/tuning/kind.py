"""Whether a job is a batch job or may be waiting for requests, and how much queueing would add to a slowdown.

The card's counters cannot tell a job that waits for requests from one that waits for its own host code. Its processes
can: the first sleeps or accepts connections, and the second computes.
"""

import math

from orchestrator.tuning.records import HostActivity, JobKind, Observation, Peers

EVIDENCE_S = 2.4
"""How much work must be seen before a job can count as a batch job."""
ALWAYS = 0.9
"""A GPU or a process that works for this share of an observation did not wait in it."""
SLEEP_SHARES = (0.025, 0.05)
"""A job may be waiting for requests once it has slept for the higher share of its time, until that is the lower."""
SLEEP_MEMORY_S = 1800.0
UNSEEN_WORK_S = 1.8
"""A job's first work can go on for this long before its card is found and shows it."""
LONGEST_SLEEP_S = 30.0
"""One pause counts for no more than this, so that a job which was once suspended is soon a batch job again."""
SHORTEST_REQUEST_S = 0.01
BURST_GROWTH = 0.6
"""In a burst of N requests that arrive as fast as they are served, latency grows by about 1 + BURST_GROWTH × √N times
as much as the time to serve one."""
RECENT_S = 60.0
NOTEBOOK = "it is a notebook"
CLOSED_S = 60.0
"""A server closes its socket before its last work ends, so a job still counts as listening for this much more work."""


def _slept_share(seen: Observation, cpu_share: float) -> float:
    """The share of an observation in which neither the GPU nor the host is known to have worked."""
    busy = seen.busy_share
    # A host that spins while it waits for the GPU is busy when the GPU is, so equal shares may be one and the same.
    take_turns = abs(busy + cpu_share - 1) <= 1 - ALWAYS < abs(busy - cpu_share)
    return 0.0 if take_turns or max(busy, cpu_share) >= ALWAYS else 1 - max(busy, cpu_share)


def doubt_text(doubt: str) -> str:
    if doubt == NOTEBOOK:
        return "The job is a notebook, so the limit is on the time that its cells take."
    return f"The job may be waiting for requests, since {doubt}. If it is not, --no-server saves more."


class Evidence:
    def __init__(self, server: bool | None) -> None:
        self._server = server
        self._host = HostActivity()
        self.busy_s = 0.0
        self.worked_s = 0.0
        """The time in which the GPU was not idle."""
        self.earning_s = 0.0
        """The time since its first work on the GPU, less any that it slept."""
        self._recent_s = self._recent_sleep_s = self._pause_s = 0.0
        self._sleeps = False
        self._listened_s = -math.inf
        self._burst_s = self._queued_s = 0.0
        self.queueing_now = 1.0
        """Like `queueing`, for the last minute of work."""

    @property
    def peers(self) -> Peers:
        return self._host.peers

    @property
    def is_notebook(self) -> bool:
        return self._host.is_notebook and self._server is None

    @property
    def known(self) -> bool:
        """Whether enough has been seen to act on."""
        return self._server is not None or self.is_notebook or self.worked_s >= EVIDENCE_S

    @property
    def doubt(self) -> str | None:
        """Why the evidence does not show a batch job, if it was left to the evidence."""
        if self._server is not None:
            return None
        if self.is_notebook:
            return NOTEBOOK
        if self.worked_s < self._listened_s + CLOSED_S:
            return "it accepts connections"
        if self._host.listens is None or self._host.cpu_share is None:
            return "its processes cannot be inspected"
        return "it sleeps while the GPU is idle" if self._sleeps else None

    @property
    def kind(self) -> JobKind:
        return JobKind.REQUESTS if self._server or self.doubt else JobKind.BATCH

    @property
    def queueing(self) -> float:
        """At most how many times more than the GPU's work the latency has been slowed, over the whole job."""
        return self._queued_s / self.busy_s if self.busy_s else 1.0

    def working_s(self, seen: Observation) -> float:
        """The time against which an observation's pace is taken.

        Time spent waiting for someone else shrinks as the GPU is slowed, and would hide the slowdown. Ranks wait
        only for each other, so all their time counts.
        """
        if self.kind is JobKind.REQUESTS:
            return seen.duration_s * seen.busy_share
        cpu_share = seen.host.cpu_share
        if cpu_share is None or cpu_share >= ALWAYS or self.peers is not Peers.NONE:
            return seen.duration_s
        return seen.duration_s * min(1.0, seen.busy_share + cpu_share)

    def add(self, seen: Observation) -> None:
        idle = seen.is_idle
        if idle and not self.busy_s:
            # A batch job computes until its first work. A server may wake to a burst that would pass for one.
            is_asleep = seen.host.cpu_share is not None and seen.host.cpu_share < 1 - ALWAYS
            self._pause_s = self._pause_s + seen.duration_s if is_asleep and seen.host.peers is Peers.NONE else 0.0
            return
        if not self.busy_s and self._pause_s < UNSEEN_WORK_S:
            self._pause_s = 0.0
        if not idle:
            self._host = seen.host
            if seen.host.listens:
                self._listened_s = self.worked_s
        self._add_sleep(seen, idle)
        self._add_queueing(seen)

    def _add_sleep(self, seen: Observation, idle: bool) -> None:
        cpu_share, duration_s = seen.host.cpu_share, seen.duration_s
        # Work begins part of the way through its first observation.
        alone = cpu_share is not None and self.peers is Peers.NONE and self.busy_s > 0
        slept_s = duration_s * _slept_share(seen, cpu_share or 0.0) if alone else 0.0
        self.earning_s += duration_s - (slept_s if self._server is None else 0.0)
        if not idle:
            self.worked_s += duration_s
            # A pause counts once work follows it. A job that sleeps only at its end has waited for nothing.
            kept = math.exp(-duration_s / SLEEP_MEMORY_S)
            pause_s, self._pause_s = min(self._pause_s, LONGEST_SLEEP_S), 0.0
            self._recent_s = kept * self._recent_s + duration_s - slept_s + pause_s
            self._recent_sleep_s = kept * self._recent_sleep_s + pause_s
            low, high = SLEEP_SHARES
            self._sleeps = self._recent_sleep_s > (low if self._sleeps else high) * self._recent_s
        self._pause_s += slept_s

    def _add_queueing(self, seen: Observation) -> None:
        """Arrivals are not seen, so the busy time of an observation may be one burst, or the rest of a longer one."""
        busy = seen.busy_share
        busy_s = busy * seen.duration_s
        if self.is_notebook:  # nothing queues, and the user waits for the host's part of a cell as well
            cell_s = 0.0 if seen.is_idle else max(busy, seen.host.cpu_share or 0.0) * seen.duration_s
            self.busy_s, self._queued_s, self.queueing_now = self.busy_s + cell_s, self._queued_s + cell_s, 1.0
            return
        burst_s = self._burst_s + busy_s
        self._burst_s = burst_s if busy >= ALWAYS else 0.0
        factor = max(1 / (1 - min(busy, ALWAYS)), 1 + BURST_GROWTH * math.sqrt(burst_s / SHORTEST_REQUEST_S))
        self.busy_s += busy_s
        self._queued_s += factor * busy_s
        self.queueing_now += (factor - self.queueing_now) * min(1.0, busy_s / min(self.busy_s or 1.0, RECENT_S))

"""What every source of a job's own figures offers, and the threads that wait for them."""

import fcntl
import os
import select
import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from orchestrator.tuning.records import Served

GATHER_S = 0.02
"""After a small read the pipes are left to fill for this long, so that a talkative job costs few wake-ups."""
MOST_BYTES = 1 << 20
SMALL_SHARE = 1 / 16
FULL_SHARE = 1 / 2
"""Of a pipe's size. Its pages need not be filled, so one that holds this much may have refused a write."""
Hear = Callable[[bytes, float, bool], None]
"""Takes what arrived, when, and whether we had fallen behind, so that some of it is late or lost."""


def start_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    """A thread that never delays the exit."""
    thread = threading.Thread(target=work, name=f"sweepctl-{name}", daemon=True)
    thread.start()
    return thread


def listen(hearers: Mapping[int, Hear]) -> None:
    """Read pipes until they end."""
    sizes = {fd: fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ) for fd in hearers}
    try:
        while sizes:
            fullest = 0.0
            for fd in select.select(list(sizes), [], [])[0]:
                if data := os.read(fd, sizes[fd]):
                    fullest = max(fullest, len(data) / sizes[fd])
                    hearers[fd](data, time.monotonic(), len(data) >= FULL_SHARE * sizes[fd])
                else:
                    del sizes[fd]
                    os.close(fd)
            if fullest < SMALL_SHARE:
                time.sleep(GATHER_S)
    finally:
        # Whatever ends this thread, no writer may be left waiting on a pipe that nobody reads.
        for fd in sizes:
            os.close(fd)


class JobReport(NamedTuple):
    """What a job said since it was last asked. The fields are those of an `Observation`."""

    work: float | None = None
    work_at_s: float | None = None
    latency_s: float | None = None
    metrics: Mapping[str, float] | None = None
    served: Served | None = None
    printing_s: float = 0.0


class PaceSource:
    """Figures arrive in a thread of the source's own, so that the job never waits for the tuner's loop."""

    engine_name = ""
    """The inference server, if one has been recognised."""
    label = ""
    """What is counted, in words that complete "the pace comes from"."""

    def __init__(self) -> None:
        self.environment: dict[str, str] = {}
        """What the job must be started with to be heard."""
        self._has_gap = False
        self._lock = threading.Lock()
        self._told = JobReport()

    def count(self, work: float, at_s: float) -> None:
        with self._lock:
            total = (self._told.work or 0.0) + work
            self._told = self._told._replace(work=total, work_at_s=at_s if work else self._told.work_at_s)

    def lose_count(self) -> None:
        """Until the next count the work is unknown, which is not the same as none."""
        with self._lock:
            self._has_gap = self._has_gap or self._told.work is not None
            self._told = self._told._replace(work=None, work_at_s=None)

    def charge_printing(self, lost_s: float) -> None:
        with self._lock:
            self._told = self._told._replace(printing_s=self._told.printing_s + lost_s)

    def tell(self, latency_s: float | None, metrics: Mapping[str, float], served: Served | None = None) -> None:
        with self._lock:
            earlier = self._told.served
            self._told = self._told._replace(
                latency_s=self._told.latency_s if latency_s is None else latency_s,
                metrics={**(self._told.metrics or {}), **metrics} or None,
                served=earlier.then(served) if earlier and served else served or earlier,
            )

    def expect(self, at_s: float) -> None:
        """The next `take` will come then, on the monotonic clock."""

    def take(self) -> JobReport:
        with self._lock:
            told = self._told
            self._told = JobReport(work=None if told.work is None else 0.0)
            has_gap, self._has_gap = self._has_gap, False
        # What was counted after a loss is only a part of the work since the call before.
        return told._replace(work=None, work_at_s=None) if has_gap else told

    def notes(self) -> list[str]:
        """What the user should know if the source gave less than was hoped."""
        return []

    def close(self) -> None:
        """Stop listening."""

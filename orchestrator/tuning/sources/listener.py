"""Threads that wait for a job's words."""

import fcntl
import os
import select
import threading
import time
from collections.abc import Callable, Mapping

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

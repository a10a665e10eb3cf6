"""Threads that wait for a job's words."""

import os
import select
import signal
import threading
import time
from collections.abc import Callable, Mapping

GATHER_S = 0.02
"""After each read the pipes are left to fill for this long, so that a talkative job costs few wake-ups."""
MOST_BYTES = 1 << 20

Hear = Callable[[bytes, float], None]
"""Takes what arrived, and when."""


def start_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    """A thread that gets no signals, since they would not wake the main thread, and that never delays the exit."""
    thread = threading.Thread(target=work, name=f"sweepctl-{name}", daemon=True)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return thread


class PipeListener:
    """Reads pipes, which it owns, until they end or it is closed."""

    def __init__(self, hearers: Mapping[int, Hear]) -> None:
        self._hearers = dict(hearers)
        self._stop_fd, self._stopping_fd = os.pipe()
        self._thread = start_thread("listen", self._listen)

    def _listen(self) -> None:
        try:
            while self._stop_fd not in (ready := select.select([self._stop_fd, *self._hearers], [], [])[0]):
                for fd in ready:
                    if data := os.read(fd, MOST_BYTES):
                        self._hearers[fd](data, time.monotonic())
                    else:
                        del self._hearers[fd]
                        os.close(fd)
                time.sleep(GATHER_S)
        finally:
            # Whatever ends this thread, no writer may be left waiting on a pipe that nobody reads.
            for fd in (self._stop_fd, *self._hearers):
                os.close(fd)

    def close(self) -> None:
        os.close(self._stopping_fd)
        self._thread.join()

"""A child that is a copy of this process, and so need not load Python and our modules again."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable


def is_safe() -> bool:
    """Only with one thread, and before NVML is loaded: whether it survives a fork is not documented."""
    with open("/proc/self/maps") as maps:
        return len(os.listdir("/proc/self/task")) == 1 and "libnvidia-ml" not in maps.read()


class Fork:
    """Runs `work` in a session of its own, with a pipe for its standard output. It stands in for a Popen."""

    def __init__(self, work: Callable[[], None]) -> None:
        reading, writing = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                os.setsid()
                os.dup2(writing, 1)
                os.closerange(3, os.sysconf("SC_OPEN_MAX"))
                work()
                os._exit(0)
            finally:
                os._exit(1)
        os.close(writing)
        self.stdout = open(reading, "rb")  # noqa: SIM115 - its reader closes it
        self._status: int | None = None
        self._waiting = threading.Lock()

    def wait(self) -> int:
        with self._waiting:
            if self._status is None:
                self._status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
            return self._status

    def kill(self) -> None:
        if self._status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

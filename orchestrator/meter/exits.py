"""The moment at which a child process ends, taken even while a driver call holds the sampling loop up."""

import contextlib
import os
import signal
import threading

from orchestrator.clock import Clock


class ExitWatch:
    """A thread that sleeps until a child ends, notes the time, and makes `fd` readable. It does not reap the child.

    The runner may fork with a `preexec_fn` meanwhile. That is safe because this thread holds no lock while it sleeps,
    and otherwise runs only under the interpreter's lock, which the forking thread holds. Keep it that way: no logging,
    no imports and no driver calls in it.
    """

    def __init__(self, pid: int, clock: Clock) -> None:
        self._clock = clock
        self._ended_s: float | None = None
        self.fd, write_fd = os.pipe()
        self._thread = threading.Thread(target=self._watch, args=(pid, write_fd), name="sweepctl-exit", daemon=True)
        # A thread inherits the signal mask. A signal delivered to this one would not wake the main thread.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._thread.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _watch(self, pid: int, write_fd: int) -> None:
        with contextlib.suppress(ChildProcessError):  # the main thread has just reaped it
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        self._ended_s = self._clock.now()
        os.close(write_fd)

    def ended_s(self) -> float:
        """When the child ended. This waits for its end, so ask once that is known."""
        self._thread.join()
        assert self._ended_s is not None
        return self._ended_s

    def close(self) -> None:
        os.close(self.fd)

"""Noticing a job that loads a GPU outside its sweep, where nothing is set and no energy is counted."""

import contextlib
import signal
import threading
from collections.abc import Callable, Collection, Sequence

from orchestrator.errors import SweepctlError
from orchestrator.gpu.device import Gpu

PERIOD_S = 1.0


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

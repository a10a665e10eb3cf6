"""Time, real or virtual. Everything that waits takes one of these."""

import select
import time
from collections.abc import Collection


class Clock:
    """The machine's monotonic clock, which child processes share."""

    def now(self) -> float:
        return time.monotonic()

    def wait(self, timeout_s: float, fds: Collection[int] = ()) -> list[int]:
        """Sleep until one of `fds` is readable or the time is up, and return the readable ones."""
        return select.select(list(fds), [], [], max(timeout_s, 0.0))[0]


class VirtualClock(Clock):
    """A clock that jumps instead of sleeping."""

    def __init__(self) -> None:
        self._now_s = 0.0

    def now(self) -> float:
        return self._now_s

    def wait(self, timeout_s: float, fds: Collection[int] = ()) -> list[int]:
        self._now_s += max(timeout_s, 1e-6)
        return []

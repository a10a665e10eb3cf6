"""What every source of a job's own figures offers."""

import threading
from collections.abc import Mapping
from typing import NamedTuple


class Told(NamedTuple):
    """What a job said since it was last asked. The fields are those of an `Observation`."""

    work: float | None = None
    work_at_s: float | None = None
    latency_s: float | None = None
    metrics: Mapping[str, float] | None = None


class Source:
    """Figures arrive in a thread of the source's own, so that the job never waits for the tuner's loop."""

    label = ""
    """What is counted, in words that complete "the pace comes from"."""

    def __init__(self) -> None:
        self.environment: dict[str, str] = {}
        """What the job must be started with to be heard."""
        self._has_gap = False
        self._lock = threading.Lock()
        self._told = Told()

    def count(self, work: float, at_s: float) -> None:
        with self._lock:
            total = (self._told.work or 0.0) + work
            self._told = self._told._replace(work=total, work_at_s=at_s if work else self._told.work_at_s)

    def lose_count(self) -> None:
        """Until the next count the work is unknown, which is not the same as none."""
        with self._lock:
            self._has_gap = self._has_gap or self._told.work is not None
            self._told = self._told._replace(work=None, work_at_s=None)

    def tell(self, latency_s: float | None, metrics: Mapping[str, float]) -> None:
        with self._lock:
            self._told = self._told._replace(
                latency_s=self._told.latency_s if latency_s is None else latency_s,
                metrics={**(self._told.metrics or {}), **metrics} or None,
            )

    def take(self) -> Told:
        with self._lock:
            told = self._told
            self._told = Told(work=None if told.work is None else 0.0)
            has_gap, self._has_gap = self._has_gap, False
        # What was counted after a loss is only a part of the work since the call before.
        return told._replace(work=None, work_at_s=None) if has_gap else told

    def notes(self) -> list[str]:
        """What the user should know if the source gave less than was hoped."""
        return []

    def close(self) -> None:
        """Stop listening."""

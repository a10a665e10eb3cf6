"""Counts and times of what a workload does."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypedDict

COUNTERS = (
    *("kernels", "allocate", "free", "memset", "to_device", "from_device", "evict"),
    *("sparse_to_dense", "dense_to_sparse", "sparse_to_sparse", "synchronise"),
)


class Count(TypedDict):
    count: int
    time_s: float | None


class Operation(TypedDict):
    name: str
    count: int
    time_s: float
    parts: dict[str, Count]


class Tally:
    """A count, and the mean and spread of the times that came with it."""

    def __init__(self) -> None:
        self.count = 0
        self._timed = 0
        self._total_s = 0.0
        self._squares = 0.0

    def add(self, time_s: float) -> None:
        self.count += 1
        self._timed += 1
        self._total_s += time_s
        self._squares += time_s * time_s

    @property
    def total_s(self) -> float | None:
        return self._total_s if self._timed else None

    @property
    def mean_s(self) -> float | None:
        return self._total_s / self._timed if self._timed else None

    @property
    def sd_s(self) -> float | None:
        if self._timed < 2:
            return None
        return math.sqrt(max(0.0, self._squares - self._total_s**2 / self._timed) / (self._timed - 1))

    def to_json(self) -> Count:
        return {"count": self.count, "time_s": self.total_s}


class Stats:
    """Counters cover the window and cost an addition each. Operations come from a separate, synchronised pass."""

    def __init__(self, enabled: bool = True) -> None:
        self.enabled = enabled
        self.setup_s: dict[str, float] = defaultdict(float)
        self.reset()

    def reset(self) -> None:
        self.counters: dict[str, Tally] = defaultdict(Tally)
        self.operations: dict[str, dict[str, Tally]] = defaultdict(lambda: defaultdict(Tally))

    def count(self, name: str, times: int = 1) -> None:
        if self.enabled:
            self.counters[name].count += times

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        began_s = time.perf_counter()
        yield
        self.counters[name].add(time.perf_counter() - began_s)

    @contextmanager
    def setting_up(self, phase: str) -> Iterator[None]:
        began_s = time.perf_counter()
        yield
        self.setup_s[phase] += time.perf_counter() - began_s

    def add_kernel(self, name: str, device_s: float, host_s: float) -> None:
        parts = self.operations[name]
        parts["device"].add(device_s)
        parts["launch_and_synchronise"].add(max(0.0, host_s - device_s))

    def window(self) -> dict[str, Count]:
        """The counters so far. Work that is only queued has a count and no time."""
        return {name: self.counters[name].to_json() for name in COUNTERS}

    def heaviest(self) -> list[Operation]:
        """The operations of one execution, longest first, each with its sub-timers."""
        ranked: list[Operation] = [
            {
                "name": name,
                "count": max(tally.count for tally in parts.values()),
                "time_s": sum(tally.total_s or 0.0 for tally in parts.values()),
                "parts": {part: tally.to_json() for part, tally in parts.items()},
            }
            for name, parts in self.operations.items()
        ]
        return sorted(ranked, key=lambda operation: -operation["time_s"])

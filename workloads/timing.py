"""Executing a prepared workload for a while, and saying how it went."""

import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from workloads.base import Workload
from workloads.stats import Count, Operation

BATCH_S = 0.02
MOST_BATCH_GROWTH = 4
"""So that one batch that happens to be quick does not make the next one far too long."""


class Window(NamedTuple):
    start_s: float
    end_s: float
    executions: int


@dataclass(frozen=True)
class Statistics:
    startup_s: dict[str, float]
    setup_s: dict[str, float]
    counters: dict[str, Count]
    operations: list[Operation]


@dataclass(frozen=True)
class Result:
    metrics: dict[str, float | None]
    wrong: bool
    stats: Statistics | None


class Loop:
    """Executions are queued in batches, so that waiting for the device costs a thousandth of the time."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self._batch = 1

    def _run_batch(self) -> int:
        workload = self.workload
        count = self._batch
        began_s = time.monotonic()
        for _ in range(count):
            workload.execute()
        with workload.stats.timed("synchronise"):
            workload.synchronise()
        took_s = max(time.monotonic() - began_s, 1e-9)
        self._batch = max(1, min(MOST_BATCH_GROWTH * count, int(count * BATCH_S / took_s)))
        return count

    def warm(self, enough: Callable[[], object]) -> None:
        self.workload.spoil()
        while not enough():
            self._run_batch()

    def measure(self, least_s: float, started: Callable[[float], None] = lambda _: None) -> Window:
        """Run for at least `least_s`."""
        self.workload.stats.reset()
        self.workload.synchronise()
        executions = 0
        start_s = time.monotonic()
        started(start_s)
        while True:
            executions += self._run_batch()
            if (end_s := time.monotonic()) - start_s >= least_s:
                return Window(start_s, end_s, executions)

    def result(self, time_s: float) -> Result:
        """Metrics, correctness and statistics of the window just measured, given its time per execution."""
        workload = self.workload
        metrics = workload.rates(time_s) | workload.metrics()
        wrong = False
        if workload.p.validate:
            check = workload.check()
            wrong = not check.difference <= workload.tolerance  # NaN is wrong too
            metrics["difference"] = check.difference if math.isfinite(check.difference) else None
            metrics["cpu_time_s"] = check.cpu_time_s
        return Result(metrics, wrong, self._statistics())

    def _statistics(self) -> Statistics | None:
        stats = self.workload.stats
        if not stats.enabled:
            return None
        counters = stats.window()
        if self.workload.p.stats == "detailed":
            self.workload.time_in_detail()
        # A third party's workload may not use CuPy at all, so our layer over it is not imported for this.
        startup_s = getattr(sys.modules.get("workloads.cuda"), "STARTUP_S", {})
        return Statistics(startup_s, dict(stats.setup_s), counters, stats.heaviest())

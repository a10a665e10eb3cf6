"""Executing a prepared workload for a while, and saying how it went."""

import math
import sys
import time
from collections.abc import Callable
from typing import Any

from workloads.base import Workload

BATCH_S = 0.02


class Loop:
    """Executions are queued in batches, so that waiting for the device costs a thousandth of the time."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self._batch = 1

    def _run_batch(self) -> int:
        workload, count, began_s = self.workload, self._batch, time.monotonic()
        for _ in range(count):
            workload.execute()
        with workload.stats.timed("synchronise"):
            workload.synchronise()
        self._batch = max(1, min(4 * count, int(count * BATCH_S / max(time.monotonic() - began_s, 1e-9))))
        return count

    def warm(self, enough: Callable[[], object]) -> None:
        self.workload.spoil()
        while not enough():
            self._run_batch()

    def measure(self, least_s: float, started: Callable[[float], None] = lambda _: None) -> tuple[float, float, int]:
        """Run for at least `least_s`. Returns the start, the end and the number of executions."""
        self.workload.stats.reset()
        self.workload.synchronise()
        executions, start_s = 0, time.monotonic()
        started(start_s)
        while True:
            executions += self._run_batch()
            if (end_s := time.monotonic()) - start_s >= least_s:
                return start_s, end_s, executions

    def verdict(self, time_s: float) -> dict[str, Any]:
        """Metrics, correctness and statistics of the window just measured, given its time per execution."""
        workload, stats = self.workload, self.workload.stats
        metrics = workload.rates(time_s) | workload.metrics()
        wrong = False
        if workload.p.validate:
            check = workload.check()
            wrong = not check.difference <= workload.tolerance
            metrics["difference"] = check.difference if math.isfinite(check.difference) else None
            metrics["cpu_time_s"] = check.cpu_time_s
        if not stats.enabled:
            return {"metrics": metrics, "wrong": wrong, "stats": None}
        counters = stats.window()
        if workload.p.stats == "detailed":
            workload.time_in_detail()
        startup_s = getattr(sys.modules.get("workloads.cuda"), "STARTUP_S", {})
        summary = {
            "startup_s": startup_s,
            "setup_s": stats.setup_s,
            "counters": counters,
            "operations": stats.heaviest(),
        }
        return {"metrics": metrics, "wrong": wrong, "stats": summary}

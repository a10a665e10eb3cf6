"""Every observation and decision as a row of CSV, for those who want to check the tuner's reading of their job."""

import contextlib
import csv
from collections.abc import Iterable

from orchestrator.tuning.records import Counters, Decision, Observation, Signal

COLUMNS = (
    *("start_s", "end_s", "phase", "state", "signal", "pace", "graphics_mhz", "power_limit_w"),
    *("energy_j", "achieved_mhz", "work", "latency_s", "memory_util_pct", "gpu_util_pct", *Counters._fields),
)


def pace_of(signal: Signal | None, seen: Observation) -> float | None:
    """In the signal's own unit. For a server it is the rate at which its clients' work is done."""
    if signal in (Signal.WORK, Signal.BUSY_TIME, Signal.LATENCY):
        return None if seen.work is None else seen.work / seen.duration_s
    return seen.counters.dram_pct if signal is Signal.DRAM else None


class Trace:
    """`fd` is the open file called `name`."""

    def __init__(self, fd: int, name: str) -> None:
        self._name = name
        self.failure: str | None = None
        self._file = open(fd, "w", newline="", buffering=1)  # noqa: SIM115
        self._writer = csv.writer(self._file)
        self._write(COLUMNS)

    def add(self, seen: Observation, decision: Decision) -> None:
        if self.failure:
            return
        row = (
            *(seen.start_s, seen.end_s, decision.phase, decision.state, decision.signal),
            *(pace_of(decision.signal, seen), seen.setting.graphics_mhz, seen.setting.power_limit_w),
            *(seen.energy_j, seen.achieved_mhz, seen.work, seen.latency_s, seen.memory_util_pct, seen.gpu_util_pct),
            *seen.counters,
        )
        self._write(round(cell, 4) if isinstance(cell, float) else cell for cell in row)

    def _write(self, row: Iterable[object]) -> None:
        try:
            self._writer.writerow(row)
        except OSError as error:
            self.failure = f"The trace in {self._name} is cut short: {error.strerror}."

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()

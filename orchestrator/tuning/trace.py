"""Every observation and decision as a row of CSV, for those who want to check the tuner's reading of their job."""

import contextlib
import csv
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.search.tuner.records import Counters, Decision, Observation, Signal
from orchestrator.search.tuner.signals import counter_pace

COLUMNS = (
    *("start_s", "end_s", "phase", "state", "signal", "pace", "graphics_mhz", "power_limit_w"),
    *("energy_j", "achieved_mhz", "work", "latency_s", "memory_util_pct", "gpu_util_pct", *Counters._fields),
)


def pace_of(signal: Signal | None, seen: Observation) -> float | None:
    """In the signal's own unit. For a server it is the rate at which its clients' work is done."""
    if signal in (Signal.WORK, Signal.BUSY_TIME, Signal.LATENCY):
        return None if seen.work is None else seen.work / seen.duration_s
    return None if signal is None else counter_pace(signal, seen)


class Trace:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.failure: str | None = None
        try:
            self._file = path.open("w", newline="", buffering=1)
            self._writer = csv.writer(self._file)
            self._writer.writerow(COLUMNS)
        except OSError as error:
            raise InputError(f"--trace: cannot write {path}: {error.strerror}. Choose another path.") from None

    def add(self, seen: Observation, decision: Decision) -> None:
        if self.failure:
            return
        row = (
            *(seen.start_s, seen.end_s, decision.phase, decision.state, decision.signal),
            *(pace_of(decision.signal, seen), seen.setting.graphics_mhz, seen.setting.power_limit_w),
            *(seen.energy_j, seen.achieved_mhz, seen.work, seen.latency_s, seen.memory_util_pct, seen.gpu_util_pct),
            *seen.counters,
        )
        try:
            self._writer.writerow(round(cell, 4) if isinstance(cell, float) else cell for cell in row)
        except OSError as error:
            self.failure = f"The trace in {self._path} is cut short: {error.strerror}."

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()

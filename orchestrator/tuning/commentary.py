"""What the tuner sees and does, as lines for a person and as rows of CSV."""

import contextlib
import csv
from collections.abc import Callable, Iterable

from orchestrator.gpu.device import Activity
from orchestrator.meter.activity import Signal
from orchestrator.tuning.card import mean_of_known
from orchestrator.tuning.kind import doubt_text
from orchestrator.tuning.ledger import Z_95
from orchestrator.tuning.loop import Loop
from orchestrator.tuning.records import Decision, JobKind, Observation, TunerState
from orchestrator.tuning.signals import systematic_error
from orchestrator.units import duration_text, number_text, some_of

COLUMNS = (
    *("start_s", "end_s", "phase", "state", "signal", "pace", "graphics_mhz", "power_limit_w"),
    *("energy_j", "achieved_mhz", "work", "latency_s", "memory_util_pct", "gpu_util_pct", *Activity._fields),
)
PERIOD_S = 5.0
PACE_UNITS = {Signal.DRAM: "% of bandwidth"}
LEAST_GAP_TOLD_S = 1.0
MISSING_AFTER_S = 30.0
"""What the job has not said after this much work on the GPU, it probably never will."""
EXAMPLE_DEPTH = 0.1
"""A signal's error grows as the clock is lowered. It is told for this much."""
EXAMPLE_READING_PCT = 50.0


def pace_of(signal: Signal | None, seen: Observation) -> float | None:
    """In the signal's own unit. For a server it is the rate at which its clients' work is done."""
    if signal in (Signal.WORK, Signal.BUSY_TIME, Signal.LATENCY):
        return None if seen.work is None else seen.work / seen.duration_s
    return seen.counters.dram_pct if signal is Signal.DRAM else None


class ObservationCsv:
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


def uncertainty_text(signal: Signal) -> str:
    points = 100 * Z_95 * systematic_error(signal, EXAMPLE_DEPTH, EXAMPLE_READING_PCT, signal is Signal.BUSY_TIME)
    if not points:
        return "which has no systematic error"
    return f"which may misjudge a slowdown by about {points:.1f} points with {EXAMPLE_DEPTH:.0%} off the clock"


class Commentary:
    """A follower of the loop. Unless it is `running`, it speaks only of what keeps the tuner from its best."""

    def __init__(self, loop: Loop, tell: Callable[[str], None], running: bool) -> None:
        self._loop = loop
        self._tell = tell
        self._running = running
        self._has_checked = False
        self._gap_s = 0.0
        self._said: set[str] = set()
        self._recent: list[Observation] = []
        self._decision: Decision | None = None

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._tell(text)

    def __call__(self, seen: Observation, decision: Decision) -> None:
        if decision.state is TunerState.REFUSED:
            self._say_once(f"Not tuning: {decision.reason}.")
        if self._loop.tuner.evidence.worked_s >= MISSING_AFTER_S and not self._has_checked:
            self._has_checked = True
            self._tell_missing()
        if not self._running:
            return
        self._tell_kind()
        self._tell_wake(seen)
        if (source_ := self._loop.observer.source) and source_.engine_name:
            self._say_once(f"The metrics page is {source_.engine_name}'s.")
        if decision.signal:
            source = self._loop.signal_text(decision.signal)
            self._say_once(f"The pace comes from {source}, {uncertainty_text(decision.signal)}.")
        before, self._decision = self._decision, decision
        if before and self._loop.observer.used and decision.phase is not None and before.phase != decision.phase:
            self._recent = []
            self._tell(f"{self._heading(decision)} begins")
        self._recent.append(seen)
        if seen.end_s - self._recent[0].start_s >= PERIOD_S - seen.duration_s / 2:
            self._tell(f"{self._heading(decision)}: {', '.join(self._figures(decision))}")
            self._recent = []

    def _tell_wake(self, seen: Observation) -> None:
        gap_s, self._gap_s = self._gap_s, self._loop.tuner.parking.gap_s
        if gap_s >= LEAST_GAP_TOLD_S and not self._gap_s:
            self._tell(
                f"{duration_text(self._loop.observer.time_s)} woke after {duration_text(gap_s + seen.duration_s)} idle"
            )

    def _tell_missing(self) -> None:
        source = self._loop.observer.source
        for problem in source.notes() if source else ():
            self._tell(problem)
        if names := self._loop.tuner.requirements.unknown_names:
            self._tell(f"--require: nothing has given a value of {some_of(names)}, so the GPU stays at the baseline.")
        if doubt := self._loop.tuner.evidence.doubt:
            self._say_once(doubt_text(doubt))

    def _tell_kind(self) -> None:
        evidence = self._loop.tuner.evidence
        if evidence.worked_s < PERIOD_S:
            return
        if evidence.doubt:
            self._say_once(doubt_text(evidence.doubt))
        elif evidence.kind is JobKind.BATCH:
            self._say_once("It is a batch job, so the limit is on its running time.")

    def _heading(self, decision: Decision) -> str:
        if not self._loop.observer.used:
            return f"{duration_text(self._loop.observer.time_s)} on no GPU"
        names = {None: "unknown phase", 0: "idle"}
        return f"{duration_text(self._loop.observer.time_s)} {names.get(decision.phase, f'phase {decision.phase}')}"

    def _figures(self, decision: Decision) -> list[str]:
        figures = []
        pace = mean_of_known(pace_of(decision.signal, seen) for seen in self._recent)
        if (
            decision.signal
            and pace is not None
            and not any(seen.served and seen.served.tokens is not None for seen in self._recent)
        ):
            figures.append(f"pace {number_text(pace)}{PACE_UNITS.get(decision.signal, ' a second')}")
        if served := [seen.served for seen in self._recent if seen.served]:
            time_s, now = self._recent[-1].end_s - self._recent[0].start_s, served[-1]
            if tokens := [one.tokens for one in served if one.tokens is not None]:
                figures.append(f"{number_text(sum(tokens) / time_s)} tokens a second")
            figures += [
                f"{count:g} {name}"
                for name, count in (("running", now.running), ("waiting", now.waiting))
                if count is not None
            ]
        power_w = mean_of_known(seen.power_w for seen in self._recent)
        figures.append("power unknown" if power_w is None else f"{power_w:.0f} W")
        if clock_mhz := mean_of_known(seen.achieved_mhz for seen in self._recent):
            figures.append(f"{clock_mhz:.0f} MHz")
        if not decision.setting.untouched:
            figures.append(f"now set to {decision.setting}")
        return figures

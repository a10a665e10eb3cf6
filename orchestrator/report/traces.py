"""Power over time: one run with its phases, several on one scale, and their ramps close up."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from orchestrator.answers.phases import HELD_SAMPLES, Burst, find_bursts
from orchestrator.records import Run
from orchestrator.report import charts
from orchestrator.report.charts import Axis, Band, Drawn, Look, Panel, Trace
from orchestrator.report.subject import Subject, place_text

MOST_SAMPLES = 1500
"""For each GPU in one panel."""
MOST_BURSTS = 100
HEADROOM = 1.05
RAMP_SAMPLES = 12
"""A close-up shows at least this many samples on either side of a ramp."""
TIME_TITLE, POWER_TITLE = "Time from the window's start (s)", "Power (W)"
THINNED = "Long traces keep the lowest and highest sample of each stretch."


class Power(NamedTuple):
    """One GPU's samples."""

    t_s: np.ndarray
    power_w: np.ndarray


class Ramp(NamedTuple):
    start_s: float
    end_s: float


class RunTrace:
    def __init__(self, subject: Subject, run: Run, role: str = "") -> None:
        self.subject = subject
        self.run = run
        self.role = role

    @cached_property
    def gpus(self) -> list[Power]:
        """Empty if the run has too few samples to draw."""
        stored = self.subject.results.source.samples(self.run.id or 0)
        samples = np.fromiter(((s.gpu, s.t_us / 1e6, s.power_mw / 1000) for s in stored if s.power_mw), (float, 3))
        each = [samples[samples[:, 0] == gpu] for gpu in np.unique(samples[:, 0])]
        return [Power(own[:, 1], own[:, 2]) for own in each if len(own) >= HELD_SAMPLES]

    @cached_property
    def bursts(self) -> list[Burst]:
        return find_bursts(*self.gpus[0])

    @property
    def rise(self) -> Ramp | None:
        """That of the first burst, unless the trace begins under load."""
        if not self.bursts or self.bursts[0].stable_start_s <= self.gpus[0].t_s[0]:
            return None
        return Ramp(self.bursts[0].start_s, self.bursts[0].stable_start_s)

    @property
    def fall(self) -> Ramp | None:
        """That of the last burst, unless the trace ends under load, as it does where the work runs past its window."""
        if not self.bursts or self.bursts[-1].stable_end_s >= self.gpus[0].t_s[-1]:
            return None
        return Ramp(self.bursts[-1].stable_end_s, self.bursts[-1].end_s)


class TraceLine(NamedTuple):
    trace: RunTrace
    power: Power
    name: str
    look: Look


def _thinned(power: Power, name: str, look: Look, shows_samples: bool = False) -> Trace:
    """Every peak and dip stays."""
    kept = np.arange(len(power.t_s))
    if len(kept) > MOST_SAMPLES:
        stretches = np.array_split(kept, MOST_SAMPLES // 2)
        kept = np.unique([(one[power.power_w[one].argmin()], one[power.power_w[one].argmax()]) for one in stretches])
    return Trace(name, look, power.t_s[kept], power.power_w[kept], shows_samples)


class Traces:
    """Runs whose charts share their scales. `subjects` are all the sweeps that are compared."""

    def __init__(self, traces: Sequence[RunTrace], subjects: Sequence[Subject]) -> None:
        self.traces = [trace for trace in traces if trace.gpus]
        self._subjects = subjects
        self._every = [power for trace in self.traces for power in trace.gpus]

    def _panel(self, traces: Sequence[Trace]) -> Panel:
        ends_s = [float(power.t_s[end]) for power in self._every for end in (0, -1)]
        peak_w = max(float(power.power_w.max()) for power in self._every)
        x, y = charts.axis(ends_s)._replace(is_log=False, padded=False), Axis(0, HEADROOM * peak_w, padded=False)
        return Panel(TIME_TITLE, POWER_TITLE, x, y, traces=traces)

    def _looks_of(self, subject: Subject, count: int) -> list[Look]:
        """With several sweeps, a colour means the same sweep on every chart."""
        if len(self._subjects) == 1:
            return charts.looks(count)
        return list(map(charts.looks(len(self._subjects))[self._subjects.index(subject)].variant, range(count)))

    def _notes(self, traces: Sequence[RunTrace]) -> list[str]:
        runs = f"Run{'s' if len(traces) > 1 else ''} {', '.join(str(trace.run.id) for trace in traces)}."
        return [runs, THINNED] if any(len(p.t_s) > MOST_SAMPLES for one in traces for p in one.gpus) else [runs]

    def _name(self, trace: RunTrace) -> str:
        run = trace.run
        alike = all(other.run.params == run.params for other in self.traces)
        parts = [trace.subject.label] if len({one.subject for one in self.traces}) > 1 else []
        parts.append(str(run.setting if alike else run.point))
        if not trace.role:
            parts.append(f"run {run.id}")
        elif trace.role not in parts[-1]:
            parts[-1] += f" ({trace.role})"
        return ", ".join(parts)

    def _lines(self) -> list[TraceLine]:
        lines = [
            (trace, power, f"{self._name(trace)}, GPU {gpu}" if trace.gpus[1:] else self._name(trace))
            for trace in self.traces
            for gpu, power in enumerate(trace.gpus)
        ]
        baselines = [name for trace, _, name in lines if trace.run.baseline]
        black = baselines if len(baselines) == len(self._subjects) == 1 else []
        looks = {subject: iter(self._looks_of(subject, len(lines) - len(black))) for subject in self._subjects}
        return [
            TraceLine(trace, power, name, Look(charts.BLACK) if name in black else next(looks[trace.subject]))
            for trace, power, name in lines
        ]

    def one(self, trace: RunTrace) -> Drawn:
        looks = self._looks_of(trace.subject, len(trace.gpus))
        panel = self._panel(
            [_thinned(power, f"GPU {gpu}" if looks[1:] else "", looks[gpu]) for gpu, power in enumerate(trace.gpus)]
        )
        panel.bands = [
            Band(phase, *ends_s)
            for burst in trace.bursts[:MOST_BURSTS]
            for phase, ends_s in zip(
                charts.PHASE_COLOURS,
                pairwise((burst.start_s, burst.stable_start_s, burst.stable_end_s, burst.end_s)),
                strict=True,
            )
        ]
        panel.window_s = trace.run.details.get("span_s") or trace.run.window_s or 0
        notes = self._notes([trace])
        if len(trace.bursts) > MOST_BURSTS:
            notes.append(f"The first {MOST_BURSTS} of {len(trace.bursts):,} bursts are shaded.")
        where = f"{trace.subject.label}, " if len({one.subject for one in self.traces}) > 1 else ""
        return Drawn([panel], f"Power: {where}{trace.run.point}", notes)

    def _held(self) -> list[str]:
        params = self.traces[0].run.params
        alike = params and all(trace.run.params == params for trace in self.traces)
        return [f"At {place_text(params)}."] if alike else []

    def overlaid(self) -> Drawn | None:
        if len(self.traces) < 2:
            return None
        panel = self._panel([_thinned(power, name, look) for _, power, name, look in self._lines()])
        return Drawn([panel], "Power over time", [*self._held(), *self._notes(self.traces)])

    def _close_up(self, title: str, ramps: Sequence[tuple[TraceLine, Ramp]], margin_s: float) -> Panel:
        x = Axis(-margin_s / 2, max(ramp.end_s - ramp.start_s for _, ramp in ramps) + margin_s, padded=False)
        traces = []
        for (_, power, name, look), ramp in ramps:
            t_s = power.t_s - ramp.start_s
            near = (x.low <= t_s) & (t_s <= x.high)
            traces.append(_thinned(Power(t_s[near], power.power_w[near]), name, look, shows_samples=True))
        return replace(self._panel(traces), x_title="Time from the ramp's start (s)", x=x, title=title)

    def ramps(self) -> Drawn | None:
        """The rise of each run's first burst and the fall of its last, aligned, with every sample."""
        lines = [line for line in self._lines() if line.trace.rise or line.trace.fall]
        if not lines:
            return None
        margin_s = RAMP_SAMPLES * max(float(np.median(np.diff(line.power.t_s))) for line in lines)
        rises = [(line, line.trace.rise) for line in lines if line.trace.rise]
        falls = [(line, line.trace.fall) for line in lines if line.trace.fall]
        titled = {"Ramp-up": rises, "Ramp-down": falls}
        panels = [self._close_up(title, ramps, margin_s) for title, ramps in titled.items() if ramps]
        notes = [*self._held(), *self._notes(self.traces)[:1], "Dots: the sensor's samples."]
        for sentence, left_out in (
            ("No ramp was found in", [trace for trace in self.traces if not trace.bursts]),
            ("The trace begins under load in", [trace for trace in self.traces if trace.bursts and not trace.rise]),
            ("The trace ends under load in", [trace for trace in self.traces if trace.bursts and not trace.fall]),
        ):
            if left_out:
                notes.append(f"{sentence} run {', '.join(str(trace.run.id) for trace in left_out)}.")
        return Drawn(panels, "The ramps, close up", notes, is_compact=True)

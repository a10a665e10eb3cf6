"""The energy of a window, with its source and uncertainty. docs/measurement.md explains the method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.meter.sensor import Sensor
from orchestrator.meter.trace import Curve, Reading, Trace

COUNTER_ERROR = 0.006
SAMPLES_ERROR = 0.01
BURST_ERROR_S = 0.001
"""Work starts and ends within about this much of the times that its program reports."""
WARMING, WARMING_S = 0.03, 5.0
"""A chip that starts cool leaks less. This share of a burst's energy above idle is in doubt, fading over seconds."""
DISAGREEMENT = 0.05


@dataclass
class Energy:
    """The whole board's energy. None means that it could not be measured."""

    time_s: float
    energy_j: float | None = None
    uncertainty_j: float | None = None
    source: str = "none"
    idle_power_w: float | None = None
    disagreement: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def power_w(self) -> float | None:
        return self.energy_j / self.time_s if self.energy_j is not None and self.time_s > 0 else None

    @property
    def above_idle_j(self) -> float | None:
        if self.energy_j is None or self.idle_power_w is None:
            return None
        return self.energy_j - self.idle_power_w * self.time_s


def _total(values: Sequence[float | None]) -> float | None:
    return None if None in values else sum(value or 0.0 for value in values)


def combine(parts: Sequence[Energy], side_by_side: bool = False) -> Energy:
    """Windows one after another, or one window on several GPUs. Errors are taken as fully correlated."""
    time_s = parts[0].time_s if side_by_side else sum(part.time_s for part in parts)
    idle_j = _total([part.idle_power_w and part.idle_power_w * part.time_s for part in parts])
    return Energy(
        time_s=time_s,
        energy_j=_total([part.energy_j for part in parts]),
        uncertainty_j=_total([part.uncertainty_j for part in parts]),
        source="+".join(sorted({part.source for part in parts})),
        idle_power_w=idle_j / time_s if idle_j and time_s > 0 else None,
        disagreement=sum(part.time_s for part in parts if part.disagreement) > 0.2 * time_s,
        notes=sorted({note for part in parts for note in part.notes}),
    )


class _Refresh(NamedTuple):
    """A counter value, and the times at which it may have been latched (two, if it was read close to an edge)."""

    times_s: tuple[float, ...]
    energy_j: float
    read_s: float

    def precedes(self, t_s: float) -> bool:
        return min(self.read_s, self.times_s[-1]) <= t_s + BURST_ERROR_S


def _refresh(reading: Reading, trace: Trace, sensor: Sensor) -> _Refresh:
    edge, period_s = trace.edge, sensor.counter_period_s
    if edge is None:
        return _Refresh((reading.t_s,), reading.energy_j, reading.t_s)
    doubt_s = reading.error_s + edge.error_s + abs(reading.t_s - edge.t_s) * sensor.period_error + 0.002
    doubt_s = min(doubt_s, period_s / 2)
    steps = {math.floor((reading.t_s + side * doubt_s - edge.t_s) / period_s) for side in (-1, 1)}
    return _Refresh(tuple(edge.t_s + step * period_s for step in sorted(steps)), reading.energy_j, reading.t_s)


class _Window:
    """One window, and the power just outside it."""

    def __init__(self, curve: Curve, sensor: Sensor, start_s: float, end_s: float) -> None:
        self.curve, self.start_s, self.end_s = curve, start_s, end_s
        self.smear_s, self.tail_s = sensor.smear_s(curve.buffered), sensor.tail_s(curve.buffered)
        reach_s = max(0.12, 1.5 * self.smear_s)
        self.before_w = curve.level_w(start_s - reach_s, start_s)
        self.quiet_s = end_s + self.tail_s
        self.after_w = curve.level_w(self.quiet_s - 0.02, self.quiet_s + reach_s)
        self.peak_w = float(curve.between(start_s, self.quiet_s).max(initial=0.0))
        if self.after_w is not None:
            fading_w = curve.between(end_s + 2.5 * self.smear_s, self.quiet_s).max(initial=0.0)
            if fading_w > 1.06 * self.after_w + 0.25 * max(0.0, self.peak_w - self.after_w):
                self.after_w = None  # other work follows at once

    def lead_j(self, edge_s: float, clean: bool) -> float:
        """Energy from a refresh to the window's start; negative if the refresh came later."""
        if self.before_w is not None and clean:
            return self.before_w * (self.start_s - edge_s)
        return self.curve.integral_j(edge_s, self.start_s)

    def trail_j(self, edge_s: float) -> float:
        if self.after_w is not None and edge_s >= self.quiet_s - 0.02:
            return self.after_w * (edge_s - self.end_s)
        return self.curve.integral_j(self.end_s, edge_s)

    def bracketed(self, clean: bool, last_s: float) -> bool:
        quiet = self.before_w is not None and self.after_w is not None
        return quiet and clean and last_s >= self.quiet_s - 0.02

    def edge_error_j(self, bracketed: bool) -> float:
        """What blurring at the two ends can move into or out of the window."""
        if bracketed:
            return BURST_ERROR_S * max(0.0, self.peak_w - min(self.before_w or 0.0, self.after_w or 0.0))
        swings_w = []
        for t_s in (self.start_s, self.end_s):
            near_w = self.curve.between(t_s - 3 * self.smear_s, t_s + 3 * self.smear_s)
            swings_w.append(float(near_w.max() - near_w.min()) if len(near_w) > 1 else self.peak_w)
        return self.smear_s * math.hypot(*swings_w)

    def from_samples(self) -> Energy:
        time_s = self.end_s - self.start_s
        bracketed = self.bracketed(True, self.quiet_s)
        energy_j = self.curve.integral_j(self.start_s, self.quiet_s) - self.trail_j(self.quiet_s)
        floor_w = min(self.before_w or 0.0, self.after_w or 0.0)
        # Samples are snapshots, so each end of a burst falls anywhere between two of them.
        aliasing_j = 0.5 * min(self.smear_s, 0.1) * max(0.0, self.peak_w - floor_w) if bracketed else 0.0
        if energy_j <= 0:
            energy_j = self.curve.integral_j(self.start_s, self.end_s)
        error_j = math.hypot(SAMPLES_ERROR * energy_j, self.edge_error_j(bracketed), aliasing_j)
        if time_s < self.smear_s:
            error_j = max(error_j, energy_j)
        return Energy(time_s, energy_j, error_j, "buffer" if self.curve.buffered else "polled")


def _ends(trace: Trace, sensor: Sensor, start_s: float, end_s: float, quiet_s: float | None) -> list[_Refresh]:
    """The last refresh before the window, and the first quiet one after it or else the one nearest its end."""
    reach_s = 2 * sensor.counter_period_s + 0.3
    near_start, near_end = (
        [_refresh(reading, trace, sensor) for reading in trace.readings_near(t_s, reach_s + extra_s)]
        for t_s, extra_s in ((start_s, 0.0), (end_s, (quiet_s or end_s) - end_s))
    )
    if not near_start or not near_end:
        return []
    early = [refresh for refresh in near_start if refresh.precedes(start_s)]
    quiet = [refresh for refresh in near_end if quiet_s and refresh.times_s[0] >= quiet_s - 0.02]
    nearest = min(near_end, key=lambda refresh: abs(refresh.times_s[0] - end_s))
    return [
        early[-1] if early else min(near_start, key=lambda refresh: abs(refresh.times_s[0] - start_s)),
        quiet[0] if quiet else nearest,
    ]


def _counter_alone(ends: list[_Refresh], time_s: float, sensor: Sensor) -> Energy:
    span_s = ends[1].times_s[-1] - ends[0].times_s[-1] if ends else 0.0
    if span_s <= 0 or ends[1].energy_j <= ends[0].energy_j:
        return Energy(time_s, notes=["neither the energy counter nor the power sensor gave a usable reading"])
    energy_j = (ends[1].energy_j - ends[0].energy_j) / span_s * time_s
    error_j = energy_j * math.hypot(COUNTER_ERROR, 2 * sensor.counter_period_s / span_s)
    return Energy(time_s, energy_j, error_j, "counter", notes=["no power samples to check the counter against"])


def _from_counter(window: _Window, first: _Refresh, last: _Refresh, sampled: Energy) -> Energy:
    curve, counted_j = window.curve, last.energy_j - first.energy_j
    spans = [(a, b) for a in first.times_s for b in last.times_s if b > a]
    if not spans:
        return sampled  # the window lies within one refresh
    if counted_j <= 0:
        sampled.notes.append(f"the energy counter {'was reset' if counted_j < 0 else 'is frozen'}")
        return sampled
    first_s, last_s = min(spans, key=lambda span: abs(curve.integral_j(*span) - counted_j))
    clean = first.precedes(window.start_s) or first_s <= window.start_s
    bracketed = window.bracketed(clean, last_s)
    if not bracketed and last_s - first_s > 2 * sampled.time_s:
        return sampled  # most of what the counter saw is other work
    energy_j = counted_j - window.lead_j(first_s, clean) - window.trail_j(last_s)
    assert sampled.energy_j is not None and sampled.uncertainty_j is not None
    gap_j = abs(energy_j - sampled.energy_j)
    disagreement = gap_j > DISAGREEMENT * sampled.energy_j + sampled.uncertainty_j
    # A burst that falls between two samples is real; a counter far from the samples of a long window is not.
    seen_well = sampled.time_s > 10 * window.smear_s
    if energy_j <= 0 or (disagreement and seen_well and not 0.5 < energy_j / sampled.energy_j < 2):
        sampled.disagreement = disagreement
        sampled.notes.append("the energy counter is implausible beside the power samples")
        return sampled
    outside_j = abs(counted_j - energy_j)
    error_j = math.hypot(COUNTER_ERROR * energy_j, window.edge_error_j(bracketed), SAMPLES_ERROR * outside_j)
    if len(spans) > 1 and not curve.buffered:
        error_j = math.hypot(error_j, counted_j * (first.times_s[-1] - first.times_s[0]) / (last_s - first_s))
    source = "counter_bracket" if bracketed else "counter_edges"
    return Energy(sampled.time_s, energy_j, max(error_j, gap_j * disagreement), source, disagreement=disagreement)


def window_energy(trace: Trace, sensor: Sensor, start_s: float, end_s: float) -> Energy:
    time_s = end_s - start_s
    curve = trace.curve(start_s, end_s)
    if time_s <= 0:
        return Energy(0.0, notes=["the window has no length"])
    if curve is None:
        return _counter_alone(_ends(trace, sensor, start_s, end_s, None), time_s, sensor)
    window = _Window(curve, sensor, start_s, end_s)
    energy = window.from_samples()
    if ends := _ends(trace, sensor, start_s, end_s, window.quiet_s if window.after_w else None):
        energy = _from_counter(window, ends[0], ends[1], energy)
    elif not sensor.has_counter:
        energy.notes.append(f"the energy counter is {sensor.counter}")
    if window.before_w and energy.energy_j and energy.uncertainty_j:
        warming_j = WARMING * math.exp(-time_s / WARMING_S) * max(0.0, energy.energy_j - window.before_w * time_s)
        energy.uncertainty_j = math.hypot(energy.uncertainty_j, warming_j)
    lead = trace.states_between(start_s - 0.25, start_s)
    was_idle = window.before_w is not None and lead and all(state.utilization_pct == 0 for state in lead)
    energy.idle_power_w = window.before_w if was_idle else sensor.idle_w
    if (energy.above_idle_j or 0) < -(energy.uncertainty_j or 0):  # a CUDA context that has closed since held it up
        energy.idle_power_w = None
        energy.notes.append("the board drew less than it had when idle, so the energy above idle is unknown")
    return energy

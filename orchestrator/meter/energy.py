"""The energy of a window, with its source and uncertainty. docs/measurement.md explains the method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from itertools import pairwise
from typing import NamedTuple

from orchestrator.meter.sensor import Sensor, Window
from orchestrator.meter.trace import FLAT_SHARE, HOLE_S, CounterReading, PowerCurve, Trace

TIMING_ERROR_S = 0.001
"""Work starts and ends within about this much of the times that its program reports."""
QUIET_SLACK_S = 0.02
"""A refresh this little before the sensor is surely quiet will do."""
_REACH_S = 0.3
"""Readings this far from a window's end, beyond two refreshes, are of use to it."""
_LATEST_READ_S = 30.0
"""A stall delays the reading at a window's end. One that is later than this belongs to other work."""
COUNTER_ERROR = 0.006
SAMPLES_ERROR = 0.01
WARMING = 0.03
WARMING_S = 5.0
"""A chip that starts cool leaks less. WARMING of a burst's energy above idle is in doubt, fading over this time."""
SNAPSHOT_PERIOD_S = 0.02
SENSOR_LAG_S = 0.013
"""An H100 takes a snapshot of its power every 20 ms, behind a filter with this time constant, as the fall after a long
load shows. Its counter is no true integral either: a burst's error depends on where it falls between snapshots."""
LEAST_SEEN_SHARE = 0.5
"""Of a burst's energy above idle, however it falls between snapshots."""
DISAGREEMENT = 0.05
DISAGREEING_SHARE = 0.2
"""Several windows disagree as a whole when those that do hold this share of the time."""
_IDLE_LEAD_S = 0.25
"""The power before a window is the idle draw if utilisation was 0 for this long."""


class Refresh(NamedTuple):
    """A counter value, and the times at which it may have been latched (two, if it was read close to an edge)."""

    times_s: tuple[float, ...]
    energy_j: float
    read_s: float

    def precedes(self, t_s: float) -> bool:
        return min(self.read_s, self.times_s[-1]) <= t_s + TIMING_ERROR_S


class Ends(NamedTuple):
    first: Refresh
    last: Refresh


def refresh_of(reading: CounterReading, trace: Trace, sensor: Sensor) -> Refresh:
    edge, period_s = trace.edge, sensor.counter_period_s
    if edge is None:
        return Refresh((reading.t_s,), reading.energy_j, reading.t_s)
    drift_s = abs(reading.t_s - edge.t_s) * sensor.period_error
    doubt_s = min(reading.error_s + edge.error_s + drift_s + 2 * TIMING_ERROR_S, period_s / 2)
    steps = {math.floor((t_s - edge.t_s) / period_s) for t_s in (reading.t_s - doubt_s, reading.t_s + doubt_s)}
    return Refresh(tuple(edge.t_s + step * period_s for step in sorted(steps)), reading.energy_j, reading.t_s)


def _settled(refresh: Refresh, others: list[Refresh]) -> Refresh:
    """Decide between two possible times, by another reading that is known to show one of them."""
    if len(refresh.times_s) == 1:
        return refresh
    for other in others:
        if len(other.times_s) == 1 and other.times_s[0] in refresh.times_s:
            if other.energy_j == refresh.energy_j:
                return refresh._replace(times_s=other.times_s)
            return refresh._replace(times_s=tuple(t_s for t_s in refresh.times_s if t_s not in other.times_s))
    return refresh


def _refreshes(trace: Trace, sensor: Sensor, start_s: float, end_s: float) -> list[Refresh]:
    found = [refresh_of(reading, trace, sensor) for reading in trace.readings_between(start_s, end_s)]
    return [_settled(refresh, found) for refresh in found]


def ends_of(trace: Trace, sensor: Sensor, start_s: float, end_s: float, quiet_s: float | None) -> Ends | None:
    """The last refresh before the window, and the first quiet one after it or else the one nearest its end."""
    reach_s = 2 * sensor.counter_period_s + _REACH_S
    near_start = _refreshes(trace, sensor, start_s - reach_s, start_s + reach_s)
    near_end = _refreshes(trace, sensor, end_s - reach_s, (quiet_s or end_s) + reach_s)
    if not any(refresh.read_s >= end_s - sensor.counter_period_s for refresh in near_end):
        near_end = _refreshes(trace, sensor, end_s, end_s + _LATEST_READ_S)[:1] or near_end
    if not near_start or not near_end:
        return None
    early = [refresh for refresh in near_start if refresh.precedes(start_s)]
    quiet = [refresh for refresh in near_end if quiet_s and refresh.times_s[0] >= quiet_s - QUIET_SLACK_S]
    return Ends(
        early[-1] if early else min(near_start, key=lambda refresh: abs(refresh.times_s[0] - start_s)),
        quiet[0] if quiet else min(near_end, key=lambda refresh: abs(refresh.times_s[0] - end_s)),
    )


class PowerSource(StrEnum):
    COUNTER_BRACKET = auto()
    COUNTER_EDGES = auto()
    BUFFER = auto()
    POLLED = auto()
    COUNTER = auto()
    NONE = auto()


@dataclass
class Energy:
    """The whole board's energy. None means that it could not be measured."""

    time_s: float
    energy_j: float | None = None
    uncertainty_j: float | None = None
    source: str = PowerSource.NONE
    """A Source, or for combined windows several joined by "+"."""
    idle_power_w: float | None = None
    disagreement: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def power_w(self) -> float | None:
        return self.energy_j / self.time_s if self.energy_j is not None and self.time_s > 0 else None

    @property
    def idle_j(self) -> float | None:
        return None if self.idle_power_w is None else self.idle_power_w * self.time_s

    @property
    def above_idle_j(self) -> float | None:
        if self.energy_j is None or self.idle_j is None:
            return None
        return self.energy_j - self.idle_j


def _total(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if len(known) == len(values) else None


def combine(parts: Sequence[Energy], side_by_side: bool = False) -> Energy:
    """Windows one after another, or one window on several GPUs. Errors are taken as fully correlated."""
    time_s = parts[0].time_s if side_by_side else sum(part.time_s for part in parts)
    idle_j = _total([part.idle_j for part in parts])
    return Energy(
        time_s=time_s,
        energy_j=_total([part.energy_j for part in parts]),
        uncertainty_j=_total([part.uncertainty_j for part in parts]),
        source="+".join(sorted({str(part.source) for part in parts})),
        idle_power_w=idle_j / time_s if idle_j is not None and time_s > 0 else None,
        disagreement=sum(part.time_s for part in parts if part.disagreement) > DISAGREEING_SHARE * time_s,
        notes=sorted({note for part in parts for note in part.notes}),
    )


def snapshot_error_s(period_s: float) -> float:
    """How far a sum of snapshots can misplace one step in power, either way, by where it falls between two of them.

    If the first snapshot comes `x` after a step, the sum puts the step at x + period · exp(-x / lag) / (1 - kept),
    less a constant, where kept = exp(-period / lag). This is half the range of that over x.
    """
    latest_s = period_s / -math.expm1(-period_s / SENSOR_LAG_S)
    earliest_s = SENSOR_LAG_S * (1 + math.log(latest_s / SENSOR_LAG_S))
    return (latest_s - earliest_s) / 2


class _Window:
    """One window, and the power just outside it."""

    def __init__(self, curve: PowerCurve, sensor: Sensor, start_s: float, end_s: float) -> None:
        self.curve = curve
        self.start_s = start_s
        self.end_s = end_s
        self.time_s = end_s - start_s
        self.smear_s = sensor.smear_s(curve.buffered)
        self.quiet_s = end_s + sensor.tail_s(curve.buffered)
        self.unseen_s = curve.unseen_s(start_s, end_s)
        self.peak_w = float(curve.between(start_s, self.quiet_s).max(initial=0.0))
        reach_s = sensor.level_s(curve.buffered)
        self.before_w = curve.level_w(start_s - reach_s, start_s)
        self.after_w = curve.level_w(self.quiet_s - QUIET_SLACK_S, self.quiet_s + reach_s)
        if self.after_w is not None and self._other_work_follows(self.after_w):
            self.after_w = None

    def _other_work_follows(self, after_w: float) -> bool:
        """By two and a half times its blur, a sensor has fallen at least three quarters of the way."""
        fading_w = self.curve.between(self.end_s + 2.5 * self.smear_s, self.quiet_s).max(initial=0.0)
        return bool(fading_w > (1 + FLAT_SHARE) * after_w + 0.25 * max(0.0, self.peak_w - after_w))

    def lead_j(self, edge_s: float, clean: bool) -> float:
        """Energy from a refresh to the window's start; negative if the refresh came later."""
        if self.before_w is not None and clean:
            return self.before_w * (self.start_s - edge_s)
        return self.curve.integral_j(edge_s, self.start_s)

    def trail_j(self, edge_s: float) -> float:
        if self.after_w is not None and edge_s >= self.quiet_s - QUIET_SLACK_S:
            return self.after_w * (edge_s - self.end_s)
        return self.curve.integral_j(self.end_s, edge_s)

    def bracketed(self, clean: bool, last_s: float) -> bool:
        quiet = self.before_w is not None and self.after_w is not None
        return quiet and clean and last_s >= self.quiet_s - QUIET_SLACK_S

    def height_w(self, energy_j: float) -> float:
        """How far a burst rises above the power beside it. The samples of a short one never reach its top."""
        floor_w = min(level_w for level_w in (self.before_w, self.after_w) if level_w is not None)
        return max(0.0, max(self.peak_w, energy_j / self.time_s) - floor_w)

    def _snapshot_period_s(self, edge_s: float) -> float:
        """The sensor now and then skips a snapshot, which the buffer shows."""
        if not self.curve.buffered:
            return SNAPSHOT_PERIOD_S
        return max(SNAPSHOT_PERIOD_S, min(HOLE_S, self.curve.widest_step_s(edge_s, edge_s + SENSOR_LAG_S)))

    def burst_error_j(self, energy_j: float) -> float:
        """What the two ends of an isolated burst can add or lose. They add up: a loop can hit the worst case always."""
        ends_s = sum(snapshot_error_s(self._snapshot_period_s(edge_s)) for edge_s in (self.start_s, self.end_s))
        ends_s += TIMING_ERROR_S
        # A burst that reads low also seems lower than it is, so the error is judged by the most that it can have been.
        seen_share = max(LEAST_SEEN_SHARE, 1 - ends_s / self.time_s)
        return ends_s * self.height_w(energy_j) / seen_share

    def blur_error_j(self) -> float:
        """What blurring at the two ends can move into or out of a window that lies among other work."""
        swings_w = []
        for t_s in (self.start_s, self.end_s):
            near_w = self.curve.between(t_s - 3 * self.smear_s, t_s + 3 * self.smear_s)
            swings_w.append(float(near_w.max() - near_w.min()) if len(near_w) > 1 else self.peak_w)
        return self.smear_s * math.hypot(*swings_w)

    def from_samples(self) -> Energy:
        energy_j = self.curve.integral_j(self.start_s, self.quiet_s) - self.trail_j(self.quiet_s)
        if energy_j <= 0:
            energy_j = self.curve.integral_j(self.start_s, self.end_s)
        if self.bracketed(True, self.quiet_s):
            # A poll shows one snapshot of several, so each end falls anywhere between two polls. The two add up.
            aliasing_j = min(self.smear_s, 0.1) * self.height_w(energy_j)
            ends_j = math.hypot(self.burst_error_j(energy_j), aliasing_j)
        else:
            ends_j = self.blur_error_j()
        unseen_j = self.unseen_s * float(self.curve.power_w.max())
        error_j = math.hypot(SAMPLES_ERROR * energy_j, ends_j, unseen_j)
        if self.time_s < self.smear_s:
            error_j = max(error_j, energy_j)
        return Energy(self.time_s, energy_j, error_j, PowerSource.BUFFER if self.curve.buffered else PowerSource.POLLED)


def _counter_alone(ends: Ends | None, time_s: float, sensor: Sensor) -> Energy:
    span_s = ends.last.times_s[-1] - ends.first.times_s[-1] if ends else 0.0
    if ends is None or span_s <= 0 or ends.last.energy_j <= ends.first.energy_j:
        return Energy(time_s, notes=["neither the energy counter nor the power sensor gave a usable reading"])
    energy_j = (ends.last.energy_j - ends.first.energy_j) / span_s * time_s
    outside_s = max(2 * sensor.counter_period_s, abs(span_s - time_s))
    error_j = energy_j * math.hypot(COUNTER_ERROR, outside_s / min(span_s, time_s))
    return Energy(
        time_s, energy_j, error_j, PowerSource.COUNTER, notes=["no power samples to check the counter against"]
    )


def _from_counter(window: _Window, ends: Ends, sampled: Energy) -> Energy:
    """The counter's figure, or `sampled` where the counter cannot be used."""
    first, last = ends
    counted_j = last.energy_j - first.energy_j
    spans = [(first_s, last_s) for first_s in first.times_s for last_s in last.times_s if last_s > first_s]
    if not spans:
        return sampled  # the window lies within one refresh
    if counted_j <= 0:
        sampled.notes.append(f"the energy counter {'was reset' if counted_j < 0 else 'is frozen'}")
        return sampled
    first_s, last_s = min(spans, key=lambda span: abs(window.curve.integral_j(*span) - counted_j))
    clean = first.precedes(window.start_s) or first_s <= window.start_s
    bracketed = window.bracketed(clean, last_s)
    if not bracketed and not window.unseen_s and last_s - first_s > 2 * window.time_s:
        return sampled  # most of what the counter saw is other work
    energy_j = counted_j - window.lead_j(first_s, clean) - window.trail_j(last_s)

    assert sampled.energy_j is not None and sampled.uncertainty_j is not None
    difference_j = abs(energy_j - sampled.energy_j)
    disagreement = difference_j > DISAGREEMENT * sampled.energy_j + sampled.uncertainty_j
    # A burst that falls between two samples is real; a counter far from the samples of a long window is not.
    seen_well = window.time_s > 10 * window.smear_s and window.unseen_s < window.time_s / 2
    if energy_j <= 0 or (disagreement and seen_well and not 0.5 < energy_j / sampled.energy_j < 2):
        sampled.disagreement = disagreement
        sampled.notes.append("the energy counter is implausible beside the power samples")
        return sampled

    ends_j = window.burst_error_j(energy_j) if bracketed else window.blur_error_j()
    error_j = math.hypot(COUNTER_ERROR * energy_j, ends_j, SAMPLES_ERROR * (counted_j - energy_j))
    if len(spans) > 1 and not window.curve.buffered:  # polls are too coarse to tell which refresh was read
        doubt_s = max(refresh.times_s[-1] - refresh.times_s[0] for refresh in ends)
        error_j = math.hypot(error_j, counted_j * doubt_s / (last_s - first_s))
    if disagreement:
        error_j = max(error_j, difference_j)
    source = PowerSource.COUNTER_BRACKET if bracketed else PowerSource.COUNTER_EDGES
    return Energy(window.time_s, energy_j, error_j, source, disagreement=disagreement)


def _allow_for_warming(energy: Energy, before_w: float | None) -> None:
    if before_w is None or energy.energy_j is None or energy.uncertainty_j is None:
        return
    above_j = max(0.0, energy.energy_j - before_w * energy.time_s)
    energy.uncertainty_j = math.hypot(energy.uncertainty_j, WARMING * math.exp(-energy.time_s / WARMING_S) * above_j)


def _add_idle_power(energy: Energy, window: _Window, trace: Trace, sensor: Sensor) -> None:
    lead = trace.states_between(window.start_s - _IDLE_LEAD_S, window.start_s)
    was_idle = window.before_w is not None and lead and all(state.utilization_pct == 0 for state in lead)
    energy.idle_power_w = window.before_w if was_idle else sensor.idle_w
    # A CUDA context that has closed since may have held the idle level up.
    if energy.above_idle_j is not None and energy.above_idle_j < -(energy.uncertainty_j or 0.0):
        energy.idle_power_w = None
        energy.notes.append("the board drew less than it had when idle, so the energy above idle is unknown")


def window_energy(trace: Trace, sensor: Sensor, start_s: float, end_s: float) -> Energy:
    if end_s <= start_s:
        return Energy(0.0, notes=["the window has no length"])
    curve = trace.curve(start_s, end_s)
    if curve is None:
        return _counter_alone(ends_of(trace, sensor, start_s, end_s, None), end_s - start_s, sensor)
    window = _Window(curve, sensor, start_s, end_s)
    energy = window.from_samples()
    if ends := ends_of(trace, sensor, start_s, end_s, None if window.after_w is None else window.quiet_s):
        energy = _from_counter(window, ends, energy)
    elif not sensor.has_counter:
        energy.notes.append(f"the energy counter is {sensor.counter}")
    _allow_for_warming(energy, window.before_w)
    _add_idle_power(energy, window, trace, sensor)
    if any(start_s <= stray_s <= end_s for stray_s in trace.strays_s):
        energy.notes.append("impossible power readings were left out")
    return energy


def _chains(windows: Sequence[Window], resting_s: float) -> list[list[Window]]:
    chains: list[list[Window]] = []
    for window in windows:
        if chains and 0 <= window[0] - chains[-1][-1][1] < resting_s:
            chains[-1].append(window)
        else:
            chains.append([window])
    return chains


def _chain_energy(trace: Trace, sensor: Sensor, chain: list[Window]) -> Energy:
    """The whole chain less its pauses. Taken singly, each window would mistake its neighbours for the level at rest."""
    start_s, end_s = chain[0][0], chain[-1][1]
    energy = window_energy(trace, sensor, start_s, end_s)
    pauses = [(before[1], after[0]) for before, after in pairwise(chain)]
    if not pauses:
        return energy
    whole_s = energy.time_s
    energy.time_s = sum(last_s - first_s for first_s, last_s in chain)
    if energy.energy_j is None or energy.uncertainty_j is None:
        return energy

    mean_w = energy.energy_j / whole_s
    pauses_j = mean_w * (whole_s - energy.time_s)
    blur_s = math.inf
    swing_w = mean_w - (energy.idle_power_w or 0.0)
    if curve := trace.curve(start_s, end_s):
        blur_s = sensor.smear_s(curve.buffered)
        delay_s = SENSOR_LAG_S if curve.buffered else blur_s / 2
        sampled_j = sum(curve.integral_j(first_s + delay_s, last_s + delay_s) for first_s, last_s in pauses)
        if sampled_j < energy.energy_j:
            pauses_j = sampled_j
        near_w = curve.between(start_s - 2 * blur_s, end_s + 2 * blur_s)
        swing_w = float(near_w.max(initial=mean_w) - near_w.min(initial=energy.idle_power_w or mean_w))
    # The samples cannot tell whether the GPU rested or worked within their blur of a pause's two ends.
    doubtful_s = sum(min(last_s - first_s, 2 * blur_s) for first_s, last_s in pauses)
    energy.energy_j -= pauses_j
    energy.uncertainty_j = math.hypot(energy.uncertainty_j, doubtful_s * swing_w)
    return energy


def series_energy(trace: Trace, sensor: Sensor, windows: Sequence[Window]) -> Energy:
    chains = _chains(windows, sensor.resting_s(sensor.buffer_period_s is not None))
    return combine([_chain_energy(trace, sensor, chain) for chain in chains])

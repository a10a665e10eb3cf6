"""Sampling one GPU cheaply: state and buffer at intervals, and the counter only at a window's ends."""

import bisect
import math
from collections.abc import Sequence

from orchestrator.clock import Clock
from orchestrator.gpu.device import Gpu
from orchestrator.meter.energy import Energy, refresh_of, series_energy
from orchestrator.meter.sensor import EDGE_SLACK_S, HUNT_STEP_S, Edge, Window, learn
from orchestrator.meter.trace import CounterReading, Trace

_EDGE_STALE_S = 60.0
"""After this long, the phase of a counter whose period is known exactly is learned again."""
_ROUGH_EDGE_STALE_S = 1.0
_EXACT_PERIOD_ERROR = 1e-3
_HUNT_LEAD_S = 0.015
_SAME_MOMENT_S = 0.002
_READ_ATTEMPTS = 2
"""A stray error or zero from the counter gets one more try."""
_CLEAR_OF_EDGE = 0.3
"""A read that is booked comes this share of a period after a refresh, so that it surely shows that refresh."""
_STATE_PERIOD_S = 0.1
_SHORTEST_STATE_PERIOD_S = 0.02
_SHORTEST_ASKED_PERIOD_S = 0.001
_DRAIN_PERIOD_S = 1.5
_SAMPLES_PER_DRAIN = 75
"""The buffer holds about 120."""
_EARLY_DRAIN_S = 0.05
"""A drain may come this much early, to share a wake-up."""
_QUIET_SEEN_S = 0.05
"""The buffer needs this long to show the level after a burst."""
_LONG_WINDOW_S = 5.0
_LONG_WINDOW_PERIOD_S = 0.3
"""Waking up is most of what sampling costs. Well into a window, the buffer has the power and the state can be rarer."""


class Sampler:
    def __init__(self, gpu: Gpu, clock: Clock, period_s: float | None = None) -> None:
        self.gpu = gpu
        self._clock = clock
        self._highest_w = gpu.info.highest_plausible_w
        self.trace = Trace()
        self.sensor, self.trace.edge, buffered = learn(gpu, clock)
        spacing_s = self.sensor.buffer_period_s
        if spacing_s:
            self._add_power(buffered)
        polling_s = min(_STATE_PERIOD_S, max(_SHORTEST_STATE_PERIOD_S, self.sensor.power_period_s))
        if period_s is not None:
            self.period_s = max(_SHORTEST_ASKED_PERIOD_S, period_s)
        else:
            self.period_s = _STATE_PERIOD_S if spacing_s else polling_s
        self._later_period_s = _LONG_WINDOW_PERIOD_S if spacing_s and period_s is None else self.period_s
        self._drain_period_s = min(_DRAIN_PERIOD_S, _SAMPLES_PER_DRAIN * spacing_s) if spacing_s else math.inf
        self._state_due_s = self._marked_s = clock.now()
        self._drain_due_s = clock.now() + self._drain_period_s
        self._reads_due_s: list[float] = []
        self._hunt_due_s = self._hunt_until_s = math.inf
        self._hunted: CounterReading | None = None

    def poll(self) -> float:
        """Take whatever readings are due, and return when the next is."""
        now_s = self._clock.now()
        if now_s >= self._state_due_s:
            self._add_state()
            period_s = self.period_s if now_s < self._marked_s + _LONG_WINDOW_S else self._later_period_s
            self._state_due_s = max(self._state_due_s + period_s, now_s + period_s / 2)
        if now_s >= self._drain_due_s - _EARLY_DRAIN_S:
            self.drain()
        if self._reads_due_s and now_s >= self._reads_due_s[0]:
            self._reads_due_s = [due_s for due_s in self._reads_due_s if due_s > now_s]
            self._read()
            if not self.sensor.buffer_period_s:
                self._add_state()  # the level after a burst, which the next regular poll would give too late
        if now_s >= self._hunt_due_s:
            self._hunt()
        return min(self._state_due_s, self._drain_due_s, self._hunt_due_s, *self._reads_due_s[:1])

    def _add_state(self) -> None:
        state = self.gpu.state()
        if state.power_w is not None and state.power_w > self._highest_w:
            self.trace.strays_s.append(state.t_s)
            state = state._replace(power_w=None)
        self.trace.add_state(state)

    def _add_power(self, samples: list[tuple[float, float]]) -> None:
        self.trace.strays_s.extend(t_s for t_s, power_w in samples if power_w > self._highest_w)
        self.trace.add_power([(t_s, power_w) for t_s, power_w in samples if power_w <= self._highest_w])

    def drain(self) -> None:
        if self.sensor.buffer_period_s:
            self._add_power(self.gpu.drain())
        self._drain_due_s = self._clock.now() + self._drain_period_s

    def _read(self) -> CounterReading | None:
        if not self.sensor.has_counter:
            return None
        for _ in range(_READ_ATTEMPTS):
            before_s = self._clock.now()
            energy_j = self.gpu.energy_j()
            after_s = self._clock.now()
            if energy_j is not None:
                self.trace.readings.append(CounterReading((before_s + after_s) / 2, (after_s - before_s) / 2, energy_j))
                return self.trace.readings[-1]
        return None

    def _hunt(self) -> None:
        """Read the counter until it steps, to learn the refresh's phase again."""
        last = self._hunted
        reading = self._hunted = self._read()
        self._hunt_due_s = self._clock.now() + HUNT_STEP_S / 3
        if last and reading and reading.energy_j > last.energy_j and (known := self.trace.edge):
            low_s, high_s = last.t_s - last.error_s, reading.t_s + reading.error_s
            found = Edge((low_s + high_s) / 2, (high_s - low_s) / 2)
            doubt_s = known.error_s + (found.t_s - known.t_s) * self.sensor.period_error
            if found.error_s < min(self.sensor.counter_period_s / 4, doubt_s + EDGE_SLACK_S):
                self.trace.edge = found
                self._hunt_due_s = math.inf
        if self._clock.now() > self._hunt_until_s:
            self._hunt_due_s = math.inf

    def _edge_after(self, t_s: float) -> float:
        edge, period_s = self.trace.edge, self.sensor.counter_period_s
        return edge.t_s + math.ceil((t_s - edge.t_s) / period_s) * period_s if edge else t_s

    def _book_read(self, after_s: float) -> float:
        """Book a read of the first refresh after a time, and return when it is due."""
        due_s = self._edge_after(after_s) + _CLEAR_OF_EDGE * self.sensor.counter_period_s
        position = bisect.bisect_left(self._reads_due_s, due_s - _SAME_MOMENT_S)
        if position == len(self._reads_due_s) or self._reads_due_s[position] > due_s + _SAME_MOMENT_S:
            self._reads_due_s.insert(position, due_s)
        return self._reads_due_s[position]

    def mark(self) -> None:
        """Read the counter, because a window starts or ends about now. One read per refresh is enough."""
        now_s = self._clock.now()
        self._marked_s = now_s
        self._state_due_s = min(self._state_due_s, now_s + self.period_s)
        if not self._read_lately(now_s) and (reading := self._read()):
            times_s = refresh_of(reading, self.trace, self.sensor).times_s
            # Close to a refresh, it may show that one or the one before. With no buffer, a second read must tell.
            if len(times_s) > 1 and not self.sensor.buffer_period_s:
                self._book_read(times_s[-1] - _SAME_MOMENT_S)
        self._hunt_if_stale(now_s)

    def _read_lately(self, now_s: float) -> bool:
        if not self.trace.readings:
            return False
        if self.trace.edge is None:
            return self.trace.readings[-1].t_s >= now_s - _SAME_MOMENT_S
        latest_refresh_s = self._edge_after(now_s) - self.sensor.counter_period_s
        return self.trace.readings[-1].t_s >= latest_refresh_s + _CLEAR_OF_EDGE / 2 * self.sensor.counter_period_s

    def _hunt_if_stale(self, now_s: float) -> None:
        stale_s = _EDGE_STALE_S if self.sensor.period_error < _EXACT_PERIOD_ERROR else _ROUGH_EDGE_STALE_S
        if self.trace.edge and now_s - self.trace.edge.t_s > stale_s and self._hunt_due_s == math.inf:
            self._hunted = None
            self._hunt_due_s = max(now_s, self._edge_after(now_s + _HUNT_LEAD_S) - _HUNT_LEAD_S)
            self._hunt_until_s = self._hunt_due_s + 1.5 * self.sensor.counter_period_s

    def close_after(self, end_s: float) -> float:
        """Book a read of the first refresh after the sensor has gone quiet. Returns when the energy can be known."""
        quiet_s = end_s + self.sensor.tail_s(bool(self.sensor.buffer_period_s))
        return max(self._book_read(quiet_s), quiet_s + _QUIET_SEEN_S) + _SAME_MOMENT_S / 2

    def energy(self, windows: Sequence[Window]) -> Energy:
        return series_energy(self.trace, self.sensor, windows)

"""Sampling one GPU cheaply: state and buffer at intervals, and the counter only at a window's ends."""

import math

from orchestrator.clock import Clock
from orchestrator.gpu.device import Gpu
from orchestrator.meter.energy import Energy, window_energy
from orchestrator.meter.sensor import HUNT_STEP_S, Edge, learn
from orchestrator.meter.trace import Reading, Trace

_EDGE_STALE_S = 60.0
_LONG_WINDOW_S, _LONG_WINDOW_PERIOD_S = 5.0, 0.3
"""Waking up is most of what sampling costs. Well into a window, the buffer has the power and the state can be rarer."""


class Sampler:
    def __init__(self, gpu: Gpu, clock: Clock, period_s: float | None = None) -> None:
        self.gpu, self._clock = gpu, clock
        self.trace = Trace()
        self.sensor, self.trace.edge, buffered = learn(gpu, clock)
        spacing_s = self.sensor.buffer_period_s
        if spacing_s:
            self.trace.add_power(buffered)
        self.period_s = period_s or (0.1 if spacing_s else min(0.1, max(0.02, self.sensor.power_period_s)))
        self._later_period_s = _LONG_WINDOW_PERIOD_S if spacing_s and not period_s else self.period_s
        # The buffer holds about 120 samples.
        self._drain_period_s = min(1.5, 75 * spacing_s) if spacing_s else math.inf
        self._state_due_s = self._marked_s = clock.now()
        self._drain_due_s = clock.now() + self._drain_period_s
        self._reads_due_s: list[float] = []
        self._hunt_due_s = self._hunt_until_s = math.inf
        self._hunted: Reading | None = None

    def poll(self) -> float:
        """Take whatever readings are due, and return when the next is."""
        now_s = self._clock.now()
        if now_s >= self._state_due_s:
            self.trace.add_state(self.gpu.state())
            period_s = self.period_s if now_s < self._marked_s + _LONG_WINDOW_S else self._later_period_s
            self._state_due_s = max(self._state_due_s + period_s, now_s + period_s / 2)
        if now_s >= self._drain_due_s - 0.05:  # a little early, to share a wake-up
            self.drain()
        if self._reads_due_s and now_s >= self._reads_due_s[0]:
            self._reads_due_s = [due_s for due_s in self._reads_due_s if due_s > now_s]
            self._read()
        if now_s >= self._hunt_due_s:
            self._hunt()
        return min(self._state_due_s, self._drain_due_s, self._hunt_due_s, *self._reads_due_s[:1])

    def drain(self) -> None:
        if self.sensor.buffer_period_s:
            self.trace.add_power(self.gpu.drain())
        self._drain_due_s = self._clock.now() + self._drain_period_s

    def _read(self) -> Reading | None:
        for _ in range(2 * self.sensor.has_counter):  # a stray error or zero gets one more try
            before_s = self._clock.now()
            energy_j = self.gpu.energy_j()
            after_s = self._clock.now()
            if energy_j is not None:
                self.trace.readings.append(Reading((before_s + after_s) / 2, (after_s - before_s) / 2, energy_j))
                return self.trace.readings[-1]
        return None

    def _hunt(self) -> None:
        """Read the counter until it steps, to learn the refresh's phase again."""
        last, reading = self._hunted, self._read()
        self._hunted, self._hunt_due_s = reading, self._clock.now() + HUNT_STEP_S / 3
        if last and reading and reading.energy_j > last.energy_j:
            low_s, high_s = last.t_s - last.error_s, reading.t_s + reading.error_s
            if high_s - low_s < self.sensor.counter_period_s / 2:
                self.trace.edge = Edge((low_s + high_s) / 2, (high_s - low_s) / 2)
                self._hunt_due_s = math.inf
        if self._clock.now() > self._hunt_until_s:
            self._hunt_due_s = math.inf

    def _edge_after(self, t_s: float) -> float:
        edge, period_s = self.trace.edge, self.sensor.counter_period_s
        return edge.t_s + math.ceil((t_s - edge.t_s) / period_s) * period_s if edge else t_s

    def mark(self) -> None:
        """Read the counter, because a window starts or ends about now. One read per refresh is enough."""
        now_s, period_s, edge = self._clock.now(), self.sensor.counter_period_s, self.trace.edge
        self._marked_s, self._state_due_s = now_s, min(self._state_due_s, now_s + self.period_s)
        last = self.trace.readings[-1] if self.trace.readings else None
        fresh_from_s = self._edge_after(now_s) - 0.85 * period_s if edge else now_s - 0.002
        if last is None or last.t_s < fresh_from_s:
            self._read()
        stale_s = _EDGE_STALE_S if self.sensor.period_error < 1e-3 else 1.0
        if edge and now_s - edge.t_s > stale_s and self._hunt_due_s == math.inf:
            self._hunted, self._hunt_due_s = None, max(now_s, self._edge_after(now_s + 0.015) - 0.015)
            self._hunt_until_s = self._hunt_due_s + 1.5 * period_s

    def close_after(self, end_s: float) -> float:
        """Book a read of the first refresh after the sensor has gone quiet. Returns when the figures will be ready."""
        quiet_s = end_s + self.sensor.tail_s(bool(self.sensor.buffer_period_s))
        due_s = self._edge_after(quiet_s) + 0.3 * self.sensor.counter_period_s
        if not self._reads_due_s or due_s > self._reads_due_s[-1] + 0.002:
            self._reads_due_s.append(due_s)
        return max(due_s, quiet_s + 0.05) + 0.001

    def energy(self, start_s: float, end_s: float) -> Energy:
        return window_energy(self.trace, self.sensor, start_s, end_s)

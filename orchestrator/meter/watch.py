"""Watching a GPU cheaply for as long as a job runs: its readings, and running sums of its energy.

`exec`, the holder, the tuner and the live page all watch this way. `Meter` is for exact windows.
"""

import contextlib
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from orchestrator.gpu.device import Gpu, GpuError, GpuState
from orchestrator.records import Sum

COUNTER_PERIOD_S = 10.0
"""A reading of the counter costs 3 to 4 ms, so between questions it is read only this often."""
CHECK_PERIOD_S = 1.0
"""How often the power is sampled beside a counter, which may restart, or cover a module's CPU too."""
AGREEMENT = 1.2
POLLED_AGREEMENT = 1.6
"""The ratios within which the counter agrees with the driver's buffer, and with one reading a second."""
SHORTEST_CHECK_S = 1.9
POWER_PERIOD_S = 0.1
LONGEST_POWER_GAP_S = 2.4
"""The driver's buffer holds this much. After a longer silence, as after Ctrl-Z, only the counter knows."""
REFRESH_S = 0.1
"""The counter moves in steps this far apart, so over a short time it may seem to show too high a power."""
FEWEST_STEPS = 3
"""Over fewer of those steps, the power says more about the energy than the counter, which may not have moved at all."""


def used_since(now: Sum, earlier: Sum) -> Sum:
    step = now.plus(earlier, -1)
    if step.metered_s < FEWEST_STEPS * REFRESH_S and now.power_w is not None and earlier.power_w is not None:
        return replace(step, energy_j=step.metered_s * (now.power_w + earlier.power_w) / 2)
    return step


class Stretch(NamedTuple):
    """What a GPU did between two samples."""

    states: list[GpuState]
    energy_j: float | None


class GpuWatch:
    def __init__(self, gpu: Gpu, counter_period_s: float = COUNTER_PERIOD_S) -> None:
        self._gpu, self._highest_w, self._counter_period_s = gpu, gpu.info.highest_plausible_w, counter_period_s
        self.sum = Sum(from_counter=gpu.energy_j() is not None)
        self.period_s = CHECK_PERIOD_S if self.sum.from_counter else POWER_PERIOD_S
        self._states: list[GpuState] = []
        self._sampled_at_s = -math.inf
        self._last_known: tuple[float, float | None] = (-math.inf, None)
        """Up to when the samples account for the energy, and the watts then."""
        self._counted: tuple[float, float] | None = None
        """The time of the counter's last good reading, and its joules."""
        self._sampled = Sum()
        """Since the counter was last read."""
        self._agreement, self._counts_more_than_the_gpu = AGREEMENT, False

    @property
    def so_far(self) -> Sum:
        """With the samples since the counter was last read."""
        return self.sum.plus(self._sampled)

    def poll(self) -> GpuState:
        """Take a reading for the next `sample`. It raises GpuError."""
        self._states.append(self._gpu.state())
        return self._states[-1]

    def _plausible(self, powers_w: Iterable[float | None]) -> list[float]:
        return [power_w for power_w in powers_w if power_w and power_w <= self._highest_w]

    def _sampled_power_w(self, states: list[GpuState], last_w: float | None, elapsed_s: float) -> float | None:
        """The mean of the driver's buffer, or where that has too few samples, of our own readings."""
        buffered_w = self._plausible(power_w for _, power_w in self._gpu.drain())
        if elapsed_s > LONGEST_POWER_GAP_S:
            return None
        if len(buffered_w) >= FEWEST_STEPS:
            return sum(buffered_w) / len(buffered_w)
        polled_w = self._plausible(state.power_w for state in states)
        if polled_w and elapsed_s > FEWEST_STEPS * REFRESH_S:
            self._agreement = POLLED_AGREEMENT
        if len(polled_w) == 1 and last_w:
            polled_w.append(last_w)
        return sum(polled_w) / len(polled_w) if polled_w else None

    def sample(self, now_s: float) -> Stretch:
        """The time since the last sample, without the counter. It raises GpuError."""
        self.sum.power_w = None
        self.poll()
        states, self._states = self._states, []
        self.sum.power_w = next(iter(self._plausible([states[-1].power_w])), None)
        began_s, self._sampled_at_s = self._sampled_at_s, now_s
        known_s, last_w = self._last_known
        power_w = self._sampled_power_w(states, last_w, elapsed_s := now_s - known_s)
        if power_w is not None or self.sum.power_w is not None:  # or else the next sample bridges a stray reading
            self._last_known = (now_s, self.sum.power_w)
        if power_w is None:
            return Stretch(states, None)
        self._sampled = self._sampled.plus(Sum(power_w * elapsed_s, elapsed_s))
        if all(state.utilization_pct == 0 for state in states):
            self.sum.idle_j += (self.sum.power_w or power_w) * elapsed_s
            self.sum.idle_s += elapsed_s
        return Stretch(states, power_w * (now_s - began_s))

    def _step(self, step_j: float, elapsed_s: float) -> Sum:
        """The counter's step, or the samples where it cannot be the GPU's energy."""
        sampled = self._sampled
        if not 0 <= step_j <= self._highest_w * (elapsed_s + REFRESH_S):
            return sampled
        if sampled.metered_s >= max(SHORTEST_CHECK_S, 0.9 * elapsed_s):
            ratio = step_j / elapsed_s / (sampled.energy_j / sampled.metered_s)
            self._counts_more_than_the_gpu = ratio > self._agreement
            if ratio < 1 / self._agreement:
                return sampled
        return sampled if self._counts_more_than_the_gpu else Sum(step_j, elapsed_s)

    def count(self, now_s: float) -> None:
        """Check the samples against the counter, which also makes up for any time that they missed."""
        step = self._sampled
        if self.sum.from_counter:
            counter_j = None
            with contextlib.suppress(GpuError):
                counter_j = self._gpu.energy_j()
            if counter_j is None:
                return
            last, self._counted = self._counted, (now_s, counter_j)
            step = step if last is None else self._step(counter_j - last[1], now_s - last[0])
        self.sum, self._sampled = self.sum.plus(step), Sum()

    def is_due_to_count(self, now_s: float) -> bool:
        return self._counted is None or now_s - self._counted[0] >= self._counter_period_s

    def read(self, now_s: float) -> None:
        """Bring `sum` up to now."""
        with contextlib.suppress(GpuError):
            self.sample(now_s)
        self.count(now_s)

    def look(self, now_s: float) -> None:
        """Take what readings are due. Call it at least every `period_s`."""
        if self.is_due_to_count(now_s):
            self.read(now_s)
        elif now_s - self._sampled_at_s >= 0.9 * self.period_s:
            with contextlib.suppress(GpuError):
                self.sample(now_s)

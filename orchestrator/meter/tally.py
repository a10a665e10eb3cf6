"""The energy of a job that may run for weeks: running sums, on a thread of their own.

A driver that hangs so costs the figures, and never keeps the lease from being given back.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from statistics import fmean

from orchestrator.errors import SweepctlError
from orchestrator.gpu.backend import backend_for
from orchestrator.gpu.device import Gpu, GpuError
from orchestrator.meter.sensor import highest_plausible_w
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
LONGEST_POWER_GAP_S = 2.0
"""Power is not integrated across a longer silence."""
REFRESH_S = 0.1
"""The counter moves in steps this far apart, so over a short time it may seem to show too high a power."""
FEWEST_STEPS = 3
"""Over fewer of those steps, the power says more about the energy than the counter, which may not have moved at all."""


def used_since(now: Sum, earlier: Sum) -> Sum:
    step = now.plus(earlier, -1)
    if step.metered_s < FEWEST_STEPS * REFRESH_S and now.power_w is not None and earlier.power_w is not None:
        return replace(step, energy_j=step.metered_s * (now.power_w + earlier.power_w) / 2)
    return step


class Accumulator:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._highest_w = gpu, highest_plausible_w(gpu.info)
        self.sum = Sum(from_counter=gpu.energy_j() is not None)
        self.period_s = CHECK_PERIOD_S if self.sum.from_counter else POWER_PERIOD_S
        self._polled: tuple[float, float] | None = None
        self._counted: tuple[float, float] | None = None
        """The times of the last good readings, with their watts and joules."""
        self._sampled = Sum()
        """Since the counter was last read."""
        self._agreement, self._counts_more_than_the_gpu = AGREEMENT, False

    @property
    def so_far(self) -> Sum:
        """With the samples since the counter was last read."""
        return self.sum.plus(self._sampled)

    def _poll(self, now_s: float) -> None:
        try:
            state, buffered = self._gpu.state(), self._gpu.drain()
        except GpuError:
            self.sum.power_w = None
            return
        power_w = self.sum.power_w = state.power_w if state.power_w and state.power_w <= self._highest_w else None
        if power_w is None:
            return
        last, self._polled = self._polled, (now_s, power_w)
        if last is None or (elapsed_s := now_s - last[0]) > LONGEST_POWER_GAP_S:
            return
        buffered_w = [one_w for _, one_w in buffered if one_w <= self._highest_w]
        if len(buffered_w) < FEWEST_STEPS:
            buffered_w = [power_w, last[1]]
            self._agreement = POLLED_AGREEMENT if elapsed_s > FEWEST_STEPS * REFRESH_S else self._agreement
        step_j, idle = fmean(buffered_w) * elapsed_s, state.utilization_pct == 0
        self._sampled = self._sampled.plus(Sum(step_j, elapsed_s))
        if idle:
            self.sum.idle_j += power_w * elapsed_s
            self.sum.idle_s += elapsed_s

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

    def read(self, now_s: float) -> None:
        self._poll(now_s)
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

    def look(self, now_s: float) -> None:
        """Take what readings are due. Call it at least every `period_s`."""
        if self._counted is None or now_s - self._counted[0] >= COUNTER_PERIOD_S:
            self.read(now_s)
        elif self._polled is None or now_s - self._polled[0] >= 0.9 * self.period_s:
            self._poll(now_s)


class Tally:
    """It opens the GPUs without waiting for them."""

    def __init__(self, uuids: Sequence[str]) -> None:
        self._questions: queue.SimpleQueue[Future[list[Sum] | None]] = queue.SimpleQueue()
        threading.Thread(target=self._serve, args=[uuids], name="sweepctl-tally", daemon=True).start()

    def read(self, patience_s: float) -> list[Sum] | None:
        """Each GPU's sums as of now, or None if they do not come in time."""
        answer: Future[list[Sum] | None] = Future()
        self._questions.put(answer)
        try:
            return answer.result(patience_s)
        except TimeoutError:
            return None

    def _serve(self, uuids: Sequence[str]) -> None:
        accumulators = []
        with contextlib.suppress(SweepctlError):
            accumulators = [Accumulator(gpu) for gpu in backend_for().open(uuids, with_clocks=False)]
        period_s = min((accumulator.period_s for accumulator in accumulators), default=None)
        while True:
            answer = None
            with contextlib.suppress(queue.Empty):
                answer = self._questions.get(timeout=period_s)
            for accumulator in accumulators:
                (accumulator.read if answer else accumulator.look)(time.monotonic())
            if answer:
                answer.set_result([replace(accumulator.sum) for accumulator in accumulators] or None)

"""The energy of a job that may run for weeks: running sums, on a thread of their own.

A driver that hangs so costs the figures, and never keeps the lease from being given back.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from orchestrator.errors import SweepctlError
from orchestrator.gpu.backend import backend_for
from orchestrator.gpu.device import Gpu, GpuError
from orchestrator.meter.sensor import highest_plausible_w

COUNTER_PERIOD_S = 10.0
"""A reading of the counter costs 3 to 4 ms. It is read between questions only so that a driver reload loses little."""
POWER_PERIOD_S = 0.1
LONGEST_POWER_GAP_S = 2.0
"""Power is not integrated across a longer silence."""
REFRESH_S = 0.1
"""The counter moves in steps this far apart, so over a short time it may seem to show too high a power."""
FEWEST_STEPS = 3
"""Over fewer of those steps, the power says more about the energy than the counter, which may not have moved at all."""


@dataclass
class Sum:
    """One GPU's energy, and how much of the time that covers."""

    energy_j: float = 0.0
    metered_s: float = 0.0
    from_counter: bool = True
    power_w: float | None = None
    """At the last reading."""

    def since(self, earlier: "Sum") -> "Sum":
        energy_j, metered_s = self.energy_j - earlier.energy_j, self.metered_s - earlier.metered_s
        if metered_s < FEWEST_STEPS * REFRESH_S and self.power_w is not None and earlier.power_w is not None:
            energy_j = metered_s * (self.power_w + earlier.power_w) / 2
        return replace(self, energy_j=energy_j, metered_s=metered_s)


class Accumulator:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._highest_w = gpu, highest_plausible_w(gpu.info)
        self.sum = Sum(from_counter=gpu.energy_j() is not None)
        self.period_s = COUNTER_PERIOD_S if self.sum.from_counter else POWER_PERIOD_S
        self._last: tuple[float, float] | None = None
        """The time of the last good reading, and its joules or watts."""

    def _step_j(self, value: float, last_value: float, elapsed_s: float) -> float | None:
        if not self.sum.from_counter:
            return (value + last_value) / 2 * elapsed_s if elapsed_s <= LONGEST_POWER_GAP_S else None
        step_j = value - last_value
        return step_j if 0 <= step_j <= self._highest_w * (elapsed_s + REFRESH_S) else None

    def _power_w(self) -> float | None:
        try:
            power_w = self._gpu.state().power_w
        except GpuError:
            return None
        return power_w if power_w is not None and power_w <= self._highest_w else None

    def _counter_j(self) -> float | None:
        try:
            return self._gpu.energy_j()
        except GpuError:
            return None

    def read(self, now_s: float) -> None:
        self.sum.power_w = self._power_w()
        value = self._counter_j() if self.sum.from_counter else self.sum.power_w
        if value is None:
            return
        if self._last is not None:
            last_s, last_value = self._last
            if (step_j := self._step_j(value, last_value, now_s - last_s)) is not None:
                self.sum.energy_j += step_j
                self.sum.metered_s += now_s - last_s
        self._last = now_s, value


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
            accumulators = [Accumulator(gpu) for gpu in backend_for().open(uuids)]
        period_s = min((accumulator.period_s for accumulator in accumulators), default=None)
        while True:
            answer = None
            with contextlib.suppress(queue.Empty):
                answer = self._questions.get(timeout=period_s)
            for accumulator in accumulators:
                accumulator.read(time.monotonic())
            if answer:
                answer.set_result([replace(accumulator.sum) for accumulator in accumulators] or None)

"""A family of plausible GPUs and workloads: the prior from which adaptive search starts.

Time is a fixed part, a part that follows 1/f, and a part bound by whichever of cores and memory is slower. Power is
static, plus f·V² with a voltage that rises above a knee, plus memory traffic. A cap lowers the clock until power fits.
"""

from typing import NamedTuple

import numpy as np

CURVES = 2000
TIME_SPLIT = (0.5, 0.8, 0.8)
"""Dirichlet weights of the three parts of time. Below 1, they favour jobs that one part dominates."""
RIDGE = (0.25, 1.1)
"""The share of the top clock below which the cores, and not memory, hold a job back."""
RIDGE_SHARPNESS = 8.0
"""The exponent of the soft maximum that rounds off that corner."""
KNEE = (0.5, 0.9)
"""The share of the top clock above which voltage rises."""
VOLTAGE_SLOPE = (0.3, 2.0)
"""Its rise there, as a share of the lowest voltage, for a rise of the whole top clock."""
STATIC_POWER = (0.12, 0.55)
TRAFFIC_POWER = (0.0, 0.3)
"""Both are shares of the draw at the top clocks."""
MEMORY_STATIC = (0.1, 0.6)
"""The share of static power that follows the memory clock."""
DEMAND = (0.5, 1.5)
"""The draw at the top clocks, as a share of the limit. A GEMM on an H100 wants well over it."""
CAPPED_CLOCK = (0.1, 1.01)
BISECTIONS = 9
"""Within CAPPED_CLOCK, these find the clock that meets a cap to 0.2% of the top."""


class Shares(NamedTuple):
    """For each candidate, the inputs of the model as shares of their top values."""

    core: np.ndarray
    memory: np.ndarray
    cap: np.ndarray


class CurveFamily:
    def __init__(self) -> None:
        rng = np.random.default_rng(0)

        def between(low: float, high: float) -> np.ndarray:
            return rng.uniform(low, high, (CURVES, 1))

        self._fixed, self._scaling, self._roofline = rng.dirichlet(TIME_SPLIT, CURVES).T[:, :, None]
        self._ridge = between(*RIDGE)
        self._knee = between(*KNEE)
        self._slope = between(*VOLTAGE_SLOPE)
        self._static = between(*STATIC_POWER)
        self._traffic = between(*TRAFFIC_POWER)
        self._memory_static = between(*MEMORY_STATIC)
        self._demand = between(*DEMAND)

    def _time(self, core: np.ndarray, memory: np.ndarray) -> np.ndarray:
        slower = ((self._ridge / core) ** RIDGE_SHARPNESS + memory**-RIDGE_SHARPNESS) ** (1 / RIDGE_SHARPNESS)
        return self._fixed + self._scaling / core + self._roofline * slower

    def _power(self, core: np.ndarray, memory: np.ndarray) -> np.ndarray:
        """As a share of the draw at the top clocks."""
        one = np.ones(1)
        voltage = (1 + self._slope * np.maximum(0, core - self._knee)) / (1 + self._slope * (1 - self._knee))
        pace = self._time(one, one) / self._time(core, memory)
        busy = self._time(core, one) / self._time(core, memory)
        static = self._static * (1 - self._memory_static * (1 - memory))
        return static + self._traffic * pace + (1 - self._static - self._traffic) * core * voltage**2 * np.sqrt(busy)

    def _highest_clock(self, memory: float, cap: float) -> np.ndarray:
        """Bisect for the clock at which each curve meets the cap."""
        low, high = (np.full((CURVES, 1), end) for end in CAPPED_CLOCK)
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            fits = self._demand * self._power(middle, np.array([memory])) <= cap
            low, high = np.where(fits, middle, low), np.where(fits, high, middle)
        return high

    def curves(self, shares: Shares) -> tuple[np.ndarray, np.ndarray]:
        """Log energy and log time of every curve at every candidate."""
        pairs, which = np.unique(np.column_stack([shares.memory, shares.cap]), axis=0, return_inverse=True)
        ceilings = np.hstack([self._highest_clock(memory, cap) for memory, cap in pairs])
        core = np.minimum(shares.core, ceilings[:, which.ravel()])
        log_time = np.log(self._time(core, shares.memory))
        return log_time + np.log(self._power(core, shares.memory)), log_time

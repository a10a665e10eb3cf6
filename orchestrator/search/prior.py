"""A family of plausible GPUs and workloads: the prior from which adaptive search starts.

Time is a fixed part, a part that follows 1/f, and a part bound by whichever of cores and memory is slower. Power is
static, plus f·V² with a voltage that rises above a knee, plus memory traffic. A cap lowers the clock until power fits.
"""

import numpy as np

CURVES = 2000


class Family:
    def __init__(self) -> None:
        rng = np.random.default_rng(0)

        def between(low: float, high: float) -> np.ndarray:
            return rng.uniform(low, high, (CURVES, 1))

        self._fixed, self._scaling, self._roofline = rng.dirichlet((0.5, 0.8, 0.8), CURVES).T[:, :, None]
        self._ridge = between(0.25, 1.1)
        self._knee, self._slope = between(0.5, 0.9), between(0.3, 2.0)
        self._static, self._traffic = between(0.12, 0.55), between(0, 0.3)
        self._memory_static = between(0.1, 0.6)
        self._demand = between(0.5, 1.5)  # as a share of the limit; a GEMM on an H100 wants well over it

    def _time(self, core: np.ndarray, memory: np.ndarray) -> np.ndarray:
        slower = ((self._ridge / core) ** 8 + memory**-8.0) ** (1 / 8)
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
        low, high = np.full((CURVES, 1), 0.1), np.full((CURVES, 1), 1.01)
        for _ in range(9):
            middle = (low + high) / 2
            fits = self._demand * self._power(middle, np.array([memory])) <= cap
            low, high = np.where(fits, middle, low), np.where(fits, high, middle)
        return high

    def curves(self, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Log energy and log time of every curve at settings given as (core, memory, cap) shares of the top."""
        pairs, which = np.unique(shares[:, 1:], axis=0, return_inverse=True)
        ceilings = np.hstack([self._highest_clock(memory, cap) for memory, cap in pairs])
        core, memory = np.minimum(shares[:, 0], ceilings[:, which.ravel()]), shares[:, 1]
        log_time = np.log(self._time(core, memory))
        return log_time + np.log(self._power(core, memory)), log_time

"""Allowing for work that changes too slowly to look like another phase. A belief tells only of the present work."""

import math
from typing import TYPE_CHECKING, NamedTuple, Self

from orchestrator.tuning.rounds import Round

if TYPE_CHECKING:
    import numpy as np

    from orchestrator.tuning.belief import Belief, Residual

HISTORY_AFTER_S = 60.0
"""Earlier comparisons are at levels too shallow to say much of the deep ones."""


class Stay(NamedTuple):
    """The time at a level after its comparison, with the logs of time and energy that this measured."""

    level: int
    log_time: float
    log_energy: float
    time_s: float = 0.0
    energy_j: float = 0.0

    @classmethod
    def at(cls, level: int, belief: "Belief", slowed: "Residual", drawn: "Residual") -> Self:
        """As the latest comparison has it, whichever level that was at."""
        log_time, log_power = float(belief.time.mean[level]) + slowed.mean, float(belief.power.mean[level]) + drawn.mean
        return cls(level, log_time, log_power if belief.server else log_power + log_time)

    def lasting(self, round_: Round) -> Self:
        spent = round_.spent
        share = max(0.0, 1 - 2 * round_.design.slice_s / spent.time_s) if spent.time_s else 0.0
        return self._replace(time_s=share * spent.time_s, energy_j=share * spent.energy_j)

    def correction(self, end: "Stay") -> tuple[float, float]:
        """The seconds lost and joules saved to add, so that it counts at the mean of its start and its end."""
        return (
            self.time_s * math.exp(-self.log_time) * (end.log_time - self.log_time) / 2,
            self.energy_j * math.exp(-self.log_energy) * (self.log_energy - end.log_energy) / 2,
        )


class PastSlowdown:
    """The log of the most that each level would have slowed a phase, on average over its working time so far."""

    def __init__(self) -> None:
        self._sum: np.ndarray | float = 0.0
        self._latest: np.ndarray | None = None
        self._from_s = self._until_s = 0.0

    def add(self, working_s: float, belief: "Belief", level: int, slowed: float | None) -> None:
        """A shallower level slows the work less than in proportion, and a deeper one by no more than the bound adds."""
        most = belief.bound.mean.copy()
        if working_s < HISTORY_AFTER_S or most[level] <= 0:
            return
        if slowed is not None:
            most = slowed * (most / most[level]).clip(max=1) + (most - most[level]).clip(min=0)
        if self._latest is None:
            self._from_s = working_s
        else:
            self._sum = self._sum + (working_s - self._until_s) * (self._latest + most) / 2
        self._latest, self._until_s = most, working_s

    def mean(self, working_s: float) -> "np.ndarray | None":
        if self._latest is None or working_s <= self._from_s:
            return None
        return (self._sum + (working_s - self._until_s) * self._latest) / (working_s - self._from_s)

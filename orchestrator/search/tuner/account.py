"""The time lost and the energy saved against the baseline, and how well both are known."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

Z_95 = NormalDist().inv_cdf(0.975)
GUESSED_FREEDOM = 2.0
"""The degrees of freedom of the noise that is guessed before any comparison has left a residual."""


class Estimate(NamedTuple):
    value: float = 0.0
    variance: float = 0.0
    systematic: float = 0.0
    """A standard error that repeats from one comparison to the next, and so does not average out."""
    believed: float = 0.0
    """That of time which no comparison measured. The prior may be wrong about every phase alike, so it adds up too."""

    def plus(self, other: "Estimate") -> "Estimate":
        return Estimate(*(own + more for own, more in zip(self, other, strict=True)))

    def times(self, factor: float) -> "Estimate":
        value, variance, systematic, believed = self
        return Estimate(value * factor, variance * factor**2, systematic * factor, believed * factor)


@dataclass(frozen=True)
class Entry:
    lost_s: Estimate = Estimate()
    saved_j: Estimate = Estimate()
    most_lost_s: float = 0.0
    """If the pace followed the clock entirely."""
    squared_s: float = 0.0
    fourth_s: float = 0.0
    """Sums of powers of the time that each comparison stands for. They say how many comparisons really count."""

    def __add__(self, other: "Entry") -> "Entry":
        return Entry(
            self.lost_s.plus(other.lost_s),
            self.saved_j.plus(other.saved_j),
            self.most_lost_s + other.most_lost_s,
            self.squared_s + other.squared_s,
            self.fourth_s + other.fourth_s,
        )

    def error(self, estimate: Estimate) -> float:
        """The standard error, widened as Student's t is at 95% for the few comparisons behind it."""
        freedom = GUESSED_FREEDOM + (self.squared_s**2 / self.fourth_s if self.fourth_s else 0.0)
        # The first two terms of t's expansion in 1/freedom, which save importing SciPy.
        widening = 1 + (Z_95**2 + 1) / (4 * freedom) + (5 * Z_95**4 + 16 * Z_95**2 + 3) / (96 * freedom**2)
        return math.hypot(widening * math.sqrt(estimate.variance), estimate.systematic, estimate.believed)


class Figure(NamedTuple):
    pct: float
    ci_pct: tuple[float, float]


def slowdown(entry: Entry, time_s: float) -> Figure:
    """The time taken over the time that the same work would have taken at the baseline."""
    baseline_s = max(time_s - entry.lost_s.value, time_s / 100)
    pct = 100 * (time_s / baseline_s - 1)
    half = 100 * Z_95 * entry.error(entry.lost_s) * time_s / baseline_s**2
    return Figure(pct, (pct - half, pct + half))


def saving(entry: Entry, energy_j: float) -> Figure:
    baseline_j = max(energy_j + entry.saved_j.value, energy_j / 100)
    pct = 100 * (1 - energy_j / baseline_j)
    half = 100 * Z_95 * entry.error(entry.saved_j) * energy_j / baseline_j**2
    return Figure(pct, (pct - half, pct + half))

"""95% intervals from repeats."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.answers.finite import mean

TAIL = 0.025
"""The chance left on each side of a 95% interval."""
IDENTICAL = 1e-24
"""Repeats whose relative variance is below this are copies, and say nothing about noise."""
WIDEST_LOG = 50
"""Keeps the ends of a hopeless interval finite."""


@functools.lru_cache(maxsize=1024)
def t_quantile(freedom: float, tail: float = TAIL) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - tail))


@functools.lru_cache(maxsize=1024)
def f_quantile(top_freedom: float, bottom_freedom: float) -> float:
    """The ratio of two equal variances' estimates passes this with a chance of TAIL."""
    from scipy.special import fdtri

    return float(fdtri(top_freedom, bottom_freedom, 1 - TAIL))


def relative_variance(values: Sequence[float]) -> float | None:
    """The squared coefficient of variation."""
    if len(values) < 2 or not (centre := mean(values)):
        return None
    deviation = math.dist(values, [centre] * len(values)) / centre
    variance = deviation * deviation / (len(values) - 1)
    return variance if math.isfinite(variance) else None


class Error(NamedTuple):
    """How uncertain an estimate is: its variance as a share of itself, and the degrees of freedom behind that."""

    variance: float
    freedom: float

    @classmethod
    def of_mean(cls, values: Sequence[float]) -> "Error | None":
        variance = relative_variance(values)
        return None if variance is None else cls(variance / len(values), len(values) - 1)

    def times(self, factor: float) -> "Error":
        return Error(self.variance * factor * factor, self.freedom)

    @property
    def half_width(self) -> float:
        return t_quantile(self.freedom) * math.sqrt(self.variance)


def relative_half_width(values: Sequence[float]) -> float | None:
    """Half the interval of the mean, as a share of the mean."""
    error = Error.of_mean(values)
    return error.half_width if error else None


def combined(errors: Sequence[Error | None]) -> Error | None:
    """Of a sum of independent errors, by Welch and Satterthwaite. None if any is unknown."""
    known = [error for error in errors if error is not None]
    variance = sum(error.variance for error in known)
    if len(known) < len(errors) or not IDENTICAL <= variance < math.inf:
        return None
    return Error(variance, 1 / sum((error.variance / variance) ** 2 / error.freedom for error in known))


class Ratio(NamedTuple):
    value: float
    error: Error | None

    @property
    def interval(self) -> tuple[float, float] | None:
        """Formed on the log scale."""
        if self.error is None:
            return None
        width = min(WIDEST_LOG, self.error.half_width)
        return self.value * math.exp(-width), self.value * math.exp(width)


def ratio_of_means(top: Sequence[float], bottom: Sequence[float]) -> Ratio | None:
    if not top or not bottom or not (divisor := mean(bottom)):
        return None
    return Ratio(mean(top) / divisor, combined([Error.of_mean(top), Error.of_mean(bottom)]))


def mean_ratio(ratios: Sequence[float]) -> Ratio:
    """From ratios that each stand alone, such as one for each card."""
    return Ratio(mean(ratios), combined([Error.of_mean(ratios)]))


def weighted_ratio(ratios: Sequence[Ratio], weights: Sequence[float]) -> Ratio:
    """The weighted mean of ratios that were measured apart from each other."""
    parts = [ratio.value * weight for ratio, weight in zip(ratios, weights, strict=True)]
    total = sum(parts)
    errors = [ratio.error and ratio.error.times(part / total) for ratio, part in zip(ratios, parts, strict=True)]
    return Ratio(total / sum(weights), combined(errors))


def ratio_interval(top: Sequence[float], bottom: Sequence[float]) -> tuple[float, float] | None:
    """Welch's interval for mean(top) / mean(bottom)."""
    ratio = ratio_of_means(top, bottom)
    return ratio.interval if ratio else None

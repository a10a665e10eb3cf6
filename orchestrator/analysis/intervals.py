"""95% intervals from repeats."""

import math
import statistics
from collections.abc import Sequence


def t_quantile(freedom: float, tail: float = 0.025) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - tail))


def relative_variance(values: Sequence[float]) -> float | None:
    """The squared coefficient of variation."""
    mean = statistics.fmean(values) if len(values) > 1 else 0
    return math.fsum((value / mean - 1) ** 2 for value in values) / (len(values) - 1) if mean else None


def relative_half_width(values: Sequence[float]) -> float | None:
    """Half the interval of the mean, as a share of the mean."""
    variance = relative_variance(values)
    return None if variance is None else t_quantile(len(values) - 1) * math.sqrt(variance / len(values))


def ratio_interval(top: Sequence[float], bottom: Sequence[float]) -> tuple[float, float] | None:
    """Welch's interval for mean(top) / mean(bottom), formed on the log scale."""
    top_variance, bottom_variance = relative_variance(top), relative_variance(bottom)
    if top_variance is None or bottom_variance is None or top_variance + bottom_variance < 1e-24:
        return None
    a, b = top_variance / len(top), bottom_variance / len(bottom)
    freedom = (a + b) ** 2 / (a**2 / (len(top) - 1) + b**2 / (len(bottom) - 1))
    ratio, width = statistics.fmean(top) / statistics.fmean(bottom), min(50, t_quantile(freedom) * math.sqrt(a + b))
    return ratio * math.exp(-width), ratio * math.exp(width)

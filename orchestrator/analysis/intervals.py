"""95% intervals from repeats."""

import math
from collections.abc import Sequence

from orchestrator.analysis.finite import finite_or_none, mean

TAIL = 0.025
"""The chance left on each side of a 95% interval."""
IDENTICAL = 1e-24
"""Repeats whose relative variance is below this are copies, and say nothing about noise."""
WIDEST_LOG = 50
"""Keeps the ends of a hopeless interval finite."""


def t_quantile(freedom: float, tail: float = TAIL) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - tail))


def relative_variance(values: Sequence[float]) -> float | None:
    """The squared coefficient of variation."""
    if len(values) < 2 or not (centre := mean(values)):
        return None
    offsets = [value / centre - 1 for value in values]
    return finite_or_none(sum(offset * offset for offset in offsets) / (len(values) - 1))


def relative_half_width(values: Sequence[float]) -> float | None:
    """Half the interval of the mean, as a share of the mean."""
    variance = relative_variance(values)
    return None if variance is None else t_quantile(len(values) - 1) * math.sqrt(variance / len(values))


def ratio_interval(top: Sequence[float], bottom: Sequence[float]) -> tuple[float, float] | None:
    """Welch's interval for mean(top) / mean(bottom), formed on the log scale."""
    top_variance = relative_variance(top)
    bottom_variance = relative_variance(bottom)
    if top_variance is None or bottom_variance is None or top_variance + bottom_variance < IDENTICAL:
        return None
    variance = top_variance / len(top) + bottom_variance / len(bottom)
    top_share = top_variance / len(top) / variance
    freedom = 1 / (top_share**2 / (len(top) - 1) + (1 - top_share) ** 2 / (len(bottom) - 1))
    width = min(WIDEST_LOG, t_quantile(freedom) * math.sqrt(variance))
    ratio = mean(top) / mean(bottom)
    return ratio * math.exp(-width), ratio * math.exp(width)

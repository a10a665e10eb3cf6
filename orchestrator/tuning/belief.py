"""What each level is believed to do to one phase: the search's prior, as a Gaussian, updated by each comparison."""

from functools import cache
from typing import NamedTuple

import numpy as np

from orchestrator.sweep.search.prior import CurveFamily, Shares
from orchestrator.tuning.rounds import Contrast

DEPTHS = np.linspace(0, 1.5, 31)
"""Where the prior is tabulated. A level's depth is the log of the baseline's clock, or power, over its own."""
UNCAPPED = 100.0
BEND = 0.12
BEND_LENGTH = 0.15
"""Real curves leave the family: their slopes may differ by BEND, and stay alike over BEND_LENGTH of depth."""
LOCK_BEND = 0.05
CAP_BEND = 0.5
"""The same for the clock's bound under each knob."""
ROUGHNESS = 0.003
"""How far one level may lie off any smooth curve."""
LEAST_NOISE = 0.0005
FIRST_NOISE = 0.02
"""Assumed of a comparison whose slices hold one reading each, until there are more."""
GUESS_WEIGHT = 2.0
"""How many residuals the slices' own guess at the noise is worth."""
NOISE_MEMORY = 0.95
GUESS_MEMORY = 0.8
"""The share of its weight that a residual, and a guess, keeps at each comparison."""
SURPRISE = 2.5
"""Two errors running of this many deviations, in one direction, mean that the curve has changed."""


class Prior(NamedTuple):
    mean: np.ndarray
    covariance: np.ndarray

    def at(self, depths: np.ndarray) -> "Prior":
        weights = np.array([np.interp(depths, DEPTHS, unit) for unit in np.eye(len(DEPTHS))]).T
        roughness = np.diag(np.minimum(ROUGHNESS, depths) ** 2)
        return Prior(weights @ self.mean, weights @ self.covariance @ weights.T + roughness)


@cache
def _bends(bend: float) -> np.ndarray:
    """The covariance of a curve whose slope wanders by `bend`."""
    slopes = bend**2 * np.exp(-np.abs(DEPTHS[1:, None] - DEPTHS[1:]) / BEND_LENGTH)
    integral = np.tri(len(DEPTHS), len(DEPTHS) - 1, -1) * DEPTHS[1]
    return np.asarray(integral @ slopes @ integral.T)


def _summarised(curves: np.ndarray) -> Prior:
    return Prior(curves.mean(axis=0), np.cov(curves.T) + _bends(BEND))


@cache
def priors(is_clock: bool, server: bool) -> tuple[Prior, Prior]:
    """Of log time and log power. A server does the same work in the same time, so its power follows its energy."""
    ones = np.ones(len(DEPTHS))
    energy, time = CurveFamily().curves(Shares(np.exp(-DEPTHS), ones, UNCAPPED * ones))
    energy, time = energy - energy[:, :1], time - time[:, :1]
    power = energy - time
    if not is_clock:
        cuts = -power
        time = np.array([np.interp(DEPTHS, cut, curve) for cut, curve in zip(cuts, time, strict=True)])
        power = -np.minimum(DEPTHS, cuts[:, -1:])
    return _summarised(time), _summarised(power + time if server else power)


def bound_prior(is_clock: bool, busy_share: float) -> Prior:
    """Of the log of the clock's bound. A lock's follows from its ratio. A cap's is known once its clock is read."""
    if is_clock:
        return Prior(-np.log1p(busy_share * np.expm1(-DEPTHS)), _bends(LOCK_BEND))
    return Prior(DEPTHS, _bends(CAP_BEND))


class Residual(NamedTuple):
    """The noise in one comparison, as far as it can be told from the belief's own error."""

    mean: float
    variance: float
    surprise: float
    """How far the comparison lay from what was expected, in deviations of the noise."""


class LevelCurve:
    """The log of one quantity at every level, against the baseline."""

    def __init__(self, prior: Prior) -> None:
        self.mean = prior.mean.copy()
        self.covariance = prior.covariance.copy()
        self._guesses = self._guess_sum = 0.0
        self._residuals = self._residual_sum = 0.0
        self._last_error = 0.0
        self.contradicted = False
        self._slice_s: float | None = None

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(np.maximum(self.covariance.diagonal(), 0))

    @property
    def noise_variance(self) -> float:
        """Of one comparison."""
        guess = self._guess_sum / self._guesses if self._guesses else FIRST_NOISE**2
        return max(LEAST_NOISE**2, (GUESS_WEIGHT * guess + self._residual_sum) / (GUESS_WEIGHT + self._residuals))

    def variance_of(self, amounts: dict[int, float]) -> float:
        """Of the sum over levels of these amounts times the curve."""
        weights = np.zeros(len(self.mean))
        weights[list(amounts)] = list(amounts.values())
        return max(0.0, float(weights @ self.covariance @ weights))

    def tell(self, level: int, value: float, variance: float) -> None:
        column = self.covariance[level].copy()
        gain = column / (column[level] + variance)
        self.mean += gain * (value - self.mean[level])
        self.covariance -= np.outer(gain, column)

    def learn(self, level: int, value: float, measured: Contrast, slice_s: float) -> Residual:
        # Longer slices are less noisy, so what was learnt of shorter ones is scaled to them.
        scale, self._slice_s = (self._slice_s or slice_s) / slice_s, slice_s
        self._residual_sum *= scale
        if not self._guesses:
            self._guesses = 1.0
            self._guess_sum = FIRST_NOISE**2 if measured.scatter_variance is None else measured.scatter_variance
        self._guesses = GUESS_MEMORY * self._guesses + 1
        self._guess_sum = GUESS_MEMORY * scale * self._guess_sum + measured.flank_variance

        noise, miss = self.noise_variance, value - float(self.mean[level])
        error = miss / float(self.covariance[level, level] + noise) ** 0.5
        self.contradicted = min(abs(error), abs(self._last_error)) > SURPRISE and error * self._last_error > 0
        self._last_error = error

        doubt = float(self.covariance[level, level])
        share = noise / (noise + doubt)
        self._residuals = NOISE_MEMORY * self._residuals + share
        self._residual_sum = NOISE_MEMORY * self._residual_sum + (share * miss) ** 2
        self.tell(level, value, noise)
        return Residual(share * miss, share * doubt, miss / noise**0.5)


class Belief:
    def __init__(
        self, values: list[float], reference: float, is_clock: bool, server: bool, busy_share: float, is_rank: bool
    ) -> None:
        """`reference` is the clock, or the power, at the baseline. Levels above it change nothing."""
        self.reference, self.busy_share = reference, busy_share
        self.depths = np.maximum(0, np.log(reference / np.array(values)))
        time, power = priors(is_clock, server)
        self.time, self.power = LevelCurve(time.at(self.depths)), LevelCurve(power.at(self.depths))
        self.own_time = LevelCurve(time.at(self.depths)) if is_rank else self.time
        """The part of `time` that this GPU's level causes. The rest is spent waiting for slower ranks."""
        self.bound = LevelCurve(bound_prior(is_clock, busy_share).at(self.depths))
        """What stands for `time` while no signal is trusted."""
        self.server = server

    def log_energy(self, time: LevelCurve) -> np.ndarray:
        return self.power.mean if self.server else self.power.mean + time.mean

    @property
    def contradicted(self) -> bool:
        return self.time.contradicted or self.power.contradicted

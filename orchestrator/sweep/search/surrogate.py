"""Belief about a whole curve from a few runs: physical curves, each bent to the data by a Gaussian process.

The noise level is unknown and any run may be an outlier, so the belief is averaged over those hypotheses.
"""

import math
from typing import NamedTuple

import numpy as np

from orchestrator.sweep.search.prior import CurveFamily
from orchestrator.sweep.search.space import Space

BEND = 0.04
"""How far a real curve strays from the nearest physical one, in log units."""
BEND_LENGTH = 0.35
"""Over what share of the swept range it strays."""
UNMODELLED_EFFECT = 0.2
"""How far a knob that the physical curves know nothing of may move energy or time, in log units."""
UNMODELLED_LENGTH = 0.7
"""Its effect is taken to be smooth over this share of its range."""
NOISES = (0.004, 0.012, 0.03)
"""The run-to-run variation of a quiet, a usual and a noisy job."""
USUAL_NOISE = NOISES[1]
OUTLIER_SIZE = 0.25
OUTLIER_CHANCE = 0.04
"""One run in 25 is taken to be off by about OUTLIER_SIZE, in log units."""
SUSPECTS_PER_ROUND = 4
MOST_OUTLIER_SHARE = 0.25
"""With more of the runs suspected than this, no further one is."""
NEGLIGIBLE_EVIDENCE = 3
"""A hypothesis this far below the best in log evidence has a twentieth of its weight, and is dropped."""
CURVES_KEPT = 300
"""Only the likeliest curves of each hypothesis are averaged, for speed."""
METRIC_BEND = 2 * BEND
"""A user's metric follows the physical curves less closely than energy and time do."""


class LogMix(NamedTuple):
    """A quantity whose log is `energy` · log(energy) + `time` · log(time)."""

    energy: float
    time: float


class Gaussian(NamedTuple):
    """A Gaussian over one quantity at every candidate."""

    mean: np.ndarray
    covariance: np.ndarray
    noise: float

    def relative_to(self, index: int) -> "Gaussian":
        row = self.covariance[index]
        return Gaussian(self.mean - self.mean[index], self.covariance - row - row[:, None] + row[index], self.noise)


class _Hypothesis(NamedTuple):
    noise: float
    outliers: frozenset[int]
    precision: np.ndarray
    log_weights: np.ndarray
    evidence: float


def _matern(position: np.ndarray, length: float) -> np.ndarray:
    """The Matérn 3/2 correlation between every pair of candidates."""
    reach = math.sqrt(3) * np.linalg.norm(position[:, None] - position, axis=2) / length
    return (1 + reach) * np.exp(-reach)


class Surrogate:
    def __init__(self, space: Space) -> None:
        self._curves = np.array(CurveFamily().curves(space.shares))
        self._curves -= self._curves.mean(axis=2, keepdims=True)
        self._shape = _matern(space.position, BEND_LENGTH)
        self._unexplained = np.ones_like(self._shape)  # which leaves the level free
        if space.has_unmodelled_knob:
            self._unexplained += UNMODELLED_EFFECT**2 * _matern(space.position, UNMODELLED_LENGTH)
        self._kernel = self._unexplained + BEND**2 * self._shape

    def _weigh(self, seen: list[int], misfit: np.ndarray, noise: float, outliers: frozenset[int]) -> _Hypothesis:
        variances = [noise**2 + OUTLIER_SIZE**2 if i in outliers else noise**2 for i in range(len(seen))]
        covariance = self._kernel[np.ix_(seen, seen)] + np.diag(variances)
        precision = np.linalg.inv(covariance)
        log_weights = -0.5 * (misfit @ precision * misfit).sum(axis=(0, 2)) - np.linalg.slogdet(covariance)[1]
        log_weights += len(outliers) * math.log(OUTLIER_CHANCE)
        top = log_weights.max()
        return _Hypothesis(noise, outliers, precision, log_weights, top + math.log(np.exp(log_weights - top).sum()))

    def _hypotheses(self, seen: list[int], misfit: np.ndarray) -> list[_Hypothesis]:
        """Add one suspected outlier at a time, for as long as that explains the runs better."""
        found = [self._weigh(seen, misfit, noise, frozenset()) for noise in NOISES]
        while True:
            best = max(found, key=lambda h: h.evidence)
            # Leave-one-out residuals point at the runs worth suspecting.
            residuals = misfit[:, best.log_weights.argmax()] @ best.precision / np.sqrt(np.diag(best.precision))
            suspects = [int(i) for i in np.argsort(-np.abs(residuals).max(axis=0)) if i not in best.outliers]
            tried = {(h.noise, h.outliers) for h in found}
            new = {(noise, best.outliers | {i}) for noise in NOISES for i in suspects[:SUSPECTS_PER_ROUND]} - tried
            found += [self._weigh(seen, misfit, *pair) for pair in sorted(new, key=lambda p: (p[0], sorted(p[1])))]
            top = max(h.evidence for h in found)
            improved = top > best.evidence
            if not improved or len(best.outliers) > MOST_OUTLIER_SHARE * len(seen):
                return [h for h in found if h.evidence > top - NEGLIGIBLE_EVIDENCE]

    def believe(self, seen: list[int], observed: np.ndarray, mixes: list[LogMix]) -> list[Gaussian]:
        """A belief about each mix, given log energy and log time at the `seen` candidates."""
        misfit = (observed - observed.mean(axis=1, keepdims=True))[:, None] - self._curves[:, :, seen]
        hypotheses = self._hypotheses(seen, misfit)
        top = max(h.evidence for h in hypotheses)
        weights = []
        bent = []
        leftover = np.zeros_like(self._kernel)
        noise = 0.0
        for h in hypotheses:
            likely = np.argsort(-h.log_weights)[:CURVES_KEPT]
            gain = h.precision @ self._kernel[seen]
            weights.append(np.exp(h.log_weights[likely] - top))
            bent.append(self._curves[:, likely] + misfit[:, likely] @ gain)
            leftover += weights[-1].sum() * (self._kernel - self._kernel[:, seen] @ gain)
            noise += weights[-1].sum() * h.noise
        weight = np.concatenate(weights)
        curves = np.concatenate(bent, axis=1)
        total = weight.sum()
        beliefs = []
        for mix in mixes:
            mixed = np.tensordot(mix, curves, 1)
            mean = weight @ mixed / total
            between = (mixed - mean).T * weight @ (mixed - mean)
            size = math.hypot(*mix)
            level = float(np.dot(mix, observed.mean(axis=1)))
            beliefs.append(Gaussian(mean + level, (between + size**2 * leftover) / total, size * noise / total))
        return beliefs

    def believe_metric(self, seen: list[int], values: np.ndarray) -> Gaussian:
        """A metric has no physics of its own, so it may vary in any way that energy and time do."""
        shapes = self._curves.reshape(-1, self._curves.shape[2])
        kernel = self._unexplained + shapes.T @ shapes / len(shapes) + METRIC_BEND**2 * self._shape
        gain = np.linalg.solve(kernel[np.ix_(seen, seen)] + USUAL_NOISE**2 * np.eye(len(seen)), kernel[seen])
        return Gaussian(values.mean() + (values - values.mean()) @ gain, kernel - kernel[:, seen] @ gain, USUAL_NOISE)

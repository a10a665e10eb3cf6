"""Belief about a whole curve from a few runs: physical curves, each bent to the data by a Gaussian process.

The noise level is unknown and any run may be an outlier, so the belief is averaged over those hypotheses.
"""

import math
from typing import NamedTuple

import numpy as np

from orchestrator.search.prior import Family

BEND = 0.04
"""How far a real curve strays from the nearest physical one, in log units."""
BEND_LENGTH = 0.35
"""Over what share of the swept range it strays."""
NOISES = (0.004, 0.012, 0.03)
OUTLIER_SIZE = 0.25
OUTLIER_CHANCE = 0.04


class Belief(NamedTuple):
    """A Gaussian over one quantity at every candidate."""

    mean: np.ndarray
    covariance: np.ndarray
    noise: float

    def relative_to(self, index: int) -> "Belief":
        row = self.covariance[index]
        return Belief(self.mean - self.mean[index], self.covariance - row - row[:, None] + row[index], self.noise)


class _Hypothesis(NamedTuple):
    noise: float
    outliers: frozenset[int]
    precision: np.ndarray
    log_weights: np.ndarray
    evidence: float


class Surrogate:
    def __init__(self, shares: np.ndarray) -> None:
        self._curves = np.array(Family().curves(shares))
        self._curves -= self._curves.mean(axis=2, keepdims=True)
        spread = np.ptp(shares, axis=0)
        self.position = shares / np.where(spread > 0, spread, 1)
        reach = math.sqrt(3) * np.linalg.norm(self.position[:, None] - self.position, axis=2) / BEND_LENGTH
        self._shape = (1 + reach) * np.exp(-reach)
        self._kernel = 1 + BEND**2 * self._shape  # the 1 leaves the level free

    def _weigh(self, seen: list[int], misfit: np.ndarray, noise: float, outliers: frozenset[int]) -> _Hypothesis:
        variances = [noise**2 + OUTLIER_SIZE**2 * (i in outliers) for i in range(len(seen))]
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
            suspects = [int(i) for i in np.argsort(-np.abs(residuals).max(axis=0)) if i not in best.outliers][:4]
            tried = {(h.noise, h.outliers) for h in found}
            new = {(noise, best.outliers | {i}) for noise in NOISES for i in suspects} - tried
            found += [self._weigh(seen, misfit, *pair) for pair in sorted(new, key=lambda p: (p[0], sorted(p[1])))]
            if max(h.evidence for h in found) == best.evidence or len(best.outliers) > len(seen) / 4:
                top = max(h.evidence for h in found)
                return [h for h in found if h.evidence > top - 3]

    def believe(self, seen: list[int], observed: np.ndarray, mixes: list[tuple[float, float]]) -> list[Belief]:
        """Beliefs about a·log(energy) + b·log(time) for each (a, b), given both logs at the `seen` candidates."""
        misfit = (observed - observed.mean(axis=1, keepdims=True))[:, None] - self._curves[:, :, seen]
        hypotheses = self._hypotheses(seen, misfit)
        top = max(h.evidence for h in hypotheses)
        weights, bent, leftover, noise = [], [], np.zeros_like(self._kernel), 0.0
        for h in hypotheses:
            likely = np.argsort(-h.log_weights)[:300]
            gain = h.precision @ self._kernel[seen]
            weights.append(np.exp(h.log_weights[likely] - top))
            bent.append(self._curves[:, likely] + misfit[:, likely] @ gain)
            leftover += weights[-1].sum() * (self._kernel - self._kernel[:, seen] @ gain)
            noise += weights[-1].sum() * h.noise
        weight, curves = np.concatenate(weights), np.concatenate(bent, axis=1)
        total = weight.sum()
        beliefs = []
        for mix in mixes:
            mixed = np.tensordot(mix, curves, 1)
            mean = weight @ mixed / total
            between = (mixed - mean).T * weight @ (mixed - mean)
            size = math.hypot(*mix)
            level = float(np.dot(mix, observed.mean(axis=1)))
            beliefs.append(Belief(mean + level, (between + size**2 * leftover) / total, size * noise / total))
        return beliefs

    def believe_metric(self, seen: list[int], values: np.ndarray) -> Belief:
        """A metric has no physics of its own, so it may vary in any way that energy and time do."""
        shapes = self._curves.reshape(-1, self._curves.shape[2])
        kernel = 1 + shapes.T @ shapes / len(shapes) + (2 * BEND) ** 2 * self._shape
        noise = NOISES[1]
        gain = np.linalg.solve(kernel[np.ix_(seen, seen)] + noise**2 * np.eye(len(seen)), kernel[seen])
        return Belief(values.mean() + (values - values.mean()) @ gain, kernel - kernel[:, seen] @ gain, noise)

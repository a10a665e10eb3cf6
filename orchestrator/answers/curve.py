"""What a point's neighbours on its curve add to its own repeats.

On a dense grid, each point's energy and time are read from a parabola through its neighbours, on logarithmic axes.
The error comes from how the points' means scatter about that parabola, so repeats need not be independent.
"""

import bisect
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.answers.intervals import IDENTICAL, Error, Ratio, combined, relative_variance
from orchestrator.answers.quantities import ED2P, EDP, ENERGY, TIME, Quantities, number
from orchestrator.answers.summary import Place, Summary, lines
from orchestrator.knobs import every_knob

Floats = NDArray[np.float64]

DENSE = 15
"""A curve takes at least this many repeated points."""
WINDOWS = (17, 11)
"""How many points a parabola goes through. The widest that fits is used, and at a sharp bend none."""
NEAREST = 7
"""A parabola through this few follows a bend better. A wide one's distance from it, beyond chance, is error."""
WIDEST_SHARE = 0.5
"""Of the curve's points, so that no parabola is asked to follow its whole shape."""
TERMS = 3
WORST_FIT = 1.6
"""A parabola fits if the points' variance about it is at most this many times their variance about their neighbours."""
FARTHEST_DEVIATIONS = 3
"""A point that lies further off than this may really differ, and keeps its own mean."""
LIKE_THE_CURVE = 3
"""A point off the curve whose variance is under this many times that of the curve's points shares their noise."""


class Fit(NamedTuple):
    value: float
    error: Error
    weight: float
    """How many repeats it is worth."""


class Fitted(Summary):
    """A point whose neighbours have a say in its means."""

    def __init__(self, own: Summary, fits: dict[str, Fit]) -> None:
        super().__init__(own.place, own.baseline, own.runs, own.each)
        self.outliers, self.outlying = own.outliers, own.outlying
        self._values, self._scatters = own._values, own._scatters
        self.source = own.own
        self._unfitted = own
        self.fits = fits

    def weight(self, name: str) -> float:
        return self.fits[name].weight if name in self.fits else self.count

    def _mean_of(self, name: str) -> float | None:
        if name in self.fits:
            return self.fits[name].value
        if name in (EDP, ED2P) and (energy_j := self.mean_of(ENERGY)) and (time_s := self.mean_of(TIME)):
            product = energy_j * time_s if name == EDP else energy_j * time_s * time_s
            return product if math.isfinite(product) else None
        return self._unfitted.mean_of(name)

    def _error(self, name: str) -> Error | None:
        return self.fits[name].error if name in self.fits else Error.of_mean(self.every_value(name))

    def ratio_to(self, other: Summary, name: str) -> Ratio | None:
        if not isinstance(other, Fitted) or name not in self.fits | other.fits:
            return super().ratio_to(other, name)
        ours, theirs = self.mean_of(name), other.mean_of(name)
        if ours is None or not theirs:
            return None
        ratio = Ratio(ours / theirs, combined([self._error(name), other._error(name)]))
        return self._with_levelling(ratio, other, name)


class _Parabolas(NamedTuple):
    """For each point of a curve, the least squares through the points around it."""

    members: NDArray[np.intp]
    weights: Floats
    """Of the members, in the value at the point."""
    shares: Floats
    """The part of one mean's noise that is left in that value."""
    residuals: Floats
    """The matrix that leaves what the parabola does not explain."""


@functools.lru_cache(maxsize=16)
def _parabolas(positions: tuple[float, ...], size: int) -> _Parabolas:
    x = np.log(positions)
    index = np.arange(len(x))
    first = np.clip(index - size // 2, 0, len(x) - size)
    members = first[:, None] + np.arange(size)
    offsets = x[members] - x[:, None]
    design = (offsets / np.abs(offsets).max(axis=1, keepdims=True))[..., None] ** np.arange(TERMS)
    solution = np.linalg.pinv(design)
    weights = solution[:, 0]
    return _Parabolas(members, weights, (weights**2).sum(axis=1), np.eye(size) - design @ solution)


def _roughness(positions: Sequence[float], y: Floats) -> Floats:
    """For each inner point, the variance that its distance from the line between its two neighbours suggests."""
    x = np.log(positions)
    left = (x[2:] - x[1:-1]) / (x[2:] - x[:-2])
    off = left * y[:-2] + (1 - left) * y[2:] - y[1:-1]
    return off**2 / (left**2 + (1 - left) ** 2 + 1)


class _Smoothed(NamedTuple):
    """For each point of a curve, on the logarithmic axis."""

    values: list[float]
    errors: list[float]
    """The variance of each value."""
    shares: list[float]
    """The part of one mean's noise that is left in it."""
    noise: list[float]
    """The variance of one mean, from the roughness around it."""
    good: list[bool]


def _smoothed(positions: tuple[float, ...], y: Floats, size: int) -> _Smoothed:
    members, weights, shares, residuals = _parabolas(positions, size)
    around = y[members]
    values = (weights * around).sum(axis=1)
    variances = ((residuals @ around[..., None]) ** 2).sum(axis=(1, 2)) / (size - TERMS)
    noise = _roughness(positions, y)[members[:, :-2]].mean(axis=1)
    near = (y - values) ** 2 <= FARTHEST_DEVIATIONS**2 * variances
    good = near & (variances <= WORST_FIT * noise) & (variances > IDENTICAL) & (np.abs(values - y) < 1)
    # Scatter beyond the roughness is shared between neighbours, as drift is, and does not average out.
    shared = np.maximum(0, variances - noise)
    nearest = _parabolas(positions, NEAREST)
    apart = (values - (nearest.weights * y[nearest.members]).sum(axis=1)) ** 2
    misfit = np.maximum(0, apart - noise * (nearest.shares - shares))
    errors = noise * shares + shared + misfit
    return _Smoothed(*(column.tolist() for column in (values, errors, shares, noise, good)))


def _alone(summary: Summary, name: str, noise: float) -> Fit | None:
    """Where no parabola fits, a point keeps its mean, which is no surer than the curve around it is smooth."""
    values, mean = summary.every_value(name), summary.mean_of(name)
    scatter = relative_variance(values) if summary.outlying else summary.scatter(name)
    if scatter is None or mean is None or noise < IDENTICAL or scatter / len(values) >= LIKE_THE_CURVE * noise:
        return None
    return Fit(mean, Error(max(scatter / len(values), noise), WINDOWS[-1] - TERMS), summary.count)


def _fit_line(line: dict[float, Summary], name: str) -> dict[Summary, Fit]:
    known = {at: mean for at, summary in line.items() if at > 0 and (mean := summary.mean_of(name)) and mean > 0}
    if len(known) < DENSE:
        return {}
    positions, y = tuple(known), np.log(list(known.values()))
    repeats = sum(line[at].count for at in positions) / len(positions)
    sizes = [size for size in WINDOWS if size <= max(WINDOWS[-1], WIDEST_SHARE * len(y))]
    windows = {size: _smoothed(positions, y, size) for size in sizes}
    fits: dict[Summary, Fit | None] = {}
    for i, (at, own) in enumerate(zip(positions, y.tolist(), strict=True)):
        for size, window in windows.items():
            if window.good[i]:
                value = known[at] * math.exp(window.values[i] - own)
                fits[line[at]] = Fit(value, Error(window.errors[i], size - TERMS), repeats / window.shares[i])
                break
        else:
            fits[line[at]] = _alone(line[at], name, windows[WINDOWS[-1]].noise[i])
    return {summary: fit for summary, fit in fits.items() if fit and math.isfinite(fit.value)}


def _baseline_fit(baseline: Summary, top: Fit, name: str) -> Fit | None:
    """An untouched baseline lies on no curve. It keeps its mean, but the curve's top end tells how noisy that is."""
    values, mean = baseline.every_value(name), baseline.mean_of(name)
    own, usual = relative_variance(values), top.error.variance * top.weight
    if own is None or mean is None or own > LIKE_THE_CURVE * usual:
        return None
    freedom = top.error.freedom + len(values) - 1
    variance = (top.error.freedom * usual + (len(values) - 1) * own) / freedom
    return Fit(mean, Error(variance / baseline.count, freedom), baseline.count)


def along_curves(summaries: list[Summary]) -> list[Summary]:
    """The same points, with the say of their neighbours where they lie on a dense curve."""
    repeated = [summary for summary in summaries if summary.count > 1]
    every_line = [line for knob in every_knob() for line in lines(repeated, knob) if len(line) >= DENSE]
    if not every_line:
        return summaries
    fits: dict[Summary, dict[str, Fit]] = {summary: {} for summary in summaries}
    untouched = {s.place.params_key: s for s in summaries if s.baseline and s.point.setting.untouched}
    for line in sorted(every_line, key=len):  # where two curves cross, the longer one stands
        for name in (ENERGY, TIME):
            found = _fit_line(line, name)
            for summary, fit in found.items():
                fits[summary][name] = fit
            top = max(found, key=lambda summary: summary.place.setting_order, default=None)
            baseline = untouched.get(top.place.params_key) if top else None
            if top and baseline and (own := _baseline_fit(baseline, found[top], name)):
                fits[baseline][name] = own
    return [Fitted(summary, fits[summary]) for summary in summaries]


def _between(low: Quantities, high: Quantities, share: float) -> Quantities:
    ends = {name: (number(low, name), number(high, name)) for name in low}
    return low | {name: a + share * (b - a) for name, (a, b) in ends.items() if a is not None and b is not None}


def filled_in(summaries: list[Summary], wanted: Sequence[Place]) -> list[Summary]:
    """With each wanted point that lies between two measured ones read from the straight line between them.

    Adaptive sweeps each measure settings of their own, and this gives them some in common.
    """
    found = {summary.point.key: summary for summary in summaries}
    for knob in every_knob():
        by_key = {line[min(line)].place.lines[knob.name][0]: line for line in lines(summaries, knob)}
        for place in wanted:
            if place.point.key in found or knob.name not in place.lines:
                continue
            key, value = place.lines[knob.name]
            line = by_key.get(key, {})
            positions = list(line)
            if 0 < (i := bisect.bisect(positions, value)) < len(positions):
                low, high = positions[i - 1 : i + 1]
                means = _between(line[low].mean, line[high].mean, (value - low) / (high - low))
                found[place.point.key] = Estimated(place, False, line[low].runs[:1], [means])
                found[place.point.key].failures = line[low].own.failures + line[high].own.failures
    return list(found.values())


class Estimated(Summary):
    """A point that was not measured. Its one run is a neighbour's."""

    @property
    def run_count(self) -> int:
        return 0

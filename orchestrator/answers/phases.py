"""Splitting a power trace into idle, ramp-up, stable and ramp-down. Every level comes from the trace itself.

A long log has 100,000 bursts, so they are measured together, as arrays.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# Shares of a burst's height above idle.
EDGE_SHARE = 0.15
SHARP_EDGE_SHARE = 0.5
STABLE_SHARE = 0.9
BLUR_SAMPLES = 4
"""The sensor smears a step over up to this many samples."""
HELD_SAMPLES = 3
"""A level counts once it lasts this long; anything shorter may be noise."""
# What stands clearly above idle: more than this share of it, these watts, and this many times its noise.
CLEAR_SHARE = 0.1
CLEAR_W = 2.0
CLEAR_NOISES = 5.25
IDLE_BAND = 1.08
"""Idle power wanders by up to 8%, and by a watt more where it is logged in whole watts."""
# An open CUDA context raises idle power to a shelf: low beside the bursts, under twice idle, and often returned to.
SHELF_SAMPLES = 20
SHELF_HEIGHT_SHARE = 0.3
SHELF_TIME_SHARE = 0.15
# So that a long log is never copied whole.
BURSTS_AT_ONCE = 500
SAMPLES_AT_ONCE = 1 << 20


@dataclass
class Burst:
    """Ramp-up runs from `start_s` to `stable_start_s`, and ramp-down from `stable_end_s` to `end_s`."""

    start_s: float
    stable_start_s: float
    stable_end_s: float
    end_s: float
    energy_j: float
    stable_power_w: float
    idle_power_w: float


def _pieces(values: np.ndarray, overlap: int) -> list[np.ndarray]:
    return [values[at : at + SAMPLES_AT_ONCE + overlap] for at in range(0, len(values) - overlap, SAMPLES_AT_ONCE)]


def integral_j(t_s: np.ndarray, power_w: np.ndarray) -> float:
    pieces = zip(_pieces(t_s, 1), _pieces(power_w, 1), strict=True)
    return float(sum(np.einsum("i,i", np.diff(t), w[1:] + w[:-1]) for t, w in pieces)) / 2


def _median(values: np.ndarray) -> float:
    """Reorders `values` in place."""
    middle = len(values) // 2
    values.partition(middle)
    return float(values[middle] + values[: len(values) - middle].max()) / 2


def _stretches(mask: np.ndarray) -> np.ndarray:
    """A row of (first, one past the last) for each stretch of True."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def _over_each(operation: np.ufunc, values: np.ndarray, first: np.ndarray, end: np.ndarray) -> np.ndarray:
    """The sum or the maximum of each `values[first:end]`. None of them is empty, and they come in order."""
    bounds = np.column_stack([first, end]).ravel()
    return operation.reduceat(values, bounds[:-1] if end[-1] == len(values) else bounds)[::2]


def _lowest_held_w(power_w: np.ndarray) -> float:
    if len(power_w) < 3 * HELD_SAMPLES:
        return float(power_w.min())
    return float(min(np.maximum(np.maximum(w[:-2], w[1:-1]), w[2:]).min() for w in _pieces(power_w, 2)))


def _floor(power_w: np.ndarray) -> tuple[float, float]:
    """The lowest level that the trace holds, and the power that is clearly above it."""
    near = power_w <= IDLE_BAND * _lowest_held_w(power_w) + 1
    stride = 1 + int(np.count_nonzero(near)) // SAMPLES_AT_ONCE  # A median needs no more samples than that.
    if not near[::stride].any():
        stride = 1
    near = near[::stride]
    level_w = _median(power_w[::stride][near])
    after_w = power_w[1::stride]
    steps_w = after_w[near[: len(after_w)]] - power_w[:-1:stride][near[: len(after_w)]]
    noise_w = _median(np.abs(steps_w, out=steps_w)) if len(steps_w) else 0.0
    return level_w, level_w + max(CLEAR_SHARE * level_w, CLEAR_W, CLEAR_NOISES * noise_w)


def _above_shelf(power_w: np.ndarray, idle_w: float) -> tuple[np.ndarray, float] | None:
    """The bursts within a stretch and the level between them, if it is really the shelf of an open CUDA context."""
    inner_w = power_w[HELD_SAMPLES:-HELD_SAMPLES]  # Without the way up from idle and the way back down.
    if inner_w.min() >= 2 * idle_w:
        return None
    shelf_w, above_w = _floor(inner_w)
    on_shelf = power_w <= above_w
    low = shelf_w < 2 * idle_w and shelf_w - idle_w < SHELF_HEIGHT_SHARE * (np.quantile(power_w, 0.99) - idle_w)
    if not low or on_shelf.mean() <= SHELF_TIME_SHARE:
        return None
    if (np.diff(_stretches(on_shelf)) >= HELD_SAMPLES).sum() < 2:
        return None
    return _stretches(~on_shelf), shelf_w


def _active(power_w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Stretches above the floor and the idle power of each, without short blips that are small beside the tallest."""
    floor_w, threshold_w = _floor(power_w)
    outer = _stretches(power_w > threshold_w)
    whole, parts = np.ones(len(outer), bool), []
    for at in np.flatnonzero(np.diff(outer) > SHELF_SAMPLES).tolist():
        first, end = outer[at].tolist()
        if shelf := _above_shelf(power_w[first:end], floor_w):
            whole[at] = False
            parts.append((first + shelf[0], shelf[1]))
    if parts:
        # A context that is open and does no work only reaches the shelf, where the others have their bursts on top.
        shelf_w = np.median([level_w for _, level_w in parts])
        whole &= np.abs(_over_each(np.maximum, power_w, *outer.T) - shelf_w) > CLEAR_SHARE * shelf_w
    parts.append((outer[whole], floor_w))
    found = np.concatenate([stretches for stretches, _ in parts])
    order = np.argsort(found[:, 0])
    found, idle_w = found[order], np.concatenate([np.full(len(some), level_w) for some, level_w in parts])[order]
    if not len(found):
        return found, idle_w
    heights_w = _over_each(np.maximum, power_w, *found.T) - idle_w
    notable = (found[:, 1] - found[:, 0] >= HELD_SAMPLES) | (heights_w > heights_w.max() / 4)
    return found[notable], idle_w[notable]


def _heights_w(rows_w: np.ndarray, idle_w: np.ndarray) -> np.ndarray:
    """How far above idle the median of each row's upper half is. Sorts the rows in place."""
    rows_w.sort()
    below, part = divmod(0.95 * (rows_w.shape[1] - 1), 1)
    near_top_w = rows_w[:, int(below) : int(below) + 2]
    top_w = near_top_w[:, 0] + part * (near_top_w[:, -1] - near_top_w[:, 0])
    lower = (rows_w < ((idle_w + top_w) / 2)[:, None]).sum(axis=1)
    middle, rows = lower + rows_w.shape[1] - 1, np.arange(len(rows_w))
    return np.asarray((rows_w[rows, middle // 2] + rows_w[rows, (middle + 1) // 2]) / 2 - idle_w)


def _shapes(power_w: np.ndarray, found: np.ndarray, idle_w: np.ndarray) -> tuple[np.ndarray, dict[float, np.ndarray]]:
    """Each burst's height, and for each share of it the first and last sample that reach it."""
    height_w = np.empty(len(found))
    reaching = {share: np.empty_like(found) for share in (EDGE_SHARE, SHARP_EDGE_SHARE, STABLE_SHARE)}
    lengths = found[:, 1] - found[:, 0]
    for length in np.unique(lengths).tolist():  # Bursts of one length form a matrix.
        these = np.flatnonzero(lengths == length)
        first, windows_w = found[these, 0], sliding_window_view(power_w, length)
        height_w[these] = _heights_w(windows_w[first], idle_w[these])
        rows_w = windows_w[first]
        top_w = rows_w.max(axis=1)
        for share, samples in reaching.items():
            reached = rows_w >= np.minimum(idle_w[these] + share * height_w[these], top_w)[:, None]
            samples[these, 0] = first + reached.argmax(axis=1)
            samples[these, 1] = first + length - 1 - reached[:, ::-1].argmax(axis=1)
    return height_w, reaching


def _crossings_s(t_s: np.ndarray, power_w: np.ndarray, inside: np.ndarray, level_w: np.ndarray | float) -> np.ndarray:
    """When the power passes a level before each row's first sample, and after its last."""
    outside = np.clip(inside + np.array([-1, 1]), 0, len(t_s) - 1)
    inside_w, outside_w = power_w[inside], power_w[outside]
    crosses = (outside_w < level_w) & (level_w <= inside_w)
    share = np.divide(inside_w - level_w, inside_w - outside_w, out=np.zeros(inside.shape), where=crosses)
    return np.asarray(t_s[inside] + share * (t_s[outside] - t_s[inside]))


def _integrals_j(t_s: np.ndarray, power_w: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
    totals_j = np.zeros(len(first))
    for at in range(0, len(first), BURSTS_AT_ONCE):
        these = slice(at, at + BURSTS_AT_ONCE)
        start, end = first[these].min(), last[these].max()
        for side_w in (power_w[start:end], power_w[start + 1 : end + 1]):
            areas_j = np.diff(t_s[start : end + 1])
            areas_j *= side_w
            totals_j[these] += _over_each(np.add, areas_j, first[these] - start, last[these] - start) / 2
            del areas_j
    return totals_j


def find_bursts(t_s: np.ndarray, power_w: np.ndarray, threshold_w: float | None = None) -> list[Burst]:
    if len(power_w) < HELD_SAMPLES:
        return []
    if threshold_w is None:
        found, idle_w = _active(power_w)
    else:
        found, below = _stretches(power_w > threshold_w), power_w <= threshold_w
        idle_w = np.full(len(found), _median(power_w[below]) if below.any() else threshold_w)
    if not len(found):
        return []
    height_w, reaching = _shapes(power_w, found, idle_w)
    outer, half, stable = reaching[EDGE_SHARE], reaching[SHARP_EDGE_SHARE], reaching[STABLE_SHARE]
    if threshold_w is None:
        # A ramp of a few samples is the sensor's blur of a sharp edge.
        sharp = np.abs(half - outer) <= BLUR_SAMPLES / 2
        level_w = idle_w[:, None] + np.where(sharp, SHARP_EDGE_SHARE, EDGE_SHARE) * height_w[:, None]
        start_s, end_s = _crossings_s(t_s, power_w, np.where(sharp, half, outer), level_w).T
    else:
        outer = found - np.array([0, 1])
        start_s, end_s = _crossings_s(t_s, power_w, outer, threshold_w).T
    first = np.maximum(np.maximum(found[:, 0] - 1, outer[:, 0] - BLUR_SAMPLES), 0)
    last = np.minimum(np.minimum(found[:, 1], outer[:, 1] + BLUR_SAMPLES), len(t_s) - 1)
    energy_j = _integrals_j(t_s, power_w, first, last) - idle_w * (t_s[last] - t_s[first] - (end_s - start_s))
    stable_w = _over_each(np.add, power_w, stable[:, 0], stable[:, 1] + 1) / (stable[:, 1] + 1 - stable[:, 0])
    columns = (start_s, *t_s[stable].T, end_s, energy_j, stable_w, idle_w)
    return list(map(Burst, *(column.tolist() for column in columns)))


def variation_pct(values: list[float]) -> float | None:
    """The coefficient of variation."""
    if len(values) < 2 or not np.mean(values):
        return None
    return float(100 * np.std(values, ddof=1) / np.mean(values))

"""Splitting a power trace into idle, ramp-up, stable and ramp-down. Every level comes from the trace itself."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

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


class _Stretch(NamedTuple):
    first: int
    end: int
    idle_w: float


def integral_j(t_s: np.ndarray, power_w: np.ndarray) -> float:
    steps_s = t_s[1:] - t_s[:-1]
    return float(np.einsum("i,i", steps_s, power_w[1:]) + np.einsum("i,i", steps_s, power_w[:-1])) / 2


def _quantile(ordered: np.ndarray, share: float) -> float:
    """Of sorted values. NumPy's own takes fifty times as long, and a long log has 100,000 bursts."""
    below, part = divmod(share * (len(ordered) - 1), 1)
    low, high = ordered.item(int(below)), ordered.item(min(int(below) + 1, len(ordered) - 1))
    return low + part * (high - low)


def _median(values: np.ndarray) -> float:
    """Sorts `values` in place."""
    values.sort()
    return _quantile(values, 0.5)


def _stretches(mask: np.ndarray) -> list[list[int]]:
    """The (first, one past the last) index of each stretch of True."""
    padded = np.zeros(len(mask) + 2, bool)
    padded[1:-1] = mask
    return (padded[1:] != padded[:-1]).nonzero()[0].reshape(-1, 2).tolist()


def _lowest_held_w(power_w: np.ndarray) -> float:
    if len(power_w) < 3 * HELD_SAMPLES:
        return float(power_w.min())
    highest_w = np.maximum(power_w[:-2], power_w[1:-1])
    return float(np.maximum(highest_w, power_w[2:], out=highest_w).min())


def _floor(power_w: np.ndarray) -> tuple[float, float]:
    """The lowest level that the trace holds, and the power that is clearly above it."""
    near = power_w <= IDLE_BAND * _lowest_held_w(power_w) + 1
    level_w = _median(power_w[near])
    steps_w = power_w[1:][near[:-1]]
    steps_w -= power_w[:-1][near[:-1]]
    noise_w = _median(np.abs(steps_w, out=steps_w)) if len(steps_w) else 0.0
    return level_w, level_w + max(CLEAR_SHARE * level_w, CLEAR_W, CLEAR_NOISES * noise_w)


def _above_shelf(power_w: np.ndarray, idle_w: float) -> list[_Stretch] | None:
    """The bursts within a stretch, if it is really the shelf of an open CUDA context."""
    if len(power_w) <= SHELF_SAMPLES:
        return None
    inner_w = power_w[HELD_SAMPLES:-HELD_SAMPLES]  # Without the way up from idle and the way back down.
    if inner_w.min() >= 2 * idle_w:
        return None
    shelf_w, above_w = _floor(inner_w)
    on_shelf = power_w <= above_w
    low = shelf_w < 2 * idle_w and shelf_w - idle_w < SHELF_HEIGHT_SHARE * (_quantile(np.sort(power_w), 0.99) - idle_w)
    if not low or on_shelf.mean() <= SHELF_TIME_SHARE:
        return None
    if sum(end - first >= HELD_SAMPLES for first, end in _stretches(on_shelf)) < 2:
        return None
    return [_Stretch(first, end, shelf_w) for first, end in _stretches(~on_shelf)]


def _active(power_w: np.ndarray) -> list[_Stretch]:
    """Stretches above the floor, without short blips that are small beside the tallest."""
    idle_w, threshold_w = _floor(power_w)
    found = []
    for first, end in _stretches(power_w > threshold_w):
        inner = _above_shelf(power_w[first:end], idle_w)
        if inner is None:
            found.append(_Stretch(first, end, idle_w))
        else:
            found += [_Stretch(first + one.first, first + one.end, one.idle_w) for one in inner]
    heights_w = [power_w[one.first : one.end].max() - one.idle_w for one in found]
    notable_w = max(heights_w, default=0) / 4
    pairs = zip(found, heights_w, strict=True)
    return [one for one, height_w in pairs if one.end - one.first >= HELD_SAMPLES or height_w > notable_w]


def _crossing(t_s: np.ndarray, power_w: np.ndarray, inside: int, outside: int, level_w: float) -> float:
    """When the power passes a level between two neighbouring samples."""
    if not 0 <= outside < len(t_s) or not power_w.item(outside) < level_w <= power_w.item(inside):
        return t_s.item(inside)
    share = (level_w - power_w.item(outside)) / (power_w.item(inside) - power_w.item(outside))
    return t_s.item(outside) + share * (t_s.item(inside) - t_s.item(outside))


def _burst(t_s: np.ndarray, power_w: np.ndarray, stretch: _Stretch, given_w: float | None) -> Burst:
    first, end, idle_w = stretch
    inner_w = power_w[first:end]
    ordered_w = np.sort(inner_w)
    upper_half_w = ordered_w[ordered_w.searchsorted((idle_w + _quantile(ordered_w, 0.95)) / 2) :]
    height_w = _quantile(upper_half_w, 0.5) - idle_w

    def reaching(share: float) -> tuple[int, int]:
        """The first and last sample at this share of the height."""
        reached = (inner_w >= min(idle_w + share * height_w, ordered_w.item(-1))).nonzero()[0]
        return first + reached.item(0), first + reached.item(-1)

    def edge_s(half: int, outer: int, outwards: int) -> float:
        if given_w is not None:
            return _crossing(t_s, power_w, outer, outer + outwards, given_w)
        # A ramp of a few samples is the sensor's blur of a sharp edge.
        if abs(half - outer) <= BLUR_SAMPLES / 2:
            return _crossing(t_s, power_w, half, half + outwards, idle_w + SHARP_EDGE_SHARE * height_w)
        return _crossing(t_s, power_w, outer, outer + outwards, idle_w + EDGE_SHARE * height_w)

    stable_first, stable_last = reaching(STABLE_SHARE)
    half_first, half_last = reaching(SHARP_EDGE_SHARE)
    outer_first, outer_last = reaching(EDGE_SHARE) if given_w is None else (first, end - 1)
    start_s = edge_s(half_first, outer_first, outwards=-1)
    end_s = edge_s(half_last, outer_last, outwards=1)
    blurred = slice(max(first - 1, outer_first - BLUR_SAMPLES, 0), min(end + 1, outer_last + BLUR_SAMPLES + 1))
    energy_j = integral_j(t_s[blurred], power_w[blurred] - idle_w) + idle_w * (end_s - start_s)
    stable_w = float(power_w[stable_first : stable_last + 1].sum()) / (stable_last + 1 - stable_first)
    return Burst(start_s, t_s.item(stable_first), t_s.item(stable_last), end_s, energy_j, stable_w, idle_w)


def find_bursts(t_s: np.ndarray, power_w: np.ndarray, threshold_w: float | None = None) -> list[Burst]:
    if len(power_w) < HELD_SAMPLES:
        return []
    if threshold_w is None:
        stretches = _active(power_w)
    else:
        below_w = power_w[power_w <= threshold_w]
        idle_w = _median(below_w) if len(below_w) else threshold_w
        stretches = [_Stretch(first, end, idle_w) for first, end in _stretches(power_w > threshold_w)]
    return [_burst(t_s, power_w, stretch, threshold_w) for stretch in stretches]


def variation_pct(values: list[float]) -> float | None:
    """The coefficient of variation."""
    if len(values) < 2 or not np.mean(values):
        return None
    return float(100 * np.std(values, ddof=1) / np.mean(values))

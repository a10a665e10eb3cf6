"""Splitting a power trace into idle, ramp-up, stable and ramp-down. Every level comes from the trace itself."""

from dataclasses import dataclass

import numpy as np

EDGE_SHARE = 0.15
STABLE_SHARE = 0.9
BLUR_SAMPLES = 4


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


def _stretches(mask: np.ndarray) -> np.ndarray:
    """The (first, one past the last) index of each stretch of True."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def _floor(power_w: np.ndarray) -> tuple[float, float]:
    """The lowest level that the trace holds for three samples, and the power that is clearly above it."""
    held_w = np.maximum(np.maximum(power_w[:-2], power_w[1:-1]), power_w[2:]) if len(power_w) > 8 else power_w
    near = power_w <= 1.08 * held_w.min() + 1
    level_w = float(np.median(power_w[near]))
    steps_w = np.abs(np.diff(power_w))[near[:-1]]
    noise_w = 1.05 * float(np.median(steps_w)) if len(steps_w) else 0.0
    return level_w, level_w + max(0.1 * level_w, 2.0, 5 * noise_w)


def _active(power_w: np.ndarray) -> list[tuple[int, int, float]]:
    """Stretches above the floor, with their floor. An open CUDA context is a higher floor with bursts of its own."""
    level_w, threshold_w = _floor(power_w)
    found = []
    for first, end in _stretches(power_w > threshold_w):
        inner_w = power_w[first:end]
        if len(inner_w) > 20:
            # Trimming drops the way up from the lower floor and the way back down.
            shelf_w, above_w = _floor(inner_w[3:-3])
            on_shelf = inner_w <= above_w
            low = shelf_w - level_w < 0.3 * (np.percentile(inner_w, 99) - level_w) and shelf_w < 2 * level_w
            if low and on_shelf.mean() > 0.15 and (np.diff(_stretches(on_shelf)) >= 3).sum() > 1:
                found += [(first + a, first + b, shelf_w) for a, b in _stretches(~on_shelf)]
                continue
        found.append((first, end, level_w))
    return found


def _crossing(t_s: np.ndarray, power_w: np.ndarray, inside: int, outside: int, level_w: float) -> float:
    if not 0 <= outside < len(t_s) or not power_w[outside] < level_w <= power_w[inside]:
        return float(t_s[inside])
    return float(np.interp(level_w, power_w[[outside, inside]], t_s[[outside, inside]]))


def _burst(t_s: np.ndarray, power_w: np.ndarray, first: int, end: int, idle_w: float, given_w: float | None) -> Burst:
    inner_w = power_w[first:end]
    height_w = float(np.median(inner_w[inner_w >= (idle_w + np.percentile(inner_w, 95)) / 2])) - idle_w

    def reaching(share: float) -> np.ndarray:
        return first + np.flatnonzero(inner_w >= min(idle_w + share * height_w, inner_w.max()))[[0, -1]]

    stable, half, outer = reaching(STABLE_SHARE), reaching(0.5), reaching(EDGE_SHARE if given_w is None else -np.inf)
    edges_s = []
    for side, step in enumerate((-1, 1)):
        # A ramp of a few samples is the sensor's blur of a sharp edge, and the edge lies at half height.
        sharp = given_w is None and abs(half[side] - outer[side]) <= BLUR_SAMPLES / 2
        index, share = (half[side], 0.5) if sharp else (outer[side], EDGE_SHARE)
        edges_s.append(_crossing(t_s, power_w, index, index + step, given_w or idle_w + share * height_w))
    whole = slice(max(first - 1, outer[0] - BLUR_SAMPLES, 0), min(end + 1, outer[1] + BLUR_SAMPLES + 1))
    excess_w = power_w[whole] - idle_w
    energy_j = float(np.diff(t_s[whole]) @ (excess_w[1:] + excess_w[:-1]) / 2) + idle_w * (edges_s[1] - edges_s[0])
    stable_w = float(power_w[stable[0] : stable[1] + 1].mean())
    return Burst(edges_s[0], float(t_s[stable[0]]), float(t_s[stable[1]]), edges_s[1], energy_j, stable_w, idle_w)


def find_bursts(t_s: np.ndarray, power_w: np.ndarray, threshold_w: float | None = None) -> list[Burst]:
    if len(power_w) < 3:
        return []
    if threshold_w is None:
        stretches = _active(power_w)
        tallest_w = max((power_w[a:b].max() - idle_w for a, b, idle_w in stretches), default=0)
        stretches = [(a, b, w) for a, b, w in stretches if b - a >= 3 or power_w[a:b].max() - w > tallest_w / 4]
    else:
        below_w = power_w[power_w <= threshold_w]
        idle_w = float(np.median(below_w)) if len(below_w) else threshold_w
        stretches = [(a, b, idle_w) for a, b in _stretches(power_w > threshold_w)]
    return [_burst(t_s, power_w, *stretch, threshold_w) for stretch in stretches]


def variation_pct(values: list[float]) -> float | None:
    """The coefficient of variation."""
    return float(100 * np.std(values, ddof=1) / np.mean(values)) if len(values) > 1 and np.mean(values) else None

"""Making sense of a log's times: their order, their gaps, and GPUs that take turns."""

import itertools
from typing import NamedTuple

import numpy as np

from orchestrator.units import duration_text

SINCE_1970_S = (9e8, 4.2e9)
"""The years 1998 to 2103."""
MOST_GPUS_IN_TURN = 16
LONGEST_QUERY_S = 0.2
"""Rows of one tick are no further apart than it takes to query a GPU."""
EXAMINED_SAMPLES = 4096
MOST_JOINED_LOGS = 100
HOUR_S = 3600
REPEATED_HOUR_SLACK_S = 300
MINUTE_S = 60.0
GAP_STEPS = 10
"""A step this many times as long as those around it is a gap, unless it is shorter than SHORTEST_GAP_S."""
SHORTEST_GAP_S = 2.0
"""A busy host or driver stalls a logger for up to about this long."""


def typical(values: np.ndarray, above: float = -np.inf) -> float:
    """The lower median, from few enough values that a long log is not copied."""
    # A prime stride cannot fall in step with GPUs that take turns.
    few = values[:: 1 if len(values) < 1 << 18 else 101]
    spread = np.sort(few[few > above] if (few > above).any() else values[values > above])
    return float(spread[(len(spread) - 1) // 2])


def evenly_spaced(steps: np.ndarray, tolerance: float = 0.25) -> bool:
    """Whether four in five steps are alike, as a sampler's are."""
    if not len(steps):
        return False
    usual = typical(steps)
    return usual > 0 and bool(np.mean(np.abs(steps - usual) <= tolerance * usual) >= 0.8)


def _tick_sizes(t_s: np.ndarray, within_s: float) -> np.ndarray:
    return np.diff(np.flatnonzero(np.abs(np.diff(t_s)) > within_s), prepend=-1, append=len(t_s) - 1)


def turns_by_time(t_s: np.ndarray) -> tuple[int, np.ndarray] | None:
    """The number of rows that are written together at nearly every tick, and the number at each."""
    head_s = t_s[:EXAMINED_SAMPLES]
    steps_s = np.abs(np.diff(head_s))
    for count in range(2, min(MOST_GPUS_IN_TURN, len(head_s) // 2) + 1):
        between_s = typical(steps_s[: len(steps_s) // count * count].reshape(-1, count).max(axis=1))
        within_s = min(between_s / 2, LONGEST_QUERY_S)
        sizes = _tick_sizes(head_s, within_s)
        whole = sizes[:-1] if sizes[-1] <= count else sizes  # the last may have been cut short
        if len(sizes) > 1 and np.mean(whole == count) >= 0.85:
            return count, _tick_sizes(t_s, within_s)
    return None


def _change_w(power_w: np.ndarray, rows: int) -> float:
    """How far readings are from those that many rows before."""
    power_w = np.nan_to_num(power_w[:EXAMINED_SAMPLES])
    return float(np.abs(power_w[rows:] - power_w[:-rows]).mean())


def turns_by_power(power_w: np.ndarray) -> int | None:
    """The number of GPUs, if each reading is far from the one before and close to the one that many rows before."""
    counts = range(2, min(MOST_GPUS_IN_TURN, len(power_w) // 4) + 1)
    if not counts:
        return None
    next_w = _change_w(power_w, 1)
    if next_w <= 0.03 * np.nan_to_num(power_w[:EXAMINED_SAMPLES]).mean():
        return None
    return next((count for count in counts if _change_w(power_w, count) < 0.3 * next_w), None)


def is_one_curve(power_w: np.ndarray, count: int) -> bool:
    """Whether readings are clearly closer to their neighbours than to those `count` rows away."""
    return _change_w(power_w, 1) < 0.75 * _change_w(power_w, count)


def places_in_turn(count: int, tick_sizes: np.ndarray) -> np.ndarray:
    """Each row's place in its tick, or -1 if the tick has lost a row. The last one may simply have been cut off."""
    whole = np.append(tick_sizes[:-1] % count == 0, True).repeat(tick_sizes)
    return np.where(whole, (np.cumsum(whole, dtype=np.int32) - 1) % count, -1)


class Deduplicated(NamedTuple):
    kept: np.ndarray
    """The places of the rows that stay, in order."""
    left_out: int
    were_copies: bool


def each_period_once(t_s: np.ndarray, power_w: np.ndarray) -> Deduplicated | None:
    """Where joined logs overlap, the rows of the first. None if nothing stands twice.

    Times that count from a logger's start, and the hour that local clocks repeat, stand twice only as exact copies.
    """
    starts = np.flatnonzero(t_s[1:] < t_s[:-1]) + 1
    if not 0 < len(starts) <= min(MOST_JOINED_LOGS, 0.3 * len(t_s)):
        return None
    is_dated, were_copies = t_s[0] > SINCE_1970_S[0], True
    twice = np.zeros(len(t_s), bool)
    parts = [slice(*ends) for ends in itertools.pairwise([0, *starts.tolist(), len(t_s)])]
    for earlier, later in itertools.combinations(parts, 2):
        overlap = (t_s[later] >= t_s[earlier.start]) & (t_s[later] <= t_s[earlier.stop - 1])
        same = (t_s[earlier] >= t_s[later.start]) & (t_s[earlier] <= t_s[later.stop - 1])
        ours, theirs = power_w[later][overlap], power_w[earlier][same]
        is_copy = len(ours) > 1 and np.array_equal(ours, theirs) and bool(is_dated or np.ptp(ours))
        back_s = t_s[later.start - 1] - t_s[later.start]
        if is_copy or (is_dated and not HOUR_S - REPEATED_HOUR_SLACK_S <= back_s <= HOUR_S):
            twice[later] |= overlap
            were_copies &= is_copy or not overlap.any()
    kept = np.flatnonzero(~twice)
    return Deduplicated(kept, len(t_s) - len(kept), were_copies) if twice.any() else None


def sorting_order(t_s: np.ndarray) -> np.ndarray | None:
    """How to sort rows that are reversed or shuffled. A few long steps back are joined logs, and stay."""
    back = np.flatnonzero(t_s[1:] < t_s[:-1])
    if not len(back):
        return None
    steps_s = np.diff(t_s)
    if not (steps_s > 0).any():
        return np.arange(len(t_s))[::-1]
    restarts = len(np.unique(t_s)) < len(t_s) or -typical(steps_s[back]) > GAP_STEPS * typical(np.abs(steps_s))
    return None if restarts and len(back) < 0.3 * len(steps_s) else np.argsort(t_s, kind="stable")


def tidy(t_s: np.ndarray, warnings: list[str]) -> tuple[np.ndarray, list[int]]:
    """Times that rise from 0, and the samples before which logging was interrupted. `t_s` is overwritten."""
    t_s -= t_s[0]
    t_s.round(6, out=t_s)  # Seconds since 1970 hold no more than this in a float.
    steps_s = np.subtract(t_s[1:], t_s[:-1], out=np.empty(len(t_s) - 1, np.float32))  # Half the memory.
    restarts = np.flatnonzero(steps_s < 0)
    if len(restarts):
        warnings.append(
            "The time jumps back (a clock change, or joined logs). The parts are counted one after another."
        )
        steps_s = np.diff(t_s)
        steps_s[restarts] = max(typical(steps_s), 1e-6)
        np.cumsum(steps_s, out=t_s[1:])
    moving = None if steps_s.all() else np.flatnonzero(steps_s)
    gaps = _gaps(steps_s) if moving is None else moving[_gaps(steps_s[moving])]
    if len(gaps):
        warnings.append(
            f"Gaps in the log, which add neither time nor energy: {len(gaps)}, of "
            f"{duration_text(float(steps_s[gaps].sum()))} in all. The first is at {t_s[gaps[0]]:.6g} s."
        )
    breaks = (np.union1d(gaps, restarts) + 1).tolist() if len(gaps) or len(restarts) else []
    if moving is not None:
        for period_s in np.split(t_s, breaks):
            _spread(period_s)
        t_s -= t_s[0]
    return t_s, breaks


def _gaps(steps_s: np.ndarray) -> np.ndarray:
    """A long step among other long ones is a slower rate of logging, and no gap."""
    step_s = typical(steps_s)
    long = np.flatnonzero(steps_s > max(GAP_STEPS * step_s, SHORTEST_GAP_S))
    if not len(long):
        return long
    places = np.add.outer(long, np.array([-2, -1, 1, 2]))
    inside = (places >= 0) & (places < len(steps_s))
    around_s = np.where(inside, steps_s[places % len(steps_s)], step_s)
    usual_s = np.minimum(np.median(around_s, axis=1), around_s[:, 1:3].max(axis=1))
    return long[steps_s[long] > GAP_STEPS * usual_s]


def is_too_coarse(t_s: np.ndarray) -> bool:
    """Whether the stamps span no whole tick, from which the time between rows could be told."""
    if (span_s := np.ptp(t_s)) <= 1e-6:
        return True
    if span_s < MINUTE_S or len(t_s) <= 2 or t_s[len(t_s) // 2] not in (t_s[0], t_s[-1]):  # spares a long log the scan
        return False
    return bool(((t_s == t_s[0]) | (t_s == t_s[-1])).all())


def _spread(t_s: np.ndarray) -> None:
    """Space out, in place, samples that share one coarse stamp. The log may begin and end within a tick."""
    firsts = np.flatnonzero(np.diff(t_s, prepend=-np.inf))
    if 1 < len(firsts) < len(t_s):
        stamps_s = t_s[firsts]
        steps_s = np.diff(stamps_s) / np.diff(firsts)
        step_s = typical(steps_s[1:] if len(steps_s) > 1 else steps_s)
        stamps_s[0] = max(stamps_s[0], stamps_s[1] - step_s * firsts[1])
        end_s = t_s[-1] + step_s * (len(t_s) - firsts[-1])
        t_s[:] = np.interp(np.arange(len(t_s)), np.append(firsts, len(t_s)), np.append(stamps_s, end_s))

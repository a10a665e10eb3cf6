"""Which reading stands for a job's pace, and how far it can be trusted."""

import math
from typing import NamedTuple

from orchestrator.search.tuner.records import Counters, Observation, Signal

LEAST_DRAM_PCT = 2.0
"""Below this, traffic that is not the job's own, and the counter's resolution, are a large part of the reading."""
BACKGROUND_DRAM_PCT = 0.05
"""Traffic that does not follow the job's pace, and so hides a part of any slowdown."""
LEAST_DRAM_ERROR = 0.001
"""On an H100, traffic strayed by about this much from the pace of steady jobs that were slowed by up to a fifth."""
LEAST_ACTIVITY_PCT = 2.0
MEMORY_UTIL_PCT = (5.0, 95.0)
"""Memory utilisation comes in whole percents and stops at 100, so it follows nothing outside this range."""
SATURATED_PCT = 90.0
"""A server that is always busy takes larger batches when it is slowed, so its busy time shows nothing."""
ROUNDING_ERROR_PCT = 1 / math.sqrt(12)
"""The standard error of a reading that is rounded to a whole percent."""


class Trust(NamedTuple):
    label: str
    error_per_depth: float
    """The standard systematic error of a slowdown, as a share of the log of the clock ratio that caused it.

    No length of measuring removes it. docs/tuner-method.md gives the reason for each.
    """


TRUST = {
    Signal.WORK: Trust("the job's own count of work", 0.0),
    Signal.LATENCY: Trust("the server's latency", 0.0),
    Signal.DRAM: Trust("DRAM traffic", 0.005),
    Signal.BUSY_TIME: Trust("busy time for each unit of work", 0.02),
    Signal.ACTIVITY: Trust("SM activity × clock", 0.2),
    Signal.MEMORY_UTIL: Trust("memory utilisation", 0.25),
}


def counter_signal(counters: Counters, memory_util_pct: float | None, achieved_mhz: float | None) -> Signal | None:
    """The best of the card's own signals, given their means over a few seconds. None if none can be trusted."""
    if counters.dram_pct is not None and counters.dram_pct >= LEAST_DRAM_PCT:
        return Signal.DRAM
    if counters.sm_pct is not None and counters.sm_pct >= LEAST_ACTIVITY_PCT and achieved_mhz:
        return Signal.ACTIVITY
    if memory_util_pct is not None and MEMORY_UTIL_PCT[0] <= memory_util_pct <= MEMORY_UTIL_PCT[1]:
        return Signal.MEMORY_UTIL
    return None


def counter_pace(signal: Signal, seen: Observation) -> float | None:
    """A figure in proportion to the pace, from one of the signals that `counter_signal` gives."""
    if signal is Signal.DRAM:
        return seen.counters.dram_pct
    if signal is Signal.MEMORY_UTIL:
        return seen.memory_util_pct
    if signal is Signal.ACTIVITY and seen.counters.sm_pct is not None and seen.achieved_mhz:
        return seen.counters.sm_pct * seen.achieved_mhz
    return None


def systematic_error(signal: Signal, depth: float, reading: float) -> float:
    """The standard error of a slowdown, as a share. `depth` is the log of the baseline's clock over the setting's."""
    error = TRUST[signal].error_per_depth * depth
    if signal is Signal.DRAM:
        return math.hypot(error, depth * BACKGROUND_DRAM_PCT / reading, min(depth, LEAST_DRAM_ERROR))
    if signal is Signal.MEMORY_UTIL:
        # Rounding can hide a slowdown, but none greater than the clock can cause.
        return math.hypot(error, min(depth, ROUNDING_ERROR_PCT / reading))
    return error

"""Which refresh of the energy counter a reading shows, and which readings enclose a window."""

import math
from typing import NamedTuple

from orchestrator.meter.sensor import Sensor
from orchestrator.meter.trace import Reading, Trace

TIMING_ERROR_S = 0.001
"""Work starts and ends within about this much of the times that its program reports."""
QUIET_SLACK_S = 0.02
"""A refresh this little before the sensor is surely quiet will do."""
_REACH_S = 0.3
"""Readings this far from a window's end, beyond two refreshes, are of use to it."""
_LATEST_READ_S = 30.0
"""A stall delays the reading at a window's end. One that is later than this belongs to other work."""


class Refresh(NamedTuple):
    """A counter value, and the times at which it may have been latched (two, if it was read close to an edge)."""

    times_s: tuple[float, ...]
    energy_j: float
    read_s: float

    def precedes(self, t_s: float) -> bool:
        return min(self.read_s, self.times_s[-1]) <= t_s + TIMING_ERROR_S


class Ends(NamedTuple):
    first: Refresh
    last: Refresh


def refresh_of(reading: Reading, trace: Trace, sensor: Sensor) -> Refresh:
    edge, period_s = trace.edge, sensor.counter_period_s
    if edge is None:
        return Refresh((reading.t_s,), reading.energy_j, reading.t_s)
    drift_s = abs(reading.t_s - edge.t_s) * sensor.period_error
    doubt_s = min(reading.error_s + edge.error_s + drift_s + 2 * TIMING_ERROR_S, period_s / 2)
    steps = {math.floor((t_s - edge.t_s) / period_s) for t_s in (reading.t_s - doubt_s, reading.t_s + doubt_s)}
    return Refresh(tuple(edge.t_s + step * period_s for step in sorted(steps)), reading.energy_j, reading.t_s)


def _settled(refresh: Refresh, others: list[Refresh]) -> Refresh:
    """Decide between two possible times, by another reading that is known to show one of them."""
    if len(refresh.times_s) == 1:
        return refresh
    for other in others:
        if len(other.times_s) == 1 and other.times_s[0] in refresh.times_s:
            if other.energy_j == refresh.energy_j:
                return refresh._replace(times_s=other.times_s)
            return refresh._replace(times_s=tuple(t_s for t_s in refresh.times_s if t_s not in other.times_s))
    return refresh


def _refreshes(trace: Trace, sensor: Sensor, start_s: float, end_s: float) -> list[Refresh]:
    found = [refresh_of(reading, trace, sensor) for reading in trace.readings_between(start_s, end_s)]
    return [_settled(refresh, found) for refresh in found]


def ends_of(trace: Trace, sensor: Sensor, start_s: float, end_s: float, quiet_s: float | None) -> Ends | None:
    """The last refresh before the window, and the first quiet one after it or else the one nearest its end."""
    reach_s = 2 * sensor.counter_period_s + _REACH_S
    near_start = _refreshes(trace, sensor, start_s - reach_s, start_s + reach_s)
    near_end = _refreshes(trace, sensor, end_s - reach_s, (quiet_s or end_s) + reach_s)
    if not any(refresh.read_s >= end_s - sensor.counter_period_s for refresh in near_end):
        near_end = _refreshes(trace, sensor, end_s, end_s + _LATEST_READ_S)[:1] or near_end
    if not near_start or not near_end:
        return None
    early = [refresh for refresh in near_start if refresh.precedes(start_s)]
    quiet = [refresh for refresh in near_end if quiet_s and refresh.times_s[0] >= quiet_s - QUIET_SLACK_S]
    return Ends(
        early[-1] if early else min(near_start, key=lambda refresh: abs(refresh.times_s[0] - start_s)),
        quiet[0] if quiet else min(near_end, key=lambda refresh: abs(refresh.times_s[0] - end_s)),
    )

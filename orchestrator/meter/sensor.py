"""Learning how one card's sensor behaves, instead of assuming it."""

import math
import statistics
from dataclasses import dataclass
from enum import StrEnum, auto
from itertools import groupby, pairwise
from typing import NamedTuple

from orchestrator.clock import Clock
from orchestrator.gpu.device import Gpu, GpuState

Window = tuple[float, float]
"""A start and an end, in seconds on the meter's clock."""
HUNT_STEP_S = 0.003
EDGE_SLACK_S = 0.005
"""A busy machine blurs an edge by up to this much. More is a stall."""
_EDGES_WANTED = 5
_SHORTEST_WATCH_S = 0.2
_ABSENT_AFTER_S = 0.35
_FROZEN_AFTER_S = 1.2
_LONGEST_WATCH_S = 2.5
_USUAL_REFRESH_S = 0.1
_FADING_S = 0.06
"""An H100's reading falls to within 1% of its rest in this time."""
_SHORTEST_LEVEL_S = 0.12
_ROUND_WITHIN = 0.005
_SURE_WITHIN_S = 0.005
"""Firmware timers are whole hundredths of a second. A period that is known this well can be only one of those."""
_TIMER_ERROR = 2e-5
"""An H100 holds its 100 ms to about one part in 100,000."""
_CONTINUOUS_SHARE = 0.7
"""A counter that has moved at this share of the reads refreshes faster than it can be read."""
_STEADY = 1.05
_SHARED_RATIO = 1.15


class Counter(StrEnum):
    """How a card's energy counter behaves."""

    STEPPED = auto()
    CONTINUOUS = auto()
    FROZEN = auto()
    ABSENT = auto()
    SHARED = auto()
    """It covers more than the GPU, as that of a module with a CPU does."""


class Edge(NamedTuple):
    """The moment at which the energy counter refreshed."""

    t_s: float
    error_s: float


@dataclass
class Sensor:
    counter: Counter
    counter_period_s: float
    period_error: float
    """Relative error of the counter's period."""
    power_period_s: float
    averaging_s: float
    buffer_period_s: float | None
    idle_w: float | None

    @property
    def has_counter(self) -> bool:
        return self.counter in (Counter.STEPPED, Counter.CONTINUOUS)

    def smear_s(self, buffered: bool) -> float:
        """The time over which the power samples blur a step."""
        return self.buffer_period_s if buffered and self.buffer_period_s else self.power_period_s + self.averaging_s

    def tail_s(self, buffered: bool) -> float:
        """How long after work ends the samples are quiet again."""
        return _FADING_S + 2 * self.smear_s(buffered)

    def level_s(self, buffered: bool) -> float:
        """The time over which the power beside a window is taken."""
        return max(_SHORTEST_LEVEL_S, 1.5 * self.smear_s(buffered))

    def resting_s(self, buffered: bool) -> float:
        """The pause after which the next window can be measured on its own."""
        return self.tail_s(buffered) + self.level_s(buffered)


def _sharp_stretches(edges: list[Edge]) -> list[list[Edge]]:
    """The edges between stalls. A stall blurs one edge, and may hide any number of others."""
    bluntest_s = 2 * statistics.median_low(edge.error_s for edge in edges) + EDGE_SLACK_S
    return [list(some) for is_sharp, some in groupby(edges, lambda edge: edge.error_s <= bluntest_s) if is_sharp]


def _period(edges: list[Edge]) -> tuple[float, float]:
    """The refresh period and its relative error. A late poll may have skipped an edge."""
    stretches = [some for some in _sharp_stretches(edges) if len(some) > 1] or [edges]
    intervals_s = [b.t_s - a.t_s for some in stretches for a, b in pairwise(some)]
    span_s = sum(intervals_s)
    usual_s = statistics.median_low(intervals_s)
    period_s = span_s / sum(max(1, round(interval_s / usual_s)) for interval_s in intervals_s)
    # A refresh may show late, so the ends are in doubt by as much as the intervals scatter.
    scatter_s = max(abs(math.remainder(interval_s, period_s)) for interval_s in intervals_s)
    error = (sum(some[0].error_s + some[-1].error_s for some in stretches) + scatter_s) / span_s
    round_s = round(period_s, 2)
    if error * period_s < _SURE_WITHIN_S and abs(round_s - period_s) <= max(error, _ROUND_WITHIN) * period_s:
        return round_s, _TIMER_ERROR
    return period_s, error


def _show_the_period(edges: list[Edge]) -> bool:
    if len(edges) < _EDGES_WANTED:
        return False
    period_s, error = _period(edges)
    return error * period_s < _SURE_WITHIN_S


def _change_period_s(states: list[GpuState], highest_w: float) -> float | None:
    read = [state for state in states if state.power_w and state.power_w <= highest_w]
    changes = [b.t_s for a, b in pairwise(read) if a.power_w != b.power_w]
    return statistics.median(b - a for a, b in pairwise(changes)) if len(changes) > 2 else None


class _Watched(NamedTuple):
    edges: list[Edge]
    states: list[GpuState]
    counter_reads: int
    edges_j: list[float]


def _watch(gpu: Gpu, clock: Clock) -> _Watched:
    """Read as fast as is useful, until the counter has stepped a few times or plainly will not."""
    began_s = last_s = clock.now()
    edges: list[Edge] = []
    edges_j: list[float] = []
    states: list[GpuState] = []
    counter_reads = 0
    last_j = None
    is_shown = False
    polled_s, longest_poll_s = began_s, 0.0
    while True:
        before_s = clock.now()
        energy_j = gpu.energy_j()
        states.append(gpu.state())
        now_s = clock.now()
        if energy_j is not None:
            if last_j is not None and energy_j > last_j:
                edges.append(Edge((last_s + now_s) / 2, (now_s - last_s) / 2))
                edges_j.append(energy_j)
                is_shown = _show_the_period(edges)
            counter_reads += 1
            last_j = energy_j
            last_s = before_s
        if is_shown:
            enough_s = _SHORTEST_WATCH_S
        elif edges:
            enough_s = _LONGEST_WATCH_S
        else:
            enough_s = _FROZEN_AFTER_S if counter_reads else _ABSENT_AFTER_S
        polled_s, longest_poll_s = now_s, max(longest_poll_s, now_s - polled_s)
        if now_s - began_s - longest_poll_s > enough_s:  # a stall is no time spent watching
            return _Watched(edges, states, counter_reads, edges_j)
        clock.wait(HUNT_STEP_S - (now_s - before_s))


def _counts_more_than_the_gpu(watched: _Watched) -> bool:
    """Only a steady draw can tell, since the samples lag the counter."""
    powers_w = [state.power_w for state in watched.states if state.power_w]
    if not powers_w or max(powers_w) > _STEADY * min(powers_w):
        return False
    first, last = watched.edges[0], watched.edges[-1]
    longest_s = last.t_s - first.t_s + first.error_s + last.error_s
    return watched.edges_j[-1] - watched.edges_j[0] > _SHARED_RATIO * max(powers_w) * longest_s


def _counter(watched: _Watched) -> Counter:
    if len(watched.edges) < 2:
        return Counter.FROZEN if watched.counter_reads else Counter.ABSENT
    if _counts_more_than_the_gpu(watched):
        return Counter.SHARED
    if len(watched.edges) > _CONTINUOUS_SHARE * (watched.counter_reads - 1):
        return Counter.CONTINUOUS
    return Counter.STEPPED


def _buffer_period_s(buffered: list[tuple[float, float]], power_period_s: float) -> float | None:
    """The time between the buffer's samples. None where it is no better than polling: some cards keep one a second."""
    if len(buffered) < 4:
        return None
    spacing_s = (buffered[-1][0] - buffered[0][0]) / (len(buffered) - 1)
    return spacing_s if 0 < spacing_s < 1.5 * max(power_period_s, 0.05) else None


def _idle_w(states: list[GpuState], highest_w: float) -> float | None:
    quiet_w = [state.power_w for state in states if state.power_w and state.power_w <= highest_w]
    if quiet_w and all(state.utilization_pct == 0 for state in states):
        return statistics.median(quiet_w)
    return None


def learn(gpu: Gpu, clock: Clock) -> tuple[Sensor, Edge | None, list[tuple[float, float]]]:
    """Watch the card for about half a second. Returns its sensor, the last sharp counter edge and the buffer so far."""
    watched = _watch(gpu, clock)
    counter = _counter(watched)
    period_s, period_error = _period(watched.edges) if counter is Counter.STEPPED else (0.0, 0.0)
    highest_w = gpu.info.highest_plausible_w
    power_period_s = _change_period_s(watched.states, highest_w) or period_s or _USUAL_REFRESH_S
    buffered = gpu.drain()
    sensor = Sensor(
        counter=counter,
        counter_period_s=period_s,
        period_error=period_error,
        power_period_s=power_period_s,
        averaging_s=1.0 if gpu.info.power_is_averaged else 0.0,
        buffer_period_s=_buffer_period_s(buffered, power_period_s),
        idle_w=_idle_w(watched.states, highest_w),
    )
    return sensor, _sharp_stretches(watched.edges)[-1][-1] if counter is Counter.STEPPED else None, buffered

"""Learning how one card's sensor behaves, instead of assuming it."""

import statistics
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from orchestrator.clock import Clock
from orchestrator.gpu.device import Gpu, State

HUNT_STEP_S = 0.003
_EDGES_WANTED = 5
_SILENCE_S = 1.2
_LONGEST_S = 2.5
_USUAL_REFRESH_S = 0.1


class Edge(NamedTuple):
    """The moment at which the energy counter refreshed."""

    t_s: float
    error_s: float


@dataclass
class Sensor:
    counter: str
    """One of stepped, continuous (faster than it can be read), frozen or absent."""
    counter_period_s: float
    period_error: float
    """Relative error of the counter's period."""
    power_period_s: float
    averaging_s: float
    buffer_period_s: float | None
    idle_w: float | None

    @property
    def has_counter(self) -> bool:
        return self.counter in ("stepped", "continuous")

    def smear_s(self, buffered: bool) -> float:
        """The time over which the power samples blur a step."""
        return self.buffer_period_s if buffered and self.buffer_period_s else self.power_period_s + self.averaging_s

    def tail_s(self, buffered: bool) -> float:
        """How long after work ends the samples are quiet again."""
        return 0.06 + 2 * self.smear_s(buffered)


def _period(edges: list[Edge]) -> tuple[float, float]:
    """The refresh period and its relative error. A late poll may have skipped an edge."""
    typical_s = statistics.median_low(b.t_s - a.t_s for a, b in pairwise(edges))
    span_s = edges[-1].t_s - edges[0].t_s
    period_s = span_s / max(1, round(span_s / typical_s))
    error = (edges[0].error_s + edges[-1].error_s) / span_s
    # Firmware timers are round numbers, and an H100's holds 100 ms to a few parts in a million.
    round_s = round(period_s / 0.01) * 0.01
    if abs(round_s - period_s) <= max(error, 0.005) * period_s:
        return round_s, 2e-5
    return period_s, error


def _change_period_s(states: list[State]) -> float | None:
    changes = [b.t_s for a, b in pairwise(states) if a.power_w and b.power_w and a.power_w != b.power_w]
    return statistics.median(b - a for a, b in pairwise(changes)) if len(changes) > 2 else None


def learn(gpu: Gpu, clock: Clock) -> tuple[Sensor, Edge | None, list[tuple[float, float]]]:
    """Watch the card for about half a second. Returns its sensor, the last counter edge and the buffer so far."""
    began_s = clock.now()
    edges: list[Edge] = []
    states: list[State] = []
    readings, last_j, last_s = 0, None, began_s
    while True:
        before_s = clock.now()
        energy_j = gpu.energy_j()
        states.append(gpu.state())
        now_s = clock.now()
        if energy_j is not None:
            if last_j is not None and energy_j > last_j:
                edges.append(Edge((last_s + now_s) / 2, (now_s - last_s) / 2))
            readings, last_j, last_s = readings + 1, energy_j, before_s
        patience_s = _LONGEST_S if edges else _SILENCE_S if readings else 0.35
        if (len(edges) >= _EDGES_WANTED and now_s - began_s > 0.2) or now_s - began_s > patience_s:
            break
        clock.wait(HUNT_STEP_S - (now_s - before_s))

    period_s, error = 0.0, 0.0
    if len(edges) < 2:
        counter = "frozen" if readings else "absent"
    elif len(edges) > 0.7 * (readings - 1):
        counter = "continuous"
    else:
        counter, (period_s, error) = "stepped", _period(edges)
    power_period_s = _change_period_s(states) or period_s or _USUAL_REFRESH_S
    buffered = gpu.drain()
    spacing_s = (buffered[-1][0] - buffered[0][0]) / (len(buffered) - 1) if len(buffered) > 3 else None
    quiet_w = [state.power_w for state in states if state.power_w]
    idle = quiet_w and all(state.utilization_pct == 0 for state in states)
    sensor = Sensor(
        counter=counter,
        counter_period_s=period_s,
        period_error=error,
        power_period_s=power_period_s,
        averaging_s=1.0 if gpu.info.power_is_averaged else 0.0,
        # Some cards keep one sample a second, which is worse than polling.
        buffer_period_s=spacing_s if spacing_s and spacing_s < 1.5 * max(power_period_s, 0.05) else None,
        idle_w=statistics.median(quiet_w) if idle else None,
    )
    return sensor, edges[-1] if counter == "stepped" else None, buffered

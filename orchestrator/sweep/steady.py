"""Whether power under load has stopped moving."""

from orchestrator.gpu.device import Throttle
from orchestrator.meter.trace import Trace

SPAN_S = 0.6
CAPPED_SPAN_S = 3.0
"""The power controller overshoots and rings with a period near two seconds, so a capped GPU is watched longer."""
SENSOR_REFRESH_S = 0.1
BLOCKS = 6
MOST_TREND = 0.015
"""Between the two halves of the span, as a share of the mean."""
MOST_SPREAD = 0.08
"""Between the highest block and the lowest."""


def is_steady(trace: Trace, since_s: float, now_s: float) -> bool:
    capped = any(Throttle.POWER_CAP in state.throttle for state in trace.states_between(since_s, now_s))
    span_s = CAPPED_SPAN_S if capped else SPAN_S
    if now_s - since_s < span_s + SENSOR_REFRESH_S:
        return False
    curve = trace.curve(now_s - span_s, now_s, margin_s=2 * SENSOR_REFRESH_S)
    if curve is None:
        return True  # nothing to wait for
    block_s, half = span_s / BLOCKS, BLOCKS // 2
    blocks_j = [curve.integral_j(now_s - (i + 1) * block_s, now_s - i * block_s) for i in range(BLOCKS)]
    mean_j = sum(blocks_j) / BLOCKS
    trend = abs(sum(blocks_j[:half]) - sum(blocks_j[half:])) / half / mean_j
    return trend < MOST_TREND and (max(blocks_j) - min(blocks_j)) / mean_j < MOST_SPREAD

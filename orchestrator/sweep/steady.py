"""Whether power under load has stopped moving."""

from orchestrator.gpu.device import POWER_CAP
from orchestrator.meter.trace import Trace

SPAN_S = 0.6
CAPPED_SPAN_S = 3.0
"""The power controller overshoots and rings with a period near two seconds, so a capped GPU is watched longer."""


def is_steady(trace: Trace, since_s: float, now_s: float) -> bool:
    capped = any((state.event_reasons or 0) & POWER_CAP for state in trace.states_between(since_s, now_s))
    span_s = CAPPED_SPAN_S if capped else SPAN_S
    if now_s - since_s < span_s + 0.1:
        return False
    curve = trace.curve(now_s - span_s, now_s, margin_s=0.2)
    if curve is None:
        return True  # nothing to wait for
    block_s = span_s / 6
    blocks_j = [curve.integral_j(now_s - (i + 1) * block_s, now_s - i * block_s) for i in range(6)]
    mean_j = sum(blocks_j) / 6
    trend = abs(sum(blocks_j[:3]) - sum(blocks_j[3:])) / 3 / mean_j
    return trend < 0.015 and (max(blocks_j) - min(blocks_j)) / mean_j < 0.08

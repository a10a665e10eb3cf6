"""What holds a job back, judged from the card's activity counters."""

from enum import StrEnum, auto
from typing import NamedTuple

from orchestrator.gpu.device import Activity

MOSTLY_BUSY_PCT = 70.0
"""A card that runs no kernel for more of the time than this leaves is waiting for its host."""
NEAR_BANDWIDTH_PCT = 65.0
"""A vector sum reaches 90% of an H100's bandwidth, and training, which is bound by neither, 50 to 58%."""
NEAR_PIPE_PCT = 50.0
"""A matrix product keeps its pipe over 80% busy, and training under 15%."""


class Bound(StrEnum):
    COMPUTE = auto()
    MEMORY = auto()
    HOST = auto()
    MIXED = auto()


class Bottleneck(NamedTuple):
    bound: Bound
    text: str
    """One sentence, with the figures that it rests on."""


def bottleneck(activity: Activity) -> Bottleneck | None:
    """None if the counters that it takes are missing. Judge a run at the baseline: a lower clock shifts the bound."""
    busy_pct, dram_pct = activity.graphics_pct, activity.dram_pct
    if busy_pct is None or dram_pct is None:
        return None
    if busy_pct < MOSTLY_BUSY_PCT:
        return Bottleneck(Bound.HOST, f"The job is bound by the host: the GPU worked for {busy_pct:.0f}% of the time.")
    pipes = {
        "tensor": activity.tensor_pct,
        "FP64": activity.fp64_pct,
        "FP32": activity.fp32_pct,
        "FP16": activity.fp16_pct,
        "integer": activity.integer_pct,
    }
    busiest = max(((pct, name) for name, pct in pipes.items() if pct is not None), default=None)
    traffic = f"it used {dram_pct:.0f}% of the memory's bandwidth"
    if dram_pct >= NEAR_BANDWIDTH_PCT and (busiest is None or dram_pct >= busiest[0]):
        return Bottleneck(Bound.MEMORY, f"The job is bound by memory: {traffic}.")
    if busiest is None:
        return None
    pipe_pct, pipe = busiest
    figures = f"the {pipe} units worked for {pipe_pct:.0f}% of the time, and {traffic}"
    if pipe_pct >= NEAR_PIPE_PCT:
        return Bottleneck(Bound.COMPUTE, f"The job is bound by compute: {figures}.")
    return Bottleneck(Bound.MIXED, f"Neither compute nor memory alone bounds the job: {figures}.")

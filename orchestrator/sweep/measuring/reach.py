"""Learning from a sweep's runs how high its card's clock really goes."""

from collections.abc import Sequence

from orchestrator.flags import Flag
from orchestrator.gpu.reach import remember
from orchestrator.hardware import GpuInfo
from orchestrator.paths import Home
from orchestrator.records import Origin, Run
from orchestrator.spec.plan import Plan
from orchestrator.sweep.measuring.verdict import GRAPHICS_SHORTFALL_MHZ


def _met_ceiling(run: Run) -> bool:
    if run.graphics_mhz is None or run.achieved_mhz is None or Flag.CLOCK_BELOW_REQUEST not in run.flags:
        return False
    return run.achieved_mhz < run.graphics_mhz - GRAPHICS_SHORTFALL_MHZ


def reachable_mhz(gpu: GpuInfo, runs: Sequence[Run]) -> int | None:
    """The highest clock under load, if the card is known to stop short of its list: from these runs, or before."""
    loaded = [run for run in runs if run.usable and Flag.GPU_IDLE not in run.flags]
    seen_mhz = [round(run.achieved_mhz) for run in loaded if run.achieved_mhz is not None]
    setter_is_deaf = any(Flag.CLOCK_NOT_APPLIED in run.flags for run in runs)
    if gpu.reachable_mhz is not None:
        seen_mhz.append(gpu.reachable_mhz)  # a heavy job on a hot day must not lower it for the next
    elif setter_is_deaf or not any(map(_met_ceiling, loaded)):
        return None
    top_mhz = max(gpu.graphics_clocks(), default=0)
    return max(seen_mhz) if max(seen_mhz) < top_mhz - GRAPHICS_SHORTFALL_MHZ else None


def learn_reach(home: Home, plan: Plan, runs: Sequence[Run]) -> None:
    """For later sweeps. This one's plan stays as it was stored."""
    if len(plan.gpus) > 1 or plan.gpus[0].origin != Origin.MEASURED:
        return  # a group's runs hold the mean of its cards
    (gpu,) = plan.gpus
    clock_mhz = reachable_mhz(gpu, runs)
    if clock_mhz != gpu.reachable_mhz:
        remember(home, gpu, clock_mhz)

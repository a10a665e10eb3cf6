"""What a job has saved, going by what a sweep found for its setting."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from orchestrator.gpu.standing import Baseline
from orchestrator.hardware import GpuInfo
from orchestrator.records import Sum

SHORTEST_WORK_S = 0.1
FAR_OFF = 0.25
"""A draw that differs from the sweep's by more than this share is that of other work than it measured."""


@dataclass(frozen=True)
class Expectation:
    source: str
    """The id of the sweep or tuning."""
    name: str
    power_w: float | None
    """Its mean draw at this setting, for as many GPUs as the job has."""
    saving_pct: float | None
    saving_ci_pct: tuple[float, float] | None
    baseline: Baseline = Baseline()


class Saving(NamedTuple):
    saved_j: float | None = None
    saved_ci_j: tuple[float, float] | None = None
    warning: str | None = None
    """Why none is claimed, or none for some of the GPUs."""
    uuids: Sequence[str] = ()
    """The GPUs on which it was made."""


def _saved_j(energy_j: float, saving_pct: float) -> float:
    """The baseline would have used `energy_j / (1 - share)` for the same work."""
    return energy_j * saving_pct / (100 - saving_pct)


def _unlike(power_w: float, expected_w: float) -> bool:
    return abs(power_w - expected_w) > FAR_OFF * expected_w


def _saving_on(expected: Expectation, energy_j: float) -> Saving:
    assert expected.saving_pct is not None
    interval = expected.saving_ci_pct
    if interval is None or max(interval) >= 100:
        return Saving(_saved_j(energy_j, expected.saving_pct))
    low_pct, high_pct = interval
    return Saving(_saved_j(energy_j, expected.saving_pct), (_saved_j(energy_j, low_pct), _saved_j(energy_j, high_pct)))


def _without_idling(used: Sum, expected_w: float) -> Sum:
    """Less the idle time that the sweep did not have. A setting is not known to save anything while nothing runs."""
    if used.idle_s <= 0 or (idle_w := used.idle_j / used.idle_s) >= expected_w:
        return used
    idle_s = min(used.idle_s, max(0.0, expected_w * used.metered_s - used.energy_j) / (expected_w - idle_w))
    return Sum(max(0.0, used.energy_j - idle_w * idle_s), used.metered_s - idle_s)


def estimate(expected: Expectation, gpus: Sequence[GpuInfo], sums: Sequence[Sum]) -> Saving:
    """`gpus` are as the lease found them. Their sums cover only the time under the setting."""
    if not all(one.metered_s > 0 for one in sums) or expected.power_w is None or expected.saving_pct is None:
        return Saving()
    if changed := next((gpu for gpu in gpus if not expected.baseline.holds_on(gpu)), None):
        return Saving(
            warning=f"{changed} has another hold or limit than when {expected.name} measured its baseline, "
            "so no saving is claimed."
        )
    each_w = expected.power_w / len(gpus)
    working = {gpu.uuid: _without_idling(one, each_w) for gpu, one in zip(gpus, sums, strict=True)}
    longest_s = max(one.metered_s for one in working.values())
    draws_w = {uuid: one.energy_j / max(longest_s, SHORTEST_WORK_S) for uuid, one in working.items()}
    # A job gets every visible GPU unless it is told otherwise, and may well use only some.
    used = [uuid for uuid, draw_w in draws_w.items() if draw_w >= (1 - FAR_OFF) * each_w]
    if not _unlike(sum(draws_w.values()), expected.power_w):
        used = [uuid for uuid, one in working.items() if one.metered_s >= SHORTEST_WORK_S]
    drawn_w = fmean([draws_w[uuid] for uuid in used] or [max(one.energy_j / one.metered_s for one in sums)])
    if not used or _unlike(drawn_w, each_w):
        return Saving(
            warning=f"The job drew {drawn_w:.0f} W on a GPU, where {expected.name} saw {each_w:.0f} W at this setting. "
            "Its answer may not hold for this job, so no saving is claimed."
        )
    saving = _saving_on(expected, sum(working[uuid].energy_j for uuid in used))._replace(uuids=used)
    if listed := ", ".join(str(gpu.index) for gpu in gpus if gpu.uuid not in used):
        return saving._replace(
            warning=f"The job made little use of GPU {listed}, which the saving leaves out. "
            "Name its own with --gpus, to leave the others free."
        )
    return saving

"""What a job has saved, going by what a sweep found for its setting."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from orchestrator.hardware import GpuInfo
from orchestrator.knobs import GRAPHICS_LOCK, LIMIT, LOCKS
from orchestrator.records import Json, Sum

SHORTEST_WORK_S = 0.1
FAR_OFF = 0.25
"""A draw that differs from the sweep's by more than this share is that of other work than it measured."""


def _clocks_of(held: Mapping[str, list[int]]) -> dict[str, list[int]]:
    """A lock's floor makes no difference under load."""
    locks = {lock.name for lock in LOCKS}
    return {name: value[1:] if name in locks else value for name, value in held.items() if name != LIMIT.name}


def kept_at(gpu: GpuInfo) -> dict[str, list[int]]:
    """All that holds a card down when nothing of a job's is set, by the names of the controls."""
    others = {GRAPHICS_LOCK.name: gpu.found_lock_mhz, "power_profiles": gpu.power_profiles}
    return {name: value for name, value in others.items() if value} | gpu.held


@dataclass(frozen=True)
class Baseline:
    """The state of the card that a saving was measured against."""

    held: Mapping[str, list[int]] = field(default_factory=dict)
    needed_limit_w: float | None = None
    """A lower limit would have slowed it. Where that is not known, any held cap may have."""
    binding_limit_w: float | None = None
    """A limit that held it down, or may have, so that it would have been another under a higher one."""
    moved: bool = False
    """It was not the same for all the runs."""

    @classmethod
    def exactly(cls, gpu: GpuInfo) -> "Baseline":
        return cls(kept_at(gpu), gpu.power_limit_w, gpu.power_limit_w)

    def holds_on(self, gpu: GpuInfo) -> bool:
        if self.moved or _clocks_of(kept_at(gpu)) != _clocks_of(self.held):
            return False
        if self.needed_limit_w is None or gpu.power_limit_w is None:
            return gpu.ceiling_w is None
        return self.needed_limit_w <= gpu.power_limit_w <= (self.binding_limit_w or math.inf)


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

    @classmethod
    def from_json(cls, data: Json) -> "Expectation":
        interval_pct = data["saving_ci_pct"] and tuple(data["saving_ci_pct"])
        typed: Json = {"saving_ci_pct": interval_pct, "baseline": Baseline(**data["baseline"])}
        return cls(**data | typed)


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

"""What a job has saved, going by what a sweep found for its setting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.hardware import GpuInfo
from orchestrator.knobs import LIMIT
from orchestrator.records import Json

FAR_OFF = 0.25
"""A draw that differs from the sweep's by more than this share is that of other work than it measured."""


def _clocks_of(held: Mapping[str, list[int]]) -> dict[str, list[int]]:
    return {control: value for control, value in held.items() if control != LIMIT.name}


@dataclass(frozen=True)
class Baseline:
    """The state of the card that a saving was measured against."""

    held: Mapping[str, list[int]] = field(default_factory=dict)
    needed_limit_w: float | None = None
    """A lower limit would have slowed it. Where that is not known, any held cap may have."""

    def holds_on(self, gpu: GpuInfo) -> bool:
        if _clocks_of(gpu.held) != _clocks_of(self.held):
            return False
        if self.needed_limit_w is None or gpu.power_limit_w is None:
            return gpu.ceiling_w is None
        return gpu.power_limit_w >= self.needed_limit_w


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


def estimate(expected: Expectation, gpus: Sequence[GpuInfo], energies_j: Sequence[float], time_s: float) -> Saving:
    """`gpus` are as the lease found them. Their energies and `time_s` cover only the time under the setting."""
    if time_s <= 0 or expected.power_w is None or expected.saving_pct is None:
        return Saving()
    if changed := next((gpu for gpu in gpus if not expected.baseline.holds_on(gpu)), None):
        return Saving(
            warning=f"{changed} has another hold or limit than when {expected.name} measured its baseline, "
            "so no saving is claimed."
        )
    each_w = expected.power_w / len(gpus)
    draws_w = [energy_j / time_s for energy_j in energies_j]
    if not _unlike(sum(draws_w), expected.power_w):
        return _saving_on(expected, sum(energies_j))
    # A job gets every visible GPU unless it is told otherwise, and may well use only some.
    unused = [gpu for gpu, draw_w in zip(gpus, draws_w, strict=True) if draw_w < (1 - FAR_OFF) * each_w]
    used_w = [draw_w for gpu, draw_w in zip(gpus, draws_w, strict=True) if gpu not in unused] or [max(draws_w)]
    drawn_w = sum(used_w) / len(used_w)
    if _unlike(drawn_w, each_w):
        return Saving(
            warning=f"The job drew {drawn_w:.0f} W on a GPU, where {expected.name} saw {each_w:.0f} W at this setting. "
            "Its answer may not hold for this job, so no saving is claimed."
        )
    listed = ", ".join(str(gpu.index) for gpu in unused)
    return _saving_on(expected, sum(used_w) * time_s)._replace(
        warning=f"The job made little use of GPU {listed}, which the saving leaves out. "
        "Name its own with --gpus, to leave the others free."
    )

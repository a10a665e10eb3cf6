"""What a job has saved, going by what a sweep found for its setting."""

from dataclasses import dataclass
from typing import NamedTuple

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


class Saving(NamedTuple):
    saved_j: float | None = None
    saved_ci_j: tuple[float, float] | None = None
    doubt: str | None = None
    """Why none is claimed."""


def _saved_j(energy_j: float, saving_pct: float) -> float:
    """The baseline would have used `energy_j / (1 - share)` for the same work."""
    return energy_j * saving_pct / (100 - saving_pct)


def estimate(expected: Expectation, energy_j: float, time_s: float) -> Saving:
    """`energy_j` and `time_s` cover only the time for which the setting was in force."""
    if time_s <= 0 or expected.power_w is None or expected.saving_pct is None:
        return Saving()
    power_w = energy_j / time_s
    if abs(power_w - expected.power_w) > FAR_OFF * expected.power_w:
        return Saving(
            doubt=f"The job drew {power_w:.0f} W, where {expected.name} saw {expected.power_w:.0f} W at this setting. "
            "Its answer may not hold for this job, so no saving is claimed."
        )
    interval = expected.saving_ci_pct
    if interval is None or max(interval) >= 100:
        return Saving(_saved_j(energy_j, expected.saving_pct))
    low_pct, high_pct = interval
    return Saving(_saved_j(energy_j, expected.saving_pct), (_saved_j(energy_j, low_pct), _saved_j(energy_j, high_pct)))

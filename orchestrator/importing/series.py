"""One GPU's samples, and what follows from them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from enum import StrEnum, auto
from itertools import pairwise

import numpy as np

from orchestrator.answers.phases import Burst, find_bursts, integral_j, variation_pct
from orchestrator.records import Json

STUCK_SAMPLES = 30
"""A live sensor's last digit changes well within this many readings."""


class EnergySource(StrEnum):
    COUNTER = auto()
    SAMPLES = auto()


@dataclass
class PowerSeries:
    gpu: str
    power_w: np.ndarray
    t_s: np.ndarray | None = None
    counter_j: np.ndarray | None = None
    """Energy since the first sample."""
    breaks: list[int] = field(default_factory=list)
    """The samples before which logging was interrupted."""

    @property
    def periods(self) -> list[slice]:
        return [slice(first, end) for first, end in pairwise([0, *self.breaks, len(self.power_w)])]

    @property
    def stuck(self) -> bool:
        return len(self.power_w) >= STUCK_SAMPLES and not np.ptp(self.power_w)

    def _rise(self, values: np.ndarray | None) -> float | None:
        return None if values is None else sum(float(values[p.stop - 1] - values[p.start]) for p in self.periods)

    @property
    def logged_s(self) -> float | None:
        return self._rise(self.t_s)

    @property
    def counted_j(self) -> float | None:
        return self._rise(self.counter_j)

    @property
    def sampled_j(self) -> float | None:
        if self.t_s is None:
            return None
        return sum(integral_j(self.t_s[period], self.power_w[period]) for period in self.periods) or None

    @property
    def energy(self) -> tuple[float | None, EnergySource | None]:
        if self.counter_j is not None:
            return self.counted_j, EnergySource.COUNTER
        energy_j = self.sampled_j
        return energy_j, None if energy_j is None else EnergySource.SAMPLES


@dataclass
class BurstSummary:
    """A burst in a log without timestamps. Its times are unknown, and so is its energy unless a counter was logged."""

    start_s: float | None
    stable_start_s: float | None
    stable_end_s: float | None
    end_s: float | None
    energy_j: float | None
    stable_power_w: float
    idle_power_w: float


@dataclass
class Variation:
    stable_power: float | None
    time: float | None
    energy: float | None


@dataclass
class LogSummary:
    gpu: str
    samples: int
    mean_power_w: float
    max_power_w: float
    duration_s: float | None
    energy_j: float | None
    energy_source: EnergySource | None
    active_time_s: float | None
    active: Sequence[Burst | BurstSummary]
    variation_pct: Variation

    def to_json(self) -> Json:
        # `asdict` would copy every number of what can be 100,000 bursts.
        return vars(self) | {"active": list(map(vars, self.active)), "variation_pct": asdict(self.variation_pct)}


def _untimed(burst: Burst, ticks: np.ndarray, counter_j: np.ndarray | None) -> BurstSummary:
    energy_j = None
    if counter_j is not None:
        before_j, after_j = np.interp((burst.start_s, burst.end_s), ticks, counter_j)
        energy_j = float(after_j - before_j) or None
    return BurstSummary(None, None, None, None, energy_j, burst.stable_power_w, burst.idle_power_w)


def summarise(series: PowerSeries, threshold_w: float | None = None) -> LogSummary:
    ticks = np.arange(len(series.power_w), dtype=float) if series.t_s is None else series.t_s
    bursts = [b for period in series.periods for b in find_bursts(ticks[period], series.power_w[period], threshold_w)]
    timed = series.t_s is not None
    active: Sequence[Burst | BurstSummary] = bursts if timed else [_untimed(b, ticks, series.counter_j) for b in bursts]
    durations_s = [burst.end_s - burst.start_s for burst in bursts] if timed else None
    energy_j, source = series.energy
    return LogSummary(
        gpu=series.gpu,
        samples=len(series.power_w),
        mean_power_w=float(series.power_w.mean()),
        max_power_w=float(series.power_w.max()),
        duration_s=series.logged_s,
        energy_j=energy_j,
        energy_source=source,
        active_time_s=None if durations_s is None else sum(durations_s),
        active=active,
        variation_pct=Variation(
            stable_power=variation_pct([burst.stable_power_w for burst in active]),
            time=variation_pct(durations_s or []),
            energy=variation_pct([burst.energy_j for burst in active if burst.energy_j]),
        ),
    )

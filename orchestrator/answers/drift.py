"""How the baseline moved while the sweep went on."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.answers.intervals import t_quantile
from orchestrator.answers.quantities import ENERGY, number
from orchestrator.answers.summary import Summary

NEGLIGIBLE_PCT = 1.0


@dataclass(frozen=True)
class Drift:
    """The change in energy from the first baseline run to the last, by a line through all of them."""

    energy_pct: float
    half_width_pct: float | None

    @property
    def significant(self) -> bool:
        return self.half_width_pct is not None and abs(self.energy_pct) > max(self.half_width_pct, NEGLIGIBLE_PCT)


def drift(summaries: Sequence[Summary]) -> Drift | None:
    repeated = [summary for summary in summaries if summary.baseline and len(summary.runs) > 1]
    times = []
    offsets = []
    for summary in repeated:
        mean_j = summary.mean_of(ENERGY)
        for run, quantities in zip(summary.runs, summary.each, strict=True):
            if run.started_at and mean_j and (energy_j := number(quantities, ENERGY)):
                times.append(run.started_at)
                offsets.append(energy_j / mean_j - 1)
    if len(set(times)) < 2:
        return None
    first, last = min(times), max(times)
    shares = [(when - first) / (last - first) for when in times]
    slope, level = statistics.linear_regression(shares, offsets)
    freedom = len(times) - len(repeated) - 1
    if freedom <= 0:
        return Drift(100 * slope, None)
    scatter = sum((y - level - slope * x) ** 2 for x, y in zip(shares, offsets, strict=True)) / freedom
    middle = statistics.fmean(shares)
    error = math.sqrt(scatter / sum((share - middle) ** 2 for share in shares))
    return Drift(100 * slope, 100 * t_quantile(freedom) * error)

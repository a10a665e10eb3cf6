"""How the baseline moved between the sittings of a sweep that was extended."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from orchestrator.analysis.answer import Estimate
from orchestrator.analysis.intervals import IDENTICAL, WIDEST_LOG, t_quantile
from orchestrator.analysis.quantities import ENERGY, TIME, number, quantities_of
from orchestrator.records import Json, Run, params_key

SITTING = "sitting"
"""The key of its number among a run's details. The runs of the first, number 0, lack it."""
NEGLIGIBLE_PCT = 1.0


def sitting_of(run: Run) -> int:
    return int(run.details.get(SITTING, 0))


def _is_clear(change: Estimate) -> bool:
    if change.pct is None or change.interval_pct is None:
        return False
    low, high = change.interval_pct
    return abs(change.pct) > NEGLIGIBLE_PCT and not low <= 0 <= high


@dataclass(frozen=True)
class Shift:
    """The baselines of one extension against all those before it."""

    sitting: int
    energy: Estimate
    time: Estimate

    @property
    def significant(self) -> bool:
        return _is_clear(self.energy) or _is_clear(self.time)

    @property
    def brief(self) -> str:
        return "extended; the baseline shifted" if self.significant else "extended; no clear shift"

    def __str__(self) -> str:
        change = (
            f"Extension {self.sitting} found the baseline's energy changed by {self.energy} and its time by {self.time}"
        )
        if self.significant:
            return f"{change}. The sittings differ, so a saving that rests on both may be off by as much."
        if self.energy.interval_pct is None and self.time.interval_pct is None:
            return f"{change}. The repeats do not show how much of that is noise."
        return f"{change}, which is no clear shift."

    def to_json(self) -> Json:
        return {
            "sitting": self.sitting,
            "energy_pct": self.energy.pct,
            "energy_ci_pct": self.energy.interval_pct,
            "time_pct": self.time.pct,
            "time_ci_pct": self.time.interval_pct,
            "significant": self.significant,
        }


def _change(baselines: list[Run], sitting: int, name: str) -> Estimate:
    """A two-sample comparison on the log scale, pooled over the parameter values that both sides have."""
    sides: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    for run in baselines:
        value = number(quantities_of(run), name)
        if value is not None and 0 < value < math.inf and sitting_of(run) <= sitting:
            before, after = sides[params_key(run.params)]
            (after if sitting_of(run) == sitting else before).append(math.log(value))
    pairs = [(before, after) for before, after in sides.values() if before and after]
    if not pairs:
        return Estimate()

    def as_pct(log_ratio: float) -> float:
        return 100 * math.expm1(min(log_ratio, WIDEST_LOG))

    weights = [1 / (1 / len(before) + 1 / len(after)) for before, after in pairs]
    gap = statistics.fmean([statistics.fmean(after) - statistics.fmean(before) for before, after in pairs], weights)
    freedom = sum(len(side) - 1 for pair in pairs for side in pair)
    squares = sum(len(side) * statistics.pvariance(side) for pair in pairs for side in pair)
    if not freedom or squares < IDENTICAL:
        return Estimate(as_pct(gap))
    width = t_quantile(freedom) * math.sqrt(squares / freedom / sum(weights))
    return Estimate(as_pct(gap), (as_pct(gap - width), as_pct(gap + width)))


def shifts(runs: Iterable[Run]) -> list[Shift]:
    """One for each extension of one sweep, oldest first, as far as it has baselines to compare."""
    baselines = [run for run in runs if run.baseline and run.usable]
    sittings = sorted({sitting_of(run) for run in baselines} - {0})
    found = [Shift(n, _change(baselines, n, ENERGY), _change(baselines, n, TIME)) for n in sittings]
    return [shift for shift in found if shift.energy.pct is not None or shift.time.pct is not None]

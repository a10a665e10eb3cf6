"""How the baseline moved between the sittings of a sweep that was extended, and taking that out of its points."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from orchestrator.answers.answer import Estimate
from orchestrator.answers.intervals import IDENTICAL, WIDEST_LOG, t_quantile
from orchestrator.answers.quantities import (
    ACTIVE,
    ACTIVE_TIME,
    COSTS,
    ENERGY,
    POWER,
    TIME,
    WHOLE,
    Quantities,
    number,
    quantities_of,
)
from orchestrator.answers.summary import Summary, baselines, metric_names
from orchestrator.records import Json, Run, params_key

NEGLIGIBLE_PCT = 1.0
LEVELLED = (*COSTS, POWER, *WHOLE, *ACTIVE, "time_s", "energy_j", "power_w")
SAME_LIMIT_WITHIN = 0.02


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
    under_another_limit: bool = False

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
        if self.under_another_limit:
            return f"{change}. The card's power limit has changed, so all runs are set against the newest baseline."
        if self.significant:
            return f"{change}. The sittings differ, so each run is set against the baseline of its own sitting."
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


Baselines = Sequence[tuple[Run, Quantities]]


def _change(measured: Baselines, sitting: int, name: str) -> Estimate:
    """A two-sample comparison on the log scale, pooled over the parameter values that both sides have."""
    sides: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    for run, quantities in measured:
        value = number(quantities, name)
        if value is not None and 0 < value < math.inf and run.sitting <= sitting:
            before, after = sides[params_key(run.params)]
            (after if run.sitting == sitting else before).append(math.log(value))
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
    usable = [run for run in runs if run.baseline and run.usable]
    sittings = sorted({run.sitting for run in usable} - {0})
    measured = [(run, quantities_of(run)) for run in usable] if sittings else []
    old = _under_other_limits(usable) if sittings else set()
    found = [
        Shift(n, _change(measured, n, ENERGY), _change(measured, n, TIME), bool(old & {n - 1, n})) for n in sittings
    ]
    return [shift for shift in found if shift.energy.pct is not None or shift.time.pct is not None]


def _levelling_variance(summary: Summary, baseline: Summary) -> float:
    """A run is in effect set against the few baselines of its sitting, and not against them all."""
    ours, theirs = (Counter(run.sitting for run in one.runs) for one in (summary, baseline))
    within = sum((count / summary.count) ** 2 / max(1, theirs[sitting]) for sitting, count in ours.items())
    return max(0.0, within - 1 / baseline.count)


def _under_other_limits(baseline_runs: Iterable[Run]) -> set[int]:
    """The sittings whose baselines had another power limit than the latest's."""
    limits_w: dict[int, list[float]] = defaultdict(list)
    for run in baseline_runs:
        if run.enforced_limit_w:
            limits_w[run.sitting].append(run.enforced_limit_w)
    usual_w = {sitting: statistics.median(some) for sitting, some in limits_w.items()}
    return {n for n in usual_w if not math.isclose(usual_w[n], usual_w[max(usual_w)], rel_tol=SAME_LIMIT_WITHIN)}


def _with_todays_baseline(summaries: list[Summary]) -> list[Summary]:
    """A baseline under another power limit was another setting. It says nothing of a shift, nor of the card now."""
    old = _under_other_limits(run for summary in summaries if summary.baseline for run in summary.runs)
    recent = (one.only(lambda run: run.sitting not in old) if one.baseline else one for one in summaries)
    return [new if new.runs else one for new, one in zip(recent, summaries, strict=True)]


def levelled(summaries: list[Summary], objective: str) -> list[Summary]:
    """With the runs before each extension scaled by as much as it found the baseline changed."""
    summaries = _with_todays_baseline(summaries)
    references = baselines(summaries)
    measured = [pair for one in references.values() for pair in zip(one.runs, one.each, strict=True)]
    names = {*LEVELLED, objective, *metric_names(list(references.values()))}
    any_moved = False
    for sitting in sorted({run.sitting for run, _ in measured} - {0}):
        changes = {name: _change(measured, sitting, name) for name in names}
        moved = any(abs(changes[name].pct or 0.0) > NEGLIGIBLE_PCT for name in (ENERGY, TIME, ACTIVE_TIME, objective))
        any_moved = any_moved or moved
        # A limit may be on any metric, and one may have moved by itself.
        changes_pct = {name: change.pct or 0.0 for name, change in changes.items() if moved or _is_clear(change)}
        earlier = (seen for s in summaries for run, seen in zip(s.runs, s.each, strict=True) if run.sitting < sitting)
        for seen in earlier:
            seen |= {name: old * (1 + pct / 100) for name, pct in changes_pct.items() if (old := number(seen, name))}
    for summary in summaries if any_moved else ():
        if not summary.baseline and (baseline := references.get(summary.place.params_key)):
            summary.levelling_variance = _levelling_variance(summary, baseline)
    return summaries

"""What a point saves and costs against its baseline, and how it stands against the goal's limits."""

import math
from collections.abc import Callable, Sequence

from orchestrator.analysis import finite
from orchestrator.analysis.answer import Breach, Effect, Estimate, LimitCheck, Windows
from orchestrator.analysis.goal import Limit
from orchestrator.analysis.intervals import ratio_interval
from orchestrator.analysis.quantities import ENERGY, TIME, Quantities, counted_by_rate, number, quantities_of
from orchestrator.analysis.summary import Summary
from orchestrator.records import Run, Sweep

NOTABLE_IDLE_PCT = 10.0

Reading = Callable[[Run], float | None]


def _readings(runs: Sequence[Run], read: Reading) -> list[float]:
    return [value for run in runs if (value := read(run)) is not None and math.isfinite(value)]


def mean_reading(summary: Summary, read: Reading) -> float | None:
    values = _readings(summary.runs, read)
    return finite.mean(values) if values else None


def _change(summary: Summary, baseline: Summary, read: Reading, sign: int) -> Estimate:
    """The change in the means, with an interval from all runs, outliers too. `sign` is -1 for a saving."""
    ours, theirs = mean_reading(summary, read), mean_reading(baseline, read)
    if ours is None or not theirs:
        return Estimate()

    def as_pct(ratio: float) -> float:
        return 100 * (sign * ratio - sign)

    pct = as_pct(ours / theirs)
    if not math.isfinite(pct):
        return Estimate()
    ratios = ratio_interval(
        _readings(summary.runs + summary.outliers, read), _readings(baseline.runs + baseline.outliers, read)
    )
    if summary is baseline or ratios is None:
        return Estimate(pct)
    ends = [pct, *map(as_pct, ratios)]
    return Estimate(pct, (min(ends), max(ends)) if all(map(math.isfinite, ends)) else None)


def _effect(summary: Summary, baseline: Summary | None, energy: Reading, time: Reading) -> Effect:
    if baseline is None:
        return Effect()
    return Effect(saving=_change(summary, baseline, energy, -1), slowdown=_change(summary, baseline, time, 1))


def effect(summary: Summary, baseline: Summary | None) -> Effect:
    return _effect(
        summary, baseline, lambda run: number(quantities_of(run), ENERGY), lambda run: number(quantities_of(run), TIME)
    )


class PerUnit:
    """A run's energy and time over each of its windows, per unit of work where that is counted."""

    def __init__(self, sweep: Sweep) -> None:
        self._by_rate = counted_by_rate(sweep)

    def _divided(self, run: Run, amount: float | None) -> float | None:
        if amount is None or "units_per_s" not in run.metrics:
            return amount
        rate = run.metrics["units_per_s"]
        # A job times its own rate while it works, so that rate holds for the active window and not for the rest.
        time_s = run.active_time_s if self._by_rate else run.time_s
        return amount / rate / time_s if rate and time_s else None

    def active_energy_j(self, run: Run) -> float | None:
        return self._divided(run, run.active_energy_j)

    def active_time_s(self, run: Run) -> float | None:
        return self._divided(run, run.active_time_s)

    def whole_energy_j(self, run: Run) -> float | None:
        return self._divided(run, run.details.get("whole_energy_j", run.energy_j))

    def whole_time_s(self, run: Run) -> float | None:
        return self._divided(run, _whole_time_s(run))


def _whole_time_s(run: Run) -> float | None:
    """A run that was measured over its active window keeps the whole command's time among its details."""
    return run.details.get("whole_time_s", run.time_s)


def _idle_pct(run: Run) -> float | None:
    whole_s = _whole_time_s(run)
    return 100 * (1 - run.active_time_s / whole_s) if run.active_time_s and whole_s else None


def windows(sweep: Sweep, summary: Summary, baseline: Summary | None) -> Windows | None:
    """None unless enough of the point's runs, or of the baseline's, is idle to make a difference."""
    idle_pct = max(mean_reading(one, _idle_pct) or 0 for one in (summary, baseline) if one)
    if idle_pct <= NOTABLE_IDLE_PCT:
        return None
    per_unit = PerUnit(sweep)
    return Windows(
        idle_pct,
        whole=_effect(summary, baseline, per_unit.whole_energy_j, per_unit.whole_time_s),
        active=_effect(summary, baseline, per_unit.active_energy_j, per_unit.active_time_s),
        judged_on_active=counted_by_rate(sweep) or sweep.spec.get("workload", {}).get("window") == "active",
    )


def check_limit(limit: Limit, summary: Summary, runs: Sequence[Run]) -> LimitCheck:
    """`runs` are all of the point's, since a run that breaks a limit is often one that the means leave out."""

    def named(quantities: Quantities) -> Quantities:
        return {name: quantities.get(name) for name in sorted(limit.rule.names)}

    breaches = [Breach(run.id, named(seen)) for run in runs if not limit.rule.holds(seen := quantities_of(run))]
    return LimitCheck(limit.text, named(summary.mean), len(runs), breaches)

"""What a point saves and costs against its baseline, and how it stands against the goal's limits."""

import math
from collections.abc import Callable, Sequence

from orchestrator.analysis import finite
from orchestrator.analysis.answer import Basis, Breach, Effect, Estimate, LimitCheck, Windows
from orchestrator.analysis.curve import Fitted
from orchestrator.analysis.goal import Limit
from orchestrator.analysis.intervals import Ratio
from orchestrator.analysis.pooled import Pooled
from orchestrator.analysis.quantities import ENERGY, TIME, Quantities, counted_by_rate
from orchestrator.analysis.summary import Summary
from orchestrator.records import Run, Sweep

NOTABLE_IDLE_PCT = 10.0
IDLE = "@idle"
WHOLE = ("@whole_energy", "@whole_time")
ACTIVE = ("@active_energy", "@active_time")

Reading = Callable[[Run], float | None]


def mean_reading(summary: Summary, read: Reading) -> float | None:
    values = [value for run in summary.runs if (value := read(run)) is not None and math.isfinite(value)]
    return finite.mean(values) if values else None


def estimate(ratio: Ratio | None, sign: int = 1) -> Estimate:
    """`sign` is -1 for a saving."""
    if ratio is None:
        return Estimate()
    pct, *ends = (100 * (sign * value - sign) for value in (ratio.value, *(ratio.interval or ())))
    if not math.isfinite(pct):
        return Estimate()
    return Estimate(pct, (min(ends), max(ends)) if ends and finite.all_finite(ends) else None)


def change(summary: Summary, other: Summary, name: str, sign: int = 1) -> Estimate:
    """The change in the means, with an interval from all runs, outliers too."""
    ours, theirs = summary.mean_of(name), other.mean_of(name)
    if ours is None or not theirs:
        return Estimate()
    means = estimate(Ratio(ours / theirs, None), sign)
    interval_pct = None if summary is other else estimate(summary.ratio_to(other, name), sign).interval_pct
    if means.pct is None or interval_pct is None:
        return means
    return Estimate(means.pct, (min(means.pct, *interval_pct), max(means.pct, *interval_pct)))


def effect(summary: Summary, baseline: Summary | None, energy: str = ENERGY, time: str = TIME) -> Effect:
    if baseline is None:
        return Effect()
    return Effect(saving=change(summary, baseline, energy, -1), slowdown=change(summary, baseline, time))


def basis_of(summary: Summary) -> Basis:
    if isinstance(summary, Pooled):
        return Basis.CARDS
    return Basis.CURVE if isinstance(summary, Fitted) and summary.fits and not summary.baseline else Basis.REPEATS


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


def is_often_idle(summary: Summary) -> bool:
    return (mean_reading(summary, _idle_pct) or 0) > NOTABLE_IDLE_PCT


def by_window(sweep: Sweep, summary: Summary) -> Summary:
    """The same point, with IDLE, WHOLE and ACTIVE as its quantities. A study's points were given theirs."""
    if isinstance(summary, Pooled):
        return summary
    per_unit = PerUnit(sweep)
    readings: dict[str, Reading] = {IDLE: _idle_pct}
    readings |= zip(WHOLE, (per_unit.whole_energy_j, per_unit.whole_time_s), strict=True)
    readings |= zip(ACTIVE, (per_unit.active_energy_j, per_unit.active_time_s), strict=True)

    def quantities(run: Run) -> Quantities:
        return {name: finite.finite_or_none(read(run)) for name, read in readings.items()}

    windowed = Summary(summary.place, summary.baseline, summary.runs, list(map(quantities, summary.runs)))
    windowed.outlying = list(map(quantities, summary.outliers))
    return windowed


def windows(sweep: Sweep, summary: Summary, baseline: Summary | None) -> Windows | None:
    """None unless enough of the point's runs, or of the baseline's, is idle to make a difference."""
    ours = by_window(sweep, summary)
    theirs = ours if baseline is summary else baseline and by_window(sweep, baseline)
    idle_pct = max(one.mean_of(IDLE) or 0 for one in (ours, theirs) if one)
    if idle_pct <= NOTABLE_IDLE_PCT:
        return None
    on_active = counted_by_rate(sweep) or sweep.spec.get("workload", {}).get("window") == "active"
    whole, active = effect(ours, theirs, *WHOLE), effect(ours, theirs, *ACTIVE)
    if basis_of(summary) == Basis.CURVE:
        whole, active = (whole, effect(summary, baseline)) if on_active else (effect(summary, baseline), active)
    return Windows(idle_pct, whole, active, on_active)


def check_limits(limits: Sequence[Limit], summary: Summary, all_runs: Summary) -> list[LimitCheck]:
    """`all_runs` has every run of the point, since one that breaks a limit is often one that the means leave out."""
    checks = []
    for limit in limits:
        names = sorted(limit.rule.names)
        if isinstance(all_runs, Pooled):
            breaches = [breach for check in all_runs.checks if check.limit == limit.text for breach in check.breaches]
        else:
            judged = zip(all_runs.runs + all_runs.outliers, all_runs.each + all_runs.outlying, strict=True)
            breaches = [Breach(run.id, _named(seen, names)) for run, seen in judged if not limit.rule.holds(seen)]
        runs = all_runs.run_count + all_runs.outlier_count
        checks.append(LimitCheck(limit.text, _named(summary.mean, names), runs, breaches))
    return checks


def _named(quantities: Quantities, names: Sequence[str]) -> Quantities:
    return {name: quantities.get(name) for name in names}

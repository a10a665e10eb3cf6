"""What a point saves and costs against its baseline, and how it stands against the goal's limits."""

import math
from collections.abc import Sequence

from orchestrator.answers import finite
from orchestrator.answers.answer import Basis, Breach, Effect, Estimate, LimitCheck, Windows
from orchestrator.answers.curve import Fitted
from orchestrator.answers.goal import Limit
from orchestrator.answers.intervals import Ratio
from orchestrator.answers.pooled import Pooled
from orchestrator.answers.quantities import (
    ACTIVE,
    ENERGY,
    IDLE,
    NOTABLE_IDLE_PCT,
    TIME,
    WHOLE,
    Quantities,
    counted_by_rate,
)
from orchestrator.answers.summary import Summary
from orchestrator.records import Sweep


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


def windows(sweep: Sweep, summary: Summary, baseline: Summary | None) -> Windows | None:
    """None unless enough of the point's runs, or of the baseline's, is idle to make a difference."""
    idle_pct = max(one.mean_of(IDLE) or 0 for one in (summary, baseline) if one)
    if idle_pct <= NOTABLE_IDLE_PCT:
        return None
    if counted_by_rate(sweep) or sweep.spec.get("workload", {}).get("window") == "active":
        return Windows(idle_pct, effect(summary, baseline, *WHOLE), effect(summary, baseline), True)
    return Windows(idle_pct, effect(summary, baseline), effect(summary, baseline, *ACTIVE), False)


def check_limits(limits: Sequence[Limit], summary: Summary) -> list[LimitCheck]:
    """Every run of the point is checked, since one that breaks a limit is often one that the means leave out."""
    checks, all_runs = [], summary.own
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

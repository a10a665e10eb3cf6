"""Spending the whole job's slowdown: which level a phase takes next, and for how long.

The job may end at any moment, so the limit is kept at every moment. Time is lost only once it has been earned.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from orchestrator.search.tuner.account import Entry
from orchestrator.search.tuner.belief import Belief
from orchestrator.search.tuner.goals import Aim

CAUTION = 2.0
GRACE = 0.004
LEAST_CAUTION = 0.3
"""The estimate stays CAUTION errors below the limit plus GRACE, and LEAST_CAUTION errors below the limit itself."""
SPEND_OVER = 0.15
"""Time in hand, or owed, is spread over this share of the job so far. Steady settings save more than swings."""
LONGEST_STEP = 0.2
"""How much deeper than any level measured the next may be."""
OPTIMISM = 0.5
"""Deviations of benefit credited to a level that is little known, so that it gets tried."""
LEAST_GAIN = 0.003
"""A level that promises less is not worth leaving the baseline for."""
PRICES = np.concatenate([[0], np.geomspace(0.05, 50, 40)])
"""Of time in terms of the objective. Phases share the limit best when all pay the same."""
BASELINE_SHARE = (0.02, 1 / 3)
PLENTY = 0.1
"""With this share of the limit still unspent, a margin costs nothing, and the baseline's share is halved."""
LONGEST_HOLD = 0.5
"""As a share of the time that the phase has run, so that a young belief is soon tested again."""


class Demand(NamedTuple):
    time_s: float
    belief: Belief | None
    """None for time that loses nothing."""
    deepest: float
    """The greatest depth that it may take now."""


class Plan(NamedTuple):
    level: int
    hold_s: float


def slack_s(entry: Entry, time_s: float, limit: float) -> float:
    """The time that may still be lost. Negative if too much may have been."""
    error_s, lost_s = entry.error(entry.lost_s), entry.lost_s.value
    margin_s = max(LEAST_CAUTION * error_s, CAUTION * error_s - min(GRACE, limit / 10) * time_s)
    return time_s * limit / (1 + limit) - max(lost_s, min(lost_s + margin_s, entry.most_lost_s))


def _offers(belief: Belief, deepest: float, aim: Aim) -> tuple[np.ndarray, np.ndarray]:
    """At each level, the share of time lost and the change in the objective; infinite where it may not be taken."""
    cost = aim.energy * belief.log_energy + aim.time * belief.time.mean
    cost -= OPTIMISM * np.hypot(aim.energy * belief.power.deviation, (aim.energy + aim.time) * belief.time.deviation)
    allowed = (belief.depths > 0) & (belief.depths <= max(deepest, 0)) & (cost < -LEAST_GAIN)
    return -np.expm1(-np.maximum(belief.time.mean, 0)), np.where(allowed, cost, np.inf)


def hopeless(demand: Demand, aim: Aim) -> bool:
    """No level is believed to be worth taking, however much time is in hand."""
    return demand.belief is not None and not np.isfinite(_offers(demand.belief, demand.deepest, aim)[1]).any()


def _lost_s(demand: Demand, aim: Aim) -> np.ndarray:
    """What the phase would have lost at each price."""
    if demand.belief is None:
        return np.zeros(len(PRICES))
    loss, cost = _offers(demand.belief, demand.deepest, aim)
    totals = cost + PRICES[:, None] * loss
    return demand.time_s * np.where(totals.min(axis=1) < 0, loss[totals.argmin(axis=1)], 0)


def _fair_loss(own: Demand, others: Sequence[Demand], aim: Aim, target: float) -> float:
    """The share of its time that this phase may lose, if the whole job is to lose `target` of its own."""
    allowed_s = target * (own.time_s + sum(other.time_s for other in others))
    others_s = sum((_lost_s(other, aim) for other in others), np.zeros(len(PRICES)))
    affordable = np.flatnonzero(others_s + _lost_s(own, aim) <= allowed_s)
    return float(allowed_s - others_s[affordable[0] if len(affordable) else -1]) / own.time_s


def _hold_s(belief: Belief, limit: float, job_s: float, phase_s: float, slice_s: float, in_hand_s: float) -> float:
    """A baseline share b forgoes b of the saving, and leaves a margin that falls as √b. This balances the two."""
    noise = belief.time.noise_variance * slice_s / (max(limit, GRACE) ** 2 * job_s)
    share = noise ** (1 / 3)
    if in_hand_s > PLENTY * limit * job_s:
        share /= 2
    share = min(max(share, BASELINE_SHARE[0]), BASELINE_SHARE[1])
    return float(min(slice_s / share - 3 * slice_s, LONGEST_HOLD * phase_s))


def plan(own: Demand, others: Sequence[Demand], aim: Aim, in_hand_s: float, slice_s: float) -> Plan | None:
    """None if the phase should stay at the baseline for now."""
    if own.belief is None:
        return None
    job_s = own.time_s + sum(other.time_s for other in others)
    hold_s = _hold_s(own.belief, aim.limit, job_s, own.time_s, slice_s, in_hand_s)
    cycle_s = hold_s + 3 * slice_s
    earning = aim.limit / (1 + aim.limit)
    target = earning + in_hand_s / max(cycle_s, SPEND_OVER * job_s)
    most = earning + in_hand_s / cycle_s if in_hand_s > 0 else target
    tuned_share = 1 - slice_s / cycle_s

    loss, cost = _offers(own.belief, own.deepest, aim)
    fair = tuned_share * loss <= _fair_loss(own, others, aim, target)
    # Were the belief too hopeful by two deviations, the whole job should still end within the grace.
    safe = tuned_share * (loss + CAUTION * own.belief.time.deviation) <= most + GRACE * (job_s + cycle_s) / cycle_s
    cost = np.where(fair & safe & (tuned_share * loss <= most), cost, np.inf)
    level = int(cost.argmin())
    return Plan(level, hold_s) if np.isfinite(cost[level]) else None

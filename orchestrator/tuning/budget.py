"""The learner's policy: which level a phase takes next, and for how long.

The job may end at any moment, so time is spent only after it has been earned.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from orchestrator.tuning import ranks
from orchestrator.tuning.belief import Belief, LevelCurve
from orchestrator.tuning.goals import Objective
from orchestrator.tuning.veto import CAUTION, Slack

SPEND_OVER = 0.15
"""Time in hand, or owed, is spread over this share of the job so far. Steady settings save more than swings."""
LONGEST_STEP = 0.2
"""How much deeper than any level measured the next may be."""
OPTIMISM = 0.5
"""Deviations of benefit credited to a level that is little known, so that it gets tried."""
LEAST_GAIN = 0.003
"""A level that promises less is not worth leaving the baseline for."""
BASELINE_SHARE = (0.02, 1 / 3)
PLENTY = 0.1
"""With this share of the limit still unspent, a margin costs nothing, and the baseline's share is halved."""
HALVINGS = 3
LEAST_SHARE = 0.01
SURE = 3.0
"""The share may be halved further, down to LEAST_SHARE, for a level that would then still end SURE deviations short of
the limit plus its grace. That saves more where the last of the limit buys little."""
LONGEST_HOLD = 0.5
"""As a share of the time that the phase has run, so that a young belief is soon tested again."""
LEAST_LIMIT = 0.004
"""Holds are sized as for this limit where it is lower."""


class PhaseDemand(NamedTuple):
    """One phase's claim on the limit."""

    time_s: float
    belief: Belief
    time: LevelCurve
    """The belief's curve by which its time is charged: the signal's if that is trusted, or else the bound."""
    hoped: LevelCurve
    """That by which a level is chosen. It is the signal's also while that may yet earn trust."""
    deepest: float
    """The greatest depth that it may take now."""
    dispute: float = 0.0
    """The share of the bound that is charged on top, because a second signal shows more slowdown. It is negative
    where the card's gaps are known to hide some."""
    cut_short: int = 0
    """How many comparisons running the veto has ended. Each makes the next wait for twice as much time in hand."""
    rest_share: float = 0.0
    """The share of the baseline's power that the rest of the node draws."""
    past: np.ndarray | None = None
    """See `PastSlowdown`."""

    @property
    def loss(self) -> np.ndarray:
        """The share of the time that each level loses."""
        return -np.expm1(-np.maximum(self.time.mean + np.clip(self.dispute, -1, 1) * self.belief.bound.mean, 0))

    @property
    def worst_loss(self) -> np.ndarray:
        """The same if the belief is too hopeful by CAUTION deviations."""
        bound = self.belief.bound
        worst = self.time.mean + CAUTION * self.time.deviation + self.dispute * bound.mean
        return -np.expm1(-np.clip(worst, 0, bound.mean + bound.deviation))

    def change(self, aim: Objective, time: LevelCurve) -> np.ndarray:
        """In the log of the objective, at each level."""
        log_energy = self.belief.log_energy(time)
        if self.rest_share:
            log_energy = np.log((1 - self.rest_share) * np.exp(log_energy) + self.rest_share * np.exp(time.mean))
        return np.asarray(aim.energy * log_energy + aim.time * time.mean)

    def doubt(self, aim: Objective) -> np.ndarray:
        """The deviation of the change that is hoped for."""
        power, time = self.belief.power, self.hoped
        return np.asarray(np.hypot(aim.energy * power.deviation, (aim.energy + aim.time) * time.deviation))

    def cost(self, aim: Objective) -> np.ndarray:
        """The change in the objective at each level. It is infinite where the level is not worth taking."""
        belief, cost = self.belief, self.change(aim, self.hoped) - OPTIMISM * self.doubt(aim)
        return np.where((belief.depths > 0) & (belief.depths <= self.deepest) & (cost < -LEAST_GAIN), cost, np.inf)


class Proposal(NamedTuple):
    level: int
    hold_s: float


def _noise(own: PhaseDemand, allowance: Slack, slice_s: float) -> float:
    """Over the baseline's share of the time, this is the variance of the job's slowdown as a share of the limit."""
    return own.time.noise_variance * slice_s / (max(allowance.rate, LEAST_LIMIT) ** 2 * allowance.job_s)


def _baseline_shares(own: PhaseDemand, allowance: Slack, slice_s: float) -> list[float]:
    """A share b forgoes b of the saving, and leaves a margin that falls as √b. The first balances the two."""
    share = _noise(own, allowance, slice_s) ** (1 / 3)
    if allowance.in_hand_s > PLENTY * allowance.rate * allowance.job_s:
        share /= 2
    share = min(max(share, BASELINE_SHARE[0]), BASELINE_SHARE[1])
    is_in_doubt = own.time is own.belief.bound or own.dispute > 0  # only comparisons can settle a signal's trust
    if allowance.steady or is_in_doubt:
        return [share]
    return [halved for halvings in range(HALVINGS + 1) if (halved := share / 2**halvings) >= LEAST_SHARE]


def _comparable(own: PhaseDemand, allowance: Slack, slice_s: float) -> np.ndarray:
    """The levels at which the veto would let a comparison run to its end."""
    over = own.worst_loss - allowance.rate
    return np.maximum(over, 2 * over - allowance.rate) * slice_s * 2**own.cut_short <= allowance.until_veto_s


def plan(own: PhaseDemand, phases_s: float, aim: Objective, allowance: Slack, slice_s: float) -> Proposal | None:
    """None if the phase should stay at the baseline for now.

    `phases_s` is the time of all phases together. They share the limit equally, and what one leaves comes to hand.
    """
    rate, job_s, in_hand_s = allowance.rate, allowance.job_s, allowance.in_hand_s
    loss, worst_loss = own.loss, own.worst_loss
    cost = np.where(_comparable(own, allowance, slice_s), own.cost(aim), np.inf)
    is_doubtful = own.change(aim, own.hoped) + own.doubt(aim) > 0
    if allowance.steady:
        cost[worst_loss > allowance.steady_loss] = np.inf
    gains: dict[Proposal, float] = {}
    for share in _baseline_shares(own, allowance, slice_s):
        hold_s = float(min(slice_s / share - 3 * slice_s, LONGEST_HOLD * own.time_s))
        round_s = hold_s + 3 * slice_s
        target = rate + in_hand_s / max(round_s, SPEND_OVER * job_s)
        most = rate + in_hand_s / round_s if in_hand_s > 0 else target
        tuned_share, allowed = 1 - slice_s / round_s, min(most, target * job_s / phases_s)
        if gains:
            deviation = rate * math.sqrt(_noise(own, allowance, slice_s) / (1 - tuned_share))
            allowed -= max(0.0, SURE * deviation - allowance.grace)
        fits = tuned_share * loss <= allowed
        # Were the belief too hopeful, the whole job should still end within the grace.
        fits &= tuned_share * worst_loss <= most + allowance.grace * (job_s + round_s) / round_s
        level = int(np.where(fits, cost, np.inf).argmin())
        if not (fits[level] and np.isfinite(cost[level])):
            break
        if is_doubtful[level]:  # it is worth trying, and not staying at
            return max(gains, key=gains.__getitem__, default=Proposal(level, 0.0))
        gains[Proposal(level, hold_s)] = -math.expm1(cost[level]) * tuned_share
    return max(gains, key=gains.__getitem__, default=None)


def probe(own: PhaseDemand, depth: float, allowance: Slack, slice_s: float) -> Proposal | None:
    """A comparison with no hold, deep enough for a live signal to fall. None until it can be afforded."""
    level = int(np.abs(own.belief.depths - depth).argmin())
    return Proposal(level, 0.0) if _comparable(own, allowance, slice_s)[level] else None


def shared_level(own: PhaseDemand, aim: Objective, allowance: Slack, unmeasured_s: float) -> int | None:
    """The level of a rank's next round, which no comparison will check for `unmeasured_s`. None if none is worth it."""
    belief = own.belief
    fits = free = -np.expm1(-belief.bound.mean) <= allowance.rate
    caused = own if allowance.steady else own._replace(time=belief.own_time, hoped=belief.own_time)
    if not allowance.steady:
        # The boldest rank sets the job's pace. So time in hand is spent slowly, and none is won back by baselines.
        deeper = caused.loss <= allowance.rate + allowance.in_hand_s / max(ranks.ROUND_S, allowance.job_s)
        deeper &= (own.worst_loss - allowance.rate) * unmeasured_s * 2**own.cut_short <= allowance.until_veto_s
        fits = free | deeper
    cost = caused.cost(aim)
    # What the signal shows may be another rank's doing, so it cannot talk this one out of what the bound allows.
    bounded_cost = own._replace(hoped=belief.bound).cost(aim)
    levels = [int(np.where(*one, np.inf).argmin()) for one in ((fits, cost), (free, bounded_cost))]
    usable = [level for level, costs in zip(levels, (cost, bounded_cost), strict=True) if np.isfinite(costs[level])]
    return max((level for level in usable if fits[level]), default=None)


def fixed_level(
    demands: Sequence[PhaseDemand], values: Sequence[float], unmeasured_s: float, aim: Objective, allowance: Slack
) -> int | None:
    """The best level that keeps the limit if the whole job runs at it. Work in no known phase is taken at the bound."""
    longest = max(demands, key=lambda demand: demand.time_s)
    lost_s, cost = unmeasured_s * (1 - np.array(values) / values[0]), np.zeros(len(values))
    for demand in demands:
        past_loss = 0.0 if demand.past is None else -np.expm1(-demand.past)
        lost_s += demand.time_s * np.maximum(demand.worst_loss, past_loss)
        cost += demand.time_s * demand.change(aim, demand.time)
    cost = np.where((lost_s <= allowance.rate * allowance.job_s) & np.isfinite(longest.cost(aim)), cost, np.inf)
    level = int(cost.argmin())
    return level if cost[level] < -longest.doubt(aim)[level] * longest.time_s else None


def hopeless(demand: PhaseDemand, aim: Objective) -> bool:
    """Whether no level is believed to be worth taking, however much time is in hand."""
    return not np.isfinite(demand.cost(aim)).any()

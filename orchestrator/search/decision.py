"""What choosing each candidate is expected to cost, now and after one more run. Costs are in log units."""

import math

import numpy as np

from orchestrator.analysis.goal import rules_hold
from orchestrator.analysis.quantities import ACTIVE, ACTIVE_TIME, ENERGY, TIME, Quantities, number
from orchestrator.search.space import Space
from orchestrator.search.surrogate import Belief, Mix, Surrogate
from orchestrator.spec.model import Goal

MIXES = {"energy": Mix(1, 0), "time": Mix(0, 1), "power": Mix(1, -1), "edp": Mix(1, 1), "ed2p": Mix(1, 2)}
TINY = 1e-12
"""Stands in for a missing energy or time, which has no logarithm."""
BREACH_COST = 1.0
"""The cost of a sure breach of a limit. It is scaled by a power of the breach's chance."""
EXPLORING_POWER = 2
"""While exploring, an even chance of a breach counts as being a quarter worse."""
CONFIRMING_POWER = 6
"""Fresh runs will catch a breach, so a small chance of one should not put a better setting off."""
RULE_COST = 0.5
"""The cost of a candidate whose nearest runs all break a rule."""
NEARNESS_POWER = 3
NEARNESS_OFFSET = 1e-3
"""Runs are weighed by (distance + NEARNESS_OFFSET) ** -NEARNESS_POWER; the offset keeps a run's own weight finite."""
SLOWDOWN_SLACK = 1e-3
"""Puts the baseline, whose slowdown is exactly zero, safely within a limit of 0%."""
NORMAL_AS_TANH = 0.85
"""(1 + tanh(0.85 z)) / 2 is within 1% of the normal distribution function."""
SMALLEST_VARIANCE = 1e-8
OUTCOMES = np.array([-1.86, -1.15, -0.78, -0.49, -0.16, 0.16, 0.49, 0.78, 1.15, 1.86]) * 0.96
"""Ten equally likely results of a run, in standard deviations, scaled to a variance near 1."""
OUTCOME_STRIDES = (3, 7)
"""Each limit takes OUTCOMES in an order of its own, so that its results do not move with the objective's."""


def _breach_chance(excess: np.ndarray, variance: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(NORMAL_AS_TANH * excess / np.sqrt(np.maximum(variance, SMALLEST_VARIANCE)))


def _update(belief: Belief) -> np.ndarray:
    """At [i, j], how far the mean at j moves if a run at i comes out one standard deviation high."""
    return belief.covariance / np.sqrt(np.diag(belief.covariance) + belief.noise**2)[:, None]


def _on_log_scale(values: np.ndarray) -> np.ndarray:
    """A metric that is not always positive is scaled to a size of 1 instead."""
    return np.log(values) if (values > 0).all() else values / (np.abs(values).max() or 1)


class Decision:
    """What the runs so far, by candidate, say about every candidate."""

    def __init__(self, space: Space, surrogate: Surrogate, goal: Goal, runs: dict[int, Quantities]) -> None:
        self.runs = runs
        seen = sorted(runs)

        def logs_of(*names: str) -> np.ndarray:
            return np.log([[max(number(runs[i], name) or TINY, math.ulp(0)) for i in seen] for name in names])

        mixes = [MIXES.get(goal.objective, MIXES["energy"]), MIXES["time"], MIXES["power"]]
        objective, time, power = surrogate.believe(seen, logs_of(ENERGY, TIME), mixes)
        self.time_ratio = np.exp(time.mean - time.mean[space.baseline])
        """How many times as long as the baseline each candidate is expected to take."""
        if goal.objective not in MIXES:
            values = np.array([number(runs[i], goal.objective) or 0.0 for i in seen], float)
            objective = surrogate.believe_metric(seen, _on_log_scale(values))
        self._objective = objective._replace(mean=-objective.mean) if goal.maximize else objective

        self._excesses: list[Belief] = []
        """For each limit, by how much a candidate exceeds it."""
        if goal.max_slowdown_pct is not None:
            if all(number(runs[i], ACTIVE_TIME) for i in seen):  # the work slows more than a run with its loading
                (time,) = surrogate.believe(seen, logs_of(*ACTIVE), [MIXES["time"]])
            slowdown = time.relative_to(space.baseline)
            excess = slowdown.mean - math.log1p(goal.max_slowdown_pct / 100) - SLOWDOWN_SLACK
            self._excesses.append(slowdown._replace(mean=excess))
        if goal.max_power_w:
            self._excesses.append(power._replace(mean=power.mean - math.log(goal.max_power_w)))

        # Rules are only true or false, so a candidate takes after its nearest runs.
        distance = np.linalg.norm(space.position[:, None] - space.position[seen], axis=2)
        nearness = (distance + NEARNESS_OFFSET) ** -NEARNESS_POWER
        broken = np.array([not rules_hold(goal, runs[i]) for i in seen])
        self._plain_cost = self._objective.mean + RULE_COST * nearness @ broken / nearness.sum(axis=1)
        self.cost = self._cost(EXPLORING_POWER)
        self.cost_to_confirm = self._cost(CONFIRMING_POWER)

    def _cost(self, power: int) -> np.ndarray:
        cost = self._plain_cost
        for excess in self._excesses:
            cost = cost + BREACH_COST * _breach_chance(excess.mean, np.diag(excess.covariance)) ** power
        return cost

    def cost_after(self, allowed: np.ndarray) -> np.ndarray:
        """For each candidate, the expected cost of the choice made after one more run there.

        `allowed[i, j]` says whether j could be chosen after running i.
        """
        costs = self._plain_cost + OUTCOMES[:, None, None] * _update(self._objective)
        for excess, stride in zip(self._excesses, OUTCOME_STRIDES, strict=False):
            outcomes = OUTCOMES[np.arange(len(OUTCOMES)) * stride % len(OUTCOMES), None, None]
            update = _update(excess)
            chance = _breach_chance(excess.mean + outcomes * update, np.diag(excess.covariance) - update**2)
            costs = costs + BREACH_COST * chance**EXPLORING_POWER
        return np.where(allowed, costs, np.inf).min(axis=2).mean(axis=0)

"""Adaptive search: spend runs where they may change the decision, then measure winner and baseline afresh."""

import math

import numpy as np

from orchestrator.answers.contest import Contest
from orchestrator.answers.goal import rules_hold
from orchestrator.answers.points import evidence_of, points_of
from orchestrator.answers.quantities import (
    ACTIVE,
    ACTIVE_TIME,
    ENERGY,
    TIME,
    Quantities,
    is_often_idle,
    number,
    window_quantities,
)
from orchestrator.records import Params, Point, Stage
from orchestrator.spec.model import Goal
from orchestrator.spec.plan import Plan
from orchestrator.sweep.search.history import FIRST_SITTING, History, Sitting, Step
from orchestrator.sweep.search.space import Space
from orchestrator.sweep.search.surrogate import Gaussian, LogMix, Surrogate
from orchestrator.sweep.search.timing import pairs_to_keep, run_time_s, time_left_s

MIXES = {
    "energy": LogMix(1, 0),
    "time": LogMix(0, 1),
    "power": LogMix(1, -1),
    "edp": LogMix(1, 1),
    "ed2p": LogMix(1, 2),
}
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
SETTLED_GAIN = 2e-5
"""The search ends early once no run is expected to improve the choice by this much, in log units."""
FEWEST_SETTINGS = 5
"""It never ends early before this many, since until then the belief is mostly the prior."""
MOST_CONFIRMATIONS = 3
"""How many settings get fresh runs, if each in turn breaks a limit."""


def _breach_chance(excess: np.ndarray, variance: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(NORMAL_AS_TANH * excess / np.sqrt(np.maximum(variance, SMALLEST_VARIANCE)))


def _update(belief: Gaussian) -> np.ndarray:
    """At [i, j], how far the mean at j moves if a run at i comes out one standard deviation high."""
    return belief.covariance / np.sqrt(np.diag(belief.covariance) + belief.noise**2)[:, None]


def _on_log_scale(values: np.ndarray) -> np.ndarray:
    """A metric that is not always positive is scaled to a size of 1 instead."""
    return np.log(values) if (values > 0).all() else values / (np.abs(values).max() or 1)


class SearchDecision:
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

        self._excesses: list[Gaussian] = []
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


class Adaptive:
    def __init__(self, plan: Plan, seed: int, sitting: Sitting = FIRST_SITTING) -> None:
        self._plan = plan
        self._goal = plan.spec.goal
        self._space = Space(plan.settings, plan.gpus[0], sitting.settings)
        self._named = [self._space.settings.index(setting) for setting in sitting.settings]
        self._surrogate = Surrogate(self._space)
        self._finished = 0
        """How many combinations of parameters need no more runs."""
        self._decision: SearchDecision | None = None
        self._by_rate = bool(plan.spec.workload and plan.spec.workload.rate)

    def next(self, history: History) -> Step | None:
        combinations = self._plan.combinations
        while self._finished < len(combinations):
            # Each combination has an equal share of the time, and what one leaves goes to the next.
            left_s = time_left_s(self._plan, history, (self._finished + 1) / len(combinations))
            if step := self._next_for(combinations[self._finished], history, left_s):
                return step
            self._finished += 1
        return None

    def _decide(self, runs: dict[int, Quantities]) -> SearchDecision:
        if self._decision is None or self._decision.runs != runs:
            self._decision = SearchDecision(self._space, self._surrogate, self._goal, runs)
        return self._decision

    def _next_for(self, params: Params, history: History, left_s: float) -> Step | None:
        points = [Point(setting, params) for setting in self._space.settings]
        baseline = self._space.baseline
        tried = {i for i, point in enumerate(points) if history.step(point, 0) is None}
        runs = {i: seen[0] for i in sorted(tried) if (seen := history.quantities(points[i], range(1)))}
        if named := [i for i in self._named if i not in tried]:
            return history.step(points[named[0]], 0)
        if not tried - {baseline}:  # a setting first, so that a missing permission shows at once
            return history.step(points[self._space.first_choice()], 0)
        if baseline not in tried:
            return history.step(points[baseline], 0)
        if baseline not in runs:
            return None  # nothing to compare with
        if is_often_idle(history.runs(points[baseline])[:1]):
            runs = {i: seen | self._windows(history, points[i]) for i, seen in runs.items()}
        decision = self._decide(runs)
        if not self._is_confirming(history, points):
            choice = self._explore(decision, tried, *self._room(decision, history, points[baseline], left_s))
            if choice is not None:
                return history.step(points[choice], 0)
        ranked = sorted(runs, key=lambda i: decision.cost_to_confirm[i])
        failures = {i: sum(run.job_failed for run in history.runs(points[i]) if run.repeat == 0) for i in runs}
        sound = [points[i] for i in ranked if i != baseline and failures[i] <= failures[baseline]]
        return self._confirm(sound, points[baseline], history, left_s)

    def _windows(self, history: History, point: Point) -> Quantities:
        """Of the run with which the search tried it."""
        first = next(run for run in history.runs(point) if run.usable and run.repeat == 0)
        return window_quantities(first, self._by_rate)

    @staticmethod
    def _is_confirming(history: History, points: list[Point]) -> bool:
        """Exploring never begins again, although time may turn out to be left, or an extension bring more settings."""
        return any(run.stage == Stage.CONFIRM for point in points for run in history.runs(point))

    def _room(
        self, decision: SearchDecision, history: History, baseline: Point, left_s: float
    ) -> tuple[float, np.ndarray]:
        """How many more settings can be tried with time left to confirm the favourite, and which are quick enough."""
        if left_s == math.inf:
            return math.inf, np.full(len(decision.cost), True)
        times_s = run_time_s(history, baseline, self._plan) * np.maximum(1.0, decision.time_ratio)
        favourite_s = times_s[decision.cost.argmin()]
        pair_s = favourite_s + times_s[self._space.baseline]
        pairs = pairs_to_keep(len(decision.runs) + int(2 * left_s / pair_s), self._plan)
        spare_s = left_s - pairs * pair_s
        return spare_s // favourite_s, times_s <= spare_s

    def _explore(
        self, decision: SearchDecision, tried: set[int], runs_to_spare: float, quick: np.ndarray
    ) -> int | None:
        """The candidate to run next, or None when it is time to confirm."""
        count = len(self._space.settings)
        settings_tried = len(tried - {self._space.baseline})
        left = min(min(self._plan.budget, count - 1) - settings_tried, runs_to_spare)
        measured = np.isin(np.arange(count), list(decision.runs))
        untried = quick & ~np.isin(np.arange(count), list(tried))
        if left <= 0 or not untried.any():
            return None
        # Only a measured setting is ever recommended, which matters once this is the last run.
        allowed = measured | np.eye(count, dtype=bool) if left == 1 else np.tile(measured | untried, (count, 1))
        after = np.where(untried, decision.cost_after(allowed), np.inf)
        if left > 1 and settings_tried >= FEWEST_SETTINGS:
            favourite = int(np.where(measured | untried, decision.cost, np.inf).argmin())
            if decision.cost[favourite] - after.min() < SETTLED_GAIN:
                return None if favourite in tried else favourite
        return int(after.argmin())

    def _confirm(self, ranked: list[Point], baseline: Point, history: History, left_s: float) -> Step | None:
        """Fresh runs in ABBA order. A winner that turns out to break a limit gives way to the next."""
        for winner in ranked[:MOST_CONFIRMATIONS]:
            # After an extension, only the winner's missing repeats are made, each beside a fresh baseline.
            first = max(1, history.first_fresh_repeat(winner))
            baseline_ahead = max(1, history.first_fresh_repeat(baseline)) - first
            last = max(self._plan.most_confirmations, first - 1 + history.sitting.more_repeats)
            for repeat in range(first, last + 1):
                pair = [(winner, repeat), (baseline, repeat + baseline_ahead)]
                steps = [step for slot in pair if (step := history.step(*slot, Stage.CONFIRM))]
                if steps:
                    in_time = sum(run_time_s(history, step.point, self._plan) for step in steps) <= left_s
                    return steps[0 if repeat % 2 else -1] if in_time else None
                judged = self._plan.confirmations <= repeat < last
                if judged and not self._may_win(history, winner, baseline, repeat, for_sure=False):
                    break
            else:
                if self._may_win(history, winner, baseline, last, for_sure=True):
                    break
        return None

    def _may_win(self, history: History, winner: Point, baseline: Point, last: int, for_sure: bool) -> bool:
        """Whether it keeps the goal's limits up to this repeat: by its means, or `for_sure` as the answer asks."""
        runs = [run for point in (winner, baseline) for run in history.runs(point) if run.repeat <= last]
        contest = Contest(evidence_of(points_of(runs, by_rate=self._by_rate)), self._goal)
        confirmed = [one for one in contest.summaries if not one.baseline and one.runs[-1].stage == Stage.CONFIRM]
        return any(one in contest.ranked if for_sure else not contest.breaks_a_limit(one) for one in confirmed)

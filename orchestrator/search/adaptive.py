"""Adaptive search: spend runs where they may change the decision, then measure winner and baseline afresh."""

import math

import numpy as np

from orchestrator.analysis.contest import Contest
from orchestrator.analysis.points import evidence_of, points_of
from orchestrator.analysis.quantities import Quantities, is_often_idle, window_quantities
from orchestrator.records import Params, Point, Stage
from orchestrator.search.decision import Decision
from orchestrator.search.history import FIRST_SITTING, History, Sitting, Step
from orchestrator.search.space import Space
from orchestrator.search.surrogate import Surrogate
from orchestrator.search.timing import pairs_to_keep, run_time_s, time_left_s
from orchestrator.spec.plan import Plan

SETTLED_GAIN = 2e-5
"""The search ends early once no run is expected to improve the choice by this much, in log units."""
FEWEST_SETTINGS = 5
"""It never ends early before this many, since until then the belief is mostly the prior."""
MOST_CONFIRMATIONS = 3
"""How many settings get fresh runs, if each in turn breaks a limit."""


class Adaptive:
    def __init__(self, plan: Plan, seed: int, sitting: Sitting = FIRST_SITTING) -> None:
        self._plan = plan
        self._goal = plan.spec.goal
        self._space = Space(plan.settings, plan.gpus[0], sitting.settings)
        self._named = [self._space.settings.index(setting) for setting in sitting.settings]
        self._surrogate = Surrogate(self._space)
        self._finished = 0
        """How many combinations of parameters need no more runs."""
        self._decision: Decision | None = None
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

    def _decide(self, runs: dict[int, Quantities]) -> Decision:
        if self._decision is None or self._decision.runs != runs:
            self._decision = Decision(self._space, self._surrogate, self._goal, runs)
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

    def _room(self, decision: Decision, history: History, baseline: Point, left_s: float) -> tuple[float, np.ndarray]:
        """How many more settings can be tried with time left to confirm the favourite, and which are quick enough."""
        if left_s == math.inf:
            return math.inf, np.full(len(decision.cost), True)
        times_s = run_time_s(history, baseline, self._plan) * np.maximum(1.0, decision.time_ratio)
        favourite_s = times_s[decision.cost.argmin()]
        pair_s = favourite_s + times_s[self._space.baseline]
        pairs = pairs_to_keep(len(decision.runs) + int(2 * left_s / pair_s), self._plan)
        spare_s = left_s - pairs * pair_s
        return spare_s // favourite_s, times_s <= spare_s

    def _explore(self, decision: Decision, tried: set[int], runs_to_spare: float, quick: np.ndarray) -> int | None:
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

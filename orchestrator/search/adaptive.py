"""Adaptive search: spend runs where they may change the decision, then measure winner and baseline afresh."""

import numpy as np

from orchestrator.analysis.goal import keeps_limits
from orchestrator.analysis.quantities import Quantities, mean_quantities
from orchestrator.records import Params, Point, Stage
from orchestrator.search.decision import Decision
from orchestrator.search.history import History, Step
from orchestrator.search.space import Space
from orchestrator.search.surrogate import Surrogate
from orchestrator.spec.plan import Plan

SETTLED_GAIN = 2e-5
"""The search ends early once no run is expected to improve the choice by this much, in log units."""
FEWEST_SETTINGS = 5
"""It never ends early before this many, since until then the belief is mostly the prior."""
MOST_CONFIRMATIONS = 3
"""How many settings get fresh runs, if each in turn breaks a limit."""


class Adaptive:
    def __init__(self, plan: Plan, seed: int) -> None:
        self._plan = plan
        self._goal = plan.spec.goal
        self._space = Space(plan.settings, plan.gpus[0])
        self._surrogate = Surrogate(self._space)
        self._pending = list(plan.combinations)
        self._decision: Decision | None = None

    def next(self, history: History) -> Step | None:
        while self._pending:
            if step := self._next_for(self._pending[0], history):
                return step
            self._pending.pop(0)
        return None

    def _decide(self, runs: dict[int, Quantities]) -> Decision:
        if self._decision is None or self._decision.runs != runs:
            self._decision = Decision(self._space, self._surrogate, self._goal, runs)
        return self._decision

    def _next_for(self, params: Params, history: History) -> Step | None:
        points = [Point(setting, params) for setting in self._space.settings]
        baseline = self._space.baseline
        tried = {i for i, point in enumerate(points) if history.step(point, 0) is None}
        runs = {i: seen[0] for i in sorted(tried) if (seen := history.quantities(points[i], range(1)))}
        if not tried - {baseline}:  # a setting first, so that a missing permission shows at once
            return history.step(points[self._space.first_choice()], 0)
        if baseline not in tried:
            return history.step(points[baseline], 0)
        if baseline not in runs:
            return None  # nothing to compare with
        decision = self._decide(runs)
        choice = self._explore(decision, tried)
        if choice is not None:
            return history.step(points[choice], 0)
        ranked = sorted(runs, key=lambda i: decision.cost_to_confirm[i])
        return self._confirm([points[i] for i in ranked if i != baseline], points[baseline], history)

    def _explore(self, decision: Decision, tried: set[int]) -> int | None:
        """The candidate to run next, or None when it is time to confirm."""
        count = len(self._space.settings)
        settings_tried = len(tried - {self._space.baseline})
        left = min(self._plan.budget, count - 1) - settings_tried
        if left <= 0:
            return None
        measured = np.isin(np.arange(count), list(decision.runs))
        untried = ~np.isin(np.arange(count), list(tried))
        # Only a measured setting is ever recommended, which matters once this is the last run.
        allowed = measured | np.eye(count, dtype=bool) if left == 1 else np.tile(measured | untried, (count, 1))
        after = np.where(untried, decision.cost_after(allowed), np.inf)
        if left > 1 and settings_tried >= FEWEST_SETTINGS:
            favourite = int(np.where(measured | untried, decision.cost, np.inf).argmin())
            if decision.cost[favourite] - after.min() < SETTLED_GAIN:
                return None if favourite in tried else favourite
        return int(after.argmin())

    def _confirm(self, ranked: list[Point], baseline: Point, history: History) -> Step | None:
        """Fresh runs in ABBA order. A winner that turns out to break a limit gives way to the next."""
        repeats = range(1, self._plan.confirmations + 1)
        for winner in ranked[:MOST_CONFIRMATIONS]:
            for repeat in repeats:
                order = (winner, baseline) if repeat % 2 else (baseline, winner)
                for point in order:
                    if step := history.step(point, repeat, Stage.CONFIRM):
                        return step
            ours = mean_quantities(history.quantities(winner, repeats))
            theirs = mean_quantities(history.quantities(baseline, repeats))
            if ours and keeps_limits(self._goal, ours, theirs):
                break
        return None

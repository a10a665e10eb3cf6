"""The search strategy that a plan asks for."""

from orchestrator.records import Point, Setting
from orchestrator.search.adaptive import Adaptive
from orchestrator.search.grid import Grid
from orchestrator.search.history import FIRST_SITTING, History, Sitting, Step, Strategy
from orchestrator.spec.plan import Plan

FEWEST_FRESH_BASELINES = 2


class Extended:
    """Ends an extension with the baselines that it lacks for comparing it with the earlier sittings."""

    def __init__(self, plan: Plan, strategy: Strategy) -> None:
        self._baselines = [Point(Setting(), params) for params in plan.combinations]
        self._strategy = strategy

    def next(self, history: History) -> Step | None:
        return self._strategy.next(history) or self._fresh_baseline(history)

    def _fresh_baseline(self, history: History) -> Step | None:
        """New parameter values have nothing to be compared with, so this is of values that were measured before."""
        known = (point for point in self._baselines if history.first_fresh_repeat(point))
        if (baseline := next(known, None)) is None:
            return None
        first = history.first_fresh_repeat(baseline)
        steps = (history.step(baseline, first + n) for n in range(FEWEST_FRESH_BASELINES))
        return next(filter(None, steps), None)


def strategy_for(plan: Plan, seed: int, sitting: Sitting = FIRST_SITTING) -> Strategy:
    strategy = Adaptive(plan, seed, sitting) if plan.adaptive else Grid(plan, seed)
    return Extended(plan, strategy) if sitting.number else strategy

"""Adaptive search: spend runs where they may change the decision, then measure winner and baseline afresh."""

import math

import numpy as np

from orchestrator.analysis.goal import ENERGY, TIME, Figures, broken_limits, mean_figures, rules_hold
from orchestrator.records import Params, Point, Setting
from orchestrator.search.history import History, Step
from orchestrator.search.surrogate import Belief, Surrogate
from orchestrator.spec.model import Goal
from orchestrator.spec.plan import Plan

MIXES = {"energy": (1.0, 0.0), "time": (0.0, 1.0), "power": (1.0, -1.0), "edp": (1.0, 1.0), "ed2p": (1.0, 2.0)}
MOST_CANDIDATES = 300
BREACH_COST = 0.25
"""Breaking a limit counts as much as being this much worse, in log units."""
SETTLED_GAIN = 2e-5
FEWEST_SETTINGS = 5
MOST_CONFIRMATIONS = 3
_DRAWS = np.array([-1.86, -1.15, -0.78, -0.49, -0.16, 0.16, 0.49, 0.78, 1.15, 1.86]) * 0.96


def _thinned(settings: list[Setting]) -> list[Setting]:
    """An even subset of a large grid, keeping the ends of every axis."""
    axes = [sorted(set(values), key=lambda value: value or 0) for values in zip(*settings, strict=True)]
    while len(settings) > MOST_CANDIDATES:
        longest = max(range(3), key=lambda i: len(axes[i]))
        kept = np.linspace(0, len(axes[longest]) - 1, len(axes[longest]) * 2 // 3).round().astype(int)
        axes[longest] = [axes[longest][i] for i in kept]
        settings = [setting for setting in settings if setting[longest] in axes[longest]]
    return settings


def _breach_chance(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.85 * mean / np.sqrt(np.maximum(variance, 1e-8)))  # within 1% of the normal's


class Decision:
    """What the runs so far say about every candidate. The last candidate is the baseline."""

    def __init__(self, surrogate: Surrogate, goal: Goal, runs: dict[int, Figures]) -> None:
        seen = sorted(runs)
        logs = np.log([[runs[i][name] or 1e-12 for i in seen] for name in (ENERGY, TIME)])
        objective, time, power = surrogate.believe(seen, logs, [MIXES.get(goal.objective, (1, 0)), (0, 1), (1, -1)])
        if goal.objective not in MIXES:
            values = np.array([runs[i].get(goal.objective) or 0.0 for i in seen])
            scaled = np.log(values) if (values > 0).all() else values / (np.abs(values).max() or 1)
            objective = surrogate.believe_metric(seen, scaled)
        self._objective = objective._replace(mean=-objective.mean) if goal.maximize else objective
        self._limits: list[Belief] = []
        if goal.max_slowdown_pct is not None:
            slowdown = time.relative_to(-1)
            self._limits.append(slowdown._replace(mean=slowdown.mean - math.log1p(goal.max_slowdown_pct / 100) - 1e-3))
        if goal.max_power_w:
            self._limits.append(power._replace(mean=power.mean - math.log(goal.max_power_w)))
        # Rules are only true or false, so a candidate takes after its nearest runs.
        nearness = (np.linalg.norm(surrogate.position[:, None] - surrogate.position[seen], axis=2) + 1e-3) ** -3
        broken = np.array([not rules_hold(goal, runs[i]) for i in seen])
        self._rule_cost = 2 * BREACH_COST * nearness @ broken / nearness.sum(axis=1)
        self.cost = self.cost_to_confirm = self._objective.mean + self._rule_cost
        for limit in self._limits:
            chance = _breach_chance(limit.mean, np.diag(limit.covariance))
            self.cost = self.cost + BREACH_COST * 4 * chance**2
            # Fresh runs will catch a breach, so a small chance of one should not put a better setting off.
            self.cost_to_confirm = self.cost_to_confirm + BREACH_COST * 4 * chance**6

    def cost_after(self, allowed: np.ndarray) -> np.ndarray:
        """For each candidate, the expected cost of the choice made after one more run there.

        `allowed[i, j]` says whether j could be chosen after running i.
        """

        def shift(belief: Belief) -> np.ndarray:
            return belief.covariance / np.sqrt(np.diag(belief.covariance) + belief.noise**2)[:, None]

        costs = self._objective.mean + self._rule_cost + _DRAWS[:, None, None] * shift(self._objective)
        for number, limit in enumerate(self._limits):
            moved, draws = shift(limit), _DRAWS[np.arange(10) * (3, 7)[number] % 10, None, None]
            chance = _breach_chance(limit.mean + draws * moved, np.diag(limit.covariance) - moved**2)
            costs = costs + BREACH_COST * 4 * chance**2
        return np.where(allowed, costs, np.inf).min(axis=2).mean(axis=0)


class Adaptive:
    def __init__(self, plan: Plan, seed: int) -> None:
        self._plan, self._goal = plan, plan.spec.goal
        self._settings = [*_thinned(plan.settings), Setting()]
        gpu = plan.gpus[0]
        found = (max(gpu.graphics_clocks(), default=1), gpu.memory_mhz or 1, gpu.power_limit_w or 1)
        values = np.array([[value or top for value, top in zip(s, found, strict=True)] for s in self._settings], float)
        self._shares = values / (values[:, 0].max(), values[:, 1].max(), found[2])
        self._surrogate = Surrogate(self._shares)
        self._pending = list(plan.combinations)
        self._remembered: tuple[object, Decision] | None = None

    def next(self, history: History) -> Step | None:
        while self._pending:
            if step := self._next_for(self._pending[0], history):
                return step
            self._pending.pop(0)
        return None

    def _decide(self, runs: dict[int, Figures]) -> Decision:
        if self._remembered is None or self._remembered[0] != runs:
            self._remembered = (runs, Decision(self._surrogate, self._goal, runs))
        return self._remembered[1]

    def _next_for(self, params: Params, history: History) -> Step | None:
        points = [Point(setting, params) for setting in self._settings]
        baseline = len(points) - 1
        tried = {i for i, point in enumerate(points) if history.step(point, 0) is None}
        runs = {i: seen[0] for i in sorted(tried) if (seen := history.figures(points[i], range(1)))}
        if not tried - {baseline}:  # a setting first, so that a missing permission shows at once
            aim = self._shares.max(axis=0) - (0.35, 0, 0.45) * np.ptp(self._shares, axis=0)
            return history.step(points[int(np.abs(self._shares[:-1] - aim).sum(axis=1).argmin())], 0)
        if baseline not in tried:
            return history.step(points[baseline], 0)
        if baseline not in runs:
            return None  # nothing to compare with
        decision = self._decide(runs)
        choice = self._explore(decision, tried, runs)
        if choice is not None:
            return history.step(points[choice], 0)
        ranked = sorted(runs, key=lambda i: decision.cost_to_confirm[i])
        return self._confirm([points[i] for i in ranked if i != baseline], points[baseline], history)

    def _explore(self, decision: Decision, tried: set[int], runs: dict[int, Figures]) -> int | None:
        count = len(self._settings)
        left = min(self._plan.budget, count - 1) - (len(tried) - 1)
        if left <= 0:
            return None
        measured, untried = np.isin(np.arange(count), list(runs)), ~np.isin(np.arange(count), list(tried))
        # Only a measured setting is ever recommended, which matters once this is the last run.
        allowed = measured | np.eye(count, dtype=bool) if left == 1 else np.tile(measured | untried, (count, 1))
        after = np.where(untried, decision.cost_after(allowed), np.inf)
        if left > 1 and len(tried) > FEWEST_SETTINGS:
            favourite = int(np.where(measured | untried, decision.cost, np.inf).argmin())
            if decision.cost[favourite] - after.min() < SETTLED_GAIN:
                return None if favourite in tried else favourite
        return int(after.argmin())

    def _confirm(self, ranked: list[Point], baseline: Point, history: History) -> Step | None:
        """Fresh runs in ABBA order. A winner that turns out to break a limit gives way to the next."""
        repeats = range(1, self._plan.confirmations + 1)
        for winner in ranked[:MOST_CONFIRMATIONS]:
            for repeat in repeats:
                for point in (winner, baseline)[:: 1 if repeat % 2 else -1]:
                    if step := history.step(point, repeat, "confirm"):
                        return step
            ours, theirs = (mean_figures(history.figures(point, repeats)) for point in (winner, baseline))
            if ours and not broken_limits(self._goal, ours, theirs):
                break
        return None

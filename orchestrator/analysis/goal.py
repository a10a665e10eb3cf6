"""A goal's objective and limits, applied to what was measured."""

from dataclasses import dataclass

from orchestrator.analysis.quantities import OURS, POWER, TIME, Quantities, number
from orchestrator.records import Sweep
from orchestrator.spec.model import OBJECTIVES, Goal
from orchestrator.spec.rules import Rule

ROUNDING = 1e-12
"""Keeps a slowdown of exactly the limit within it."""


@dataclass(frozen=True)
class Limit:
    """A limit that one run can keep or break. Slowdown is not among them, since it compares two points."""

    text: str
    rule: Rule


def goal_of(sweep: Sweep) -> Goal:
    return Goal.model_validate(sweep.spec.get("goal", {}))


def objective_key(goal: Goal) -> str:
    return OURS + goal.objective if goal.objective in OBJECTIVES else goal.objective


def limits_of(goal: Goal) -> list[Limit]:
    limits = [Limit(text, Rule(text)) for text in goal.require]
    if goal.max_power_w is not None:
        limits.insert(0, Limit(f"at most {goal.max_power_w:g} W", Rule(f"power_w <= {goal.max_power_w!r}")))
    return limits


def goal_text(goal: Goal) -> str:
    parts = [f"{'most' if goal.maximize else 'least'} {goal.objective}"]
    if goal.max_slowdown_pct is not None:
        parts.append(f"at most {goal.max_slowdown_pct:g}% slower")
    return ", ".join([*parts, *(limit.text for limit in limits_of(goal))])


def rules_hold(goal: Goal, values: Quantities) -> bool:
    return all(Rule(rule).holds(values) for rule in goal.require)


def keeps_slowdown(goal: Goal, time_s: float | None, baseline_s: float | None) -> bool:
    """False too when the limit cannot be shown to hold."""
    if goal.max_slowdown_pct is None:
        return True
    return bool(time_s and baseline_s and time_s <= baseline_s * (1 + goal.max_slowdown_pct / 100 + ROUNDING))


def keeps_limits(goal: Goal, values: Quantities, baseline: Quantities) -> bool:
    power_w = number(values, POWER)
    if goal.max_power_w is not None and not (power_w and power_w <= goal.max_power_w):
        return False
    quick_enough = values is baseline or keeps_slowdown(goal, number(values, TIME), number(baseline, TIME))
    return quick_enough and rules_hold(goal, values)

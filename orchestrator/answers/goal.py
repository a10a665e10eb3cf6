"""A goal's objective and limits, applied to what was measured."""

from dataclasses import dataclass

from orchestrator.answers.quantities import OURS, Quantities
from orchestrator.records import Sweep
from orchestrator.spec.model import OBJECTIVES, Goal
from orchestrator.spec.rules import Rule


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


def with_limit(goal: Goal, max_slowdown_pct: float | None) -> Goal:
    return goal.model_copy(update={"max_slowdown_pct": max_slowdown_pct})

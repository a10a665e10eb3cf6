"""A run's figures as a goal sees them, and the goal's limits."""

import statistics
from collections.abc import Sequence
from typing import Any

from orchestrator.records import Run
from orchestrator.spec.model import OBJECTIVES, RUN_FIGURES, Goal
from orchestrator.spec.rules import Rule

Figures = dict[str, Any]
# The @ keeps these apart from a user's metric of the same name.
ENERGY, TIME, POWER = "@energy", "@time", "@power"


def figures(run: Run) -> Figures:
    """Where work is counted, energy and time are per unit of it: a job of fixed length does less when slowed."""
    found: Figures = {name: getattr(run, name) for name in RUN_FIGURES} | run.params | run.metrics
    energy_j, time_s = run.energy_j, run.time_s
    if (rate := run.metrics.get("units_per_s")) and time_s:
        energy_j, time_s = run.metrics.get("energy_per_unit_j"), 1 / rate
        for name, value in run.metrics.items():
            if name.endswith("_energy_j") and value and run.time_s:
                found[name] = value / (rate * run.time_s)
    edp = energy_j * time_s if energy_j and time_s else None
    return found | {
        ENERGY: energy_j,
        TIME: time_s,
        POWER: run.power_w,
        "@edp": edp,
        "@ed2p": edp and time_s and edp * time_s,
    }


def objective_key(goal: Goal) -> str:
    return "@" * (goal.objective in OBJECTIVES) + goal.objective


def mean_figures(runs: Sequence[Figures]) -> Figures:
    means: Figures = {}
    for name in dict.fromkeys(name for run in runs for name in run):
        values = [run[name] for run in runs if run.get(name) is not None]
        means[name] = None if not values else values[0] if isinstance(values[0], str) else statistics.fmean(values)
    return means


def rules_hold(goal: Goal, values: Figures) -> bool:
    return all(Rule(rule).holds(values) for rule in goal.require)


def broken_limits(goal: Goal, values: Figures, baseline: Figures) -> list[str]:
    """The limits that these figures break, or cannot be shown to keep."""
    broken = [rule for rule in goal.require if not Rule(rule).holds(values)]
    if goal.max_power_w is not None and not (values.get(POWER) and values[POWER] <= goal.max_power_w):
        broken.append(f"at most {goal.max_power_w:g} W")
    if goal.max_slowdown_pct is not None and values is not baseline:
        slowest_s = (baseline.get(TIME) or 0) * (1 + goal.max_slowdown_pct / 100 + 1e-12)
        if not (values.get(TIME) and values[TIME] <= slowest_s):
            broken.append(f"at most {goal.max_slowdown_pct:g}% slower")
    return broken

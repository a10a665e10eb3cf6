"""From each public table, through the database, to advice that agrees with brute force."""

import csv
import functools
import random
from collections import defaultdict

import pytest

from orchestrator import load
from orchestrator.answers.advice import advise
from orchestrator.answers.budget import WORTH_MIXING, plan_budget
from orchestrator.importing.importer import Hints, import_table
from orchestrator.results.studying import mix_of
from tests.unit.cli.studies import home  # noqa: F401

KNOBS = ("memory_mhz", "power_limit_w", "graphics_mhz")
CAP_TABLES = [f"{card}-zeus" for card in ("a40", "p100", "rtx6000", "v100")]
CAP_TABLES += [f"rtx{model}-club3090" for model in (3090, 4090, 5090)]
CLOCK_TABLES = ["a100-kerneltuner", "gtxtitanx-ulisboa", "v100-ttu"]
UNTOUCHED = (0.0, 0.0, 0.0)
MIXES = 4
BUDGETS = ((1000, 0, 4), (1500, 50, 8), (4000, 100, 40))
"""Watts in all, watts for the rest of the node, and the most GPUs."""


def costs_in(path):
    """Straight from the file: each workload's energy and time at each setting, as shares of its top setting's."""
    measured = defaultdict(dict)
    with path.open() as file:
        for row in csv.DictReader(file):
            setting = tuple(float(row[knob] or 0) for knob in KNOBS)
            measured[row["workload"]][setting] = float(row["energy_j"]), float(row["time_s"])
    costs = {}
    for name, curve in measured.items():
        top_j, top_s = curve[max(curve)]
        costs[name] = {at: (j / top_j, s / top_s) for at, (j, s) in curve.items()} | {UNTOUCHED: (1.0, 1.0)}
    return costs


def mixes_in(path):
    """All its workloads alike, then seeded weights for a few: each with its costs, and their means where shared."""
    costs, rng = costs_in(path), random.Random(0)
    ids = {sweep.name: sweep.id for sweep in import_table(path, Hints()).sweeps}
    some = [{name: rng.randint(1, 9) for name in rng.sample(sorted(costs), min(5, len(costs)))} for _ in range(MIXES)]
    for weights in [dict.fromkeys(costs, 1), *some]:
        total = sum(weights.values())
        means = {
            at: tuple(sum(weight * costs[name][at][i] for name, weight in weights.items()) / total for i in (0, 1))
            for at in set.intersection(*(set(costs[name]) for name in weights))
        }
        yield mix_of([ids[name] for name in weights], weights), {name: costs[name] for name in weights}, means


def least_within(costs, limit_pct):
    return min(cost for cost in costs.values() if limit_pct is None or cost[1] <= 1 + limit_pct / 100 + 1e-12)


def as_key(setting):
    return tuple(setting[knob] or 0.0 for knob in KNOBS)


def check_default(mix, costs, means, limit_pct):
    advice = advise(mix, limit_pct).to_json()
    default = as_key(advice["setting"])
    claimed = 1 - advice["energy_saving_pct"] / 100, 1 + advice["slowdown_pct"] / 100
    assert claimed == pytest.approx(means[default])
    assert claimed == pytest.approx(least_within(means, limit_pct))
    most_time = float("inf") if limit_pct is None else 1 + limit_pct / 100 + 1e-12
    too_slow = {name for name, its in costs.items() if its[default][1] > most_time}
    unequal = {curve.name for curve in mix.curves if curve.why_unequal and limit_pct is not None and any(default)}
    assert {one["name"] for one in advice["exceptions"]} == too_slow | unequal
    for one in advice["exceptions"]:
        best = load(one["sweep"]).best(max_slowdown=f"{limit_pct}%")
        own = costs[one["name"]][as_key(one["setting"])]
        assert own[1] <= most_time and own == costs[one["name"]][as_key(best["setting"])]


def check_plan(mix, costs, means, watts, rest_w, gpus):
    top_w = max(cap_w for its in costs.values() for _, cap_w, _ in its)
    levels = [((cap_w or top_w) + rest_w, 1 / time) for (_, cap_w, _), (_, time) in means.items()]

    @functools.cache
    def most_work(left_w, cards):
        """Over every way to give each card a cap of its own."""
        return max((work + most_work(left_w - w, cards - 1) for w, work in levels if cards and w <= left_w), default=0)

    plan = plan_budget(mix, watts, rest_w, gpus).plan
    assert plan.watts <= watts and plan.gpus <= gpus
    assert 1 - 1e-9 <= most_work(watts, gpus) / plan.work <= WORTH_MIXING


@pytest.mark.parametrize("table", CAP_TABLES + CLOCK_TABLES)
def test_the_default_its_exceptions_and_a_budget_s_plan_agree_with_brute_force(recordings, table):
    for case in mixes_in(recordings / f"sweeps/{table}.csv"):
        for limit_pct in (0, 2, 5, 10, None):
            check_default(*case, limit_pct)
        for budget in BUDGETS if table in CAP_TABLES else ():
            check_plan(*case, *budget)

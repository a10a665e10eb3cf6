"""`advise`, by hand and against brute force on the public tables."""

import csv
import functools
import random
from collections import defaultdict

import pytest

from orchestrator.analysis.advice import advise
from orchestrator.analysis.budget import WORTH_MIXING, plan_budget
from orchestrator.app.importing import Hints, import_table
from orchestrator.app.studying import mix_of
from orchestrator.errors import InputError, NotFoundError
from tests.unit.app.studies import answered, home, imported, rows_of, said  # noqa: F401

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
    expected = {name: least_within(its, limit_pct) for name, its in costs.items() if its[default][1] > most_time}
    assert {one["name"]: costs[one["name"]][as_key(one["setting"])] for one in advice["exceptions"]} == expected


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


@pytest.fixture
def two_applications(tmp_path):
    compute = {300: (1.0, 300), 250: (1.03, 250), 200: (1.12, 200), 150: (1.6, 150)}
    memory = {300: (1.0, 260), 250: (1.0, 250), 200: (1.0, 200), 150: (1.1, 150)}
    curves = {"compute": compute, "memory": memory}
    imported(tmp_path, [row for name in curves for row in rows_of(name, curves[name], knob="power_limit_w")])


def test_the_limit_is_on_the_weighted_mean_and_one_that_passes_it_alone_is_an_exception(two_applications):
    alike = answered("advise", "compute", "memory")
    assert (alike["setting"]["power_limit_w"], alike["exceptions"]) == (250, [])
    advice = answered("advise", "compute", "memory", "--weight", "memory=3")
    assert (advice["hold"], advice["slowdown_pct"]) == ("sweepctl hold --cap 200", pytest.approx(3))
    low, high = advice["slowdown_ci_pct"]
    assert 2.5 < low < 3 < high < 3.5
    (exception,) = advice["exceptions"]
    assert (exception["name"], exception["exec"]) == ("compute", "sweepctl exec --cap 250 -- COMMAND")
    assert "compute must run on GPUs without the hold" in said("advise", "compute", "memory", "--weight", "memory=3")


def test_the_rest_of_the_node_favours_fewer_and_faster_gpus(two_applications):
    plans = [answered("advise", "memory", "--budget", "6kW", "--rest-of-node", w)["budget"] for w in (0, 600)]
    assert [(plan["gpus"], plan["caps"][0]["setting"]["power_limit_w"]) for plan in plans] == [(40, 150), (8, 150)]
    plan = answered("advise", "compute", "--budget", "3kW", "--rest-of-node", 750)["budget"]
    assert (plan["gpus"], plan["caps"][0]["setting"]["power_limit_w"]) == (3, 250)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--weight", "memry=2"], "memory"),
        (["--weight", "3"], "NAME=3"),
        (["--weight", "memory=-1"], "not a number from 0"),
        (["--weight", "memory=0", "--weight", "compute=0"], "weight of 0"),
        (["--budget", "100W"], "under the 150 W"),
        (["--gpus", "8"], "--budget"),
    ],
)
def test_what_cannot_be_advised_on_is_refused(two_applications, words, cause):
    with pytest.raises(InputError, match=cause):
        said("advise", "compute", "memory", *words)


def test_one_default_is_for_one_model(tmp_path):
    curve = {1380: (1.0, 250), 900: (1.2, 150)}
    old, new = imported(tmp_path, rows_of("old", curve) + rows_of("new", curve, gpu="A100"))
    with pytest.raises(InputError, match="A100 and V100"):
        said("advise", old.id, new.id)


@pytest.fixture
def three_jobs(tmp_path):
    curve = {mhz: (1380 / mhz, 40 + mhz**2 / 9000) for mhz in range(600, 1381, 30)}
    imported(tmp_path, [row for name in ("train-a", "train-b", "serve") for row in rows_of(name, curve, repeats=1)])


def weights_of(*words):
    return {one["name"]: one["weight"] for one in answered("advise", *words)["applications"]}


def test_a_pattern_names_several_applications(three_jobs):
    assert weights_of("train-*", "train-a") == {"train-a": 0.5, "train-b": 0.5}
    with pytest.raises(NotFoundError):
        weights_of("test-*")


def test_weights_may_be_percentages_if_all_are(three_jobs):
    mix = ("train-a", "serve", "--weight", "serve=70%")
    assert weights_of(*mix, "--weight", "train-a=30%") == pytest.approx({"train-a": 0.3, "serve": 0.7})
    for more in ((), ("--weight", "train-a=3")):
        with pytest.raises(InputError, match="percentage"):
            weights_of(*mix, *more)


def test_of_many_plans_the_table_has_those_with_most_work(three_jobs):
    budget = answered("advise", "serve", "--budget", "8kW")["budget"]
    table = said("advise", "serve", "--budget", "8kW").partition(f"The 12 of {len(budget['others'])} with most work")[2]
    counts = [int(line.split()[0]) for line in table.partition("\n\n")[0].splitlines()[2:]]
    by_work = sorted(budget["others"], key=lambda plan: -plan["work"])
    assert sorted(counts) == sorted(plan["gpus"] for plan in by_work[:12])

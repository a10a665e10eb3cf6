"""Adaptive search, on the simulator and on curves given as formulas."""

import dataclasses
import random
import warnings
from statistics import fmean

import pytest

from orchestrator import knobs
from orchestrator.records import Run, Setting
from orchestrator.spec.model import Spec
from orchestrator.spec.plan import make_plan
from orchestrator.sweep.channel import Channel
from orchestrator.sweep.measuring.replay import Replay
from orchestrator.sweep.measuring.runner import carry_out
from orchestrator.sweep.search.adaptive import Adaptive
from orchestrator.sweep.search.history import History
from tests.support.runs import results_of
from tests.support.simulated import answer_of, known_plan, plan_of, regret_pct, runs_of, true_energy_j

ADAPTIVE = {"strategy": "adaptive", "budget": 7}


def searched(plan, readings):
    """The runs of a search in which `readings(setting)` gives each run's fields."""
    strategy = Adaptive(plan, 0)
    history = History(plan.spec)
    runs = []
    while step := strategy.next(history):
        setting = step.point.setting
        run = Run(step.repeat, stage=step.stage, baseline=setting.untouched, params=step.point.params)
        run = dataclasses.replace(run, **readings(setting))
        run.setting = setting
        history.add(run)
        runs.append(run)
    return runs


def test_the_next_run_depends_only_on_spec_and_history():
    plan = plan_of(sweep={"graphics_mhz": "600:max:60"}, search=ADAPTIVE)
    runs = runs_of(plan, seed=5)
    for done in range(0, len(runs), 2):
        step = Adaptive(plan, 5).next(History(plan.spec, runs[:done]))
        assert (step.point, step.repeat) == (runs[done].point, runs[done].repeat)
    assert Adaptive(plan, 5).next(History(plan.spec, runs)) is None


@pytest.mark.parametrize("seed", range(3))
def test_it_confirms_a_setting_near_the_true_optimum(seed):
    plan = known_plan("adaptive")
    answer = answer_of(runs_of(plan, seed), plan.spec)
    assert answer["confirmed"] and regret_pct(answer["setting"]["graphics_mhz"]) < 1


@pytest.mark.parametrize(
    ("sweep", "goal", "keeps_the_limit"),
    [
        (
            {"graphics_mhz": "all", "memory_mhz": "all"},
            {"max_slowdown": "5%"},
            lambda run, baseline: run.time_s <= 1.05 * baseline.time_s,
        ),
        (
            {"graphics_mhz": "600:max:60", "power_limit_w": "all"},
            {"maximize": "gflops", "max_power": 400},
            lambda run, baseline: 350 < run.power_w <= 400,
        ),
        ({"power_limit_w": "all"}, {"require": "gflops > 45000"}, lambda run, baseline: run.metrics["gflops"] > 45000),
    ],
    ids=["slowdown", "power", "rule"],
)
def test_it_keeps_its_budget_and_the_goal_s_limits(sweep, goal, keeps_the_limit):
    plan = plan_of("h100", sweep=sweep, goal=goal, search=ADAPTIVE)
    runs = runs_of(plan)
    answer = answer_of(runs, plan.spec)
    assert len({run.setting for run in runs if not run.baseline}) <= 7
    assert answer["beats_baseline"] and answer["confirmed"]
    fresh = [run for run in runs if run.stage == "confirm"]
    winner = mean_run([run for run in fresh if run.setting == Setting.of(answer["measured_setting"])])
    assert keeps_the_limit(winner, mean_run([run for run in fresh if run.baseline]))


def mean_run(runs):
    return Run(
        time_s=fmean(run.time_s for run in runs),
        power_w=fmean(run.power_w for run in runs),
        metrics={"gflops": fmean(run.metrics["gflops"] for run in runs)},
    )


@pytest.mark.parametrize("best_offset", [-200, 0, 150])
def test_a_knob_that_the_prior_knows_nothing_of_is_searched(monkeypatch, best_offset):
    plan = plan_of(sweep={"graphics_mhz": [900]}, search=ADAPTIVE)
    offset = dataclasses.replace(knobs.MEMORY_CLOCK, name="offset_mv", achieved=None, found=lambda gpu: 300)
    monkeypatch.setitem(knobs._knobs, offset.name, offset)
    plan.settings = [Setting(offset_mv=value) for value in range(-300, 301, 50)]

    def readings(setting):
        value = 300 if setting.untouched else setting.value(offset)
        return {"time_s": 1.0, "energy_j": 100 + ((value - best_offset) / 50) ** 2}

    assert answer_of(searched(plan, readings), plan.spec)["setting"]["offset_mv"] == best_offset


def test_clocks_that_the_card_cannot_reach_count_as_one():
    plan = plan_of(sweep={"graphics_mhz": "600:max:30"}, search=ADAPTIVE, goal={"max_slowdown": "3%"})
    plan.gpus[0].reachable_mhz = 1050

    def readings(setting):
        share = min(setting.graphics_mhz or 1050, 1050) / 1050
        return {"time_s": 0.7 + 0.3 / share, "energy_j": (0.7 + 0.3 / share) * (100 + 150 * share**3)}

    runs = searched(plan, readings)
    assert len({run.graphics_mhz for run in runs if (run.graphics_mhz or 0) >= 1050}) <= 1
    assert 955 <= answer_of(runs, plan.spec)["setting"]["graphics_mhz"] <= 1000


@pytest.mark.parametrize("goal", [{"maximize": "gflops"}, {"max_slowdown": "5%"}])
def test_huge_metrics_do_not_derail_it(goal):
    plan = plan_of(sweep={"graphics_mhz": "600:max:100"}, search=ADAPTIVE, goal=goal)

    def readings(setting):
        value = 1e308 if (setting.graphics_mhz or 0) > 1000 else 1.0
        metrics = {"gflops": value, "units_per_s": value, "energy_per_unit_j": 100 / value}
        return {"time_s": 1.0, "energy_j": 100.0, "metrics": metrics}

    with warnings.catch_warnings(action="error"):
        runs = searched(plan, readings)
    assert results_of(runs, spec=plan.spec.to_json()).best()["setting"]["graphics_mhz"] > 1000


def test_a_replayed_search_answers_with_what_it_confirmed_and_not_its_luckiest_row():
    rng = random.Random(3)
    recorded = [
        Run(id=mhz, graphics_mhz=mhz, baseline=mhz == 1380, energy_j=true_energy_j(mhz) * rng.gauss(1, 0.03), time_s=1)
        for mhz in range(600, 1381, 15)
    ]
    replay, spec, runs = Replay("V100", recorded), Spec(search={"strategy": "adaptive", "budget": 10}), []
    plan = make_plan(spec, [replay.info], replay.settings)
    carry_out(plan, 0, History(spec), replay, lambda result: runs.append(result.run), Channel(None, None))
    (confirmed_mhz,) = {run.graphics_mhz for run in runs if run.stage == "confirm"} - {None}
    answer = answer_of(runs, spec)
    assert answer["setting"]["graphics_mhz"] == confirmed_mhz != min(runs, key=lambda run: run.energy_j).graphics_mhz
    assert answer["energy_saving_ci_pct"] is None  # one row, however often it is replayed

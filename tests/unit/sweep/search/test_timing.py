"""Searching against the clock, in the simulator's time."""

import pytest

from orchestrator import knobs
from orchestrator.errors import InputError
from orchestrator.gpu.simulated import cards
from orchestrator.spec.plan import make_plan, with_knob_to_search
from orchestrator.spec.policy import Policy
from orchestrator.sweep.channel import Interrupted
from orchestrator.sweep.measuring.runner import strategy_for
from orchestrator.sweep.search.history import History
from tests.support.simulated import KNOWN_PARAMS, answer_of, plan_of, regret_pct, timed_runs_of

WORKLOAD = {"builtin": "gemm", "params": KNOWN_PARAMS}
FEW_CLOCKS = {"graphics_mhz": "600:max:45"}


def timed(within_s, **keys):
    return plan_of(workload=WORKLOAD, search={"within": within_s}, **keys)


@pytest.mark.parametrize("within_s", [65, 90, 600])
def test_it_ends_on_time_with_a_confirmed_setting_near_the_optimum(within_s):
    plan = timed(within_s, sweep=FEW_CLOCKS, goal={"max_slowdown": "none"})
    runs, took_s = timed_runs_of(plan)
    answer = answer_of(runs, plan.spec)
    assert took_s <= within_s
    assert answer["confirmed"] and answer["energy_saving_ci_pct"][0] > 0
    assert regret_pct(answer["setting"]["graphics_mhz"]) < 2


def test_with_no_goal_it_allows_five_percent():
    plan = timed(600, sweep=FEW_CLOCKS)
    answer = answer_of(timed_runs_of(plan)[0], plan.spec)
    assert answer["goal"] == "least energy, at most 5% slower" and 0 < answer["slowdown_pct"] <= 5
    assert timed(600, sweep=FEW_CLOCKS, goal={"minimize": "edp"}).spec.goal.max_slowdown_pct is None


def test_the_next_run_depends_only_on_spec_and_history():
    plan = timed(70, sweep=FEW_CLOCKS)
    runs, _ = timed_runs_of(plan)
    for done in (3, len(runs) - 3, len(runs) - 1):
        step = strategy_for(plan, 0).next(History(plan.spec, runs[:done]))
        assert (step.point, step.repeat) == (runs[done].point, runs[done].repeat)
    assert strategy_for(plan, 0).next(History(plan.spec, runs)) is None


def test_parameter_values_share_the_time():
    sweep = FEW_CLOCKS | {"params": {"n": [5120, 10240]}}
    runs, took_s = timed_runs_of(plan_of(sweep=sweep, search={"within": 130}))
    assert took_s <= 130
    assert {run.params["n"] for run in runs if run.stage == "confirm"} == {5120, 10240}


def test_a_grid_stops_when_the_time_is_gone():
    plan = plan_of(sweep=FEW_CLOCKS, search={"within": "1m", "strategy": "grid"})
    runs, took_s = timed_runs_of(plan)
    assert 45 < took_s <= 60 and {run.stage for run in runs} == {"search"}


def test_a_job_that_is_too_long_is_sent_to_tune_after_one_run():
    with pytest.raises(Interrupted, match=r"too long to search within 1m00s: one run takes 2\ds.*sweepctl tune"):
        timed_runs_of(timed(60, protocol={"min_measure": 20}))


def test_with_no_setting_key_it_takes_the_clock_or_else_the_cap():
    plan = timed(600)
    assert plan.adaptive and plan.values(knobs.GRAPHICS_CLOCK) == plan.gpus[0].graphics_clocks()
    card = cards.survey("v100")[0]
    card.clocks_mhz, card.has_graphics_lock, card.power_limit_w = {}, False, 200
    bare = plan.spec.model_copy(update={"sweep": type(plan.spec.sweep)()})
    limits_w = make_plan(bare, [card]).values(knobs.POWER_LIMIT)
    assert limits_w[0] == card.min_limit_w and 190 < limits_w[-1] <= 200 and len(limits_w) > 10
    card.min_limit_w = None
    with pytest.raises(InputError, match="nothing to search"):
        make_plan(bare, [card])


def test_the_knob_that_it_chooses_stays_within_the_site_s_policy():
    plan = timed(600)
    bare = plan.spec.model_copy(update={"sweep": type(plan.spec.sweep)()})
    policy = Policy(min_graphics_mhz=901, max_graphics_mhz=1199)
    chosen = make_plan(with_knob_to_search(bare, plan.gpus, policy), plan.gpus)
    policy.check(plan.gpus, chosen.settings)
    assert len(chosen.settings) > 30

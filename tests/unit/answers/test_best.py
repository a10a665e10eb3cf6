"""The recommendation, on hand-built runs and on the simulator."""

from dataclasses import replace

import pytest

from orchestrator.report import tables
from tests.support.runs import CURVE, answer_to, chosen_mhz, repeats, sweep_of
from tests.support.simulated import answer_of, plan_of, runs_of


def test_the_answer_its_interval_and_its_ties():
    answer = answer_of(CURVE)
    assert (answer["energy_saving_pct"], answer["slowdown_pct"]) == (pytest.approx(30), pytest.approx(20))
    assert answer["energy_saving_ci_pct"] == pytest.approx([27.9, 32.0], abs=0.1)
    assert [tie["setting"]["graphics_mhz"] for tie in answer["ties"]] == [600]
    assert (answer["apply"], answer["undo"]) == (["sudo nvidia-smi -i 0 -lgc 900,900"], ["sudo nvidia-smi -i 0 -rgc"])


@pytest.mark.parametrize(
    ("goal", "mhz"),
    [
        ({"max_slowdown": "5%"}, 1200),
        ({"max_slowdown": "1%"}, None),
        ({"minimize": "EDP"}, 900),
        ({"minimize": "ed2p"}, 1200),
        ({"minimize": "power"}, 600),
        ({"minimize": "time", "max_power": "60W"}, 900),
        ({"maximize": "p99"}, 600),
        ({"require": "p99 < 15"}, 1200),
    ],
)
def test_goals(goal, mhz):
    assert chosen_mhz(CURVE, **goal) == mhz


def test_an_invalid_run_does_not_win():
    assert chosen_mhz([*CURVE, *repeats(700, [1, 1, 1], verdict="invalid")]) == 900


def test_where_work_is_counted_the_goal_is_per_unit():
    """A load of fixed length uses less energy when slowed, only because it does less."""
    fast = {"units_per_s": 100, "energy_per_unit_j": 1}
    slow = {"units_per_s": 50, "energy_per_unit_j": 1.4}
    assert chosen_mhz([*repeats(None, [100], metrics=fast), *repeats(900, [70], metrics=slow)]) is None


def test_one_answer_for_each_parameter_value():
    plan = plan_of(sweep={"graphics_mhz": [900, 1102, 1300]}, workload={"builtin": ["gemm", "stream"]})
    groups = answer_of(runs_of(plan), per=["workload"])["groups"]
    chosen = {group["for"]["workload"]: group["setting"]["graphics_mhz"] for group in groups}
    assert chosen == {"gemm": 1102, "stream": 900}


def test_a_sweep_of_the_suite_with_no_settings_gives_each_workload_its_best_parameters():
    plan = plan_of(sweep={"params": {"policy": ["sync", "graph"]}}, workload={"builtin": ["cg", "cnn"]})
    assert [group["params"] for group in answer_of(runs_of(plan))["groups"]] == [
        {"workload": w, "policy": "graph"} for w in ("cg", "cnn")
    ]


@pytest.mark.parametrize("persistence", [True, False, None])
def test_lines_that_will_not_last_are_marked(persistence):
    gpu = {"index": 0, "uuid": "GPU-1", "name": "card", "driver": "580.1", "persistence": persistence}
    answer = answer_to(CURVE, sweep_of(provenance={"gpus": [gpu]}))
    assert answer.winner.apply == ["sudo nvidia-smi -i GPU-1 -lgc 900,900"]
    assert ("persistence" in " ".join(answer.notes).lower()) == (persistence is False)


def test_the_trade_off_does_not_repeat_parameters_that_never_change():
    answer = answer_to([replace(run, params={"n": 4096}) for run in CURVE])
    assert [row[1] for row in tables.trade_off(answer).rows[:3]] == ["baseline", "baseline", "1200 MHz"]

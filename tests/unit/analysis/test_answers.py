"""Search and `best`, on the simulator and on hand-built runs."""

import pytest

from benchmarks import coverage
from orchestrator.records import Run
from orchestrator.search.history import History
from orchestrator.search.strategies import STRATEGIES
from orchestrator.spec.model import Goal
from tests.support.simulated import answer_of, plan_of, runs_of

ADAPTIVE = {"search": {"strategy": "adaptive"}}


def repeats(mhz, energies_j, time_s=1.0, **more):
    return [
        Run(
            repeat=i,
            graphics_mhz=mhz,
            baseline=mhz is None,
            energy_j=e,
            time_s=time_s * (1 + i / 1000),
            power_w=e / time_s,
            **more,
        )
        for i, e in enumerate(energies_j)
    ]


def chosen(runs, **goal):
    return answer_of(runs, goal=Goal.model_validate(goal))["setting"]["graphics_mhz"]


CURVE = [
    *repeats(None, [100, 101, 99], metrics={"p99": 10}),
    *repeats(1200, [85, 86, 84], 1.03, metrics={"p99": 12}),
    *repeats(900, [70, 71, 69], 1.2, metrics={"p99": 20}),
    *repeats(600, [70.5, 71.5, 69.5], 1.8, metrics={"p99": 40}),
]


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
    assert chosen(CURVE, **goal) == mhz


def test_neither_an_invalid_run_nor_a_lucky_one_wins():
    assert chosen([*CURVE, *repeats(700, [1, 1, 1], verdict="invalid")]) == 900
    assert chosen([*CURVE, *repeats(1300, [90, 20, 91])]) == 900
    assert chosen([*CURVE, *repeats(1300, [90, 20])]) == 900
    line = {600: 84, 700: 81, 800: 80, 900: 82, 1000: 86, 1100: 55, 1200: 93, 1300: 97, None: 100}
    assert chosen([run for mhz, energy_j in line.items() for run in repeats(mhz, [energy_j])]) == 800


def test_a_top_cap_that_never_bound_is_no_edge():
    loose = repeats(900, [70, 71], power_limit_w=300, flags=["cap_not_binding"])
    notes = " ".join(answer_of([*CURVE[:3], *repeats(900, [80, 81], power_limit_w=200), *loose])["notes"])
    assert "never bound" in notes and "edge" not in notes


@pytest.mark.parametrize(
    ("runs", "note"),
    [
        ([*repeats(None, [100, 102, 98]), *repeats(900, [99.5, 101, 98])], "Nothing beats the baseline"),
        (CURVE[:9], "edge of the range"),
        ([CURVE[0], CURVE[6]], "Too few repeats"),
        ([*CURVE[:3], *repeats(900, [70, 71], power_limit_w=300, flags=["cap_not_binding"])], "cap never bound"),
        (
            [Run(repeat=i, baseline=True, energy_j=100 + 2 * i + i % 2 / 10, started_at=1 + i) for i in range(4)],
            "drifted by +5.9%",
        ),
    ],
)
def test_caveats_are_said(runs, note):
    assert note in " ".join(answer_of(runs)["notes"])


def test_where_work_is_counted_the_goal_is_per_unit():
    """A load of fixed length uses less energy when slowed, only because it does less."""
    fast, slow = ({"units_per_s": rate, "energy_per_unit_j": each_j} for rate, each_j in ((100, 1), (50, 1.4)))
    assert chosen([*repeats(None, [100], metrics=fast), *repeats(900, [70], metrics=slow)]) is None


def test_one_answer_for_each_parameter_value():
    plan = plan_of(sweep={"graphics_mhz": [900, 1102, 1300]}, workload={"builtin": ["gemm", "stream"]})
    groups = answer_of(runs_of(plan), per=["workload"])["groups"]
    assert {group["for"]["workload"]: group["setting"]["graphics_mhz"] for group in groups} == {
        "gemm": 1102,
        "stream": 900,
    }


def test_a_sweep_of_the_suite_with_no_settings_gives_each_workload_its_best_parameters():
    plan = plan_of(sweep={"params": {"policy": ["sync", "graph"]}}, workload={"builtin": ["cg", "cnn"]})
    assert [group["params"] for group in answer_of(runs_of(plan))["groups"]] == [
        {"workload": w, "policy": "graph"} for w in ("cg", "cnn")
    ]


@pytest.mark.parametrize("keys", [{}, ADAPTIVE, {"repeats": {"min": 2, "max": 6, "precision": "1.5%"}}])
def test_the_next_run_depends_only_on_spec_and_history(keys):
    plan = plan_of(sweep={"graphics_mhz": "600:max:60"}, **keys)
    runs, strategy = runs_of(plan, seed=5), STRATEGIES[plan.spec.search.strategy]
    for done in range(0, len(runs), 2):
        step = strategy(plan, 5).next(History(plan.spec, runs[:done]))
        assert (step.point, step.repeat) == (runs[done].point, runs[done].repeat)
    assert strategy(plan, 5).next(History(plan.spec, runs)) is None


def test_rounds_are_shuffled_by_the_seed_and_each_has_a_baseline():
    plan = plan_of(sweep={"graphics_mhz": "600:max:100"})
    first, again, other = ([run.graphics_mhz for run in runs_of(plan, seed)] for seed in (1, 1, 2))
    assert first == again != other and first[:9] != first[9:18]
    assert [first[start : start + 9].count(None) for start in (0, 9, 18)] == [1, 1, 1]


def test_repeats_go_on_until_the_precision_is_reached():
    counts = [len(runs_of(plan_of(repeats={"min": 2, "max": 8, "precision": p}))) for p in ("50%", "1.2%", "0.01%")]
    assert counts[0] == 2 < counts[1] < counts[2] == 8


def test_adaptive_search_confirms_a_setting_near_the_true_optimum():
    answers = [coverage.sweep("adaptive", seed)[0] for seed in range(10)]
    least_j = min(map(coverage.true_energy_j, coverage.CARD.graphics_mhz))
    regrets = sorted(coverage.true_energy_j(answer["setting"]["graphics_mhz"]) / least_j - 1 for answer in answers)
    assert all(answer["confirmed"] for answer in answers) and regrets[-2] < 0.01 and regrets[-1] < 0.015


@pytest.mark.parametrize(
    ("sweep", "goal"),
    [
        ({"graphics_mhz": "all", "memory_mhz": "all"}, {"max_slowdown": "5%"}),
        ({"graphics_mhz": "all", "power_limit_w": "all"}, {"maximize": "gflops", "max_power": 400}),
        ({"power_limit_w": "all"}, {"require": "gflops > 45000"}),
    ],
)
def test_adaptive_search_keeps_its_budget_and_the_goal_s_limits(sweep, goal):
    plan = plan_of("h100", sweep=sweep, goal=goal, search={"strategy": "adaptive", "budget": 7})
    runs = runs_of(plan)
    answer = answer_of(runs, plan.spec)
    assert (
        len({run.setting for run in runs if not run.baseline}) <= 7 and answer["beats_baseline"] and answer["confirmed"]
    )
    assert (
        answer["slowdown_pct"] <= plan.spec.goal.max_slowdown_pct if "max_slowdown" in goal else answer["power_w"] < 690
    )


def test_the_simulator_caps_heats_and_lacks_what_each_card_lacks():
    capped = runs_of(plan_of("h100", repeats=1, sweep={"power_limit_w": [400]}))[0]
    assert capped.power_w == pytest.approx(400, rel=0.03) and capped.flags == ["power_throttled"]
    old = runs_of(plan_of("p100", repeats=1, sweep={"graphics_mhz": [1000]}))[0]
    assert (old.mechanism, old.energy_source, old.achieved_mhz) == ("application_clocks", "buffer", 999)
    hot = runs_of(plan_of(repeats=3, protocol={"min_measure": 20}), adjust=lambda gpu: setattr(gpu, "ambient_c", 70))
    assert "thermal_throttled" in hot[-1].flags

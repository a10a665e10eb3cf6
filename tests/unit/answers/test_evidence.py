"""Crashes, unequal work and shifts: what keeps a setting from winning, in each command that judges one."""

import pytest

from orchestrator.answers.advice import Application, Mix, advise
from orchestrator.answers.compare import compare
from orchestrator.answers.fleet import fleet_of
from orchestrator.answers.points import points_of
from orchestrator.errors import InputError
from orchestrator.records import Run, Sweep
from orchestrator.report import paper
from tests.support.runs import BASELINE, CURVE, answer_to, chosen_mhz, repeats, results_of, sweep_of

COMMAND = {"workload": {"command": ["job"]}}


def crashes(mhz, count, **more):
    return [Run(graphics_mhz=mhz, baseline=mhz is None, status="failed", attempt=n, **more) for n in range(count)]


def test_a_setting_at_which_the_job_fails_more_than_at_the_baseline_does_not_win():
    runs = [*BASELINE, *repeats(1500, [90, 91, 89]), *repeats(1200, [60, 61]), *crashes(1200, 4)]
    answer = results_of(runs).best()
    assert answer["setting"]["graphics_mhz"] == 1500
    assert answer["warnings"][0].startswith("The job failed in 4 of 6 attempts at 1200 MHz.")
    assert chosen_mhz([*runs, *crashes(None, 6)]) == 1200


def test_a_wrong_result_is_a_failure_and_a_fault_of_the_measurement_is_none():
    def with_invalid_run(flag):
        return [*CURVE, *repeats(900, [70], verdict="invalid", flags=[flag])]

    assert chosen_mhz(with_invalid_run("foreign_process")) == 900
    assert chosen_mhz(with_invalid_run("rule_failed")) == 600


def compared(first, second, threshold_pct=3, specs=(COMMAND, COMMAND)):
    both = [results_of(runs, spec=spec) for runs, spec in zip((first, second), specs, strict=True)]
    both[1].sweep.id = "second"
    return compare([one.recommend() for one in both], [one.measured for one in both], threshold_pct)


def test_a_threshold_fails_a_night_on_which_settings_crashed():
    night = [*BASELINE, *crashes(1200, 6), *crashes(900, 6), *crashes(600, 6)]
    (regression,) = compared(CURVE, night).regressions
    assert regression.endswith("at 1200 MHz; 900 MHz; 600 MHz")
    assert compared(CURVE, [*CURVE, *crashes(900, 1)]).regressions and not compared(CURVE, CURVE).regressions


def test_joules_an_item_are_never_set_against_joules_an_execution():
    counted = repeats(None, [100, 101], metrics={"units_per_s": 1000, "energy_per_unit_j": 0.1})
    specs = (COMMAND, {"workload": {"command": ["job"], "work": "items"}})
    with pytest.raises(InputError, match=r"per item, and .* per execution"):
        compared(BASELINE, counted, specs=specs)
    comparison = compared(BASELINE, counted, None, specs)
    assert not comparison.differences and "compare percentages" in comparison.notes[-1]
    cards = [
        (Sweep(f"s{n}", "job", gpu_uuid=f"GPU-{n}", spec=specs[n // 2]), [BASELINE, counted][n // 2]) for n in range(3)
    ]
    fleet = fleet_of(cards)
    assert len(fleet.cards) == 2 and "Left out" in " ".join(fleet.notes)


def test_the_worst_card_may_be_the_one_that_uses_most_energy():
    figures = [(100, 1.0), (100, 1.01), (109, 1.0), (100.5, 0.998), (99.5, 1.002)]
    cards = [
        (Sweep(f"s{n}", "job", gpu_uuid=f"GPU-{n}", spec=COMMAND), repeats(None, [energy_j] * 2, time_s))
        for n, (energy_j, time_s) in enumerate(figures)
    ]
    assert fleet_of(cards).to_json()["worst"]["gpu_uuid"] == "GPU-2"


def test_a_lower_clock_that_is_clearly_faster_names_no_winner():
    baseline = repeats(None, [100], achieved_mhz=1980)
    answer = answer_to([*baseline, *repeats(1500, [95], 1.3), *repeats(1050, [40], 0.7)], max_slowdown="5%")
    assert answer.winner is None and "1050 MHz took 30% less time" in answer.notes[0]
    assert "workload.work" in answer.notes[0] and "ollama run --verbose" in answer.notes[0]
    default_below_the_top = [*repeats(None, [100, 101], achieved_mhz=1095), *repeats(1410, [90, 91], 0.8)]
    assert chosen_mhz(default_below_the_top) == 1410


def test_a_slowdown_that_the_noise_leaves_open_does_not_win():
    def timed(mhz, energy_j, times_s):
        return [run for time_s in times_s for run in repeats(mhz, [energy_j + time_s], time_s)]

    runs = [*timed(None, 100, [0.97, 1, 1.03]), *timed(1500, 90, [0.97, 1, 1.03]), *timed(1200, 80, [1.01, 1.04, 1.07])]
    answer = answer_to(runs, max_slowdown="5%")
    assert answer.winner.point.setting.graphics_mhz == 1500 and "leaves it open" in " ".join(answer.notes)


SHIFTED = [
    *BASELINE,
    *repeats(1500, [90, 91, 89], 1.01),
    *repeats(None, [86, 87, 85], 0.857, details={"sitting": 1}),
    *repeats(1200, [61, 62, 60], 1.02, details={"sitting": 1}),
]


def test_each_run_is_set_against_the_baseline_of_its_own_sitting():
    answer = results_of(SHIFTED).best()
    assert (answer["energy_saving_pct"], answer["slowdown_pct"]) == pytest.approx((29, 19), abs=0.1)
    assert "The sittings differ" in answer["warnings"][0] and chosen_mhz(SHIFTED, max_slowdown="5%") == 1500


def test_advise_keeps_each_sweeps_own_limits_and_avoids_what_crashes():
    def default_mhz(runs, goal):
        own = Application("own", 1, sweep_of(spec={"goal": goal}), points_of(runs))
        other = Application("other", 9, sweep_of(), points_of(CURVE))
        return advise(Mix([own, other]), 25).setting.graphics_mhz

    assert default_mhz(CURVE, {}) == 900
    assert default_mhz(CURVE, {"require": ["p99 < 15"]}) == default_mhz([*CURVE, *crashes(900, 2)], {}) == 1200


def test_latex_prints_no_two_of_a_jobs_own_figures_alike():
    table = paper.tabular(
        [paper.PaperColumn("accuracy", "", list(map(paper.Number, (0.5, 0.9995, 0.9999))), exact=True)]
    )
    assert "$0.9995$" in table and "$0.9999$" in table


def test_a_shift_does_not_flatter_a_goal_on_a_metric():
    def scored(mhz, scores, sitting):
        return [
            run for score in scores for run in repeats(mhz, [100], metrics={"tps": score}, details={"sitting": sitting})
        ]

    runs = [*scored(None, [100, 101], 0), *scored(None, [125, 126], 1), *scored(1200, [115, 116], 1)]
    assert chosen_mhz(runs, maximize="tps") is None


def test_a_baseline_under_another_limit_is_no_shift():
    later = {"details": {"sitting": 1}, "enforced_limit_w": 650}
    runs = [
        *repeats(None, [228, 229], enforced_limit_w=450),
        *repeats(1200, [172, 173]),
        *repeats(None, [300, 301], **later),
    ]
    winner = answer_to([*runs, *repeats(1500, [200, 201], **later)]).winner
    assert (winner.point.setting.graphics_mhz, winner.effect.saving.pct) == (1200, pytest.approx(42.6, abs=0.1))

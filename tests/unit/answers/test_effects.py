"""Savings, slowdowns and limits."""

import random

import pytest

from orchestrator.answers.answer import Estimate
from orchestrator.answers.effects import effect
from orchestrator.answers.intervals import ratio_interval
from orchestrator.answers.points import points_of
from tests.support.runs import BASELINE, CURVE, answer_to, notes_of, repeats, results_of, sweep_of


def test_an_outlier_leaves_the_mean_but_stays_in_the_interval():
    answer = answer_to([*CURVE[:6], *repeats(900, [70, 71, 69, 90])])
    low, high = ratio_interval([70, 71, 69, 90], [100, 101, 99])
    assert answer.winner.effect.saving.pct == pytest.approx(30)
    assert answer.winner.effect.saving.interval_pct == pytest.approx((100 * (1 - high), 100 * (1 - low)))


def test_the_interval_covers_the_truth_at_8_percent_noise():
    rng = random.Random(0)
    covered = []
    for _ in range(60):
        truths_j = {None: 100} | {900 + 15 * i: 80 for i in range(8)}
        runs = [run for mhz, j in truths_j.items() for run in repeats(mhz, [rng.gauss(j, 0.08 * j) for _ in range(3)])]
        baseline, *others = points_of(runs)
        intervals = [effect(other, baseline).saving.interval_pct for other in others]
        covered += [low <= 20 <= high for low, high in intervals]
    assert sum(covered) >= 0.95 * len(covered)


def loading_job(mhz, active_s, active_j, idle_s=8.0, **metrics):
    details = {"active_time_s": active_s, "active_energy_j": active_j}
    energy_j = active_j + 50 * idle_s
    return repeats(mhz, [energy_j, energy_j + 0.1], active_s + idle_s, details=details, metrics=metrics)


def test_a_job_that_mostly_loads_gets_both_results():
    runs = [*loading_job(None, 2.0, 1000), *loading_job(900, 2.4, 720)]
    answer = results_of(runs).best(max_slowdown="25%")
    assert (answer["energy_saving_pct"], answer["slowdown_pct"]) == pytest.approx((20, 4), abs=0.01)
    active = answer["active_window"]
    assert (answer["idle_pct"], active["energy_saving_pct"], active["slowdown_pct"]) == pytest.approx(
        (80, 28, 20), abs=0.02
    )
    assert "idle for 80% of a run" in " ".join(answer["notes"])


def test_a_limit_holds_on_the_active_window_too():
    runs = [*loading_job(None, 1, 500, 5), *loading_job(1500, 1.08, 450, 5), *loading_job(900, 1.39, 350, 5)]
    answer = results_of(runs).best(max_slowdown="10%")
    assert answer["setting"]["graphics_mhz"] == 1500
    assert "900 MHz keeps the limit over the whole run, but in the active window it slows by 39" in str(answer["notes"])


@pytest.mark.parametrize(("idle_s", "both"), [(0.2, False), (0.25, True)])
def test_both_results_are_given_above_a_tenth_idle(idle_s, both):
    answer = answer_to([*loading_job(None, 2.0, 1000, idle_s), *loading_job(900, 2.4, 720, idle_s)])
    assert (answer.winner.windows is not None) == both


@pytest.mark.parametrize(
    ("workload", "rates", "energies_j"),
    [({"rate": "r"}, (120, 100), (1000, 720)), ({"work": "w"}, (24, 240 / 10.4), (1400, 1120))],
)
def test_both_windows_are_per_unit_of_work(workload, rates, energies_j):
    """The job does 240 units in both settings, and gives either their count or its own rate."""
    runs = [
        *loading_job(None, 2.0, 1000, units_per_s=rates[0], energy_per_unit_j=energies_j[0] / 240),
        *loading_job(900, 2.4, 720, units_per_s=rates[1], energy_per_unit_j=energies_j[1] / 240),
    ]
    windows = answer_to(runs, sweep_of(spec={"workload": workload})).winner.windows
    assert (windows.active.saving.pct, windows.active.slowdown.pct) == pytest.approx((28, 20), abs=0.1)
    assert (windows.whole.saving.pct, windows.whole.slowdown.pct) == pytest.approx((20, 4), abs=0.1)


def test_a_sweep_of_the_active_window_gives_the_whole_run_too():
    def job(mhz, time_s, energy_j):
        details = {"active_time_s": time_s, "active_energy_j": energy_j}
        details |= {"whole_time_s": time_s + 8, "whole_energy_j": energy_j + 400}
        return repeats(mhz, [energy_j], time_s, details=details)

    runs = [*job(None, 2.0, 1000), *job(900, 2.4, 720)]
    answer = results_of(runs, spec={"workload": {"window": "active"}}).best()
    assert (answer["slowdown_pct"], answer["whole_run"]["slowdown_pct"]) == pytest.approx((20, 4))
    assert "The choice rests on the active window." in " ".join(answer["notes"])


def test_a_change_too_small_to_show_has_no_minus_sign():
    assert str(Estimate(-0.01, (-0.04, 0.2))) == "0.0% (0.0 to 0.2)"


def test_a_limit_shows_its_figure_and_any_run_that_broke_it():
    runs = repeats(900, [70, 71, 69])
    for run, p99 in zip(runs, (180, 170, 220), strict=True):
        run.metrics = {"p99": p99}
    answer = results_of([*BASELINE, *runs]).best(require=["p99 < 200"], max_power="90W")
    assert answer["limits"] == [
        {"limit": "at most 90 W", "values": {"power_w": 70}, "runs": 3, "breaches": []},
        {"limit": "p99 < 200", "values": {"p99": 190}, "runs": 3, "breaches": [{"run_id": 6, "values": {"p99": 220}}]},
    ]
    assert "Limit p99 < 200: p99 = 190 on average, but 1 of 3 runs broke it (p99 = 220)." in answer["notes"]


def test_a_breach_by_an_outlier_is_shown_too():
    runs = repeats(900, [70, 71, 69, 95], metrics={"p99": 20})
    runs[-1].metrics = {"p99": 900}
    assert "1 of 4 runs broke it (p99 = 900)" in notes_of([*BASELINE, *runs], require="p99 < 200")


def test_a_limit_that_nothing_keeps_shows_how_far_off_it_is():
    assert "The mean p99 runs from 10 to 40." in notes_of(CURVE, require="p99 < 5")

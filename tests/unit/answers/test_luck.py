"""Luck does not win, and a true optimum is not taken for luck."""

import pytest

from tests.support.runs import BASELINE, CURVE, chosen_mhz, notes_of, repeats
from tests.support.simulated import answer_of, plan_of, runs_of

LINE = {600: 84, 700: 81, 800: 80, 900: 82, 1000: 86, 1200: 93, 1300: 97, None: 100}


def single_runs(energies_j):
    return [run for mhz, energy_j in energies_j.items() for run in repeats(mhz, [energy_j])]


@pytest.mark.parametrize("energies_j", [[90, 20, 91], [90, 20]])
def test_one_lucky_repeat_does_not_win(energies_j):
    assert chosen_mhz([*CURVE, *repeats(1300, energies_j)]) == 900


def test_a_lone_dip_is_named_and_does_not_win():
    runs = single_runs(LINE | {1100: 55})
    assert chosen_mhz(runs) == 800
    assert "1100 MHz looks better" in notes_of(runs)


def test_a_dip_that_a_second_run_bears_out_wins():
    assert chosen_mhz([*single_runs(LINE), *BASELINE, *repeats(1100, [55, 56])]) == 1100


def test_a_point_far_from_its_neighbours_may_differ_much_from_them():
    assert chosen_mhz(single_runs({1300: 80, 1900: 97, 1920: 97.5, 1940: 98, 1960: 99, None: 100})) == 1300


@pytest.mark.parametrize("count", [1, 2])
def test_the_optimum_of_an_uneven_sweep_is_found(count):
    clocks = [1300, 1900, 1920, 1940, 1960, 1980]
    plan = plan_of("h100", sweep={"graphics_mhz": clocks}, workload={"builtin": "stream"}, repeats=count)
    answer = answer_of(runs_of(plan))
    assert answer["setting"]["graphics_mhz"] == 1305
    assert "outlier" not in " ".join(answer["notes"])

"""Intervals on a dense grid."""

import math
import random

import pytest

from orchestrator.answers.answer import Basis
from orchestrator.answers.curve import along_curves
from orchestrator.answers.points import points_of
from orchestrator.answers.quantities import ENERGY
from orchestrator.records import Run
from tests.support import dense
from tests.support.runs import answer_to

CLOCKS = range(510, 1411, 15)


def true_j(mhz):
    return 80 * math.exp(1.5 * math.log(mhz / 1000) ** 2)


def noisy_runs(rng, clocks=CLOCKS, each=0.02, together=0.0):
    """`together` is the error that a point's repeats share."""
    return [
        Run(graphics_mhz=mhz, baseline=mhz == clocks[-1], energy_j=true_j(mhz) * rng.gauss(level, each), time_s=1.0)
        for mhz, level in ((mhz, rng.gauss(1, together)) for mhz in clocks)
        for _ in range(3)
    ]


def row_for(**noise):
    rng, truth = random.Random(0), {ENERGY: {mhz: true_j(mhz) for mhz in CLOCKS}}
    (row,) = dense.rows_of("", ((noisy_runs(rng, **noise), truth) for _ in range(40)))
    return row


def test_neighbours_narrow_the_interval_and_it_still_covers():
    row = row_for()
    assert row["curve: covers %"] > 93 and row["curve: width"] < 0.7 * row["repeats: width"]


def test_repeats_that_err_together_do_not_fool_it():
    row = row_for(each=0.002, together=0.02)
    assert row["curve: covers %"] > 93 and row["repeats: covers %"] < 50


def test_a_coarse_grid_rests_on_its_repeats():
    rng = random.Random(0)
    bases = [answer_to(noisy_runs(rng, clocks)).winner.basis for clocks in (CLOCKS, CLOCKS[::6])]
    assert bases == [Basis.CURVE, Basis.REPEATS]


def test_a_real_step_is_not_smoothed_away():
    runs = noisy_runs(random.Random(0), each=0.002)
    for run in runs:
        if run.graphics_mhz > 1000:
            run.energy_j *= 1.1
    means = {s.point.setting.graphics_mhz: s.mean_of(ENERGY) for s in along_curves(points_of(runs))}
    assert (means[990], means[1005]) == pytest.approx((true_j(990), 1.1 * true_j(1005)), rel=0.005)


def test_on_real_clocks_that_were_held_out_it_covers_more_often_than_repeats_do(recordings):
    programs = dense.recorded_programs(recordings / "pace/a100-activity.csv").values()
    for row in dense.rows_of("", (sweep for program in programs for sweep in dense.held_out(program))):
        assert row["curve: covers %"] > max(90, row["repeats: covers %"])

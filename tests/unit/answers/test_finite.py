"""Whatever number a job once printed, its sweep can still be read."""

import json
import math
import re
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.answers import finite
from orchestrator.answers.compare import compare
from orchestrator.report import tables
from orchestrator.report.reading import sweep_json
from tests.support.runs import repeats, results_of

EXTREMES = st.sampled_from([sys.float_info.max, 1e308, -1e308, 5e-324, 1e-308, 1.0, 0.0, math.inf, math.nan, None])


def test_the_mean_of_the_largest_numbers_is_right():
    assert finite.mean([1e308, 1e308, 4e307]) == pytest.approx(8e307)
    assert finite.mean([sys.float_info.max] * 3) == sys.float_info.max


def test_a_huge_metric_can_win():
    runs = [*repeats(None, [1, 1, 1], metrics={"m": 1e308}), *repeats(900, [1, 1, 1], metrics={"m": 1.5e308})]
    answer = results_of(runs).best(maximize="m")
    assert (answer["objective_value"], answer["objective_change_pct"]) == pytest.approx((1.5e308, 50))


@settings(max_examples=40)
@given(st.lists(EXTREMES, min_size=12, max_size=12), st.booleans(), st.sampled_from([2, 3, 4]))
def test_json_stays_finite(values, counts_work, count):
    runs = [run for mhz in (None, 900, 1000, 1100, 1200, 1300) for run in repeats(mhz, [100.0] * count, 0.5)]
    for place, run in enumerate(runs):
        value = values[place % len(values)]
        run.started_at = 1 + place
        run.metrics = {"m": value, "wall_energy_j": value}
        if counts_work and value and value > 0:
            run.metrics |= {"units_per_s": value / run.time_s, "energy_per_unit_j": run.energy_j / value}
    results = results_of(runs)
    goals = [{}, {"maximize": "m", "max_slowdown": "5%"}, {"minimize": "ed2p", "require": ["m * m > 0"]}]
    recommendations = [results.recommend(**goal) for goal in goals]
    everything = [results.runs, sweep_json(results, recommendations[0]), compare(recommendations).to_json()]
    everything += [recommendation.to_json() for recommendation in recommendations]
    text = json.dumps(everything, allow_nan=False) + str(tables.points(results.sweep, results.summaries))
    assert not {"inf", "nan"} & set(re.findall(r"[a-z]+", text))


def test_numbers_whose_sum_overflows_are_still_finite():
    assert finite.all_finite([1e308, 1e308, None])
    assert not finite.all_finite([math.inf, -math.inf]) and not finite.all_finite([1.0, math.nan])

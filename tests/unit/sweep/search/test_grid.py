"""The order of a grid's runs, and how many there are."""

import pytest

from orchestrator.sweep.measuring.runner import strategy_for
from orchestrator.sweep.search.history import History
from tests.support.simulated import plan_of, runs_of


@pytest.mark.parametrize("keys", [{}, {"repeats": {"min": 2, "max": 6, "precision": "1.5%"}}])
def test_the_next_run_depends_only_on_spec_and_history(keys):
    plan = plan_of(sweep={"graphics_mhz": "600:max:250"}, **keys)
    runs = runs_of(plan, seed=5)
    for done, run in enumerate(runs):
        step = strategy_for(plan, 5).next(History(plan.spec, runs[:done]))
        assert (step.point, step.repeat) == (run.point, run.repeat)
    assert strategy_for(plan, 5).next(History(plan.spec, runs)) is None


def test_rounds_are_shuffled_by_the_seed_and_each_has_a_baseline():
    plan = plan_of(sweep={"graphics_mhz": [600, 800, 1000, 1200]})
    first, again, other = ([run.graphics_mhz for run in runs_of(plan, seed)] for seed in (1, 1, 2))
    assert first == again != other and first[:5] != first[5:10]
    assert [first[start : start + 5].count(None) for start in (0, 5, 10)] == [1, 1, 1]


def test_repeats_go_on_until_the_precision_is_reached():
    counts = [len(runs_of(plan_of(repeats={"min": 2, "max": 8, "precision": p}))) for p in ("50%", "1.2%", "0.01%")]
    assert counts[0] == 2 < counts[1] < counts[2] == 8

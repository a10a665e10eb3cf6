"""What an extension measures, in the simulator's time."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from orchestrator.answers.points import points_of
from orchestrator.answers.sittings import shifts
from orchestrator.errors import InputError
from orchestrator.flags import Verdict
from orchestrator.records import Run, Setting
from orchestrator.spec.extension import Additions, plan_extension
from orchestrator.sweep.channel import Channel
from orchestrator.sweep.measuring.runner import carry_out, strategy_for
from orchestrator.sweep.measuring.setup import simulated_measurer
from orchestrator.sweep.search.history import History, Sitting
from orchestrator.validation import validate
from tests.support.simulated import answer_of, plan_of, runs_of

WORKLOAD = {"builtin": "gemm", "params": {"n": 4096}}


def extension_of(plan, **additions):
    return plan_extension(plan.spec, validate(Additions, additions), plan.gpus)


def extend(plan, runs, number=1, **additions):
    """The extension, its sitting and its new runs."""
    extension = extension_of(plan, **additions)
    sitting = Sitting(number, tuple(extension.named), extension.more_repeats)
    channel, new = Channel(None, None), []
    measurer = simulated_measurer(extension.after, "v100", 0, channel, len(runs))
    history = History(extension.after.spec, runs, sitting=sitting)
    carry_out(extension.after, 0, history, measurer, lambda result: new.append(result.run), channel)
    slots = [(run.point.key, run.repeat) for run in runs + new]
    assert len(set(slots)) == len(slots)
    return extension, sitting, new


@pytest.fixture(scope="module")
def grid():
    plan = plan_of(workload=WORKLOAD, sweep={"graphics_mhz": [600, 1200]}, repeats=2)
    return plan, runs_of(plan)


@pytest.mark.parametrize(
    ("additions", "counts"),
    [
        ({"repeats": 4}, {"600 MHz": 2, "1200 MHz": 2, "baseline": 2}),
        ({"sweep": {"graphics_mhz": "900,1200"}}, {"900 MHz": 2, "baseline": 2}),
        (
            {"more_repeats": 1, "sweep": {"graphics_mhz": 900}},
            {"600 MHz": 1, "1200 MHz": 1, "900 MHz": 3, "baseline": 3},
        ),
        ({"sweep": {"power_limit_w": "80%"}}, {"600 MHz, 200 W": 2, "1200 MHz, 200 W": 2, "baseline": 2}),
    ],
)
def test_only_what_is_new_is_measured_beside_fresh_baselines(grid, additions, counts):
    extension, _, new = extend(*grid, **additions)
    assert Counter(str(run.setting) for run in new) == counts and extension.runs == len(new)


def test_a_fixed_parameter_gains_values_and_the_old_one_gets_baselines_to_compare(grid):
    plan, runs = grid
    _, _, new = extend(plan, runs, sweep={"params": {"n": [4096, 2048]}})
    assert Counter((run.params["n"], run.baseline) for run in new) == {
        (2048, False): 4,
        (2048, True): 2,
        (4096, True): 2,
    }
    assert [shift.significant for shift in shifts(runs + new)] == [False]


def test_a_second_extension_and_a_resumed_one_follow_from_the_history(grid):
    plan, runs = grid
    first, _, more = extend(plan, runs, sweep={"graphics_mhz": 900})
    second, sitting, new = extend(first.after, runs + more, 2, more_repeats=1)
    assert Counter(str(run.setting) for run in new) == {"600 MHz": 1, "900 MHz": 1, "1200 MHz": 1, "baseline": 2}
    for done, run in enumerate(new):
        history = History(second.after.spec, runs + more + new[:done], sitting=sitting)
        step = strategy_for(second.after, 0, sitting).next(history)
        assert (step.point, step.repeat) == (run.point, run.repeat)


def test_an_adaptive_search_confirms_an_added_setting_that_wins():
    sweep = {"graphics_mhz": [300, 405, 1380], "power_limit_w": [250]}
    plan = plan_of(workload=WORKLOAD, sweep=sweep, search={"within": "5m"}, goal={"max_slowdown": "none"})
    runs = runs_of(plan)
    extension, _, new = extend(plan, runs, sweep={"graphics_mhz": 1050})
    assert {run.setting for run in new} == {Setting(1050, None, 250), Setting()}
    answer = answer_of(runs + new, extension.after.spec)
    assert answer["confirmed"] and answer["setting"]["graphics_mhz"] == 1050


def test_what_is_there_already_needs_no_run(grid):
    assert extension_of(grid[0], repeats=2, sweep={"graphics_mhz": "601"}).runs == 0


@pytest.mark.parametrize(
    ("additions", "message"),
    [
        ({}, "adds nothing"),
        ({"repeats": 1}, r"has 2 already. For 1 more, write \+1"),
        ({"more_repeats": 10_000}, "repeats.min"),
        ({"sweep": {"graphics_mhz": 9000}}, "outside the 135 to 1380"),
        ({"sweep": {"params": {"m": [1]}}}, "gave 'm' no value"),
        ({"repeats": 3, "sweep": {"mechanism": "lock"}}, "cannot change"),
    ],
)
def test_refusals(grid, additions, message):
    with pytest.raises(InputError, match=message):
        extension_of(grid[0], **additions)


def test_a_shift_is_the_change_of_the_baseline_with_student_s_interval():
    from scipy import stats

    before, after = [100.0, 101.0, 99.5], [110.0, 111.5]
    runs = [Run(baseline=True, energy_j=joules, time_s=1.0) for joules in before]
    runs += [replace(runs[0], energy_j=joules, details={"sitting": 1}) for joules in after]
    (shift,) = shifts(runs)
    interval = stats.ttest_ind(np.log(after), np.log(before)).confidence_interval()
    assert shift.energy.interval_pct == pytest.approx(100 * np.expm1(interval), rel=1e-3)
    assert shift.significant and "The sittings differ" in str(shift)


def two_sittings(later_limit_w=700):
    """1200 MHz was measured only in the first, since when the job has become half as slow again."""
    first = Run(verdict=Verdict.VALID, baseline=True, energy_j=100.0, time_s=1.0, metrics={"p99_ms": 100.0})
    first.enforced_limit_w = 700
    tried = replace(first, baseline=False, graphics_mhz=1200, energy_j=80.0, time_s=1.2, metrics={"p99_ms": 120.0})
    later = replace(first, energy_j=150.0, time_s=1.5, metrics={"p99_ms": 150.0}, details={"sitting": 1})
    return [first, tried, replace(later, enforced_limit_w=later_limit_w)]


def test_what_a_limit_is_judged_on_is_levelled_like_the_costs():
    _, tried = points_of(two_sittings())
    assert [tried.mean[name] for name in ("p99_ms", "time_s", "energy_j")] == pytest.approx([180, 1.8, 120])


def test_a_shift_under_another_limit_says_that_nothing_was_levelled():
    runs = two_sittings(later_limit_w=300)
    assert points_of(runs)[1].mean["time_s"] == 1.2 and "against the newest baseline" in str(shifts(runs)[0])

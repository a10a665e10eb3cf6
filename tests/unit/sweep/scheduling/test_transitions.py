"""Every way that a runner can end, against every wish that its owner can have."""

import pytest

from orchestrator.errors import InputError
from orchestrator.records import State
from orchestrator.store.tickets import StateChange
from orchestrator.sweep.messages import RunnerOutcome
from orchestrator.sweep.scheduling import transitions
from orchestrator.sweep.scheduling.transitions import Rest, Situation, after_runner

WISHES = [
    StateChange(state, "asked") for state in (State.PAUSED, State.CANCELLED, State.QUEUED, State.WAITING, State.FAILED)
]
# What follows when nobody has asked for anything: under the daemon, in the foreground, and what rests before a retry.
UNASKED = {
    RunnerOutcome.DONE: (State.DONE, State.DONE, Rest.NOTHING),
    RunnerOutcome.STOPPED: (State.WAITING, State.PAUSED, Rest.NOTHING),
    RunnerOutcome.CLOSED: (State.WAITING, State.WAITING, Rest.NOTHING),
    RunnerOutcome.BUSY: (State.WAITING, State.WAITING, Rest.GPUS),
    RunnerOutcome.LOCKED: (State.WAITING, State.FAILED, Rest.GPUS),
    RunnerOutcome.UNAVAILABLE: (State.WAITING, State.WAITING, Rest.SWEEP),
    RunnerOutcome.REFUSED: (State.FAILED, State.FAILED, Rest.NOTHING),
    RunnerOutcome.FAILED: (State.FAILED, State.FAILED, Rest.NOTHING),
    RunnerOutcome.UNRESTORED: (State.FAILED, State.FAILED, Rest.NOTHING),
    RunnerOutcome.KILLED: (State.WAITING, State.PAUSED, Rest.NOTHING),
    RunnerOutcome.CRASHED: (State.WAITING, State.PAUSED, Rest.SWEEP),
}


def after(outcome, **known):
    return after_runner(Situation("s0123456789", outcome, "why", **known))


@pytest.mark.parametrize("outcome", RunnerOutcome)
def test_unasked(outcome):
    daemon, foreground = after(outcome), after(outcome, foreground=True)
    assert (daemon.state, foreground.state, daemon.rest) == UNASKED[outcome]
    assert foreground.rest == (daemon.rest if foreground.state == State.WAITING else Rest.NOTHING)
    assert daemon.refused == (outcome == RunnerOutcome.REFUSED)
    assert foreground.refused == (outcome in (RunnerOutcome.REFUSED, RunnerOutcome.LOCKED))
    assert daemon.reason == (None if outcome == RunnerOutcome.UNRESTORED else "why")
    if foreground.state == State.PAUSED:
        assert "`sweepctl resume s0123456789`" in foreground.reason


@pytest.mark.parametrize("outcome", RunnerOutcome)
def test_a_wish_is_followed_unless_the_sweep_finished_or_its_gpu_is_stuck(outcome):
    for wish in WISHES:
        for foreground in (False, True):
            step = after(outcome, wanted=wish, foreground=foreground, times_in_a_row=99, wasted_windows=99)
            if outcome == RunnerOutcome.DONE:
                assert step.state == State.DONE
            elif outcome != RunnerOutcome.UNRESTORED:
                assert (step.state, step.reason, step.rest) == (wish.state, "asked", Rest.NOTHING)


@pytest.mark.parametrize("outcome", RunnerOutcome)
def test_a_sweep_that_left_its_gpu_changed_is_never_done_paused_or_tried_again(outcome):
    for wish in [None, *WISHES]:
        expected = State.CANCELLED if wish and wish.state == State.CANCELLED else State.FAILED
        for foreground in (False, True):
            assert after(outcome, wanted=wish, foreground=foreground, left_changed=True).state == expected
            assert after(RunnerOutcome.UNRESTORED, wanted=wish, foreground=foreground).state == expected


@pytest.mark.parametrize(("outcome", "limit"), [(RunnerOutcome.CRASHED, 3), (RunnerOutcome.KILLED, 25)])
def test_repeated_deaths_fail_a_sweep(outcome, limit):
    assert after(outcome, times_in_a_row=limit - 1).state == State.WAITING
    last = after(outcome, times_in_a_row=limit)
    assert (last.state, last.reason) == (State.FAILED, f"why, {limit} times in a row")


@pytest.mark.parametrize(
    "outcome", [RunnerOutcome.BUSY, RunnerOutcome.LOCKED, RunnerOutcome.UNAVAILABLE, RunnerOutcome.CLOSED]
)
def test_what_is_not_the_sweep_s_fault_is_waited_out_for_ever(outcome):
    assert after(outcome, times_in_a_row=10**6).state == State.WAITING


def test_the_second_wasted_window_fails_a_sweep_with_the_remedy():
    assert after(RunnerOutcome.CLOSED, wasted_windows=1).state == State.WAITING
    second = after(RunnerOutcome.CLOSED, wasted_windows=2)
    assert second.state == State.FAILED and "Widen schedule.window" in second.reason


def test_the_later_wish_counts_but_a_cancellation_stands():
    for earlier in [None, *WISHES]:
        for asked in WISHES:
            stands = earlier is not None and earlier.state == State.CANCELLED
            assert transitions.request_after(earlier, asked) is (earlier if stands else asked)


def allowed(check, *arguments):
    try:
        check("test", *arguments)
    except InputError:
        return False
    return True


@pytest.mark.parametrize("state", State)
def test_which_requests_each_state_accepts(state):
    pause, cancel = (allowed(transitions.check_stoppable, state, wanted) for wanted in (State.PAUSED, State.CANCELLED))
    expected = {State.DONE: (False, False, False), State.CANCELLED: (False, True, False)}.get(state, (True, True, True))
    assert (pause, cancel, allowed(transitions.check_resumable, state)) == expected

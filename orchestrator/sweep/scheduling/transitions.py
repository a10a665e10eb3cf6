"""Where a ticket goes next. These are pure functions; the supervisor carries out what they say."""

from dataclasses import dataclass
from enum import Enum, auto

from orchestrator.errors import InputError
from orchestrator.records import State
from orchestrator.store.tickets import StateChange
from orchestrator.sweep.messages import RunnerOutcome

FINAL = (State.DONE, State.CANCELLED)
MOST_IN_A_ROW = {RunnerOutcome.CRASHED: 3, RunnerOutcome.KILLED: 25}
"""A crash tends to come again. A kill, as by the out-of-memory killer, says less about the sweep."""
MOST_WASTED_WINDOWS = 2
WASTED_WINDOW = (
    "a whole window closed before one run had finished, so that run was thrown away. "
    "Widen schedule.window or shorten the run"
)


class Rest(Enum):
    """What is left alone for a while before the next try."""

    NOTHING = auto()
    SWEEP = auto()
    GPUS = auto()


RESTS = {
    RunnerOutcome.BUSY: Rest.GPUS,
    RunnerOutcome.LOCKED: Rest.GPUS,
    RunnerOutcome.UNAVAILABLE: Rest.SWEEP,
    RunnerOutcome.CRASHED: Rest.SWEEP,
}


@dataclass(frozen=True)
class Situation:
    """What is known when a runner has ended."""

    sweep_id: str
    outcome: RunnerOutcome
    reason: str | None = None
    foreground: bool = False
    wanted: StateChange | None = None
    left_changed: bool = False
    times_in_a_row: int = 1
    """How often it has ended this way since it last finished a run."""
    wasted_windows: int = 0


@dataclass(frozen=True)
class Transition:
    state: State
    reason: str | None = None
    rest: Rest = Rest.NOTHING
    refused: bool = False
    """It was turned down before it could change anything."""


def after_runner(now: Situation) -> Transition:
    outcome, reason = now.outcome, now.reason
    if now.left_changed or outcome == RunnerOutcome.UNRESTORED:
        cancelled = now.wanted is not None and now.wanted.state == State.CANCELLED
        # What is said of the GPU is added, and later corrected, by whoever puts it back.
        cause = None if outcome in (RunnerOutcome.UNRESTORED, RunnerOutcome.STOPPED) else reason
        return Transition(State.CANCELLED if cancelled else State.FAILED, cause)
    if outcome == RunnerOutcome.DONE:
        return Transition(State.DONE, reason)
    if now.wanted:
        return Transition(now.wanted.state, now.wanted.reason)
    if outcome == RunnerOutcome.REFUSED or (outcome == RunnerOutcome.LOCKED and now.foreground):
        return Transition(State.FAILED, reason, refused=True)
    if outcome == RunnerOutcome.FAILED:
        return Transition(State.FAILED, reason)
    if now.foreground and outcome in (RunnerOutcome.CRASHED, RunnerOutcome.KILLED, RunnerOutcome.STOPPED):
        advice = f"the GPU is restored, and `sweepctl resume {now.sweep_id}` continues"
        return Transition(State.PAUSED, f"{reason}; {advice}")
    if outcome in MOST_IN_A_ROW and now.times_in_a_row >= MOST_IN_A_ROW[outcome]:
        return Transition(State.FAILED, f"{reason}, {now.times_in_a_row} times in a row")
    if outcome == RunnerOutcome.CLOSED and now.wasted_windows >= MOST_WASTED_WINDOWS:
        return Transition(State.FAILED, f"{now.wasted_windows} times in a row, {WASTED_WINDOW}")
    return Transition(State.WAITING, reason, RESTS.get(outcome, Rest.NOTHING))


def request_after(earlier: StateChange | None, asked: StateChange) -> StateChange:
    """Which of two requests a running sweep follows. A cancellation cannot be taken back."""
    return earlier if earlier and earlier.state == State.CANCELLED else asked


def check_stoppable(label: str, state: State, wanted: State) -> None:
    if state in FINAL and state != wanted:
        raise InputError(f"{label} is already {state}.")


def check_resumable(label: str, state: State) -> None:
    if state in FINAL:
        raise InputError(f"{label} is {state} and cannot be resumed. Start it anew.")

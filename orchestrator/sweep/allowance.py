"""Keeping a sweep to `search.within`: counting its time, and ending it when that is gone."""

import contextlib
import time
from collections.abc import Iterator

from orchestrator.clock import Clock
from orchestrator.records import Origin, Run, RunStatus
from orchestrator.search import timing
from orchestrator.search.history import SPENT, History
from orchestrator.spec.plan import Plan
from orchestrator.sweep.channel import Channel, Interrupted
from orchestrator.sweep.messages import Outcome

FEWEST_FOR_AN_ANSWER = 2
"""A setting and the baseline."""


class Allowance:
    """For a sweep without `search.within` it does nothing. Time spent queued, waiting or paused does not count."""

    def __init__(self, plan: Plan, history: History, clock: Clock | None, starting_s: float) -> None:
        """A replay has no `clock`, and takes as long as its recorded runs did."""
        self._plan, self._history, self._clock = plan, history, clock
        self._within_s = plan.spec.search.within_s
        self._spent_s = history.spent_s + starting_s
        self._counted_to_s = clock.now() if clock else 0.0
        self._has_judged = history.finished > 0

    def note(self, run: Run) -> None:
        """Write into a run how much time is gone, so that the next choice depends on the history alone."""
        if self._within_s is None:
            return
        now_s = self._clock.now() if self._clock else self._counted_to_s + (run.wall_s or 0.0)
        self._spent_s += now_s - self._counted_to_s
        self._counted_to_s = now_s
        run.details[SPENT] = round(self._spent_s, 3)

    def _recurring_s(self, run: Run) -> float:
        """The first run's time, less what later ones are spared: the setup, and starting a server or a worker."""
        workload = self._plan.spec.workload
        starts_once = workload and (workload.setup or workload.server or workload.builtin or workload.progress)
        if starts_once and run.window_s is not None:
            return run.window_s + self._plan.spec.protocol.settle_s
        return run.wall_s or 0.0

    def check_first(self, run: Run, warmups_left: int = 0) -> None:
        """End the sweep if this is the first run to finish, and shows that no search fits."""
        if self._has_judged or run.status != RunStatus.FINISHED:
            return
        self._has_judged = True
        if reason := timing.too_long(self._plan, self._recurring_s(run), self._spent_s, warmups_left):
            raise Interrupted(Outcome.FAILED, reason)

    @contextlib.contextmanager
    def enforced(self, channel: Channel) -> Iterator[None]:
        """A run that takes longer than foreseen is given up when the time is gone, and the sweep is done."""
        if self._within_s is None or self._plan.gpus[0].origin != Origin.MEASURED:
            yield
            return
        scheduled = channel.deadline
        ours = time.time() + self._within_s - timing.ending_s(self._within_s) / 2 - self._spent_s
        channel.deadline = ours if scheduled is None else min(ours, scheduled)
        try:
            yield
        except Interrupted as interruption:
            if interruption.outcome != Outcome.CLOSED or channel.deadline != ours:
                raise
            if self._history.usable < FEWEST_FOR_AN_ANSWER:
                raise Interrupted(Outcome.FAILED, timing.nothing_in_time(self._within_s)) from None
            channel.log("The time is up, so the run under way is given up.")
        finally:
            channel.deadline = scheduled

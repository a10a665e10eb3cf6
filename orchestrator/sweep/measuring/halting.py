"""Ending a sweep early: when `search.within` is used up, or when its runs keep failing."""

import contextlib
import time
from collections.abc import Iterator

from orchestrator.clock import Clock
from orchestrator.flags import BROKEN_JOB, INVALID, Flag
from orchestrator.knobs import GRAPHICS_CLOCK, POWER_LIMIT, Control
from orchestrator.records import LAST_LINES, Origin, Run, RunStatus
from orchestrator.spec.plan import Plan
from orchestrator.spec.settings import can_sweep
from orchestrator.sweep.channel import Channel, Interrupted
from orchestrator.sweep.measuring.result import Result
from orchestrator.sweep.measuring.verdict import GRAPHICS_SHORTFALL_MHZ
from orchestrator.sweep.messages import RunnerOutcome
from orchestrator.sweep.search import timing
from orchestrator.sweep.search.history import SPENT, History

FEWEST_FOR_AN_ANSWER = 2
"""A setting and the baseline."""
WASTED = BROKEN_JOB | {Flag.ENERGY_MISSING}
MOST_IGNORED_CLOCKS = 3
QUOTED_LINES = 10
QUOTED_CHARACTERS = 2000


class TimeBudget:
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
            raise Interrupted(RunnerOutcome.FAILED, reason)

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
            if interruption.outcome != RunnerOutcome.CLOSED or channel.deadline != ours:
                raise
            if self._history.usable < FEWEST_FOR_AN_ANSWER:
                raise Interrupted(RunnerOutcome.FAILED, timing.nothing_in_time(self._within_s)) from None
            channel.log("The time is up, so the run under way is given up.")
        finally:
            channel.deadline = scheduled


def _problem(result: Result) -> str:
    problem = result.run.error or ", ".join(result.run.flags)
    output = result.outputs[-1].text[-QUOTED_CHARACTERS:].strip() if result.outputs else ""
    if not output:
        return problem
    return problem + LAST_LINES + "\n".join(output.split("\n")[-QUOTED_LINES:])


class FailureLimit:
    """Counts failures in a row, and clocks that the driver accepts and ignores."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._streak = 0
        self._ignored_clocks = 0
        self._clock_has_followed = False
        self.last_problem = ""

    def note(self, result: Result) -> None:
        self._note_failure(result)
        if result.run.status == RunStatus.FINISHED and not self._clock_has_followed:
            self._note_clock(result.run)

    def _note_failure(self, result: Result) -> None:
        run = result.run
        if run.status == RunStatus.FINISHED and WASTED.isdisjoint(run.flags):
            self._streak = 0
            if not run.usable and run.error:
                self.last_problem = run.error
            elif not run.usable and not self.last_problem:
                flags = ", ".join(flag for flag in run.flags if flag in INVALID)
                self.last_problem = f"every run is invalid, the first with {flags}. See docs/measurement.md."
            return
        self.last_problem = _problem(result)
        if Flag.UNSUPPORTED not in run.flags:
            self._streak += 1
        if self._streak >= self._plan.spec.protocol.max_failures:
            raise Interrupted(
                RunnerOutcome.FAILED, f"{self._streak} runs in a row failed. The last: {self.last_problem}"
            )

    def _note_clock(self, run: Run) -> None:
        if Flag.CLOCK_NOT_APPLIED not in run.flags:
            self._clock_has_followed = self._shows_control(run)
            return
        self._ignored_clocks += 1
        if self._ignored_clocks >= MOST_IGNORED_CLOCKS:
            raise Interrupted(RunnerOutcome.FAILED, self._deafness(run))

    def _shows_control(self, run: Run) -> bool:
        """An idle card, a capped one and one at its top clock look the same whether or not the setter works."""
        if Flag.GPU_IDLE in run.flags:
            return False
        for knob, wanted in run.setting.items():
            achieved = None if knob.achieved is None else getattr(run, knob.achieved)
            found = knob.found(self._plan.gpus[0])
            if achieved is None or found is None:
                continue
            if abs(achieved - wanted) <= GRAPHICS_SHORTFALL_MHZ < abs(found - wanted):
                return True
        return False

    def _deafness(self, run: Run) -> str:
        gpus = self._plan.gpus
        used = (run.mechanism or "").split("+")
        untried: list[Control] = [control for control in GRAPHICS_CLOCK.controls if control.name not in used]
        remedies = []
        if any(all(control.available(gpu) for gpu in gpus) for control in untried):
            remedies.append("Try the other `mechanism` under [sweep].")
        if can_sweep(POWER_LIMIT, gpus):
            remedies.append(f"Sweeping {POWER_LIMIT.name} may still work.")
        seen = "" if run.achieved_mhz is None else f" At {run.setting} the GPU ran at {run.achieved_mhz:g} MHz."
        return " ".join([f"clock_not_applied: the driver accepts every clock and applies none.{seen}", *remedies])

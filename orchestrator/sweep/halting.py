"""Halting a sweep that is only wasting the night."""

from orchestrator.flags import BROKEN_JOB, INVALID, Flag
from orchestrator.knobs import GRAPHICS_CLOCK, POWER_LIMIT, Control
from orchestrator.records import LAST_LINES, Run, RunStatus
from orchestrator.spec.plan import Plan
from orchestrator.spec.settings import can_sweep
from orchestrator.sweep.channel import Interrupted
from orchestrator.sweep.messages import Outcome
from orchestrator.sweep.result import Result
from orchestrator.sweep.verdict import GRAPHICS_SHORTFALL_MHZ

WASTED = BROKEN_JOB | {Flag.ENERGY_MISSING}
MOST_IGNORED_CLOCKS = 3
QUOTED_LINES = 10
QUOTED_CHARACTERS = 2000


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
            raise Interrupted(Outcome.FAILED, f"{self._streak} runs in a row failed. The last: {self.last_problem}")

    def _note_clock(self, run: Run) -> None:
        if Flag.CLOCK_NOT_APPLIED not in run.flags:
            self._clock_has_followed = self._shows_control(run)
            return
        self._ignored_clocks += 1
        if self._ignored_clocks >= MOST_IGNORED_CLOCKS:
            raise Interrupted(Outcome.FAILED, self._deafness(run))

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

"""Halting a sweep that is only wasting the night."""

from orchestrator.records import LAST_LINES
from orchestrator.spec.plan import Plan
from orchestrator.sweep.channel import Interrupted
from orchestrator.sweep.measurer import Result
from orchestrator.sweep.messages import (
    Outcome,
)

BROKEN_JOB = {"metric_missing", "rule_failed", "wrong_result", "energy_missing"}
DEAF_SETTINGS = 3


class FailureLimit:
    """Halts a sweep that is only wasting the night."""

    def __init__(self, plan: Plan) -> None:
        self._most = plan.spec.protocol.max_failures
        self._streak = 0
        self._ignored: set[object] | None = set()
        self._top_mhz = max(plan.gpus[0].graphics_clocks(), default=None)
        self.last_problem = ""

    def note(self, result: Result) -> None:
        run = result.run
        if run.status == "failed" or BROKEN_JOB & set(run.flags):
            lines = result.outputs[-1].text[-2000:].strip().split("\n")[-10:] if result.outputs else []
            self.last_problem = (run.error or ", ".join(run.flags)) + LAST_LINES * any(lines) + "\n".join(lines)
            self._streak += "unsupported" not in run.flags
        else:
            self._streak = 0
        if self._streak >= self._most:
            raise Interrupted(Outcome.FAILED, f"{self._streak} runs in a row failed. The last: {self.last_problem}")
        if self._ignored is None or run.status == "failed" or not (run.graphics_mhz or run.memory_mhz):
            return
        if "clock_not_applied" in run.flags:
            self._ignored.add((run.setting, run.repeat))
        elif run.graphics_mhz != self._top_mhz:  # the top clock is reached whether or not the setter works
            self._ignored = None
        if self._ignored and len(self._ignored) >= DEAF_SETTINGS:
            raise Interrupted(
                Outcome.FAILED,
                "clock_not_applied: the driver accepts every clock and applies none. Try the other `mechanism` "
                "under [sweep], or sweep power_limit_w.",
            )

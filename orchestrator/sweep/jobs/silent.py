"""A continuous job that prints nothing. The card's activity counters stand in for its count of work."""

from collections.abc import Sequence

from orchestrator.gpu.device import SHORTEST_ACTIVITY_S
from orchestrator.meter.meter import Window
from orchestrator.meter.pace.activity import WorkSignal
from orchestrator.records import Run
from orchestrator.sweep.jobs.continuous import ContinuousJob
from orchestrator.sweep.jobs.host import Child, Host
from orchestrator.sweep.jobs.job import Measured, Request, RunFailure

SHORTEST_WINDOW_S = 1.0
"""The counters refresh every 100 ms, so a shorter window would be mostly edges."""
_REMEDY = "let the job print its progress, and give progress.regex"


def signal_of(runs: Sequence[Run]) -> WorkSignal | None:
    """The counter that a sweep has followed so far. Work in two units would not compare."""
    names = (run.details.get("progress", {}).get("signal") for run in runs)
    return next((WorkSignal[name.upper()] for name in names if name), None)


class SilentJob(ContinuousJob):
    def __init__(self, host: Host, seed: int, earlier: Sequence[Run]) -> None:
        super().__init__(host, seed)
        self._signal = signal_of(earlier)

    def prepare(self, request: Request) -> None:
        if not self.meter.activity.available:
            raise RunFailure(f"progress.counters needs a Hopper or newer GPU with GPM; {_REMEDY}", unsupported=True)
        super().prepare(request)

    def _doubt(self) -> str | None:
        return self._listener.doubt() or "the GPU's counters show no work"

    def _why_no_window(self) -> str:
        return "the job ends, or leaves the GPU idle, before a window is complete; shorten min_measure"

    def _watch(self, child: Child, length_s: float) -> Window:
        """A window that starts now, and that the counters have covered."""
        clock, activity = self.meter.clock, self.meter.activity
        start_s = clock.now()
        child.expect(lambda: clock.now() >= start_s + length_s, length_s + self.workload.timeout_s, "complete a window")
        end_s = clock.now()
        self.meter.mark()
        if activity.failure and activity.mean([(start_s, end_s)]) is None:
            raise RunFailure(f"the GPU's activity counters cannot be read ({activity.failure}); {_REMEDY}")
        return start_s, end_s

    def _await_work(self, child: Child, is_restart: bool = False) -> None:
        """Copying weights to the card is a moment's work too, so the GPU must work for a while without a break."""
        clock = self.meter.clock
        idle_at_s = clock.now()

        def works_steadily() -> bool:
            nonlocal idle_at_s
            if not (self._is_past_loading() and self.meter.gpu_is_working):
                idle_at_s = clock.now()
            return clock.now() >= idle_at_s + SHORTEST_WINDOW_S

        child.expect(works_steadily, self.workload.timeout_s, "work on the GPU", self._listener.doubt)

    def _count_window(self, child: Child, request: Request) -> Measured | None:
        """None if the GPU stood idle, or a marked stretch ended within it."""
        if not (self._is_past_loading() and self.meter.gpu_is_working):
            self._await_work(child)
        self.meter.sleep(SHORTEST_ACTIVITY_S)  # so that no reading spans both this setting and the one before
        self._open_window()
        window = self._watch(child, max(request.least_s, SHORTEST_WINDOW_S))
        best_signal = self.meter.activity.best_signal(window)
        if best_signal is None or self._marked_stretch_ended():
            return None
        signal = self._signal or best_signal
        if not (work := self.meter.activity.work(signal, window)):
            return None
        if not request.is_warmup:
            self._signal = signal
        return Measured([window], work, details={"progress": {"signal": signal.name.lower(), "unit": str(signal)}})

"""One job that keeps running while settings step. Its work is counted from its output, or by the card's counters."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from orchestrator.errors import RunFailure
from orchestrator.gpu.device import SHORTEST_ACTIVITY_S
from orchestrator.job.lines import TimedLines
from orchestrator.job.progress import CountIncrease, ProgressCounter
from orchestrator.meter.activity import UNITS_OF_WORK, Signal
from orchestrator.meter.sensor import Window
from orchestrator.records import Run
from orchestrator.sweep.jobs.host import UNMATCHED_AFTER_S, JobHost, JobProcess, Launch
from orchestrator.sweep.jobs.job import Measured, RunRequest
from orchestrator.sweep.jobs.user import Listener, UserJob
from orchestrator.sweep.metrics import Output

MOST_BROKEN_WINDOWS = 8
"""An evaluation or a new epoch breaks a window, and the next begins at once. So many in a row mean that none fits."""
MOST_ENDS = 3
SHORTEST_WINDOW_S = 1.0
"""The counters refresh every 100 ms, so a shorter window would be mostly edges."""
_REMEDY = "let the job print its progress, and give progress.regex"


class ContinuousJob(UserJob, ABC):
    sustained = True
    never_rests = True

    def __init__(self, host: JobHost, seed: int) -> None:
        super().__init__(host, seed)
        self._child: JobProcess | None = None
        self._launch: Launch | None = None
        self._listener = Listener(host, self.reader)
        self._printed = host.capture()
        self._stretches_before = 0

    @abstractmethod
    def _await_work(self, child: JobProcess, is_restart: bool) -> None:
        """Wait until a process that has just started is seen to work."""

    @abstractmethod
    def _count_window(self, child: JobProcess, request: RunRequest) -> Measured | None:
        """One window and the work in it, with `_open_window` called at its start. None if something broke it."""

    @abstractmethod
    def _doubt(self) -> str | None:
        """Why no work is being counted."""

    @abstractmethod
    def _why_no_window(self) -> str: ...

    def _hear(self, heard: TimedLines) -> None:
        self._listener.hear(heard)
        if heard.finished:
            self._printed.add(heard.raw)

    def _is_past_loading(self) -> bool:
        """By the job's own markers or regions, if it has any."""
        markers = self.workload.markers
        if markers.start or markers.end:
            return self._listener.opened_s is not None
        return self.reader.inside or not markers.region

    def start(self, request: RunRequest) -> None:
        launch = self.host.launch(self.workload.command or [], self.lasting_values(request))
        is_restart = launch == self._launch
        if self._child and not self._child.exited and is_restart:
            return
        self.abort()
        self.reader.reset()
        self._launch = launch
        self._listener = Listener(self.host, self.reader)
        child = self._child = JobProcess(self.host, "the job", launch, listener=self._hear, terminal=True)
        try:
            self._await_work(child, is_restart)
        except RunFailure:
            if child.process.returncode == 0:
                raise child.failure(f"ended, and {self._doubt()}") from None
            raise

    def _open_window(self) -> None:
        self.meter.mark()
        self._stretches_before = len(self._listener.windows)
        self._printed = self.host.capture()
        self.reader.metrics = {}
        self.reader.regions = []

    def _marked_stretch_ended(self) -> bool:
        """Since the window opened."""
        return len(self._listener.windows) != self._stretches_before

    def _window(self, request: RunRequest) -> Measured | None:
        assert self._child
        values = self.lasting_values(request)
        files_before = self.read_files(values, 0)
        if measured := self._count_window(self._child, request):
            output = Output(self._printed.text(), complete=self._printed.complete, reported=dict(self.reader.metrics))
            output.files = self.written_since(files_before, values)
            measured.outputs.append(output)
        return measured

    def measure(self, request: RunRequest) -> Measured:
        broken_windows = 0
        ends = 0
        while broken_windows < MOST_BROKEN_WINDOWS and ends < MOST_ENDS:
            try:
                if measured := self._window(request):
                    return measured
                broken_windows += 1
            except RunFailure:
                if not self._child or self._child.process.returncode != 0:
                    raise
                ends += 1
                self.start(request)
        raise RunFailure(self._why_no_window())

    def abort(self) -> None:
        self._child = None
        super().abort()


class PrintingJob(ContinuousJob):
    def __init__(self, host: JobHost, seed: int) -> None:
        super().__init__(host, seed)
        assert self.workload.progress and self.workload.progress.regex is not None
        self._pattern = self.workload.progress.regex
        self._counter = ProgressCounter(self._pattern)

    def _hear(self, heard: TimedLines) -> None:
        self._counter.hear(heard)
        super()._hear(heard)

    def _several_bars(self) -> str | None:
        if len(totals := self._counter.totals) < 2:
            return None
        return (
            f"progress.regex matches bars that count to {', '.join(map(str, sorted(totals)[-5:]))}; choose one by its "
            f"total, as in '(\\d+)/{max(totals)} '"
        )

    def _doubt(self) -> str | None:
        if not self._counter.has_matched:
            return f"progress.regex {self._pattern!r} has not matched"
        return self._listener.doubt() or self._several_bars() or "the count that progress.regex reads has not gone up"

    def _why_no_window(self) -> str:
        remedy = self._several_bars() or "shorten min_measure"
        return f"the job ends, or its count restarts, before a window is complete; {remedy}"

    def _next_step(self, child: JobProcess, after_s: float, or_after: CountIncrease | None = None) -> CountIncrease:
        """The first rise of the count after a time. With `or_after`, any earlier one that is not in its stretch."""

        def has_come() -> bool:
            latest = self._counter.latest
            if latest is None or not self._is_past_loading():
                return False
            return latest.t_s > after_s or (or_after is not None and latest.stretch != or_after.stretch)

        def doubt() -> str | None:
            latest = self._counter.latest
            is_counting = latest is not None and self.meter.clock.now() - latest.t_s < UNMATCHED_AFTER_S
            return self._listener.doubt() if is_counting else self._doubt()

        timeout_s = self.workload.timeout_s + max(0.0, after_s - self.meter.clock.now())
        what = "complete a window" if or_after else "print its progress"
        child.expect(has_come, timeout_s, what, doubt)
        assert self._counter.latest
        return self._counter.latest

    def _await_work(self, child: JobProcess, is_restart: bool) -> None:
        if is_restart:
            self._counter.restart()
        else:
            self._counter = ProgressCounter(self._pattern)
        self._next_step(child, child.started_s)

    def _count_window(self, child: JobProcess, request: RunRequest) -> Measured | None:
        """None if the count went back, another bar moved or a marked stretch ended within it."""
        first = self._next_step(child, self.meter.clock.now())
        self._open_window()
        last = self._next_step(child, first.t_s + request.least_s, or_after=first)
        self.meter.mark()
        if last.stretch != first.stretch or self._marked_stretch_ended():
            return None
        if not request.is_warmup:
            self._counter.keep_to(last)
        if several := self._several_bars():
            self.host.caution_once("bars", f"The bar that counts to {last.bar} was measured. {several}")
        counted = {"from": first.done, "to": last.done, "of": last.bar}
        return Measured([(first.t_s, last.t_s)], last.done - first.done, details={"progress": counted})


def signal_of(runs: Sequence[Run]) -> Signal | None:
    """The counter that a sweep has followed so far. Work in two units would not compare."""
    names = (run.details.get("progress", {}).get("signal") for run in runs)
    return next((Signal(name) for name in names if name), None)


class SilentJob(ContinuousJob):
    def __init__(self, host: JobHost, seed: int, earlier: Sequence[Run]) -> None:
        super().__init__(host, seed)
        self._signal = signal_of(earlier)

    def prepare(self, request: RunRequest) -> None:
        if not self.meter.activity.available:
            raise RunFailure(f"progress.counters needs a Hopper or newer GPU with GPM; {_REMEDY}", unsupported=True)
        super().prepare(request)

    def _doubt(self) -> str | None:
        return self._listener.doubt() or "the GPU's counters show no work"

    def _why_no_window(self) -> str:
        return "the job ends, or leaves the GPU idle, before a window is complete; shorten min_measure"

    def _watch(self, child: JobProcess, length_s: float) -> Window:
        """A window that starts now, and that the counters have covered."""
        clock, activity = self.meter.clock, self.meter.activity
        start_s = clock.now()
        child.expect(lambda: clock.now() >= start_s + length_s, length_s + self.workload.timeout_s, "complete a window")
        end_s = clock.now()
        self.meter.mark()
        if activity.failure and activity.mean([(start_s, end_s)]) is None:
            raise RunFailure(f"the GPU's activity counters cannot be read ({activity.failure}); {_REMEDY}")
        return start_s, end_s

    def _await_work(self, child: JobProcess, is_restart: bool = False) -> None:
        """Copying weights to the card is a moment's work too, so the GPU must work for a while without a break."""
        clock = self.meter.clock
        idle_at_s = clock.now()

        def works_steadily() -> bool:
            nonlocal idle_at_s
            if not (self._is_past_loading() and self.meter.gpu_is_working):
                idle_at_s = clock.now()
            return clock.now() >= idle_at_s + SHORTEST_WINDOW_S

        child.expect(works_steadily, self.workload.timeout_s, "work on the GPU", self._listener.doubt)

    def _count_window(self, child: JobProcess, request: RunRequest) -> Measured | None:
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
        return Measured([window], work, details={"progress": {"signal": signal.value, "unit": UNITS_OF_WORK[signal]}})

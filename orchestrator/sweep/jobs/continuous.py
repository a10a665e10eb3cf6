"""One job that keeps running while settings step. A window runs from one line of progress to a later one."""

from orchestrator.sweep.extract import Output
from orchestrator.sweep.jobs.host import UNMATCHED_AFTER_S, Child, Host, Launch
from orchestrator.sweep.jobs.job import Measured, Request, RunFailure
from orchestrator.sweep.jobs.lines import Heard
from orchestrator.sweep.jobs.progress import ProgressCounter, Reached
from orchestrator.sweep.jobs.user import Listener, UserJob

MOST_BROKEN_WINDOWS = 8
"""An evaluation or a new epoch breaks a window, and the next begins at once. So many in a row mean that none fits."""
MOST_ENDS = 3


class ContinuousJob(UserJob):
    sustained = True
    never_rests = True

    def __init__(self, host: Host, seed: int) -> None:
        super().__init__(host, seed)
        assert self.workload.progress
        self._pattern = self.workload.progress.regex
        self._child: Child | None = None
        self._launch: Launch | None = None
        self._counter = ProgressCounter(self._pattern)
        self._listener = Listener(host, self.reader)
        self._printed = host.capture()

    def _hear(self, heard: Heard) -> None:
        self._counter.hear(heard)
        self._listener.hear(heard)
        if heard.finished:
            self._printed.add(heard.raw)

    def _working(self) -> bool:
        """Whether the job is past its loading and warm-up, by its own markers or regions."""
        markers = self.workload.markers
        if markers.start or markers.end:
            return self._listener.opened_s is not None
        return self.reader.inside or not markers.region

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

    def _next_step(self, after_s: float, or_after: Reached | None = None) -> Reached:
        """The first rise of the count after a time. With `or_after`, any earlier one that is not in its stretch."""
        assert self._child

        def has_come() -> bool:
            latest = self._counter.latest
            if latest is None or not self._working():
                return False
            return latest.t_s > after_s or (or_after is not None and latest.stretch != or_after.stretch)

        def doubt() -> str | None:
            latest = self._counter.latest
            is_counting = latest is not None and self.meter.clock.now() - latest.t_s < UNMATCHED_AFTER_S
            return self._listener.doubt() if is_counting else self._doubt()

        timeout_s = self.workload.timeout_s + max(0.0, after_s - self.meter.clock.now())
        what = "complete a window" if or_after else "print its progress"
        self._child.expect(has_come, timeout_s, what, doubt)
        assert self._counter.latest
        return self._counter.latest

    def start(self, request: Request) -> None:
        launch = self.host.launch(self.workload.command or [], self.lasting_values(request))
        if self._child and not self._child.exited and launch == self._launch:
            return
        self.abort()
        self.reader.reset()
        if launch == self._launch:
            self._counter.restart()
        else:
            self._counter = ProgressCounter(self._pattern)
        self._launch = launch
        self._listener = Listener(self.host, self.reader)
        self._child = Child(self.host, "the job", launch, listener=self._hear, terminal=True)
        try:
            self._next_step(self._child.started_s)
        except RunFailure:
            if self._child.process.returncode == 0:
                raise self._child.failure(f"ended, and {self._doubt()}") from None
            raise

    def _window(self, request: Request) -> Measured | None:
        """None if the count went back, another bar moved or a marked stretch ended within it."""
        values = self.lasting_values(request)
        files_before = self.read_files(values, 0)
        first = self._next_step(self.meter.clock.now())
        self.meter.mark()
        marked_stretches = len(self._listener.windows)
        self._printed = self.host.capture()
        self.reader.metrics = {}
        self.reader.regions = []
        last = self._next_step(first.t_s + request.least_s, or_after=first)
        self.meter.mark()
        if last.stretch != first.stretch or len(self._listener.windows) != marked_stretches:
            return None
        if not request.is_warmup:
            self._counter.keep_to(last)
        output = Output(self._printed.text(), complete=self._printed.complete, reported=dict(self.reader.metrics))
        output.files = self.written_since(files_before, values)
        measured = Measured([(first.t_s, last.t_s)], last.done - first.done, outputs=[output])
        measured.details["progress"] = {"from": first.done, "to": last.done, "of": last.bar}
        if several := self._several_bars():
            self.host.caution_once("bars", f"The bar that counts to {last.bar} was measured. {several}")
        return measured

    def measure(self, request: Request) -> Measured:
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
        remedy = self._several_bars() or "shorten min_measure"
        raise RunFailure(f"the job ends, or its count restarts, before a window is complete; {remedy}")

    def abort(self) -> None:
        self._child = None
        super().abort()

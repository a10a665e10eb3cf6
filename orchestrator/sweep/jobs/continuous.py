"""One job that keeps running while settings step. A window runs from one line of progress to a later one."""

from typing import NamedTuple

from orchestrator.sweep.extract import Output, number, plain
from orchestrator.sweep.jobs.capture import Capture
from orchestrator.sweep.jobs.host import Child, Host
from orchestrator.sweep.jobs.job import Measured, Request, RunFailure
from orchestrator.sweep.jobs.user import Listener, UserJob, matches


class Progress(NamedTuple):
    t_s: float
    done: float
    restarts: int
    """How often the count has gone back, as it does at a new epoch."""


class ContinuousJob(UserJob):
    sustained = never_rests = True

    def __init__(self, host: Host, seed: int) -> None:
        super().__init__(host, seed)
        self._child: Child | None = None
        self._launch: object = None
        self._progress = Progress(0.0, 0.0, 0)
        self._listener = Listener(host, self.reader)
        self._printed = Capture(host.limit_bytes)

    def _hear(self, lines: bytes) -> None:
        assert self.workload.progress
        now_s = self.meter.clock.now()
        self._listener.hear(lines)
        self._printed.add(lines)
        for found in matches(self.workload.progress.regex, plain(lines)):
            last = self._progress
            done = number(found[1]) if found.groups() else last.done + 1
            if done is not None and (done != last.done or not last.t_s):
                self._progress = Progress(now_s, done, last.restarts + (done < last.done))

    def _working(self) -> bool:
        """Whether the job is past its loading and warm-up, by its own markers or regions."""
        markers = self.workload.markers
        if markers.start or markers.end:
            return self._listener.opened_s is not None
        return self.reader.inside or not markers.region

    def _next_progress(self, after_s: float) -> Progress:
        assert self._child
        timeout_s = self.workload.timeout_s + max(0.0, after_s - self.meter.clock.now())
        self._child.expect(lambda: self._progress.t_s > after_s and self._working(), timeout_s, "print its progress")
        return self._progress

    def start(self, request: Request) -> None:
        launch = self.host.launch(self.workload.command or [], self.lasting_values(request))
        if self._child and not self._child.exited and launch == self._launch:
            return
        self.abort()
        self.reader.reset()
        self._launch, self._progress, self._listener = launch, Progress(0.0, 0.0, 0), Listener(self.host, self.reader)
        self._child = Child(self.host, "the job", *launch, listener=self._hear, terminal=True)
        self._next_progress(0.0)

    def _window(self, request: Request) -> Measured | None:
        """None if the count went back or a marked stretch ended within it."""
        values = self.lasting_values(request)
        before = self.read_files(values, 0)
        first = self._next_progress(self.meter.clock.now())
        self.meter.mark()
        stretches = len(self._listener.windows)
        self._printed = Capture(self.host.limit_bytes, self.host.patterns)
        self.reader.metrics, self.reader.regions = {}, []
        last = self._next_progress(first.t_s + request.least_s)
        self.meter.mark()
        if last.restarts != first.restarts or len(self._listener.windows) != stretches:
            return None
        output = Output(self._printed.text(), None, self._printed.complete, {}, dict(self.reader.metrics))
        output.files = self.written_since(before, values)
        return Measured([(first.t_s, last.t_s)], last.done - first.done, outputs=[output])

    def measure(self, request: Request) -> Measured:
        for _ in range(3):
            try:
                if measured := self._window(request):
                    return measured
            except RunFailure:
                if not self._child or self._child.process.returncode != 0:
                    raise
                self.start(request)  # it simply came to its end
        raise RunFailure("the job ends, or its count restarts, before a window is complete; shorten min_measure")

    def abort(self) -> None:
        self._child = None
        super().abort()

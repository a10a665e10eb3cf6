"""One job that keeps running while settings step, however its work is counted."""

from abc import ABC, abstractmethod

from orchestrator.sweep.extract import Output
from orchestrator.sweep.jobs.host import Child, Host, Launch
from orchestrator.sweep.jobs.job import Measured, Request, RunFailure
from orchestrator.sweep.jobs.lines import Heard
from orchestrator.sweep.jobs.user import Listener, UserJob

MOST_BROKEN_WINDOWS = 8
"""An evaluation or a new epoch breaks a window, and the next begins at once. So many in a row mean that none fits."""
MOST_ENDS = 3


class ContinuousJob(UserJob, ABC):
    sustained = True
    never_rests = True

    def __init__(self, host: Host, seed: int) -> None:
        super().__init__(host, seed)
        self._child: Child | None = None
        self._launch: Launch | None = None
        self._listener = Listener(host, self.reader)
        self._printed = host.capture()
        self._stretches_before = 0

    @abstractmethod
    def _await_work(self, child: Child, is_restart: bool) -> None:
        """Wait until a process that has just started is seen to work."""

    @abstractmethod
    def _count_window(self, child: Child, request: Request) -> Measured | None:
        """One window and the work in it, with `_open_window` called at its start. None if something broke it."""

    @abstractmethod
    def _doubt(self) -> str | None:
        """Why no work is being counted."""

    @abstractmethod
    def _why_no_window(self) -> str: ...

    def _hear(self, heard: Heard) -> None:
        self._listener.hear(heard)
        if heard.finished:
            self._printed.add(heard.raw)

    def _is_past_loading(self) -> bool:
        """By the job's own markers or regions, if it has any."""
        markers = self.workload.markers
        if markers.start or markers.end:
            return self._listener.opened_s is not None
        return self.reader.inside or not markers.region

    def start(self, request: Request) -> None:
        launch = self.host.launch(self.workload.command or [], self.lasting_values(request))
        is_restart = launch == self._launch
        if self._child and not self._child.exited and is_restart:
            return
        self.abort()
        self.reader.reset()
        self._launch = launch
        self._listener = Listener(self.host, self.reader)
        child = self._child = Child(self.host, "the job", launch, listener=self._hear, terminal=True)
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

    def _window(self, request: Request) -> Measured | None:
        assert self._child
        values = self.lasting_values(request)
        files_before = self.read_files(values, 0)
        if measured := self._count_window(self._child, request):
            output = Output(self._printed.text(), complete=self._printed.complete, reported=dict(self.reader.metrics))
            output.files = self.written_since(files_before, values)
            measured.outputs.append(output)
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
        raise RunFailure(self._why_no_window())

    def abort(self) -> None:
        self._child = None
        super().abort()

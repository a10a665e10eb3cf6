"""One command per run."""

from orchestrator.meter.marks import MOST_REGIONS
from orchestrator.meter.meter import Window
from orchestrator.sweep.extract import Output
from orchestrator.sweep.jobs.host import Child, Values
from orchestrator.sweep.jobs.job import Measured, Request, RunFailure
from orchestrator.sweep.jobs.user import Listener, UserJob

MOST_KEPT_BYTES = 32 << 20
MOST_TIME_PER_WINDOW_TIME = 15
LEAST_PATIENCE_S = 30.0
"""A command is repeated for 15 times min_measure at most, or for this long if that is more."""


class CommandJob(UserJob):
    def _marked_windows(self, child: Child, listener: Listener, end_s: float) -> list[Window]:
        """The marked parts of an execution. None are marked if all of it counts."""
        markers = self.workload.markers
        if markers.start or markers.end:
            unclosed = [(listener.opened_s, end_s)] if listener.opened_s is not None and not markers.end else []
            if windows := listener.windows + unclosed:
                return windows
            missing = markers.start if markers.start and listener.opened_s is None else markers.end
            raise child.failure(f"gave no window: the marker {missing!r} never came, or came with the other one")
        if self.reader.overflowed:
            raise RunFailure(f"the command marked over {MOST_REGIONS:,} regions; mark the loop, not its body")
        if markers.region and not self.reader.windows(markers.region):
            raise child.failure(f"marked no region named {markers.region!r}")
        return self.reader.windows(markers.region)

    def _active_window(self, child: Child, lifetime: Window) -> Window:
        self.meter.sleep(self.meter.close_after(lifetime[1]) - self.meter.clock.now())
        self.meter.drain()
        if window := self.meter.active_window(*lifetime):
            return window
        raise child.failure('gave no window: window = "active" saw no work on the sweep\'s GPUs')

    def _execute(self, values: Values, measured: Measured) -> None:
        markers = self.workload.markers
        files_before = self.read_files(values, 0)
        self.reader.read()
        self.reader.reset()
        self.meter.mark()
        listener = Listener(self.host, self.reader)
        launch = self.host.launch(self.workload.command or [], values)
        terminal = bool(markers.start or markers.end)
        with Child(self.host, "the command", launch, listener=listener.hear, terminal=terminal) as child:
            end_s = child.wait(listener.doubt)
            self.meter.mark()
            self.reader.read()
            lifetime = (child.started_s, end_s)
            if self.workload.window == "active":
                marked = []
                measured.windows.append(self._active_window(child, lifetime))
            else:
                marked = self._marked_windows(child, listener, end_s)
                measured.windows += marked or [lifetime]
        measured.lifetimes.append(lifetime)
        measured.executions += 1
        output = Output(child.capture.text(), complete=child.capture.complete, reported=self.reader.metrics)
        if marked:
            output.inside = listener.inside.text()
            output.complete = listener.inside.complete
        output.files = self.written_since(files_before, values)
        measured.outputs.append(output)

    def measure(self, request: Request) -> Measured:
        """Repeat a short command until the windows add up, unless that takes out of all proportion."""
        measured = Measured()
        kept_bytes = 0
        give_up_s = self.meter.clock.now() + max(LEAST_PATIENCE_S, MOST_TIME_PER_WINDOW_TIME * request.least_s)
        while True:
            seed = (request.seed + int(measured.executions)) % 2**31
            self._execute(self.host.values(request._replace(seed=seed)), measured)
            last = measured.outputs[-1]
            kept_bytes += len(last.text) + len(last.inside or "") + sum(map(len, last.files.values()))
            enough = sum(end_s - start_s for start_s, end_s in measured.windows) >= request.least_s
            if enough or self.meter.clock.now() > give_up_s or kept_bytes > MOST_KEPT_BYTES:
                return measured

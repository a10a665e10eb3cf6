"""One command for each run, by itself or as the load client of a server that stays up across settings."""

import contextlib
import http.client
import socket
from urllib.parse import urlsplit

from orchestrator.errors import RunFailure
from orchestrator.job.lines import TimedLines, settled_matches
from orchestrator.meter.marks import MOST_REGIONS
from orchestrator.meter.sensor import Window
from orchestrator.spec.template import fill
from orchestrator.sweep.jobs.host import JobHost, JobProcess, Launch, Values
from orchestrator.sweep.jobs.job import Measured, RunRequest
from orchestrator.sweep.jobs.user import Listener, UserJob
from orchestrator.sweep.metrics import Output

MOST_KEPT_BYTES = 32 << 20
MOST_TIME_PER_WINDOW_TIME = 15
LEAST_TIMEOUT_S = 30.0
"""A command is repeated for 15 times min_measure at most, or for this long if that is more."""
ASK_PERIOD_S = 0.09
"""Just under the meter's period, so that a starting server is asked at each wake-up and its output causes no more."""


class CommandJob(UserJob):
    def _marked_windows(self, child: JobProcess, listener: Listener, end_s: float) -> list[Window]:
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

    def _active_window(self, child: JobProcess, lifetime: Window) -> Window:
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
        with JobProcess(self.host, "the command", launch, listener=listener.hear, terminal=terminal) as child:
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

    def measure(self, request: RunRequest) -> Measured:
        """Repeat a short command until the windows add up, unless that takes out of all proportion."""
        measured = Measured()
        kept_bytes = 0
        give_up_s = self.meter.clock.now() + max(LEAST_TIMEOUT_S, MOST_TIME_PER_WINDOW_TIME * request.least_s)
        while True:
            seed = (request.seed + int(measured.executions)) % 2**31
            self._execute(self.host.values(request._replace(seed=seed)), measured)
            last = measured.outputs[-1]
            kept_bytes += len(last.text) + len(last.inside or "") + sum(map(len, last.files.values()))
            enough = sum(end_s - start_s for start_s, end_s in measured.windows) >= request.least_s
            if enough or self.meter.clock.now() > give_up_s or kept_bytes > MOST_KEPT_BYTES:
                return measured


def _serves(address: str) -> bool:
    url = urlsplit(address)
    if url.hostname not in ("localhost", "127.0.0.1", "::1"):
        return False
    path = url.path or "/"
    with contextlib.closing(http.client.HTTPConnection(url.hostname, url.port, timeout=1)) as connection:
        connection.request("GET", f"{path}?{url.query}" if url.query else path)
        return 200 <= connection.getresponse().status < 300


class ServerJob(CommandJob):
    def __init__(self, host: JobHost, seed: int) -> None:
        super().__init__(host, seed)
        assert self.workload.server
        self._command = self.workload.server.command
        self._ready = self.workload.server.ready
        self._server: JobProcess | None = None
        self._launch: Launch | None = None
        self._logged_ready = False
        self._asked_s = 0.0

    def _hear(self, heard: TimedLines) -> None:
        if self._ready.log and not self._logged_ready:
            self._logged_ready = bool(settled_matches(self._ready.log, heard))

    def _doubt(self) -> str | None:
        if self._ready.log and not self._logged_ready:
            return f"server.ready.log {self._ready.log!r} has not matched"
        return None

    def _answers(self, values: Values) -> bool:
        port, address = self._ready.port, self._ready.http
        try:
            if port:
                socket.create_connection(("localhost", int(fill(str(port), values))), timeout=0.5).close()
            return _serves(fill(address, values)) if address else bool(port)
        except (OSError, ValueError, OverflowError, http.client.HTTPException):
            return False

    def _is_ready(self, values: Values) -> bool:
        if self._ready.log and not self._logged_ready:
            return False
        if not (self._ready.http or self._ready.port):
            return True
        if self.meter.clock.now() < self._asked_s + ASK_PERIOD_S:
            return False
        self._asked_s = self.meter.clock.now()
        return self._answers(values)

    def start(self, request: RunRequest) -> None:
        values = self.lasting_values(request)
        launch = self.host.launch(self._command, values)
        if self._server and not self._server.exited and launch == self._launch:
            return
        self.abort()
        if self._answers(values):
            raise RunFailure(
                "something already answers on the server's port. Stop it, or use {port}; to measure a server that is "
                "already up, leave [workload.server] out and name its process in workload.attach"
            )
        self._logged_ready = False
        self._launch = launch
        self._server = JobProcess(self.host, "the server", launch, listener=self._hear, terminal=bool(self._ready.log))
        self._server.expect(lambda: self._is_ready(values), self._ready.timeout_s, "become ready", self._doubt)

    def measure(self, request: RunRequest) -> Measured:
        assert self._server
        try:
            measured = super().measure(request)
        except RunFailure:
            if not self._server.exited:
                raise
        if self._server.exited:
            raise self._server.ended_early()
        return measured

    def abort(self) -> None:
        self._server = None
        super().abort()

"""One command per run, alone or as the load client of a server."""

import contextlib
import http.client
import socket
from urllib.parse import urlsplit

from orchestrator.meter.marks import MOST_REGIONS
from orchestrator.meter.meter import Window
from orchestrator.spec.template import fill
from orchestrator.spec.workload import Ready
from orchestrator.sweep.extract import Output, plain
from orchestrator.sweep.jobs.host import Child, Host, Values
from orchestrator.sweep.jobs.job import Measured, Request, RunFailure
from orchestrator.sweep.jobs.user import Listener, UserJob, matches

MOST_KEPT_BYTES = 32 << 20


class CommandJob(UserJob):
    def __init__(self, host: Host, seed: int) -> None:
        super().__init__(host, seed)
        self._listener = Listener(host, self.reader)

    def _windows(self, child: Child, end_s: float) -> list[Window] | None:
        """The marked parts of an execution, or None if all of it counts."""
        markers, listener = self.workload.markers, self._listener
        if markers.start or markers.end:
            unclosed = [(listener.opened_s, end_s)] if listener.opened_s and not markers.end else []
            if windows := listener.windows + unclosed:
                return windows
            missing = markers.start if markers.start and listener.opened_s is None else markers.end
            raise child.failure(f"gave no window: the marker {missing!r} never came, or came with the other one")
        if self.reader.overflowed:
            raise RunFailure(f"the command marked over {MOST_REGIONS:,} regions; mark the loop, not its body")
        if markers.region and not self.reader.windows(markers.region):
            raise child.failure(f"marked no region named {markers.region!r}")
        return self.reader.windows(markers.region) or None

    def _execute(self, values: Values, measured: Measured) -> None:
        markers, before = self.workload.markers, self.read_files(values, 0)
        self.reader.read()
        self.reader.reset()
        self.meter.mark()
        self._listener = listener = Listener(self.host, self.reader)
        launch, terminal = self.host.launch(self.workload.command or [], values), bool(markers.start or markers.end)
        with Child(self.host, "the command", *launch, listener=listener.hear, terminal=terminal) as child:
            end_s = child.wait()
            self.meter.mark()
            self.reader.read()
            marked = self._windows(child, end_s)
        measured.windows += marked or [(child.started_s, end_s)]
        measured.executions += 1
        measured.bursts |= bool(marked)
        complete = listener.inside.complete if marked else child.capture.complete
        inside = listener.inside.text() if marked else None
        files = self.written_since(before, values)
        measured.outputs.append(Output(child.capture.text(), inside, complete, files, self.reader.metrics))

    def measure(self, request: Request) -> Measured:
        """Repeat a short command until the windows add up, unless that takes out of all proportion."""
        measured, kept_bytes = Measured(), 0
        give_up_s = self.meter.clock.now() + max(30.0, 15 * request.least_s)
        while True:
            seed = (request.seed + int(measured.executions)) % 2**31
            self._execute(self.host.values(request._replace(seed=seed)), measured)
            last = measured.outputs[-1]
            kept_bytes += len(last.text) + len(last.inside or "") + sum(map(len, last.files.values()))
            enough = sum(end_s - start_s for start_s, end_s in measured.windows) >= request.least_s
            if enough or self.meter.clock.now() > give_up_s or kept_bytes > MOST_KEPT_BYTES:
                return measured


class ServerJob(CommandJob):
    def __init__(self, host: Host, seed: int) -> None:
        super().__init__(host, seed)
        self._server: Child | None = None
        self._launch: object = None
        self._logged_ready = False
        self._asked_s = 0.0

    def _hear(self, lines: bytes) -> None:
        assert self.workload.server
        if not self._logged_ready and (pattern := self.workload.server.ready.log):
            self._logged_ready = any(matches(pattern, plain(lines)))

    def _answers(self, ready: Ready, values: Values) -> bool:
        with contextlib.suppress(OSError, ValueError, OverflowError, http.client.HTTPException):
            if ready.port:
                socket.create_connection(("localhost", int(fill(str(ready.port), values))), timeout=0.5).close()
            if not ready.http:
                return bool(ready.port)
            url = urlsplit(fill(ready.http, values))
            if url.hostname in ("localhost", "127.0.0.1", "::1"):
                with contextlib.closing(http.client.HTTPConnection(url.hostname, url.port, timeout=1)) as connection:
                    connection.request("GET", (url.path or "/") + "?" * bool(url.query) + url.query)
                    return 200 <= connection.getresponse().status < 300
        return False

    def _is_ready(self, ready: Ready, values: Values) -> bool:
        if ready.log and not self._logged_ready:
            return False
        if not (ready.http or ready.port):
            return True
        if self.meter.clock.now() < self._asked_s + 0.09:
            return False
        self._asked_s = self.meter.clock.now()
        return self._answers(ready, values)

    def start(self, request: Request) -> None:
        assert self.workload.server
        ready, values = self.workload.server.ready, self.lasting_values(request)
        launch = self.host.launch(self.workload.server.command, values)
        if self._server and not self._server.exited and launch == self._launch:
            return
        self.abort()
        if self._answers(ready, values):
            raise RunFailure("something already answers on the server's port; stop it, or use {port}")
        self._logged_ready, self._launch = False, launch
        self._server = Child(self.host, "the server", *launch, listener=self._hear, terminal=bool(ready.log))
        self._server.expect(lambda: self._is_ready(ready, values), ready.timeout_s, "become ready")

    def measure(self, request: Request) -> Measured:
        assert self._server
        try:
            measured = super().measure(request)
        except RunFailure:
            if not self._server.exited:
                raise
        if self._server.exited:
            raise self._server.ended_early()
        measured.bursts = True  # the GPU works until the client's last moment
        return measured

    def abort(self) -> None:
        self._server = None
        super().abort()

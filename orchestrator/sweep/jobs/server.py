"""A server that stays up across settings, and its load client as the command of each run."""

import contextlib
import http.client
import socket
from urllib.parse import urlsplit

from orchestrator.spec.template import fill
from orchestrator.sweep.jobs.command import CommandJob
from orchestrator.sweep.jobs.host import Child, Host, Launch, Values
from orchestrator.sweep.jobs.job import Measured, Request, RunFailure
from orchestrator.sweep.jobs.lines import Heard, settled_matches

ASK_PERIOD_S = 0.09
"""Just under the meter's period, so that a starting server is asked at each wake-up and its output causes no more."""


def _serves(address: str) -> bool:
    url = urlsplit(address)
    if url.hostname not in ("localhost", "127.0.0.1", "::1"):
        return False
    path = url.path or "/"
    with contextlib.closing(http.client.HTTPConnection(url.hostname, url.port, timeout=1)) as connection:
        connection.request("GET", f"{path}?{url.query}" if url.query else path)
        return 200 <= connection.getresponse().status < 300


class ServerJob(CommandJob):
    def __init__(self, host: Host, seed: int) -> None:
        super().__init__(host, seed)
        assert self.workload.server
        self._command = self.workload.server.command
        self._ready = self.workload.server.ready
        self._server: Child | None = None
        self._launch: Launch | None = None
        self._logged_ready = False
        self._asked_s = 0.0

    def _hear(self, heard: Heard) -> None:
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

    def start(self, request: Request) -> None:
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
        self._server = Child(self.host, "the server", launch, listener=self._hear, terminal=bool(self._ready.log))
        self._server.expect(lambda: self._is_ready(values), self._ready.timeout_s, "become ready", self._doubt)

    def measure(self, request: Request) -> Measured:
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

"""A built-in workload, in a worker that stays warm across settings."""

import contextlib
import json
import os
from collections import deque

from orchestrator import boot
from orchestrator.errors import RunFailure
from orchestrator.records import Json, Params
from orchestrator.spec import builtins
from orchestrator.sweep.jobs.host import JobHost, JobProcess
from orchestrator.sweep.jobs.hosted import HostedJob
from orchestrator.sweep.jobs.job import Measured, RunRequest
from orchestrator.units import finite

VERSION = 1
LONGEST_REPLY = 1 << 20
MOST_UNREAD_REPLIES = 100
_AWAITED = {"ready": "prepare", "started": "begin its window", "ended": "end its window", "result": "check its result"}


def parse_reply(line: bytes) -> Json:
    """One line from a worker. It runs as the user, so nothing in it is taken on trust."""
    try:
        reply = json.loads(line, parse_constant=lambda _: None, parse_float=finite)
    except (ValueError, RecursionError):
        reply = None
    if not isinstance(reply, dict) or not isinstance(reply.get("event"), str):
        raise RunFailure(f"the worker sent a line that is not part of the protocol: {line[:80]!r}")
    if reply.get("v") != VERSION:
        raise RunFailure(f"the worker speaks protocol {reply.get('v')!r}, not {VERSION}; restart the daemon")
    if reply["event"] == "error":
        raise RunFailure(str(reply.get("message"))[:2000], unsupported=reply.get("unsupported") is True)
    if reply["event"] == "ended":
        start_s, end_s, executions = (finite(reply.get(name)) or 0 for name in ("start_s", "end_s", "executions"))
        if not (0 < start_s < end_s and executions >= 1):
            raise RunFailure("the worker reported an empty window")
        reply |= {"start_s": start_s, "end_s": end_s, "executions": executions}
    metrics = reply.get("metrics")
    return reply | {"metrics": {name: finite(v) for name, v in metrics.items()} if isinstance(metrics, dict) else {}}


class BuiltinJob(HostedJob):
    sustained = True

    def __init__(self, host: JobHost, seed: int) -> None:
        super().__init__(host, seed)
        self._worker: JobProcess | None = None
        self._prepared: Params | None = None
        self._lines: deque[bytes] = deque()
        self._partial = b""

    def _spawn(self, request: RunRequest) -> None:
        their_in, self._requests = os.pipe()
        self._replies, their_out = os.pipe()
        argv = boot.command("workloads.worker", str(their_in), str(their_out))
        launch = self.host.launch([], self.lasting_values(request))._replace(argv=argv)
        try:
            self._worker = JobProcess(self.host, "the worker", launch, pass_fds=(their_in, their_out))
        except RunFailure:
            self._close_pipes()
            raise
        finally:
            os.close(their_in)
            os.close(their_out)
        self.meter.readers[self._replies] = self._read

    def _close_pipes(self) -> None:
        self.meter.readers.pop(self._replies, None)
        os.close(self._requests)
        os.close(self._replies)

    def _read(self) -> None:
        data = os.read(self._replies, LONGEST_REPLY)
        if not data:
            del self.meter.readers[self._replies]
        *lines, self._partial = (self._partial + data).split(b"\n")
        self._lines += lines
        if len(self._partial) > LONGEST_REPLY or len(self._lines) > MOST_UNREAD_REPLIES:
            raise RunFailure("the worker sent more than the protocol allows")

    def _send(self, op: str, **fields: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # waiting for the answer reports how it died
            os.write(self._requests, json.dumps({"v": VERSION, "op": op, **fields}).encode() + b"\n")

    def _await(self, event: str, extra_s: float = 0.0) -> Json:
        assert self._worker
        self._worker.expect(lambda: self._lines, self.workload.timeout_s + extra_s, _AWAITED[event])
        reply = parse_reply(self._lines.popleft())
        if reply["event"] != event:
            raise RunFailure(f"the worker said {reply['event'][:40]!r} in place of {event!r}")
        return reply

    def start(self, request: RunRequest) -> None:
        if self._worker is None or self._worker.exited:
            self.abort()
            self._spawn(request)
        if request.params != self._prepared:
            name, params = builtins.resolve(self.workload.builtin or [], request.params)
            self._send("prepare", name=name, params=params)
            self._await("ready")
            self._prepared = request.params

    def load(self) -> None:
        self._send("warm")

    def measure(self, request: RunRequest) -> Measured:
        self._send("measure", least_s=request.least_s)
        self._await("started")
        self.meter.mark()
        ended = self._await("ended", request.least_s)
        self.meter.mark()
        result = self._await("result")
        details = {"stats": result["stats"]} if isinstance(result.get("stats"), dict) else {}
        window = (ended["start_s"], ended["end_s"])
        return Measured(
            [window], ended["executions"], result["metrics"], wrong=result.get("wrong") is not False, details=details
        )

    def abort(self) -> None:
        if self._worker:
            self._close_pipes()
        self._worker = None
        self._prepared = None
        self._partial = b""
        self._lines.clear()
        super().abort()

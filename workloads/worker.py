"""The process that keeps a built-in workload warm. It speaks JSON lines on two pipes, and leaves stdout free.

    prepare {name, params}  ->  ready
    warm                        (executes until the next request)
    measure {least_s}       ->  started {t_s}, ended {start_s, end_s, executions}, result {metrics, wrong, stats}

Any request may be answered by error {message, unsupported}. Every line carries the protocol's version as "v".
"""

import gc
import json
import select
import sys
from dataclasses import asdict
from typing import Any, BinaryIO

from workloads import catalogue
from workloads.base import UnsupportedError
from workloads.prerequisites import explain
from workloads.timing import Loop

VERSION = 1


class Worker:
    def __init__(self, requests: BinaryIO, replies: BinaryIO) -> None:
        self._requests = requests
        self._replies = replies
        self._loop: Loop | None = None

    def _say(self, event: str, **fields: object) -> None:
        self._replies.write(json.dumps({"v": VERSION, "event": event, **fields}).encode() + b"\n")

    def _handle(self, request: dict[str, Any]) -> None:
        if request["v"] != VERSION:
            raise ValueError(f"this worker speaks version {VERSION}, not {request['v']}; restart the daemon")
        if request["op"] == "prepare":
            self._loop = None
            gc.collect()  # the last workload's device memory must be free before the next is sized
            workload = catalogue.find(request["name"])(request["params"])
            workload.prepare()
            workload.execute()
            workload.synchronise()
            self._loop = Loop(workload)
            self._say("ready")
        elif self._loop and request["op"] == "warm":
            self._loop.warm(lambda: select.select([self._requests], [], [], 0)[0])
        elif self._loop and request["op"] == "measure":
            window = self._loop.measure(request["least_s"], lambda t_s: self._say("started", t_s=t_s))
            self._say("ended", **window._asdict())
            result = self._loop.result((window.end_s - window.start_s) / window.executions)
            self._say("result", **asdict(result))
        else:
            raise ValueError(f"cannot {request['op']!r} now")

    def serve(self) -> None:
        for line in self._requests:
            try:
                self._handle(json.loads(line))
            except Exception as error:  # whatever a workload raises belongs in the run's record
                self._say("error", message=explain(error), unsupported=isinstance(error, UnsupportedError))


def main() -> None:
    # Unbuffered, so that select() sees every request that has not been handled.
    with open(int(sys.argv[1]), "rb", 0) as requests, open(int(sys.argv[2]), "wb", 0) as replies:
        Worker(requests, replies).serve()

"""What passes between a supervisor and its runner: an order one way, and events the other."""

import contextlib
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BEAT_S = 0.25
LARGEST_LOG_BYTES = 64 << 20


@dataclass
class Order:
    sweep_id: str
    spec: dict[str, Any]
    gpus: list[dict[str, Any]]
    seed: int
    identity: dict[str, Any]
    home: str
    database_url: str
    config: dict[str, Any]
    simulate: str | None
    token: str
    wait_when_busy: bool
    forgiven_before: float
    deadline: float | None
    """The wall-clock time at which the runner stops and puts the GPU back."""
    supervisor_pid: int


class Interrupted(Exception):
    """The sweep stops here. `outcome` is stopped, busy, closed or failed."""

    def __init__(self, outcome: str, reason: str) -> None:
        super().__init__(reason)
        self.outcome = outcome


class Channel:
    """The runner's end. Nothing here may fail: a runner whose supervisor or disk is gone must still restore."""

    def __init__(self, fd: int | None, log_path: Path | None, deadline: float | None = None) -> None:
        self._fd, self._log_path, self.deadline = fd, log_path, deadline
        self._beat_s = 0.0
        self.stopping = False
        self.power_w: float | None = None

    def emit(self, event: str, **fields: Any) -> None:
        if self._fd is not None:
            with contextlib.suppress(OSError):
                os.write(self._fd, json.dumps({"event": event, **fields}).encode() + b"\n")

    def beat(self) -> None:
        if time.monotonic() > self._beat_s:
            self._beat_s = time.monotonic() + BEAT_S
            self.emit("beat", power_w=self.power_w)

    def check(self) -> None:
        self.beat()
        if self.stopping:
            raise Interrupted("stopped", "interrupted")
        if self.deadline and time.time() >= self.deadline:
            raise Interrupted("closed", "its time is up")

    def write_log(self, data: bytes) -> None:
        if self._log_path:
            with contextlib.suppress(OSError), self._log_path.open("ab") as file:
                if file.tell() > LARGEST_LOG_BYTES:
                    self._log_path.replace(self._log_path.with_suffix(".log.1"))
                file.write(data)

    def log(self, message: str) -> None:
        self.write_log(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}\n".encode(errors="replace"))

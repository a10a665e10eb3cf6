"""The runner's end of its pipe to the supervisor, and its log."""

import contextlib
import os
import time
from collections import deque
from pathlib import Path

from orchestrator.sweep.messages import Activity, Beat, Caution, Event, Outcome, encode_event

BEAT_S = 0.25
LARGEST_LOG_BYTES = 64 << 20
MOST_UNSENT = 1000
"""Events kept for a supervisor that does not read, as after Ctrl-Z. Each supersedes older ones of its kind."""


class Interrupted(Exception):
    """The sweep stops here."""

    def __init__(self, outcome: Outcome, reason: str) -> None:
        super().__init__(reason)
        self.outcome = outcome


class Channel:
    """Nothing here may fail or block: a runner whose supervisor or disk is gone must still restore."""

    def __init__(self, fd: int | None, log_path: Path | None, deadline: float | None = None) -> None:
        self._fd, self._log_path, self.deadline = fd, log_path, deadline
        self._beat_due_s = 0.0
        self._unsent: deque[bytes] = deque(maxlen=MOST_UNSENT)
        self._begun = b""
        self._activity = Activity(None, 0.0, None)
        self._activity_is_new = False
        self._cautions: set[str] = set()
        self.stopping = False
        self.power_w: float | None = None
        if fd is not None:
            os.set_blocking(fd, False)

    def ask_to_stop(self) -> None:
        """Safe in a signal handler. The next `check` raises."""
        self.stopping = True

    def emit(self, event: Event) -> None:
        if self._fd is not None:
            self._unsent.append(encode_event(event))
            self._send(self._fd)

    def _send(self, fd: int) -> None:
        with contextlib.suppress(OSError):
            while self._begun or self._unsent:
                self._begun = self._begun or self._unsent.popleft()
                self._begun = self._begun[os.write(fd, self._begun) :]

    def flush(self) -> None:
        """Wait until the supervisor has been given every event. Only for when the GPU is back."""
        if self._fd is not None:
            os.set_blocking(self._fd, True)
            self._send(self._fd)

    def beat(self) -> None:
        if time.monotonic() < self._beat_due_s:
            return
        self._beat_due_s = time.monotonic() + BEAT_S
        if self._activity_is_new:
            self._activity_is_new = False
            self.emit(self._activity)
        self.emit(Beat(self.power_w))

    def waiting(self, what: str | None, last_line: str | None = None) -> None:
        """Say what the sweep waits for, as in "the server to become ready". It is cheap to call again and again."""
        since = self._activity.since if what == self._activity.what else time.time()
        activity = Activity(what, since, last_line)
        if activity != self._activity:
            self._activity, self._activity_is_new = activity, True

    def caution(self, text: str) -> None:
        """Warn the sweep's owner, once. Any of the job's output must come after LAST_LINES."""
        if text not in self._cautions:
            self._cautions.add(text)
            self.log(f"warning: {text}")
            self.emit(Caution(text))

    def check(self) -> None:
        self.beat()
        if self.stopping:
            raise Interrupted(Outcome.STOPPED, "interrupted")
        if self.deadline and time.time() >= self.deadline:
            raise Interrupted(Outcome.CLOSED, "its time is up")

    def write_log(self, data: bytes) -> None:
        if self._log_path:
            with contextlib.suppress(OSError), self._log_path.open("ab") as file:
                if file.tell() > LARGEST_LOG_BYTES:
                    self._log_path.replace(self._log_path.with_suffix(".log.1"))
                file.write(data)

    def log(self, message: str) -> None:
        self.write_log(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}\n".encode(errors="replace"))

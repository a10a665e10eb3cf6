"""The runner's end of its link to the supervisor, and its log."""

import contextlib
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.children import Link
from orchestrator.sweep.messages import LONGEST_TEXT, Beat, Caution, Event, RunnerEnded, RunnerOutcome, WaitingForJob

BEAT_S = 0.25
LARGEST_LOG_BYTES = 64 << 20


class Interrupted(Exception):
    """The sweep stops here."""

    def __init__(self, outcome: RunnerOutcome, reason: str) -> None:
        super().__init__(reason)
        self.outcome = outcome


def _shortened(event: Event) -> Event:
    texts: dict[str, Any] = {name: text[:LONGEST_TEXT] for name, text in vars(event).items() if type(text) is str}
    return replace(event, **texts)


class Channel:
    """Nothing here may fail or block: a runner whose supervisor or disk is gone must still restore."""

    def __init__(self, link: Link | None, log_path: Path | None, deadline: float | None = None) -> None:
        self._link, self._log_path, self.deadline = link, log_path, deadline
        self._beat_due_s = 0.0
        self._activity = WaitingForJob(None, 0.0, None)
        self._activity_is_new = False
        self._cautions: set[str] = set()
        self.stopping = False
        self.power_w: float | None = None

    def ask_to_stop(self) -> None:
        """Safe in a signal handler. The next `check` raises."""
        self.stopping = True

    def emit(self, event: Event) -> None:
        if self._link is not None:
            self._link.post(_shortened(event))

    def end(self, ended: RunnerEnded) -> None:
        """Wait until the supervisor has been given every event. Only for when the GPU is back."""
        if self._link is not None:
            self._link.send(_shortened(ended))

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
        activity = WaitingForJob(what, since, last_line)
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
            raise Interrupted(RunnerOutcome.STOPPED, "interrupted")
        if self.deadline and time.time() >= self.deadline:
            raise Interrupted(RunnerOutcome.CLOSED, "its time is up")

    def write_log(self, data: bytes) -> None:
        if self._log_path:
            with contextlib.suppress(OSError), self._log_path.open("ab") as file:
                if file.tell() > LARGEST_LOG_BYTES:
                    self._log_path.replace(self._log_path.with_suffix(".log.1"))
                file.write(data)

    def log(self, message: str) -> None:
        self.write_log(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}\n".encode(errors="replace"))

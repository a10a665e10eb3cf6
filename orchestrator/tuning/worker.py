"""The loop in a thread of its own, so that a driver that hangs or fails cannot come between a job and its user."""

import threading
from collections.abc import Sequence

from orchestrator.search.tuner.records import Decision, Observation
from orchestrator.tuning.loop import Follower, Loop
from orchestrator.tuning.sources.listener import start_thread

PATIENCE_CHECKS = 10
CHECK_PERIOD_S = 1.0
"""The loop has hung if it made no observation between so many checks. Counting them leaves out time spent suspended."""
STOP_PATIENCE_S = 5.0


class Worker:
    def __init__(self, loop: Loop, followers: Sequence[Follower]) -> None:
        self.failure: str | None = None
        self._loop = loop
        self._followers = [*followers, self._beat]
        self._silent_checks = 0
        self._stopping = threading.Event()
        self._thread = start_thread("tune", self._work)

    def _beat(self, seen: Observation, decision: Decision) -> None:
        self._silent_checks = 0

    def _work(self) -> None:
        try:
            self._loop.run(self._stopping.wait, self._followers)
        except Exception as error:  # whatever it is, the GPUs must go back and the job must run on
            self.failure = f"The GPU could no longer be watched: {error or type(error).__name__}."

    def check(self) -> str | None:
        """Call it every CHECK_PERIOD_S. It answers with why the loop is out of action, if it is."""
        self._silent_checks += 1
        if self.failure is None and self._silent_checks > PATIENCE_CHECKS:
            self.failure = f"The driver did not answer for {PATIENCE_CHECKS * CHECK_PERIOD_S:g} s."
        return self.failure

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(0 if self.failure else STOP_PATIENCE_S)

    @property
    def stuck(self) -> bool:
        """After `stop`: it is still inside the driver, so nothing that it uses may be freed."""
        return self._thread.is_alive()

"""The site's limits on a run: the GPU's temperature, how long it is held, and what the job leaves in {run_dir}."""

import contextlib
import math
from collections.abc import Collection, Iterator

from orchestrator.clock import Clock
from orchestrator.errors import RunFailure
from orchestrator.meter.meter import Meter
from orchestrator.spec.policy import Policy
from orchestrator.sweep.jobs.host import JobHost
from orchestrator.sweep.jobs.run_dirs import RunDirs
from orchestrator.units import duration_text


class WatchfulClock(Clock):
    """Never sleeps for as long as a job could need to overfill its {run_dir}."""

    def __init__(self, run_dirs: RunDirs) -> None:
        self._run_dirs = run_dirs

    def wait(self, timeout_s: float, fds: Collection[int] = ()) -> list[int]:
        return super().wait(min(timeout_s, self._run_dirs.look_again_s), fds)


def temperature_c(meter: Meter) -> float | None:
    """The hottest GPU's."""
    latest = [sampler.trace.states[-1].temperature_c for sampler in meter.samplers if sampler.trace.states]
    return max((value for value in latest if value is not None), default=None)


class Limits:
    """Without a policy and a host, as on the simulator, nothing is limited."""

    def __init__(self, meter: Meter, policy: Policy | None = None, host: JobHost | None = None) -> None:
        self._meter = meter
        self._host = host
        self._max_temperature_c = policy.max_temperature_c if policy else None
        self._max_run_time_s = policy.max_run_time_s if policy else math.inf
        self._left_s = self._max_run_time_s
        self._deadline_s = math.inf
        self._is_counting = False
        self.breach: str | None = None
        """The limit that was passed, if it is one that ends the sweep: a retry would only pass it again."""

    def begin_run(self) -> None:
        self._left_s = self._max_run_time_s
        self.breach = None
        if self._host:
            self._host.run_dirs.accept()

    @contextlib.contextmanager
    def counting_time(self) -> Iterator[None]:
        """The limits hold inside this block. A wait for the database, with the GPU put back, is left outside."""
        self._deadline_s = self._meter.clock.now() + self._left_s
        self._is_counting = True
        try:
            yield
        finally:
            self._is_counting = False
            self._left_s = self._deadline_s - self._meter.clock.now()

    def too_hot(self) -> str | None:
        now_c, limit_c = temperature_c(self._meter), self._max_temperature_c
        if now_c is not None and limit_c is not None and now_c > limit_c:
            return f"the GPU is at {now_c:g} °C, above the site's limit of {limit_c:g} °C"
        return None

    def check(self, thorough: bool = False) -> None:
        """Raises RunFailure, once, when the run has held the GPU for too long or has written too much."""
        if self.breach or not self._is_counting:
            return
        if self._meter.clock.now() > self._deadline_s:
            self.breach = (
                f"one run held the GPU for longer than the site's max_run_time of "
                f"{duration_text(self._max_run_time_s)}. Measure a shorter job, or step a long one with "
                "workload.progress"
            )
        elif self._host and (excess := self._host.run_dirs.excess(thorough)):
            self._host.kill_all()
            self._host.run_dirs.free(self._host.channel.beat)
            self.breach = f"{excess}. The folders that this run wrote to were deleted; keep large files elsewhere"
        if self.breach:
            raise RunFailure(self.breach)

"""A continuous job that prints its progress. A window runs from one such line to a later one."""

from orchestrator.sweep.jobs.continuous import ContinuousJob
from orchestrator.sweep.jobs.host import UNMATCHED_AFTER_S, Child, Host
from orchestrator.sweep.jobs.job import Measured, Request
from orchestrator.sweep.jobs.lines import Heard
from orchestrator.sweep.jobs.progress import ProgressCounter, Reached


class PrintingJob(ContinuousJob):
    def __init__(self, host: Host, seed: int) -> None:
        super().__init__(host, seed)
        assert self.workload.progress and self.workload.progress.regex is not None
        self._pattern = self.workload.progress.regex
        self._counter = ProgressCounter(self._pattern)

    def _hear(self, heard: Heard) -> None:
        self._counter.hear(heard)
        super()._hear(heard)

    def _several_bars(self) -> str | None:
        if len(totals := self._counter.totals) < 2:
            return None
        return (
            f"progress.regex matches bars that count to {', '.join(map(str, sorted(totals)[-5:]))}; choose one by its "
            f"total, as in '(\\d+)/{max(totals)} '"
        )

    def _doubt(self) -> str | None:
        if not self._counter.has_matched:
            return f"progress.regex {self._pattern!r} has not matched"
        return self._listener.doubt() or self._several_bars() or "the count that progress.regex reads has not gone up"

    def _why_no_window(self) -> str:
        remedy = self._several_bars() or "shorten min_measure"
        return f"the job ends, or its count restarts, before a window is complete; {remedy}"

    def _next_step(self, child: Child, after_s: float, or_after: Reached | None = None) -> Reached:
        """The first rise of the count after a time. With `or_after`, any earlier one that is not in its stretch."""

        def has_come() -> bool:
            latest = self._counter.latest
            if latest is None or not self._is_past_loading():
                return False
            return latest.t_s > after_s or (or_after is not None and latest.stretch != or_after.stretch)

        def doubt() -> str | None:
            latest = self._counter.latest
            is_counting = latest is not None and self.meter.clock.now() - latest.t_s < UNMATCHED_AFTER_S
            return self._listener.doubt() if is_counting else self._doubt()

        timeout_s = self.workload.timeout_s + max(0.0, after_s - self.meter.clock.now())
        what = "complete a window" if or_after else "print its progress"
        child.expect(has_come, timeout_s, what, doubt)
        assert self._counter.latest
        return self._counter.latest

    def _await_work(self, child: Child, is_restart: bool) -> None:
        if is_restart:
            self._counter.restart()
        else:
            self._counter = ProgressCounter(self._pattern)
        self._next_step(child, child.started_s)

    def _count_window(self, child: Child, request: Request) -> Measured | None:
        """None if the count went back, another bar moved or a marked stretch ended within it."""
        first = self._next_step(child, self.meter.clock.now())
        self._open_window()
        last = self._next_step(child, first.t_s + request.least_s, or_after=first)
        self.meter.mark()
        if last.stretch != first.stretch or self._marked_stretch_ended():
            return None
        if not request.is_warmup:
            self._counter.keep_to(last)
        if several := self._several_bars():
            self.host.caution_once("bars", f"The bar that counts to {last.bar} was measured. {several}")
        counted = {"from": first.done, "to": last.done, "of": last.bar}
        return Measured([(first.t_s, last.t_s)], last.done - first.done, details={"progress": counted})

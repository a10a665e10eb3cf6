"""From what the user said about a job's progress to the source that follows it."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.job.relay import Copies
from orchestrator.processes import Identity
from orchestrator.spec.workload import Progress
from orchestrator.tuning.records import Slo
from orchestrator.tuning.sources.source import PaceSource
from orchestrator.validation import validate


@dataclass(frozen=True)
class PaceOptions:
    """Each field is the flag of its name."""

    progress: str | None = None
    log: Path | None = None
    metrics: str | None = None
    work: str | None = None
    latency: str | None = None
    server: bool | None = None
    """None leaves it to the evidence."""
    slo: tuple[str, ...] = ()

    def check(self, attached: bool) -> None:
        if self.progress is not None:
            validate(Progress, {"regex": self.progress}, "--progress")
            if self.metrics is not None or self.work is not None:
                raise InputError("Give one source of the pace: --progress, or else --metrics or --work.")
            if attached and self.log is None:
                raise InputError("--progress: a running job's output cannot be read. Name its log file with --log.")
        elif self.log is not None:
            raise InputError(r"--log needs the pattern to look for, such as --progress 'step (\d+)'.")
        if self.metrics is None and self.latency is not None:
            raise InputError("--latency names a metric on a Prometheus page. Give that with --metrics.")
        if self.metrics is None and self.work is not None and attached:
            raise InputError("--work: a running job's counts cannot be heard. Use --metrics, or --progress with --log.")
        if self.slos and self.metrics is None:
            raise InputError(
                "--slo is judged on the server's Prometheus page. Give that with --metrics, like --metrics 8000."
            )
        if (self.latency is not None or self.slo) and self.server is False:
            raise InputError(
                f"{'--slo' if self.slo else '--latency'} bounds a server. Leave out either it or --no-server."
            )
        if self.metrics is not None:
            from orchestrator.tuning.sources.scraped import check_latency_name, page_at

            page_at(self.metrics)
            if self.latency is not None:
                check_latency_name("--latency", self.latency)
        if self.log is not None:
            from orchestrator.tuning.sources.printed import LogFollower

            LogFollower(self.log).close()

    @property
    def slos(self) -> tuple[Slo, ...]:
        if not self.slo:
            return ()
        from orchestrator.tuning.sources.scraped import slo_from

        return tuple(dict.fromkeys(map(slo_from, self.slo)))

    @property
    def serves(self) -> bool | None:
        """A server that is taken for a batch job would be slowed unseen, so a metrics page counts as a sign of one."""
        return True if self.server is None and self.metrics is not None else self.server

    @property
    def reads_output(self) -> bool:
        return self.progress is not None and self.log is None

    @property
    def environment(self) -> dict[str, str]:
        """Python would keep its lines back for minutes when they go to a pipe or a file."""
        return {"PYTHONUNBUFFERED": "1"} if self.progress is not None and "PYTHONUNBUFFERED" not in os.environ else {}

    def open(self, copies: Copies, metric_names: Collection[str], attached: bool) -> PaceSource | None:
        """`metric_names` are those that the goal's rules use."""
        if self.progress is not None:
            from orchestrator.tuning.sources.printed import FollowedWork

            if self.log is not None:
                return FollowedWork(self.progress, str(self.log), files=[self.log])
            files = [Path(f"/proc/self/fd/{fd}") for fd in copies.file_fds]
            return FollowedWork(self.progress, "the job's output", copies.pipe_fds, files)
        if self.metrics is not None:
            from orchestrator.tuning.sources.scraped import ScrapedWork, page_at

            return ScrapedWork(page_at(self.metrics), self.work, self.latency, metric_names, self.slos)
        if attached:
            return None
        from orchestrator.tuning.sources.counted import CountedWork

        return CountedWork(self.work, metric_names, Identity.of_caller(cwd="."))

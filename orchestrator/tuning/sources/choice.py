"""From what the user said about a job's progress to the source that follows it."""

import contextlib
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.processes import Identity
from orchestrator.spec.load import validate
from orchestrator.spec.workload import Progress
from orchestrator.tuning.relay import Relay
from orchestrator.tuning.sources.counted import CountedWork
from orchestrator.tuning.sources.source import Source

KNOWN_SERVERS = ("vllm", "sglang", "tritonserver", "text-generation-launcher", "ollama", "llama-server", "trtllm-serve")
SERVING_WORDS = ("serve", "server", "launcher")
_STDOUT, _STDERR = 1, 2


@dataclass(frozen=True)
class PaceOptions:
    """Each field is the flag of its name."""

    progress: str | None = None
    log: Path | None = None
    metrics: str | None = None
    work: str | None = None
    latency: str | None = None
    server: bool | None = None
    """None leaves it to be guessed."""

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
        if self.latency is not None and self.server is False:
            raise InputError("--latency bounds a server. Leave out either it or --no-server.")

    def is_server(self, command: Sequence[str]) -> bool:
        """A server that is taken for a batch job would be slowed unseen, so a metrics page counts as a sign of one."""
        if self.server is not None:
            return self.server
        words = [Path(word).name for word in command[:4]]
        named = any(word.partition(".")[0] in KNOWN_SERVERS for word in words)
        return self.metrics is not None or (named and any(word.endswith(SERVING_WORDS) for word in words))


@dataclass
class Hearing:
    """A source, and how the job must be started for it to be heard."""

    source: Source | None = None
    env: dict[str, str] = field(default_factory=dict)
    relays: list[Relay] = field(default_factory=list)
    """Standard output's first and standard error's last. One serves both if they go to one place, to keep the order."""

    @property
    def streams(self) -> tuple[int | None, int | None]:
        return (self.relays[0].job_fd, self.relays[-1].job_fd) if self.relays else (None, None)


def _printed(pattern: str, log: Path | None) -> Hearing:
    from orchestrator.tuning.sources.printed import LogWork, OutputWork

    # Python would keep its lines back for minutes when they go to a pipe or a file.
    env = {} if "PYTHONUNBUFFERED" in os.environ else {"PYTHONUNBUFFERED": "1"}
    if log is not None:
        return Hearing(LogWork(pattern, log), env)
    relays = [Relay(fd) for fd in ([_STDOUT] if os.path.sameopenfile(_STDOUT, _STDERR) else [_STDOUT, _STDERR])]
    return Hearing(OutputWork(pattern, [relay.copy_fd for relay in relays]), env, relays)


def _open(pace: PaceOptions, metric_names: Collection[str], attached: bool) -> Hearing:
    if pace.progress is not None:
        return _printed(pace.progress, pace.log)
    if pace.metrics is not None:
        from orchestrator.tuning.sources.scraped import ScrapedWork, page_at

        return Hearing(ScrapedWork(page_at(pace.metrics), pace.work, pace.latency, metric_names))
    if attached:
        return Hearing()
    counted = CountedWork(pace.work, metric_names, Identity.of_caller())
    return Hearing(counted, counted.environment)


@contextlib.contextmanager
def hearing(pace: PaceOptions, metric_names: Collection[str], attached: bool) -> Iterator[Hearing]:
    """`metric_names` are those that the goal's rules use."""
    opened = _open(pace, metric_names, attached)
    try:
        yield opened
    finally:
        for relay in opened.relays:
            relay.close()
        if opened.source:
            opened.source.close()

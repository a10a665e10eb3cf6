"""Running a sweep's processes as their owner, while the meter keeps sampling."""

import contextlib
import itertools
import os
import signal
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import psutil
import regex

from orchestrator import processes
from orchestrator.errors import RunFailure
from orchestrator.job.lines import LineSplitter, TimedLines
from orchestrator.job.terminal import open_output, terminal_environment
from orchestrator.meter.meter import Meter
from orchestrator.processes import MARKER, Identity
from orchestrator.records import LAST_LINES, Scalar
from orchestrator.spec.template import fill, placeholders
from orchestrator.spec.workload import Metric, Workload
from orchestrator.sweep.channel import Channel
from orchestrator.sweep.jobs.capture import Capture
from orchestrator.sweep.jobs.job import RunRequest
from orchestrator.sweep.jobs.run_dirs import RunDirs

LOGGED_BYTES = 16_384
READ_BYTES = 1 << 20
STOP_GRACE_S = 1.0
UNMATCHED_AFTER_S = 60.0
"""How long the GPU may work before an awaited pattern is doubted. Loading is no such work, however long it takes."""
REPORT_PERIOD_S = 0.2
Values = Mapping[str, Scalar]


class Launch(NamedTuple):
    argv: Sequence[str]
    env: dict[str, str]
    cwd: str


def _line_pattern(metric: Metric) -> str:
    """What the lines match that may hold a metric."""
    return metric.regex or "[\"']" + regex.escape((metric.key or "").split(".")[0])


class JobHost:
    """What the processes of one sweep share."""

    def __init__(
        self,
        workload: Workload,
        identity: Identity,
        meter: Meter,
        channel: Channel,
        token: str,
        run_dirs: RunDirs,
        gpu_env: Mapping[str, str],
    ) -> None:
        self.workload = workload
        self.identity = identity
        self.meter = meter
        self.channel = channel
        self.run_dirs = run_dirs
        self.children: set[JobProcess] = set()
        self.markers = (f"{token}/{number}" for number in itertools.count())
        self.env = {**gpu_env, "PYTHONUNBUFFERED": "1"}
        self.limit_bytes = round(workload.output_limit_mb * 1e6)
        self._patterns = [_line_pattern(m) for m in workload.metrics.values() if not m.file and not m.reported]
        self._cautioned: set[str] = set()
        self._wanted = placeholders(workload.templates())
        self._port = _free_port() if "port" in self._wanted else 0

    def capture(self) -> Capture:
        return Capture(self.limit_bytes, self._patterns)

    def log(self, text: str) -> None:
        self.channel.write_log(f"{text}\n".encode(errors="replace"))

    def caution_once(self, subject: str, text: str) -> None:
        """Warn about a subject once, although the output that the warning quotes moves on."""
        if subject not in self._cautioned:
            self._cautioned.add(subject)
            self.channel.caution(text)

    def values(self, request: RunRequest) -> Values:
        run_dir = self.run_dirs.make(request.name, self.identity) if "run_dir" in self._wanted else ""
        return {"seed": request.seed, "port": self._port, "run_dir": str(run_dir), **request.params}

    def launch(self, argv: Sequence[str], values: Values) -> Launch:
        """A command's arguments, environment and directory, with placeholders filled."""
        env = {
            name: fill(value, values) if isinstance(value, str) else str(value).lower()
            for name, value in self.workload.env.items()
        }
        return Launch([fill(word, values) for word in argv], env | self.env, fill(self.workload.cwd or "", values))

    def run(self, label: str, argv: Sequence[str] | None, values: Values) -> None:
        """Run one of the commands around the measurement, if the spec has it."""
        if argv:
            with JobProcess(self, label, self.launch(argv, values)) as child:
                child.wait()

    def kill_all(self) -> None:
        """End every process without a moment's grace."""
        for child in self.children:
            if not child.exited:
                with contextlib.suppress(OSError):
                    os.killpg(child.process.pid, signal.SIGKILL)
        processes.end(processes.descendants, 0.0, self.channel.beat)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _no_doubt() -> None:
    return None


class JobProcess:
    def __init__(
        self,
        host: JobHost,
        label: str,
        launch: Launch,
        *,
        listener: Callable[[TimedLines], None] | None = None,
        terminal: bool = False,
        pass_fds: Sequence[int] = (),
        identity: Identity | None = None,
        logged: bool = True,
    ) -> None:
        """With `terminal`, C programs flush each line instead of each 4 KiB, and progress bars are drawn."""
        self._host = host
        self.label = label
        self.capture = host.capture()
        self._listener = listener
        self._lines = LineSplitter()
        self._marker = next(host.markers)
        self._logged = logged
        self._printed_bytes = 0
        identity = identity or host.identity
        env = launch.env | {MARKER: self._marker}
        if terminal:
            env = terminal_environment(identity.env) | env
        self._fd, theirs = open_output(terminal, identity)
        try:
            self.process = identity.start(launch.argv, env, launch.cwd, stdout=theirs, stderr=theirs, pass_fds=pass_fds)
        except (OSError, ValueError) as error:
            os.close(self._fd)
            raise RunFailure(f"cannot run {launch.argv[0]!r}: {getattr(error, 'strerror', error)}") from None
        finally:
            os.close(theirs)
        self.started_s = host.meter.clock.now()
        host.meter.readers[self._fd] = self._read
        host.children.add(self)

    def __enter__(self) -> "JobProcess":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # On an interruption the GPU is put back first, and the measurer ends every process afterwards.
        if kind is None or issubclass(kind, RunFailure):
            self.stop()

    @property
    def exited(self) -> bool:
        return self.process.poll() is not None

    def _read(self) -> bool:
        """Take up to a megabyte. False when nothing more is waiting."""
        arrived_s = self._host.meter.clock.now()
        data = bytearray()
        ended = False
        try:
            while len(data) < READ_BYTES and not ended:
                chunk = os.read(self._fd, READ_BYTES)
                data += chunk
                ended = not chunk
        except OSError as error:
            ended = not isinstance(error, BlockingIOError)  # a terminal reports its end as EIO
        self._deliver(self._lines.feed(bytes(data), arrived_s))
        if ended:
            self._host.meter.readers.pop(self._fd, None)
            self._deliver(self._lines.flush())
        return len(data) >= READ_BYTES

    def _deliver(self, pieces: list[TimedLines]) -> None:
        for heard in pieces:
            if heard.finished:
                self._keep(heard.raw)
            if self._listener:
                self._listener(heard)

    def _keep(self, lines: bytes) -> None:
        self.capture.add(lines)
        if self._logged and (room := LOGGED_BYTES - self._printed_bytes) > 0:
            self._host.channel.write_log(lines[:room].removesuffix(b"\n") + b"\n")
        self._printed_bytes += len(lines)

    def drain(self) -> None:
        """Take what an ended process left in its pipe. Something it left running may write for ever."""
        for _ in range(3):
            if not self._read():
                break
        self._deliver(self._lines.flush())

    def _quoting_output(self, message: str, count: int) -> str:
        lines = self._lines.last_lines(count)
        return message + LAST_LINES + "\n".join(lines) if lines else message

    def failure(self, what: str) -> RunFailure:
        self._listener = None
        self.drain()
        tail = self.capture.last_lines()
        return RunFailure(f"{self.label} {what}" + (LAST_LINES + tail if tail else ""))

    def ended_early(self) -> RunFailure:
        status = self.process.returncode
        return self.failure(f"was killed by signal {-status}" if status < 0 else f"exited with status {status}")

    def _caution(self, doubt: str) -> None:
        message = f"{doubt}, although the GPU has worked for {UNMATCHED_AFTER_S:g} s"
        if not self._lines.last_lines(1):
            message += f". {self.label.capitalize()} has printed nothing; a pipe inside it may hold its output back"
        self._host.caution_once(doubt, self._quoting_output(message, 5))

    def _await(self, done: Callable[[], object], timeout_s: float, what: str, doubt: Callable[[], str | None]) -> bool:
        """Wait, and say for what. `doubt` names the pattern that should have matched by now, if there is one."""
        host, clock = self._host, self._host.meter.clock
        reported_s = clock.now()
        worked_s = 0.0
        last_reason: str | None = None

        def report_until_done() -> object:
            nonlocal reported_s, worked_s, last_reason
            if (passed_s := clock.now() - reported_s) >= REPORT_PERIOD_S:
                reported_s += passed_s
                last_line = next(iter(self._lines.last_lines(1)), None) if self._logged else None
                host.channel.waiting(f"{self.label} to {what}", last_line)
                if host.meter.gpu_is_working:
                    worked_s += passed_s
                if reason := doubt():
                    if last_reason not in (None, reason):
                        worked_s = 0.0  # the job has moved on, as when its pattern has just matched for the first time
                    last_reason = reason
                    if worked_s >= UNMATCHED_AFTER_S:
                        self._caution(reason)
            return done()

        try:
            return host.meter.wait(report_until_done, timeout_s)
        finally:
            host.channel.waiting(None)

    def wait(self, doubt: Callable[[], str | None] = _no_doubt) -> float:
        """Wait for success, and return the time at which it came."""
        timeout_s = self._host.workload.timeout_s
        with self._host.meter.waking_on_exit(self.process.pid) as watch:
            if not self._await(lambda: self.exited, timeout_s, "end", doubt):
                raise self.failure(f"timed out after {timeout_s:g} s; raise workload.timeout if it needs longer")
            end_s = watch.ended_s()
        if self.process.returncode:
            raise self.ended_early()
        self.drain()
        return end_s

    def expect(
        self, done: Callable[[], object], timeout_s: float, what: str, doubt: Callable[[], str | None] = _no_doubt
    ) -> None:
        """Wait for something that the running process should bring about."""
        if not self._await(lambda: done() or self.exited, timeout_s, what, doubt):
            reason = doubt()
            raise self.failure(
                f"timed out: it did not {what} within {timeout_s:g} s" + (f"; {reason}" if reason else "")
            )
        if self.exited:
            self.drain()
            if not done():
                raise self.ended_early()

    def _family(self) -> list[psutil.Process]:
        """This process and all that it started, wherever they have detached to."""
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return []
        others = {child.process.pid for child in self._host.children - {self}}
        family = []
        for process in processes.descendants():
            with contextlib.suppress(OSError, psutil.Error):
                if not processes.alive(process) and process.pid not in {*others, self.process.pid}:
                    os.waitpid(process.pid, os.WNOHANG)
                elif (
                    not others
                    or os.getsid(process.pid) == self.process.pid
                    or processes.marker_of(process) == self._marker
                ):
                    family.append(process)
        return family

    def stop(self) -> None:
        if self not in self._host.children:
            return
        processes.end(self._family, STOP_GRACE_S, self._host.channel.beat)
        self.process.poll()
        self._host.children.discard(self)
        self._host.meter.readers.pop(self._fd, None)
        os.close(self._fd)
        if self._logged and self._printed_bytes >= LOGGED_BYTES:
            self._host.log(f"[… output cut …]\n{self.capture.last_lines()}")

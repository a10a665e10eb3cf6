"""Running a sweep's processes as their owner, while the meter keeps sampling."""

import contextlib
import fcntl
import itertools
import os
import socket
import tty
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil
import regex

from orchestrator import processes
from orchestrator.meter.meter import Meter
from orchestrator.processes import MARKER, Identity
from orchestrator.records import LAST_LINES, Scalar
from orchestrator.spec.template import fill, placeholders
from orchestrator.spec.workload import Workload
from orchestrator.sweep.jobs.capture import Capture
from orchestrator.sweep.jobs.job import Request, RunFailure

LOGGED_BYTES = 16_384
LONGEST_LINE = 1 << 16
STOP_GRACE_S = 1.0
Values = Mapping[str, Scalar]


class Host:
    """What the processes of one sweep share."""

    def __init__(
        self,
        workload: Workload,
        identity: Identity,
        meter: Meter,
        token: str,
        folder: Path,
        log: Callable[[bytes], None],
    ) -> None:
        self.workload, self.identity, self.meter, self.log, self.folder = workload, identity, meter, log, folder
        self.beat: Callable[[], None] = lambda: None
        self.children: set[Child] = set()
        self.markers = (f"{token}/{number}" for number in itertools.count())
        self.env = {
            "CUDA_VISIBLE_DEVICES": ",".join(sampler.gpu.info.uuid for sampler in meter.samplers),
            "PYTHONUNBUFFERED": "1",
        }
        self.limit_bytes = round(workload.output_limit_mb * 1e6)
        self.patterns = [
            metric.regex or regex.escape(f'"{(metric.key or "").split(".")[0]}')
            for metric in workload.metrics.values()
            if not metric.file and not metric.reported
        ]
        self._wanted = placeholders(workload.templates())
        self._port = _free_port() if "port" in self._wanted else 0
        for path in (folder.parent, folder):
            path.mkdir(exist_ok=True)
            path.chmod(0o711)

    def values(self, request: Request) -> Values:
        run_dir = self.folder / request.name
        if "run_dir" in self._wanted and not run_dir.exists():
            run_dir.mkdir(mode=0o700)
            self.identity.give(run_dir)
        return {"seed": request.seed, "port": self._port, "run_dir": str(run_dir), **request.params}

    def launch(self, argv: Sequence[str], values: Values) -> tuple[list[str], dict[str, str], str]:
        """A command's arguments, environment and directory, with placeholders filled."""
        env = {name: fill(v if isinstance(v, str) else str(v).lower(), values) for name, v in self.workload.env.items()}
        return [fill(word, values) for word in argv], env | self.env, fill(self.workload.cwd or "", values)

    def run(self, label: str, argv: Sequence[str] | None, values: Values) -> None:
        """Run one of the commands around the measurement, if the spec has it."""
        if argv:
            with Child(self, label, *self.launch(argv, values)) as child:
                child.wait()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Child:
    def __init__(
        self,
        host: Host,
        label: str,
        argv: Sequence[str],
        env: dict[str, str],
        cwd: str,
        *,
        listener: Callable[[bytes], None] | None = None,
        terminal: bool = False,
        pass_fds: Sequence[int] = (),
        identity: Identity | None = None,
        logged: bool = True,
    ) -> None:
        """`listener` is given whole lines. With `terminal`, C programs flush each line instead of each 4 KiB."""
        self._host, self.label, self._listener = host, label, listener
        self._marker, self._partial = next(host.markers), b""
        self._may_log = LOGGED_BYTES * logged
        self._cut = False
        self.capture = Capture(host.limit_bytes, host.patterns)
        self._fd, theirs = os.openpty() if terminal else os.pipe()
        with contextlib.suppress(OSError):
            tty.setraw(theirs) if terminal else fcntl.fcntl(theirs, fcntl.F_SETPIPE_SZ, 1 << 20)
        try:
            self.process = (identity or host.identity).start(
                argv, env | {MARKER: self._marker}, cwd, stdout=theirs, stderr=theirs, pass_fds=pass_fds
            )
        except (OSError, ValueError) as error:
            os.close(self._fd)
            raise RunFailure(f"cannot run {argv[0]!r}: {getattr(error, 'strerror', error)}") from None
        finally:
            os.close(theirs)
        self.started_s = host.meter.clock.now()
        os.set_blocking(self._fd, False)
        host.meter.readers[self._fd] = self._read
        host.children.add(self)

    def __enter__(self) -> "Child":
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
        data, ended = bytearray(self._partial), False
        try:
            while len(data) < 1 << 20 and not ended:
                chunk = os.read(self._fd, 1 << 20)
                data += chunk
                ended = not chunk
        except OSError as error:
            ended = not isinstance(error, BlockingIOError)  # a terminal reports its end as EIO
        if ended:
            self._host.meter.readers.pop(self._fd, None)
        cut = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        cut = len(data) if ended or len(data) - cut > LONGEST_LINE else cut
        self._partial = bytes(data[cut:])
        self._deliver(bytes(data[:cut]))
        return len(data) >= 1 << 20

    def _deliver(self, lines: bytes) -> None:
        if not lines:
            return
        self.capture.add(lines)
        if self._may_log > 0:
            self._host.log(lines[: self._may_log].removesuffix(b"\n") + b"\n")
            self._may_log -= len(lines)
            self._cut = self._may_log <= 0
        if self._listener:
            self._listener(lines)

    def drain(self) -> None:
        """Take what an ended process left in its pipe. Something it left running may write for ever."""
        for _ in range(3):
            if not self._read():
                break
        last, self._partial = self._partial, b""
        self._deliver(last)

    def failure(self, what: str) -> RunFailure:
        self._listener = None
        self.drain()
        tail = self.capture.last_lines()
        return RunFailure(f"{self.label} {what}" + (LAST_LINES + tail if tail else ""))

    def ended_early(self) -> RunFailure:
        status = self.process.returncode
        return self.failure(f"was killed by signal {-status}" if status < 0 else f"exited with status {status}")

    def wait(self) -> float:
        """Wait for success, and return the time at which it came."""
        meter, timeout_s = self._host.meter, self._host.workload.timeout_s
        with meter.waking_on_exit(self.process.pid):
            if not meter.wait(lambda: self.exited, timeout_s):
                raise self.failure(f"timed out after {timeout_s:g} s; raise workload.timeout if it needs longer")
        end_s = meter.clock.now()
        if self.process.returncode:
            raise self.ended_early()
        self.drain()
        return end_s

    def expect(self, done: Callable[[], object], timeout_s: float, what: str) -> None:
        """Wait for something that the running process should bring about."""
        if not self._host.meter.wait(lambda: done() or self.exited, timeout_s):
            raise self.failure(f"timed out: it did not {what} within {timeout_s:g} s")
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
        processes.end(self._family, STOP_GRACE_S, self._host.beat)
        self.process.poll()
        self._host.children.discard(self)
        self._host.meter.readers.pop(self._fd, None)
        os.close(self._fd)
        if self._cut:
            self._host.log(f"[… output cut …]\n{self.capture.last_lines()}\n".encode(errors="replace"))

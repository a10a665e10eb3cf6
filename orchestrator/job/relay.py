"""Getting a copy of a job's output without standing in its way.

A file is simply read as it grows. Any other stream passes through a process of its own, so that the job can still
write when the rest of sweepctl is slow, stopped or killed.
"""

import contextlib
import errno
import fcntl
import os
import select
import signal
import stat
import subprocess
import termios
from collections.abc import Iterator
from typing import Any, NamedTuple

from orchestrator import boot
from orchestrator.job.launcher import EVERY_SIGNAL, start_cat

CHUNK_BYTES = 1 << 16
PIPE_BYTES = 1 << 20
START_TIMEOUT_S = 10.0
LAST_WORDS_S = 2.0
"""How long the job's last output may take to pass. A child that it left behind can keep the stream open for ever."""
LINE_END_S = 0.02
TERMINAL_LOOK_S = 0.05
"""A change of the terminal's modes comes with no event."""
_STDOUT, _STDERR = 1, 2
_OUTPUT_MODES = 1
_READER_GONE = (errno.EPIPE, errno.ECONNRESET)


def _large_pipe() -> tuple[int, int]:
    """One that takes a burst of output at once, so that its writer need not wait for the reader to be scheduled."""
    reading_fd, writing_fd = os.pipe()
    with contextlib.suppress(OSError):  # over the user's quota of pipe memory, the usual size will do
        fcntl.fcntl(writing_fd, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    return reading_fd, writing_fd


class Relay:
    """Give `job_fd` to the job in place of our stream `target_fd`. It is a terminal if that is one."""

    def __init__(self, target_fd: int) -> None:
        if os.isatty(target_fd):
            source_fd, self.job_fd = os.openpty()
            termios.tcsetattr(self.job_fd, termios.TCSANOW, termios.tcgetattr(target_fd))
            termios.tcsetwinsize(self.job_fd, termios.tcgetwinsize(target_fd))
        else:
            source_fd, self.job_fd = _large_pipe()
        self._source_fd: int | None = source_fd
        self._target_fd = target_fd
        self.copy_fd, copying_fd = _large_pipe()
        # The mask is inherited, so not even a signal that comes while it starts can end it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, EVERY_SIGNAL)
        try:
            self._process = subprocess.Popen(
                boot.command(__name__), stdin=source_fd, stdout=target_fd, stderr=copying_fd
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(copying_fd)
        if not select.select([self.copy_fd], [], [], START_TIMEOUT_S)[0] or os.read(self.copy_fd, 1) != b"\n":
            self._process.kill()
            raise OSError(errno.ECHILD, "the process that passes it on did not start")

    def attend(self) -> None:
        """Call it after each SIGCHLD. We keep the stream open too, so that the job outlives a relay that is killed."""
        if self._source_fd is None or self._process.poll() is None:
            return
        if self._process.returncode != 0:
            with contextlib.suppress(OSError):
                start_cat(self._source_fd, os.dup(self._target_fd))
        os.close(self._source_fd)
        self._source_fd = None

    def finish(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(LAST_WORDS_S)


class Copies(NamedTuple):
    """Where the copies of a job's output can be read."""

    pipe_fds: tuple[int, ...] = ()
    file_fds: tuple[int, ...] = ()


class JobStreams:
    """One relay serves both streams if they go to one place, which keeps their order."""

    def __init__(self, copied: bool) -> None:
        self.copies = Copies()
        self.problem: str | None = None
        self._relays: dict[int, Relay] = {}
        if not copied:
            return
        # A stream that the caller closed is not inheritable: we only keep its number from being used.
        streams = [fd for fd in (_STDOUT, _STDERR) if os.get_inheritable(fd)]
        shared = len(streams) == 2 and os.path.sameopenfile(*streams)
        for fd in streams[:1] if shared else streams:
            try:
                self._copy(fd)
            except (OSError, termios.error) as error:
                self.problem = f"--progress: the job's output cannot be read: {error.args[-1]}."
        if shared and _STDOUT in self._relays:
            self._relays[_STDERR] = self._relays[_STDOUT]

    def _copy(self, fd: int) -> None:
        pipe_fds, file_fds = self.copies
        if stat.S_ISREG(os.fstat(fd).st_mode) and os.access(f"/proc/self/fd/{fd}", os.R_OK):
            self.copies = Copies(pipe_fds, (*file_fds, os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)))
        else:
            self._relays[fd] = relay = Relay(fd)
            self.copies = Copies((*pipe_fds, relay.copy_fd), file_fds)

    @contextlib.contextmanager
    def streams(self) -> Iterator[list[int | None]]:
        """What to start the job with as its standard output and error. None leaves it ours."""
        try:
            yield [self._relays[fd].job_fd if fd in self._relays else None for fd in (_STDOUT, _STDERR)]
        finally:
            for relay in set(self._relays.values()):
                os.close(relay.job_fd)

    def attend(self) -> None:
        for relay in self._relays.values():
            relay.attend()

    def finish(self) -> None:
        for relay in set(self._relays.values()):
            relay.finish()


class _Terminal:
    """Keeps the job's terminal and the user's alike. A curses program sets the modes of its input on its output."""

    def __init__(self) -> None:
        self._modes: list[Any] = termios.tcgetattr(0)
        signal.signal(signal.SIGWINCH, lambda *_: self._copy_size())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGWINCH])

    @staticmethod
    def _copy_size() -> None:
        with contextlib.suppress(termios.error):
            termios.tcsetwinsize(0, termios.tcgetwinsize(1))

    def follow(self) -> None:
        self._copy_size()
        with contextlib.suppress(termios.error):
            if (modes := termios.tcgetattr(0)) != self._modes:
                self._modes = modes
                termios.tcsetattr(1, termios.TCSADRAIN, modes)

    @staticmethod
    def rest_of_line_end(data: bytes) -> bytes:
        """A read can end between a carriage return and its line feed."""
        with contextlib.suppress(OSError):
            if data.endswith(b"\r") and select.select([0], [], [], LINE_END_S)[0]:
                return os.read(0, 1)
        return b""

    def as_written(self, data: bytes) -> bytes:
        """Without the carriage returns that the job's terminal added, since the user's adds them again."""
        adding = termios.OPOST | termios.ONLCR
        return data.replace(b"\r\n", b"\n") if self._modes[_OUTPUT_MODES] & adding == adding else data


def _pass_on(data: bytes) -> None:
    while data:
        try:
            data = data[os.write(1, data) :]
        except BlockingIOError:  # somebody who shares the stream has made it non-blocking
            select.select([], [1], [])
        except OSError as error:
            if error.errno in _READER_GONE:
                raise
            return  # alone the job would have lost this text too, and could have gone on


def main() -> None:
    """Standard input is the job's output, and standard error the pipe for the copy, which is never waited for."""
    terminal = _Terminal() if os.isatty(0) else None
    os.set_blocking(2, False)
    os.write(2, b"\n")
    # A terminal's end is an error. If the reader has gone, the job learns it from its next write, as it would have.
    with contextlib.suppress(OSError):
        while True:
            if terminal and not select.select([0], [], [], TERMINAL_LOOK_S)[0]:
                terminal.follow()
                continue
            if not (data := os.read(0, CHUNK_BYTES)):
                break
            if terminal:
                data += terminal.rest_of_line_end(data)
            with contextlib.suppress(OSError):
                os.write(2, data)
            _pass_on(terminal.as_written(data) if terminal else data)
            if terminal:
                terminal.follow()
    if terminal:
        terminal.follow()

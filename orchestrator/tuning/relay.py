"""Passing a job's output on while the tuner reads a copy.

A process of its own does it, so that the job can still write when the tuner is slow, stopped or killed.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import termios
import tty

from orchestrator import boot

CHUNK_BYTES = 1 << 16
LAST_WORDS_S = 2.0
"""How long the job's last output may take to pass. A child that it left behind can keep the stream open for ever."""
MEANT_FOR_THE_JOB = {signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}


def _copy_size(terminal_fd: int, other_fd: int) -> None:
    with contextlib.suppress(termios.error):
        termios.tcsetwinsize(other_fd, termios.tcgetwinsize(terminal_fd))


class Relay:
    """Give `job_fd` to the job in place of our stream `target_fd`. It is a terminal if that is one."""

    def __init__(self, target_fd: int) -> None:
        if os.isatty(target_fd):
            source_fd, self.job_fd = os.openpty()
            tty.setraw(self.job_fd)
            _copy_size(target_fd, self.job_fd)
        else:
            source_fd, self.job_fd = os.pipe()
        self.copy_fd, copying_fd = os.pipe()
        # The mask is inherited, so not even a signal that comes while it starts can end it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, MEANT_FOR_THE_JOB)
        try:
            self._process = subprocess.Popen(
                boot.command(__name__, str(copying_fd)),
                stdin=source_fd,
                stdout=target_fd,
                stderr=subprocess.DEVNULL,
                pass_fds=[copying_fd],
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(source_fd)
            os.close(copying_fd)

    def close(self) -> None:
        os.close(self.job_fd)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(LAST_WORDS_S)


def _pass_on(data: bytes) -> None:
    while data:
        try:
            data = data[os.write(sys.stdout.fileno(), data) :]
        except BlockingIOError:  # somebody who shares the stream has made it non-blocking
            select.select([], [sys.stdout], [])


def main() -> None:
    copying_fd = int(sys.argv[1])
    os.set_blocking(copying_fd, False)
    signal.signal(signal.SIGWINCH, lambda *_: _copy_size(sys.stdout.fileno(), sys.stdin.fileno()))
    # A terminal's end is an error. If the reader has gone, the job learns it from its next write, as it would have.
    with contextlib.suppress(OSError):
        while data := os.read(sys.stdin.fileno(), CHUNK_BYTES):
            with contextlib.suppress(OSError):
                os.write(copying_fd, data)
            _pass_on(data)

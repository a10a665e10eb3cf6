"""Running a user's job so that it cannot tell that we are there.

The job shares our terminal, descriptors and process group, and does not die with us.
"""

import contextlib
import errno
import functools
import os
import resource
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from orchestrator.app.programs import not_runnable
from orchestrator.errors import InputError
from orchestrator.processes import Identity

FORWARDED = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2),
    *(signal.SIGALRM, signal.SIGXCPU, signal.SIGWINCH, signal.SIGTSTP, signal.SIGCONT),
)
DELIVERY_S = 0.05
"""A signal to a process group or a control group has reached all its members by then."""


@dataclass(frozen=True)
class Exit:
    status: int
    """As a shell reports it: 128 plus the number of a fatal signal."""
    killed_by: int | None = None

    def mirror(self) -> NoReturn:
        """End this process as the job ended. A shell stops a loop on Ctrl-C only if its child died of the signal."""
        if self.killed_by is not None:
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
                sys.stderr.flush()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the job's
            with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
                signal.signal(self.killed_by, signal.SIG_DFL)
            os.kill(os.getpid(), self.killed_by)
        sys.exit(self.status)


def check_command(command: Sequence[str]) -> None:
    if not command:
        raise InputError("Give the command to run after `--`.")
    if shutil.which(command[0]) is None:
        raise InputError(not_runnable(command[0]))


def _as_a_shell_would(
    start: Callable[[Sequence[str]], subprocess.Popen[Any]], command: Sequence[str]
) -> subprocess.Popen[Any]:
    """The kernel refuses a script that has no #! line. Shells, `env` and `nice` give it to sh."""
    try:
        return start(command)
    except OSError as error:
        path = shutil.which(command[0])
        if error.errno != errno.ENOEXEC or path is None:
            raise
        with open(path, "rb") as file:
            if b"\0" in file.readline(256):  # a program for another machine
                raise
        return start(["/bin/sh", path, *command[1:]])


class _Witness:
    """A bystander in our process group. A signal that is pending for it went to everyone, and so to the job.

    Passing such a signal on would deliver it twice, and many jobs take a second Ctrl-C to mean "do not save".
    """

    def __init__(self) -> None:
        reading, self._lifeline = os.pipe()
        nowhere = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
        streams = [(os.POSIX_SPAWN_DUP2, reading, 0), *nowhere]
        self._pid = os.posix_spawnp("cat", ["cat"], {}, file_actions=streams, setsigmask=FORWARDED)
        os.close(reading)

    def saw(self, number: int) -> bool:
        status = Path(f"/proc/{self._pid}/status").read_text()
        pending = int(status.partition("ShdPnd:")[2].split()[0], 16)
        return bool(pending >> (number - 1) & 1)

    def dismiss(self) -> None:
        os.close(self._lifeline)
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)


class Job:
    """Start it, and wait for it, on the main thread. From then on no forwarded signal ends this process.

    `env` is added to the caller's environment. Under sudo the job runs as the user who called it.
    """

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str] | None = None,
        stdout: int | None = None,
        stderr: int | None = None,
    ) -> None:
        self.exit: Exit | None = None
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (*FORWARDED, signal.SIGCHLD):
            # One that is ignored, as under nohup, must be ignored in the job too.
            if number == signal.SIGCHLD or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: None)
        caller = Identity.of_caller()
        as_other = caller.uid != os.geteuid()
        start = functools.partial(
            subprocess.Popen,
            env=caller.env | dict(env or {}),
            stdout=stdout,
            stderr=stderr,
            close_fds=False,
            user=caller.uid if as_other else None,
            group=caller.gid if as_other else None,
            extra_groups=caller.groups if as_other else None,
        )
        try:
            self._process = _as_a_shell_would(start, command)
        except OSError as error:
            raise InputError(f"{command[0]!r} cannot be started: {error.strerror}.") from None
        self.pid = self._process.pid
        self._witness: _Witness | None = None
        self._replace_witness()

    def _replace_witness(self) -> None:
        old, self._witness = self._witness, None
        with contextlib.suppress(OSError):  # without one, every signal is passed on
            self._witness = _Witness()
        if old:
            old.dismiss()

    def _forward(self, numbers: Sequence[int]) -> None:
        time.sleep(DELIVERY_S)
        ours_alone = [number for number in numbers if not (self._witness and self._witness.saw(number))]
        if len(ours_alone) < len(numbers):
            self._replace_witness()
        for number in ours_alone:
            with contextlib.suppress(OSError):
                os.kill(self.pid, number)

    def _suspend(self) -> None:
        """The shell shows a job as stopped only when we are."""
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, handler)

    def _look(self) -> None:
        pid, status = os.waitpid(self.pid, os.WNOHANG | os.WUNTRACED)
        if pid == 0:
            return
        if os.WIFSTOPPED(status):
            if os.WSTOPSIG(status) == signal.SIGTSTP:
                self._suspend()
            return
        self._process.returncode = code = os.waitstatus_to_exitcode(status)
        self.exit = Exit(code) if code >= 0 else Exit(128 - code, killed_by=-code)
        if self._witness:
            self._witness.dismiss()

    def wait(self, timeout_s: float) -> Exit | None:
        """Pass signals on until the job ends or the time is up. They are passed on only during this call."""
        deadline_s = time.monotonic() + timeout_s
        while self.exit is None:
            self._look()
            if self.exit or not select.select([self._signals], [], [], max(0.0, deadline_s - time.monotonic()))[0]:
                break
            if numbers := [number for number in os.read(self._signals, 256) if number in FORWARDED]:
                self._forward(numbers)
        return self.exit

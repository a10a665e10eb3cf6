"""Running a user's job so that it cannot tell that we are there.

The job shares our terminal, descriptors and process group, and does not die with us. Nothing here imports anything
once the job runs, so its exit status is safe from an upgrade and from a lack of memory.
"""

import contextlib
import ctypes
import errno
import functools
import os
import resource
import shutil
import signal
import stat
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import psutil

from orchestrator.errors import InputError
from orchestrator.processes import Identity, with_descendants

EVERY_SIGNAL = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
TERMINAL_STOPS = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
DELIVERY_S = 0.1
"""A signal to a process group or a control group has reached all its members by then."""
LOOK_S = (0.01, 1.0)
"""A job that leaves our process group sends no word of it. Most that do so do it at once, so looks grow rarer."""
_SI_QUEUE, _SI_KERNEL = -1, 0x80
_SIGINFO = struct.Struct("=I4xiI32xQ72x")
"""Of a `signalfd_siginfo`: the number, the code, the sender and the value."""
_SIGSET_BYTES = 128
_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Exit:
    status: int
    """As a shell reports it: 128 plus the number of a fatal signal."""
    killed_by: int | None = None

    def mirror(self) -> NoReturn:
        """End this process as the job ended. A shell stops a loop on Ctrl-C only if its child died of the signal."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        if self.killed_by is not None:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the job's
            with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
                signal.signal(self.killed_by, signal.SIG_DFL)
            os.kill(os.getpid(), self.killed_by)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [self.killed_by])
        os._exit(self.status)  # Python's own exit would give 120 if a stream cannot be flushed


def not_runnable(name: str, directory: str = ".") -> str:
    """Why a command's first word is no program, with the remedy."""
    path = os.path.join(directory, name)
    if not os.path.isfile(path):
        remedy = "Check its path and spelling."
    elif os.access(path, os.X_OK):
        remedy = f"It is not on the PATH, so write ./{name}."
    elif name.endswith(".py"):
        remedy = f"Write `python {name}`."
    else:
        remedy = "Put its interpreter before it, or set its x bit."
    return f"{name!r} is not a program that can be run. {remedy}"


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


class ReceivedSignal(NamedTuple):
    number: int
    code: int
    sender: int
    value: int


class Signals:
    """From now on these signals wait to be read, and do nothing to this process, which must have one thread."""

    def __init__(self, numbers: Collection[int]) -> None:
        self.mask_before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        mask = sum(1 << (number - 1) for number in numbers).to_bytes(_SIGSET_BYTES, "little")
        self.fd: int = _libc.signalfd(-1, mask, os.O_NONBLOCK | os.O_CLOEXEC)
        if self.fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def read(self) -> list[ReceivedSignal]:
        try:
            return [ReceivedSignal(*fields) for fields in _SIGINFO.iter_unpack(os.read(self.fd, 256 * _SIGINFO.size))]
        except BlockingIOError:
            return []


def start_cat(source_fd: int, target_fd: int | None, **options: Any) -> int:
    """A `cat` that no signal but SIGKILL ends. It needs none of our files, and hardly any memory."""
    program = shutil.which("cat", path=os.defpath) or "cat"
    streams: list[tuple[Any, ...]] = [(os.POSIX_SPAWN_DUP2, source_fd, 0)]
    streams += [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
    if target_fd is not None:
        streams.append((os.POSIX_SPAWN_DUP2, target_fd, 1))
    return os.posix_spawnp(program, ["cat"], {}, file_actions=streams, setsigmask=EVERY_SIGNAL, **options)


class _Witness:
    """A bystander. A signal that is pending for it went to its whole process group, or to every process.

    Passing on a signal that the job also got would deliver it twice, and many jobs take a second Ctrl-C to mean
    "do not save".
    """

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._pid: int | None = None
        self._start()

    def _start(self) -> None:
        with contextlib.suppress(OSError):  # without one, every signal is passed on
            reading, self._lifeline = os.pipe()
            try:
                self._pid = start_cat(reading, None, **self._options)
            finally:
                os.close(reading)

    def seen(self) -> set[int]:
        """The signals that have come since the call before. Only a new process forgets them."""
        if self._pid is None:
            return set()
        with contextlib.suppress(OSError, IndexError):
            pending = int(Path(f"/proc/{self._pid}/status").read_text().partition("ShdPnd:")[2].split()[0], 16)
            if pending:
                self.dismiss()
                self._start()
            return {number for number in EVERY_SIGNAL if pending >> (number - 1) & 1}
        return set()

    def dismiss(self) -> None:
        if self._pid is not None:
            os.close(self._lifeline)
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
            self._pid = None


class LaunchedJob:
    """Start it on a process's only thread. From then on no signal but SIGKILL ends this process.

    `env` is added to the caller's environment. Under sudo the job runs as the user who called it.
    """

    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], stdout: int | None = None, stderr: int | None = None
    ) -> None:
        self.exit: Exit | None = None
        self._signals = Signals(EVERY_SIGNAL)
        self._near = _Witness()
        self._far: _Witness | None = None
        """One outside our process group, once the job has left that too."""
        self._began_s = time.monotonic()
        # While SIGCHLD is ignored the kernel discards exit statuses.
        on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)

        def as_found() -> None:
            signal.signal(signal.SIGCHLD, on_child)
            if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._signals.mask_before)

        caller = Identity.of_caller(cwd=".")
        start = functools.partial(
            subprocess.Popen,
            env=caller.env | dict(env),
            stdout=stdout,
            stderr=stderr,
            close_fds=False,
            preexec_fn=as_found,
            **caller.as_options(),
        )
        try:
            self._process = _as_a_shell_would(start, command)
        except OSError as error:
            self._near.dismiss()
            raise InputError(f"{command[0]!r} cannot be started: {error.strerror}.") from None
        self.pid = self._process.pid

    @property
    def fd(self) -> int:
        """It is readable when `attend` has something to do."""
        return self._signals.fd

    @property
    def look_in_s(self) -> float:
        """The longest to wait for that."""
        return min(max(LOOK_S[0], (time.monotonic() - self._began_s) / 4), LOOK_S[1])

    def attend(self) -> Exit | None:
        """Pass signals on, and give the job's exit once it has ended."""
        received = [one for one in self._signals.read() if self._is_for_the_job(one)]
        self._follow_group()
        if received:
            time.sleep(DELIVERY_S)
            self._pass_on(received + [one for one in self._signals.read() if self._is_for_the_job(one)])
        pid, status = os.waitpid(self.pid, os.WNOHANG | os.WUNTRACED)
        if pid and os.WIFSTOPPED(status):
            if os.WSTOPSIG(status) in TERMINAL_STOPS:
                self._suspend(os.WSTOPSIG(status))
        elif pid:
            self._process.returncode = code = os.waitstatus_to_exitcode(status)
            self.exit = Exit(code) if code >= 0 else Exit(128 - code, killed_by=-code)
            self._move_terminal(self.pid, os.getpgrp())
            for witness in filter(None, (self._near, self._far)):
                witness.dismiss()
        return self.exit

    @staticmethod
    def _is_for_the_job(received: ReceivedSignal) -> bool:
        """Not what the kernel tells us of our own children, writes and CPU time."""
        if received.number in (signal.SIGCHLD, signal.SIGXCPU) and received.code > 0:
            return False
        return received.sender != os.getpid() or received.code == _SI_KERNEL

    def _follow_group(self) -> None:
        """`timeout` starts a process group. Alone it would have led ours, and kept the terminal and its signals."""
        if self._far or os.getpgrp() != os.getpid() or os.getpgid(self.pid) != self.pid:
            return
        self._far = _Witness(setpgroup=0)
        if self._give_terminal():
            with contextlib.suppress(psutil.Error):  # any that read the terminal meanwhile were stopped for it
                job = psutil.Process(self.pid)
                for process in with_descendants(job):
                    if process.status() == psutil.STATUS_STOPPED:
                        process.resume()

    def _give_terminal(self) -> bool:
        """The rest of a pipeline is in our process group, and may need the terminal as much."""
        in_pipeline = stat.S_ISFIFO(os.fstat(1).st_mode)
        return not in_pipeline and self._move_terminal(os.getpgrp(), self.pid)

    @staticmethod
    def _move_terminal(from_group: int, to_group: int) -> bool:
        with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
            if os.tcgetpgrp(terminal.fileno()) == from_group:
                os.tcsetpgrp(terminal.fileno(), to_group)
                return True
        return False

    def _pass_on(self, received: Sequence[ReceivedSignal]) -> None:
        to_group = self._near.seen()
        to_everyone = self._far.seen() if self._far else to_group
        for number, code, sender, value in received:
            with contextlib.suppress(OSError):
                if number == signal.SIGCONT and self._far:
                    self._give_terminal()
                if number in to_group:
                    if number not in to_everyone:
                        os.killpg(self.pid, number)
                elif sender == self.pid:  # it is meant for the job's parent, as an X server's sign that it is ready
                    os.kill(os.getppid(), number)
                elif code == _SI_QUEUE:
                    _libc.sigqueue(self.pid, number, ctypes.c_void_p(value))
                else:
                    os.kill(self.pid, number)

    @staticmethod
    def _suspend(number: int) -> None:
        """The shell shows a job as stopped only when we are."""
        handler = signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        signal.pthread_sigmask(signal.SIG_BLOCK, [number])
        signal.signal(number, handler)

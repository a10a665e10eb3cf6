"""Starting workloads as their owner, and making sure that none outlives its sweep."""

import contextlib
import ctypes
import os
import pwd
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import psutil

from orchestrator.users import caller_uid, user_name

MARKER = "SWEEPCTL_JOB"
GUARDS = ("SWEEPCTL_READ_ONLY", "SWEEPCTL_SETTER_UUID_PREFIX")
_COERCED_LOCALES = ("C.UTF-8", "C.utf8", "UTF-8")
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl
_FIRST_PID_NAMESPACE = 4026531836
"""The kernel gives the machine's own namespace this fixed number."""


@dataclass
class Identity:
    """Who a workload runs as, where, and with which environment."""

    uid: int
    gid: int
    groups: list[int]
    cwd: str
    env: dict[str, str] = field(default_factory=dict)
    umask: int | None = None
    """None keeps the mask of the process that starts the workload."""

    @classmethod
    def of_caller(cls, cwd: str | None = None) -> "Identity":
        """This process's user, or under sudo the user who called it."""
        env, cwd = _callers_environment(), cwd or os.getcwd()
        uid = caller_uid()
        if uid == os.geteuid():
            return cls(uid, os.getegid(), os.getgroups(), cwd, env, _umask())
        gid = int(env["SUDO_GID"]) if env.get("SUDO_GID", "").isdigit() else uid
        groups = [gid]
        with contextlib.suppress(KeyError):
            user = pwd.getpwuid(uid)
            groups = os.getgrouplist(user.pw_name, gid)
            env |= {"HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name}
        return cls(uid, gid, groups, cwd, env, _umask())

    @property
    def name(self) -> str:
        return user_name(self.uid)

    def as_options(self) -> dict[str, Any]:
        """What makes `Popen` start a process as this user."""
        return {} if self.uid == os.geteuid() else {"user": self.uid, "group": self.gid, "extra_groups": self.groups}

    def give(self, path: os.PathLike[str]) -> None:
        """Hand over a file that we made inside a folder of ours."""
        if os.geteuid() == 0:
            os.chown(path, self.uid, self.gid, follow_symlinks=False)

    def start(self, argv: Sequence[str], env: dict[str, str], cwd: str | None = None, **streams: Any) -> Any:
        """Start `argv` in a session of its own. It dies with this process."""
        directory, parent = os.path.join(self.cwd, cwd or ""), os.getpid()

        def enter() -> None:
            # Popen's own cwd= would enter the folder before giving up root.
            die_with_parent(signal.SIGKILL, parent)
            try:
                os.chdir(directory)
            except OSError as error:
                os.write(2, f"cannot enter {directory}: {error.strerror}\n".encode(errors="replace"))
                os._exit(126)

        if os.geteuid() == 0:
            streams |= {"user": self.uid, "group": self.gid, "extra_groups": self.groups}
        if self.umask is not None:
            streams["umask"] = self.umask
        guards = {name: os.environ[name] for name in GUARDS if name in os.environ}
        return subprocess.Popen(
            argv,
            env=self.env | env | guards,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=enter,
            **streams,
        )


def _callers_environment() -> dict[str, str]:
    """In the C locale Python sets LC_CTYPE for itself, which would change what a job's `grep` or `sort` does."""
    env = dict(os.environ)
    if env.get("LC_CTYPE") in _COERCED_LOCALES:
        with contextlib.suppress(psutil.Error, OSError):
            given = psutil.Process().environ().get("LC_CTYPE")
            env = {name: value for name, value in env.items() if name != "LC_CTYPE" or given is not None}
            if given is not None:
                env["LC_CTYPE"] = given
    return env


def _umask() -> int:
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def die_with_parent(signal_number: int, parent_pid: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, int(signal_number), 0, 0, 0)
    if os.getppid() != parent_pid:
        os.kill(os.getpid(), signal_number)


def adopt_orphans() -> None:
    """Make detached descendants our children instead of init's, so that they can be found."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def with_descendants(process: psutil.Process) -> list[psutil.Process]:
    """All that a process has started belongs to it, under whichever user. It raises psutil.Error."""
    return [process, *process.children(recursive=True)]


def descendants() -> list[psutil.Process]:
    return with_descendants(psutil.Process())[1:]


def marker_of(process: psutil.Process) -> str:
    try:
        return process.environ().get(MARKER, "")
    except (psutil.Error, OSError):
        return ""


def alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class ProcessId(NamedTuple):
    """One process for all time. A PID can be used again, so its start time belongs to it."""

    pid: int
    started_at: float

    @classmethod
    def ours(cls) -> Self:
        return cls(os.getpid(), psutil.Process().create_time())

    @classmethod
    def of(cls, pid: int) -> Self | None:
        """None where the process cannot be seen from here, as from outside its container."""
        with contextlib.suppress(psutil.Error):
            if pid > 0:
                return cls(pid, psutil.Process(pid).create_time())
        return None

    def is_running(self) -> bool:
        try:
            process = psutil.Process(int(self.pid))
            return abs(process.create_time() - self.started_at) < 2 and alive(process)
        except psutil.Error:
            return False


def end(find: Callable[[], Iterable[psutil.Process]], grace_s: float, beat: Callable[[], None] = lambda: None) -> None:
    """Ask the processes that `find` lists to end, then kill them and whatever they started meanwhile."""
    for number, timeout_s in ((signal.SIGTERM, grace_s), *[(signal.SIGKILL, 0.5)] * 4):
        victims = [process for process in find() if alive(process)]
        if not victims:
            return
        for process in victims:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline and any(map(alive, victims)):
            beat()
            time.sleep(0.005)


def end_marked(token: str) -> None:
    """Kill what a dead runner left behind: every process that carries its token, and their descendants."""
    if not token:
        return  # it would match every process

    def find() -> list[psutil.Process]:
        marked = [p for p in psutil.process_iter() if p.pid != os.getpid() and marker_of(p).startswith(token)]
        for process in list(marked):
            with contextlib.suppress(psutil.Error):
                marked += process.children(recursive=True)
        return marked

    end(find, grace_s=0.1)


def in_container() -> bool:
    """Whether the driver may list processes under numbers that mean nothing here."""
    return os.stat("/proc/self/ns/pid").st_ino != _FIRST_PID_NAMESPACE

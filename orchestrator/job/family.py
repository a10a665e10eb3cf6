"""The processes of one job, and what they do on the host."""

import contextlib
import os
import time
from collections.abc import Collection, Mapping
from pathlib import Path

import psutil

from orchestrator.processes import with_descendants

RESCAN_S = (10.0, 30.0)
RESCAN_SHARE = 0.1
"""Finding a process's descendants reads all of /proc. It is done for a newcomer, and after this share of the job's
time, within those bounds."""
BUSY_SHARE = 0.9
_LISTENING = "0A"
_CPU_CLOCK = 2
"""With a PID, this makes the id of that process's CPU clock, as clock_getcpuclockid does."""


def _cpu_s(pid: int) -> float | None:
    try:
        return time.clock_gettime(~pid << 3 | _CPU_CLOCK)
    except OSError:
        return None


def _queued_s(pid: int) -> float:
    """How long the process has been ready to run while the cores were taken."""
    try:
        return int(Path(f"/proc/{pid}/schedstat").read_text().split()[1]) / 1e9
    except (OSError, ValueError, IndexError):
        return 0.0


def _children(pid: int) -> set[int]:
    """Those of its main thread."""
    try:
        return set(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
    except OSError:
        return set()


def _waits_for_disk(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_DISK_SLEEP
    except psutil.Error:
        return False


def _is_exiting(process: psutil.Process) -> bool:
    """A process loses its command line first, and may take a second more to leave its GPU."""
    try:
        return not process.cmdline()
    except psutil.AccessDenied:
        return False
    except psutil.Error:
        return True


def _socket_inodes(pid: int) -> set[str]:
    inodes = set()
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for entry in os.scandir(f"/proc/{pid}/fd"):
            with contextlib.suppress(FileNotFoundError):
                if (target := os.readlink(entry.path)).startswith("socket:["):
                    inodes.add(target.removeprefix("socket:[").removesuffix("]"))
    return inodes


def _listening_ports(pid: int) -> dict[str, int]:
    """By inode, for the whole of that process's network. psutil would read the tables again for each process."""
    ports = {}
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            for row in map(str.split, Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:]):
                if row[3] == _LISTENING:
                    ports[row[9]] = int(row[1].rpartition(":")[2], 16)
    return ports


class Family:
    """A process with its descendants, and others that are known to work for it.

    `token` is a variable of the job's environment, by which a descendant that has lost its parent is still known.
    """

    def __init__(self, pid: int, token: tuple[str, str] | None = None) -> None:
        self._pid, self._token = pid, token
        self._members: dict[int, psutil.Process] = {}
        self._adopted: set[int] = set()
        self._workers: set[int] = set()
        self._began_s, self._scan_due_s = time.monotonic(), 0.0
        self._environments: dict[int, Mapping[str, str]] = {}
        self._cpu_s: dict[int, float] = {}
        self._read_s = time.monotonic()
        self._sockets: set[str] = set()
        self._ports: dict[str, int] = {}

    def includes(self, pid: int) -> bool:
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if pid == self._pid or any(parent.pid == self._pid for parent in process.parents()):
                return True
            return self._token is not None and process.environ().get(self._token[0]) == self._token[1]
        return False

    def rescan(self, adopted: Collection[int]) -> bool:
        """Find the members anew if that is due, and say whether it was."""
        now_s = time.monotonic()
        # A data loader's workers are forked later, and without them its job would seem to sleep.
        self._workers = {child for pid in adopted for child in _children(pid)}
        if now_s < self._scan_due_s and set(adopted) <= self._adopted and self._workers <= self._members.keys():
            return False
        if self._cpu_s and set(adopted) <= self._adopted:  # all the time of a new one has passed since the last look
            self._cpu_s |= dict.fromkeys(self._workers - self._members.keys(), 0.0)
        self._adopted, self._members = set(adopted), {}
        self._scan_due_s = now_s + min(max(RESCAN_S[0], RESCAN_SHARE * (now_s - self._began_s)), RESCAN_S[1])
        for pid in (self._pid, *adopted):
            if pid not in self._members:
                with contextlib.suppress(psutil.Error):
                    process = psutil.Process(pid)
                    self._members |= {one.pid: one for one in with_descendants(process)}
        self._environments = {pid: env for pid, env in self._environments.items() if pid in self._members}
        return True

    def environments(self) -> list[Mapping[str, str]]:
        """Those that can be read, as they were when each process started."""
        for pid in self._members.keys() - self._environments.keys():
            with contextlib.suppress(psutil.Error, OSError):
                self._environments[pid] = self._members[pid].environ()
        return list(self._environments.values())

    def _with_parents(self) -> set[int]:
        """A server's GPU process is often the child of the one that takes the requests, in one process group."""
        pids = set(self._members)
        for pid in {self._pid, *self._adopted} & pids:
            with contextlib.suppress(psutil.Error, OSError):
                for parent in self._members[pid].parents():
                    if parent.pid == os.getppid() or os.getpgid(parent.pid) != os.getpgid(pid):
                        break
                    if parent.uids().real == self._members[pid].uids().real:
                        pids.add(parent.pid)
        return pids

    def listening_ports(self, with_parents: bool = True) -> set[int] | None:
        """The TCP ports on which it accepts connections. None if a process may not be inspected."""
        sockets = {}
        for pid in self._with_parents() if with_parents else self._members:
            try:
                sockets[pid] = _socket_inodes(pid)
            except OSError:
                if pid in self._members and not _is_exiting(self._members[pid]):
                    return None
        every = set().union(*sockets.values())
        if every != self._sockets:
            self._sockets, self._ports = every, {}
            # Only an adopted process, as in a container, is likely to have a network of its own.
            for pid in {self._pid, *self._adopted} & sockets.keys():
                self._ports |= _listening_ports(pid)
        return {port for inode, port in self._ports.items() if inode in every}

    def cpu_share(self) -> float:
        """Of the time since the call before, the most that one process computed, waited for a core or for a disk."""
        now_s, before_s = time.monotonic(), self._cpu_s
        elapsed_s, self._read_s = now_s - self._read_s, now_s
        self._cpu_s = {pid: cpu_s for pid in self._members if (cpu_s := _cpu_s(pid)) is not None}
        for pid in (self._adopted | self._workers or {self._pid}) & self._cpu_s.keys():
            self._cpu_s[pid] += _queued_s(pid)
        if not self._cpu_s or elapsed_s <= 0:  # the job has just ended
            return 0.0
        used_s = max((cpu_s - before_s[pid] for pid, cpu_s in self._cpu_s.items() if pid in before_s), default=0.0)
        if used_s < BUSY_SHARE * elapsed_s and any(map(_waits_for_disk, self._members.values())):
            return 1.0
        return min(1.0, max(0.0, used_s / elapsed_s))

"""Who is on a GPU: the job's own processes, those attached to it, harmless residents and strangers."""

import contextlib
import fnmatch
import os
import pwd
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import psutil

from orchestrator import processes
from orchestrator.gpu.device import Gpu, GpuProcess, works_unlisted
from orchestrator.hardware import GpuInfo
from orchestrator.job.programs import printable_name, script_of
from orchestrator.users import caller_uid

MOST_NAMED = 5


@dataclass(frozen=True)
class Resident:
    """A process on a GPU. One in another container or hidden from us has no name or user."""

    pid: int
    name: str | None = None
    user: str | None = None
    graphics: bool = False
    ignored: bool = False
    uid: int | None = None
    script: str | None = None
    """What it runs, if it is an interpreter."""

    def may_serve_others(self, uid: int | None) -> bool:
        """An MPS server runs as the user whose work it carries, and its clients need not be listed."""
        return self.ignored and (self.name or "").startswith("nvidia-cuda-mps") and self.uid not in (0, uid)

    def __str__(self) -> str:
        if self.name is None:
            return f"process {self.pid} (not visible from here)"
        return f"process {self.pid} ({self.name}, {self.user})"


def listing(found: Iterable[Resident]) -> str:
    ordered = sorted(found, key=lambda resident: resident.pid)
    named = ", ".join(map(str, ordered[:MOST_NAMED]))
    return f"{named} and {len(ordered) - MOST_NAMED} more" if len(ordered) > MOST_NAMED else named


def _names(process: psutil.Process) -> tuple[list[str], str | None]:
    """What a process is called, and the script or module that it runs if it is an interpreter."""
    names, arguments = [process.name()], []
    with contextlib.suppress(psutil.AccessDenied):
        arguments = process.cmdline()
    script = None
    if arguments:
        names.append(os.path.basename(arguments[0]))
        script = script_of(arguments)
    return [printable_name(name) for name in names], script and printable_name(script)


def any_matches(names: Iterable[str], patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name.lower(), pattern.lower()) for name in names for pattern in patterns)


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"


def _resident(client: GpuProcess, ignore_patterns: Sequence[str]) -> Resident:
    try:
        process = psutil.Process(client.pid)
        names, script = _names(process)
        uid = process.uids().real
    except (psutil.Error, OSError):
        return Resident(client.pid, graphics=client.graphics)
    ignored = any_matches(names, ignore_patterns)
    return Resident(client.pid, names[0], _user_name(uid), client.graphics, ignored, uid, script)


def residents(clients: Iterable[GpuProcess], ignore_patterns: Sequence[str]) -> list[Resident]:
    return [_resident(client, ignore_patterns) for client in clients]


@dataclass(frozen=True)
class Claims:
    """Which processes that a sweep did not start are no strangers to it."""

    attach: Sequence[int | str] = ()
    ignore: Sequence[str] = ()
    only_uid: int | None = None
    """The one user whose processes may be attached. None allows anyone's."""
    borrower_uid: int | None = None
    """The submitter of a sweep through the daemon, who has no right to slow down what other users draw."""

    def names(self, pid: int) -> bool:
        """Whether `attach` names this process or one of its ancestors: a server's GPU work is often its child's."""
        patterns = [one for one in self.attach if isinstance(one, str)]
        if pid in self.attach or "*" in patterns:
            return True
        if not self.attach:
            return False
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            # We and our own ancestors, such as init and the user's shell, are everybody's.
            common = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
            for one in (process, *(parent for parent in process.parents() if parent.pid not in common)):
                names, script = _names(one)
                if one.pid in self.attach or any_matches([*names, script or names[0]], patterns):
                    return True
        return False

    def may_attach(self, resident: Resident) -> bool:
        return self.only_uid is None or resident.uid == self.only_uid

    def only_draws(self, resident: Resident) -> bool:
        return resident.graphics and self.borrower_uid in (None, resident.uid)


@dataclass
class SeenProcesses:
    """The processes seen on a sweep's GPUs, at one moment or over a run."""

    strangers: set[Resident] = field(default_factory=set)
    denied: set[Resident] = field(default_factory=set)
    """The strangers that `attach` names, but which are another user's."""
    attached: set[Resident] = field(default_factory=set)
    drawing: set[Resident] = field(default_factory=set)
    """Graphics clients. They do not make a GPU busy, though their energy is counted with the job's."""
    unknown: bool = False
    """The list could not be read, which does not mean that nobody is there."""

    def add(self, other: "SeenProcesses") -> None:
        self.strangers |= other.strangers
        self.denied |= other.denied
        self.attached |= other.attached
        self.drawing |= other.drawing
        self.unknown |= other.unknown


class Neighbours:
    def __init__(self, gpus: Sequence[Gpu], claims: Claims) -> None:
        self.claims = claims
        self.job_is_running: Callable[[], bool] = lambda: False
        self._gpus = gpus
        self._ours: set[int] = set()
        self._others: dict[GpuProcess, Resident] = {}
        self._named: set[Resident] = set()
        """Those that `attach` names. One stays so while the driver lists it, which may outlast its end."""
        self._in_container = processes.in_container()

    def _clients(self) -> tuple[set[GpuProcess], bool]:
        """Every client, and whether that is all of them."""
        lists = [gpu.clients() for gpu in self._gpus]
        return {client for listed in lists for client in listed or ()}, None not in lists

    def _learn(self, newcomers: set[GpuProcess]) -> None:
        family = {process.pid for process in processes.descendants()}
        for client in sorted(newcomers):
            # In a container the driver may list our own workload under its number outside, which we cannot see.
            unseen = self._in_container and self.job_is_running() and not psutil.pid_exists(client.pid)
            if client.pid in family or client.pid == os.getpid() or (unseen and len(self._ours) < len(family)):
                self._ours.add(client.pid)
                continue
            resident = _resident(client, self.claims.ignore)
            if self.claims.names(client.pid):
                self._named.add(resident)
            if client in self._clients()[0]:  # or it has ended since, and what was read of it is incomplete
                self._others[client] = resident

    def look(self) -> SeenProcesses:
        clients, complete = self._clients()
        if complete:
            self._ours &= {client.pid for client in clients}
            self._others = {client: resident for client, resident in self._others.items() if client in clients}
            self._named &= set(self._others.values())
        if newcomers := {client for client in clients if client.pid not in self._ours and client not in self._others}:
            self._learn(newcomers)
        company = SeenProcesses(unknown=not complete)
        for resident in self._others.values():
            if resident not in self._named and self.claims.names(resident.pid):  # it may have renamed itself
                self._named.add(resident)
            named = resident in self._named
            if named and self.claims.may_attach(resident):
                company.attached.add(resident)
            elif resident.graphics and (resident.ignored or self.claims.only_draws(resident)):
                company.drawing.add(resident)
            elif not resident.ignored or resident.may_serve_others(self.claims.borrower_uid or caller_uid()):
                company.strangers.add(resident)
                if named:
                    company.denied.add(resident)
        if not self.job_is_running() and not self._ours and all(one.ignored for one in self._others.values()):
            company.unknown |= any(map(works_unlisted, self._gpus))
        return company

    def is_the_jobs(self, pid: int) -> bool:
        """For a process on another GPU. One that `attach` names only by a pattern may well be another job's."""
        if any(resident.pid == pid and self.claims.may_attach(resident) for resident in self._named):
            return True
        return any(process.pid == pid for process in processes.descendants())


@dataclass
class Occupancy:
    obstacle: str | None = None
    """Why a sweep could not count on having the GPU to itself."""
    notes: list[str] = field(default_factory=list)
    """On the processes that are no obstacle."""


def occupancy(
    gpu: GpuInfo, clients: list[GpuProcess] | None, ignore_patterns: Sequence[str], attach: Sequence[str | int] = ()
) -> Occupancy:
    if clients is None:
        return Occupancy(f"the processes on {gpu} cannot be listed, so nobody can tell whether it is in use")
    claims = Claims(attach)
    attached, ignored, drawing, strangers = [], [], [], []
    for resident in residents(clients, ignore_patterns):
        if resident.ignored:
            ignored.append(resident)
        elif claims.names(resident.pid):
            attached.append(resident)
        elif resident.graphics:
            drawing.append(resident)
        else:
            strangers.append(resident)
    found = Occupancy(f"{gpu} is in use by {listing(strangers)}" if strangers else None)
    if attached:
        found.notes.append(f"On {gpu}, and attached to the job: {listing(attached)}.")
    if ignored:
        found.notes.append(f"On {gpu}, and ignored by site policy: {listing(ignored)}.")
    if drawing:
        found.notes.append(f"Drawing on {gpu}, which counts towards a job's energy: {listing(drawing)}.")
    return found

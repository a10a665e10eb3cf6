"""Whose a process on a GPU is, and which job it belongs to.

Only its user id and start time are the kernel's word. Its name, environment and the lower part of its cgroup are its
own, so they can label its owner's rows and keep it from being tuned, and nothing else.
"""

import contextlib
import hashlib
import os
import re
import socket
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import psutil

from orchestrator import boot
from orchestrator.gpu.device import GpuProcess
from orchestrator.job.neighbours import Resident, any_matches, residents
from orchestrator.job.programs import is_interpreter, name_of, printable_name
from orchestrator.processes import MARKER, ProcessId
from orchestrator.tuning.host import KERNEL_MODULES, LAUNCHERS
from orchestrator.usage.records import NodeJob
from orchestrator.users import user_name

VARIABLE = "SWEEPCTL_AUTO"
OFF = ("off", "0", "no", "false")
PROFILERS = ("ncu", "ncu-ui", "nv-nsight-cu*", "nsys", "nsys-*", "nvprof", "compute-sanitizer", "cuda-gdb")
PROFILER_VARIABLES = ("CUDA_INJECTION64_PATH", "NV_COMPUTE_PROFILER_PERFWORKS_DIR", "NSYS_PROFILING_SESSION_ID")
UNKNOWN_OWNER = "(unknown)"
MOST_ANCESTORS = 64

_DELEGATED = re.compile(r"/user@\d+\.service/.*")
"""Below this, a user names the groups."""
_SLURM = re.compile(r"/job_(\d{1,12})/step_")
_POD = re.compile(r"kubepods.*?pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})")
_CONTAINER = re.compile(r"(?:docker[-/]|libpod-)([0-9a-f]{12})[0-9a-f]{52}")
_UNIT = re.compile(r"/([^/\n]+\.(?:service|scope))(?:/|$)", re.MULTILINE)


class JobProcess(NamedTuple):
    """One process on a GPU."""

    job: NodeJob
    root: ProcessId | None = None
    """The process whose worker it is, or itself. None where it cannot be seen."""
    uid: int | None = None
    container: str | None = None
    names: Sequence[str] = ()
    """What it and its root are called."""
    slurm_job: str | None = None
    objection: str | None = None
    """Why no card that it is on may be tuned."""
    lineage: frozenset[int] = frozenset()
    """Its own number and its ancestors'."""

    @property
    def tenant(self) -> tuple[int | None, str | None]:
        """Containers often all run as root, and need not have one owner."""
        return self.uid, self.container


class Place(NamedTuple):
    label: str = ""
    container: str | None = None
    slurm_job: str | None = None


def place_in(cgroups: str, env: Mapping[str, str], under_slurm: bool) -> Place:
    """`cgroups` is the text of /proc/PID/cgroup. `under_slurm` says that root's slurmstepd is an ancestor."""
    trusted, told = _DELEGATED.sub("", cgroups), env.get("SLURM_JOB_ID", "")
    inside = (found := _POD.search(trusted)) and f"pod {found[1].replace('_', '-')}"
    inside = inside or ((found := _CONTAINER.search(cgroups)) and f"container {found[1]}")
    slurm_job = (found := _SLURM.search(trusted)) and found[1]
    if not slurm_job and (under_slurm or "slurmstepd.scope/" in trusted) and re.fullmatch(r"[0-9]{1,12}", told):
        slurm_job = told
    if slurm_job:
        return Place(f"Slurm job {slurm_job}", inside, slurm_job)
    unit = (found := _UNIT.search(cgroups)) and f"unit {printable_name(found[1])}"
    return Place(inside or unit or "", inside)


class _Facts(NamedTuple):
    process: psutil.Process
    uid: int
    name: str
    arguments: list[str]
    env: Mapping[str, str] | None

    @classmethod
    def of(cls, process: psutil.Process, with_env: bool) -> "_Facts":
        env = None
        with process.oneshot():
            if with_env:
                with contextlib.suppress(psutil.AccessDenied):
                    env = process.environ()
            return cls(process, process.uids().real, process.name(), process.cmdline(), env)

    @property
    def program(self) -> str:
        return printable_name(name_of(self.arguments if self.arguments and self.arguments[0] else [self.name]))

    @property
    def rank(self) -> list[str | None]:
        return [(self.env or {}).get(launcher.rank) for launcher in LAUNCHERS]


def _works_for(child: _Facts, parent: _Facts) -> bool:
    """Whether a process is one of its parent's workers. A job that a script or a shell starts is a job of its own."""
    if child.uid != parent.uid or any(word in KERNEL_MODULES for word in child.arguments):
        return False
    title = child.arguments[0] if child.arguments else ""
    is_forked = child.arguments == parent.arguments or "--multiprocessing-fork" in child.arguments
    is_same_program = child.name == parent.name and not is_interpreter(child.name)
    is_rank = any(child.rank) and child.rank != parent.rank and not parent.name.endswith("sh")
    return is_forked or is_same_program or is_rank or "::" in title


def _is_ours(facts: _Facts) -> bool:
    return facts.program == "sweepctl" or os.path.abspath(boot.__file__) in facts.arguments[:3]


def _objection(client: GpuProcess, members: Sequence[_Facts], ancestors: Sequence[_Facts]) -> str | None:
    """A server that retitles its workers overwrites their environment, so that of their parents counts too."""
    environments = [member.env for member in members if member.env is not None]
    if len(environments) < len(members):
        return "its environment cannot be read"
    if any(env.get(VARIABLE, "").strip().lower() in OFF for env in environments):
        return f"it has {VARIABLE}=off"
    is_injected = any(env.get(name) for env in environments for name in PROFILER_VARIABLES)
    if is_injected or any_matches((one.name for one in ancestors), PROFILERS):
        return "it runs under a profiler"
    if any(MARKER in env for env in environments) or any(map(_is_ours, ancestors)):
        return "sweepctl started it"
    return "it draws, and frames must not be late" if client.graphics else None


def _job_id(root: ProcessId) -> str:
    return "j" + hashlib.sha256(f"{socket.gethostname()} {root.pid} {root.started_at}".encode()).hexdigest()[:10]


def unseen(pid: int, uid: int | None = None) -> JobProcess:
    owner = UNKNOWN_OWNER if uid is None else user_name(uid)
    job = NodeJob(_job_id(ProcessId(pid, 0.0)), owner, f"process {pid}")
    return JobProcess(job, uid=uid, objection="its processes cannot be inspected")


def _examine(client: GpuProcess, process: psutil.Process) -> JobProcess:
    members, ancestors = [_Facts.of(process, with_env=True)], list[_Facts]()
    for parent in process.parents()[:MOST_ANCESTORS]:
        with contextlib.suppress(psutil.Error):
            facts = _Facts.of(parent, with_env=not ancestors)
            (members if not ancestors and _works_for(members[-1], facts) else ancestors).append(facts)
    own, root = members[0], members[-1]
    with open(f"/proc/{process.pid}/cgroup", errors="replace") as file:
        under_slurm = any(one.uid == 0 and one.name == "slurmstepd" for one in ancestors)
        place = place_in(file.read(), root.env or {}, under_slurm)
    root_id = ProcessId(root.process.pid, root.process.create_time())
    job_id = f"slurm-{place.slurm_job}" if place.slurm_job else _job_id(root_id)
    job = NodeJob(job_id, user_name(own.uid), root.program, place.label)
    names = [name for one in (own, root) for name in (one.name, one.program)]
    objection = _objection(client, members, ancestors)
    lineage = frozenset(one.process.pid for one in (*members, *ancestors))
    return JobProcess(job, root_id, own.uid, place.container, names, place.slurm_job, objection, lineage)


def identify(client: GpuProcess, ignore_patterns: Sequence[str]) -> JobProcess | Resident:
    """A resident that site policy ignores, such as a desktop, is no job. This can block on the process's memory."""
    (resident,) = residents([client], ignore_patterns)
    if resident.ignored:
        return resident
    with contextlib.suppress(psutil.Error, OSError):
        process = psutil.Process(client.pid)
        found = _examine(client, process)
        if process.is_running():  # or its number has gone to another while we read
            return found
    return unseen(client.pid, resident.uid)

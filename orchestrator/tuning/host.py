"""What a real job's processes show: the GPUs that it uses, whether it may serve requests, and whether it is a rank."""

import contextlib
import ctypes
import os
import socket
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from orchestrator import processes
from orchestrator.gpu.device import Gpu
from orchestrator.job.family import Family
from orchestrator.job.neighbours import Claims
from orchestrator.tuning.records import HostActivity, Peers
from orchestrator.users import caller_uid

Environment = Mapping[str, str]


class _Launcher(NamedTuple):
    """The variables in which a launcher gives a rank its number, and the count of ranks in all and on this node."""

    rank: str
    size: str
    local_size: str


LAUNCHERS = (
    _Launcher("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    _Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ""),
    _Launcher("SLURM_PROCID", "SLURM_NTASKS", ""),
)
SIGNS_OF_RANKS = ("MASTER_ADDR", "MASTER_PORT", "PMIX_RANK")
"""These say that there are other ranks, and not how many."""
VARIABLES = {*SIGNS_OF_RANKS, "SLURM_STEP_NUM_NODES", "SLURM_NNODES", *(name for one in LAUNCHERS for name in one)}
MOST_RANKS = 256
RENDEZVOUS_PORTS = {28028, 29400, 29500}
"""NCCL's status port, and the defaults of torchrun and of PyTorch's store."""
KERNEL_MODULES = ("ipykernel_launcher", "ipykernel")
KERNEL_PORTS = 6
"""Its five channels, and one on which its children print."""
FIRST_EPHEMERAL_PORT = 32768
_CLOCK_UNSYNCHRONISED = 5
_TIMEX_BYTES = 256


def _number(env: Environment, name: str) -> int:
    text = env.get(name, "")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else 0


def _spans_nodes(env: Environment, launcher: _Launcher | None) -> bool:
    if launcher and (local_size := _number(env, launcher.local_size)):
        return local_size < _number(env, launcher.size)
    if nodes := _number(env, "SLURM_STEP_NUM_NODES") or _number(env, "SLURM_NNODES"):
        return nodes > 1
    master = env.get("MASTER_ADDR", "localhost")
    return not (master.startswith("127.") or master in ("localhost", "::1", socket.gethostname()))


def clock_is_synchronised() -> bool:
    """As the kernel has it from NTP or PTP. With every field zero, the call only reads."""
    return ctypes.CDLL(None).adjtimex(ctypes.create_string_buffer(_TIMEX_BYTES)) not in (-1, _CLOCK_UNSYNCHRONISED)


class Ranks(NamedTuple):
    any_at_all: bool = False
    elsewhere: bool = False
    """Whether some are outside this job's own processes."""
    on_other_nodes: bool = False


def ranks_in(environments: Sequence[Environment], gpu_processes: int) -> Ranks:
    for launcher in LAUNCHERS:
        if ranks := [env for env in environments if _number(env, launcher.size) > 1]:
            ours = {env.get(launcher.rank) for env in ranks}
            elsewhere = len(ours) < max(_number(env, launcher.size) for env in ranks)
            return Ranks(True, elsewhere, elsewhere and _spans_nodes(ranks[0], launcher))
    for env in environments:
        if any(name in env for name in SIGNS_OF_RANKS):
            if _number(env, "WORLD_SIZE") == 1:  # a lone rank still listens for others
                return Ranks(True)
            on_other_nodes = _spans_nodes(env, None)
            return Ranks(True, on_other_nodes or gpu_processes < 2, on_other_nodes)
    return Ranks()


def may_serve(ports: Collection[int], ranks: Ranks, environments: Sequence[Environment]) -> bool:
    """Ranks listen for each other, on their rendezvous port and on ports that the kernel picks."""
    if not ranks.any_at_all:
        return bool(ports)
    first_ephemeral = FIRST_EPHEMERAL_PORT
    with contextlib.suppress(OSError, ValueError, IndexError):
        first_ephemeral = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    rendezvous = RENDEZVOUS_PORTS | {_number(env, "MASTER_PORT") for env in environments}
    return any(port < first_ephemeral and port not in rendezvous for port in ports)


def is_kernel(pid: int) -> bool:
    """Whether it is a Jupyter kernel that listens only for Jupyter. A cell may have started a server in it."""
    try:
        process = psutil.Process(pid)
        if not any(word in KERNEL_MODULES for word in process.cmdline()):
            return False
    except psutil.Error:
        return False
    family = Family(pid)
    family.rescan(())
    ports = family.listening_ports(with_parents=False)
    return ports is not None and len(ports) <= KERNEL_PORTS


class JobProcesses:
    """Make it before the job starts, so that what is on the GPUs by then is known not to be the job's."""

    def __init__(self, gpus: Sequence[Gpu], attach: Sequence[int | str], uid: int | None = None) -> None:
        """`uid` is the job's user, if that is not the caller."""
        self._uid = caller_uid() if uid is None else uid
        self.is_shared = False
        self.family: Family | None = None
        """Set once the job runs."""
        self.unseen: set[int] = set()
        """The job's processes as the driver numbers them outside our container."""
        self._claims = Claims(attach)
        self._in_container = processes.in_container()
        self._earlier = {client.pid for gpu in gpus for client in gpu.clients() or ()}
        self._listed: dict[str, dict[int, bool]] = {}
        self._sharing: dict[str, set[int]] = {}
        self._host = HostActivity()
        self._launched: list[Environment] = []
        self._most_on_gpus = 0

    def _is_the_jobs(self, pid: int) -> bool:
        if self._claims.names(pid) or (self.family and self.family.includes(pid)):
            return True
        if self._in_container and pid not in self._earlier and not psutil.pid_exists(pid):
            self.unseen.add(pid)
            return True
        return False

    def uses(self, gpu: Gpu) -> bool:
        if self.family is None:
            return False
        known = self._listed.get(gpu.info.uuid, {})
        pids = [client.pid for client in gpu.clients() or () if not client.graphics or client.pid not in self._earlier]
        listed = {pid: known[pid] if pid in known else self._is_the_jobs(pid) for pid in pids}
        if listed.keys() != known.keys():
            self._listed[gpu.info.uuid] = listed
            # A setting slows the user's other work on that GPU too, so it is part of the evidence.
            self._sharing[gpu.info.uuid] = {pid for pid, ours in listed.items() if ours or _belongs_to(pid, self._uid)}
        return any(listed.values())

    def _note_ranks(self, environments: Sequence[Environment], on_gpus: int) -> None:
        """A rank that has ended was still the job's own, and does not mean that there is one elsewhere."""
        self._most_on_gpus = max(self._most_on_gpus, on_gpus)
        for env in environments:
            launched = {name: env[name] for name in VARIABLES if name in env}
            if launched not in self._launched:
                self._launched = [*self._launched, launched][-MOST_RANKS:]

    def read(self, uuids: Collection[str]) -> HostActivity:
        """What the processes on these GPUs, and the rest of the job, have done since the call before."""
        if self.family is None:
            return HostActivity()
        on_gpus = {pid for uuid in uuids for pid in self._sharing.get(uuid, ())}
        if self.family.rescan(on_gpus):
            self._note_ranks(self.family.environments(), len(on_gpus))
            environments, ports = self._launched, self.family.listening_ports()
            ranks, peers = ranks_in(environments, self._most_on_gpus), Peers.NONE
            if ranks.elsewhere:
                peers = (
                    Peers.UNSYNCHRONISED if ranks.on_other_nodes and not clock_is_synchronised() else Peers.SCHEDULED
                )
            listens = None if ports is None else may_serve(ports, ranks, environments)
            is_notebook = bool(on_gpus) and all(map(is_kernel, on_gpus))
            self._host = HostActivity(listens=listens, peers=peers, is_notebook=is_notebook)
        host = self._host
        if self.is_shared and not host.is_notebook:
            host = host._replace(peers=Peers.UNRELATED)
        return host._replace(cpu_share=self.family.cpu_share(), epoch_offset_s=time.time() - time.monotonic())


def _belongs_to(pid: int, uid: int) -> bool:
    try:
        return psutil.Process(pid).uids().real == uid and pid != os.getpid()
    except psutil.Error:
        return False

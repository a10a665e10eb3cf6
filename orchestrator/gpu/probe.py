"""The driver at arm's length: a child with a time limit, so that a hung or crashing one takes nobody else down."""

import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from enum import StrEnum, auto
from typing import Any

from orchestrator import boot
from orchestrator.errors import InputError, SweepctlError
from orchestrator.gpu.device import Client, GpuError, GpuInfo, matching, select_each
from orchestrator.gpu.holding import Keeping, KeepReport, keep_here
from orchestrator.gpu.journal import Journal, journalled_uuids
from orchestrator.gpu.reach import with_reach
from orchestrator.gpu.recovery import RestoreReport as RestoreReport
from orchestrator.gpu.recovery import RestoreState as RestoreState
from orchestrator.gpu.recovery import restore_here
from orchestrator.gpu.standing import with_found_lock, with_hold
from orchestrator.gpu.undoing import RESTORE_PATIENCE_S as RESTORE_PATIENCE_S
from orchestrator.paths import Home
from orchestrator.records import Json

TIMEOUT_S = 15.0
START_TIMEOUTS = 4
"""The driver's start gets this many time limits: without persistence mode it takes up to 3 s for each card."""
STRAGGLER_S = 2.5
"""How long the other GPUs get once one has answered. They are asked side by side, and a healthy one needs far less."""


class _Message(StrEnum):
    """What the child tells its parent, one line of JSON each."""

    STARTED = auto()
    GPU = auto()
    CLIENTS = auto()
    UNREACHABLE = auto()
    REPORT = auto()
    ERROR = auto()


class _SilenceError(GpuError):
    """The child said nothing in time."""


@dataclass
class Survey:
    gpus: list[GpuInfo] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)
    """Why a GPU is missing from `gpus`, by the index or UUID that it was asked for by."""
    clients: dict[str, list[Client] | None] = field(default_factory=dict)
    """By UUID. None where they were not asked for, or cannot be read."""
    start_s: float = 0.0
    """How long the driver took to start."""

    def chosen(self, wanted: Sequence[int | str]) -> list[GpuInfo]:
        for one in wanted:
            if str(one) in self.problems:
                raise GpuError(self.problems[str(one)])
        return select_each(self.gpus, wanted)


class _Child:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process = process
        self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                self._lines.put(line)
        self._process.wait()
        self._lines.put(None)

    def receive(self, timeout_s: float) -> tuple[_Message, Any]:
        try:
            line = self._lines.get(timeout=timeout_s)
        except queue.Empty:
            raise _SilenceError(
                f"The NVIDIA driver did not answer within {timeout_s:g} s. Check the kernel log."
            ) from None
        if line is None or not line.endswith(b"\n"):
            status = self._process.wait()
            raise GpuError(f"A call to the NVIDIA driver crashed (status {status}). Check the kernel log.")
        kind, content = json.loads(line)
        if kind == _Message.ERROR:
            raise InputError(content)
        return _Message(kind), content

    def await_start(self, timeout_s: float) -> Any:
        try:
            return self.receive(START_TIMEOUTS * timeout_s)[1]
        except _SilenceError:
            raise GpuError(
                f"The NVIDIA driver did not answer: it was still starting after {START_TIMEOUTS * timeout_s:g} s. "
                "Turn persistence mode on, which keeps it started, or check the kernel log."
            ) from None


@contextlib.contextmanager
def _child(task: str, **arguments: object) -> Iterator[_Child]:
    command = boot.command(__name__, task, json.dumps(arguments))
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, start_new_session=True)
    try:
        yield _Child(process)
    finally:
        process.kill()  # not waited for here: a process stuck in the driver may never go


def full_survey(
    timeout_s: float = TIMEOUT_S, wanted: Sequence[int | str] | None = None, with_clients: bool = False
) -> Survey:
    """The GPUs that answer, and what is wrong with the rest. All the `wanted` ones get the whole time limit."""
    with _child("survey", wanted=None if wanted is None else list(wanted), with_clients=with_clients) as child:
        started = child.await_start(timeout_s)
        found, waiting = Survey(start_s=started["start_s"]), set(started["asked"])
        while waiting:
            hurry = bool(found.gpus) and not started["only_wanted"]
            try:
                kind, content = child.receive(min(timeout_s, STRAGGLER_S) if hurry else timeout_s)
            except _SilenceError:
                if not found.gpus:
                    raise
                break
            if kind == _Message.GPU:
                found.gpus.append(with_hold(GpuInfo.from_json(content["info"])))
                found.clients[found.gpus[-1].uuid] = None
            elif kind == _Message.CLIENTS and content["clients"] is not None:
                found.clients[content["uuid"]] = [Client(*client) for client in content["clients"]]
            elif kind == _Message.UNREACHABLE:
                found.problems[content["asked"]] = content["why"]
            if content["last"]:
                waiting.discard(content["asked"])
    for asked in sorted(waiting):
        if not matching(found.gpus, asked):
            found.problems[asked] = f"The NVIDIA driver did not answer for GPU {asked}. Check the kernel log."
    found.gpus = sorted({gpu.uuid: gpu for gpu in found.gpus}.values(), key=lambda gpu: gpu.index)
    return found


def survey(timeout_s: float = TIMEOUT_S, wanted: Sequence[int | str] | None = None) -> list[GpuInfo]:
    """Every GPU that answers; or the wanted indices and UUIDs, in that order, without a call into the others."""
    found = full_survey(timeout_s, wanted)
    return found.gpus if wanted is None else found.chosen(wanted)


def restore(
    uuid: str, timeout_s: float = TIMEOUT_S, patience_s: float = RESTORE_PATIENCE_S, dead_token: str | None = None
) -> RestoreReport:
    """Undo one GPU's journal. It raises nothing.

    With the token of a holder that has ended, the question is whether that one's changes are gone: the next
    holder's own journal then counts as clean.
    """
    try:
        if uuid not in journalled_uuids():
            return RestoreReport(uuid, RestoreState.CLEAN, "nothing to restore")
        with _child("restore", uuid=uuid, patience_s=patience_s, dead_token=dead_token) as child:
            child.await_start(timeout_s)
            return RestoreReport.from_json(child.receive(timeout_s + patience_s)[1])
    except (SweepctlError, OSError) as error:
        return RestoreReport(uuid, RestoreState.FAILED, f"{uuid} is NOT restored, and its journal is kept: {error}")


def keep(uuids: Sequence[str], return_lock_mhz: Sequence[int] | None, timeout_s: float) -> list[KeepReport]:
    """`holding.keep_here` for each of these GPUs, side by side. It raises nothing."""
    reports: dict[str, KeepReport] = {}
    try:
        with _child("keep", uuids=list(uuids), return_lock_mhz=return_lock_mhz) as child:
            child.await_start(timeout_s)
            for _ in uuids:
                report = KeepReport.from_json(child.receive(timeout_s)[1])
                reports[report.uuid] = report
    except (SweepctlError, OSError) as error:
        reports = {uuid: reports.get(uuid) or KeepReport(uuid, Keeping.FAILED, str(error)) for uuid in uuids}
    return [reports[uuid] for uuid in uuids]


class _Parent:
    """The child's end of the pipe."""

    def __init__(self) -> None:
        self._pipe = os.fdopen(os.dup(1), "w")
        self._lock = threading.Lock()
        os.dup2(2, 1)  # whatever the library prints must not pass for a message

    def send(self, kind: _Message, content: object) -> None:
        with self._lock, contextlib.suppress(BrokenPipeError):
            print(json.dumps([kind, content]), file=self._pipe, flush=True)


def _serve_survey(parent: _Parent, wanted: list[int | str] | None, with_clients: bool) -> None:
    from orchestrator.gpu.nvidia import nvml

    began_s = time.monotonic()
    count = nvml.start()
    start_s = time.monotonic() - began_s
    only_wanted = wanted is not None and all(nvml.can_address(one, count) for one in wanted)
    asked = list(dict.fromkeys(map(str, wanted if wanted is not None and only_wanted else range(count))))
    parent.send(_Message.STARTED, {"asked": asked, "only_wanted": only_wanted, "start_s": start_s})

    def describe(one: str) -> None:
        about = {"asked": one, "last": True}
        try:
            gpu = nvml.open_gpu(one)
            gpu.info = with_reach(Home.find(), gpu.info)
            parent.send(_Message.GPU, about | {"info": asdict(with_found_lock(gpu)), "last": not with_clients})
            if with_clients:
                parent.send(_Message.CLIENTS, about | {"uuid": gpu.info.uuid, "clients": gpu.clients()})
        except GpuError as error:
            parent.send(_Message.UNREACHABLE, about | {"why": str(error)})

    with ThreadPoolExecutor(max(1, len(asked))) as pool:
        list(pool.map(describe, asked))


def _serve_restore(parent: _Parent, uuid: str, patience_s: float, dead_token: str | None) -> None:
    with contextlib.suppress(SweepctlError):  # the restore meets the same error, and reports it
        entry = Journal(uuid).read()
        if entry is not None and entry.needs_gpu:
            from orchestrator.gpu.nvidia import nvml

            nvml.start()
    parent.send(_Message.STARTED, None)
    parent.send(_Message.REPORT, restore_here(uuid, patience_s, dead_token).to_json())


def _serve_keep(parent: _Parent, uuids: list[str], return_lock_mhz: list[int] | None) -> None:
    from orchestrator.gpu.nvidia import nvml

    nvml.start()
    parent.send(_Message.STARTED, None)

    def keep_one(uuid: str) -> None:
        try:
            report = keep_here(nvml.open_gpu(uuid), return_lock_mhz)
        except GpuError as error:
            report = KeepReport(uuid, Keeping.FAILED, str(error))
        parent.send(_Message.REPORT, report.to_json())

    with ThreadPoolExecutor(max(1, len(uuids))) as pool:
        list(pool.map(keep_one, uuids))


def _serve(task: str, arguments: Json) -> None:
    parent = _Parent()
    try:
        if task == "survey":
            _serve_survey(parent, **arguments)
        elif task == "keep":
            _serve_keep(parent, **arguments)
        else:
            _serve_restore(parent, **arguments)
    except (SweepctlError, OSError) as error:
        parent.send(_Message.ERROR, str(error))


def main() -> None:
    _serve(sys.argv[1], json.loads(sys.argv[2]))

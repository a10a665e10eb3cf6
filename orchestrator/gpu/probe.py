"""The driver at arm's length: a child with a time limit, so that a hung or crashing one takes nobody else down."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.children import Child, Link
from orchestrator.errors import InputError, SweepctlError
from orchestrator.gpu.backend import backend_for
from orchestrator.gpu.device import DRIVER_TIMEOUT_S, GpuError, GpuProcess, matching, select_each
from orchestrator.gpu.journal import Journal, journalled_uuids
from orchestrator.gpu.lock_signs import EMPTY_SIGN_S
from orchestrator.gpu.reach import with_reach
from orchestrator.gpu.recovery import KeepReport, KeepState, RestoreReport, RestoreState, keep_here, restore_here
from orchestrator.gpu.standing import with_found_lock, with_hold
from orchestrator.gpu.undoing import RESTORE_RETRY_S
from orchestrator.hardware import GpuInfo
from orchestrator.paths import Home

START_TIMEOUTS = 4
"""The driver's start gets this many time limits: without persistence mode it takes up to 3 s for each card."""
STRAGGLER_S = EMPTY_SIGN_S + 1.5
"""How long the other GPUs get once one has answered. They are asked side by side, and a locked one takes longest."""


class _Started(NamedTuple):
    """The child has started the driver."""

    asked: Sequence[str] = ()
    """The indices or UUIDs that it goes on to describe."""
    only_wanted: bool = False
    start_s: float = 0.0


class _Described(NamedTuple):
    """One GPU. With its clients it comes twice, since listing those can hang where the rest does not."""

    asked: str
    info: GpuInfo | None = None
    clients: list[GpuProcess] | None = None
    problem: str | None = None
    last: bool = True


class _SilenceError(GpuError):
    """The child said nothing in time."""


@dataclass
class Survey:
    gpus: list[GpuInfo] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)
    """Why a GPU is missing from `gpus`, by the index or UUID that it was asked for by."""
    clients: dict[str, list[GpuProcess] | None] = field(default_factory=dict)
    """By UUID. None where they were not asked for, or cannot be read."""
    start_s: float = 0.0
    """How long the driver took to start."""

    def chosen(self, wanted: Sequence[int | str]) -> list[GpuInfo]:
        for one in wanted:
            if str(one) in self.problems:
                raise GpuError(self.problems[str(one)])
        return select_each(self.gpus, wanted)


class _Probe:
    def __init__(self, child: Child) -> None:
        self._child = child

    def receive(self, timeout_s: float) -> Any:
        try:
            message = self._child.receive(timeout_s)
        except EOFError:
            status = self._child.process.wait()
            raise GpuError(f"A call to the NVIDIA driver crashed (status {status})", "Check the kernel log.") from None
        if message is None:
            raise _SilenceError(f"The NVIDIA driver did not answer within {timeout_s:g} s", "Check the kernel log.")
        if isinstance(message, InputError):
            raise message
        return message

    def await_start(self, timeout_s: float) -> _Started:
        try:
            return self.receive(START_TIMEOUTS * timeout_s)
        except _SilenceError:
            raise GpuError(
                f"The NVIDIA driver did not answer: it was still starting after {START_TIMEOUTS * timeout_s:g} s",
                "Turn persistence mode on, which keeps it started, or check the kernel log.",
            ) from None


@contextlib.contextmanager
def _in_child(task: Callable[..., None], *arguments: object) -> Iterator[_Probe]:
    """`task` gets the link to us, and then the arguments."""
    child = Child(__name__)
    try:
        child.post((task, arguments))
        yield _Probe(child)
    finally:
        child.kill()


def full_survey(
    timeout_s: float = DRIVER_TIMEOUT_S, wanted: Sequence[int | str] | None = None, with_clients: bool = False
) -> Survey:
    """The GPUs that answer, and what is wrong with the rest. All the `wanted` ones get the whole time limit."""
    described: dict[str, GpuInfo] = {}
    with _in_child(_serve_survey, None if wanted is None else list(wanted), with_clients) as child:
        started = child.await_start(timeout_s)
        found, waiting = Survey(start_s=started.start_s), set(started.asked)
        while waiting:
            hurry = bool(described) and not started.only_wanted
            try:
                one: _Described = child.receive(min(timeout_s, STRAGGLER_S) if hurry else timeout_s)
            except _SilenceError:
                if not described:
                    raise
                break
            if one.info:
                described[one.info.uuid], found.clients[one.info.uuid] = with_hold(one.info), one.clients
            if one.problem:
                found.problems[one.asked] = one.problem
            if one.last:
                waiting.discard(one.asked)
    found.gpus = sorted(described.values(), key=lambda gpu: gpu.index)
    for asked in sorted(waiting):
        if not matching(found.gpus, asked):
            found.problems[asked] = f"The NVIDIA driver did not answer for GPU {asked}. Check the kernel log."
    return found


def survey(timeout_s: float = DRIVER_TIMEOUT_S, wanted: Sequence[int | str] | None = None) -> list[GpuInfo]:
    """Every GPU that answers; or the wanted indices and UUIDs, in that order, without a call into the others."""
    found = full_survey(timeout_s, wanted)
    return found.gpus if wanted is None else found.chosen(wanted)


def restore(
    uuid: str, timeout_s: float = DRIVER_TIMEOUT_S, retry_s: float = RESTORE_RETRY_S, dead_token: str | None = None
) -> RestoreReport:
    """Undo one GPU's journal. It raises nothing. A write that fails is tried again for `retry_s`.

    With the token of a holder that has ended, the question is whether that one's changes are gone: the next
    holder's own journal then counts as clean.
    """
    try:
        if uuid not in journalled_uuids():
            return RestoreReport(uuid, RestoreState.CLEAN, "nothing to restore")
        with _in_child(_serve_restore, uuid, retry_s, dead_token) as child:
            child.await_start(timeout_s)
            return child.receive(timeout_s + retry_s)
    except (SweepctlError, OSError) as error:
        return RestoreReport(uuid, RestoreState.FAILED, f"{uuid} is NOT restored, and its journal is kept: {error}")


def keep(uuids: Sequence[str], return_lock_mhz: Sequence[int] | None, timeout_s: float) -> list[KeepReport]:
    """`keep_here` for each of these GPUs, side by side. It raises nothing."""
    reports: dict[str, KeepReport] = {}
    try:
        with _in_child(_serve_keep, list(uuids), return_lock_mhz) as child:
            child.await_start(timeout_s)
            for _ in uuids:
                report: KeepReport = child.receive(timeout_s)
                reports[report.uuid] = report
    except (SweepctlError, OSError) as error:
        reports = {uuid: reports.get(uuid) or KeepReport(uuid, KeepState.FAILED, str(error)) for uuid in uuids}
    return [reports[uuid] for uuid in uuids]


def _serve_survey(parent: Link, wanted: list[int | str] | None, with_clients: bool) -> None:
    backend, began_s = backend_for(), time.monotonic()
    asked, only_wanted = backend.start(wanted)
    parent.send(_Started(asked, only_wanted, time.monotonic() - began_s))

    def describe(one: str) -> None:
        try:
            [gpu] = backend.open([one])
            gpu.info = with_reach(Home.find(), gpu.info)
            info = with_found_lock(gpu)
            parent.send(_Described(one, info, last=not with_clients))
            if with_clients:
                parent.send(_Described(one, info, gpu.clients()))
        except GpuError as error:
            parent.send(_Described(one, problem=str(error)))

    with ThreadPoolExecutor(max(1, len(asked))) as pool:
        list(pool.map(describe, asked))


def _serve_restore(parent: Link, uuid: str, retry_s: float, dead_token: str | None) -> None:
    with contextlib.suppress(SweepctlError):  # the restore meets the same error, and reports it
        entry = Journal(uuid).read()
        if entry is not None and entry.needs_gpu:
            backend_for().start()
    parent.send(_Started())
    parent.send(restore_here(uuid, retry_s, dead_token))


def _serve_keep(parent: Link, uuids: list[str], return_lock_mhz: list[int] | None) -> None:
    backend = backend_for()
    backend.start()
    parent.send(_Started())

    def keep_one(uuid: str) -> None:
        try:
            parent.send(keep_here(backend.open([uuid])[0], return_lock_mhz))
        except (GpuError, InputError) as error:
            parent.send(KeepReport(uuid, KeepState.FAILED, str(error)))

    with ThreadPoolExecutor(max(1, len(uuids))) as pool:
        list(pool.map(keep_one, uuids))


def main() -> None:
    parent = Link.to_parent()
    task, arguments = parent.receive()
    try:
        task(parent, *arguments)
    except SweepctlError as error:
        parent.send(InputError(error.cause, error.remedy))
    except OSError as error:
        parent.send(InputError(str(error)))

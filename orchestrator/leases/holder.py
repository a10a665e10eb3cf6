"""The holder: one process that has custody of a lease's GPUs and calls their setters. It runs and ends no job."""

import contextlib
import os
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from orchestrator import processes
from orchestrator.children import Link, any_readable
from orchestrator.errors import InputError, SweepctlError
from orchestrator.gpu import standing
from orchestrator.gpu.backend import backend_for
from orchestrator.gpu.custody import Custody
from orchestrator.gpu.device import Gpu, GpuError, GpuProcess, RefusedError, Writes, works_unlisted
from orchestrator.gpu.journal import BusyError, Journal
from orchestrator.gpu.reach import with_reach
from orchestrator.hardware import GpuInfo
from orchestrator.job.neighbours import Claims, Resident, listing, residents
from orchestrator.knobs import control_named
from orchestrator.leases.events import Cause, Ended, Notice
from orchestrator.leases.holder_messages import (
    WATCHED_LOOK_S,
    Declined,
    HolderBeat,
    HolderOrder,
    Journals,
    Opened,
    Readings,
    Written,
)
from orchestrator.meter.watch import GpuWatch
from orchestrator.paths import Home
from orchestrator.records import Setting, Sum
from orchestrator.units import duration_text

UNSEEN_GRACE_S = 2.0
"""The driver lists a process for a moment after its end, when nobody can say any more whose it was."""
LOOK_S = 0.5
CHECK_S = 2.0
"""How often the setting is read back. That costs up to 2 ms of CPU."""
LONGEST_CHECK_S = 60.0
"""A card that does not follow a setting is given it again less and less often, down to this."""
STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class ForeignProcesses:
    def __init__(self, gpus: Sequence[Gpu], order: HolderOrder) -> None:
        self._gpus, self._order = gpus, order
        self._claims = Claims(order.attach, order.ignore)
        self._welcome: set[GpuProcess] = set()
        self._unseen_since_s: dict[int, float] = {}
        self._in_container = processes.in_container()

    def _family(self) -> set[int]:
        """The borrower's process and all that it has started, under whichever user."""
        with contextlib.suppress(psutil.Error):
            if (pid := self._order.job_pid or self._order.pid) is not None:
                return {one.pid for one in processes.with_descendants(psutil.Process(pid))}
        return set()

    def _is_welcome(self, resident: Resident) -> bool:
        is_harmless = resident.ignored and not resident.may_serve_others(self._order.uid)
        if resident.uid == self._order.uid or is_harmless or self._claims.names(resident.pid):
            return True
        # As in a sweep, only root may slow down what another user draws.
        return (resident.graphics and self._order.privileged) or resident.pid in self._family()

    def _overdue(self, unseen: list[Resident], granted: bool) -> list[Resident]:
        now_s = time.monotonic()
        self._unseen_since_s = {one.pid: self._unseen_since_s.get(one.pid, now_s) for one in unseen}
        if not granted:
            return unseen
        # In a container the driver lists the job under its number outside, which we cannot see.
        if unseen and self._in_container and self._order.privileged and len(unseen) <= len(self._family()):
            return []
        return [one for one in unseen if now_s - self._unseen_since_s[one.pid] > UNSEEN_GRACE_S]

    def _has_hidden_work(self, gpu: Gpu, clients: Sequence[GpuProcess]) -> bool:
        """The borrower's own MPS server accounts for its work, and root's may carry anyone's."""
        own_uids = {self._order.uid} - {0}
        listed = residents(clients, self._order.ignore)
        return all(one.ignored and one.uid not in own_uids for one in listed) and works_unlisted(gpu)

    def look(self, granted: bool) -> str | None:
        """Why the GPUs may not be changed now, if so."""
        lists = [(gpu, gpu.clients()) for gpu in self._gpus]
        present = {client for _, clients in lists for client in clients or ()}
        self._welcome &= present
        others: dict[int, Resident] = {}
        for client in present - self._welcome:
            [resident] = residents([client], self._order.ignore)
            if self._is_welcome(resident):
                self._welcome.add(client)
            else:
                others[client.pid] = resident
        unseen = [resident for resident in others.values() if resident.uid is None]
        excused = set(unseen) - set(self._overdue(unseen, granted))
        for gpu, clients in lists:
            if clients is None and "*" not in self._order.attach:
                return (
                    f"The processes on {gpu.info} cannot be listed, so it may be in use by someone else. "
                    "If it is yours alone, root can add --attach '*'."
                )
            if not granted and "*" not in self._order.attach and self._has_hidden_work(gpu, clients or ()):
                return (
                    f"{gpu.info} is busy with work whose process is not listed here, such as another container's. "
                    "If that is yours, root can add --attach '*'."
                )
            if strangers := {others[one.pid] for one in clients or () if one.pid in others} - excused:
                return f"{gpu.info} is in use by {listing(strangers)}."
        return None


def _is_stopped(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() == psutil.STATUS_STOPPED
    return False


class _OverError(Exception):
    def __init__(self, cause: Cause, reason: str) -> None:
        self.cause, self.reason = cause, reason


class _Lender:
    """The holder's end of the link. It never blocks on a lender that has been stopped."""

    def __init__(self) -> None:
        self.link = Link.to_parent()
        self._signals, wake = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(wake)
        for number in STOPS:
            signal.signal(number, lambda *_: None)

    def hear(self, timeout_s: float | None) -> Any:
        """The next message, or None if there is none in time."""
        try:
            message = self.link.receive(timeout_s, [self._signals])
        except EOFError:
            raise _OverError(Cause.RELEASED, "") from None
        if any_readable([self._signals]):
            raise _OverError(Cause.FAILED, "Its holder was told to stop.")
        return message


class _Holder:
    def __init__(self, order: HolderOrder, gpus: Sequence[Gpu], lender: _Lender) -> None:
        self._order, self._gpus, self._lender = order, gpus, lender
        self._borrower = None if order.pid is None else psutil.Process(order.pid)
        self._trespass = ForeignProcesses(gpus, order)
        self.custodies: list[Custody] = []
        self._setting = Setting()
        self._writes: list[Writes] = []
        self._beneath: list[Writes] = []
        self._meters: list[GpuWatch] = []
        self._granted_s: float | None = None
        self._check_after_s, self._next_check_s = CHECK_S, 0.0
        self._told: set[str] = set()
        self._parent = psutil.Process(os.getppid())

    def _tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._lender.link.post(Notice(text))

    def _beat(self) -> None:
        self._lender.link.offer(HolderBeat())

    def _end_if_shared(self) -> None:
        if reason := self._trespass.look(granted=self._granted_s is not None):
            raise _OverError(Cause.BUSY, reason)

    def _write(self, setting: Setting) -> None:
        self._writes = [custody.apply(setting) for custody in self.custodies]
        self._setting = setting
        self._lender.link.post(Journals([custody.entry for custody in self.custodies]))
        self._next_check_s = time.monotonic() + self._check_after_s

    def take(self, setting: Setting) -> None:
        order = self._order
        for gpu in self._gpus:
            journal = Journal(gpu.info.uuid)
            self.custodies.append(
                Custody(
                    gpu, journal, None, order.mechanism, order.return_lock_mhz, self._beat, self._tell, order.ranged
                )
            )
        self._end_if_shared()
        self._write(setting)
        self._meters = [] if order.is_watched else [GpuWatch(gpu) for gpu in self._gpus]
        for meter in self._meters:
            meter.read(time.monotonic())
        self._granted_s, self._beneath = time.monotonic(), [custody.beneath_setting for custody in self.custodies]
        self._lender.link.post(Written(self._writes))
        if any(custody.is_overruled for custody in self.custodies):
            self._lender.link.post(Notice(self._what_has_moved(), moved=True))

    def _change(self, setting: Setting) -> None:
        self._end_if_shared()
        self._check_after_s = CHECK_S
        try:
            self._write(setting)
        except RefusedError as error:
            self._write(self._setting)
            self._lender.link.post(Declined(str(error)))
        else:
            self._lender.link.post(Written(self._writes))

    def _renew_if_reverted(self) -> None:
        if any(custody.is_disturbed() for custody in self.custodies):
            self._check_after_s = min(LONGEST_CHECK_S, 2 * self._check_after_s)
            self._write(self._setting)
            return
        if self._check_after_s == 2 * CHECK_S:  # it was lost at the last check alone, so setting it again has helped
            self._tell("The setting had reverted, and was set again.")
        self._check_after_s = CHECK_S
        self._next_check_s = time.monotonic() + CHECK_S

    def _follow_other_layers(self) -> None:
        if any(custody.hold_has_changed for custody in self.custodies):
            self._write(self._setting)
        beneath = [custody.beneath_setting for custody in self.custodies]
        if beneath == self._beneath:
            return
        self._beneath, self._check_after_s, self._next_check_s = beneath, CHECK_S, time.monotonic() + CHECK_S
        if self._order.attended:  # its borrower regains it, and starts from the card as it is then
            raise _OverError(Cause.BUSY, self._what_has_moved())
        self._lender.link.post(Notice(self._what_has_moved(), moved=True))

    def _what_has_moved(self) -> str:
        cards = []
        for custody in self.custodies:
            values = [control_named(name).text(value) for name, value in custody.in_force.items()]
            cards.append(f"{custody.gpu.info} is now at {', '.join(values) or 'its own setting'}")
        return f"Because of a hold, or of what someone else has set, {' and '.join(cards)}."

    def _look_around(self) -> None:
        if self._borrower is not None and not processes.alive(self._borrower):
            raise _OverError(Cause.ABANDONED, "The process that had borrowed it has gone.")
        if self._order.attended and self._borrower is not None and _is_stopped(self._borrower):
            raise _OverError(Cause.ABANDONED, "The process that tunes it has been stopped.")
        if self._order.attended and _is_stopped(self._parent):
            raise _OverError(Cause.FAILED, "The process that lends it was stopped, so its setting could not change.")
        assert self._granted_s is not None
        duration_s = self._order.duration_s
        if duration_s is not None and time.monotonic() - self._granted_s >= duration_s:
            raise _OverError(Cause.EXPIRED, f"Its time of {duration_text(duration_s)} is up.")
        self._end_if_shared()
        if time.monotonic() >= self._next_check_s:
            self._renew_if_reverted()
        self._follow_other_layers()
        for meter in self._meters:
            meter.look(time.monotonic())
        self._tell_readings()

    def _tell_readings(self) -> None:
        self._lender.link.offer(Readings([meter.so_far for meter in self._meters] or [Sum() for _ in self._gpus]))

    def keep(self) -> None:
        next_look_s = 0.0
        while True:
            if time.monotonic() >= next_look_s:
                self._look_around()
                next_look_s = time.monotonic() + (WATCHED_LOOK_S if self._order.is_watched else LOOK_S)
            if (setting := self._lender.hear(max(0.0, next_look_s - time.monotonic()))) is not None:
                self._change(setting)

    def give_back(self) -> None:
        """Try each GPU once, then retry those that failed. The lender retries what stays in a journal."""
        for custody in self.custodies:
            with contextlib.suppress(GpuError, OSError):
                custody.restore(retry_s=0.0)
        for meter in self._meters:
            meter.read(time.monotonic())
        self._tell_readings()
        for custody in self.custodies:
            with contextlib.suppress(GpuError, OSError):
                custody.restore()
            with contextlib.suppress(GpuError, OSError):
                custody.release()


def _with_found_locks(gpus: Sequence[Gpu]) -> list[GpuInfo]:
    """A lock takes seconds to confirm. A node has a holder for each card, so one card does without a pool's memory."""
    if len(gpus) == 1:
        return [standing.with_found_lock(gpus[0])]
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(len(gpus)) as pool:
        return list(pool.map(standing.with_found_lock, gpus))


def _hold(lender: _Lender) -> None:
    order: HolderOrder = lender.hear(None)
    gpus = backend_for().open(order.gpus)
    home = Home.at(Path(order.home))
    for gpu in gpus:
        gpu.info = with_reach(home, gpu.info)
    for gpu, info in zip(gpus, _with_found_locks(gpus), strict=True):
        gpu.info = info
    lender.link.post(Opened([standing.with_hold(gpu.info) for gpu in gpus]))
    holder = _Holder(order, gpus, lender)
    try:
        holder.take(lender.hear(None))
        holder.keep()
    finally:
        holder.give_back()
        lender.link.post(Journals([custody.entry for custody in holder.custodies]))


def main() -> None:
    lender = _Lender()
    try:
        _hold(lender)
    except _OverError as over:
        lender.link.post(Ended(over.cause, over.reason))
    except psutil.NoSuchProcess:
        lender.link.post(Ended(Cause.ABANDONED, "The process that had asked for it has gone."))
    except BusyError as error:
        lender.link.post(Ended(Cause.BUSY, f"{error.cause}.", gpu=error.gpu))
    except (InputError, RefusedError) as error:
        lender.link.post(Ended(Cause.INVALID, str(error)))
    except (SweepctlError, OSError) as error:
        lender.link.post(Ended(Cause.FAILED, str(error)))

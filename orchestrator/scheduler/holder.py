"""The holder: one process that has custody of a lease's GPUs and calls their setters. It runs and ends no job."""

import contextlib
import json
import os
import select
import signal
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from orchestrator import processes
from orchestrator.errors import InputError, SweepctlError
from orchestrator.gpu import standing
from orchestrator.gpu.backend import backend_for
from orchestrator.gpu.custody import Custody
from orchestrator.gpu.device import Gpu, GpuError, RefusedError, Writes
from orchestrator.gpu.journal import BusyError, Journal
from orchestrator.gpu.reach import with_reach
from orchestrator.knobs import control_named
from orchestrator.lease.events import Cause
from orchestrator.meter.tally import Accumulator
from orchestrator.paths import Home
from orchestrator.records import Setting
from orchestrator.scheduler.holder_messages import Order, Word, encode
from orchestrator.scheduler.trespass import Trespass
from orchestrator.units import duration_text

LOOK_S = 0.5
CHECK_S = 2.0
"""How often the setting is read back. That costs up to 2 ms of CPU."""
LONGEST_CHECK_S = 60.0
"""A card that does not follow a setting is given it again less and less often, down to this."""
STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class _OverError(Exception):
    def __init__(self, cause: Cause, reason: str) -> None:
        self.cause, self.reason = cause, reason


class _Lender:
    """The holder's end of the pipes. It never blocks on a lender that has been stopped."""

    def __init__(self) -> None:
        self._out = os.dup(1)
        os.dup2(2, 1)  # whatever the library prints must not pass for a message
        self._unread = b""
        self._signals, wake = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(wake)
        for number in STOPS:
            signal.signal(number, lambda *_: None)

    def say(self, word: Word, content: object = None) -> None:
        if select.select([], [self._out], [], 0)[1]:
            with contextlib.suppress(BrokenPipeError):
                os.write(self._out, encode([word, content]))

    def hear(self, timeout_s: float | None) -> Any:
        """The next message, or None if there is none in time."""
        while b"\n" not in self._unread:
            ready = select.select([0, self._signals], [], [], timeout_s)[0]
            if not ready:
                return None
            if self._signals in ready:
                raise _OverError(Cause.FAILED, "Its holder was told to stop.")
            if not (data := os.read(0, 1 << 16)):
                raise _OverError(Cause.RELEASED, "")
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return json.loads(line)


class _Holder:
    def __init__(self, order: Order, gpus: Sequence[Gpu], lender: _Lender) -> None:
        self._order, self._gpus, self._lender = order, gpus, lender
        self._borrower = None if order.pid is None else psutil.Process(order.pid)
        self._trespass = Trespass(gpus, order)
        self.custodies: list[Custody] = []
        self._setting = Setting()
        self._writes: list[Writes] = []
        self._beneath: list[Writes] = []
        self._meters: list[Accumulator] = []
        self._granted_s: float | None = None
        self._check_after_s, self._next_check_s = CHECK_S, 0.0
        self._told: set[str] = set()

    def _tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._lender.say(Word.NOTICE, text)

    def _beat(self) -> None:
        self._lender.say(Word.BEAT)

    def _end_if_shared(self) -> None:
        if reason := self._trespass.look(granted=self._granted_s is not None):
            raise _OverError(Cause.BUSY, reason)

    def _write(self, setting: Setting) -> None:
        self._writes = [custody.apply(setting) for custody in self.custodies]
        self._setting = setting
        self._lender.say(Word.JOURNALS, [asdict(custody.entry) for custody in self.custodies])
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
        self._meters = [Accumulator(gpu) for gpu in self._gpus]
        for meter in self._meters:
            meter.read(time.monotonic())
        self._granted_s, self._beneath = time.monotonic(), [custody.beneath_setting for custody in self.custodies]
        self._lender.say(Word.APPLIED, self._writes)
        if any(custody.is_overruled for custody in self.custodies):
            self._lender.say(Word.MOVED, self._what_has_moved())

    def _change(self, setting: Setting) -> None:
        self._end_if_shared()
        self._check_after_s = CHECK_S
        try:
            self._write(setting)
        except RefusedError as error:
            self._write(self._setting)
            self._lender.say(Word.DECLINED, str(error))
        else:
            self._lender.say(Word.APPLIED, self._writes)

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
        self._lender.say(Word.MOVED, self._what_has_moved())

    def _what_has_moved(self) -> str:
        cards = []
        for custody in self.custodies:
            values = [control_named(name).text(value) for name, value in custody.in_force.items()]
            cards.append(f"{custody.gpu.info} is now at {', '.join(values) or 'its own setting'}")
        return f"Because of a hold, or of what someone else has set, {' and '.join(cards)}."

    def _look_around(self) -> None:
        if self._borrower is not None and not processes.alive(self._borrower):
            raise _OverError(Cause.ABANDONED, "The process that had borrowed it has gone.")
        if self._order.attended and self._borrower is not None and self._borrower.status() == psutil.STATUS_STOPPED:
            raise _OverError(Cause.ABANDONED, "The process that tunes it has been stopped.")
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
        self._lender.say(Word.READINGS, [asdict(meter.so_far) for meter in self._meters])

    def keep(self) -> None:
        next_look_s = 0.0
        while True:
            if time.monotonic() >= next_look_s:
                self._look_around()
                next_look_s = time.monotonic() + LOOK_S
            if (setting := self._lender.hear(max(0.0, next_look_s - time.monotonic()))) is not None:
                self._change(Setting.of(setting))

    def give_back(self) -> None:
        """Every GPU gets one attempt before any gets patience. What stays in a journal is the lender's to retry."""
        for custody in self.custodies:
            with contextlib.suppress(GpuError, OSError):
                custody.restore(patience_s=0.0)
        for meter in self._meters:
            meter.read(time.monotonic())
        self._tell_readings()
        for custody in self.custodies:
            with contextlib.suppress(GpuError, OSError):
                custody.restore()
            with contextlib.suppress(GpuError, OSError):
                custody.release()


def _hold(lender: _Lender) -> None:
    order = Order(**lender.hear(None))
    gpus = backend_for().open(order.gpus)
    home = Home.at(Path(order.home))
    for gpu in gpus:
        gpu.info = with_reach(home, gpu.info)
        gpu.info = standing.with_found_lock(gpu)
    lender.say(Word.OPENED, [asdict(standing.with_hold(gpu.info)) for gpu in gpus])
    holder = _Holder(order, gpus, lender)
    try:
        holder.take(Setting.of(lender.hear(None)))
        holder.keep()
    finally:
        holder.give_back()
        lender.say(Word.JOURNALS, [asdict(custody.entry) for custody in holder.custodies])


def main() -> None:
    lender = _Lender()
    try:
        _hold(lender)
    except _OverError as over:
        lender.say(Word.ENDED, [over.cause, over.reason])
    except psutil.NoSuchProcess:
        lender.say(Word.ENDED, [Cause.ABANDONED, "The process that had asked for it has gone."])
    except BusyError as error:
        lender.say(Word.ENDED, [Cause.BUSY, f"{str(error).partition(';')[0]}."])
    except (InputError, RefusedError) as error:
        lender.say(Word.ENDED, [Cause.INVALID, str(error)])
    except (SweepctlError, OSError) as error:
        lender.say(Word.ENDED, [Cause.FAILED, str(error)])

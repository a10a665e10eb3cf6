"""Custody of a GPU: every change is journalled before it is made, and undone from the journal."""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Sequence

from orchestrator.gpu import standing
from orchestrator.gpu.device import Controls, Gpu, GpuError, RefusedError, Throttle, UnsupportedError, Value, Writes
from orchestrator.gpu.journal import Entry, Journal, boot_id, is_token
from orchestrator.gpu.writes import avoided_by, undo_for, writes_for
from orchestrator.knobs import APPLICATION_CLOCKS, LOCKS, POWER_LIMIT, UNKNOWN, control_named
from orchestrator.processes import end_marked
from orchestrator.records import Setting

RESTORE_PATIENCE_S = 10.0
LOCK_PATIENCE_S = 0.5
_RETRY_S = 0.25


class RestoreError(GpuError):
    """The GPU is still changed, and its journal stays."""


def _nothing(*_: object) -> None:
    pass


def undo_one(gpu: Gpu, name: str, value: Value | None) -> None:
    control = control_named(name)
    wanted = control.default(gpu.info) if value is None else value
    try:
        gpu.write(name, value)
    except UnsupportedError:
        # A crash can come between journalling a write and learning that the card refuses it.
        if control.readable and (wanted is None or gpu.controls().values.get(name) != wanted):
            raise
    # Drivers that deprecate a control can answer with success and do nothing.
    if control.readable and wanted is not None and gpu.controls().values.get(name, wanted) != wanted:
        raise GpuError(f"{gpu.info}: the {control.label} did not return to {control.text(wanted)}")


def _undo_all(gpu: Gpu, entry: Entry, save: Callable[[], None], patience_s: float, tick: Callable[[], None]) -> None:
    """Undo every control in the entry, striking each as it succeeds. One failure does not hold up the others."""
    deadline_s = time.monotonic() + patience_s
    while True:
        failures = []
        for name in reversed(list(entry.undo)):
            try:
                undo_one(gpu, name, entry.undo[name])
            except GpuError as error:
                failures.append(str(error))
            else:
                del entry.undo[name]
                with contextlib.suppress(OSError):  # a stale journal only repeats a harmless reset
                    save()
        if not failures:
            return
        if time.monotonic() >= deadline_s or gpu.info.refusal:
            raise RestoreError(
                f"{gpu.info} is NOT restored: {'; '.join(failures)}. Its journal is kept; "
                "run `sweepctl restore` as root once the cause is mended."
            )
        tick()
        time.sleep(_RETRY_S)


def _changed_by_others(gpu: Gpu, found: Writes, entry: Entry) -> Writes:
    """The present values of the controls that have moved although the holder did not write them."""
    now = gpu.controls().values
    return {name: now[name] for name, was in found.items() if name not in entry.undo and now.get(name, was) != was}


def recover(gpu: Gpu, journal: Journal, patience_s: float, tick: Callable[[], None] = _nothing) -> bool:
    """Undo what an earlier holder left, under the lock. Returns whether a setting had to be put back."""
    if journal.left_by_root():
        raise RestoreError(f"{gpu.info} was left changed by a sweep of root's. Run `sudo sweepctl restore`.")
    entry = journal.read()
    if entry is None:
        return False
    if entry.becomes is not None and entry.becomes == standing.read(journal.uuid).id:
        journal.remove()
        return False
    changed = entry.has_changes

    def save() -> None:
        journal.write(entry)

    try:
        if changed:
            _undo_all(gpu, entry, save, patience_s, tick)
    finally:
        if entry.token is not None:
            end_marked(entry.token)
    # Only now that its job is gone can nothing change the other controls again.
    if entry.needs_gpu and (moved := _changed_by_others(gpu, entry.found, entry)):
        entry.undo = undo_for(gpu.info, moved, found=entry.found)
        _undo_all(gpu, entry, save, patience_s, tick)
        changed = True
    journal.remove()
    return changed


class Custody:
    """The right to change one GPU. A simulated GPU has no journal.

    Processes marked with `token` are ended if the holder dies; with None, none are. `report` is told, once each,
    of changes that the holder did not make. A hold is what the GPU is found at and returns to, and its cap is the
    highest that may be set.
    """

    def __init__(
        self,
        gpu: Gpu,
        journal: Journal | None,
        token: str | None,
        mechanism: str = "auto",
        return_lock_mhz: Sequence[int] | None = None,
        tick: Callable[[], None] = _nothing,
        report: Callable[[str], None] = _nothing,
    ) -> None:
        if journal is not None and token is not None and not is_token(token):
            raise ValueError(f"{token!r} is no token: it could match other people's processes")
        self.gpu = gpu
        self._journal = journal
        self._tick = tick
        self._report = report
        self._reported: set[str] = set()
        self._entry = Entry(boot_id(), token, pid=os.getpid())
        self._avoided = avoided_by(mechanism)
        self._may_write = gpu.info.refusal is None
        self._may_fall_back = mechanism == "auto"
        self._return_lock_mhz = return_lock_mhz
        self.standing = standing.Standing()
        if journal is not None:
            journal.lock(LOCK_PATIENCE_S)
        try:
            if journal is not None:
                recover(gpu, journal, RESTORE_PATIENCE_S, tick)
                self.standing = standing.read(journal.uuid)
            self.renewed = self._renew_hold()
            """What the card had lost of its hold, and has been given again."""
            self.found: Controls = gpu.controls()
            self._clock_was_held = self._clock_is_held()
            self._save()
        except BaseException:
            if journal is not None:
                journal.unlock()
            raise

    def apply(self, setting: Setting) -> Writes:
        """Leave the GPU under exactly this setting. Every control is written each time, since settings can revert."""
        self._check_ceiling(setting)
        writes = writes_for(self.gpu.info, setting, self._avoided)
        ours = {*writes, *self._entry.undo}
        if self._journal is not None:
            self._journal.renew(self._entry)
        self._look_for_lock()
        self._look_at_modes()
        for name in [name for name in self._entry.undo if name not in writes]:
            undo_one(self.gpu, name, self._entry.undo[name])
            del self._entry.undo[name]
            self._save()
        self._put_back_others()
        self._renew_hold(leaving=ours)
        for name, value in writes.items():
            try:
                self._write(name, value)
            except UnsupportedError:
                control = control_named(name)
                if not (self._may_fall_back and control in LOCKS and APPLICATION_CLOCKS.available(self.gpu.info)):
                    raise
                self._avoided |= {control}
                return self.apply(setting)
        return writes

    def restore(self, patience_s: float = RESTORE_PATIENCE_S) -> None:
        _undo_all(self.gpu, self._entry, self._save, patience_s, self._tick)
        try:
            self._put_back_others()
        except GpuError:
            # What is on record gets the usual retries. A GPU that cannot even be read has nothing of ours on it.
            _undo_all(self.gpu, self._entry, self._save, patience_s, self._tick)

    def release(self) -> None:
        """Give the GPU up, once its workloads are gone. The journal stays if anything is left to undo."""
        try:
            if not self._entry.undo:
                with contextlib.suppress(GpuError):
                    self._put_back_others()  # a job's teardown comes after the restore
                    self._look_for_lock()
                    self._look_at_modes()
            self.forget_journal()
        finally:
            if self._journal is not None:
                self._journal.unlock()

    def forget_journal(self) -> None:
        if self._journal is not None and not self._entry.undo:
            self._journal.remove()

    def _check_ceiling(self, setting: Setting) -> None:
        if refusal := standing.ceiling_refusal(self.gpu.info, self.standing.ceiling_w, setting.value(POWER_LIMIT)):
            raise RefusedError(refusal)

    def _renew_hold(self, leaving: Collection[str] = ()) -> Writes:
        """Set again what the card has lost of its hold. The standing record covers these writes, so none is undone."""
        held = {name: value for name, value in self.standing.writes.items() if name not in leaving}
        if not (held and self._may_write and standing.is_ours(self.gpu.info.uuid)):
            return {}
        lost = standing.reverted(self.gpu, held)
        try:
            for name, value in lost.items():
                undo_one(self.gpu, name, value)
        except GpuError as error:
            self._tell(f"{self.gpu.info} has lost its hold of {self.standing.setting}, and it cannot be set: {error}")
            return {}
        return lost

    def _save(self) -> None:
        if self._journal is not None:
            self._journal.write(self._entry)

    def _way_back(self, name: str) -> Value | None:
        if name in self.standing.writes:
            return self.standing.writes[name]
        value = undo_for(self.gpu.info, [name], self._return_lock_mhz, self.found.values)[name]
        if value is not None and UNKNOWN in value:
            label = control_named(name).label
            raise RefusedError(f"{self.gpu.info}: the {label} cannot be read, so it could not be put back.")
        return value

    def _write(self, name: str, value: Value) -> None:
        if name in self._entry.undo:
            self.gpu.write(name, value)
            return
        found_before = self._entry.found
        self._entry.undo[name] = self._way_back(name)
        self._entry.found = self.found.values
        try:
            self._save()
            self.gpu.write(name, value)
        except (RefusedError, OSError):
            del self._entry.undo[name]
            self._entry.found = found_before
            with contextlib.suppress(OSError):
                self._save()
            raise

    def _tell(self, text: str) -> None:
        if text not in self._reported:
            self._reported.add(text)
            self._report(text)

    def _put_back_others(self) -> None:
        """Undo what was seen to change under our custody, by the job or anyone else, if we have the right to."""
        for name, value in _changed_by_others(self.gpu, self.found.values, self._entry).items():
            control = control_named(name)
            change = (
                f"{self.gpu.info}: the job, or someone else, changed the {control.label} "
                f"from {control.text(self.found.values[name])} to {control.text(value)}."
            )
            if self._may_write and self._put_back(name):
                self._tell(f"{change} It was put back.")
            else:
                self._tell(f"{change} It is left so, because this process may not change settings.")

    def _put_back(self, name: str) -> bool:
        """False if the driver refuses, which leaves the GPU no worse for our having been here."""
        self._entry.undo[name] = self._way_back(name)
        with contextlib.suppress(OSError):  # the write only moves towards what was found
            self._save()
        try:
            undo_one(self.gpu, name, self._entry.undo[name])
        except RefusedError:
            self._may_write = False
        del self._entry.undo[name]
        with contextlib.suppress(OSError):
            self._save()
        return self._may_write

    def _look_at_modes(self) -> None:
        found = self.found.modes
        for name, now in self.gpu.controls().modes.items():
            if found.get(name, now) != now:
                self._tell(
                    f"{self.gpu.info}: the job, or someone else, changed the {name} from {found[name]} to {now}. "
                    "It is left so, because sweepctl sets no mode."
                )

    def _clock_is_held(self) -> bool:
        return Throttle.CLOCK_SETTING in self.gpu.state().throttle

    def _look_for_lock(self) -> None:
        """A lock cannot be read, but the driver says when some setting holds the clock. That is only reported."""
        written = {*self._entry.undo, *self.standing.writes}
        ours = any(control.name in written for control in (*LOCKS, APPLICATION_CLOCKS))
        if ours or self._clock_was_held or self._return_lock_mhz is not None or not self._clock_is_held():
            return
        if self.gpu.controls().values.get(APPLICATION_CLOCKS.name) == APPLICATION_CLOCKS.default(self.gpu.info):
            self._tell(
                f"{self.gpu.info}: the job, or someone else, seems to have locked the clock. A lock cannot be read "
                "back, so it is left as it is, and may hold down other runs. docs/cards.md says how to clear it."
            )

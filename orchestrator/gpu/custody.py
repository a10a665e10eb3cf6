"""Custody of a GPU: every change is journalled before it is made, and undone from the journal."""

import contextlib
import os
from collections.abc import Callable, Collection, Sequence

from orchestrator.gpu import standing
from orchestrator.gpu.device import Controls, Gpu, GpuError, RefusedError, UnsupportedError, Writes
from orchestrator.gpu.journal import Entry, Journal, boot_id, is_token, readable_values
from orchestrator.gpu.lock_signs import SLOWING, is_off_lock, lock_seen
from orchestrator.gpu.standing import HeldSetting, Wanted
from orchestrator.gpu.undoing import RESTORE_RETRY_S, Changes, recover, undo_one
from orchestrator.gpu.writes import avoided_by, differ, writes_for
from orchestrator.knobs import APPLICATION_CLOCKS, GRAPHICS_LOCK, LIMIT, LOCKS, UNKNOWN, Control, Value, control_named
from orchestrator.records import Setting

LOCK_TIMEOUT_S = 0.5


def _nothing(*_: object) -> None:
    pass


class Custody:
    """The right to change one GPU. A simulated GPU has no journal.

    Processes marked with `token` are ended if the holder dies; with None, none are. `report` is told, once each,
    of changes that the holder did not make. With `ranged`, a clock is a ceiling under which the card may idle.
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
        ranged: bool = False,
    ) -> None:
        if journal is not None and token is not None and not is_token(token):
            raise ValueError(f"{token!r} is no token: it could match other people's processes")
        self.gpu = gpu
        self._journal, self._token, self._tick, self._report = journal, token, tick, report
        self._mechanism, self._ranged = mechanism, ranged
        self._return_lock = None if return_lock_mhz is None else tuple(return_lock_mhz)
        self._reported: set[str] = set()
        self._unsupported: set[Control] = set()
        self._may_write = gpu.info.refusal is None
        self._leased: Writes = {}
        self._locked_at_mhz: set[int] = set()
        self._has_locked = False
        self._wanted: Wanted | None = None
        """The hold that was last looked at, whether or not it could be set."""
        self.hold_failure: str | None = None
        if journal is not None:
            journal.lock(LOCK_TIMEOUT_S)
        try:
            self._take()
        except BaseException:
            if journal is not None:
                journal.unlock()
            raise

    def _take(self) -> None:
        gpu, stands = self.gpu, HeldSetting()
        if self._journal is not None:
            recover(gpu, self._journal, RESTORE_RETRY_S, self._tick)
            stands = standing.read(gpu.info.uuid)
        self.found: Controls = gpu.controls()
        self._entry = Entry(boot_id(), self._token, pid=os.getpid(), outside=dict(stands.outside), ranged=self._ranged)
        self._changes = Changes(gpu, self._entry, self._journal, stands)
        self._beneath = self.found.values | readable_values(gpu.info, stands.undo)
        if limit := (self.found.values | stands.in_force(gpu.info)).get(LIMIT.name):
            self._entry.limits_mw = [*limit]
        if gpu.info.found_lock_mhz and self._return_lock is None:
            self._entry.outside.setdefault(GRAPHICS_LOCK.name, tuple(gpu.info.found_lock_mhz))
        self._look_at_others()
        self._follow_hold()
        self.renewed = self._renew_hold()
        """What the card had lost of its hold, and has been given again."""
        self.found = gpu.controls()
        self._outside_at_first = dict(self._entry.outside)
        self._changes.save()

    @property
    def entry(self) -> Entry:
        return self._entry

    @property
    def hold_has_changed(self) -> bool:
        return self._journal is not None and standing.wanted(self.gpu.info.uuid) != self._wanted

    @property
    def in_force(self) -> Writes:
        """What the hold and the setting come to."""
        targets = self._changes.targets(self._leased)
        return {name: targets[name] or value for name, value in (self._changes.stands.writes | self._leased).items()}

    @property
    def is_overruled(self) -> bool:
        """Whether a hold, or someone else, keeps the card lower than the setting asks."""
        return any(differ(name, self.in_force[name], value) for name, value in self._leased.items())

    @property
    def beneath_setting(self) -> Writes:
        """What the card is kept at, by holds and by others, apart from the setting."""
        return self._entry.outside | self._changes.stands.in_force(self.gpu.info)

    def baseline_has_moved(self) -> bool:
        """Whether someone else has set a limit or a lock since custody began."""
        self._look_at_others()
        return self._entry.outside != self._outside_at_first

    def is_disturbed(self) -> bool:
        """Whether the setting must be applied again, because the card has lost it or someone has set another."""
        self._changes.renew()
        return self._look_at_others() or bool(standing.reverted(self.gpu, self.in_force))

    def apply(self, setting: Setting) -> Writes:
        """Leave the GPU under this setting, as far as the other layers allow, and return the writes that it asks for.

        Every control is written each time, since settings can revert.
        """
        avoided = avoided_by(self._mechanism) | self._unsupported
        leased = writes_for(self.gpu.info, setting, avoided, self._ranged)
        touched = {*leased, *self._entry.undo}
        self._changes.renew()
        self._look_at_others()
        self._look_at_modes()
        self._leased = {name: value for name, value in self._leased.items() if name in leased}
        self._follow_hold()
        self._changes.undo([name for name in self._entry.undo if name not in leased])
        self._put_back_others()
        self._renew_hold(leaving=touched)
        if not self._put(leased, self._changes.stands, leased, may_fall_back=self._mechanism == "auto"):
            return self.apply(setting)
        self._leased = leased
        return leased

    def restore(self, retry_s: float = RESTORE_RETRY_S) -> None:
        self._leased = {}
        with contextlib.suppress(GpuError, OSError):  # nothing may keep the journal from being undone
            self._look_at_others()
            self._follow_hold()
        self._changes.undo_all(retry_s, self._tick)
        try:
            self._put_back_others()
        except GpuError:
            # What is on record gets the usual retries. A GPU that cannot even be read has nothing of ours on it.
            self._changes.undo_all(retry_s, self._tick)

    def release(self) -> None:
        """Give the GPU up, once its workloads are gone. The journal stays if anything is left to undo."""
        try:
            if not self._entry.undo:
                with contextlib.suppress(GpuError, OSError):
                    self._look_at_others()  # a job's teardown comes after the restore
                    self._put_back_others()
                    self._look_at_modes()
            if self._journal is not None and not self._entry.undo:
                self._journal.remove()
        finally:
            if self._journal is not None:
                self._journal.unlock()

    def _tell(self, text: str) -> None:
        if text not in self._reported:
            self._reported.add(text)
            self._report(text)

    def _way_back(self, name: str) -> Value | None:
        control, stands = control_named(name), self._changes.stands
        if name in stands.undo:
            return stands.undo[name]
        value = control.way_back(self.gpu.info, self._beneath.get(name), self._return_lock)
        if value is not None and UNKNOWN in value:
            raise RefusedError(f"{self.gpu.info}: the {control.label} cannot be read, so it could not be put back.")
        return value

    def _write(self, name: str, stands: HeldSetting, leased: Writes) -> None:
        """Bring one control to what these layers make of it."""
        entry, found_before, is_first = self._entry, self._entry.found, name not in self._entry.undo
        if is_first:
            entry.undo[name], entry.found = self._way_back(name), self._beneath
        value = self._changes.targets(leased, stands)[name]
        if name == GRAPHICS_LOCK.name and value is not None:
            self._locked_at_mhz.add(value[1])
            self._has_locked = True
        try:
            if is_first:
                self._changes.save()
            with self._changes.writing(name, value):
                if name in leased or name in stands.writes:
                    self.gpu.write(name, value)
                else:
                    undo_one(self.gpu, name, value)
        except (RefusedError, OSError):
            if is_first:
                del entry.undo[name]
                entry.found = found_before
                with contextlib.suppress(OSError):
                    self._changes.save()
            raise

    def _put(self, names: Collection[str], stands: HeldSetting, leased: Writes, may_fall_back: bool) -> bool:
        """False if the card turns out to lack a lock, so that the application clocks must do."""
        for name in names:
            try:
                self._write(name, stands, leased)
            except UnsupportedError:
                control = control_named(name)
                is_wanted_lock = control in LOCKS and (name in leased or name in stands.writes)
                if not (may_fall_back and is_wanted_lock and APPLICATION_CLOCKS.available(self.gpu.info)):
                    raise
                self._unsupported.add(control)
                return False
        return True

    def _follow_hold(self) -> None:
        """Make the hold that is wanted stand: all of it, or after any failure or kill none of it."""
        if not self.hold_has_changed:
            return
        uuid, old = self.gpu.info.uuid, self._changes.stands
        self._wanted, self.hold_failure = standing.wanted(uuid), None
        if self._wanted is None or self._wanted.setting == old.setting or not standing.is_ours(uuid):
            return
        try:
            self._make_stand(self._wanted, old)
        except GpuError as error:
            self.hold_failure = str(error)
            self._tell(f"{self.gpu.info} is to be held at {self._wanted.setting}, and that cannot be set: {error}")
            self._changes.undo([name for name in self._entry.undo if name not in self._leased])

    def _make_stand(self, wanted: Wanted, old: HeldSetting) -> None:
        info = self.gpu.info
        if info.refusal:
            raise RefusedError(f"{info}: {info.refusal}.")
        # Application clocks are set as a pair, and the half that is not asked for must not come from the old hold.
        held = writes_for(standing.beneath_hold(info), wanted.setting, self._unsupported, ranged=True)
        new = HeldSetting(wanted.source, wanted.setting, held, {name: self._way_back(name) for name in held})
        if not self._put([*held, *(name for name in old.writes if name not in held)], new, self._leased, True):
            return self._make_stand(wanted, old)
        targets, now = self._changes.targets(self._leased, new), self.gpu.controls().values
        for name in held:
            if (target := targets[name]) and differ(name, now.get(name), target):
                control = control_named(name)
                raise GpuError(f"{info}: the driver accepted {control.text(target)} as the {control.label}, "
                               f"but it reads {control.text(now[name])}")  # fmt: skip
        self._changes.let_stand(new)
        for name in {*held, *old.writes} - {*self._leased}:
            del self._entry.undo[name]
        self._changes.save()
        return None

    def _renew_hold(self, leaving: Collection[str] = ()) -> Writes:
        """Set again what the card has lost of its hold. The standing record covers these writes, so none is undone."""
        stands = self._changes.stands
        held = {name: value for name, value in stands.in_force(self.gpu.info).items() if name not in leaving}
        if not (held and self._may_write and standing.is_ours(self.gpu.info.uuid)):
            return {}
        lost = standing.reverted(self.gpu, held)
        try:
            for name, value in lost.items():
                with self._changes.writing(name, value):
                    undo_one(self.gpu, name, value)
        except GpuError as error:
            self.hold_failure = f"{self.gpu.info} has lost its hold of {stands.setting}, and it cannot be set: {error}"
            self._tell(self.hold_failure)
            return {}
        return lost

    def _look_at_others(self) -> bool:
        """Take note of a limit or a lock that someone else has set. True if that is news."""
        outside, info = self._entry.outside, self.gpu.info
        before = dict(outside)
        self._changes.look_at_limit(self._beneath)
        if self._journal is not None and self._return_lock is None:
            self._look_for_lock()
        if outside == before:
            return False
        self._changes.keep_outside()
        for name in outside:
            if outside[name] != before.get(name):
                control = control_named(name)
                verb = "has" if control.readable else "seems to have"
                self._tell(
                    f"{info}: the job, or someone else, {verb} set the {control.label} to "
                    f"{control.text(outside[name])}. Nothing is set above that, and it is there afterwards."
                )
        return True

    def _look_for_lock(self) -> None:
        outside, name = self._entry.outside, GRAPHICS_LOCK.name
        if name in outside:
            state = self.gpu.state()
            # A lock of ours, even one that has just been lifted, can keep the card below theirs.
            slowed = bool(state.throttle & SLOWING or self._has_locked or name in self._changes.stands.writes)
            if is_off_lock(state.graphics_mhz, outside[name], slowed):
                del outside[name]
        for writes in (self._changes.stands.writes, outside):
            self._locked_at_mhz.update(writes.get(name, ())[1:])
        if lock := lock_seen(self.gpu, self._locked_at_mhz, self._tick):
            outside[name] = lock

    def _put_back_others(self) -> None:
        """Undo what has changed under our custody and is no layer of the card's, if we have the right to."""
        for name, (was, now) in self._changes.moved(self._beneath).items():
            control = control_named(name)
            change = (
                f"{self.gpu.info}: the job, or someone else, changed the {control.label} "
                f"from {control.text(was)} to {control.text(now)}."
            )
            if self._may_write and self._put_back(name):
                self._tell(f"{change} It was put back.")
            else:
                self._tell(f"{change} It is left so, because this process may not change settings.")

    def _put_back(self, name: str) -> bool:
        """False if the driver refuses, which leaves the GPU no worse for our having been here."""
        self._entry.undo[name] = self._way_back(name)
        with contextlib.suppress(OSError):  # the write only moves towards what was found
            self._changes.save()
        try:
            self._changes.undo([name])
        except RefusedError:
            self._may_write = False
            self._changes.strike(name)
        return self._may_write

    def _look_at_modes(self) -> None:
        found = self.found.modes
        for name, now in self.gpu.controls().modes.items():
            if found.get(name, now) != now:
                self._tell(
                    f"{self.gpu.info}: the job, or someone else, changed the {name} from {found[name]} to {now}. "
                    "It is left so, because sweepctl sets no mode."
                )

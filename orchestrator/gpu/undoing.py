"""The changes on a GPU's record, and the way back from them: the same for a living holder and after a dead one."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from orchestrator.gpu import standing
from orchestrator.gpu.device import Gpu, GpuError, UnsupportedError, Writes
from orchestrator.gpu.journal import Entry, Journal
from orchestrator.gpu.layers import AsFound, effective
from orchestrator.gpu.lock_signs import fixed_lock_seen
from orchestrator.gpu.standing import HeldSetting
from orchestrator.gpu.writes import Undo, differ, undo_for
from orchestrator.knobs import GRAPHICS_LOCK, LIMIT, Value, control_named
from orchestrator.processes import end_marked

RESTORE_RETRY_S = 10.0
_RETRY_S = 0.25


class RestoreError(GpuError):
    """The GPU is still changed, and its journal stays."""


def undo_one(gpu: Gpu, name: str, value: Value | None) -> None:
    control = control_named(name)
    wanted = control.default(gpu.info) if value is None else value
    try:
        gpu.write(name, value)
    except UnsupportedError:
        # A crash can come between journalling a write and learning that the card refuses it.
        if control.readable and (wanted is None or gpu.controls().values.get(name) != wanted):
            raise
    except GpuError:
        # A card that fails every write never left its value. A reset does more than the value shows.
        if not control.readable or value is None or gpu.controls().values.get(name) != value:
            raise
    # Drivers that deprecate a control can answer with success and do nothing.
    if control.readable and wanted is not None and differ(name, gpu.controls().values.get(name), wanted):
        raise GpuError(f"{gpu.info}: the {control.label} did not return to {control.text(wanted)}")


class Changes:
    """A journal's entry and the hold beneath it, for whoever has the GPU's lock."""

    def __init__(self, gpu: Gpu, entry: Entry, journal: Journal | None, stands: HeldSetting) -> None:
        self._gpu, self._entry, self._journal = gpu, entry, journal
        self.stands = stands

    def save(self) -> None:
        if self._journal is not None:
            self._journal.write(self._entry)

    def renew(self) -> None:
        if self._journal is not None:
            self._journal.renew(self._entry)

    def targets(self, leased: Writes, stands: HeldSetting | None = None) -> Undo:
        found = AsFound(self._entry.undo, self._entry.outside)
        return effective(self._gpu.info, found, (stands or self.stands).writes, leased)

    def let_stand(self, stands: HeldSetting) -> None:
        outside = {name: value for name, value in self._entry.outside.items() if name in stands.writes}
        stands = replace(stands, outside=outside) if stands.writes else HeldSetting()
        standing.write(self._gpu.info.uuid, stands)
        self.stands = stands

    def keep_outside(self) -> None:
        """Put what others have set on record. A full disk must not keep the card from following it."""
        with contextlib.suppress(OSError):
            self.save()
            if self.stands.writes and standing.is_ours(self._gpu.info.uuid):
                self.let_stand(self.stands)

    @contextlib.contextmanager
    def writing(self, name: str, value: Value | None) -> Iterator[None]:
        """Keep account of the limits that are ours, so that after a kill at any moment another's can be told."""
        limits_mw = self._entry.limits_mw
        if name != LIMIT.name or value is None or limits_mw in ([], [*value]):
            yield
            return
        limits_mw.extend(value)
        with contextlib.suppress(OSError):
            self.save()
        yield
        if not differ(name, self._gpu.controls().values.get(name), value):
            self._entry.limits_mw = [*value]
            with contextlib.suppress(OSError):
                self.save()

    def look_at_limit(self, found: Writes) -> None:
        """A limit that is none of ours becomes the card's own.

        The factory's limit does not, since that is what a driver reload leaves, nor one that a sweep's job has raised.
        """
        entry, name = self._entry, LIMIT.name
        seen = self._gpu.controls().values.get(name)
        if seen is None or not entry.limits_mw or any(not differ(name, seen, (ours,)) for ours in entry.limits_mw):
            return
        own = entry.undo.get(name) or found.get(name) or seen
        is_accident = entry.token is not None or seen[0] / 1000 == self._gpu.info.default_limit_w
        entry.limits_mw = [*seen]
        if seen == own or (seen > own and is_accident):
            entry.outside.pop(name, None)
        else:
            entry.outside[name] = seen

    def moved(self, found: Writes) -> dict[str, tuple[Value, Value]]:
        """For each control under no layer of ours that is not as it should be, that value and the present one."""
        now, ours = self._gpu.controls().values, {*self._entry.undo, *self.stands.writes}
        due = effective(self._gpu.info, AsFound(dict(found), self._entry.outside), {}, {})
        return {
            name: (was, now[name])
            for name in found
            if name not in ours and (was := due[name]) and differ(name, now.get(name), was)
        }

    def strike(self, name: str) -> None:
        del self._entry.undo[name]
        with contextlib.suppress(OSError):  # a stale journal only repeats a harmless reset
            self.save()

    def undo(self, names: Iterable[str]) -> None:
        """Take the uppermost layer off these controls."""
        for name in names:
            value = self.targets({})[name]
            with self.writing(name, value):
                undo_one(self._gpu, name, value)
            self.strike(name)

    def undo_all(self, retry_s: float, tick: Callable[[], None]) -> None:
        """One failure does not hold up the others."""
        deadline_s, info = time.monotonic() + retry_s, self._gpu.info
        while True:
            failures = []
            for name in reversed(list(self._entry.undo)):
                try:
                    self.undo([name])
                except GpuError as error:
                    failures.append(str(error))
            if not failures:
                return
            if time.monotonic() >= deadline_s or info.refusal:
                raise RestoreError(
                    f"{info} is NOT restored: {'; '.join(failures)}. Its journal is kept; "
                    "run `sweepctl restore` as root once the cause is mended."
                )
            tick()
            time.sleep(_RETRY_S)


def recover(gpu: Gpu, journal: Journal, retry_s: float, tick: Callable[[], None] = lambda: None) -> bool:
    """Undo what an earlier holder left, under the lock. Returns whether a setting had to be put back."""
    if journal.left_by_root():
        raise RestoreError(f"{gpu.info} was left changed by a sweep of root's. Run `sudo sweepctl restore`.")
    entry = journal.read()
    if entry is None:
        return False
    changed = entry.has_changes
    changes = Changes(gpu, entry, journal, standing.read_quietly(journal.uuid))

    def undo_all() -> None:
        with contextlib.suppress(GpuError):  # undoing meets the same error, and reports it
            changes.look_at_limit(entry.found)
            if entry.ranged and GRAPHICS_LOCK.name in entry.undo and (lock := fixed_lock_seen(gpu, tick)):
                entry.outside[GRAPHICS_LOCK.name] = lock
        changes.keep_outside()
        changes.undo_all(retry_s, tick)

    try:
        if changed:
            undo_all()
    finally:
        if entry.token is not None:
            end_marked(entry.token)
    # Only now that its job is gone can nothing change the other controls again.
    if entry.needs_gpu:
        undo_all()
        if moved := changes.moved(entry.found):
            entry.undo = undo_for(gpu.info, moved, found=entry.found)
            changes.undo_all(retry_s, tick)
            changed = True
    journal.remove()
    return changed

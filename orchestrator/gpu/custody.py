"""Custody of a GPU: every change is journalled before it is made, and undone from the journal."""

import contextlib
import time
from collections.abc import Callable

from orchestrator.gpu.device import Controls, Gpu, GpuError, GpuInfo, Knob, RefusedError, UnsupportedError, Value
from orchestrator.gpu.journal import Entry, Journal, boot_id
from orchestrator.processes import end_marked
from orchestrator.records import Setting

RESTORE_PATIENCE_S = 10.0


class RestoreError(GpuError):
    """The GPU is still changed, and its journal stays."""


def writes_for(info: GpuInfo, setting: Setting, without: frozenset[Knob] = frozenset()) -> dict[Knob, Value]:
    """The setter calls that realise a setting, avoiding the locks in `without`."""
    writes: dict[Knob, Value] = {}
    graphics, memory, limit_w = setting
    lock_graphics = info.has_graphics_lock and "graphics_lock" not in without
    lock_memory = info.has_memory_lock and "memory_lock" not in without
    if limit_w is not None:
        writes["power_limit"] = (round(limit_w * 1000),)
    if (graphics and not lock_graphics) or (memory and not lock_memory):
        supported = info.graphics_clocks(memory)
        found_mhz = info.application_clocks_mhz[1] if info.application_clocks_mhz else supported[-1]
        paired_mhz = graphics or min(supported, key=lambda clock: abs(clock - found_mhz))
        writes["application_clocks"] = (memory or info.memory_mhz or max(info.clocks_mhz), paired_mhz)
    if memory and lock_memory:
        writes["memory_lock"] = (memory, memory)
    if graphics and lock_graphics:
        writes["graphics_lock"] = (graphics, graphics)
    return writes


def locks_to_avoid(mechanism: str) -> frozenset[Knob]:
    return frozenset(("graphics_lock", "memory_lock") if mechanism == "application" else ())


def _undo_one(gpu: Gpu, knob: Knob, value: list[int] | None) -> None:
    try:
        gpu.write(knob, None if value is None else tuple(value))
    except UnsupportedError:
        # A crash can come between journalling a lock and learning that the card has none.
        if knob not in ("graphics_lock", "memory_lock"):
            raise
    if knob == "power_limit" and value and gpu.controls().power_limit_mw not in (value[0], None):
        raise GpuError(f"{gpu.info}: the power limit did not return to {value[0] / 1000:g} W")
    # Drivers that deprecate application clocks can answer with success and do nothing.
    wanted = (value or gpu.info.default_application_clocks_mhz) if knob == "application_clocks" else None
    if wanted and gpu.controls().application_clocks_mhz not in (tuple(wanted), None):
        raise GpuError(f"{gpu.info}: the application clocks did not return to {wanted[0]}, {wanted[1]} MHz")


def undo(gpu: Gpu, entry: Entry, save: Callable[[], None], patience_s: float, tick: Callable[[], None]) -> None:
    """Undo every knob in the entry, striking each as it succeeds. One failure does not hold up the others."""
    deadline = time.monotonic() + patience_s
    while entry.undo:
        failures = []
        for knob in reversed(list(entry.undo)):
            try:
                _undo_one(gpu, knob, entry.undo[knob])
            except GpuError as error:
                failures.append(str(error))
            else:
                del entry.undo[knob]
                with contextlib.suppress(OSError):  # a stale journal only repeats a harmless reset
                    save()
        if failures and (time.monotonic() >= deadline or gpu.info.refusal):
            raise RestoreError(
                f"{gpu.info} is NOT restored: {'; '.join(failures)}. Its journal is kept; "
                "run `sweepctl restore` as root once the cause is mended."
            )
        if failures:
            tick()
            time.sleep(0.25)


def recover(gpu: Gpu, journal: Journal, patience_s: float, tick: Callable[[], None] = lambda: None) -> bool:
    """Undo what an earlier holder left, under the lock. Returns whether a setting had to be put back."""
    if journal.left_by_root():
        raise RestoreError(f"{gpu.info} was left changed by a sweep of root's. Run `sudo sweepctl restore`.")
    entry = journal.read()
    if entry is None:
        return False
    # A reboot clears every setting, and whatever is set now belongs to someone else.
    changed = entry.boot_id == boot_id() and bool(entry.undo)
    try:
        if changed:
            undo(gpu, entry, lambda: journal.write(entry), patience_s, tick)
    finally:
        end_marked(entry.token)
    journal.remove()
    return changed


class Custody:
    """The right to change one GPU. A simulated GPU has no journal."""

    def __init__(
        self,
        gpu: Gpu,
        journal: Journal | None,
        token: str,
        mechanism: str = "auto",
        return_lock_mhz: list[int] | None = None,
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        self.gpu, self._journal, self._tick = gpu, journal, tick
        self._entry = Entry(boot_id(), token)
        self._without = locks_to_avoid(mechanism)
        self._may_fall_back = mechanism == "auto"
        self._return_lock_mhz = return_lock_mhz
        if journal:
            journal.lock(patience_s=0.5)
            recover(gpu, journal, RESTORE_PATIENCE_S, tick)
            journal.write(self._entry)
        self.found: Controls = gpu.controls()

    def _save(self) -> None:
        if self._journal:
            self._journal.write(self._entry)

    def _way_back(self, knob: Knob) -> list[int] | None:
        if knob == "power_limit":
            if self.found.power_limit_mw is None:
                raise RefusedError(f"{self.gpu.info}: the power limit cannot be read, so it could not be put back.")
            return [self.found.power_limit_mw]
        if knob == "application_clocks":
            found = list(self.found.application_clocks_mhz or ())
            # Only the reset call gives auto boost back, so it is used whenever the defaults were in force.
            return found if found and found != self.gpu.info.default_application_clocks_mhz else None
        return self._return_lock_mhz if knob == "graphics_lock" else None

    def _write(self, knob: Knob, value: Value) -> None:
        first = knob not in self._entry.undo
        if first:
            self._entry.undo[knob] = self._way_back(knob)
        try:
            if first:
                self._save()
            self.gpu.write(knob, value)
        except (RefusedError, OSError):
            if first:
                del self._entry.undo[knob]
                with contextlib.suppress(OSError):
                    self._save()
            raise

    def apply(self, setting: Setting) -> dict[Knob, Value]:
        """Leave the GPU under exactly this setting. Every knob is written each time, since settings can revert."""
        writes = writes_for(self.gpu.info, setting, self._without)
        for knob in [knob for knob in self._entry.undo if knob not in writes]:
            _undo_one(self.gpu, knob, self._entry.undo[knob])
            del self._entry.undo[knob]
            self._save()
        for knob, value in writes.items():
            try:
                self._write(knob, value)
            except UnsupportedError:
                if knob not in ("graphics_lock", "memory_lock") or not self._may_fall_back:
                    raise
                self._without |= {knob}
                return self.apply(setting)
        return writes

    def restore(self, patience_s: float = RESTORE_PATIENCE_S) -> None:
        undo(self.gpu, self._entry, self._save, patience_s, self._tick)

    def release(self) -> None:
        """Give the GPU up, once its workloads are gone. The journal stays if anything is left to undo."""
        if self._journal:
            if not self._entry.undo:
                self._journal.remove()
            self._journal.unlock()

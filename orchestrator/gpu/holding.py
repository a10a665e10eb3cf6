"""Making, changing and ending what stands on a GPU: all of a change, or after any failure or kill none of it."""

import secrets
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum, auto
from typing import Self

from orchestrator.errors import DeniedError, SweepctlError
from orchestrator.gpu import standing
from orchestrator.gpu.custody import Custody, undo_one
from orchestrator.gpu.device import Gpu, GpuError, RefusedError, Value, Writes
from orchestrator.gpu.journal import BusyError, Journal
from orchestrator.gpu.standing import Standing
from orchestrator.knobs import LIMIT, control_named
from orchestrator.records import Json, Setting

LIMIT_ROUNDING_MW = 1000
"""A card may round the limit that it is given to a whole watt."""


class Keeping(StrEnum):
    UNCHANGED = auto()
    CHANGED = auto()
    RENEWED = auto()
    """The card had lost the setting."""
    BUSY = auto()
    FAILED = auto()


@dataclass(frozen=True)
class KeepReport:
    uuid: str
    state: Keeping
    message: str = ""

    def to_json(self) -> Json:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Json) -> Self:
        return cls(data["uuid"], Keeping(data["state"]), data["message"])


class _Change(Custody):
    """A custody whose changes outlast it. They are journalled like any other until the new record is written."""

    def _renew_hold(self, leaving: Collection[str] = ()) -> Writes:
        return {}  # what stands is about to be replaced, perhaps because policy now forbids it

    def _check_ceiling(self, setting: Setting) -> None:
        pass

    def _as_read_back(self, name: str, written: Value) -> Value:
        """Later custodies return to this value and expect to read it, so the card's own rounding is kept."""
        found = self.gpu.controls().values.get(name, written)
        rounded = name == LIMIT.name and abs(found[0] - written[0]) < LIMIT_ROUNDING_MW
        if found != written and not rounded:
            control = control_named(name)
            raise GpuError(f"{self.gpu.info}: the driver accepted {control.text(written)} as the {control.label}, "
                           f"but it reads {control.text(found)}")  # fmt: skip
        return found

    def make_stand(self, setting: Setting, source: str) -> None:
        old, uuid = self.standing, self.gpu.info.uuid
        if old.writes and old.source != source:
            raise DeniedError(f"{self.gpu.info} is held by another installation, in {old.source}. Release it there.")
        self._entry.becomes = secrets.token_hex(8)
        writes = {name: self._as_read_back(name, value) for name, value in self.apply(setting).items()}
        ways_back = self._entry.undo | old.undo
        for name in [name for name in reversed(old.undo) if name not in writes]:
            self._lift(name, old)
        standing.write(uuid, Standing(self._entry.becomes, source, setting, writes, {n: ways_back[n] for n in writes}))
        self._entry.undo = {}

    def _lift(self, name: str, old: Standing) -> None:
        self._entry.undo[name] = old.writes[name]
        self._save()
        try:
            undo_one(self.gpu, name, old.undo[name])
        except RefusedError:
            del self._entry.undo[name]  # nothing was changed
            raise

    def _put_back_others(self) -> None:
        pass  # no job runs under this custody, and what was found at its start is meant to change


def _change(gpu: Gpu, setting: Setting, source: str, return_lock_mhz: Sequence[int] | None) -> KeepReport:
    uuid = gpu.info.uuid
    if gpu.info.refusal:
        raise RefusedError(f"{gpu.info}: {gpu.info.refusal}.")
    change = _Change(gpu, Journal(uuid), None, return_lock_mhz=return_lock_mhz)
    try:
        # Application clocks are set as a pair, and the half that is not asked for must not come from the old hold.
        gpu.info = standing.beneath_hold(gpu.info)
        try:
            change.make_stand(setting, source)
        finally:
            change.restore(patience_s=0)
        change.forget_journal()
        if setting.untouched:
            standing.remove(uuid)
    finally:
        change.release()
    return KeepReport(uuid, Keeping.CHANGED)


def _renew(gpu: Gpu) -> KeepReport:
    """It looks before it takes the lock, so that a card that is as it should be is in nobody's way."""
    uuid = gpu.info.uuid
    if not standing.reverted(gpu, standing.read(uuid).writes):
        return KeepReport(uuid, Keeping.UNCHANGED)
    told: list[str] = []
    custody = Custody(gpu, Journal(uuid), None, report=told.append)
    custody.release()
    if custody.renewed:
        return KeepReport(uuid, Keeping.RENEWED)
    return KeepReport(uuid, Keeping.FAILED, told[0]) if told else KeepReport(uuid, Keeping.UNCHANGED)


def keep_here(gpu: Gpu, setting: Setting | None, source: str, return_lock_mhz: Sequence[int] | None) -> KeepReport:
    """Make `setting` stand; an untouched one releases. With None, what stands is set again if it was lost."""
    uuid = gpu.info.uuid
    try:
        now = standing.read(uuid)
        if setting is None or (setting == now.setting and now.source == source and now.writes):
            return _renew(gpu)
        return _change(gpu, setting, source, return_lock_mhz)
    except BusyError:
        return KeepReport(uuid, Keeping.BUSY, f"{Journal(uuid).holder() or 'a sweep or lease'} has the GPU")
    except (SweepctlError, OSError) as error:
        return KeepReport(uuid, Keeping.FAILED, str(error))

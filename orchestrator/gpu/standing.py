"""The machine-wide records of a GPU's holds. They lie beside the journal, and like it last one boot.

What is wanted is written by whoever keeps the holds, with no need of the driver or the lock. What stands is written by
whoever has the lock. A clock lock cannot be read back, so only that record tells custody what to return to.
"""

import contextlib
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from orchestrator.errors import DeniedError
from orchestrator.gpu import journal
from orchestrator.gpu.device import Gpu, UnsupportedError, Writes
from orchestrator.gpu.journal import Entry
from orchestrator.gpu.layers import AsFound, effective
from orchestrator.gpu.lock_signs import SLOWING, is_off_lock, lock_seen
from orchestrator.gpu.writes import Undo, differ, writes_for
from orchestrator.hardware import GpuInfo
from orchestrator.knobs import GRAPHICS_LOCK, LIMIT, LOCKS, MEMORY_LOCK, POWER_LIMIT, Value, control_named
from orchestrator.paths import write_durably
from orchestrator.records import Json, Setting

STANDS, WANTED = ".held", ".wanted"
T = TypeVar("T")


@dataclass(frozen=True)
class Wanted:
    """All of a GPU's holds as one setting. An untouched one asks for their release."""

    source: str
    """The folder of the holds, since a machine may have several installations."""
    setting: Setting
    even_w: float | None = None
    """Under a total, the cap with the card's even share, which it gets back when it needs it."""

    @property
    def is_uneven(self) -> bool:
        return self.even_w is not None and self.even_w != self.setting.power_limit_w

    @property
    def is_lending(self) -> bool:
        return self.even_w is not None and self.even_w > (self.setting.power_limit_w or math.inf)


@dataclass(frozen=True)
class HeldSetting:
    """As made here, it says that nothing is held."""

    source: str | None = None
    setting: Setting = field(default_factory=Setting)
    writes: Writes = field(default_factory=dict)
    undo: Undo = field(default_factory=dict)
    """The way back to what was there before any hold."""
    outside: Writes = field(default_factory=dict)
    """What someone else has set of the held controls, as in `AsFound`."""

    def in_force(self, gpu: GpuInfo) -> Writes:
        """The hold's writes, under what someone else has set."""
        targets = effective(gpu, AsFound({}, self.outside), self.writes, {})
        return {name: targets[name] or value for name, value in self.writes.items()}


def _own_path(uuid: str, suffix: str) -> Path:
    return journal.journal_folder() / (journal.file_stem(uuid) + suffix)


def _setting_in(data: Json) -> Setting:
    setting = Setting.of(data["setting"])
    if not all(isinstance(value, int | float) for _, value in setting.items()):
        raise ValueError("a knob's value is no number")
    return setting


def _standing_in(data: Json) -> HeldSetting:
    writes = journal.checked_writes(data["writes"])
    undo = {name: journal.checked_way_back(name, data["undo"][name]) for name in writes}
    return HeldSetting(data["source"], _setting_in(data), writes, undo, journal.checked_writes(data.get("outside", {})))


def _read(uuid: str, suffix: str, parse: Callable[[Json], T]) -> T | None:
    """Root's record, or else our own."""

    def of_this_boot(text: str) -> T | None:
        data = json.loads(text)
        return parse(data) if data["boot_id"] == journal.boot_id() else None

    paths = (folder / (journal.file_stem(uuid) + suffix) for folder in journal.trusted_folders())
    return next(filter(None, (journal.read_record(path, of_this_boot) for path in paths)), None)


def _write(uuid: str, suffix: str, record: HeldSetting | Wanted) -> None:
    data = asdict(record) | {"setting": record.setting.to_json(), "boot_id": journal.boot_id()}
    write_durably(_own_path(uuid, suffix), data, 0o644)


def read(uuid: str) -> HeldSetting:
    return _read(uuid, STANDS, _standing_in) or HeldSetting()


def read_quietly(uuid: str) -> HeldSetting:
    try:
        return read(uuid)
    except (OSError, journal.DamagedJournalError):  # custody meets the same error, and reports it
        return HeldSetting()


def write(uuid: str, standing: HeldSetting) -> None:
    if standing.writes:
        _write(uuid, STANDS, standing)
    else:
        _own_path(uuid, STANDS).unlink(missing_ok=True)


def wanted(uuid: str) -> Wanted | None:
    """None leaves what stands as it is. The keeper of the holds writes a damaged record again."""
    try:
        return _read(uuid, WANTED, lambda data: Wanted(data["source"], _setting_in(data), data.get("even_w")))
    except (OSError, journal.DamagedJournalError):
        return None


def want(uuid: str, wish: Wanted) -> None:
    """Have this hold set by whoever has the GPU, or next takes it."""
    stands, before = read_quietly(uuid), wanted(uuid)
    if stands.writes and stands.source != wish.source:
        raise DeniedError(f"{uuid} is held by another installation, in {stands.source}. Release it there.")
    if wish.setting.untouched and not stands.writes:
        _own_path(uuid, WANTED).unlink(missing_ok=True)
    elif wish != before:
        _write(uuid, WANTED, wish)


def is_ours(uuid: str) -> bool:
    """Only the user who made a hold can set it."""
    return any(_own_path(uuid, suffix).exists() for suffix in (WANTED, STANDS))


def recorded_uuids() -> list[str]:
    folders = journal.trusted_folders()
    return sorted({path.stem for one in folders for suffix in (WANTED, STANDS) for path in one.glob(f"[!.]*{suffix}")})


def _described_with(gpu: GpuInfo, values: Mapping[str, Value | None]) -> GpuInfo:
    for name, written in values.items():
        control = control_named(name)
        if (value := control.default(gpu) if written is None else written) is not None:
            gpu = control.as_found(gpu, value)
    return gpu


def beneath_hold(gpu: GpuInfo) -> GpuInfo:
    """The card as it would be without the hold that stands on this machine."""
    stands = read_quietly(gpu.uuid)
    return replace(_described_with(gpu, effective(gpu, AsFound(stands.undo, stands.outside), {}, {})), held={})


def _under(gpu: GpuInfo, setting: Setting | None) -> GpuInfo:
    """The card under holds that add up to this setting, or with None under those that stand."""
    stands = read_quietly(gpu.uuid)
    if setting is not None and setting != stands.setting:
        gpu = beneath_hold(gpu)
        with contextlib.suppress(UnsupportedError):
            stands = replace(stands, writes=writes_for(gpu, setting, ranged=True))
    writes = stands.in_force(gpu)
    return replace(_described_with(gpu, writes), held={name: list(value) for name, value in writes.items()})


def with_hold(gpu: GpuInfo) -> GpuInfo:
    """The card under the hold that is wanted now, even if the driver has lost it or has yet to be given it."""
    wish = wanted(gpu.uuid)
    return _under(gpu, wish.setting if wish else None)


def at_even_share(gpu: GpuInfo) -> GpuInfo:
    """The card as a sweep will find it, since that waits until no watts of a total are lent or borrowed."""
    wish = wanted(gpu.uuid)
    return _under(gpu, wish.setting.with_value(POWER_LIMIT, wish.even_w)) if wish and wish.is_uneven else gpu


def with_lent_watts(gpu: GpuInfo) -> GpuInfo:
    """The card for judging what may be asked of it. Watts that it has lent come back once it needs them."""
    wish = wanted(gpu.uuid)
    return at_even_share(gpu) if wish and wish.is_lending else gpu


def with_found_lock(gpu: Gpu) -> GpuInfo:
    """The card with someone else's lock: by its signs, or while one of ours hides that, by our records."""

    def on_record() -> list[Entry | HeldSetting]:
        records: list[Entry | HeldSetting] = [read_quietly(gpu.info.uuid), *journal.entries_of(gpu.info.uuid)]
        return [record for record in records if GRAPHICS_LOCK.name in record.undo]

    lock = None if on_record() else lock_seen(gpu)
    for record in on_record():  # one may have been made while we looked
        lock = record.outside.get(GRAPHICS_LOCK.name)
    return replace(gpu.info, found_lock_mhz=None if lock is None else list(lock))


def reverted(gpu: Gpu, writes: Writes) -> Writes:
    """Those of the writes that the card is seen to have lost, as after a driver reload.

    A card that idles under its lock all the same is only locked once more.
    """
    if not writes:
        return {}
    values, state = gpu.controls().values, gpu.state()
    clocks_mhz = {GRAPHICS_LOCK.name: state.graphics_mhz, MEMORY_LOCK.name: state.memory_mhz}
    slowed = bool(state.throttle & SLOWING)
    lost = {}
    for name, value in writes.items():
        off_lock = name in clocks_mhz and is_off_lock(clocks_mhz[name], value, slowed)
        if off_lock or differ(name, values.get(name), value):
            lost[name] = value
    # A card at its cap hides a lost lock, but whatever took the cap away took the rest too.
    return dict(writes) if LIMIT.name in lost else lost


def _clocks_of(held: Mapping[str, list[int]]) -> dict[str, list[int]]:
    """A lock's floor makes no difference under load."""
    locks = {lock.name for lock in LOCKS}
    return {name: value[1:] if name in locks else value for name, value in held.items() if name != LIMIT.name}


def kept_at(gpu: GpuInfo) -> dict[str, list[int]]:
    """All that holds a card down when nothing of a job's is set, by the names of the controls."""
    others = {GRAPHICS_LOCK.name: gpu.found_lock_mhz, "power_profiles": gpu.power_profiles}
    return {name: value for name, value in others.items() if value} | gpu.held


@dataclass(frozen=True)
class Baseline:
    """The state of the card that a saving was measured against."""

    held: Mapping[str, list[int]] = field(default_factory=dict)
    needed_limit_w: float | None = None
    """A lower limit would have slowed it. Where that is not known, any held cap may have."""
    binding_limit_w: float | None = None
    """A limit that held it down, or may have, so that it would have been another under a higher one."""
    moved: bool = False
    """It was not the same for all the runs."""

    @classmethod
    def exactly(cls, gpu: GpuInfo) -> "Baseline":
        return cls(kept_at(gpu), gpu.power_limit_w, gpu.power_limit_w)

    def holds_on(self, gpu: GpuInfo) -> bool:
        if self.moved or _clocks_of(kept_at(gpu)) != _clocks_of(self.held):
            return False
        if self.needed_limit_w is None or gpu.power_limit_w is None:
            return gpu.ceiling_w is None
        return self.needed_limit_w <= gpu.power_limit_w <= (self.binding_limit_w or math.inf)

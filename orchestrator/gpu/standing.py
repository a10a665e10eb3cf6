"""The machine-wide record of what a hold has set on a GPU. It lies beside the journal, and like it lasts one boot.

A clock lock cannot be read back, so only this record tells custody what to return to.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from orchestrator.gpu import journal
from orchestrator.gpu.device import Gpu, GpuInfo, Throttle, Value, Writes
from orchestrator.gpu.writes import Undo
from orchestrator.knobs import GRAPHICS_LOCK, LIMIT, MEMORY_LOCK, POWER_LIMIT, control_named
from orchestrator.paths import write_durably
from orchestrator.records import Setting

SUFFIX = ".held"
LOCK_TOLERANCE = 0.04
"""Some cards run up to 30 MHz under a graphics lock, or 2.5% under a memory lock."""
_SLOWING = Throttle.POWER_CAP | Throttle.POWER_SUPPLY | Throttle.THERMAL | Throttle.HARDWARE


@dataclass(frozen=True)
class Standing:
    """As made here, it says that nothing is held."""

    id: str | None = None
    """Tells this record from the one that it replaced."""
    source: str | None = None
    """The folder of the holds that it comes from, since a machine may have several installations."""
    setting: Setting = field(default_factory=Setting)
    writes: Writes = field(default_factory=dict)
    undo: Undo = field(default_factory=dict)
    """The way back to what was there before any hold."""

    @property
    def ceiling_w(self) -> float | None:
        return self.setting.value(POWER_LIMIT)


def _own_path(uuid: str) -> Path:
    return journal.journal_folder() / (journal.file_stem(uuid) + SUFFIX)


def _parse(text: str) -> Standing:
    data = json.loads(text)
    if data["boot_id"] != journal.boot_id():
        return Standing()
    writes = {name: journal.checked_value(name, value) for name, value in data["writes"].items()}
    undo = {name: journal.checked_way_back(name, data["undo"][name]) for name in writes}
    setting = Setting.of(data["setting"])
    if not all(isinstance(value, int | float) for _, value in setting.items()):
        raise ValueError("a knob's value is no number")
    return Standing(data["id"], data["source"], setting, writes, undo)


def read(uuid: str) -> Standing:
    """Root's record, or else our own."""
    for folder in journal.trusted_folders():
        found = journal.read_record(folder / (journal.file_stem(uuid) + SUFFIX), _parse)
        if found is not None and found.id is not None:
            return found
    return Standing()


def write(uuid: str, standing: Standing) -> None:
    record = asdict(standing) | {"setting": standing.setting.to_json(), "boot_id": journal.boot_id()}
    write_durably(_own_path(uuid), record, 0o644)


def is_ours(uuid: str) -> bool:
    """Only the user who made a hold can set it again."""
    return _own_path(uuid).exists()


def remove(uuid: str) -> None:
    _own_path(uuid).unlink(missing_ok=True)


def recorded_uuids() -> list[str]:
    return sorted({path.stem for folder in journal.trusted_folders() for path in folder.glob(f"[!.]*{SUFFIX}")})


def ceiling_refusal(gpu: GpuInfo, ceiling_w: float | None, limit_w: float | None) -> str | None:
    """Why nobody may set this limit under a held cap, if that is so."""
    if ceiling_w is None or limit_w is None or limit_w <= ceiling_w:
        return None
    return (
        f"{limit_w:g} W is above the {ceiling_w:g} W at which {gpu} is held. "
        "Choose a lower limit; `sweepctl hold` shows whose hold it is."
    )


def _described_with(gpu: GpuInfo, values: Mapping[str, Value | None]) -> GpuInfo:
    for name, written in values.items():
        control = control_named(name)
        if (value := control.default(gpu) if written is None else written) is not None:
            gpu = control.as_found(gpu, value)
    return gpu


def read_quietly(uuid: str) -> Standing:
    try:
        return read(uuid)
    except (OSError, journal.DamagedJournalError):  # custody meets the same error, and reports it
        return Standing()


def beneath_hold(gpu: GpuInfo) -> GpuInfo:
    """The card as it would be without the hold that stands on this machine."""
    return replace(_described_with(gpu, read_quietly(gpu.uuid).undo), held={})


def with_hold(gpu: GpuInfo) -> GpuInfo:
    """The card under the hold that stands on this machine now, even if the driver has just lost it."""
    writes = read_quietly(gpu.uuid).writes
    return replace(_described_with(gpu, writes), held={name: list(value) for name, value in writes.items()})


def _off_lock(clock_mhz: int | None, lock: Value, slowed: bool) -> bool:
    """A lock holds at idle too. A card that idles under its lock all the same is only locked once more."""
    if clock_mhz is None:
        return False
    low_mhz, high_mhz = lock
    return clock_mhz > high_mhz or (not slowed and clock_mhz < low_mhz * (1 - LOCK_TOLERANCE))


def reverted(gpu: Gpu, writes: Writes) -> Writes:
    """Those of the writes that the card is seen to have lost, as after a driver reload."""
    if not writes:
        return {}
    values, state = gpu.controls().values, gpu.state()
    clocks_mhz = {GRAPHICS_LOCK.name: state.graphics_mhz, MEMORY_LOCK.name: state.memory_mhz}
    slowed = bool(state.throttle & _SLOWING)
    lost = {}
    for name, value in writes.items():
        if values.get(name, value) != value or (name in clocks_mhz and _off_lock(clocks_mhz[name], value, slowed)):
            lost[name] = value
    # A card at its cap hides a lost lock, but whatever took the cap away took the rest too.
    return dict(writes) if LIMIT.name in lost else lost

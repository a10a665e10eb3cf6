"""Giving a GPU that nobody has in custody the hold that is wanted for it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum, auto
from typing import Self

from orchestrator.errors import SweepctlError
from orchestrator.gpu import standing
from orchestrator.gpu.custody import Custody
from orchestrator.gpu.device import Gpu
from orchestrator.gpu.journal import BusyError, Journal
from orchestrator.records import Json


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


def keep_here(gpu: Gpu, return_lock_mhz: Sequence[int] | None) -> KeepReport:
    """It looks before it takes the lock, so that a card that is as it should be is in nobody's way."""
    uuid = gpu.info.uuid
    try:
        before, wanted = standing.read(uuid), standing.wanted(uuid)
        is_due = wanted is not None and wanted.setting != before.setting
        if not is_due and not standing.reverted(gpu, before.in_force(gpu.info)):
            return KeepReport(uuid, Keeping.UNCHANGED)
        custody = Custody(gpu, Journal(uuid), None, return_lock_mhz=return_lock_mhz)
        custody.release()
    except BusyError as error:
        return KeepReport(uuid, Keeping.BUSY, str(error))
    except (SweepctlError, OSError) as error:
        return KeepReport(uuid, Keeping.FAILED, str(error))
    if custody.hold_failure:
        return KeepReport(uuid, Keeping.FAILED, custody.hold_failure)
    return KeepReport(uuid, Keeping.CHANGED if is_due else Keeping.RENEWED if custody.renewed else Keeping.UNCHANGED)

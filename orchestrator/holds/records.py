"""The holds that a node is to keep: a file for each, which outlasts the boot and which anyone may read."""

import hashlib
import json
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from enum import StrEnum, auto
from pathlib import Path
from typing import Self

from orchestrator.errors import SweepctlError
from orchestrator.paths import Home, write_durably
from orchestrator.records import Json, Setting


@dataclass(frozen=True)
class Hold:
    gpu_uuid: str
    gpu: str
    """Its index and name, when the hold was made."""
    setting: Setting
    uid: int
    gids: list[int]
    """Whose right it rests on. Policy is asked about them each time that the hold is looked at."""
    owner: str
    created_at: float
    expires_at: float | None = None
    """A release sets it to that moment. The hold stays on file until the GPU is back."""
    sweep: str | None = None
    """The sweep whose answer it is."""
    windows: list[str] = field(default_factory=list)
    """It is in force only in these hours of the node's wall clock, if there are any."""
    total_w: float | None = None
    """What its cap and those of the holds made with it add up to. Its setting is its even share."""

    def hours(self, now: float) -> tuple[float, float]:
        """When its present or next window opens and closes."""
        if not self.windows:
            return -math.inf, math.inf
        from orchestrator.spec.nights import next_opening

        return next_opening(self.windows, now, None)

    @property
    def is_due(self) -> bool:
        now = time.time()
        return not self.over and self.hours(now)[0] <= now

    @property
    def over(self) -> bool:
        return self.expires_at is not None and self.expires_at <= time.time()

    @property
    def file_name(self) -> str:
        """A GPU has one standing hold, and for given hours one more and one total. It has any number of timed ones."""
        name = self.gpu_uuid
        if self.windows or self.total_w:
            from orchestrator.spec.nights import weekly_hours

            hours = hashlib.sha256(repr(weekly_hours(self.windows)).encode()).hexdigest()[:8]
            name += f"@{'total' if self.total_w else 'window'}-{hours}"
        return name if self.expires_at is None else f"{name}@{self.created_at:.6f}"

    def to_json(self) -> Json:
        return asdict(self) | {"setting": self.setting.to_json()}

    @classmethod
    def from_json(cls, data: Json) -> Self:
        known = {name: value for name, value in data.items() if name in cls.__dataclass_fields__}
        known["setting"] = Setting.of(data["setting"])
        hold = cls(**known)
        hold.hours(time.time())
        numbers = [
            hold.uid,
            *hold.gids,
            hold.expires_at or 0,
            hold.total_w or 0,
            *(value for _, value in hold.setting.items()),
        ]
        if not hold.setting.items() or not all(isinstance(number, int | float) for number in numbers):
            raise ValueError("it lacks a number")
        return hold


class HoldState(StrEnum):
    HELD = auto()
    SCHEDULED = auto()
    """Its window is closed."""
    UNSET = auto()
    """It should be in force and is not: the GPU or the daemon is away, or the driver refuses."""
    SUSPENDED = auto()
    """Policy no longer allows it. It returns if policy does."""
    ENDING = auto()
    """It is released or has expired, and the GPU is not back yet."""
    RELEASED = auto()


_WORDS = {
    HoldState.UNSET: "NOT in force",
    HoldState.SUSPENDED: "suspended",
    HoldState.ENDING: "over, and still set",
    HoldState.RELEASED: "released",
}


def _clock_text(at: float) -> str:
    return time.strftime("%F %H:%M", time.localtime(at))


@dataclass(frozen=True)
class HoldStatus:
    hold: Hold
    state: HoldState
    reason: str | None = None

    def __str__(self) -> str:
        hold = self.hold
        setting = f"{hold.setting}{f' of a total of {hold.total_w:g} W' if hold.total_w else ''}"
        if self.state not in (HoldState.HELD, HoldState.SCHEDULED):
            why = f": {self.reason.rstrip('.')}" if self.reason else ""
            return f"{hold.owner}'s hold of {hold.gpu} at {setting} is {_WORDS[self.state]}{why}"
        until = "released" if hold.expires_at is None else _clock_text(hold.expires_at)
        hours = f" during {', '.join(hold.windows)}" if hold.windows else ""
        if self.state == HoldState.SCHEDULED:
            opens = _clock_text(hold.hours(time.time())[0])
            return f"{hold.gpu} will be held at {setting} by {hold.owner}{hours}, next at {opens}, until {until}"
        return f"{hold.gpu} is held at {setting} by {hold.owner}{hours}, until {until}"

    def to_json(self) -> Json:
        return self.hold.to_json() | {"state": self.state, "reason": self.reason}

    @classmethod
    def from_json(cls, data: Json) -> Self:
        return cls(Hold.from_json(data), HoldState(data["state"]), data["reason"])


@dataclass(frozen=True)
class Holdings:
    """What `hold`, `release` and their routes answer."""

    holds: list[HoldStatus]
    warnings: list[str]

    def to_json(self) -> Json:
        return {"holds": [status.to_json() for status in self.holds], "warnings": self.warnings}

    @classmethod
    def from_json(cls, data: Json) -> Self:
        return cls([HoldStatus.from_json(status) for status in data["holds"]], data["warnings"])


@dataclass(frozen=True)
class OnFile:
    holds: Mapping[str, Hold]
    """By the names of their files, from the lowest layer up."""
    damaged: Mapping[str, str]
    """By the same names, what is wrong with the files that cannot be read."""

    def of(self, uuid: str) -> dict[str, Hold]:
        return {name: hold for name, hold in self.holds.items() if hold.gpu_uuid == uuid}

    def with_totals(self, holds: Iterable[Hold]) -> dict[str, Hold]:
        """Every share of the totals among these holds. A total means nothing without all of its cards."""
        made_at = {hold.created_at for hold in holds if hold.total_w}
        return {name: hold for name, hold in self.holds.items() if hold.total_w and hold.created_at in made_at}


def uuid_in(name: str) -> str:
    return name.partition("@")[0]


class HoldFiles:
    def __init__(self, home: Home) -> None:
        self.folder = home.root / "holds"

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.json"

    def paths(self) -> list[Path]:
        return sorted(self.folder.glob("[!.]*.json"), key=lambda path: path.stem)

    def read(self) -> OnFile:
        holds, damaged = {}, {}
        for path in self.paths():
            try:
                holds[path.stem] = Hold.from_json(json.loads(path.read_text()))
            except FileNotFoundError:
                continue
            except (OSError, ValueError, TypeError, LookupError, AttributeError):
                damaged[path.stem] = (
                    f"The hold in {path} cannot be read, so its GPU is left as it is. "
                    f"Make the hold again, or end it with `sweepctl release --gpus {uuid_in(path.stem)}`."
                )
        return OnFile(holds, damaged)

    def save(self, name: str, hold: Hold) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_durably(self._path(name), hold.to_json(), 0o644)
        except OSError as error:
            raise SweepctlError(f"The hold cannot be written to {self.folder}: {error.strerror}.") from None

    def remove(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)


@dataclass(frozen=True)
class HoldRequest:
    """A hold that is asked for."""

    gpu: int | str
    setting: Json
    """As `one_setting` takes it."""
    sweep: str | None = None


@dataclass(frozen=True)
class HoldTerms:
    """What the holds of one request have in common."""

    duration_s: float | None = None
    windows: Sequence[str] = ()
    total_w: float | None = None

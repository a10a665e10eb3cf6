"""Columns' names and units, and the roles that `--column` gives them."""

import functools
import re
import shlex
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto

from orchestrator.errors import InputError, suggest
from orchestrator.records import Json

Scales = dict[str, float]
"""A quantity's units and their sizes. The first is the one that we store."""
WATTS: Scales = {"W": 1, "mW": 1e-3, "uW": 1e-6, "kW": 1e3}
JOULES: Scales = {"J": 1, "mJ": 1e-3, "uJ": 1e-6, "kJ": 1e3, "Wh": 3600, "mWh": 3.6, "kWh": 3.6e6}
SECONDS: Scales = {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60, "h": 3600, "d": 86400}
MEGAHERTZ: Scales = {"MHz": 1, "GHz": 1e3, "kHz": 1e-3, "Hz": 1e-6}
QUANTITIES = (WATTS, JOULES, SECONDS, MEGAHERTZ)

_SPELLINGS = {unit.lower(): unit for scales in QUANTITIES for unit in scales} | {
    **{word + s: unit for word, unit in (("watt", "W"), ("milliwatt", "mW"), ("joule", "J")) for s in ("", "s")},
    **dict.fromkeys(("sec", "secs", "second", "seconds"), "s"),
    **dict.fromkeys(("msec", "millis", "milliseconds"), "ms"),
    "microseconds": "us",
    "nanoseconds": "ns",
    "minutes": "min",
    "hours": "h",
    "pct": "%",
    "percent": "%",
    "%": "%",
}
LISTED_COLUMNS = 12


def unit_named(text: str) -> str:
    """Our spelling of a unit, or "" if this is none that we know."""
    return _SPELLINGS.get(text.strip("[]() ").replace("µ", "u").replace("μ", "u").lower(), "")


@functools.lru_cache(maxsize=4096)
def column_name(cell: str) -> tuple[str, str]:
    """A header as (words, unit): "Power Draw [W]", "power.draw (w)" and "powerDraw_w" are all ("power_draw", "W")."""
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z]|(?:W|J|MHz)$)", "_", unicodedata.normalize("NFKC", cell))
    words = re.findall(r"[a-z]+|\d+|%", text.lower().replace("μ", "u"))
    at = len(words) - 2 if len(words) > 2 and words[-1] in ("avg", "mean") else len(words) - 1
    unit = unit_named(words[at]) if words else ""
    # In time_min or conv_2d the ending is no unit, but in brackets it is.
    if not unit or (words[at] in ("min", "h", "d") and not cell.endswith((")", "]"))):
        return "_".join(words), ""
    return "_".join(words[:at] + words[at + 1 :]), unit


class UnitSource(StrEnum):
    GIVEN = auto()
    FILE = auto()
    FORMAT = auto()
    VALUES = auto()
    ASSUMED = auto()


@dataclass
class Column:
    """A column, and what it is read as."""

    role: str
    index: int
    name: str
    unit: str = ""
    unit_from: UnitSource | None = None
    mapped: bool = False
    """Whether the user chose it."""

    def flag(self, unit: str = "") -> str:
        return column_flag(self.role, self.name, unit)

    def to_json(self) -> Json:
        return {"role": self.role, "column": self.name, "unit": self.unit or None, "unit_from": self.unit_from}

    def __str__(self) -> str:
        doubt = ", assumed" if self.unit_from == UnitSource.ASSUMED else ""
        return f"{self.role} from {self.name!r}" + (f" ({self.unit}{doubt})" if self.unit else "")


def column_flag(role: str, name: str, unit: str = "") -> str:
    return "`--column " + shlex.quote(f"{role}={name}:{unit}" if unit else f"{role}={name}") + "`"


def listed(names: Iterable[str]) -> str:
    shown = [repr(name[:80]) for name in names]
    more = f" and {len(shown) - LISTED_COLUMNS} more" if len(shown) > LISTED_COLUMNS else ""
    return ", ".join(shown[:LISTED_COLUMNS]) + more


def ask_for(role: str, likely: Sequence[str]) -> str:
    """The remedy for a role that no column, or more than one, fills."""
    if not likely:
        return f"If it has one, add `--column {role}=NAME`."
    return f"Likely for {role}: {listed(likely)}. Add, for example, {column_flag(role, likely[0])}."


def find_column(names: Sequence[str], wanted: str, option: str) -> int:
    """A column by its name, spelt exactly or loosely, or by its number."""
    if wanted.strip() in names:
        return names.index(wanted.strip())
    if re.fullmatch("[0-9]{1,6}", wanted) and 0 < int(wanted) <= len(names):
        return int(wanted) - 1
    words, unit = column_name(wanted)
    alike = [i for i, name in enumerate(names) if column_name(name)[0] == words and unit in ("", column_name(name)[1])]
    if len(alike) != 1:
        raise InputError(
            f"{option}: {wanted!r} names {len(alike) or 'no'} column{'s' if alike else ''}. "
            f"Give a number from 1 to {len(names)}, or one of {listed(names)}."
        )
    return alike[0]


@dataclass(frozen=True)
class Choice:
    name: str
    unit: str = ""


@dataclass
class Mapping:
    """The user's choices for each role. A role with an empty list is to be left unfilled."""

    choices: dict[str, list[Choice]] = field(default_factory=dict)

    @classmethod
    def parse(cls, texts: Iterable[str], roles: dict[str, Scales]) -> "Mapping":
        """From ROLE=NAME or ROLE=NAME:UNIT. A role may also carry the unit, as in time_ms=NAME."""
        mapping = cls()
        for text in texts:
            written, equals, name = text.partition("=")
            if not equals:
                raise InputError(f"--column: write ROLE=NAME, not {text!r}. Roles: {', '.join(roles)}.")
            role, unit = _role_named(written.strip(), roles)
            start, colon, ending = name.rpartition(":")
            if colon and unit_named(ending) in roles[role]:
                name, unit = start, unit_named(ending)
            chosen = mapping.choices.setdefault(role, [])
            if name:
                chosen.append(Choice(name, unit))
        return mapping


def _role_named(written: str, roles: dict[str, Scales]) -> tuple[str, str]:
    if written in roles:
        return written, ""
    words, unit = column_name(written)
    for role, scales in roles.items():
        if column_name(role)[0] == words and unit in ("", *scales):
            return role, unit
    raise InputError(f"--column: {written!r} is not a role here. {suggest(written, roles)}")

"""Columns' names and units, and the roles that `--column` gives them."""

import functools
import re
import shlex
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import NamedTuple

from orchestrator.errors import InputError, suggest
from orchestrator.records import Json

Scales = dict[str, float]
"""A quantity's units and their sizes. The first is the one that we store."""
WATTS: Scales = {"W": 1, "mW": 1e-3, "uW": 1e-6, "kW": 1e3}
JOULES: Scales = {"J": 1, "mJ": 1e-3, "uJ": 1e-6, "kJ": 1e3, "Wh": 3600, "mWh": 3.6, "kWh": 3.6e6}
SECONDS: Scales = {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60, "h": 3600, "d": 86400}
MEGAHERTZ: Scales = {"MHz": 1, "GHz": 1e3, "kHz": 1e-3, "Hz": 1e-6}
QUANTITIES = (WATTS, JOULES, SECONDS, MEGAHERTZ)

_WORDS = {"watt": "W", "mwatt": "mW", "milliwatt": "mW", "joule": "J", "pct": "%", "percent": "%", "%": "%"}
_WORDS |= {"sec": "s", "second": "s", "msec": "ms", "milli": "ms", "millisecond": "ms", "microsecond": "us"}
_WORDS |= {"nanosecond": "ns", "minute": "min", "hour": "h"}
_SPELLINGS = {unit.lower(): unit for scales in QUANTITIES for unit in scales}
_SPELLINGS |= {word + plural: unit for word, unit in _WORDS.items() for plural in ("", "s")}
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
    scales: Scales = field(default_factory=dict)
    mapped: bool = False
    """Whether the user chose it."""

    @property
    def assumed(self) -> bool:
        return self.unit_from == UnitSource.ASSUMED

    def flag(self, unit: str = "") -> str:
        return column_flag(self.role, f"{self.name}:{unit}" if unit else self.name)

    def to_json(self) -> Json:
        return {"role": self.role, "column": self.name, "unit": self.unit or None, "unit_from": self.unit_from}

    def __str__(self) -> str:
        doubt = ", assumed" if self.assumed else ""
        return f"{self.role} from {self.name!r}" + (f" ({self.unit}{doubt})" if self.unit else "")


def column_flag(role: str, name: str) -> str:
    return f"`--column {shlex.quote(f'{role}={name}')}`"


def listed(names: Iterable[str]) -> str:
    shown = [repr(name[:80]) for name in names]
    more = f" and {len(shown) - LISTED_COLUMNS} more" if len(shown) > LISTED_COLUMNS else ""
    return ", ".join(shown[:LISTED_COLUMNS]) + more


def ask_for(role: str, likely: Sequence[str]) -> str:
    """The remedy for a role that no column, or more than one, fills."""
    if not likely:
        return f"If it has one, add `--column {role}=NAME`."
    return f"Likely for {role}: {listed(likely)}. Add, for example, {column_flag(role, likely[0])}."


class ColumnChoice(NamedTuple):
    name: str
    unit: str = ""


Mapping = dict[str, list[ColumnChoice]]
"""The user's choices for each role. A role with an empty list is to be left unfilled."""


def parse_mapping(texts: Iterable[str], roles: dict[str, Scales]) -> Mapping:
    """From ROLE=NAME or ROLE=NAME:UNIT. A role may also carry the unit, as in time_ms=NAME."""
    mapping: Mapping = {}
    for text in texts:
        written, equals, name = (part.strip() for part in text.partition("="))
        if not equals:
            raise InputError(f"--column: write ROLE=NAME, not {text!r}. Roles: {', '.join(roles)}.")
        words, unit = column_name(written)
        role = next((r for r in roles if column_name(r)[0] == words and unit in ("", *roles[r])), None)
        if role is None:
            raise InputError(f"--column: {written!r} is not a role here. {suggest(written, roles)}")
        if written == role:  # The file's own unit counts, so that time_s=latency_ms is in milliseconds.
            unit = ""
        start, colon, ending = name.rpartition(":")
        if colon and unit_named(ending) in roles[role]:
            name, unit = start, unit_named(ending)
        chosen = mapping.setdefault(role, [])
        if name:
            chosen.append(ColumnChoice(name, unit))
    return mapping

"""Numbers as jobs print them: whole if a pattern caught only part, and in one unit if the prefix changes."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import regex

LARGEST = 1e30
"""No count or rate is this large, and products and variances of larger values overflow."""
MOST_UNITS = 8

_GROUPED = r"[1-9]\d{0,2}(?:,\d{3})+(?!\d)(?:\.\d+)?"
_UNDERSCORED = r"(?<!\w)[1-9]\d{0,2}(?:_\d{3})+(?![\d_])(?:\.\d+)?"  # not within a name, such as ckpt_1_000
# Only after a label or before a unit, since "12,34" alone may be two fields of a table.
_DECIMAL_COMMA = r"(?<=[=:][ \t]*[-+]?)\d+,\d+(?![\d,]|\.\d)|(?<![\d,.])\d+,\d+(?= ?[A-Za-zµμ%])"
_EXPONENT = r"(?:[eE][-+]?|[dD][-+])\d{1,3}(?!\w)"  # Fortran writes 1.5D+03
NUMBER = rf"[-+]?(?:{_GROUPED}|{_UNDERSCORED}|{_DECIMAL_COMMA}|\d+(?:\.\d+)?|\.\d+)(?:{_EXPONENT})?"
_NUMBER = regex.compile(NUMBER)
_THOUSANDS = regex.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_FORTRAN = regex.compile(r"[-+]?[\d.]+[dD][-+]\d+")
_UNIT = regex.compile(r"[ \t]?((?:[kKMGT] (?=[a-z]))?[A-Za-zµμ][A-Za-z/]{0,15})(?![\w=:])")
_NUMBER_WITH_UNIT = regex.compile(rf"({NUMBER})(?: ?\w*/s|[kKMGT]|[nuµμm]?s)")
_REACH = 40
"""How many characters a number may extend beyond the part that a pattern caught."""

_BINARY_PREFIXES = {"Ki": 2.0**10, "Mi": 2.0**20, "Gi": 2.0**30, "Ti": 2.0**40}
_LARGE_PREFIXES = _BINARY_PREFIXES | {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1.0, "sec": 1.0, "min": 60.0, "h": 3600.0}
_MILLI = {"mW": "W", "mJ": "J"}


class Quantity(NamedTuple):
    value: float
    """It may be NaN or infinite."""
    unit: str | None = None
    """The word printed after it, which may be empty. None where values carry no unit, as in JSON."""


def number(printed: object) -> float | None:
    """A value as a float, NaN and infinity included. None if it is no number."""
    if isinstance(printed, str):
        printed = printed.strip().rstrip(".,")
        if _THOUSANDS.fullmatch(printed):
            printed = printed.replace(",", "")
        elif _FORTRAN.fullmatch(printed):
            printed = printed.lower().replace("d", "e")
    if not isinstance(printed, int | float | str):
        return None
    try:
        return float(printed)
    except OverflowError:
        return math.inf
    except ValueError:
        return None


def is_usable(value: float) -> bool:
    """False for NaN and infinity too."""
    return abs(value) <= LARGEST


def _whole_number(match: regex.Match[str], start: int, end: int) -> tuple[int, int]:
    """The span of the number that holds this part. What the pattern itself spells out around it is not added."""
    text = match.string
    for token in _NUMBER.finditer(text, max(0, start - _REACH), end + _REACH):
        if not (token.start() <= start < token.end() and end <= token.end() + 1):
            continue
        first, last = token.span()
        before, after = text[max(0, first - 1) : first], text[last : last + 2]
        if before == "." or regex.match(r"\.\d", after):  # a version or an address
            break
        if "," in token[0] and (before == "," or regex.match(r",\S", after)):  # fields of a CSV line
            break
        if text[first] in "+-" and first < start and (before.isalnum() or before == "-" or match.start() < start):
            first += 1  # a hyphen
        spelt_out = text[max(first, match.start()) : start] + text[end : min(last, match.end())]
        if spelt_out and "e" not in token[0].lower():
            break
        return first, last
    return start, end


def caught(match: regex.Match[str], group: int = 1) -> Quantity | None:
    r"""The quantity that a group points at: `([\d.]+)` on "1.736e+04 it/s" gives 17360 and "it/s"."""
    if match[group] is None:
        return None
    start, end = match.span(group)
    if with_unit := _NUMBER_WITH_UNIT.fullmatch(match[group]):
        end = start + with_unit.end(1)
    start, end = _whole_number(match, start, end)
    printed = match.string[start:end]
    value = number(printed)
    if value is None and (token := _NUMBER.match(match.string, start)) and token.end() == end:
        value = number(printed.replace(",", "."))
    if value is None:
        return None
    unit = _UNIT.match(match.string, end)
    return Quantity(value, unit[1].replace(" ", "") if unit else "")


def _scales(unit: str) -> dict[str, float]:
    """Each way to read a unit as a multiple of another: "MH/s" is itself, or a million "H/s"."""
    scales = {unit: 1.0}
    for prefix, scale in _LARGE_PREFIXES.items():
        if unit.startswith(prefix):
            scales[unit.removeprefix(prefix)] = scale
            break
    above, slash, below = unit.partition("/")
    if above in _SECONDS:
        scales[f"s{slash}{below}"] = _SECONDS[above]
    if unit in _MILLI:
        scales[_MILLI[unit]] = 1e-3
    return scales


def convert(value: float, unit: str, wanted: str) -> float | None:
    """A value in another unit of its kind. None if the two are not of one kind."""
    theirs = _scales(wanted)
    for base, scale in _scales(unit).items():
        if base in theirs:
            return value * (scale / theirs[base])
        above, slash, below = base.partition("/")
        if slash and (inverse := f"{below}/{above}") in theirs:  # tqdm turns it/s into s/it below one a second
            return 1 / (value * scale * theirs[inverse]) if value * scale else math.inf
    return None


@dataclass
class Units:
    """The units in which a sweep keeps its metrics: for each, the first of its kind that the job printed."""

    by_metric: dict[str, list[str]] = field(default_factory=dict)
    conversions: dict[str, str] = field(default_factory=dict)
    """For each metric whose unit has changed, a sentence that says so."""

    def express(self, metric: str, quantity: Quantity) -> float:
        value, unit = quantity
        if unit is None:
            return value
        kept = self.by_metric.setdefault(metric, [])
        # A name such as p99_ms settles the unit, since limits on the metric were written with it in mind.
        ending = metric.rpartition("_")[2]
        if not kept and ending in ("ns", "us", "ms") and unit in _SECONDS:
            kept.append(ending)
        for wanted in kept:
            if (converted := convert(value, unit, wanted)) is not None:
                if unit != wanted:
                    self.conversions[metric] = (
                        f"metric {metric} was printed in {unit or 'ones'}, and is converted to {wanted or 'ones'}"
                    )
                return converted
        if len(kept) < MOST_UNITS:
            kept.append(unit)
        return value

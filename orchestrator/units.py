"""Quantities as people type them: "90s", "1.2GHz", "300W", "5%"."""

import math
import re
from collections.abc import Sequence

_NUMBER = r"(\d{1,15}(?:\.\d{0,20})?(?:e[+-]?\d{1,2})?|\.\d{1,20})"
_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}
_WORDS = {"sec": 1, "second": 1, "min": 60, "minute": 60, "hr": 3600, "hour": 3600, "day": 86400, "week": 7 * 86400}
_SECONDS |= {word + s: n for word, n in _WORDS.items() for s in ("", "s")}
LONGEST_S = 366 * 86400


def _quantity(value: object, units: dict[str, float], example: str) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e15 and "" in units:
        return float(value)
    if isinstance(value, str):
        found = re.fullmatch(_NUMBER + r"\s*([a-z%°]*)", value.strip().lower())
        if found and found[2] in units:
            return float(found[1]) * units[found[2]]
    raise ValueError(f"{str(value)[:60]!r} is not {example}")


def seconds(value: object) -> float:
    """A duration. A bare number is seconds, and parts add up: "1h30m"."""
    example = 'a duration; write it like "500ms", "90s", "10m" or "1h30m"'
    parts = re.split(r"(?<=[a-df-zA-DF-Z])\s*(?=\d)", value.strip()) if isinstance(value, str) else [value]
    total_s = sum(_quantity(part, _SECONDS if len(parts) > 1 else {"": 1, **_SECONDS}, example) for part in parts)
    if total_s > LONGEST_S:
        raise ValueError(f"{str(value)[:60]!r} is longer than a year; choose a shorter duration")
    return total_s


def megahertz(value: object) -> float:
    return _quantity(value, {"": 1, "mhz": 1, "ghz": 1000}, 'a clock; write it like 1200, "1200MHz" or "1.2GHz"')


def watts(value: object) -> float:
    return _quantity(value, {"": 1, "w": 1, "kw": 1000}, 'a power; write it like 300, "300W" or "0.3kW"')


def celsius(value: object) -> float:
    return _quantity(value, {"": 1, "c": 1, "°c": 1}, 'a temperature; write it like 50 or "50C"')


def percent(value: object) -> float:
    """A share, in percent. The sign is required, because 0.5 could mean 0.5% or 50%."""
    if value in (0, "0") and value is not False:
        return 0.0
    return _quantity(value, {"%": 1}, 'a percentage; write it with its sign, like "5%"')


def finite(value: object) -> float | None:
    """`value` as a float if it is a finite number or spells one."""
    if not isinstance(value, int | float | str):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def duration_text(time_s: float | None) -> str:
    if time_s is None:
        return "?"
    minutes, rest_s = divmod(round(time_s), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest_s:02}s" if minutes else f"{rest_s}s"


def number_text(value: float) -> str:
    """Four significant digits, without an exponent for everyday sizes."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def energy_text(energy_j: float) -> str:
    for unit, joules in (("kWh", 3.6e6), ("kJ", 1e3)):
        if abs(energy_j) >= joules:
            return f"{number_text(energy_j / joules)} {unit}"
    return f"{number_text(energy_j)} J"


def cell_text(value: object) -> str:
    if value is None:
        return "-"
    return number_text(value) if isinstance(value, float) else str(value)


def percent_text(pct: float, sign: str = "-") -> str:
    """To a tenth, or with an exponent when it is absurdly large. A `sign` of "+" marks gains too."""
    return f"{pct:{sign}z.1f}" if abs(pct) < 1e6 else f"{pct:{sign}.2g}"


def some_of(texts: Sequence[str], most: int = 3) -> str:
    listed = "; ".join(texts[:most])
    return f"{listed} and {len(texts) - most} more" if len(texts) > most else listed

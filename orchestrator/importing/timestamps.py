"""Dates and times of day, as seconds."""

import contextlib
import math
import re
from datetime import date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.importing.cells import each_distinct

DAY_S = 86400
_STAMP = re.compile(
    r"\[?(?:(?P<date>.{5,40}?)[ T_,-]+)??(?:(?P<hour>\d\d?):)?(?P<minute>\d\d?):(?P<second>\d\d?)"
    r"(?:[.,:](?P<part>\d+))?\s?(?P<half>[AP]M)? ?(?:[A-Z]{1,5})?(?P<offset>[+-]\d\d:?\d\d)?(?P<year> \d{4})?\]?",
    re.IGNORECASE,
)
_FILE_NAME_STAMP = re.compile(r"^(20\d\d-?[01]\d-?[0-3]\d)[_T -]?([0-2]\d)[_-]?([0-5]\d)[_-]?([0-5]\d)(?!\d)")
_DATE_FORMS = ["%Y %m %d", "%Y%m%d", "%d %m %Y", "%m %d %Y", "%a %b %d %Y", "%a %d %b %Y", "%d %b %Y", "%b %d %Y"]
_DATE_FORMS += ["%B %d %Y", "%d %B %Y", "%d %m %y", "%m %d %y", "%y %m %d", "%d %b %y"]


def _parts(cell: str) -> re.Match[str] | None:
    if cell.startswith("20") and ":" not in cell:
        cell = _FILE_NAME_STAMP.sub(r"\1 \2:\3:\4", cell)
    return _STAMP.fullmatch(cell) if ":" in cell else None


def is_timestamp(cell: str) -> bool:
    return _parts(cell) is not None


def days_since_1970(text: str) -> list[int]:
    """Every day that a date could mean."""
    words = " ".join(re.findall(r"[^\W_]+", text))
    days = []
    for form in _DATE_FORMS:
        with contextlib.suppress(ValueError):
            days.append((datetime.strptime(words, form).date() - date(1970, 1, 1)).days)
    return days


class Timestamps:
    """Reads one column, block by block.

    Only differences matter, so a date whose order of day and month is unclear is taken as the one nearer to the last.
    """

    def __init__(self) -> None:
        self._days: dict[str, int] = {}
        self._last_readings: list[int] = []
        self._last_day = 0
        self.wraps_after_s: int | None = None
        """The period of a clock that comes without a date."""

    def seconds(self, cells: pa.Array) -> np.ndarray:
        """NaN for what is no time."""
        _, offsets, text = cells.buffers()
        # Arithmetic on the whole column's bytes is many times as fast as Arrow's own replacing.
        codes = np.frombuffer(text, np.uint8)
        dashed = pa.py_buffer(codes - (codes == ord("/")).view(np.uint8) * (ord("/") - ord("-")))
        iso = pa.Array.from_buffers(pa.string(), len(cells), [None, offsets, dashed], offset=cells.offset)
        if len(cells) and re.match(r"\d{8} ", cells[0].as_py()):
            iso = pc.binary_replace_slice(pc.binary_replace_slice(cells, 6, 6, "-"), 4, 4, "-")
        for zone in (None, "UTC"):
            with contextlib.suppress(pa.ArrowInvalid):
                iso[:1].cast(pa.timestamp("ns", zone))  # Failing on one cell is much quicker than on all.
                return iso.cast(pa.timestamp("ns", zone)).cast(pa.int64()).to_numpy() / 1e9
        return each_distinct(cells, self._one)

    def _one(self, cell: str) -> float:
        found = _parts(cell)
        if not found:
            return math.nan
        hour, minute, second = (int(found[part] or 0) for part in ("hour", "minute", "second"))
        # A spreadsheet shows a time with a fraction as 17:36.8, without its hour, and any other as 9:17.
        if not found["hour"] and not found["part"]:
            hour, minute, second = minute, second, 0
        if found["half"]:
            hour = hour % 12 + (12 if found["half"].upper() == "PM" else 0)
        time_s = 3600 * hour + 60 * minute + second + float(f"0.{found['part'] or 0}")
        if offset := found["offset"]:
            time_s -= int(offset[0] + "1") * (3600 * int(offset[1:3]) + 60 * int(offset[-2:]))
        day = self._day(found["date"] + (found["year"] or "")) if found["date"] else None
        if day is None:
            self.wraps_after_s = 3600 if found["part"] and not found["hour"] else DAY_S
            return time_s
        return day * DAY_S + time_s

    def _day(self, text: str) -> int | None:
        if text not in self._days:
            readings = days_since_1970(text)
            if not readings:
                return None
            if self._last_readings and not re.match(r"\d{4}", text):
                self._last_day += min((new - old for new in readings for old in self._last_readings), key=abs)
            else:
                self._last_day = readings[0]
            self._days[text], self._last_readings = self._last_day, readings
        return self._days[text]

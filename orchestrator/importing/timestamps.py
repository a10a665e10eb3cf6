"""The times in a log, as seconds."""

import re
from datetime import date

import numpy as np

_CLOCK = re.compile(
    r"(?:^|[ T_])(\d{1,2}):(\d\d)(?::(\d\d(?:[.,]\d{1,12})?))? ?([AP]M)? ?(Z|UTC|[+-]\d\d:?\d\d)?$", re.I
)
DAY_S = 86400


def is_timestamp(cell: str) -> bool:
    return bool(_CLOCK.search(cell))


class Timestamps:
    """Only differences matter, so a date whose order of day and month is unclear is taken as the nearer one."""

    def __init__(self) -> None:
        self._date, self._ordinals, self._day, self._last_s = "", set[int](), 0, 0.0

    def _turn_to(self, text: str) -> None:
        found = re.fullmatch(r"(\d{4})(\d\d)(\d\d)", text) or re.fullmatch(r"(\d{1,4})\D(\d\d?)\D(\d{1,4})", text)
        a, b, c = map(int, found.groups()) if found else (0, 0, 0)
        ordinals = set()
        for year, month, day in [(a, b, c)] if a > 31 else [(c, a, b), (c, b, a)]:
            try:
                ordinals.add(date(year, month, day).toordinal())
            except ValueError:
                continue
        if self._date:
            self._day += min((new - old for new in ordinals for old in self._ordinals), key=abs, default=1)
        self._date, self._ordinals = text, ordinals

    def seconds(self, cell: str) -> float | None:
        found = _CLOCK.search(cell)
        if not found:
            return None
        hour, minute, second, half, offset = found.groups()
        hours = int(hour) % 12 + 12 * (half.upper() == "PM") if half else int(hour)
        of_day_s = 3600 * hours + 60 * int(minute) + float((second or "0").replace(",", "."))
        if (text := cell[: found.start()].strip(" ,")) != self._date:
            self._turn_to(text)
        elif not text and of_day_s < self._last_s - DAY_S / 2:
            self._day += 1
        self._last_s = of_day_s
        if offset and offset[0] in "+-":
            of_day_s -= int(offset[0] + "1") * (3600 * int(offset[1:3]) + 60 * int(offset[-2:]))
        return self._day * DAY_S + of_day_s


def tidy(t_s: np.ndarray, warnings: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Times that rise strictly from 0, and the order of samples that goes with them."""
    order, steps_s = np.arange(len(t_s)), np.diff(t_s)
    back = steps_s < 0
    if back.sum() > max(2, 0.02 * len(t_s)) or back.sum() > (steps_s > 0).sum():
        order = order[::-1] if not (steps_s > 0).any() else np.argsort(t_s, kind="stable")
        t_s = t_s[order]
    elif back.any():
        warnings.append("The time jumps back (a clock change, or joined logs); the samples are taken as consecutive.")
        t_s = np.concatenate(([0.0], np.cumsum(np.where(back, np.median(steps_s), steps_s))))
    distinct = np.flatnonzero(np.diff(t_s, prepend=-np.inf) > 0)
    if 1 < len(distinct) < len(t_s):  # several samples under one coarse stamp
        last = t_s[-1] + np.median(np.diff(t_s[distinct]) / np.diff(distinct)) * (len(t_s) - distinct[-1])
        t_s = np.interp(np.arange(len(t_s)), [*distinct, len(t_s)], [*t_s[distinct], last])
    return t_s - t_s[0], order

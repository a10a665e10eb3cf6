"""When a sweep may run: windows, and start and stop times, all on a time zone's wall clock."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from zoneinfo import ZoneInfo

DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_GROUPS = {"daily": "mon-sun", "weekdays": "mon-fri", "weekends": "sat-sun"}
LONGEST_WINDOW_TEXT = 200
LAST_YEAR = 2200
NEVER = datetime(LAST_YEAR + 1, 1, 1, tzinfo=UTC).timestamp()
"""Any later time counts as this one, because the last years of the calendar overflow in some zones."""


def zone(name: str | None) -> tzinfo | None:
    """A named zone. None stands for the machine's own, as it does for `datetime`."""
    try:
        return ZoneInfo(name) if name else None
    except (KeyError, ValueError, OSError):
        raise ValueError(f'{name!r} is not a time zone; use a name like "Europe/Berlin" or "UTC"') from None


def day_number(word: str) -> int:
    for number, name in enumerate(DAYS):
        if len(word) >= 3 and name.startswith(word):
            return number
    raise ValueError(f"{word!r} is not a day; use mon to sun, a range such as mon-fri, weekdays, weekends or daily")


def _time_of_day(text: str) -> timedelta:
    found = re.fullmatch(r"([0-9]{1,2}):([0-5][0-9])(?::([0-5][0-9]))?", text)
    since = timedelta(hours=int(found[1]), minutes=int(found[2]), seconds=int(found[3] or 0)) if found else None
    if since is None or since > timedelta(days=1):
        raise ValueError(f'{text!r} is not a time of day; write it like "22:00"')
    return since


def wall_moment(day: date, since_midnight: timedelta, tz: tzinfo | None) -> float:
    """The first moment at which the wall clock shows this time or a later one."""
    wanted = datetime.combine(day, time()) + since_midnight
    moment = min(wanted.replace(tzinfo=tz, fold=fold).timestamp() for fold in (0, 1))
    while datetime.fromtimestamp(moment, tz).replace(tzinfo=None) < wanted:
        moment = (moment // 60 + 1) * 60  # the clocks skipped it
    return moment


@dataclass(frozen=True)
class Window:
    """Hours of the week. The days are those on which the window opens."""

    days: frozenset[int]
    opens: timedelta
    closes: timedelta

    @classmethod
    def parse(cls, text: str) -> "Window":
        if len(text) > LONGEST_WINDOW_TEXT:
            raise ValueError(f"{text[:80]!r} is longer than {LONGEST_WINDOW_TEXT} characters; give a list of windows")
        spaced = " ".join(text.lower().split()).replace(" to ", "-").replace("–", "-")
        plain = re.sub(r" ?([-,]) ?", r"\1", spaced).split()
        words = [word for word in plain if not word[0].isdigit()] if plain else [""]
        hours = " ".join(word for word in plain if word[0].isdigit()) or "00:00-24:00"
        days: set[int] = set()
        for word in (",".join(words) if words else "daily").split(","):
            first, _, last = _GROUPS.get(word, word).partition("-")
            days |= {
                (day_number(first) + i) % 7 for i in range((day_number(last or first) - day_number(first)) % 7 + 1)
            }
        if hours.count("-") != 1:
            raise ValueError(f'{text[:80]!r} is not a window; write it like "weekdays 22:00-07:00"')
        opens, closes = map(_time_of_day, hours.split("-"))
        if opens == timedelta(days=1):  # the next day's midnight
            days, opens = {(day + 1) % 7 for day in days}, timedelta(0)
            if closes == timedelta(0):
                raise ValueError(f'{text[:80]!r} closes as it opens; write "00:00-24:00" for the whole day')
        return cls(frozenset(days), opens, closes if closes > opens else closes + timedelta(days=1))


def weekly_hours(windows: Sequence[str]) -> list[tuple[int, timedelta, timedelta]]:
    """Each day's opening and closing. It is the same however the windows are spelt."""
    return sorted({(day, one.opens, one.closes) for one in map(Window.parse, windows) for day in one.days})


def stretches(windows: Sequence[str], now: float, tz: tzinfo | None) -> list[tuple[float, float]]:
    """When the windows open and close, from the one that is open now for two weeks. Those that touch are one."""
    today = datetime.fromtimestamp(now, tz).date()
    days = [today + timedelta(days=offset) for offset in range(-1, 16)]
    spans = sorted(
        (wall_moment(day, window.opens, tz), wall_moment(day, window.closes, tz))
        for window in map(Window.parse, windows)
        for day in days
        if day.weekday() in window.days
    )
    joined: list[tuple[float, float]] = []
    for opens, closes in spans:
        if closes <= max(now, opens):
            continue
        if joined and opens <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(closes, joined[-1][1]))
        else:
            joined.append((opens, closes))
    return joined


def next_opening(windows: Sequence[str], now: float, tz: tzinfo | None) -> tuple[float, float]:
    """The stretch that is open now, or else the next."""
    return stretches(windows, now, tz)[0]


def moment(text: str, after: float, tz: tzinfo | None) -> float:
    """A date and time, or the next time after `after` that the clock shows a time of day."""
    if re.fullmatch(r"[0-9:]+", text) and ":" in text:
        today = datetime.fromtimestamp(after, tz).date()
        candidates = (wall_moment(today + timedelta(days=offset), _time_of_day(text), tz) for offset in (0, 1, 2))
        return next(candidate for candidate in candidates if candidate > after)
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f'{text[:80]!r} is not a time; write it like "22:00" or "2030-01-31 22:00"') from None
    if parsed.year > LAST_YEAR:
        return NEVER
    if parsed.year < 1970:
        return 0.0
    return (parsed if parsed.tzinfo else parsed.replace(tzinfo=tz)).timestamp()

"""When a sweep may run: windows, start and stop times, and cron recurrence, all on a time zone's wall clock."""

import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_GROUPS = {"daily": "mon-sun", "weekdays": "mon-fri", "weekends": "sat-sun"}
_MACROS = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0", "@monthly": "0 0 1 * *"}


def zone(name: str | None) -> tzinfo | None:
    """A named zone. None stands for the machine's own, as it does for `datetime`."""
    try:
        return ZoneInfo(name) if name else None
    except (KeyError, ValueError, OSError):
        raise ValueError(f'{name!r} is not a time zone; use a name like "Europe/Berlin" or "UTC"') from None


def _day(word: str) -> int:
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


def _wall(day: date, since_midnight: timedelta, tz: tzinfo | None) -> float:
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
        plain = re.sub(r" ?([-–,]) ?", r"\1", " ".join(text[:200].lower().split())).replace("–", "-")
        *words, hours = plain.split() or [""]
        if not hours[:1].isdigit():
            words, hours = [*words, hours], "00:00-24:00"
        days: set[int] = set()
        for word in (",".join(words) if words else "daily").split(","):
            first, _, last = _GROUPS.get(word, word).partition("-")
            days |= {(_day(first) + i) % 7 for i in range((_day(last or first) - _day(first)) % 7 + 1)}
        if hours.count("-") != 1:
            raise ValueError(f'{text[:80]!r} is not a window; write it like "weekdays 22:00-07:00"')
        opens, closes = map(_time_of_day, hours.split("-"))
        return cls(frozenset(days), opens, closes if closes > opens else closes + timedelta(days=1))


def next_opening(windows: list[str], now: float, tz: tzinfo | None) -> tuple[float, float]:
    """The stretch that is open now, or else the next. Windows that touch are one stretch."""
    today = datetime.fromtimestamp(now, tz).date()
    days = [today + timedelta(days=offset) for offset in range(-1, 16)]
    spans = sorted(
        (_wall(day, window.opens, tz), _wall(day, window.closes, tz))
        for window in map(Window.parse, windows)
        for day in days
        if day.weekday() in window.days
    )
    (opens, closes), *later = [span for span in spans if span[1] > max(now, span[0])]
    for start, end in later:
        closes = max(closes, end) if start <= closes else closes
    return opens, closes


def moment(text: str, after: float, tz: tzinfo | None) -> float:
    """A date and time, or the next time after `after` that the clock shows a time of day."""
    if re.fullmatch(r"[0-9:]+", text) and ":" in text:
        today = datetime.fromtimestamp(after, tz).date()
        candidates = (_wall(today + timedelta(days=offset), _time_of_day(text), tz) for offset in (0, 1, 2))
        return next(candidate for candidate in candidates if candidate > after)
    try:
        parsed = datetime.fromisoformat(text)
        return (parsed if parsed.tzinfo else parsed.replace(tzinfo=tz)).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(f'{text[:80]!r} is not a time; write it like "22:00" or "2030-01-31 22:00"') from None


def _weekdays(field: str) -> str:
    """crontab's weekdays (0 and 7 are Sunday) as names, because APScheduler counts from Monday."""
    days = set()
    for part in field.split(","):
        span, _, step = part.partition("/")
        first, _, last = ("0-6" if span == "*" else span).partition("-")
        low, high = (int(word) if word.isdigit() else (_day(word) + 1) % 7 for word in (first, last or first))
        if max(low, high) > 7:
            raise ValueError("weekdays run from 0 to 7")
        high = 7 if step and not last else high
        days |= {(day - 1) % 7 for day in range(low, high + 1 + 7 * (high < low), int(step or 1))}
    return ",".join(DAYS[day][:3] for day in sorted(days))


def _triggers(cron: str) -> list[Any]:
    from apscheduler.triggers.cron import CronTrigger

    minute, hour, day, month, weekday = _MACROS.get(cron.strip().lower(), cron.lower()).split()
    days = {"day": day, "day_of_week": _weekdays(weekday)}
    # crontab fires when either day field matches, if both are restricted; APScheduler would want both.
    alternatives = [days] if "*" in (day[0], weekday[0]) else [{name: value} for name, value in days.items()]
    return [CronTrigger(minute=minute, hour=hour, month=month, timezone=UTC, **one) for one in alternatives]


def next_recurrence(cron: str, after: float, tz: tzinfo | None) -> float:
    """The first firing after `after`. Triggers see the bare wall clock, so a repeated hour fires once."""
    try:
        triggers = _triggers(cron[:200])
        wall = datetime.fromtimestamp(after, tz).replace(tzinfo=UTC, microsecond=0, fold=0)
        while True:
            firings = (trigger.get_next_fire_time(None, wall + timedelta(seconds=1)) for trigger in triggers)
            wall = min(firing for firing in firings if firing)
            found = _wall(wall.date(), timedelta(hours=wall.hour, minutes=wall.minute), tz)
            if found > after:
                return found
    except ValueError as error:
        raise ValueError(f'{cron[:80]!r} is not a cron line that fires ({error}); try "0 22 * * 1-5"') from None

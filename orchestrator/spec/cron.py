"""Lines as crontab(5) reads them, as APScheduler's triggers. Its own reading of them differs in every field."""

import re
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any, NamedTuple

from orchestrator.spec.nights import DAYS, wall_moment

LONGEST_LINE = 500
"""Room to list every value of every field."""
MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
MACROS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class Field(NamedTuple):
    name: str
    lowest: int
    highest: int
    words: tuple[str, ...] = ()
    """The names of its values, from the lowest on."""

    def number(self, word: str) -> int:
        for offset, name in enumerate(self.words):
            if len(word) >= 3 and name.startswith(word):
                return self.lowest + offset
        if not (word.isascii() and word.isdigit() and self.lowest <= int(word) <= self.highest):
            raise ValueError(f"the {self.name} runs from {self.lowest} to {self.highest}, and {word!r} is none of them")
        return int(word)

    def values(self, text: str) -> set[int]:
        found: set[int] = set()
        for part in text.split(","):
            parsed = re.fullmatch(r"(?:\*|(\w+)(?:-(\w+))?)(?:/0*([1-9][0-9]*))?", part)
            if not parsed:
                raise ValueError(f"{part!r} is not a value, a range or a range with a step")
            first, last, step = parsed.groups()
            low = self.number(first) if first else self.lowest
            high = self.number(last) if last else self.highest
            if first and not last and not step:
                high = low
            if high < low and self is WEEKDAY:  # such as fri-mon
                high += 7
            if high < low:
                raise ValueError(f"the range {part!r} runs backwards")
            found.update(range(low, high + 1, int(step or 1)))
        return found


MINUTE = Field("minute", 0, 59)
HOUR = Field("hour", 0, 23)
DAY = Field("day of the month", 1, 31)
MONTH = Field("month", 1, 12, MONTHS)
WEEKDAY = Field("weekday", 0, 7, (DAYS[-1], *DAYS[:-1]))


def _listed(field: Field, text: str) -> str:
    return ",".join(map(str, sorted(field.values(text))))


def _triggers(line: str) -> list[Any]:
    from apscheduler.triggers.cron import CronTrigger

    if len(line) > LONGEST_LINE:
        raise ValueError(f"it is longer than {LONGEST_LINE} characters")
    fields = MACROS.get(line, line).split()
    if len(fields) != 5:
        raise ValueError(f"it needs five fields, or one of {', '.join(MACROS)}")
    minute, hour, day, month, weekday = fields
    # crontab counts from Sunday, and APScheduler from Monday.
    weekdays = sorted({(number - 1) % 7 for number in WEEKDAY.values(weekday)})
    by_date = {"day": day if day == "last" else _listed(DAY, day)}
    by_weekday = {"day_of_week": ",".join(map(str, weekdays))}
    # crontab fires when either day field matches, if both are restricted.
    either = not day.startswith("*") and not weekday.startswith("*")
    times = {"minute": _listed(MINUTE, minute), "hour": _listed(HOUR, hour), "month": _listed(MONTH, month)}
    alternatives = [by_date, by_weekday] if either else [by_date | by_weekday]
    return [CronTrigger(timezone=UTC, **times, **days) for days in alternatives]


def next_recurrence(line: str, after: float, tz: tzinfo | None) -> float:
    """The first firing after `after`. Triggers see the bare wall clock, so a repeated hour fires once."""
    try:
        triggers = _triggers(line.strip().lower())
        wall = datetime.fromtimestamp(after, tz).replace(tzinfo=UTC, microsecond=0, fold=0)
        while True:
            firings = [trigger.get_next_fire_time(None, wall + timedelta(seconds=1)) for trigger in triggers]
            if not any(firings):
                raise ValueError("no date matches it")
            wall = min(filter(None, firings))
            found = wall_moment(wall.date(), timedelta(hours=wall.hour, minutes=wall.minute), tz)
            if found > after:
                return found
    except ValueError as error:
        raise ValueError(f'{line[:80]!r} is not a cron line that fires ({error}); try "0 22 * * 1-5"') from None

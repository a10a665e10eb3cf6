"""Counting a continuous job's work from its output, which may hold several progress bars."""

from typing import NamedTuple

import regex

from orchestrator.job.lines import TimedLines, settled_matches
from orchestrator.job.numbers import caught, is_usable

MOST_BARS = 100
_DRAWN_BAR = regex.compile(r"%\||━")
_TOTAL = regex.compile(r"/(\d{1,18})")
_PREPARATION = regex.compile(r"\s*(Loading|Downloading|Fetching|Resolving|Writing|Map|Filter|Generating \w+ split)\b")
"""The titles of the bars that Hugging Face's libraries draw while they load and save."""

Bar = int | None
"""A bar is known by the total that it counts to. None stands for lines that are no bar."""


class CountIncrease(NamedTuple):
    """A moment at which the count went up."""

    t_s: float
    done: float
    bar: Bar
    stretch: int
    """Two counts can be subtracted only within a stretch. One ends when the count goes back or another bar moves."""


class ProgressCounter:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._counts: dict[Bar, float] = {}
        self._stretch = 0
        self._taken_from_line = 0
        self._keeps_to_its_bar = False
        self.latest: CountIncrease | None = None

    @property
    def has_matched(self) -> bool:
        return bool(self._counts)

    @property
    def totals(self) -> list[int]:
        """What each of the bars seen counts to."""
        return [bar for bar in self._counts if bar is not None]

    def keep_to(self, reached: CountIncrease) -> None:
        """Count only this bar from now on, so that an evaluation's steps are never compared with training's."""
        self._keeps_to_its_bar = True
        self.latest = reached

    def restart(self) -> None:
        """The same job starts again."""
        self._counts.clear()
        self._stretch += 1
        self._taken_from_line = 0

    def hear(self, heard: TimedLines) -> None:
        found = settled_matches(self._pattern, heard)
        for match in found[self._taken_from_line :]:
            self._take(match, heard.t_s)
        self._taken_from_line = 0 if heard.finished else max(self._taken_from_line, len(found))

    def _take(self, match: regex.Match[str], t_s: float) -> None:
        text = match.string
        line_end = text.find("\n", match.end())
        line = text[text.rfind("\n", 0, match.start() + 1) + 1 : line_end if line_end >= 0 else None]
        is_bar = bool(_DRAWN_BAR.search(line))
        if is_bar and (title := _PREPARATION.match(line)) and title[1] not in self._pattern:
            return
        if not match.groups():
            self._count(None, self._counts.setdefault(None, 0) + 1, t_s)
        elif (count := caught(match)) and is_usable(count.value):
            total = _TOTAL.match(text, match.end(1)) if is_bar else None
            self._count(int(total[1]) if total else None, count.value, t_s)

    def _count(self, bar: Bar, done: float, t_s: float) -> None:
        before = self._counts.pop(bar, None)
        self._counts[bar] = done
        if len(self._counts) > MOST_BARS:
            del self._counts[next(iter(self._counts))]
        if done == before:  # merely drawn again
            return
        is_another_bar = self.latest is not None and bar != self.latest.bar
        went_up = before is not None and done > before
        if is_another_bar or not went_up:
            self._stretch += 1
        if went_up and not (is_another_bar and self._keeps_to_its_bar):
            self.latest = CountIncrease(t_s, done, bar, self._stretch)

"""Live output as timed lines. A progress bar never ends its line, so an unfinished line is heard as well."""

from collections.abc import Iterator
from typing import NamedTuple

import regex

from orchestrator.errors import RunFailure
from orchestrator.textfile import without_colours

_TITLE_OR_HYPERLINK = regex.compile(r"\x1b\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)")
LONGEST_LINE = 1 << 16
LONGEST_UNFINISHED = 4096
"""An unfinished line is searched again each time it grows, so a longer one has to wait for its end."""
LONGEST_SHOWN = 200
SEARCH_TIMEOUT_S = 0.25


def plain(raw: bytes) -> str:
    """Output without a terminal's control codes, and with a progress bar's carriage returns as line ends."""
    text = raw.decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n").replace("\b", "")
    if "\x1b]" in text:
        text = _TITLE_OR_HYPERLINK.sub("", text)
    return without_colours(text)


class TimedLines(NamedTuple):
    """Whole lines, or one unfinished line. That is heard again, from its start, when it grows and when it ends."""

    raw: bytes
    t_s: float
    """When the text arrived, which for a line may be long before its end did."""
    finished: bool = True
    redrawn: bool = False
    """Whether it follows a carriage return. A bar is drawn in one go, so it is whole without an end."""


class LineSplitter:
    def __init__(self) -> None:
        self._unfinished = TimedLines(b"", 0.0, finished=False)
        self._recent = b""

    def feed(self, data: bytes, t_s: float) -> list[TimedLines]:
        if not data:
            return []
        self._recent = (self._recent + data[-LONGEST_UNFINISHED:])[-LONGEST_UNFINISHED:]
        begun, redrawn = self._unfinished.raw, self._unfinished.redrawn
        heard = []
        if begun and (ending := regex.match(rb"\r\n|\r|\n", data)):
            heard.append(TimedLines(begun + ending[0], self._unfinished.t_s))
            begun, data = b"", data[ending.end() :]
            redrawn = ending[0] == b"\r"
        data = begun + data
        cut = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if len(data) - cut > LONGEST_LINE:
            cut = len(data)
        if cut:
            heard.append(TimedLines(data[:cut], t_s))
            redrawn = data[:cut].endswith(b"\r")
        self._unfinished = TimedLines(data[cut:], t_s, finished=False, redrawn=redrawn)
        if 0 < len(self._unfinished.raw) <= LONGEST_UNFINISHED:
            heard.append(self._unfinished)
        return heard

    def flush(self) -> list[TimedLines]:
        """The last line, once no more will come."""
        last, self._unfinished = self._unfinished, TimedLines(b"", 0.0, finished=False)
        return [TimedLines(last.raw, last.t_s)] if last.raw else []

    def last_lines(self, count: int) -> list[str]:
        """The latest lines that are not blank, fit to be shown. A bar is narrowed, so that its count stays in view."""
        lines = [line for line in plain(self._recent).split("\n") if line.strip()][-count:]
        narrowed = [regex.sub(r"\|[ #\d▏▎▍▌▋▊▉█]{20,}\|", "|…|", line).strip() for line in lines]
        return [regex.sub(r"\p{Cc}", " ", line)[:LONGEST_SHOWN] for line in narrowed]


def matches(pattern: str, text: str, start: int = 0) -> Iterator[regex.Match[str]]:
    """Matches in live output, where a slow pattern would hold the job up."""
    try:
        yield from regex.finditer(pattern, text, regex.MULTILINE, pos=start, timeout=SEARCH_TIMEOUT_S)
    except TimeoutError:
        raise RunFailure(f"the regex {pattern!r} is too slow on this output; simplify it") from None


def settled_matches(pattern: str, heard: TimedLines) -> list[regex.Match[str]]:
    """The matches that more text cannot change. "step 1" may yet become "step 12", unless it is a bar's."""
    text = plain(heard.raw)
    found = list(matches(pattern, text))
    if heard.finished or heard.redrawn or not found:
        return found
    spans_if_continued = {match.span() for match in matches(pattern, text + "0")}
    return [match for match in found if match.span() in spans_if_continued]

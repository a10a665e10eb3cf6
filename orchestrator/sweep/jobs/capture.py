"""Keeping a bounded part of output that may run to gigabytes."""

from collections import deque
from collections.abc import Sequence

import regex

from orchestrator.job.lines import SEARCH_TIMEOUT_S, plain

_LINE_REACH = 4096
"""How much of a line is kept on either side of a match."""
_QUOTED_BYTES = 2000


class Capture:
    """The beginning, the end, and from the middle only the lines that one of `patterns` matches."""

    def __init__(self, limit_bytes: int, patterns: Sequence[str] = ()) -> None:
        self._quarter = limit_bytes // 4
        self._patterns = [regex.compile(pattern, regex.MULTILINE) for pattern in patterns]
        self._head = bytearray()
        self._tail = bytearray()
        self._saved: deque[str] = deque()
        self._saved_size = 0
        self._dropped = 0
        self.complete = True

    def add(self, lines: bytes) -> None:
        if not self._tail and len(self._head) + len(lines) <= self._quarter:
            self._head += lines
            return
        self._tail += lines
        if (excess := len(self._tail) - 2 * self._quarter) > 0:
            cut = self._tail.find(b"\n", excess + self._quarter // 4, excess + self._quarter) + 1 or excess
            if self._patterns:
                self._salvage(plain(bytes(self._tail[:cut])))
            self._dropped += cut
            del self._tail[:cut]

    def _salvage(self, text: str) -> None:
        spans = set()
        try:
            for pattern in self._patterns:
                for match in pattern.finditer(text, timeout=SEARCH_TIMEOUT_S):
                    start = text.rfind("\n", max(0, match.start() - _LINE_REACH), match.start()) + 1
                    end = text.find("\n", max(match.start(), match.end() - 1), match.end() + _LINE_REACH)
                    spans.add((start or max(0, match.start() - _LINE_REACH), match.end() if end < 0 else end))
        except TimeoutError:
            self._patterns = []
            self.complete = False
        for start, end in sorted(spans):
            self._saved.append(text[start:end] + "\n")
            self._saved_size += end - start + 1
        while self._saved_size > self._quarter:
            self._saved_size -= len(self._saved.popleft())
            self.complete = False

    def text(self) -> str:
        middle = f"[… output cut: {self._dropped:,} bytes …]\n{''.join(self._saved)}" if self._dropped else ""
        return plain(bytes(self._head)) + middle + plain(bytes(self._tail))

    def last_lines(self, count: int = 10) -> str:
        recent = bytes(self._head[-_QUOTED_BYTES:] + self._tail[-_QUOTED_BYTES:])[-_QUOTED_BYTES:]
        return "\n".join(plain(recent).strip().split("\n")[-count:])

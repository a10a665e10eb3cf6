"""Text files as people really save them."""

import codecs
import contextlib
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from orchestrator.errors import InputError

LARGEST_BYTES = 2 << 30
LONGEST_LINE = 1 << 16


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if head[:200].count(0) > len(head[:200]) // 3:
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8-sig"


def without_colours(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;?]{0,32}[A-Za-z]", "", text) if "\x1b" in text else text


def decode(raw: bytes) -> str:
    return io.TextIOWrapper(io.BytesIO(raw), _encoding(raw), errors="replace").read()


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """The numbered, non-blank lines of a file, which may be gzipped. It is streamed, never held whole."""
    too_large = InputError(f"{path} is over the limit of 2 GiB. Split it, for example with `split -C 1G`.")
    try:
        with contextlib.ExitStack() as stack:
            if path.stat().st_size > LARGEST_BYTES:
                raise too_large
            raw: Any = stack.enter_context(path.open("rb", buffering=LONGEST_LINE))
            if raw.peek(2).startswith(b"\x1f\x8b"):
                raw = io.BufferedReader(stack.enter_context(gzip.GzipFile(fileobj=raw)), LONGEST_LINE)
            head = raw.peek(LONGEST_LINE)
            if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
                raise InputError(f"{path} is a spreadsheet or an archive. Save it as CSV.")
            text: IO[str] = io.TextIOWrapper(raw, _encoding(head), errors="replace")
            size = 0
            for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE), ""), 1):
                size += len(line)
                if size > LARGEST_BYTES:
                    raise too_large
                if len(line) == LONGEST_LINE:
                    raise InputError(f"{path}, line {number}, is over 64 KiB long. Is this a text log?")
                if line.strip(' \t\n,;|"\x00\x1a\xa0'):
                    yield number, line.rstrip("\n").lstrip("\ufeff").replace("\x00", "")
    except (OSError, EOFError, UnicodeError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None

"""Text files as people really save them."""

import io
import re
from typing import IO

FORMULA = r"^(\s*[=+\-@]|[\t\r])"
"""The start of a cell that a spreadsheet would run. An apostrophe before it keeps it text."""
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def as_text(stream: IO[bytes], head: bytes) -> IO[str]:
    """A stream that begins with `head`, as text whose lines end in a line feed."""
    import chardet

    found = chardet.detect(head, include_encodings=_ENCODINGS, no_match_encoding="utf-8", compat_names=False)
    # ASCII is found soonest, and what follows such a start is most likely UTF-8.
    encoding = "utf-8" if found["encoding"] in (None, "ascii") else found["encoding"]
    return io.TextIOWrapper(stream, encoding, errors="replace")


def decode(raw: bytes) -> str:
    return as_text(io.BytesIO(raw), raw).read()


def without_colours(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;?]{0,32}[A-Za-z]", "", text) if "\x1b" in text else text

"""Text files as people really save them."""

import io
import json
import re
from typing import IO

FORMULA = r"^(\s*[=+\-@]|[\t\r])"
"""The start of a cell that a spreadsheet would run. An apostrophe before it keeps it text."""
UNREADABLE = "\N{REPLACEMENT CHARACTER}"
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


def decode_unicode(raw: bytes) -> str:
    """For the site's configuration: chardet's models would stay in the daemon and in each job's watcher, at 35 MB.

    A byte of an older encoding becomes UNREADABLE.
    """
    return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw), errors="replace").read()


def without_colours(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;?]{0,32}[A-Za-z]", "", text) if "\x1b" in text else text

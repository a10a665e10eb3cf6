"""A file's text in blocks of whole lines, so that a large log is never held whole."""

import contextlib
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, cast

from orchestrator.errors import InputError
from orchestrator.textfile import as_text, without_colours

LARGEST_BYTES = 2 << 30
BLOCK_CHARACTERS = 1 << 20
HEAD_BYTES = 1 << 14
MOST_LINES_IN_A_CELL = 10
_BINARY = {
    b"PK\x03\x04": "a spreadsheet or an archive",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"PAR1": "a Parquet file",
    b"SQLite format": "a database",
}

Progress = Callable[[str, float], None]
"""Is told what is being done, and the share of it that is finished."""


def no_progress(task: str, share: float) -> None:
    """Show nothing."""


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[IO[str], Callable[[], float]]]:
    """The text of a file, which may be gzipped, and a function that gives the share read so far."""
    try:
        size = path.stat().st_size
        if size > LARGEST_BYTES:
            raise _too_large(path)
        with io.BufferedReader(cast(io.RawIOBase, path.open("rb", buffering=0)), HEAD_BYTES) as file:
            stream = file
            if stream.peek(2).startswith(b"\x1f\x8b"):
                stream = io.BufferedReader(cast(io.RawIOBase, gzip.GzipFile(fileobj=file)), HEAD_BYTES)
            head = stream.peek(HEAD_BYTES)
            for start, kind in _BINARY.items():
                if head.startswith(start):
                    raise InputError(f"{path} is {kind}. Save it as CSV.")
            yield as_text(stream, head), lambda: file.tell() / size if size else 0.0
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _too_large(path: Path) -> InputError:
    return InputError(f"{path} is over the limit of 2 GiB. Split it, for example with `split -C 1G`.")


def _cleaned(block: str) -> str:
    """Without what terminals, crashes and joined files leave behind."""
    for stray in "\x00\x1a\ufeff":
        block = block.replace(stray, "")
    return without_colours(block).replace("\xa0", " ")


def text_blocks(path: Path, progress: Progress = no_progress) -> Iterator[str]:
    with opened(path) as (text, share_read):
        size = 0
        while block := text.read(BLOCK_CHARACTERS):
            block += text.readline(BLOCK_CHARACTERS)
            for _ in range(MOST_LINES_IN_A_CELL):
                if '"' not in block or block.count('"') % 2 == 0:
                    break
                block += text.readline(BLOCK_CHARACTERS)
            size += len(block)
            if size > LARGEST_BYTES:
                raise _too_large(path)
            yield _cleaned(block)
            progress("Reading", share_read())

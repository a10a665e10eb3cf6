"""A file's text in blocks of whole lines, so that a large log is never held whole."""

import gzip
import itertools
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError
from orchestrator.importing import converted
from orchestrator.textfile import as_text, without_colours

LARGEST_BYTES = 2 << 30
BLOCK_CHARACTERS = 1 << 20
HEAD_BYTES = 1 << 14
MOST_LINES_IN_A_CELL = 10
_STRAYS = {"\x00": "", "\x1a": "", "\ufeff": "", "\xa0": " "}
_BINARY = (b"PAR1", b"SQLite format")

Progress = Callable[[str, float], None]
"""Is told what is being done, and the share of it that is finished."""


def no_progress(task: str, share: float) -> None:
    """Show nothing."""


def text_blocks(path: Path, progress: Progress = no_progress, sheet: str | None = None) -> Iterator[str]:
    """A workbook and JSON records come as CSV."""
    blocks = _blocks(path, progress, sheet)
    first = next(blocks, "")
    if converted.holds_records(first) and '"tune_params' not in first:  # Kernel Tuner's cache has its own reader
        return converted.records_as_csv(path, first, blocks)
    return itertools.chain([first], blocks)


def _blocks(path: Path, progress: Progress, sheet: str | None) -> Iterator[str]:
    """The file may be gzipped. What terminals, crashes and joined files leave behind is removed."""
    try:
        size, characters = path.stat().st_size, 0
        with path.open("rb", HEAD_BYTES) as file:
            stream: Any = file
            if stream.peek(2).startswith(b"\x1f\x8b"):
                stream = gzip.GzipFile(fileobj=file)
            head = stream.peek(HEAD_BYTES)
            if head.startswith(converted.WORKBOOK_STARTS):
                yield converted.workbook_as_csv(path, sheet)
                return
            if head.startswith(_BINARY):
                raise InputError(f"{path} is a database or a Parquet file. Save it as CSV.")
            text = as_text(stream, head)
            while block := text.read(BLOCK_CHARACTERS):
                block += text.readline(BLOCK_CHARACTERS)
                for _ in range(MOST_LINES_IN_A_CELL):
                    if '"' not in block or block.count('"') % 2 == 0:
                        break
                    block += text.readline(BLOCK_CHARACTERS)
                characters += len(block)
                if max(size, characters) > LARGEST_BYTES:
                    raise InputError(f"{path} is over the limit of 2 GiB. Split it, for example with `split -C 1G`.")
                for stray, replacement in _STRAYS.items():
                    if stray in block:  # Looking is ten times as fast as replacing nothing.
                        block = block.replace(stray, replacement)
                yield without_colours(block)
                progress("Reading", file.tell() / size if size else 0.0)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None

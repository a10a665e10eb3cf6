"""A file's text in blocks of whole lines, so that a large log is never in memory. Workbooks and JSON come as CSV."""

import csv
import gzip
import io
import itertools
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.errors import InputError, suggest
from orchestrator.importing.columns import listed
from orchestrator.textfile import as_text, without_colours

WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
LARGEST_WHOLE_BYTES = 256 << 20
"""A workbook, unpacked, or one JSON array. Each is held in memory."""
_RECORDS = re.compile(r'\s*(\[\s*\{\s*"|\{\s*".*\}\s*$)', re.MULTILINE)
_DEEPEST = 4
LARGEST_BYTES = 2 << 30
BLOCK_CHARACTERS = 1 << 20
HEAD_BYTES = 1 << 14
MOST_LINES_IN_A_CELL = 10
_STRAYS = {"\x00": "", "\x1a": "", "\ufeff": "", "\xa0": " "}
_BINARY = (b"PAR1", b"SQLite format")
Progress = Callable[[str, float], None]
"""Is told what is being done, and the share of it that is finished."""


def _cell(value: object) -> object:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return int(value)
    return " ".join(value.split()) if isinstance(value, str) else value


def _as_csv(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _too_large(path: Path) -> InputError:
    return InputError(f"{path} holds over {LARGEST_WHOLE_BYTES >> 20} MiB, the limit for its format. Save it as CSV.")


def workbook_as_csv(path: Path, sheet: str | None) -> str:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        size_bytes = path.stat().st_size
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                size_bytes = sum(member.file_size for member in archive.infolist())
        if size_bytes > LARGEST_WHOLE_BYTES:
            raise _too_large(path)
        with path.open("rb") as file:
            workbook = CalamineWorkbook.from_filelike(file)
        names = workbook.sheet_names
        if sheet is not None and sheet not in names:
            raise InputError(f"--sheet: {path} has no sheet {sheet!r}. {suggest(sheet, names)}")
        filled = [name for name in ([sheet] if sheet else names) if workbook.get_sheet_by_name(name).height > 1]
        if len(filled) > 1:
            raise InputError(f"{path} has the sheets {listed(filled)}. Choose one with --sheet NAME.")
        return _as_csv(workbook.get_sheet_by_name(filled[0]).to_python()) if filled else ""
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is an archive or a damaged workbook ({error}). Unpack it, or save it as CSV."
        ) from None


def holds_records(text: str) -> bool:
    """Whether a file that starts so has a JSON object on each line, or one array of objects."""
    return bool(_RECORDS.match(text))


def _flat(value: object, name: str = "", depth: int = 0) -> Iterator[tuple[str, object]]:
    """Nested keys are joined by points, as in gpus.0.power."""
    if not isinstance(value, dict | list):
        yield name, value
    elif depth < _DEEPEST:
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flat(inner, f"{name}.{key}" if name else str(key), depth + 1)


def _lines_of_records(path: Path, blocks: Iterable[str]) -> Iterator[list[object]]:
    """A last line that was cut off is left out, as in any log. A blank one keeps its place, for messages."""
    number = 0
    for block in blocks:
        records = []
        for line in block.removesuffix("\n").split("\n"):
            number += 1
            try:
                records.append(json.loads(line) if line.strip() else {})
            except (ValueError, RecursionError):
                if not block.endswith(line):
                    raise InputError(f"{path}, line {number}: this is no JSON object. Mend or remove it.") from None
        yield records


def _array_of_records(path: Path, blocks: Iterable[str]) -> Iterator[list[object]]:
    parts = []
    for block in blocks:
        parts.append(block)
        if sum(map(len, parts)) > LARGEST_WHOLE_BYTES:
            raise _too_large(path)
    try:
        yield json.loads("".join(parts))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is no valid JSON: {error}. Mend it.") from None


def records_as_csv(path: Path, first: str, rest: Iterable[str]) -> Iterator[str]:
    """The columns are the keys that the first block of the file has."""
    read = _array_of_records if first.lstrip().startswith("[") else _lines_of_records
    names: list[str] = []
    for records in read(path, itertools.chain([first], rest)):
        rows = [dict(_flat(record)) for record in records]
        header = [] if names else [names := list({name: None for row in rows for name in row})]
        yield _as_csv([*header, *(map(row.get, names) for row in rows)])


def no_progress(task: str, share: float) -> None:
    """Show nothing."""


class Text(NamedTuple):
    first: str
    """The first block."""
    rest: Iterator[str]
    added_lines: int = 0
    """Those at its top that the file itself does not have."""


def text_blocks(path: Path, progress: Progress = no_progress, sheet: str | None = None) -> Text:
    """A workbook and JSON records come as CSV."""
    blocks = _blocks(path, progress, sheet)
    first = next(blocks, "")
    if holds_records(first) and '"tune_params' not in first:  # Kernel Tuner's cache has its own reader
        blocks = records_as_csv(path, first, blocks)
        return Text(next(blocks, ""), blocks, added_lines=1)
    return Text(first, blocks)


def _blocks(path: Path, progress: Progress, sheet: str | None) -> Iterator[str]:
    """The file may be gzipped. What terminals, crashes and joined files leave behind is removed."""
    try:
        size, characters = path.stat().st_size, 0
        with path.open("rb", HEAD_BYTES) as file:
            stream: Any = file
            if stream.peek(2).startswith(b"\x1f\x8b"):
                stream = gzip.GzipFile(fileobj=file)
            head = stream.peek(HEAD_BYTES)
            if head.startswith(WORKBOOK_STARTS):
                yield workbook_as_csv(path, sheet)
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

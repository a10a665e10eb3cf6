"""Rows as CSV, JSON, Markdown or Parquet."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import IO, Any

from orchestrator.errors import InputError
from orchestrator.records import Json

PARQUET_BATCH_ROWS = 100_000


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.12g}"
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)


def _csv_cell(value: Any) -> str:
    """A spreadsheet would run text that starts like a formula; a leading apostrophe keeps it text."""
    return "'" + value if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else _text(value)


def _markdown_cell(value: Any) -> str:
    if not isinstance(value, str):
        return f"{value:.6g}" if isinstance(value, float) else _text(value)
    escaped = re.sub(r"([\\|`*\[\]])", r"\\\1", " ".join(value.splitlines()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def write_csv(file: IO[str], columns: Sequence[str], rows: Iterable[Json]) -> None:
    # The writer quotes a carriage return only if its lines end in one, so ours are changed afterwards.
    writer = csv.writer(SimpleNamespace(write=lambda line: file.write(line.removesuffix("\r\n") + "\n")))
    writer.writerow(map(_csv_cell, columns))
    writer.writerows([_csv_cell(row.get(name)) for name in columns] for row in rows)


def write_json(file: IO[str], columns: Sequence[str], rows: Iterable[Json]) -> None:
    file.write("[")
    for index, row in enumerate(rows):
        if index:
            file.write(",\n")
        file.write(json.dumps({name: row.get(name) for name in columns}))
    file.write("]\n")


def write_markdown(file: IO[str], columns: Sequence[str], rows: Iterable[Json]) -> None:
    def write_line(cells: Iterable[Any]) -> None:
        file.write(f"| {' | '.join(map(_markdown_cell, cells))} |\n")

    write_line(columns)
    write_line("---" for _ in columns)
    for row in rows:
        write_line(row.get(name) for name in columns)


TEXT_WRITERS = {"csv": write_csv, "json": write_json, "markdown": write_markdown}
"""Each streams, so that millions of samples need no memory."""


def write_parquet(file: IO[bytes], columns: list[str], rows: Iterable[Json], types: dict[str, str]) -> None:
    """With `types` for every column the rows are streamed; otherwise the types come from all the values."""
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise InputError("Parquet needs pyarrow: pip install 'sweepctl[parquet]'.") from None

    def table(batch: list[Json]) -> Any:
        arrays = []
        for name in columns:
            values = [row.get(name) for row in batch]
            try:
                arrays.append(pa.array(values, types.get(name)))
            except (pa.ArrowException, OverflowError):  # a parameter that mixes numbers and text
                arrays.append(pa.array([None if value is None else _text(value) for value in values]))
        return pa.table(arrays, names=columns)

    remaining = iter(rows)
    size = PARQUET_BATCH_ROWS if types else None
    first = table(list(itertools.islice(remaining, size)))
    with pq.ParquetWriter(file, first.schema) as writer:
        writer.write_table(first)
        while batch := list(itertools.islice(remaining, size)):
            writer.write_table(table(batch))

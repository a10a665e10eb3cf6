"""Results as rows, and rows as CSV, JSON, Markdown or Parquet."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from types import SimpleNamespace
from typing import IO, Any

from orchestrator.errors import InputError
from orchestrator.records import KNOBS, RUN_COLUMNS, Run, Sweep

Row = dict[str, Any]


def run_columns(sweep: Sweep, runs: Sequence[Run]) -> list[str]:
    params = [*sweep.spec.get("sweep", {}).get("params", ()), *(name for run in runs for name in run.params)]
    metrics = [*sweep.spec.get("workload", {}).get("metrics", ()), *(name for run in runs for name in run.metrics)]
    return list(dict.fromkeys(["sweep", "gpu_uuid", *KNOBS, *params, *RUN_COLUMNS, *metrics]))


def run_row(sweep: Sweep, run: Run) -> Row:
    started_at = (
        datetime.fromtimestamp(run.started_at, UTC).isoformat(timespec="milliseconds") if run.started_at else None
    )
    ours = {"sweep": sweep.id, "gpu_uuid": sweep.gpu_uuid, "simulated": sweep.simulated, "run_id": run.id}
    ours |= {"flags": ";".join(run.flags), "started_at": started_at}
    return run.metrics | run.params | {name: getattr(run, name, None) for name in (*KNOBS, *RUN_COLUMNS)} | ours


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.12g}"
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _csv_cell(value: Any) -> str:
    """A spreadsheet would run text that starts like a formula; a leading apostrophe keeps it text."""
    return "'" + value if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else _text(value)


def _markdown_cell(value: Any) -> str:
    if not isinstance(value, str):
        return f"{value:.6g}" if isinstance(value, float) else _text(value)
    escaped = re.sub(r"([\\|`*\[\]])", r"\\\1", " ".join(value.splitlines()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def write_text(file: IO[str], form: str, columns: list[str], rows: Iterable[Row]) -> None:
    """Streams, so that millions of samples need no memory."""
    cells: Iterable[list[Any]] = ([row.get(name) for name in columns] for row in rows)
    if form == "csv":
        # The writer quotes a carriage return only if its lines end in one, so ours are changed afterwards.
        writer = csv.writer(SimpleNamespace(write=lambda line: file.write(line[:-2] + "\n")))
        writer.writerow(map(_csv_cell, columns))
        writer.writerows(map(_csv_cell, row) for row in cells)
    elif form == "json":
        file.write("[")
        for number, row in enumerate(cells):
            file.write(",\n" * bool(number) + json.dumps(dict(zip(columns, row, strict=True))))
        file.write("]\n")
    else:
        heading: list[list[Any]] = [columns, ["---"] * len(columns)]
        for row in itertools.chain(heading, cells):
            file.write(f"| {' | '.join(map(_markdown_cell, row))} |\n")


def write_parquet(file: IO[bytes], columns: list[str], rows: Iterable[Row], types: dict[str, str]) -> None:
    """With `types` for every column the rows are streamed; otherwise the types come from all the values."""
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise InputError("Parquet needs pyarrow: pip install 'sweepctl[parquet]'.") from None

    def table(batch: list[Row]) -> Any:
        arrays = []
        for name in columns:
            values = [row.get(name) for row in batch]
            try:
                arrays.append(pa.array(values, types.get(name)))
            except (pa.ArrowException, OverflowError):  # a parameter that mixes numbers and text
                arrays.append(pa.array([None if value is None else _text(value) for value in values]))
        return pa.table(arrays, names=columns)

    remaining, size = iter(rows), 100_000 if types else None
    first = table(list(itertools.islice(remaining, size)))
    with pq.ParquetWriter(file, first.schema) as writer:
        writer.write_table(first)
        while batch := list(itertools.islice(remaining, size)):
            writer.write_table(table(batch))

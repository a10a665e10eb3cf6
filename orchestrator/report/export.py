"""What `export` writes of one sweep or several: rows as CSV, JSON, Markdown, LaTeX or Parquet."""

import csv
import itertools
import json
import re
import warnings
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import IO, Any

from orchestrator.answers.answer import Winner
from orchestrator.answers.quantities import unit_of_work
from orchestrator.errors import InputError, SweepctlWarning, suggest
from orchestrator.knobs import every_knob
from orchestrator.records import Json, Params
from orchestrator.report import paper
from orchestrator.report.reading import Export, export_of
from orchestrator.report.subject import Subject, coordinates

PARQUET_BATCH_ROWS = 100_000
ROWS_ON_A_PAGE = 50
MOST_LATEX_ROWS = 2000
"""pdflatex holds a whole `tabular` in its memory."""
RUN_READINGS = ("repeat", "time_s", "energy_j", "power_w")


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
    import pyarrow as pa
    import pyarrow.parquet as pq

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


def _best_row(subject: Subject, params: Params, winner: Winner | None) -> Json:
    sweep = subject.results.sweep
    row: Json = {"sweep": sweep.id, "simulated": sweep.simulated}
    if winner is None:
        return params | row | {"found": False}
    row |= {"found": True, "energy_j": winner.energy_j, "time_s": winner.time_s, "power_w": winner.power_w}
    for name, estimate in (("energy_saving", winner.effect.saving), ("slowdown", winner.effect.slowdown)):
        low, high = estimate.interval_pct or (None, None)
        row |= {f"{name}_pct": estimate.pct, f"{name}_low_pct": low, f"{name}_high_pct": high}
    row["work_unit"] = unit_of_work(sweep)
    if winner.windows:
        active = winner.windows.active
        row |= {"active_energy_saving_pct": active.saving.pct, "active_slowdown_pct": active.slowdown.pct}
    return {"sweep": sweep.id, **params, **coordinates(winner.point), **row}


def _own_export(subject: Subject, what: str, failed_too: bool) -> Export:
    if what == "best":
        rows = [_best_row(subject, *answer) | {"warnings": " ".join(subject.warnings)} for answer in subject.answers()]
        return Export(list(dict.fromkeys(["sweep", *(name for row in rows for name in row)])), rows)
    data, selection = export_of(subject.results, what, failed_too), subject.selection
    if selection.wanted and what == "samples":
        ids = {run.id for run in subject.results.attempts if selection.keeps(coordinates(run.point), run.baseline)}
        data.rows = (row for row in data.rows if row["run_id"] in ids)
    elif selection.wanted:
        data.rows = [row for row in data.rows if selection.keeps(row, row["baseline"])]
    return data


def exported(subjects: Sequence[Subject], what: str, failed_too: bool = False, columns: Sequence[str] = ()) -> Export:
    """The runs, points, samples or answers. Where there are several sweeps, each row starts with its one's label."""
    each = [_own_export(subject, what, failed_too) for subject in subjects]
    data = each[0]
    if len(each) > 1:
        names = list(dict.fromkeys(["sweep_label", *(name for one in each for name in one.columns)]))
        rows = ({"sweep_label": s.label} | row for s, one in zip(subjects, each, strict=True) for row in one.rows)
        data = Export(names, rows, data.types and data.types | {"sweep_label": "string"})
    if unknown := [name for name in columns if name not in data.columns]:
        raise InputError(f"--columns: there is no column {unknown[0]!r}. {suggest(unknown[0], data.columns)}")
    return Export(list(dict.fromkeys(columns)) or data.columns, data.rows, data.types)


def _check_length(rows: int) -> None:
    remedy = "Choose fewer with --where, or give --what best."
    if rows > MOST_LATEX_ROWS:
        raise InputError(f"A LaTeX table cannot hold over {MOST_LATEX_ROWS:,} rows. {remedy}")
    if rows > ROWS_ON_A_PAGE:
        warnings.warn(f"The table has {rows} rows, which is more than a page. {remedy}", SweepctlWarning, stacklevel=3)


def _few_run_columns(subjects: Sequence[Subject]) -> list[str]:
    places = [place for subject in subjects for place in subject.places.values()]
    knobs = [knob.name for knob in every_knob() if any(place.get(knob.name) is not None for place in places)]
    label = ["sweep_label"] if len(subjects) > 1 else []
    return [*label, *knobs, *(axis for subject in subjects for axis in subject.axes), *RUN_READINGS]


def latex_of(subjects: Sequence[Subject], what: str, failed_too: bool = False, columns: Sequence[str] = ()) -> str:
    if what == "best" and not columns:
        _check_length(sum(len(subject.answers()) for subject in subjects))
        return paper.best(subjects)
    if what == "points" and not columns:
        _check_length(sum(len(subject.places) for subject in subjects))
        return paper.points(subjects)
    data = exported(subjects, what, failed_too, columns or (_few_run_columns(subjects) if what == "runs" else ()))
    rows = list(itertools.islice(data.rows, MOST_LATEX_ROWS + 1))
    _check_length(len(rows))
    units = {unit_of_work(subject.results.sweep) for subject in subjects} if what != "runs" else {"execution"}
    return paper.columns_of(subjects, data.columns, rows, units.pop() if len(units) == 1 else "unit of work")

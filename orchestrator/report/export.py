"""What `export` writes of one sweep or several: rows as CSV, JSON, Markdown, LaTeX or Parquet."""

import csv
import io
import itertools
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import IO, TYPE_CHECKING, Any

from orchestrator.answers.answer import Winner
from orchestrator.answers.quantities import unit_of_work
from orchestrator.errors import InputError, SweepctlWarning, suggest
from orchestrator.knobs import every_knob
from orchestrator.meter.trace import COLUMNS
from orchestrator.records import Json, Params, Sample
from orchestrator.report import paper
from orchestrator.report.subject import Subject, coordinates
from orchestrator.results.loaded import Results, our_active_columns, run_columns
from orchestrator.textfile import FORMULA

if TYPE_CHECKING:
    import pyarrow as pa

_FORMULA = re.compile(FORMULA)
ROWS_ON_A_PAGE = 50
MOST_LATEX_ROWS = 2000
"""pdflatex holds a whole `tabular` in its memory."""
RUN_READINGS = ("repeat", "time_s", "energy_j", "power_w")


@dataclass
class Export:
    columns: list[str]
    rows: Iterable[Json]
    tables: "Iterator[pa.Table] | None" = None
    """Samples come as Arrow's tables, since there are millions. `rows` draws on them, so read one or the other."""


def _sample_tables(subject: Subject, label: str | None) -> "Iterator[pa.Table]":
    """The first has no rows, so that a file of no samples still has its columns."""
    import pyarrow as pa
    import pyarrow.compute as pc

    row_type = pa.struct([(name, pa.int64()) for name in Sample._fields])

    def table(page: Sequence[Sequence[Any]], run_id: int, simulated: bool) -> pa.Table:
        gpu, t_us, power_mw, *rest = pa.array(list(map(tuple, page)), row_type).flatten()
        readings = gpu, pc.divide(t_us.cast(pa.float64()), 1e6), pc.divide(power_mw.cast(pa.float64()), 1e3), *rest
        same = ({"sweep_label": label} if label is not None else {}) | {"run_id": run_id, "simulated": simulated}
        constant = {name: pa.repeat(value, len(page)) for name, value in same.items()}
        return pa.table(constant | dict(zip(COLUMNS, readings, strict=True)))

    yield table([], 0, False)
    for sweep, runs in subject.results.cards():
        for run in runs:
            if run.id is not None and subject.selection.keeps(coordinates(run.point), run.baseline):
                for page in subject.results.source.sample_pages(run.id):
                    yield table(page, run.id, sweep.simulated)


def export_of(results: Results, what: str, failed_too: bool = False) -> Export:
    """The runs or the points."""
    if what == "points":
        unit = unit_of_work(results.sweep)
        rows = [row | {"work_unit": row.get("work_unit", unit)} for row in results.points]
        names = dict.fromkeys(name for row in rows for name in row)
        ours = our_active_columns(results.sweep, ())
        return Export([*(name for name in names if name not in ours), *ours] if rows else ["sweep"], rows)
    rows = results.run_rows(failed_too)
    return Export(list(rows[0]) if rows else run_columns(results.sweep, results.attempts), rows)


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.12g}"
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)


def _csv_cell(value: Any) -> Any:
    if value is None or type(value) is int:
        return value  # the writer spells these itself, several times faster
    if type(value) is float:
        return f"{value:.12g}"
    return "'" + value if isinstance(value, str) and _FORMULA.match(value) else _text(value)


def _markdown_cell(value: Any) -> str:
    if not isinstance(value, str):
        return f"{value:.6g}" if isinstance(value, float) else _text(value)
    escaped = re.sub(r"([\\|`*\[\]])", r"\\\1", " ".join(value.splitlines()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def write_csv(file: IO[str], data: Export) -> None:
    # The writer quotes a carriage return only if its lines end in one, so ours are changed afterwards.
    writer = csv.writer(SimpleNamespace(write=lambda line: file.write(line.removesuffix("\r\n") + "\n")))
    writer.writerow(map(_csv_cell, data.columns))
    if data.tables is None or "sweep_label" in data.columns:
        writer.writerows(map(_csv_cell, map(row.get, data.columns)) for row in data.rows)
        return
    import pyarrow.csv

    for table in data.tables:  # they hold no text
        pyarrow.csv.write_csv(table, lines := io.BytesIO(), pyarrow.csv.WriteOptions(include_header=False))
        file.write(lines.getvalue().decode())


def write_json(file: IO[str], data: Export) -> None:
    file.write("[")
    for index, row in enumerate(data.rows):
        if index:
            file.write(",\n")
        file.write(json.dumps({name: row.get(name) for name in data.columns}))
    file.write("]\n")


def write_markdown(file: IO[str], data: Export) -> None:
    def write_line(cells: Iterable[Any]) -> None:
        file.write(f"| {' | '.join(map(_markdown_cell, cells))} |\n")

    write_line(data.columns)
    write_line("---" for _ in data.columns)
    for row in data.rows:
        write_line(row.get(name) for name in data.columns)


TEXT_WRITERS = {"csv": write_csv, "json": write_json, "markdown": write_markdown}
"""Each streams, so that millions of samples need no memory."""


def write_parquet(file: IO[bytes], data: Export) -> None:
    """Tables are streamed. The types of rows come from all their values."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def column(values: list[Any]) -> pa.Array:
        try:
            return pa.array(values)
        except (pa.ArrowException, OverflowError):  # a parameter that mixes numbers and text
            return pa.array([None if value is None else _text(value) for value in values])

    if (tables := data.tables) is None:
        rows = list(data.rows)
        tables = iter([pa.table({name: column([row.get(name) for row in rows]) for name in data.columns})])
    first = next(tables)
    with pq.ParquetWriter(file, first.schema) as writer:
        for table in filter(len, itertools.chain([first], tables)):
            writer.write_table(table)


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
    if selection.wanted:
        data.rows = [row for row in data.rows if selection.keeps(row, row["baseline"])]
    return data


def exported(subjects: Sequence[Subject], what: str, failed_too: bool = False, columns: Sequence[str] = ()) -> Export:
    """The runs, points, samples or answers. Where there are several sweeps, each row starts with its one's label."""
    labels = ["sweep_label"] if len(subjects) > 1 else []
    each = [] if what == "samples" else [_own_export(subject, what, failed_too) for subject in subjects]
    own = [name for one in each for name in one.columns] if each else ["run_id", "simulated", *COLUMNS]
    names = list(dict.fromkeys([*labels, *own]))
    if unknown := [name for name in columns if name not in names]:
        raise InputError(f"--columns: there is no column {unknown[0]!r}. {suggest(unknown[0], names)}")
    names = list(dict.fromkeys(columns)) or names
    if what == "samples":
        tables = (one.select(names) for s in subjects for one in _sample_tables(s, s.label if labels else None))
        return Export(names, (row for table in tables for row in table.to_pylist()), tables)
    rows = ({"sweep_label": s.label} | row for s, one in zip(subjects, each, strict=True) for row in one.rows)
    return Export(names, rows if labels else each[0].rows)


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

"""What `export` does with one sweep or several."""

import itertools
import warnings
from collections.abc import Sequence

from orchestrator.analysis.answer import Winner
from orchestrator.analysis.quantities import unit_of_work
from orchestrator.app.reading import Export, export_of
from orchestrator.errors import InputError, SweepctlWarning, suggest
from orchestrator.knobs import every_knob
from orchestrator.records import Json, Params
from orchestrator.report import paper
from orchestrator.report.selection import coordinates
from orchestrator.report.subject import Subject

ROWS_ON_A_PAGE = 50
MOST_LATEX_ROWS = 2000
"""pdflatex holds a whole `tabular` in its memory."""
RUN_READINGS = ("repeat", "time_s", "energy_j", "power_w")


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

"""Results as files of data: export, and compare."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator import units
from orchestrator.cli import endings, output
from orchestrator.cli.answers import Per, SameWork
from orchestrator.cli.output import Json, Maximize, MaxPower, MaxSlowdown, Minimize, Require
from orchestrator.cli.plotting import Labels, Sweeps, Where
from orchestrator.errors import InputError

if TYPE_CHECKING:
    from orchestrator.answers.compare import Comparison
    from orchestrator.report.subject import Subject


def _write_table(
    subjects: "Sequence[Subject]", what: str, form: str, path: Path | None, failed_too: bool = False,
    columns: Sequence[str] = (),
) -> None:  # fmt: skip
    from orchestrator.report.export import TEXT_WRITERS, exported, latex_of, write_parquet

    if form == "parquet":
        if not path and sys.stdout.isatty():
            raise InputError("Parquet is binary. Name a file with -o.")
        data = exported(subjects, what, failed_too, columns)
        with output.replacing(path, "wb") if path else contextlib.nullcontext(sys.stdout.buffer) as binary_file:
            write_parquet(binary_file, data)
        return
    with output.replacing(path) if path else contextlib.nullcontext(sys.stdout) as text_file:
        if form == "latex":
            text_file.write(latex_of(subjects, what, failed_too, columns))
        else:
            data = exported(subjects, what, failed_too, columns)
            TEXT_WRITERS[form](text_file, data)


def export(
    sweeps: Sweeps,
    form: Annotated[
        str | None, typer.Option("--format", metavar="FORMAT", help="csv, json, markdown, latex or parquet.")
    ] = None,
    what: Annotated[str | None, typer.Option(help="runs, points, samples or best; runs, or for LaTeX points.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Add the attempts that failed.")] = False,
    path: Annotated[Path | None, typer.Option("--output", "-o", help="A file in place of standard output.")] = None,
    where: Where = None,
    columns: Annotated[str | None, typer.Option(metavar="A,B", help="Only these columns, in this order.")] = None,
    labels: Labels = None, minimize: Minimize = None, maximize: Maximize = None, max_slowdown: MaxSlowdown = None,
    max_power: MaxPower = None, require: Require = None, per: Per = None, same_work: SameWork = False,
    as_json: Json = False,
) -> None:  # fmt: skip
    """Write runs, points, samples or answers as data, or as a LaTeX table.

    \b
    sweepctl export train-clocks --format csv > runs.csv
    sweepctl export train-clocks --what samples -o samples.parquet
    sweepctl export p100 v100 --what best -o table.tex
    """
    from orchestrator.report.reading import answer_if_any
    from orchestrator.report.subject import subjects_of
    from orchestrator.results.loaded import load

    form = "json" if as_json and not path else endings.format_for(path, endings.DATA, form)
    what = output.one_of(
        "--what", what or ("points" if form == "latex" else "runs"), ("runs", "points", "samples", "best")
    )
    goal = {"minimize": minimize, "maximize": maximize, "max_slowdown": max_slowdown, "max_power": max_power}
    has_answers = what == "best" or (what == "points" and form == "latex" and not columns)
    if not has_answers and any([*goal.values(), require, per, same_work]):
        raise InputError(f"A goal changes nothing in these {what}. Leave it out, or add --what best.")
    opened = list(map(load, sweeps))
    answers = [
        answer_if_any(results, per=per, same_work=same_work, require=require, **goal) if has_answers else None
        for results in opened
    ]
    subjects = subjects_of(opened, answers, output.pairs("--where", where), labels or (), bool(per))
    _write_table(
        subjects, what, form, path, everything, [name.strip() for name in columns.split(",")] if columns else ()
    )
    if path and as_json:
        output.emit({"path": str(path)})
    elif path:
        output.warn(f"Wrote {path}", "")


def _write_comparison(comparison: "Comparison", subjects: "Sequence[Subject]", path: Path, form: str) -> None:
    if form in endings.DATA:
        _write_table(subjects, "best", form, path)
        return
    from orchestrator.report.plotting import catalogue_of, chosen_charts
    from orchestrator.report.reading import comparison_page

    if form in endings.IMAGES:
        content = chosen_charts(catalogue_of(subjects), (), most=1)[0].image(form)
    else:
        content = comparison_page(comparison, [subject.results for subject in subjects]).encode(errors="replace")
    with output.replacing(path, "wb") as file:
        file.write(content)


def compare(
    sweeps: Annotated[list[str], typer.Argument(metavar="SWEEP SWEEP...")],
    paths: Annotated[
        list[Path] | None,
        typer.Option("--output", "-o", help="Also write a page (.html), figure (.pdf) or table (.tex); repeatable."),
    ] = None,
    minimize: Minimize = None, maximize: Maximize = None, max_slowdown: MaxSlowdown = None,
    threshold: Annotated[
        str | None, typer.Option(metavar="3%", help="Exit 1 if time or energy rose by more, against the first.")
    ] = None,
    as_json: Json = False,
) -> None:  # fmt: skip
    """Set sweeps side by side, and give the change at equal settings.

    \b
    sweepctl compare p100-clocks v100-clocks -o comparison.html
    sweepctl compare p100-caps v100-caps -o figure.pdf -o table.tex
    sweepctl compare old-driver new-driver --threshold 3%
    """
    from orchestrator.answers.compare import compare as side_by_side
    from orchestrator.report import tables
    from orchestrator.report.subject import subjects_of
    from orchestrator.results.loaded import load

    if len(sweeps) < 2:
        raise InputError("Name at least two sweeps to compare.")
    formats = {path: endings.format_for(path, (*endings.PAGES, *endings.IMAGES, *endings.DATA)) for path in paths or ()}
    threshold_pct = output.parsed("--threshold", units.percent, threshold)
    opened = list(map(load, sweeps))
    answers = [results.recommend(minimize=minimize, maximize=maximize, max_slowdown=max_slowdown) for results in opened]
    comparison = side_by_side(answers, [results.measured for results in opened], threshold_pct)
    for path, form in formats.items():
        _write_comparison(comparison, subjects_of(opened, answers), path, form)
    if as_json:
        output.emit(comparison.to_json())
    else:
        output.table(*tables.compared(comparison)._replace(title=""))
        for difference in comparison.differences:
            output.table(*tables.changes(difference))
        for note in comparison.notes:
            output.say(f"- {note}")
        for regression in comparison.regressions:
            output.say(f"Past the threshold: {regression}")
        for path in formats:
            output.say(f"Wrote {path}")
    raise typer.Exit(1 if comparison.regressions else 0)

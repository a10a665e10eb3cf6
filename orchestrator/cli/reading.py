"""Reading results: show, export, report and compare."""

import contextlib
import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator import records, units
from orchestrator.cli import output
from orchestrator.cli.answers import Per, SameWork, print_points, print_recommendation
from orchestrator.cli.answers import best as best
from orchestrator.cli.goals import Maximize, MaxPower, MaxSlowdown, Minimize, Require
from orchestrator.cli.output import Json, SweepName
from orchestrator.cli.plotting import format_of
from orchestrator.cli.plotting import plot as plot
from orchestrator.cli.tuning import report_tuning, show_tuning, tuning_instead
from orchestrator.errors import InputError, NotFoundError

if TYPE_CHECKING:
    from orchestrator.results.loaded import Results

EXPORT_FORMATS = ("csv", "json", "markdown", "md", "parquet")
STATISTICS_SHOWN = 3


def _open(sweep: str) -> "Results":
    from orchestrator.results.loaded import load

    return load(sweep)


def _show_run(results: "Results", run_id: int, as_json: bool) -> None:
    from orchestrator.app.reading import find_run
    from orchestrator.report import tables

    run = find_run(results, run_id)
    if as_json:
        output.emit(dataclasses.asdict(run) | {"simulated": results.sweep.simulated})
        return
    row = next(row for row in results.run_rows(failed_too=True) if row["run_id"] == run_id)
    filled = [(name, value) for name, value in row.items() if value not in (None, "")]
    output.table(results.sweep.title, ["what", "value"], filled)
    output.table(*tables.statistics(run))


def _show_profile(run: records.Run, as_json: bool) -> None:
    from orchestrator.report import tables

    if as_json:
        output.emit(dataclasses.asdict(run))
    else:
        output.table(*tables.counters(run))


def _show_sweep(results: "Results", as_json: bool) -> None:
    from orchestrator.app.reading import answer_if_any, sweep_json
    from orchestrator.report import tables

    recommendation = answer_if_any(results)
    if as_json:
        output.emit(sweep_json(results, recommendation))
        return
    print_points(results)
    output.table(*tables.per_gpu(results.summaries))
    detailed = results.baseline_runs()
    for run in detailed[:STATISTICS_SHOWN]:
        output.table(*tables.statistics(run))
    if len(detailed) > STATISTICS_SHOWN and "stats" in detailed[0].details:
        output.say("Any other run's statistics: --run ID")
    if recommendation:
        print_recommendation(recommendation, most_cards=None)


def show(
    sweep: SweepName,
    run: Annotated[int | None, typer.Option(metavar="ID", help="Show this run's readings and statistics.")] = None,
    as_json: Json = False,
) -> None:
    """Show a sweep's points and statistics as tables, or a tuning's figures.

    \b
    sweepctl show train-clocks
    sweepctl show train-clocks --run 12
    """
    try:
        results = _open(sweep)
    except NotFoundError as missing:
        show_tuning(tuning_instead(sweep, missing), run, as_json)
        return
    if run is not None:
        _show_run(results, run, as_json)
    elif results.sweep.origin == records.Origin.PROFILED:
        _show_profile(results.attempts[0], as_json)
    else:
        _show_sweep(results, as_json)


def export(
    sweep: SweepName,
    form: Annotated[
        str | None, typer.Option("--format", metavar="FORMAT", help="csv, json, markdown or parquet.")
    ] = None,
    what: Annotated[str, typer.Option(help="runs, points or samples.")] = "runs",
    everything: Annotated[bool, typer.Option("--all", help="Add the attempts that failed.")] = False,
    path: Annotated[Path | None, typer.Option("--output", "-o", help="A file in place of standard output.")] = None,
    as_json: Json = False,
) -> None:
    """Write runs, points or samples as data.

    \b
    sweepctl export train-clocks --format csv > runs.csv
    sweepctl export train-clocks --what samples -o samples.parquet
    """
    from orchestrator.app.reading import export_of
    from orchestrator.report.export import TEXT_WRITERS, write_parquet

    if as_json and not path:
        form = "json"
    form = output.one_of("--format", form or format_of(path, EXPORT_FORMATS) or "csv", EXPORT_FORMATS)
    what = output.one_of("--what", what, ("runs", "points", "samples"))
    data = export_of(_open(sweep), what, failed_too=everything)
    if form in TEXT_WRITERS:
        with output.replacing(path) if path else contextlib.nullcontext(sys.stdout) as text_file:
            TEXT_WRITERS[form](text_file, data.columns, data.rows)
    elif path or not sys.stdout.isatty():
        with output.replacing(path, "wb") if path else contextlib.nullcontext(sys.stdout.buffer) as binary_file:
            write_parquet(binary_file, data.columns, data.rows, data.types)
    else:
        raise InputError("Parquet is binary. Name a file with -o.")
    if path and as_json:
        output.emit({"path": str(path)})


def report(
    sweep: SweepName,
    path: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path("report.html"),
    minimize: Minimize = None, maximize: Maximize = None, max_slowdown: MaxSlowdown = None,
    max_power: MaxPower = None, require: Require = None, per: Per = None, same_work: SameWork = False,
    as_json: Json = False,
) -> None:  # fmt: skip
    """Write the answer and its charts as one offline HTML file.

    \b
    sweepctl report train-clocks -o report.html
    sweepctl report train-clocks --minimize edp --per batch
    sweepctl report train.py -o tuning.html
    """
    from orchestrator.analysis.goal_changes import GoalChanges
    from orchestrator.app.reading import answer_if_any, report_page

    try:
        results = _open(sweep)
    except NotFoundError as missing:
        goal = GoalChanges(minimize, maximize, max_slowdown, max_power, require or None)
        report_tuning(tuning_instead(sweep, missing), goal, path, as_json)
        return
    recommendation = answer_if_any(
        results, per=per, same_work=same_work, minimize=minimize, maximize=maximize, max_slowdown=max_slowdown,
        max_power=max_power, require=require,
    )  # fmt: skip
    page = report_page(results, recommendation)
    with output.replacing(path) as file:
        file.write(page)
    answer = recommendation.to_json() if recommendation else None
    output.tell(as_json, {"path": str(path), "best": answer}, f"Wrote {path}")


def compare(
    sweeps: Annotated[list[str], typer.Argument(metavar="SWEEP SWEEP...")],
    path: Annotated[Path | None, typer.Option("--output", "-o", help="Also write charts to this HTML file.")] = None,
    minimize: Minimize = None, maximize: Maximize = None, max_slowdown: MaxSlowdown = None,
    threshold: Annotated[
        str | None, typer.Option(metavar="3%", help="Exit 1 if time or energy rose by more, against the first.")
    ] = None,
    as_json: Json = False,
) -> None:  # fmt: skip
    """Set sweeps side by side, and give the change at equal settings.

    \b
    sweepctl compare p100-clocks v100-clocks -o comparison.html
    sweepctl compare old-driver new-driver --threshold 3%
    """
    from orchestrator.analysis.compare import compare as side_by_side
    from orchestrator.app.reading import comparison_page
    from orchestrator.report import tables

    if len(sweeps) < 2:
        raise InputError("Name at least two sweeps to compare.")
    threshold_pct = output.parsed("--threshold", units.percent, threshold)
    opened = [_open(sweep) for sweep in sweeps]
    answers = [results.recommend(minimize=minimize, maximize=maximize, max_slowdown=max_slowdown) for results in opened]
    comparison = side_by_side(answers, [results.summaries for results in opened], threshold_pct)
    if path:
        page = comparison_page(comparison, opened)
        with output.replacing(path) as file:
            file.write(page)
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
    raise typer.Exit(1 if comparison.regressions else 0)

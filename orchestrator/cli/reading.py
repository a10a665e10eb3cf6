"""Reading results: best, show, export, report and compare."""

import contextlib
import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator import records
from orchestrator.cli import output
from orchestrator.cli.goals import Maximize, MaxPower, MaxSlowdown, Minimize, Require
from orchestrator.cli.output import Json, SweepName
from orchestrator.cli.plotting import format_of
from orchestrator.cli.plotting import plot as plot
from orchestrator.errors import InputError

if TYPE_CHECKING:
    from orchestrator.analysis.answer import Recommendation, Winner
    from orchestrator.results.loaded import Results

Per = Annotated[list[str] | None, typer.Option(metavar="PARAM", help="One answer for each value of this parameter.")]
EXPORT_FORMATS = ("csv", "json", "markdown", "md", "parquet")
STATISTICS_SHOWN = 3


def _open(sweep: str) -> "Results":
    from orchestrator.results.loaded import load

    return load(sweep)


def print_points(results: "Results", most: int | None = None) -> None:
    from orchestrator.report import tables

    sweep = results.sweep
    summaries = results.summaries
    heading = f"{sweep.title} ({sweep.id}): {sweep.state}, {sweep.runs_done} runs"
    output.say(f"{heading}. {sweep.reason}" if sweep.reason else heading)
    if most and len(summaries) > most:
        output.table(*tables.least_energy_points(sweep, summaries, most // 2))
    else:
        output.table(*tables.points(sweep, summaries))
    output.table(*tables.phase_times(summaries))
    output.table(*tables.excluded(results.attempts, summaries))


def _print_winner(winner: "Winner") -> None:
    from orchestrator.report import wording

    for line in wording.headlines(winner):
        output.say(f"  {line}")
    if winner.effect.saving.interval_pct:
        output.say(f"  Brackets are 95% intervals, from {winner.runs} {'fresh runs' if winner.confirmed else 'runs'}.")
    for line in winner.apply:
        output.say(f"  apply: {line}", fold=False)
    for line in winner.undo:
        output.say(f"  undo:  {line}", fold=False)


def print_recommendation(recommendation: "Recommendation") -> None:
    from orchestrator.analysis.goal import goal_text
    from orchestrator.report import tables, wording

    output.table(*tables.groups(recommendation))
    mark = " [simulated]" if recommendation.sweep.simulated else ""
    output.say(f"\nBest for {goal_text(recommendation.goal)}{mark}:")
    winner = recommendation.overall.winner
    if winner is None:
        output.say("  no point meets the limits")
    elif recommendation.one_workload:
        _print_winner(winner)
    for note in wording.notes(recommendation.overall):
        output.say(f"- {note}")


def print_answer(results: "Results", answer: records.Json) -> None:
    """For callers that hold `results.best()`, the answer to the sweep's own goal."""
    print_recommendation(results.recommend())


def best(
    sweep: SweepName, minimize: Minimize = None, maximize: Maximize = None, max_slowdown: MaxSlowdown = None,
    max_power: MaxPower = None, require: Require = None, per: Per = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Say which setting to use, and what it saves and costs.

    \b
    sweepctl best train-clocks
    sweepctl best train-clocks --minimize edp --max-slowdown 10% --per batch
    """
    recommendation = _open(sweep).recommend(
        per, minimize=minimize, maximize=maximize, max_slowdown=max_slowdown, max_power=max_power, require=require
    )
    if as_json:
        output.emit(recommendation.to_json())
    else:
        print_recommendation(recommendation)
    raise typer.Exit(0 if recommendation.overall.winner else 1)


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
    from orchestrator.app.reading import sweep_json
    from orchestrator.report import tables

    recommendation = results.recommend() if results.summaries else None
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
        print_recommendation(recommendation)


def show(
    sweep: SweepName,
    run: Annotated[int | None, typer.Option(metavar="ID", help="Show this run's readings and statistics.")] = None,
    as_json: Json = False,
) -> None:
    """Show a sweep's points and statistics as tables.

    \b
    sweepctl show train-clocks
    sweepctl show train-clocks --run 12
    """
    results = _open(sweep)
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
    max_power: MaxPower = None, require: Require = None, per: Per = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Write the answer and its charts as one offline HTML file.

    \b
    sweepctl report train-clocks -o report.html
    sweepctl report train-clocks --minimize edp --per batch
    """
    from orchestrator.app.reading import report_page

    results = _open(sweep)
    recommendation = None
    if results.summaries:
        recommendation = results.recommend(
            per, minimize=minimize, maximize=maximize, max_slowdown=max_slowdown, max_power=max_power, require=require
        )
    page = report_page(results, recommendation)
    with output.replacing(path) as file:
        file.write(page)
    answer = recommendation.to_json() if recommendation else None
    output.tell(as_json, {"path": str(path), "best": answer}, f"Wrote {path}")


def compare(
    sweeps: Annotated[list[str], typer.Argument(metavar="SWEEP SWEEP...")],
    path: Annotated[Path | None, typer.Option("--output", "-o", help="Also write charts to this HTML file.")] = None,
    minimize: Minimize = None, maximize: Maximize = None, max_slowdown: MaxSlowdown = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Set sweeps side by side.

    \b
    sweepctl compare p100-clocks v100-clocks -o comparison.html
    """
    from orchestrator.analysis.compare import compare as side_by_side
    from orchestrator.app.reading import comparison_page
    from orchestrator.report import tables

    if len(sweeps) < 2:
        raise InputError("Name at least two sweeps to compare.")
    opened = [_open(sweep) for sweep in sweeps]
    comparison = side_by_side(
        [results.recommend(minimize=minimize, maximize=maximize, max_slowdown=max_slowdown) for results in opened]
    )
    if path:
        page = comparison_page(comparison, opened)
        with output.replacing(path) as file:
            file.write(page)
    if as_json:
        output.emit(comparison.to_json())
        return
    output.table(*tables.compared(comparison)._replace(title=""))
    for note in comparison.notes:
        output.say(f"- {note}")

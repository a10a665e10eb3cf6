"""Reading results: show and report."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator import records
from orchestrator.cli import endings, output
from orchestrator.cli.answers import Per, SameWork, print_points, print_recommendation
from orchestrator.cli.output import Json, Maximize, MaxPower, MaxSlowdown, Minimize, Require, SweepName
from orchestrator.cli.tuning import report_tuning, show_tuning
from orchestrator.leases.finding import find
from orchestrator.leases.records import TUNINGS, LeaseRecord
from orchestrator.results.sources import FoundStudy

if TYPE_CHECKING:
    from orchestrator.results.loaded import Results

STATISTICS_SHOWN = 3


def _open(found: FoundStudy) -> "Results":
    from orchestrator.results.loaded import results_of

    return results_of(*found)


def _show_run(results: "Results", run_id: int, as_json: bool) -> None:
    from orchestrator.report import tables
    from orchestrator.report.reading import find_run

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
    from orchestrator.report import tables
    from orchestrator.report.reading import answer_if_any, sweep_json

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
    found = find(sweep, TUNINGS)
    if isinstance(found, LeaseRecord):
        show_tuning(found, run, as_json)
        return
    results = _open(found)
    if run is not None:
        _show_run(results, run, as_json)
    elif results.sweep.origin == records.Origin.PROFILED:
        _show_profile(results.attempts[0], as_json)
    else:
        _show_sweep(results, as_json)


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
    from orchestrator.answers.goal_changes import GoalChanges
    from orchestrator.report.reading import answer_if_any, report_page

    endings.format_for(path, endings.PAGES)
    found = find(sweep, TUNINGS)
    if isinstance(found, LeaseRecord):
        goal = GoalChanges(minimize, maximize, max_slowdown, max_power, require or None)
        report_tuning(found, goal, path, as_json)
        return
    results = _open(found)
    recommendation = answer_if_any(
        results, per=per, same_work=same_work, minimize=minimize, maximize=maximize, max_slowdown=max_slowdown,
        max_power=max_power, require=require,
    )  # fmt: skip
    page = report_page(results, recommendation)
    with output.replacing(path) as file:
        file.write(page)
    answer = recommendation.to_json() if recommendation else None
    output.tell(as_json, {"path": str(path), "best": answer}, f"Wrote {path}")

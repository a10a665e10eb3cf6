"""What the commands that read results do: show, export, report and compare."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from orchestrator.answers.answer import Recommendation
from orchestrator.answers.best import NothingValidError
from orchestrator.answers.compare import Comparison
from orchestrator.answers.fleet import Fleet, fleet_of
from orchestrator.answers.projection import Projection, YearlyUse, project
from orchestrator.errors import InputError
from orchestrator.records import Json, Run
from orchestrator.report.formats import only_winner
from orchestrator.results.loaded import Results, point_rows


def find_run(results: Results, run_id: int) -> Run:
    for run in results.attempts:
        if run.id == run_id:
            return run
    raise InputError(f"--run: this sweep has no run {run_id}. `sweepctl export --all` lists each run_id.")


def answer_if_any(results: Results, **goal: Any) -> Recommendation | None:
    try:
        return results.recommend(**goal)
    except NothingValidError:
        return None


def projection_of(recommendation: Recommendation, use: YearlyUse) -> Projection:
    winner = only_winner(recommendation, "A projection")
    together = recommendation.sweep.gpu_count
    # A year has whole runs in it, loading and all.
    effect = winner.windows.whole if winner.windows else winner.effect
    return project(effect, winner.baseline_power_w and winner.baseline_power_w / together, use)


def fleet_in(results: Results) -> Fleet | None:
    """None unless it has cards that can be compared."""
    with contextlib.suppress(InputError):
        return fleet_of(results.baseline_cards())
    return None


def sweep_json(results: Results, recommendation: Recommendation | None) -> Json:
    statistics = [
        {"run_id": run.id, "params": run.params, **run.details["stats"]}
        for run in results.baseline_runs()
        if "stats" in run.details
    ]
    return dataclasses.asdict(results.sweep) | {
        "simulated": results.sweep.simulated,
        "points": point_rows(results.sweep, results.summaries),
        "sweeps": [sweep.status() for sweep in results.sweeps],
        "best": recommendation.to_json() if recommendation else None,
        "statistics": statistics,
    }


def report_page(results: Results, recommendation: Recommendation | None) -> str:
    from orchestrator.report import gallery, html

    fleet = fleet_in(results)
    return html.report_page(results, recommendation, gallery.Gallery(results, recommendation, fleet).draw(), fleet)


def comparison_page(comparison: Comparison, results: Sequence[Results]) -> str:
    from orchestrator.report import gallery, html

    galleries = [
        gallery.Gallery(one, entry.recommendation) for entry, one in zip(comparison.entries, results, strict=True)
    ]
    return html.comparison_page(comparison, gallery.comparison_charts(galleries))

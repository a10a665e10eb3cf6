"""Results as the live page shows them, finished or not."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from orchestrator.answers.answer import Recommendation
from orchestrator.answers.compare import compare
from orchestrator.errors import NotFoundError
from orchestrator.leases import leasing
from orchestrator.leases.records import LeaseRecord, Selection
from orchestrator.report import reading, tables
from orchestrator.report.charts import Chart, InlineChart, Style
from orchestrator.report.gallery import Gallery, comparison_charts
from orchestrator.report.tables import Table
from orchestrator.results.loaded import load, results_of
from orchestrator.results.sources import FoundStudy, find_study
from orchestrator.store import lookup
from orchestrator.tuning import text, tunings
from orchestrator.tuning.report import timeline_charts
from orchestrator.tuning.stored import Tuning, tuning_in

STYLE = Style(panel_pt=(320, 180))
"""Smaller than in a report, so that a chart's text can be read at a phone's width."""


@dataclass(frozen=True)
class Preview:
    recommendation: Recommendation | None = None
    tuning: Tuning | None = None
    notes: Sequence[str] = ()
    tables: Sequence[Table] = ()
    charts: Sequence[InlineChart] = ()
    why_no_charts: str | None = None
    groups: Table | None = None
    """The answers of a sweep that has none overall."""
    points: Table | None = None
    winning_rows: Collection[int] = ()
    """Of `points`, from 0."""
    labels: Sequence[str] = ()
    """Of the sweeps of a comparison."""


def _drawn(draw: Callable[[], Sequence[Chart]]) -> tuple[list[InlineChart], str | None]:
    try:
        return [chart.inline() for chart in draw()], None
    except Exception as error:  # the answer and the tables stand without them
        logging.getLogger("sweepctl").exception("Charts could not be drawn")
        return [], f"The charts failed ({type(error).__name__}). The terminal of `sweepctl ui` says why."


def study_of(sweep_id: str) -> FoundStudy:
    """The sweeps that were submitted together with this one, however many of that name have come since."""
    source, statuses = find_study(sweep_id)
    own = source.sweep(statuses[-1].id)
    if not (study := own.provenance.get("study")):
        return FoundStudy(source, statuses[-1:])
    newest = source.study(own.name)
    if any(status.id == own.id for status in newest):
        return FoundStudy(source, newest)
    alike = {status.id: status for status in source.statuses(0) if (status.name, status.owner) == (own.name, own.owner)}
    together = [sweep for sweep in source.records(list(alike)) if sweep.provenance.get("study") == study]
    return FoundStudy(source, [alike[sweep.id] for sweep in lookup.resolve(together, own.name, own.owner or "")])


def of_sweep(sweep_id: str, most_charts: int | None) -> Preview:
    results = load(sweep_id)

    def draw() -> list[Chart]:
        return Gallery(results, recommendation, reading.fleet_in(results)).draw(STYLE, most_charts)

    if not results.attempts:
        return Preview(notes=["No run has finished."])
    recommendation = reading.answer_if_any(results)
    points, excluded = tables.points(results.sweep, results.summaries), tables.excluded(results.tally)
    if recommendation is None:
        return Preview(notes=["No run is valid."], tables=[excluded])
    charts, why = ([], None) if most_charts == 0 else _drawn(draw)
    answer, groups = recommendation.overall, tables.groups(recommendation)
    answers = [answer, *(group.answer for group in recommendation.groups)]
    winners = {one.winner.measured.key for one in answers if one.winner}
    return Preview(
        recommendation=recommendation,
        notes=tables.notes(answer),
        tables=[groups, tables.trade_off(answer), points, excluded],
        charts=charts,
        why_no_charts=why,
        groups=None if answer.winner else groups,
        points=points,
        winning_rows={row for row, summary in enumerate(results.summaries) if summary.point.key in winners},
    )


def lease_with_id(lease_id: str) -> LeaseRecord:
    found = [lease for lease in leasing.recorded_leases(Selection(id=lease_id)) if lease.id == lease_id]
    if not found:
        raise NotFoundError(f"There is no lease or tuning {lease_id[:60]!r}. `sweepctl status --leases` lists them.")
    return found[0]


def of_tuning(lease_id: str, most_charts: int | None) -> Preview:
    lease = lease_with_id(lease_id)
    if not lease.account.details:
        return Preview(notes=["It has reported no figures."])
    tuning = tuning_in(lease)
    notes = [*text.findings(tuning), *tuning.notes]
    rows = [text.phase_cells(phase) for phase in tuning.outcome.phases]
    phases = Table("Phases, each at its usual setting", text.PHASE_COLUMNS, rows)
    charts, why = _drawn(lambda: timeline_charts(tuning.timeline, STYLE)[:most_charts])
    return Preview(tuning=tuning, notes=notes, tables=[phases], charts=charts, why_no_charts=why)


def of_comparison(sweep_ids: Sequence[str]) -> Preview:
    """The first is the reference."""
    opened = [load(sweep_id) for sweep_id in sweep_ids]
    comparison = compare([results.recommend() for results in opened], [results.measured for results in opened])
    shown = [tables.compared(comparison), *map(tables.changes, comparison.differences)]
    labels = [entry.label for entry in comparison.entries]
    galleries = [Gallery(one, entry.recommendation) for entry, one in zip(comparison.entries, opened, strict=True)]
    charts, why = _drawn(lambda: comparison_charts(galleries, STYLE))
    return Preview(notes=comparison.notes, tables=shown, charts=charts, why_no_charts=why, labels=labels)


def sweep_report(sweep_id: str, whole_study: bool) -> str:
    """The page that `sweepctl report` writes."""
    results = results_of(*study_of(sweep_id)) if whole_study else load(sweep_id)
    return reading.report_page(results, reading.answer_if_any(results))


def tuning_report(lease_id: str) -> str:
    lease = lease_with_id(lease_id)
    return tunings.report_page(tunings.StoredTuning(lease, tuning_in(lease)))

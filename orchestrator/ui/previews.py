"""Results as the live page shows them, finished or not. All but the charts works without the libraries that draw."""

import importlib.util
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from orchestrator.answers.answer import Recommendation
from orchestrator.answers.compare import compare
from orchestrator.errors import InputError, NotFoundError, SweepctlError
from orchestrator.leases import leasing
from orchestrator.leases.records import LeaseRecord, Selection
from orchestrator.report import reading, tables
from orchestrator.report.tables import Table
from orchestrator.results.loaded import Results, load, results_of
from orchestrator.results.sources import FoundStudy, find_study
from orchestrator.store import lookup
from orchestrator.tuning import text
from orchestrator.tuning.stored import Tuning, tuning_in

if TYPE_CHECKING:
    from orchestrator.report.charts import Chart

CHART_PACKAGES = {"altair": "altair", "vl_convert": "vl-convert-python"}
"""By the name of the module."""
MOST_COMPARED = 12
PANEL_PT = 320, 180
"""Smaller than in a report, so that a chart's text can be read at a phone's width."""


@dataclass(frozen=True)
class Preview:
    recommendation: Recommendation | None = None
    tuning: Tuning | None = None
    notes: Sequence[str] = ()
    tables: Sequence[Table] = ()
    charts: "Sequence[Chart]" = ()
    why_no_charts: str | None = None
    groups: Table | None = None
    """The answers of a sweep that has none overall."""
    points: Table | None = None


def _lacking() -> str | None:
    missing = [package for module, package in CHART_PACKAGES.items() if importlib.util.find_spec(module) is None]
    if not missing:
        return None
    return (
        f"Charts cannot be drawn, because this Python lacks {' and '.join(missing)}. "
        f"Run `pip install {' '.join(missing)}`, and start `sweepctl ui` again."
    )


def why_no_charts() -> str | None:
    """None if charts can be drawn here."""
    if importlib.util.find_spec("vl_convert") is None:
        return _lacking()
    from orchestrator.report import rendering

    return rendering.obstacle()


def why_no_reports() -> str | None:
    """None if a report can be written here, if need be without its charts."""
    try:
        importlib.import_module("orchestrator.report.html")
    except ImportError as error:
        return _lacking() or str(error)
    return None


def vega_library() -> str:
    if why := why_no_charts():
        raise NotFoundError(why)
    from orchestrator.report import rendering

    return rendering.vega_library()


def _drawn(draw: "Callable[[], Sequence[Chart]]") -> "tuple[Sequence[Chart], str | None]":
    if why := why_no_charts():
        return [], why
    try:
        return draw(), None
    except (SweepctlError, ImportError) as error:
        return [], _lacking() or f"Charts cannot be drawn: {error}"
    except Exception as error:  # the answer and the tables stand without them
        logging.getLogger("sweepctl").exception("Charts could not be drawn")
        return [], f"The charts failed ({type(error).__name__}). The terminal of `sweepctl ui` says why."


def study_of(sweep_id: str) -> FoundStudy:
    """The sweeps that were submitted together with this one, however many of that name have come since."""
    source, statuses = find_study(sweep_id)
    own = source.sweep(statuses[-1].id)
    if not (study := own.provenance.get("study")):
        return FoundStudy(source, statuses[-1:])
    alike = {status.id: status for status in source.statuses(0) if (status.name, status.owner) == (own.name, own.owner)}
    together = [sweep for sweep in source.records(list(alike)) if sweep.provenance.get("study") == study]
    return FoundStudy(source, [alike[sweep.id] for sweep in lookup.resolve(together, own.name, own.owner or "")])


def _of_results(results: Results, with_charts: bool) -> Preview:
    def draw() -> "Sequence[Chart]":
        from orchestrator.report.gallery import Gallery
        from orchestrator.report.layout import Style

        return Gallery(results, recommendation, reading.fleet_in(results)).draw(Style(panel_pt=PANEL_PT))

    if not results.attempts:
        return Preview(notes=["No run has finished."])
    recommendation = reading.answer_if_any(results)
    points, excluded = tables.points(results.sweep, results.summaries), tables.excluded(results.tally)
    if recommendation is None:
        return Preview(notes=["No run is valid."], tables=[excluded])
    charts, why = _drawn(draw) if with_charts else ([], None)
    answer, groups = recommendation.overall, tables.groups(recommendation)
    return Preview(
        recommendation=recommendation,
        notes=tables.notes(answer),
        tables=[groups, tables.trade_off(answer), points, excluded],
        charts=charts,
        why_no_charts=why,
        groups=None if answer.winner else groups,
        points=points,
    )


def of_sweep(sweep_id: str, with_charts: bool = True) -> Preview:
    return _of_results(load(sweep_id), with_charts)


def lease_with_id(lease_id: str) -> LeaseRecord:
    found = [lease for lease in leasing.recorded_leases(Selection(id=lease_id)) if lease.id == lease_id]
    if not found:
        raise NotFoundError(f"There is no lease or tuning {lease_id[:60]!r}. `sweepctl status --leases` lists them.")
    return found[0]


def of_tuning(lease_id: str) -> Preview:
    def draw() -> "Sequence[Chart]":
        from orchestrator.tuning.report import timeline_charts

        size = dict(zip(("width", "height"), PANEL_PT, strict=True))
        return [chart._replace(spec=chart.spec | size) for chart in timeline_charts(tuning.timeline)]

    lease = lease_with_id(lease_id)
    if not lease.account.details:
        return Preview(notes=["It has reported no figures."])
    tuning = tuning_in(lease)
    notes = [text.evidence_sentence(tuning), text.signal_sentence(tuning), *tuning.notes]
    rows = [text.phase_cells(phase) for phase in tuning.outcome.phases]
    phases = Table("Phases, each at its usual setting", text.PHASE_COLUMNS, rows)
    charts, why = _drawn(draw)
    return Preview(tuning=tuning, notes=notes, tables=[phases], charts=charts, why_no_charts=why)


def of_comparison(sweep_ids: Sequence[str]) -> Preview:
    def draw() -> "Sequence[Chart]":
        from orchestrator.report.gallery import Gallery, comparison_charts
        from orchestrator.report.layout import Style

        entries = zip(comparison.entries, opened, strict=True)
        labelled = [(entry.label, Gallery(one, entry.recommendation)) for entry, one in entries]
        return comparison_charts(labelled, Style(panel_pt=PANEL_PT))

    if not 2 <= len(sweep_ids) <= MOST_COMPARED:
        raise InputError(f"Tick from 2 to {MOST_COMPARED} sweeps in the history to compare them.")
    opened = [load(sweep_id) for sweep_id in sweep_ids]
    comparison = compare([results.recommend() for results in opened], [results.measured for results in opened])
    shown = [tables.compared(comparison), *map(tables.changes, comparison.differences)]
    charts, why = _drawn(draw)
    return Preview(notes=comparison.notes, tables=shown, charts=charts, why_no_charts=why)


def sweep_report(sweep_id: str, whole_study: bool) -> str:
    """The page that `sweepctl report` writes."""
    results = results_of(*study_of(sweep_id)) if whole_study else load(sweep_id)
    return reading.report_page(results, reading.answer_if_any(results))


def tuning_report(lease_id: str) -> str:
    from orchestrator.tuning import tunings

    if why := _lacking():
        raise InputError(why)
    lease = lease_with_id(lease_id)
    return tunings.report_page(tunings.StoredTuning(lease, tuning_in(lease)))

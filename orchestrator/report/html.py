"""One HTML file that needs no network."""

import json
import time
from collections.abc import Sequence

import jinja2

from orchestrator.answers.answer import Answer, Recommendation, gpus_of
from orchestrator.answers.caveats import ORIGINS
from orchestrator.answers.compare import Comparison
from orchestrator.answers.fleet import Fleet
from orchestrator.answers.goal import goal_text
from orchestrator.answers.quantities import ENERGY
from orchestrator.answers.summary import typical_spread
from orchestrator.report import study_tables, tables
from orchestrator.report.charts import Chart
from orchestrator.report.tables import Table
from orchestrator.results.loaded import Results
from orchestrator.spec.privacy import without_secrets
from orchestrator.units import cell_text, percent_text

MOST_TABLE_ROWS = 2000
MOST_STATISTICS = 40


def moment_text(at: float) -> str:
    """In the node's time zone, as on the live page."""
    return time.strftime("%F %H:%M %Z", time.localtime(at))


def render(template: str, charts: Sequence[Chart], **values: object) -> str:
    values["charts"] = [chart.inline() for chart in charts]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("orchestrator.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(cell_text=cell_text, percent_text=percent_text)
    environment.globals.update(most_table_rows=MOST_TABLE_ROWS)
    return environment.get_template(template).render(values)


def _provenance(results: Results) -> Table:
    sweep = results.sweep
    spread = typical_spread(results.summaries, ENERGY) if len(results.sweeps) == 1 else None
    facts = {name: getattr(sweep, name) for name in ("id", "origin", "owner", "host", "gpu_uuid", "driver", "seed")}
    facts["energy sources"] = ", ".join(sorted(results.tally.energy_sources))
    facts["typical run-to-run variation"] = None if spread is None else f"{100 * spread:.2f}%"
    for name, value in without_secrets(sweep.provenance).items():
        if value and name not in facts:
            facts[name] = json.dumps(value, ensure_ascii=False)
    facts["spec"] = json.dumps(without_secrets(sweep.spec), ensure_ascii=False)
    return Table(
        "Provenance of the last card" if len(results.sweeps) > 1 else "Provenance",
        ["what", "value"],
        list(facts.items()),
    )


def report_page(
    results: Results, recommendation: Recommendation | None, charts: Sequence[Chart], fleet: Fleet | None = None
) -> str:
    sweep = results.sweep
    summaries = results.summaries
    answer = recommendation.overall if recommendation else Answer(None, ["No run is valid."])
    banner = ORIGINS.get(sweep.origin)
    statistics = [tables.statistics(run) for run in results.baseline_runs()[:MOST_STATISTICS]]
    answer_tables = [tables.trade_off(answer)]
    if recommendation:
        answer_tables += [tables.groups(recommendation), study_tables.cards(recommendation)]
    if fleet:
        answer_tables.append(study_tables.fleet_cards(fleet))
    return render(
        "report.html",
        title=sweep.name,
        gpus=gpus_of(results.sweeps),
        runs=sum(one.runs_done for one in results.sweeps),
        states=", ".join(dict.fromkeys(one.state for one in results.sweeps)),
        created=moment_text(sweep.created_at),
        banner=banner,
        goal=recommendation and goal_text(recommendation.goal),
        found=recommendation and recommendation.found,
        exec_line=recommendation and recommendation.exec_line,
        basis=answer.winner and tables.basis(answer.winner),
        fleet_lines=study_tables.fleet_lines(fleet) if fleet else [],
        winner=answer.winner,
        notes=[note for note in tables.notes(answer) if note != banner],
        answer_tables=answer_tables,
        charts=charts,
        unfolded_tables=[tables.phase_times(summaries), tables.excluded(results.tally)],
        folded_tables=[tables.points(sweep, summaries), tables.per_gpu(summaries), *statistics, _provenance(results)],
    )


def comparison_page(comparison: Comparison, charts: Sequence[Chart]) -> str:
    shown = [tables.compared(comparison), *map(tables.changes, comparison.differences)]
    notes = [*comparison.regressions, *comparison.notes]
    return render("comparison.html", title="Comparison", notes=notes, tables=shown, charts=charts)

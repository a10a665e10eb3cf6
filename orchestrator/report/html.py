"""One HTML file that needs no network."""

import itertools
import json
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from html import escape
from pathlib import Path
from typing import Any

import vl_convert

from orchestrator.analysis import caveats, tables
from orchestrator.analysis.summary import typical_spread
from orchestrator.analysis.tables import Table
from orchestrator.report.charts import Figure
from orchestrator.results.loaded import Results
from orchestrator.units import cell_text

MOST_TABLE_ROWS = 2000
MOST_STATISTICS = 40
POLICY = "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; img-src data:"
DRAW = """
JSON.parse(document.getElementById("specs").textContent).forEach((spec, i) =>
  vegaEmbed("#chart" + i, spec, {renderer: "svg", actions: false}).catch(console.error));
"""


def _table(table: Table, unfolded: bool = False) -> str:
    if not table.rows:
        return ""
    head = "".join(f"<th>{escape(column)}</th>" for column in table.columns)
    rows = ("".join(f"<td>{escape(cell_text(cell))}</td>" for cell in row) for row in table.rows[:MOST_TABLE_ROWS])
    cut = f"<p>The first {MOST_TABLE_ROWS:,} rows; sweepctl export has all.</p>" * (len(table.rows) > MOST_TABLE_ROWS)
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    summary = f"<summary>{escape(table.title)}</summary>"
    return f"<details{' open' * unfolded}>{summary}<table><tr>{head}</tr>{body}</table>{cut}</details>"


def _list(notes: Iterable[str]) -> str:
    items = "".join(f"<li>{escape(note)}</li>" for note in notes)
    return f"<ul>{items}</ul>" if items else ""


def _tile(label: str, value: str, detail: str) -> str:
    return f"<div><span>{escape(label)}</span><b>{escape(value)}</b><small>{escape(detail)}</small></div>"


def _answer(answer: dict[str, Any] | None) -> str:
    if answer is None or not answer["found"]:
        why = _list(answer["notes"] if answer else ["No run is valid."])
        return f'<section class="answer">{_tile("", "No answer", "")}{why}</section>'
    notes = _list(
        note for note in [*caveats.ties_text(answer), *answer["notes"]] if note not in caveats.ORIGINS.values()
    )
    if not answer["one_workload"]:
        tile = _tile(f"Best for {answer['goal']}", "One answer for each workload", "")
        return f'<section class="answer"><div class="tiles">{tile}</div>{notes}</section>'
    basis = (
        f"{answer['runs']} fresh runs confirm it"
        if answer["confirmed"]
        else f"from {answer['runs']} run{'s' * (answer['runs'] > 1)}"
    )
    tiles = [_tile(f"Best for {answer['goal']}", caveats.setting_text(answer), basis)]
    for name in ("energy_saving", "slowdown"):
        value, interval = answer[f"{name}_pct"], answer[f"{name}_ci_pct"]
        detail = "95% interval {:z.1f} to {:z.1f}%".format(*interval) if interval else "no interval"
        tiles.append(
            _tile(name.replace("_", " ").capitalize(), "unknown" if value is None else f"{value:z.1f}%", detail)
        )
    lines = [f"{line}  # {what}" for what in ("apply", "undo") for line in answer[what]]
    commands = f"<pre>{escape(chr(10).join(lines))}</pre>" * bool(lines)
    return f'<section class="answer"><div class="tiles">{"".join(tiles)}</div>{notes}{commands}</section>'


def _charts(figures: Sequence[Figure]) -> str:
    sections = itertools.groupby(enumerate(figures), lambda numbered: numbered[1].section)
    return "".join(
        f'<h2>{section}</h2><div class="charts">'
        + "".join(f'<figure id="chart{i}"></figure>' for i, _ in members)
        + "</div>"
        for section, members in sections
    )


def _page(title: str, body: str, figures: Sequence[Figure]) -> str:
    specs = json.dumps([figure.spec for figure in figures], separators=(",", ":")).replace("<", "\\u003c")
    library = vl_convert.javascript_bundle().replace("</script", "<\\/script") if figures else ""  # type: ignore[call-arg]
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"<title>{escape(title)}</title><style>{Path(__file__).with_name('style.css').read_text()}</style></head>"
        f'<body><main><h1>{escape(title)}</h1>{body}</main><script type="application/json" id="specs">{specs}</script>'
        f"<script>{library}</script><script>{DRAW}</script></body></html>\n"
    )


def _provenance(results: Results) -> Table:
    sweep = results.sweep
    spread = typical_spread(results.summaries, "@energy")
    facts = {name: getattr(sweep, name) for name in ("id", "origin", "owner", "host", "gpu_uuid", "driver", "seed")}
    facts["energy sources"] = ", ".join(sorted({run.energy_source or "none" for run in results.attempts if run.usable}))
    facts["typical run-to-run variation"] = spread and f"{100 * spread:.2f}%"
    facts |= {
        name: json.dumps(value, ensure_ascii=False)
        for name, value in sweep.provenance.items()
        if value and name != "host"
    }
    return Table(
        "Provenance", ["what", "value"], [*facts.items(), ("spec", json.dumps(sweep.spec, ensure_ascii=False))]
    )


def report(results: Results, answer: dict[str, Any] | None, figures: Sequence[Figure]) -> str:
    sweep, summaries = results.sweep, results.summaries
    when = datetime.fromtimestamp(sweep.created_at, UTC)
    about = f"{sweep.gpu_name or 'unnamed GPU'} · {sweep.runs_done} runs · {sweep.state} · {when:%Y-%m-%d %H:%M} UTC"
    banner = f'<p class="banner">{caveats.ORIGINS[sweep.origin]}</p>' if sweep.origin in caveats.ORIGINS else ""
    baseline_runs = [summary.runs[-1] for summary in summaries if summary.baseline][:MOST_STATISTICS]
    details = [tables.points(sweep, summaries), tables.per_gpu(summaries), *map(tables.statistics, baseline_runs)]
    body = (
        f'<p class="about">{escape(about)}</p>{banner}{_answer(answer)}'
        + (_table(tables.groups(answer), unfolded=True) if answer else "")
        + f"{_charts(figures)}<h2>Details</h2>{_table(tables.phase_times(summaries), unfolded=True)}"
        + _table(tables.excluded(results.attempts, summaries), unfolded=True)
        + "".join(map(_table, details))
        + _table(_provenance(results))
    )
    return _page(sweep.name, body, figures)


def comparison(compared: dict[str, Any], figures: Sequence[Figure]) -> str:
    table = tables.answers("Each sweep's best", [(row["label"], row) for row in compared["sweeps"]])
    return _page("Comparison", _list(compared["notes"]) + _table(table, unfolded=True) + _charts(figures), figures)


def image(figure: Figure, form: str) -> bytes:
    if form == "svg":
        return vl_convert.vegalite_to_svg(figure.spec).encode()
    return (
        vl_convert.vegalite_to_pdf(figure.spec) if form == "pdf" else vl_convert.vegalite_to_png(figure.spec, scale=3)
    )

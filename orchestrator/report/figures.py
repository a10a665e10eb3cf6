"""Choosing the charts that a sweep's results can fill."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from altair.utils.schemapi import debug_mode

from orchestrator.analysis import tables
from orchestrator.analysis.goal import ENERGY, POWER, TIME
from orchestrator.analysis.phases import find_bursts
from orchestrator.analysis.summary import Summary, baselines, change_pct
from orchestrator.records import KNOBS, Setting, params_key, params_text
from orchestrator.report import charts
from orchestrator.report.charts import Figure, Rows
from orchestrator.results.loaded import Results

AXES = {"graphics_mhz": "Graphics clock (MHz)", "memory_mhz": "Memory clock (MHz)", "power_limit_w": "Power limit (W)"}
RATES = {"gflops": "GFLOP/s", "gbytes_per_s": "GB/s", "units_per_s": "Units of work per second"}
MOST_SERIES, MOST_ROWS, MOST_AXES = 16, 1500, 5


def _coordinates(summary: Summary) -> dict[str, Any]:
    return summary.point.setting._asdict() | summary.point.params


def _thin(rows: Rows) -> Rows:
    stride = math.ceil(len(rows) / MOST_ROWS) or 1
    return [row for i, row in enumerate(rows) if i % stride == 0 or row.get("winner") or row.get("keep")]


def _front(rows: Rows) -> Rows:
    """Mark the points that no other beats in both speed and energy."""
    best: dict[str, float] = {}
    for row in sorted(rows, key=lambda row: (row["x"], -row["y"])):
        row["front"] = row["keep"] = row["y"] > best.get(row["series"], -math.inf)
        best[row["series"]] = max(row["y"], best.get(row["series"], -math.inf))
    return rows


def _wins(summary: Summary, answer: dict[str, Any]) -> bool:
    if not answer["found"] or summary.point.params != answer["params"]:
        return False
    return summary.point.setting == Setting(**answer["setting"]) if answer["beats_baseline"] else summary.baseline


class Figures:
    def __init__(self, results: Results, answer: dict[str, Any] | None) -> None:
        self._results, self._answer, self._summaries = results, answer, results.summaries
        self._baselines, self._subtitle = baselines(self._summaries), results.sweep.title
        ringed = [] if not answer else [answer] if answer["one_workload"] else answer["groups"]
        self._winners = [summary for summary in self._summaries if any(_wins(summary, one) for one in ringed)]
        self.winner = next(iter(self._winners), None)
        coordinates = [_coordinates(summary) for summary in self._summaries]
        names = dict.fromkeys(name for one in coordinates for name in one)
        self.axes = [name for name in names if len({one.get(name) for one in coordinates} - {None}) > 1]
        unit = tables.unit_of_work(results.sweep)
        self.measures = {ENERGY: f"Energy (J per {unit})", TIME: f"Time (s per {unit})", POWER: "Power (W)"}
        known = dict.fromkeys(name for summary in self._summaries for run in summary.runs for name in run.metrics)
        own = [name for name in known if name in results.sweep.spec.get("workload", {}).get("metrics", ())]
        self.measures |= {
            name: RATES.get(name, name) for name in [*[rate for rate in RATES if rate in known][:1], *own[:2]]
        }

    def _row(self, summary: Summary, **fields: Any) -> dict[str, Any]:
        return {"label": str(summary.point), "winner": summary in self._winners, **fields}

    def curve_rows(self, axis: str, measure: str, slice_only: bool = False) -> Rows:
        """One line for each combination of the other axes, or only the line through the winner."""
        others, lines = [name for name in self.axes if name != axis], dict[str, Rows]()
        for summary in self._summaries:
            at, y = _coordinates(summary), summary.mean.get(measure)
            if at.get(axis) is not None and y is not None:
                setting = Setting(*(at[knob] if knob in others else None for knob in KNOBS))
                params = params_text({name: at[name] for name in others if name not in KNOBS and name in at})
                series = f"{setting if not (setting.untouched and params) else ''} {params}".strip()
                width = summary.half_width(measure)
                # An interval wider than the value itself would only squash the axis; the table has it.
                low, high = (y - width, y + width) if width and width < abs(y) else (None, None)
                x = str(at[axis]).lower() if isinstance(at[axis], bool) else at[axis]
                lines.setdefault(series, []).append(self._row(summary, x=x, y=y, low=low, high=high, series=series))
        ranked = sorted(lines, key=lambda series: not any(row["winner"] for row in lines[series]))
        kept = {*ranked[:1], *([] if slice_only else list(lines)[:: math.ceil(len(lines) / MOST_SERIES) or 1])}
        return _thin([row for series, rows in lines.items() if series in kept for row in rows])

    def _curves(self) -> Iterator[Figure]:
        for axis, (measure, title) in itertools.product(self.axes[:MOST_AXES], self.measures.items()):
            if not (rows := self.curve_rows(axis, measure)):
                continue
            lone = list(self._baselines.values()) if axis in KNOBS and len(self._baselines) == 1 else []
            level = [self._row(s, y=s.mean[measure]) for s in lone if s.mean.get(measure) is not None]
            name, x_title = f"{measure.lstrip('@')}-vs-{axis}", AXES.get(axis, axis)
            key = "Bars: 95% interval. Ring: the answer." + " Dashes: the baseline." * bool(level)
            heading = f"{title.split(' (')[0]} against {x_title.split(' (')[0].lower()}"
            yield charts.finish(
                name, "Curves", charts.curve(rows, x_title, title, level), heading, [self._subtitle, key]
            )

    def pareto_rows(self) -> Rows:
        """The part of the trade-off that anyone would choose from, without points far slower than the front."""
        rows = []
        for summary in self._summaries:
            baseline = self._baselines.get(params_key(summary.point.params))
            slowdown, extra = change_pct(summary, baseline, TIME), change_pct(summary, baseline, ENERGY)
            if slowdown is not None and extra is not None:
                series = params_text({k: v for k, v in summary.point.params.items() if k in self.axes})
                rows.append(self._row(summary, x=slowdown, y=-extra, series=series))
        reach = max([30.0, *(2.5 * row["x"] for row in _front(rows) if row["front"])])
        return _thin([row for row in rows if row["x"] <= reach])

    def _trade_offs(self) -> Iterator[Figure]:
        if set(self.axes) & set(KNOBS) and (rows := self.pareto_rows()):
            key = "Line: the Pareto front. Points far slower than it are not drawn."
            yield charts.finish(
                "pareto", "Trade-off", charts.pareto(rows), "What the saving costs", [self._subtitle, key]
            )
        at_best = _coordinates(self.winner or self._summaries[-1])
        for other, name in (("memory_mhz", "heat-core-memory"), ("power_limit_w", "heat-clock-cap")):
            if {"graphics_mhz", other} <= set(self.axes):
                rest = [
                    axis for axis in self.axes if axis not in ("graphics_mhz", other) and at_best.get(axis) is not None
                ]
                cells = [(s, _coordinates(s)) for s in self._summaries if s.point.setting.graphics_mhz]
                rows = [
                    self._row(s, x=at["graphics_mhz"], y=at[other], value=s.mean[ENERGY])
                    for s, at in cells[:20_000]
                    if all(at.get(axis) == at_best[axis] for axis in rest)
                ]
                chart = charts.heat_map(rows, AXES["graphics_mhz"], AXES[other], self.measures[ENERGY])
                where = params_text({axis: at_best[axis] for axis in rest})
                yield charts.finish(
                    name,
                    "Trade-off",
                    chart,
                    f"Energy by clock and {AXES[other].split(' (')[0].lower()}",
                    [self._subtitle, where],
                )
        if "graphics_mhz" in self.axes and (rows := self.curve_rows("graphics_mhz", "achieved_mhz")):
            chart = charts.curve(rows, "Requested clock (MHz)", "Achieved clock (MHz)", [], diagonal=True)
            key = "Below the dashes, power or heat held the clock back."
            yield charts.finish(
                "achieved-clock", "Trade-off", chart, "Requested against achieved clock", [self._subtitle, key]
            )

    def _trace(self, name: str, summary: Summary) -> Iterator[Figure]:
        run = summary.runs[-1]
        samples = np.fromiter(
            ((s.gpu, s.t_us / 1e6, s.power_mw / 1000) for s in self._results.source.samples(run.id or 0) if s.power_mw),
            (float, 3),
        )
        if len(samples) < 3:
            return
        first = samples[samples[:, 0] == samples[0, 0]]
        bands = [
            {"phase": phase, "start": start_s, "end": end_s}
            for b in find_bursts(first[:, 1], first[:, 2])[:100]
            for phase, start_s, end_s in (
                ("ramp-up", b.start_s, b.stable_start_s), ("stable", b.stable_start_s, b.stable_end_s),
                ("ramp-down", b.stable_end_s, b.end_s),
            )
        ]  # fmt: skip
        bands.append(
            {"phase": "measured", "window": True, "start": 0, "end": run.details.get("span_s") or run.window_s}
        )
        rows = _thin(
            [{"series": f"GPU {gpu:g}", "t": round(t_s, 3), "power": round(w, 1)} for gpu, t_s, w in samples.tolist()]
        )
        yield charts.finish(
            f"trace-{name}", "Power traces", charts.trace(rows, bands), f"Power: {summary.point}", self._subtitle
        )

    def _variation(self) -> Iterator[Figure]:
        order = {run.id: number for number, run in enumerate(self._results.attempts, 1)}
        rows = [
            self._row(s, x=order[run.id], y=100 * (seen[ENERGY] / s.mean[ENERGY] - 1), keep=s.baseline)
            | {"series": "baseline" if s.baseline else "other settings"}
            for s in sorted(self._summaries, key=lambda s: s.baseline)
            for run, seen in zip(s.runs, s.each, strict=True)
            if len(s.runs) > 1 and seen[ENERGY]
        ]
        if rows:
            moved = (self._answer or {}).get("drift")
            drift = f"Baseline drift: {moved['energy_pct']:+z.2f}%" if moved else ""
            drift += f" ± {moved['ci_pct']:.2f}" if moved and moved["ci_pct"] else ""
            chart = charts.scatter(
                _thin(rows), "Run, in order", "Energy off its point's mean (%)", ("other settings", "baseline")
            )
            yield charts.finish(
                "variation", "Variation and drift", chart, "Run-to-run variation", [self._subtitle, drift]
            )

    def all(self) -> list[Figure]:
        if not self._summaries:
            return []
        traced = {"best": self.winner} if self.winner and not self.winner.baseline else {}
        baseline = self._baselines.get(params_key((self.winner or self._summaries[0]).point.params))
        traced |= {"baseline": baseline} if baseline else {}
        with debug_mode(False):  # Altair would check every part against its schema, which takes seconds
            traces = [figure for name, summary in traced.items() for figure in self._trace(name, summary)]
            found = [*self._curves(), *self._trade_offs(), *traces, *self._variation()]
        return [figure._replace(name=re.sub(r"[^\w-]", "_", figure.name)) for figure in found]


def comparison(labelled: Sequence[tuple[str, Figures]]) -> list[Figure]:
    """Each sweep as one series: its line through its own winner."""
    found = []
    with debug_mode(False):
        rows = _front([row | {"series": label} for label, figures in labelled for row in figures.pareto_rows()])
        if rows:
            found.append(
                charts.finish(
                    "pareto",
                    "Comparison",
                    charts.pareto(rows),
                    "What the saving costs",
                    "Each against its own baseline",
                )
            )
        axes = dict.fromkeys(axis for _, figures in labelled for axis in figures.axes)
        for axis, (measure, title) in itertools.product(list(axes)[:MOST_AXES], labelled[0][1].measures.items()):
            rows = [
                row | {"series": label}
                for label, figures in labelled
                if axis in figures.axes
                for row in figures.curve_rows(axis, measure, slice_only=True)
            ]
            if rows:
                chart, name = (
                    charts.curve(rows, AXES.get(axis, axis), title, []),
                    re.sub(r"[^\w-]", "", f"{measure}-vs-{axis}"),
                )
                found.append(
                    charts.finish(
                        name, "Comparison", chart, title.split(" (")[0], "Bars: 95% interval. Ring: the answer."
                    )
                )
    return found

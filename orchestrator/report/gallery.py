"""Choosing the charts that a sweep's results can fill."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from altair.utils.schemapi import debug_mode

from orchestrator.analysis.answer import Recommendation, title_of
from orchestrator.analysis.fleet import Fleet
from orchestrator.analysis.phases import find_bursts
from orchestrator.analysis.quantities import ENERGY, OURS, POWER, TIME, number, unit_of_work
from orchestrator.analysis.summary import Summary, baselines, change_pct, metric_names, saving_pct
from orchestrator.knobs import Knob, every_knob
from orchestrator.records import Json, Setting, params_text
from orchestrator.report import charts
from orchestrator.report.charts import Chart, Rows
from orchestrator.results.loaded import Results

RATES = {"gflops": "GFLOP/s", "gbytes_per_s": "GB/s", "units_per_s": "Units of work per second"}
SHORT_NAMES = {
    "heat-graphics_mhz-memory_mhz": "heat-core-memory",
    "heat-graphics_mhz-power_limit_w": "heat-clock-cap",
    "achieved-graphics_mhz": "achieved-clock",
}
"""What `plot` calls these charts. Any other keeps its long name."""
MOST_SERIES = 16
MOST_ROWS = 1500
MOST_AXES = 5
MOST_OWN_METRICS = 2
MOST_HEAT_CELLS = 20_000
MOST_BURSTS = 100
LARGEST_DRAWN = 1e150
"""Vega's own arithmetic overflows on larger values. The tables have them."""
PARETO_LEAST_REACH_PCT = 30.0
PARETO_REACH = 2.5
"""The trade-off is drawn to this many times the slowdown at the end of its front."""
KEY = "Bars: 95% interval. Ring: the answer."


def _coordinates(summary: Summary) -> Json:
    return summary.point.setting.to_json() | summary.point.params


def _drawable(value: float | None) -> float | None:
    return value if value is not None and abs(value) < LARGEST_DRAWN else None


def _axis_title(name: str) -> str:
    titles = {knob.name: f"{knob.label[:1].upper()}{knob.label[1:]} ({knob.unit})" for knob in every_knob()}
    return titles.get(name, name)


def _without_unit(title: str) -> str:
    return title.partition(" (")[0]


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


def _winning_keys(recommendation: Recommendation | None) -> set[str]:
    if recommendation is None:
        return set()
    each = [group.answer for group in recommendation.groups]
    answers = [recommendation.overall] if recommendation.one_workload else each
    return {answer.winner.measured.key for answer in answers if answer.winner}


def _measures(results: Results) -> dict[str, str]:
    """The quantities to draw, with their titles."""
    unit = unit_of_work(results.sweep)
    known = metric_names(results.summaries)
    rates = [rate for rate in RATES if rate in known]
    own = [name for name in known if name in results.sweep.spec.get("workload", {}).get("metrics", ())]
    measures = {ENERGY: f"Energy (J per {unit})", TIME: f"Time (s per {unit})", POWER: "Power (W)"}
    return measures | {name: RATES.get(name, name) for name in [*rates[:1], *own[:MOST_OWN_METRICS]]}


class Gallery:
    def __init__(self, results: Results, recommendation: Recommendation | None, fleet: Fleet | None = None) -> None:
        self._fleet = fleet
        self._results = results
        self._summaries = results.summaries
        self._baselines = baselines(self._summaries)
        self._drift = recommendation.drift if recommendation else None
        winning = _winning_keys(recommendation)
        self._winners = [summary for summary in self._summaries if summary.point.key in winning]
        coordinates = [_coordinates(summary) for summary in self._summaries]
        names = dict.fromkeys(name for one in coordinates for name in one)
        self.axes = [name for name in names if len({one.get(name) for one in coordinates} - {None}) > 1]
        """The knobs and parameters that vary."""
        self._knobs = {knob.name: knob for knob in every_knob() if knob.name in self.axes}
        self.measures = _measures(results)

    def _finish(self, name: str, section: str, drawing: Any, title: str, key: str = "") -> Chart:
        return charts.finish(
            SHORT_NAMES.get(name, name), section, drawing, title, [title_of(self._results.sweeps), key]
        )

    def _row(self, summary: Summary, **fields: Any) -> Json:
        return {"label": str(summary.point), "winner": summary in self._winners, **fields}

    def _series(self, summary: Summary, axis: str) -> str:
        """What a point's line is called: its place on the other axes."""
        point = summary.point
        setting = Setting.of({name: point.setting.value(knob) for name, knob in self._knobs.items() if name != axis})
        params = params_text({name: point.params[name] for name in self.axes if name != axis and name in point.params})
        return params if setting.untouched and params else f"{setting} {params}".strip()

    def curve_rows(self, axis: str, measure: str, slice_only: bool = False) -> Rows:
        """One line for each combination of the other axes, or only the line through the winner."""
        lines: dict[str, Rows] = {}
        for summary in self._summaries:
            x = _coordinates(summary).get(axis)
            y = _drawable(summary.mean_of(measure))
            if x is None or y is None:
                continue
            series = self._series(summary, axis)
            row = self._row(summary, x=str(x).lower() if isinstance(x, bool) else x, y=y, series=series)
            # An interval wider than the value itself would only squash the axis; the table has it.
            if (width := summary.half_width(measure)) and width < abs(y):
                row |= {"low": y - width, "high": y + width}
            lines.setdefault(series, []).append(row)
        if not lines:
            return []
        kept = {max(lines, key=lambda series: any(row["winner"] for row in lines[series]))}
        if not slice_only:
            kept.update(list(lines)[:: math.ceil(len(lines) / MOST_SERIES)])
        return _thin([row for series, rows in lines.items() if series in kept for row in rows])

    def _curves(self) -> Iterator[Chart]:
        for axis, (measure, title) in itertools.product(self.axes[:MOST_AXES], self.measures.items()):
            if not (rows := self.curve_rows(axis, measure)):
                continue
            lone = list(self._baselines.values()) if axis in self._knobs and len(self._baselines) == 1 else []
            level = [self._row(s, y=y) for s in lone if (y := _drawable(s.mean_of(measure))) is not None]
            yield self._finish(
                f"{measure.removeprefix(OURS)}-vs-{axis}",
                "Curves",
                charts.curve(rows, _axis_title(axis), title, level),
                f"{_without_unit(title)} against {_without_unit(_axis_title(axis)).lower()}",
                f"{KEY} Dashes: the baseline." if level else KEY,
            )

    def pareto_rows(self) -> Rows:
        """The part of the trade-off that anyone would choose from, without points far slower than the front."""
        rows = []
        for summary in self._summaries:
            baseline = self._baselines.get(summary.place.params_key)
            slowdown = _drawable(change_pct(summary, baseline, TIME))
            saving = _drawable(saving_pct(summary, baseline))
            if slowdown is not None and saving is not None:
                series = params_text({k: v for k, v in summary.point.params.items() if k in self.axes})
                rows.append(self._row(summary, x=slowdown, y=saving, series=series))
        reach = max([PARETO_LEAST_REACH_PCT, *(PARETO_REACH * row["x"] for row in _front(rows) if row["front"])])
        return _thin([row for row in rows if row["x"] <= reach])

    def _heat_map(self, across: Knob, up: Knob) -> Chart:
        """Energy over two knobs, with every other axis where the winner has it."""
        centre = _coordinates(self._winners[0] if self._winners else self._summaries[-1])
        others = [axis for axis in self.axes if axis not in (across.name, up.name)]
        held = {axis: centre[axis] for axis in others if centre.get(axis) is not None}
        rows = []
        for summary in self._summaries:
            at = _coordinates(summary)
            if at[across.name] is not None and at[up.name] is not None and held.items() <= at.items():
                rows.append(
                    self._row(summary, x=at[across.name], y=at[up.name], value=_drawable(summary.mean_of(ENERGY)))
                )
        titles = _axis_title(across.name), _axis_title(up.name), self.measures[ENERGY]
        drawing = charts.heat_map(rows[:MOST_HEAT_CELLS], *titles)
        heading = f"Energy by {across.label} and {up.label}"
        return self._finish(f"heat-{across.name}-{up.name}", "Trade-off", drawing, heading, params_text(held))

    def _trade_offs(self) -> Iterator[Chart]:
        if self._knobs and (rows := self.pareto_rows()):
            key = "Line: the Pareto front. Points far slower than it are not drawn."
            yield self._finish("pareto", "Trade-off", charts.pareto(rows), "What the saving costs", key)
        for across, up in itertools.combinations(self._knobs.values(), 2):
            yield self._heat_map(across, up)
        for knob in self._knobs.values():
            if knob.achieved and (rows := self.curve_rows(knob.name, knob.achieved)):
                titles = f"Requested ({knob.unit})", f"Achieved ({knob.unit})"
                yield self._finish(
                    f"achieved-{knob.name}",
                    "Trade-off",
                    charts.curve(rows, *titles, [], diagonal=True),
                    f"Requested against achieved {knob.label}",
                    "Below the dashes, power, heat or the card's own ceiling held it back.",
                )

    def _trace(self, name: str, summary: Summary) -> Iterator[Chart]:
        run = summary.runs[-1]
        stored = self._results.source.samples(run.id or 0)
        samples = np.fromiter(((s.gpu, s.t_us / 1e6, s.power_mw / 1000) for s in stored if s.power_mw), (float, 3))
        if len(samples) < 3:
            return
        gpus, times_s, powers_w = samples.T
        first_gpu = gpus == gpus[0]
        bands: Rows = []
        for burst in find_bursts(times_s[first_gpu], powers_w[first_gpu])[:MOST_BURSTS]:
            bands.append({"phase": "ramp-up", "start": burst.start_s, "end": burst.stable_start_s})
            bands.append({"phase": "stable", "start": burst.stable_start_s, "end": burst.stable_end_s})
            bands.append({"phase": "ramp-down", "start": burst.stable_end_s, "end": burst.end_s})
        span_s = run.details.get("span_s") or run.window_s
        bands.append({"phase": "measured", "window": True, "start": 0, "end": span_s})
        rows = [
            {"series": f"GPU {gpu:g}", "t": round(t_s, 3), "power": round(w, 1)} for gpu, t_s, w in samples.tolist()
        ]
        yield self._finish(f"trace-{name}", "Power traces", charts.trace(_thin(rows), bands), f"Power: {summary.point}")

    def _traces(self) -> Iterator[Chart]:
        shown = (self._winners or self._summaries)[0]
        if self._winners and not shown.baseline:
            yield from self._trace("best", shown)
        if baseline := self._baselines.get(shown.place.params_key):
            yield from self._trace("baseline", baseline)

    def _drift_text(self) -> str:
        if self._drift is None:
            return ""
        text = f"Baseline drift: {self._drift.energy_pct:+z.2f}%"
        return f"{text} ± {self._drift.half_width_pct:.2f}" if self._drift.half_width_pct else text

    def _cards(self) -> Iterator[Chart]:
        rows = [
            {
                "label": card.name,
                "x": card.time_pct,
                "y": card.energy_pct,
                "series": "outlier" if card.outlying else "card",
            }
            for card in (self._fleet.cards if self._fleet else ())
            if card.energy_pct is not None
        ]
        if rows:
            titles = "Time against the median card (%)", "Energy against the median card (%)"
            drawing = charts.scatter(rows, *titles, ("card", "outlier"))
            yield self._finish("cards", "Variation and drift", drawing, "How the cards differ", "At the baseline.")

    def _variation(self) -> Iterator[Chart]:
        if len(self._results.sweeps) > 1:
            yield from self._cards()
            return
        order = {run.id: place for place, run in enumerate(self._results.attempts, 1)}
        rows = []
        for summary in sorted(self._summaries, key=lambda summary: summary.baseline):
            mean_j = summary.mean_of(ENERGY)
            series = "baseline" if summary.baseline else "other settings"
            for run, quantities in zip(summary.runs, summary.each, strict=True):
                if len(summary.runs) > 1 and mean_j and (energy_j := number(quantities, ENERGY)):
                    off_pct = 100 * (energy_j / mean_j - 1)
                    rows.append(self._row(summary, x=order[run.id], y=off_pct, keep=summary.baseline, series=series))
        if rows:
            titles = "Run, in order", "Energy off its point's mean (%)"
            drawing = charts.scatter(_thin(rows), *titles, ("other settings", "baseline"))
            yield self._finish("variation", "Variation and drift", drawing, "Run-to-run variation", self._drift_text())

    def draw(self) -> list[Chart]:
        if not self._summaries:
            return []
        with debug_mode(False):  # Altair would check every part against its schema, which takes seconds
            return [*self._curves(), *self._trade_offs(), *self._traces(), *self._variation()]


def comparison_charts(labelled: Sequence[tuple[str, Gallery]]) -> list[Chart]:
    """Each sweep as one series: its line through its own winner."""
    found = []
    with debug_mode(False):
        if rows := _front([row | {"series": label} for label, gallery in labelled for row in gallery.pareto_rows()]):
            key = "Each against its own baseline"
            found.append(charts.finish("pareto", "Comparison", charts.pareto(rows), "What the saving costs", key))
        axes = list(dict.fromkeys(axis for _, gallery in labelled for axis in gallery.axes))
        _, first = labelled[0]
        for axis, (measure, title) in itertools.product(axes[:MOST_AXES], first.measures.items()):
            rows = [
                row | {"series": label}
                for label, gallery in labelled
                if axis in gallery.axes
                for row in gallery.curve_rows(axis, measure, slice_only=True)
            ]
            if rows:
                drawing = charts.curve(rows, _axis_title(axis), title, [])
                name = f"{measure.removeprefix(OURS)}-vs-{axis}"
                found.append(charts.finish(name, "Comparison", drawing, _without_unit(title), KEY))
    return found

"""Choosing the charts that the results of one sweep, or of several, can fill."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from orchestrator.answers.answer import Recommendation
from orchestrator.answers.fleet import Fleet
from orchestrator.answers.quantities import ENERGY, OURS, number
from orchestrator.errors import InputError, suggest
from orchestrator.knobs import Knob, every_knob
from orchestrator.report import charts, curves
from orchestrator.report.charts import PLAIN, Axis, Cell, Chart, ChartSeries, Dot, Drawn, Look, Panel, Style
from orchestrator.report.curves import axis_title
from orchestrator.report.subject import VARIATION, PointFilter, Subject, View, place_text, subjects_of
from orchestrator.report.traces import RunTrace, Traces
from orchestrator.results.loaded import Results

SHORT_NAMES = {
    "heat-graphics_mhz-memory_mhz": "heat-core-memory",
    "heat-graphics_mhz-power_limit_w": "heat-clock-cap",
    "achieved-graphics_mhz": "achieved-clock",
}
"""What `plot` calls these charts. Any other keeps its long name."""
MOST_AXES = 5
MOST_HEAT_CELLS = 20_000
MOST_RUNS = 1500
CURVES, TRADE_OFF, TRACES, NOISE = "Curves", "Trade-off", "Power traces", "Variation and drift"


class ChartOffer(NamedTuple):
    """A chart that is not drawn yet, and may prove empty."""

    name: str
    section: str
    draw: Callable[[], Drawn | None]
    usual: bool = True
    """If not, it is drawn only when asked for by name."""


def _heat_map(subject: Subject, across: Knob, up: Knob, view: View) -> Drawn | None:
    """Energy over two knobs, with every other axis where the winner has it."""
    places = {s: at for s, at in subject.places.items() if at[across.name] is not None and at[up.name] is not None}
    if not places:
        return None
    centre = places[next(filter(subject.wins, places), list(places)[-1])]
    held = {name: value for name, value in centre.items() if name not in (across.name, up.name)}
    rows = [
        Cell(f"{at[up.name]:g}", subject.dot(summary, f"{at[across.name]:g}", reading))
        for summary, at in places.items()
        if held.items() <= at.items() and (reading := subject.reading(summary, ENERGY, view.normalise))
    ]
    if not rows:
        return None
    notes = [f"At {place_text(held)}."] if place_text(held) else []
    if len(rows) > MOST_HEAT_CELLS:
        notes.append(f"The first {MOST_HEAT_CELLS:,} of {len(rows):,} cells; {curves.CHOOSE}.")
    title = "Energy (% of baseline)" if view.normalise else subject.measures[ENERGY].title
    cells = rows[:MOST_HEAT_CELLS]
    x, y = (
        Axis(categories=tuple(sorted(values, key=float)), padded=False)
        for values in ({str(cell.dot.x) for cell in cells}, {cell.row for cell in cells})
    )
    panel = Panel(axis_title(across.name), axis_title(up.name), x, y, cells=cells, cell_title=title)
    return Drawn([panel], f"Energy by {across.label} and {up.label}", notes)


def _scatter(series: list[ChartSeries], x_title: str, y_title: str) -> list[Panel]:
    series = [replace(one, has_line=False) for one in series if one.dots]
    dots = [dot for one in series for dot in one.dots]
    x, y = charts.axis([0, *(dot.x for dot in dots)]), charts.axis([0, *(dot.y for dot in dots)])
    return [Panel(x_title, y_title, x, y, series=series)]


def _cards(fleet: Fleet) -> Drawn | None:
    usual, outlying = (
        ChartSeries("card", Look(charts.GREY)),
        ChartSeries("outlier", Look(charts.VERMILION, "s")),
    )
    for card in fleet.cards:
        if card.energy_pct is not None:
            (outlying if card.outlying else usual).dots.append(Dot(card.time_pct, card.energy_pct, card.name))
    if not usual.dots and not outlying.dots:
        return None
    titles = "Time against the median card (%)", "Energy against the median card (%)"
    return Drawn(_scatter([usual, outlying], *titles), "How the cards differ", ["At the baseline."])


def _drift_notes(recommendation: Recommendation | None) -> list[str]:
    if recommendation is None or (drift := recommendation.drift) is None:
        return []
    text = f"Baseline drift: {drift.energy_pct:+z.2f}%"
    return [f"{text} ± {drift.half_width_pct:.2f}." if drift.half_width_pct else f"{text}."]


def _runs_in_order(subject: Subject) -> Drawn | None:
    order = {run.id: place for place, run in enumerate(subject.results.attempts, 1)}
    others, baseline = (
        ChartSeries("other settings", Look(charts.GREY)),
        ChartSeries("baseline", charts.BASELINE_LOOK),
    )
    for summary in subject.places:
        mean_j = summary.mean_of(ENERGY)
        for run, quantities in zip(summary.runs + summary.outliers, summary.each + summary.outlying, strict=True):
            if len(summary.runs) > 1 and mean_j and (energy_j := number(quantities, ENERGY)):
                dot = Dot(order[run.id], 100 * (energy_j / mean_j - 1), f"run {run.id}: {summary.point}")
                dot.baseline = summary.baseline
                (baseline if summary.baseline else others).dots.append(dot)
    if not others.dots and not baseline.dots:
        return None
    notes = _drift_notes(subject.recommendation)
    if (stride := math.ceil(len(others.dots) / MOST_RUNS)) > 1:
        others.dots = others.dots[::stride]
        notes.append(f"Of the other settings' runs, one in {stride} is drawn.")
    drawing = _scatter([others, baseline], "Run, in order", "Energy off its point's mean (%)")
    return Drawn(drawing, "Run-to-run variation", notes)


def _answer_and_baseline(subject: Subject) -> list[RunTrace]:
    if not subject.places:
        return []
    shown = next(filter(subject.wins, subject.places), next(iter(subject.places)))
    traces = [RunTrace(subject, shown.runs[-1], "best")] if subject.wins(shown) and not shown.baseline else []
    if baseline := subject.baseline_of(shown):
        traces.append(RunTrace(subject, baseline.runs[-1], "baseline"))
    return traces


class Catalogue:
    """Every chart of some sweeps, by name."""

    def __init__(self, subjects: Sequence[Subject], view: View, fleet: Fleet | None = None) -> None:
        self._subjects = subjects
        self._view = view
        self._fleet = fleet
        self._lone = subjects[0] if len(subjects) == 1 else None
        knobs = {knob.name: knob for knob in every_knob()}
        axes = dict.fromkeys(axis for subject in subjects for axis in subject.axes)
        self._knobs = [knob for name, knob in knobs.items() if name in axes]
        self._axes = sorted(axes, key=lambda axis: (axis in view.panels, axis not in knobs))

    def _curves(self, variation: bool) -> Iterator[ChartOffer]:
        measures = {key: one for subject in reversed(self._subjects) for key, one in subject.measures.items()}
        for (place, axis), measure in itertools.product(enumerate(self._axes), measures.values()):
            if (measure.key == VARIATION) == variation:
                usual = measure.usual and place < (1 if variation else MOST_AXES)
                draw = partial(curves.curve, self._subjects, axis, measure, self._view)
                yield ChartOffer(
                    f"{measure.key.removeprefix(OURS)}-vs-{axis}", NOISE if variation else CURVES, draw, usual
                )

    def _trade_offs(self) -> Iterator[ChartOffer]:
        if self._knobs:
            yield ChartOffer("pareto", TRADE_OFF, partial(curves.pareto, self._subjects, self._view))
        for across, up in itertools.combinations(self._knobs, 2):
            if self._lone:
                draw = partial(_heat_map, self._lone, across, up, self._view)
                yield ChartOffer(f"heat-{across.name}-{up.name}", TRADE_OFF, draw)
        for knob in self._knobs:
            yield ChartOffer(
                f"achieved-{knob.name}", TRADE_OFF, partial(curves.achieved, self._subjects, knob, self._view)
            )

    def _trace_of(self, run_id: int) -> RunTrace:
        for subject in self._subjects:
            for run in subject.results.attempts:
                if run.id == run_id:
                    if not (trace := RunTrace(subject, run)).gpus:
                        raise InputError(f"--run: run {run_id} has no power samples, so it has no trace.")
                    return trace
        raise InputError(f"--run: there is no run {run_id} here. `sweepctl export --all` lists each run_id.")

    def _traces(self) -> Iterator[ChartOffer]:
        asked_for = list(map(self._trace_of, dict.fromkeys(self._view.run_ids)))
        usual = [trace for subject in self._subjects for trace in _answer_and_baseline(subject)]
        together = Traces(asked_for or usual, self._subjects)
        alone = [
            ChartOffer(f"trace-{trace.role or f'run-{trace.run.id}'}", TRACES, partial(together.one, trace))
            for trace in together.traces
            if asked_for or self._lone
        ]
        overlaid = ChartOffer("traces", TRACES, together.overlaid)
        yield from [overlaid, *alone] if asked_for else [*alone, overlaid]
        yield ChartOffer("ramps", TRACES, together.ramps)

    def _noise(self) -> Iterator[ChartOffer]:
        if self._lone and self._fleet and len(self._lone.results.sweeps) > 1:
            yield ChartOffer("cards", NOISE, partial(_cards, self._fleet))
        if self._lone and len(self._lone.results.sweeps) == 1:
            yield ChartOffer("variation", NOISE, partial(_runs_in_order, self._lone))
        yield from self._curves(variation=True)

    @cached_property
    def _offers(self) -> dict[str, ChartOffer]:
        traces = list(self._traces())
        others = [*self._curves(variation=False), *self._trade_offs(), *traces, *self._noise()]
        if self._view.run_ids:
            others = [*traces, *(offer._replace(usual=False) for offer in others if offer.section != TRACES)]
        return {charts.file_name(SHORT_NAMES.get(offer.name, offer.name)): offer for offer in others}

    def _pooling_notes(self, offer: ChartOffer) -> list[str]:
        studies = [subject.results.sweeps for subject in self._subjects if len(subject.results.sweeps) > 1]
        if not studies or offer.section == NOISE:
            return []
        if offer.section == TRACES:
            return ["Each trace is from one card."]
        if any(len({sweep.gpu_name for sweep in sweeps}) > 1 for sweeps in studies):
            return ["Means over cards of different models; give the sweeps' ids to see each."]
        return ["Means over the cards."]

    def _chart(self, name: str) -> Chart | None:
        offer = self._offers[name]
        if (drawn := offer.draw()) is None:
            return None
        simulated = [subject.label for subject in self._subjects if subject.results.sweep.simulated]
        warning = "Simulated" if len(simulated) == len(self._subjects) else ""
        if simulated and not warning:
            warning = f"Simulated: {'; '.join(simulated)}"
        sources = [subject.title for subject in self._subjects if self._lone or subject.title not in subject.label]
        notes = list(filter(None, [*dict.fromkeys(sources), " ".join([*drawn.notes, *self._pooling_notes(offer)])]))
        return Chart(name, offer.section, drawn._replace(notes=notes), self._view.style, warning)

    def usual(self) -> Iterator[Chart]:
        """Each is drawn as it is taken."""
        return filter(None, (self._chart(name) for name, offer in self._offers.items() if offer.usual))

    def named(self, name: str) -> Chart:
        if name in self._offers and (chart := self._chart(name)):
            return chart
        known = [other for other, offer in self._offers.items() if offer.draw()]
        whose = "this sweep has" if self._lone else "these sweeps have"
        raise InputError(f"--chart: {whose} no chart {name!r}. {suggest(name, known)}")


class Gallery(NamedTuple):
    """A sweep's or a study's usual charts."""

    results: Results
    recommendation: Recommendation | None
    fleet: Fleet | None = None

    def draw(self, style: Style = PLAIN, most: int | None = None) -> list[Chart]:
        subject = Subject(self.results.sweep.name, self.results, self.recommendation, PointFilter())
        return list(itertools.islice(Catalogue([subject], View(style=style), self.fleet).usual(), most))


def comparison_charts(galleries: Sequence[Gallery], style: Style = PLAIN) -> list[Chart]:
    """The sweeps on shared charts, at the same values of whatever is not on the axis."""
    subjects = subjects_of([one.results for one in galleries], [one.recommendation for one in galleries])
    return list(Catalogue(subjects, View(style=style)).usual())

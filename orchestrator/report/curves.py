"""Charts with a line for each slice of one or several sweeps. Whatever is held fixed or left out, a note says."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from orchestrator.answers.quantities import TIME
from orchestrator.answers.summary import Summary, change_pct, saving_pct
from orchestrator.knobs import Knob, every_knob
from orchestrator.records import Json
from orchestrator.report import charts
from orchestrator.report.charts import Axis, ChartSeries, Dot, Drawn, Look, Panel, RuleLine
from orchestrator.report.subject import (
    BY_SWEEP,
    NO_PANELS,
    VARIATION,
    Plotted,
    PlottedValue,
    Subject,
    View,
    drawable,
    place_text,
    value_text,
)

MOST_LINES = 12
"""In one panel."""
MOST_LINES_COMPARED = 6
MOST_PANELS = 12
MOST_PANELS_ASKED_FOR = 64
MOST_DOTS = 2000
"""On one chart."""
MOST_TICKS = 8
"""Up to this many whole values each get a tick of their own."""
FLATTENING_RATIO = 2.5
"""Curves whose baselines differ by more than this factor look flat on one scale."""
PARTING_RATIO = 8
"""Sweeps are given together to be seen together, so it takes more to part them."""
PARETO_LEAST_REACH_PCT = 30.0
PARETO_REACH = 2.5
"""The trade-off is drawn to this many times the slowdown at the end of its front."""
CHOOSE = "choose with plot --where"


@dataclass(eq=False)
class Line:
    """The points of a sweep that differ only along the chart's axis."""

    subject: Subject
    place: Json
    baseline: Summary | None
    """None too if its points have different baselines."""
    dots: list[Dot] = field(default_factory=list)

    @property
    def is_baseline(self) -> bool:
        return len(self.dots) > 1 and all(dot.baseline for dot in self.dots)


def axis_title(name: str) -> str:
    titles = {knob.name: f"{knob.label[:1].upper()}{knob.label[1:]} ({knob.unit})" for knob in every_knob()}
    return titles.get(name, name)


def _knob_names() -> set[str]:
    return {knob.name for knob in every_knob()}


def _gather(
    subjects: Sequence[Subject], along: set[str], dot_of: Callable[[Subject, Summary], Dot | None]
) -> list[Line]:
    lines: dict[tuple[Subject, str], Line] = {}
    for subject in subjects:
        for summary, place in subject.places.items():
            if dot := dot_of(subject, summary):
                rest = {name: value for name, value in place.items() if name not in along}
                baseline = subject.baseline_of(summary) if along <= _knob_names() else None
                lines.setdefault((subject, repr(rest)), Line(subject, rest, baseline)).dots.append(dot)
    return list(lines.values())


def _differing(lines: Sequence[Line]) -> list[str]:
    names = dict.fromkeys(name for line in lines for name in line.place)
    return [name for name in names if len({repr(line.place.get(name)) for line in lines}) > 1]


def _some(line: Line, names: Sequence[str]) -> Json:
    return {name: line.place.get(name) for name in names}


def _not_set(names: Sequence[str]) -> str:
    labels = {knob.name: knob.label for knob in every_knob()}
    return f"{', '.join(labels.get(name, name) for name in names)} not set" if names else ""


def _split(lines: Sequence[Line], names: Sequence[str]) -> dict[str, list[Line]]:
    """By the title of their panel."""
    panels = defaultdict(list)
    values = [name for name in names if name != BY_SWEEP]
    for line in lines:
        place = place_text(_some(line, values)) or _not_set(values)
        panels[", ".join(filter(None, [line.subject.label if BY_SWEEP in names else "", place]))].append(line)
    return panels


def _flattened(lines: Sequence[Line], key: str, ratio: float = FLATTENING_RATIO) -> bool:
    readings = [line.subject.reading(line.baseline, key) for line in lines if line.baseline]
    levels = [abs(reading.value) for reading in readings if reading]
    return bool(levels) and max(levels) > ratio * min(levels)


def _panel_names(lines: Sequence[Line], view: View, key: str | None) -> list[str]:
    """`key` is the quantity on the y axis, unless that is a percentage."""
    if view.panels:
        known = {BY_SWEEP, *(name for line in lines for name in line.place)}
        return [name for name in view.panels if name in known and name != NO_PANELS]
    if not any(line.baseline for line in lines):
        return []
    params = [name for name in _differing(lines) if name not in _knob_names()]
    params = [name for name in params if any(name in line.subject.axes for line in lines)]
    if len({line.subject for line in lines}) == 1:
        return params if key and _flattened(lines, key) else []
    apart = key and any(_flattened(some, key, PARTING_RATIO) for some in _split(lines, params).values())
    return [BY_SWEEP, *params] if apart else params


def _chosen_slices(lines: Sequence[Line], names: Sequence[str]) -> set[str] | None:
    """If there are too many, those of the answers and baselines, and others evenly. Every sweep shows the same ones."""
    slices = {line: repr(_some(line, names)) for line in lines}
    every = list(dict.fromkeys(slices.values()))
    subjects = dict.fromkeys(line.subject for line in lines)
    most = MOST_LINES if len(subjects) == 1 else max(1, MOST_LINES_COMPARED // len(subjects))
    if len(every) <= most:
        return None
    marked = [slices[line] for line in lines if line.is_baseline or any(dot.winner for dot in line.dots)]
    kept = set(list(dict.fromkeys(marked))[:most])
    others = [one for one in every if one not in kept]
    if room := most - len(kept):
        kept.update(others[round(place * (len(others) - 1) / max(room - 1, 1))] for place in range(room))
    for subject in subjects:
        own = [slices[line] for line in lines if line.subject is subject]
        if kept.isdisjoint(own):
            kept.add(next((one for one in own if one in marked), own[-1]))
    return kept


class Arrangement:
    """Lines sorted into panels, and named by whatever tells them apart there."""

    def __init__(self, subjects: Sequence[Subject], lines: list[Line], view: View, key: str | None) -> None:
        self.notes: list[str] = []
        if absent := [subject.label for subject in subjects if all(line.subject is not subject for line in lines)]:
            self.notes.append(f"Nothing to draw here for {'; '.join(absent)}.")
        panel_names = _panel_names(lines, view, key)
        self.panels = self._within_bounds(lines, panel_names, MOST_PANELS_ASKED_FOR if view.panels else MOST_PANELS)
        self.lines = [line for some in self.panels.values() for line in some]
        differing = _differing(self.lines)
        held = {name: value for name, value in self.lines[0].place.items() if name not in [*differing, *panel_names]}
        if text := place_text(held):
            self.notes.insert(0, f"At {text}.")
        self._naming = [name for name in differing if name not in panel_names]
        self._by_subject = len(subjects) > 1
        self._looks = self._chosen_looks(subjects)
        self._stride = math.ceil(sum(len(line.dots) for line in self.lines) / MOST_DOTS)
        if self._stride > 1:
            self.notes.append(f"One point in {self._stride} is drawn; {CHOOSE}.")

    def _chosen_looks(self, subjects: Sequence[Subject]) -> dict[str, Look]:
        """With several sweeps, a colour means the same sweep on every chart."""
        in_order = sorted(self.lines, key=lambda line: subjects.index(line.subject))
        if not self._by_subject:
            names = list(dict.fromkeys(self._name(line) for line in in_order if self._name(line) != "baseline"))
            return dict(zip(names, charts.looks(len(names)), strict=True))
        slices = list(dict.fromkeys(repr(_some(line, self._naming)) for line in in_order))
        own = dict(zip(subjects, charts.looks(len(subjects)), strict=True))
        return {
            self._name(line): own[line.subject].variant(slices.index(repr(_some(line, self._naming))))
            for line in in_order
        }

    def _within_bounds(self, lines: list[Line], panel_names: list[str], most_panels: int) -> dict[str, list[Line]]:
        panels = _split(lines, panel_names)
        if len(panels) > most_panels:
            self.notes.append(f"The first {most_panels} of {len(panels)} panels; {CHOOSE}.")
            panels = dict(list(panels.items())[:most_panels])
        shown = [line for some in panels.values() for line in some]
        names = [name for name in _differing(shown) if name not in panel_names]
        if (slices := _chosen_slices(shown, names)) is None:
            return panels
        kept = [line for line in shown if repr(_some(line, names)) in slices]
        if len(kept) < len(shown):
            self.notes.append(f"{len(kept)} of {len(shown)} lines are drawn; {CHOOSE}.")
        return _split(kept, panel_names)

    def _name(self, line: Line) -> str:
        place = _some(line, self._naming)
        if line.is_baseline:
            place = {name: value for name, value in place.items() if name not in _knob_names()}
        parts = [
            line.subject.label if self._by_subject else "",
            "baseline" if line.is_baseline else "",
            place_text(place),
        ]
        return ", ".join(filter(None, parts)) or _not_set(self._naming)

    def series(self, line: Line) -> ChartSeries:
        has_front = not all(dot.joined for dot in line.dots)
        dots = [
            dot
            for place, dot in enumerate(line.dots)
            if place % self._stride == 0 or dot.winner or dot.baseline or (has_front and dot.joined)
        ]
        return ChartSeries(self._name(line), self._looks.get(self._name(line), charts.BASELINE_LOOK), dots)

    def drawing(
        self, titles: tuple[str, str], levels_of: Callable[[list[Line]], list[RuleLine]], one_scale: bool
    ) -> list[Panel]:
        series = {title: list(map(self.series, lines)) for title, lines in self.panels.items()}
        levels = {title: list(dict.fromkeys(levels_of(lines))) for title, lines in self.panels.items()}

        def axis(channel: str, panels: Sequence[str]) -> Axis:
            dots = [dot for title in panels for one in series[title] for dot in one.dots]
            lines = [level.value for title in panels for level in levels[title] if level.channel == channel]
            if channel == "x":
                return charts.axis([*(dot.x for dot in dots), *lines])
            # A bar longer than its value runs off the chart, where it would otherwise squash the axis.
            modest = [dot for dot in dots if dot.low is not None and dot.y - dot.low < abs(dot.y) / 2]
            ends = [end for dot in modest for end in (dot.low, dot.high)]
            return charts.axis([*(dot.y for dot in dots), *ends, *lines])

        every = list(series)
        x, y = axis("x", every), axis("y", every)
        steps = {dot.x for some in series.values() for one in some for dot in one.dots}
        if len(steps) <= MOST_TICKS and all(isinstance(step, int) for step in steps):
            x = x._replace(ticks=tuple(sorted(map(int, steps))))
        if len(every) > 1 and not one_scale:
            self.notes.append("Each panel has its own scale.")
        return [
            Panel(*titles, x, y if one_scale else axis("y", [title]), title, series[title], levels[title])
            for title in every
        ]


def _bars_note(lines: Sequence[Line]) -> list[str]:
    with_bars = [line for line in lines if any(dot.low is not None for dot in line.dots)]
    if any(len(line.subject.results.sweeps) > 1 for line in with_bars):
        return ["Bars: 95% intervals, across cards where there are several."]
    return ["Bars: 95% intervals."] if with_bars else []


def _along(axis: str, key: str, normalised: bool) -> Callable[[Subject, Summary], Dot | None]:
    def dot_of(subject: Subject, summary: Summary) -> Dot | None:
        x = subject.places[summary].get(axis)
        if x is None or (reading := subject.reading(summary, key, normalised)) is None:
            return None
        return subject.dot(summary, value_text(x) if isinstance(x, bool) else x, reading)

    return dot_of


def curve(subjects: Sequence[Subject], axis: str, measure: Plotted, view: View) -> Drawn | None:
    key = measure.key
    units = {subject.measures[key].unit for subject in subjects if key in subject.measures}
    normalised = key != VARIATION and (view.normalise or len(units) > 1)
    if not (lines := _gather(subjects, {axis}, _along(axis, key, normalised))):
        return None
    scaled = None if normalised or key == VARIATION else key
    arranged = Arrangement(subjects, lines, view, scaled)

    def levels_of(some: list[Line]) -> list[RuleLine]:
        levels = [RuleLine(100, "baseline")] if normalised else []
        for line in some:
            levels += line.subject.limits(key, line.baseline, normalised)
            if not normalised and line.baseline and (level := line.subject.reading(line.baseline, key)):
                alone = len(some) > 1 and sum(other.baseline is line.baseline for other in some) == 1
                colour = arranged.series(line).look.colour if alone else charts.BLACK
                levels.append(RuleLine(level.value, str(line.baseline.point), colour))
        return levels

    titles = axis_title(axis), f"{measure.name} (% of baseline)" if normalised else measure.title
    drawing = arranged.drawing(titles, levels_of, scaled is None or not _flattened(arranged.lines, key))
    for panel in drawing if key == VARIATION else ():
        panel.y = Axis(0, panel.y.high)
    notes = [*arranged.notes, *_bars_note(arranged.lines)]
    if normalised and not view.normalise:
        notes.append("In percent, because the units of work differ.")
    if normalised and any(subject.baseline_of(summary) is None for subject in subjects for summary in subject.places):
        notes.append("Points with no baseline are not drawn.")
    if key == VARIATION:
        notes.append("Standard deviation over mean of each point's runs, outliers too; in a study, of its cards.")
    label = next((knob.label for knob in every_knob() if knob.name == axis), axis)
    return Drawn(drawing, f"{measure.name} against {label}", notes)


def achieved(subjects: Sequence[Subject], knob: Knob, view: View) -> Drawn | None:
    if not knob.achieved or not (lines := _gather(subjects, {knob.name}, _along(knob.name, knob.achieved, False))):
        return None
    arranged = Arrangement(subjects, lines, view, None)
    drawing = arranged.drawing((f"Requested ({knob.unit})", f"Achieved ({knob.unit})"), lambda _: [], True)
    for panel in drawing:
        panel.has_diagonal = True
    note = "Below the dashes, power, heat or the card's own ceiling held it back."
    return Drawn(drawing, f"Requested against achieved {knob.label}", [*arranged.notes, note])


def _trade(subject: Subject, summary: Summary) -> Dot | None:
    baseline = subject.baseline_of(summary)
    slowdown, saving = drawable(change_pct(summary, baseline, TIME)), drawable(saving_pct(summary, baseline))
    if slowdown is None or saving is None:
        return None
    return subject.dot(summary, slowdown, PlottedValue(saving))


def pareto(subjects: Sequence[Subject], view: View) -> Drawn | None:
    """The part of the trade-off that anyone would choose from, without points far slower than the front."""
    if not (lines := _gather(subjects, _knob_names(), _trade)):
        return None
    reach_pct = PARETO_LEAST_REACH_PCT
    for line in lines:
        line.dots.sort(key=lambda dot: (dot.x, -dot.y))
        best_pct = -math.inf
        for dot in line.dots:
            dot.joined, best_pct = dot.y > best_pct, max(dot.y, best_pct)
            if dot.joined or dot.winner:
                reach_pct = max(reach_pct, PARETO_REACH * float(dot.x))
    far = sum(float(dot.x) > reach_pct for line in lines for dot in line.dots)
    for line in lines:
        line.dots = [dot for dot in line.dots if float(dot.x) <= reach_pct]

    def levels_of(some: list[Line]) -> list[RuleLine]:
        limited = [(line.subject, line.subject.goal.max_slowdown_pct) for line in some]
        return [
            RuleLine(pct, one.slowdown_label(), is_limit=True, channel="x") for one, pct in limited if pct is not None
        ]

    arranged = Arrangement(subjects, lines, view, None)
    drawing = arranged.drawing(("Slowdown (%)", "Energy saving (%)"), levels_of, True)
    notes = [*arranged.notes, "Line: the Pareto front; pale points are off it."]
    if any(dot.winner and not dot.joined for line in lines for dot in line.dots):
        notes.append("The best is chosen with the noise allowed for, so its own mean lies off the front.")
    if far:
        notes.append(f"Points over {reach_pct:.0f}% slower are not drawn ({far}).")
    return Drawn(drawing, "What the saving costs", notes)

"""The marks of every chart, defined once for HTML, SVG, PNG and PDF.

Data has fixed field names, so users' names stay text.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from orchestrator.records import Json
from orchestrator.report import layout, rendering
from orchestrator.report.layout import Caption, Drawing, Key, Style

Rows = list[Json]
"""A chart's data, as Vega reads it."""
# Okabe and Ito's palette, which every common kind of colour blindness can tell apart.
BLUE, VERMILION, GREEN, ORANGE, SKY, PURPLE, BLACK, GREY = (
    "#0072B2", "#D55E00", "#009E73", "#E69F00", "#56B4E9", "#CC79A7", "#222222", "#8A8F98",
)  # fmt: skip
PALETTE = [BLUE, ORANGE, GREEN, PURPLE, SKY, VERMILION, BLACK, GREY]
SERIES_COLOURS = PALETTE[:5]
"""Black is kept for the baseline and the answer, and vermilion for limits."""
RAMP_RGB = [(68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (230, 200, 30)]
"""From dark to light, for more series than that."""
SHAPES = ["circle", "square", "triangle-up", "triangle-down", "cross", "triangle-left", "triangle-right"]
"""They tell series apart in a grey print. The diamond is the baseline's."""
LOG_AXIS_RATIO = 40
"""Values that span more than this factor get a logarithmic axis."""
CROWDED_DOTS = 14
"""With more on a line, each gets smaller."""
SMALLEST_DOT_SHARE = 0.3
PHASE_COLOURS = {"ramp-up": ORANGE, "stable": "#DCEEF9", "ramp-down": PURPLE}


class Chart(NamedTuple):
    name: str
    section: str
    spec: Json
    notes: Sequence[str] = ()
    """What it shows and leaves out, whether or not that is printed on it."""
    wide: bool = False
    """Whether it needs a page's whole width."""

    def image(self, form: str) -> bytes:
        """As svg, pdf or png."""
        return rendering.image(self.spec, form)


def file_name(name: str) -> str:
    return re.sub(r"[^\w-]", "_", name)


def chart_of(name: str, section: str, drawing: Drawing, caption: Caption, style: Style) -> Chart:
    wide = drawing.wide and len(drawing.panels) > 1
    return Chart(file_name(name), section, layout.spec_of(drawing, caption, style), caption.notes, wide)


def finish(name: str, section: str, chart: Any, title: str, subtitle: str | list[str]) -> Chart:
    """An Altair chart in the same dress as the others."""
    width, height = layout.LONE_PANEL_PT
    dress = {"title": {"text": title, "subtitle": subtitle, "offset": 10}, "config": layout.configuration(layout.PLAIN)}
    spec = chart.to_dict(validate=False) | dress | {"width": width, "height": height, "padding": 8}
    return Chart(file_name(name), section, spec)


class Look(NamedTuple):
    colour: str
    shape: str


BASELINE_LOOK = Look(BLACK, "diamond")


def looks(count: int) -> list[Look]:
    colours = SERIES_COLOURS[:count]
    if count > len(SERIES_COLOURS):
        places, stops = np.linspace(0, 1, count), np.linspace(0, 1, len(RAMP_RGB))
        channels = [np.interp(places, stops, channel) for channel in zip(*RAMP_RGB, strict=True)]
        colours = [f"#{int(r):02X}{int(g):02X}{int(b):02X}" for r, g, b in zip(*channels, strict=True)]
    return [Look(colour, SHAPES[place % len(SHAPES)]) for place, colour in enumerate(colours)]


@dataclass
class Dot:
    x: float | str
    y: float
    label: str
    low: float | None = None
    high: float | None = None
    winner: bool = False
    baseline: bool = False
    breaks_limit: bool = False
    joined: bool = True
    """Whether its series' line passes through it."""


@dataclass
class ChartSeries:
    name: str
    look: Look
    dots: list[Dot] = field(default_factory=list)


class RuleLine(NamedTuple):
    """A line across a panel, at a value of `channel`."""

    value: float
    label: str
    colour: str = BLACK
    is_limit: bool = False
    channel: str = "y"


def axis(values: Iterable[float | str | None], padding_pt: float = 8) -> Json:
    """One that holds all these values."""
    known = [value for value in values if value is not None]
    numbers = [value for value in known if not isinstance(value, str)]
    if len(numbers) < len(known) or not known:
        return {"type": "nominal", "scale": {"domain": list(dict.fromkeys(known))}, "axis": {"labelAngle": -30}}
    low, high = min(numbers), max(numbers)
    scale: Json = {"domain": [low, high], "nice": False, "padding": padding_pt}
    scale |= {"type": "log"} if low > 0 and high > LOG_AXIS_RATIO * low else {"zero": False}
    if low == high:
        scale["domain"] = [low - (abs(low) or 1) / 10, high + (abs(low) or 1) / 10]
    return {"type": "quantitative", "scale": scale}


def _layer(rows: Rows, mark: Json, **channels: str | Json) -> list[Json]:
    """With no rows, no layer: Vega complains of an empty one."""
    encoding: Json = {name: {"field": own} if isinstance(own, str) else own for name, own in channels.items()}
    return [{"data": {"values": rows}, "mark": mark, "encoding": encoding}] if rows else []


def _as_given(name: str) -> Json:
    return {"field": name, "type": "nominal", "scale": None}


def _tips(**titles: str) -> Any:
    numbers = (
        {"field": name, "title": title, "type": "quantitative", "format": ",.5~r"} for name, title in titles.items()
    )
    return [{"field": "label", "title": "point"}, *numbers]


class Pen:
    """Draws layers, and their entries in the legend, in proportion to the lettering."""

    def __init__(self, style: Style) -> None:
        self._unit_pt = unit = style.text_pt / layout.SCREEN_FONT_PT
        self.padding_pt = 10 * unit
        self._stroke = {"strokeWidth": 1.4 * unit}
        self._dot: Json = {"type": "point", "size": 30 * unit**2, "opacity": 1, "strokeWidth": 1.1 * unit}
        self._ring: Json = self._dot | {"size": 170 * unit**2, "stroke": BLACK, "strokeWidth": 1.5 * unit}
        self._diamond = self._dot | {"size": 110 * unit**2, "shape": "diamond", "fill": BLACK, "stroke": "white"}
        self._dashes = {"type": "rule", "strokeDash": [6 * unit, 3 * unit], **self._stroke}
        self._dots = {"type": "rule", "strokeDash": [1.8 * unit, 1.8 * unit], "strokeWidth": 1.8 * unit}

    def _levels(self, levels: Sequence[RuleLine]) -> list[Json]:
        layers = []
        for level in levels:
            mark = self._dots | {"color": VERMILION} if level.is_limit else self._dashes | {"color": level.colour}
            row = {level.channel: level.value, "label": level.label}
            layers += _layer([row], mark, **{level.channel: level.channel}, tooltip=_tips(**{level.channel: "at"}))
        return layers

    def curves(
        self, series: Sequence[ChartSeries], levels: Sequence[RuleLine], y_title: str, lines: bool = True
    ) -> list[Json]:
        rows = [
            {name: value for name, value in vars(dot).items() if value is not None and value is not False}
            | {"series": place, **one.look._asdict(), "fill": "white" if dot.breaks_limit else one.look.colour}
            for place, one in enumerate(series)
            for dot in one.dots
        ]
        colour, at = _as_given("colour"), {"x": "x", "y": "y"}
        tips = _tips(y=y_title, low="95% from", high="95% to")
        most = max(len(one.dots) for one in series)
        dot = self._dot | {"size": self._dot["size"] * max(SMALLEST_DOT_SHARE, min(1, CROWDED_DOTS / most))}
        painted = {"stroke": colour, "fill": _as_given("fill"), "shape": _as_given("shape"), "tooltip": tips, **at}

        def having(name: str, wanted: bool = True) -> Rows:
            return [row for row in rows if (name in row) == wanted]

        def only(some: Rows, *names: str) -> Rows:
            """A page holds each layer's data."""
            return [{name: row[name] for name in names} for row in some]

        joined = [row for row in having("joined") if lines and not isinstance(row["x"], str)]
        bars = {"type": "rule", "strokeWidth": self._unit_pt, "clip": True}
        return [
            *self._levels(levels),
            *_layer(
                only(joined, "x", "y", "series", "colour"),
                {"type": "line", **self._stroke},
                color=colour,
                detail="series",
                **at,
            ),
            *_layer(only(having("low"), "x", "low", "high", "colour"), bars, x="x", y="low", y2="high", color=colour),
            *_layer(having("joined", False), dot | {"opacity": 0.35}, **painted),
            *_layer(having("joined"), dot | {"ariaRoleDescription": "measurement"}, **painted),
            *_layer(having("baseline"), self._diamond, tooltip=tips, **at),
            *_layer(having("winner"), self._ring, **at),
        ]

    def diagonal(self, low: float, high: float) -> list[Json]:
        ends = [{"x": value, "y": value} for value in (low, high)]
        return _layer(ends, self._dashes | {"type": "line", "color": GREY, "clip": True}, x="x", y="y")

    def keys(self, series: Sequence[ChartSeries], levels: Sequence[RuleLine], lines: bool = True) -> list[Key]:
        """For every series that has a name, and for each kind of mark in use."""
        named = {one.name: one.look for one in series}
        keys = []
        for name, look in named.items():
            if look == BASELINE_LOOK or (len(named) == 1 and not name):
                continue
            symbol = self._dot | {"shape": look.shape, "fill": look.colour, "stroke": look.colour}
            keys.append(Key(name, [*self.line_key(name, look.colour).marks, symbol] if lines else [symbol]))
        dots = [dot for one in series for dot in one.dots]
        baseline: list[Json] = [self._dashes | {"color": BLACK}] if any(not level.is_limit for level in levels) else []
        if any(one.look == BASELINE_LOOK for one in series) and lines:
            baseline += self.line_key("baseline", BLACK).marks
        if any(dot.baseline for dot in dots):
            baseline.append(self._diamond)
        if baseline:
            keys.append(Key("baseline", baseline))
        if any(dot.winner for dot in dots):
            keys.append(self.ring_key())
        for label in dict.fromkeys(level.label for level in levels if level.is_limit):
            keys.append(Key(label, [self._dots | {"color": VERMILION}]))
        if any(dot.breaks_limit for dot in dots):
            keys.append(Key("breaks a limit", [self._dot | {"fill": "white", "stroke": BLACK}]))
        return keys

    def ring_key(self) -> Key:
        return Key("best", [self._ring | {"size": self._ring["size"] * 0.7}])

    def line_key(self, name: str, colour: str) -> Key:
        return Key(name, [{"type": "rule", "color": colour, **self._stroke}])

    def heat_map(self, rows: Rows, title: str) -> tuple[list[Json], list[Key]]:
        """Rows have x, y, value, label, winner and breaks_limit."""
        scale, legend = {"scheme": "viridis", "reverse": True}, {"orient": "right", "titleOrient": "right"}
        colour = {"field": "value", "type": "quantitative", "title": title, "scale": scale, "legend": legend}
        hollow = self._dot | {"fill": "white", "stroke": BLACK}
        winners, breaking = ([row for row in rows if row[name]] for name in ("winner", "breaks_limit"))
        layers = [
            *_layer(rows, {"type": "rect"}, x="x", y="y", color=colour, tooltip=_tips(value=title)),
            *_layer(breaking, hollow, x="x", y="y"),
            *_layer(winners, self._ring | {"stroke": "white", "strokeWidth": 4 * self._unit_pt}, x="x", y="y"),
            *_layer(winners, self._ring, x="x", y="y"),
        ]
        keys = [self.ring_key()] if winners else []
        return layers, [*keys, Key("breaks a limit", [hollow])] if breaking else keys

    def traces(self, rows: Rows, samples_shown: bool = False) -> list[Json]:
        """Rows have x, y, label and colour."""
        painted: Json = {"x": "x", "y": "y", "color": _as_given("colour"), "tooltip": _tips(x="s", y="W")}
        line = {"type": "line", "clip": True, "strokeJoin": "round", "strokeWidth": 1.1 * self._unit_pt}
        sample = {"type": "circle", "clip": True, "opacity": 1, "size": 10 * self._unit_pt**2}
        return [
            *_layer(rows, line, detail="label", **painted),
            *_layer(rows if samples_shown else [], sample, **painted),
        ]

    def phases(self, bands: Rows, window_s: float) -> tuple[list[Json], list[Key]]:
        """Bands have start, end and phase."""
        rows = [band | {"colour": PHASE_COLOURS[band["phase"]]} for band in bands]
        shade = {"type": "rect", "opacity": 0.6}
        bar = {"type": "rule", "color": BLACK, "strokeWidth": 4 * self._unit_pt}
        layers = [
            *_layer(rows, shade, x="start", x2="end", color=_as_given("colour")),
            *_layer([{"start": 0, "end": window_s}], bar, x="start", x2="end", y={"value": "height"}),
        ]
        swatch = bar | {"opacity": 0.6, "strokeWidth": 10 * self._unit_pt}
        seen = {band["phase"] for band in bands if band["end"] > band["start"]}
        keys = [Key(phase, [swatch | {"color": colour}]) for phase, colour in PHASE_COLOURS.items() if phase in seen]
        return layers, [*keys, Key("measured", [bar])]

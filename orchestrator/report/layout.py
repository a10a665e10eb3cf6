"""Panels, a legend, a title and notes, set out as one Vega-Lite chart. Lengths are in points."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.errors import InputError
from orchestrator.records import Json
from orchestrator.report import rendering

INK, SOFT_INK, GRID = "#222222", "#5B6270", "#ECEEF1"
SANS = "Helvetica, Arial, Liberation Sans, sans-serif"
SCREEN_FONT_PT, PAPER_FONT_PT = 11, 8
LONE_PANEL_PT = 440, 250
SMALL_PANEL_PT = 270, 170
SMALLEST_PANEL_PT = 30
MOST_COLUMNS = 3
FITTING_ROUNDS = 3
# In font sizes.
CHARACTER_WIDTH = 0.53
LINE_HEIGHT = 1.3
SYMBOL_WIDTH = 2.2
Y_AXIS_WIDTH = 3.5
TICK_GAPS = {"x": 5.5, "y": 2.6}


@dataclass(frozen=True)
class Style:
    size_pt: tuple[float, float] | None = None
    """Of the whole figure."""
    panel_pt: tuple[float, float] = LONE_PANEL_PT
    """Of the plotted area of a chart with one panel, where the figure's size is not given."""
    font: str = SANS
    font_pt: float | None = None
    columns: int | None = None
    title: str | None = None
    """In place of the chart's own. An empty one leaves it out."""
    notes: bool = True
    x_label: str | None = None
    y_label: str | None = None

    @property
    def text_pt(self) -> float:
        return self.font_pt or (PAPER_FONT_PT if self.size_pt else SCREEN_FONT_PT)


class Key(NamedTuple):
    """An entry of the legend, with the marks that make its symbol."""

    text: str
    marks: Sequence[Json]


class Panel(NamedTuple):
    title: str
    layers: list[Json]
    x: Json
    """The type, scale and axis that every layer's x gets."""
    y: Json


PLAIN = Style()


@dataclass
class Drawing:
    panels: list[Panel]
    x_title: str
    y_title: str
    legend: list[Key] = field(default_factory=list)
    wide: bool = True
    """Whether several panels take more room than one."""


class Caption(NamedTuple):
    title: str
    notes: Sequence[str]
    warning: str = ""
    """What a figure must say even without its title and notes."""


def configuration(style: Style) -> Json:
    size = style.text_pt
    lettering = {"labelFontSize": size, "titleFontSize": size * 1.1, "titleFontWeight": 400}
    lines = {"gridColor": GRID, "domainColor": SOFT_INK, "tickColor": SOFT_INK, "tickSize": size * 0.4}
    widths = dict.fromkeys(("gridWidth", "domainWidth", "tickWidth"), size / 12)
    return {
        "font": style.font,
        "background": "white",
        "title": {"anchor": "start", "fontSize": size * 1.25, "subtitleFontSize": size, "subtitleColor": SOFT_INK},
        "axis": lettering
        | lines
        | widths
        | {"labelSeparation": size / 2, "labelFlush": False, "titlePadding": size / 3},
        "axisY": {"labelFlush": True},  # a label above its axis would push one panel's title out of line
        "legend": lettering | {"orient": "bottom", "symbolOpacity": 1},
        "view": {"stroke": None},
    }


def _lines(text: str, width_pt: float, font_pt: float) -> list[str]:
    return textwrap.wrap(text, max(8, int(width_pt / (CHARACTER_WIDTH * font_pt))), break_on_hyphens=False)


def _legend(keys: Sequence[Key], width_pt: float, font_pt: float) -> Json:
    """Vega's own legend cuts long names and long lists short. This one wraps both."""
    layers = []
    x = y = 0.0
    symbol_pt, line_pt = SYMBOL_WIDTH * font_pt, LINE_HEIGHT * font_pt
    for key in keys:
        lines = _lines(key.text, width_pt - symbol_pt, font_pt) or [""]
        needed_pt = symbol_pt + max(map(len, lines)) * CHARACTER_WIDTH * font_pt
        if x and x + needed_pt > width_pt:
            x, y = 0, y + line_pt
        middle = y + line_pt / 2
        left, right = x, x + symbol_pt - font_pt / 2
        for mark in key.marks:
            across = {"x": left, "x2": right} if mark["type"] == "rule" else {"x": (left + right) / 2}
            at = {channel: {"value": value} for channel, value in (across | {"y": middle}).items()}
            layers.append({"mark": mark, "encoding": at})
        text = {"type": "text", "align": "left", "fontSize": font_pt, "lineHeight": line_pt, "lineBreak": "\n"}
        # As data, since Vega would read a mark's own text for expressions.
        words: Json = {"data": {"values": [{"text": "\n".join(lines)}]}, "encoding": {"text": {"field": "text"}}}
        layers.append({"mark": text | {"x": x + symbol_pt, "y": middle}, **words})
        x, y = (width_pt if lines[1:] else x + needed_pt + LINE_HEIGHT * font_pt), y + (len(lines) - 1) * line_pt
    return {"data": {"values": [{}]}, "layer": layers, "width": 1, "height": math.ceil(y + line_pt)}


def _panel(panel: Panel, titles: dict[str, str | None], size_pt: tuple[float, float], font_pt: float) -> Json:
    axes: dict[str, Json] = {}
    for channel, axis, length_pt in (("x", panel.x, size_pt[0]), ("y", panel.y, size_pt[1])):
        ticks: Json = {"tickCount": max(3, round(length_pt / font_pt / TICK_GAPS[channel]))}
        title = _lines(titles[channel] or "", length_pt + 3 * font_pt, font_pt) or None
        axes[channel] = {**axis, "axis": {**ticks, "title": title, **axis.get("axis", {})}}
    layers = []
    for layer in panel.layers:
        encoding = {
            channel: axes.get(channel, {}) | own if "field" in own else own
            for channel, own in layer["encoding"].items()
        }
        layers.append(layer | {"encoding": encoding})
    spec: Json = {"layer": layers, "width": size_pt[0], "height": size_pt[1]}
    if panel.title:
        lettering = {"fontSize": font_pt, "anchor": "middle", "frame": "group", "offset": font_pt / 3}
        spec["title"] = {"text": _lines(panel.title, size_pt[0], font_pt), **lettering}
    return spec


def _columns(drawing: Drawing, style: Style) -> int:
    count = len(drawing.panels)
    return min(count, style.columns or math.ceil(count / math.ceil(count / MOST_COLUMNS)))


def _heading(caption: Caption, style: Style, width_pt: float) -> Json:
    font_pt = style.text_pt
    title = _lines(caption.title if style.title is None else style.title, width_pt, 1.35 * font_pt)
    notes = [
        line
        for note in (caption.notes if style.notes else [caption.warning])
        for line in _lines(note, width_pt, font_pt)
    ]
    if title:
        return {"title": {"text": title, "offset": font_pt} | ({"subtitle": notes} if notes else {})}
    if notes:
        plain = {"fontSize": font_pt, "fontWeight": 400, "color": SOFT_INK}
        return {"title": {"text": notes, "offset": font_pt / 2, **plain}}
    return {}


def _assembled(drawing: Drawing, caption: Caption, style: Style, panel_pt: tuple[float, float]) -> Json:
    font_pt, columns = style.text_pt, _columns(drawing, style)
    width_pt = style.size_pt[0] - font_pt if style.size_pt else columns * (panel_pt[0] + Y_AXIS_WIDTH * font_pt)
    x_title = drawing.x_title if style.x_label is None else style.x_label
    y_title = drawing.y_title if style.y_label is None else style.y_label
    panels = []
    for place, panel in enumerate(drawing.panels):
        lowest, first = place + columns >= len(drawing.panels), place % columns == 0
        titles = {"x": x_title if lowest else None, "y": y_title if first else None}
        shared = not first and panel.y == drawing.panels[place - 1].y
        unlabelled = panel._replace(y=panel.y | {"axis": {"labels": False}})
        panels.append(_panel(unlabelled if shared else panel, titles, panel_pt, font_pt))
    parts = [{"concat": panels, "columns": columns, "spacing": font_pt, "align": "each"}]
    if drawing.legend:
        parts.append(_legend(drawing.legend, width_pt - Y_AXIS_WIDTH * font_pt, font_pt))
    return {
        **_heading(caption, style, width_pt),
        "vconcat": parts,
        "spacing": font_pt / 2,
        "padding": 2 if style.size_pt else 8,
        "config": configuration(style),
    }


def _fitted(drawing: Drawing, caption: Caption, style: Style, size_pt: tuple[float, float]) -> Json:
    """Vega sizes the panels and not the figure, so the figure is measured and the panels take up the difference."""
    columns = _columns(drawing, style)
    rows = math.ceil(len(drawing.panels) / columns)
    width_pt, height_pt = size_pt[0] // columns, size_pt[1] // rows
    for round_ in range(2 * FITTING_ROUNDS):
        spec = _assembled(drawing, caption, style, (width_pt, height_pt))
        across_pt, down_pt = (wanted - got for wanted, got in zip(size_pt, rendering.size_pt(spec), strict=True))
        snug = across_pt < columns and down_pt < rows
        if across_pt >= 0 and down_pt >= 0 and (snug or round_ >= FITTING_ROUNDS):
            edge = spec["padding"]
            return spec | {"padding": {"left": edge, "top": edge, "right": edge + across_pt, "bottom": edge + down_pt}}
        if round_ >= FITTING_ROUNDS:  # a label that wraps at one size and not at the next must not go on for ever
            across_pt, down_pt = min(across_pt, 0), min(down_pt, 0)
        width_pt, height_pt = width_pt + across_pt // columns, height_pt + down_pt // rows
        if min(width_pt, height_pt) < SMALLEST_PANEL_PT:
            break
    raise InputError(
        f"--size leaves no room for the chart {caption.title!r}. Make it larger, lower --font-size, choose fewer lines "
        "with --where, or add --no-title and --no-notes."
    )


def spec_of(drawing: Drawing, caption: Caption, style: Style) -> Json:
    if style.size_pt:
        return _fitted(drawing, caption, style, style.size_pt)
    if len(drawing.panels) > 1 and drawing.wide:
        return _assembled(drawing, caption, style, SMALL_PANEL_PT)
    columns = _columns(drawing, style)
    width_pt = (style.panel_pt[0] - (columns - 1) * Y_AXIS_WIDTH * style.text_pt) / columns
    return _assembled(drawing, caption, style, (width_pt, style.panel_pt[1]))

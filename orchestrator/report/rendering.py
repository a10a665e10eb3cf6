"""Drawing a chart with Matplotlib, as SVG, PNG or PDF. It needs no display, and a user's matplotlibrc plays no part."""

import contextlib
import functools
import html
import io
import math
import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator
from matplotlib.transforms import Affine2D

from orchestrator.errors import SweepctlWarning
from orchestrator.records import Json
from orchestrator.report import charts, layout
from orchestrator.report.charts import BLACK, GREY, VERMILION, Axis, Chart, ChartSeries, Dot, Look, Panel
from orchestrator.report.layout import Layout, PlacedPanel, Symbol

SOFT_INK, GRID = "#5B6270", "#ECEEF1"
PNG_DPI = 300
POINTS_AN_INCH = 72
CROWDED_DOTS = 14
"""With more on a line, each gets smaller."""
SMALLEST_DOT_SHARE = 0.3
OTHER_SCRIPTS = ("DejaVu Sans", "Noto Sans CJK JP", "Noto Sans CJK SC", "WenQuanYi Zen Hei", "Droid Sans Fallback")
SETTINGS: Json = {
    "text.parse_math": False,  # users' text stays text
    "text.color": BLACK,
    "svg.fonttype": "none",
    "svg.hashsalt": "sweepctl",
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "axes.axisbelow": True,
    "axes.edgecolor": SOFT_INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": GRID,
    "lines.solid_capstyle": "butt",
}
NO_DATES: dict[str, Json] = {
    "svg": {"Date": None, "Creator": None, "Type": None, "Format": None},
    "pdf": {"CreationDate": None},
}
_one_at_a_time = threading.Lock()
"""Matplotlib's settings are the whole process's."""


@functools.cache
def installed(families: tuple[str, ...]) -> tuple[str, ...]:
    known = {font.name.casefold(): font.name for font in font_manager.fontManager.ttflist}
    return tuple(dict.fromkeys(known[name.casefold()] for name in families if name.casefold() in known))


class _Pen:
    """Marks, in proportion to the lettering."""

    def __init__(self, text_pt: float) -> None:
        self.unit_pt = text_pt / charts.SCREEN_FONT_PT

    def line(self, look: Look, width: float = 1.4) -> Json:
        style = (0, look.dashes) if look.dashes else "-"
        return {"color": look.colour, "linewidth": width * self.unit_pt, "linestyle": style}

    def dot(self, look: Look, is_hollow: bool = False, size: float = 5.0) -> Json:
        colours = {"markeredgecolor": look.colour, "markerfacecolor": "white" if is_hollow else look.colour}
        sizes = {
            "markersize": size * self.unit_pt * (0.9 if look.shape in "sD" else 1),
            "markeredgewidth": self.unit_pt,
        }
        return {"linestyle": "none", "marker": look.shape} | colours | sizes

    def of(self, symbol: Symbol, look: Look = charts.BASELINE_LOOK) -> Json:
        circle = Look(BLACK)
        ring = {"markerfacecolor": "none", "markeredgewidth": 1.5 * self.unit_pt}
        return {
            Symbol.LINE: self.line(look),
            Symbol.DOT: self.dot(look),
            Symbol.HOLLOW: self.dot(circle, is_hollow=True),
            Symbol.RING: self.dot(circle, size=12.5) | ring,
            Symbol.DIAMOND: self.dot(charts.BASELINE_LOOK, size=8.5) | {"markeredgecolor": "white"},
            Symbol.DASHES: self.line(look._replace(dashes=(4, 2))),
            Symbol.LIMIT: self.line(Look(VERMILION, dashes=(1, 1)), 1.8),
            Symbol.SWATCH: self.line(look, 10) | {"alpha": 0.6},
            Symbol.BAR: self.line(circle, 4),
        }[symbol]


def _at(axis: Axis, value: float | str) -> float:
    return axis.categories.index(str(value)) if axis.categories else float(value)


def _number_text(value: float) -> str:
    return f"{value:,.5g}"


class _Painter:
    def __init__(self, chart: Chart, font: tuple[str, ...]) -> None:
        self.layout, self._pen = Layout(chart, font), _Pen(chart.style.text_pt)
        width_pt, height_pt = self.layout.size_pt
        self.figure = Figure((width_pt / POINTS_AN_INCH, height_pt / POINTS_AN_INCH), dpi=POINTS_AN_INCH)
        self._from_top = Affine2D().scale(1 / width_pt, -1 / height_pt).translate(0, 1) + self.figure.transFigure
        self.tips: list[tuple[Axes, float, float, str]] = []
        """What a page tells of each dot that is pointed at."""
        for placed in self.layout.panels:
            self._panel(placed)
        self._words_and_keys()

    def _words_and_keys(self) -> None:
        for text, x_pt, y_pt, lettering, align, is_soft, is_upright in self.layout.words:
            to_baseline_pt = 0.33 * lettering.size_pt
            self.figure.text(
                x_pt + to_baseline_pt * is_upright,
                y_pt + to_baseline_pt * (not is_upright),
                text,
                transform=self._from_top,
                size=lettering.size_pt,
                weight="bold" if lettering.is_bold else "normal",
                color=SOFT_INK if is_soft else BLACK,
                ha=align,
                rotation=90 * is_upright,
                rotation_mode="anchor",
            )
        length_pt = (layout.SYMBOL_WIDTH - 0.5) * self.layout.text.size_pt
        for key, left_pt, y_pt in self.layout.keys:
            for symbol in key.symbols:
                style = self._pen.of(symbol, key.look)
                if symbol is Symbol.RING:
                    style["markersize"] *= 0.8
                xs_pt = [left_pt + length_pt / 2] if "marker" in style else [left_pt, left_pt + length_pt]
                self.figure.add_artist(Line2D(xs_pt, [y_pt] * len(xs_pt), transform=self._from_top, **style))

    def _axes(self, left_pt: float, top_pt: float, width_pt: float) -> Axes:
        (whole_width_pt, whole_height_pt), height_pt = self.layout.size_pt, self.layout.panel_pt[1]
        bottom = 1 - (top_pt + height_pt) / whole_height_pt
        return self.figure.add_axes(
            (left_pt / whole_width_pt, bottom, width_pt / whole_width_pt, height_pt / whole_height_pt)
        )

    def _panel(self, placed: PlacedPanel) -> None:
        panel, pen = placed.panel, self._pen
        axes = self._axes(placed.left_pt, placed.top_pt, self.layout.panel_pt[0])
        for drawn, axis, ticks, set_scale in (
            (axes.xaxis, panel.x, placed.x, axes.set_xscale),
            (axes.yaxis, panel.y, placed.y, axes.set_yscale),
        ):
            if axis.is_log:
                set_scale("log")
                drawn.set_minor_locator(NullLocator())
            slant: Json = {"rotation": math.degrees(layout.SLANT), "ha": "right", "rotation_mode": "anchor"}
            drawn.set_ticks(ticks.at, ticks.labels, **(slant if ticks.is_slanted else {}))
            drawn.set_label_coords(0, 0)  # it has no label, and need not measure its ticks to place one
            drawn.grid(not axis.categories)
        axes.set(xlim=placed.x.limits, ylim=placed.y.limits)
        for phase, colour in charts.PHASE_COLOURS.items():
            if spans := [(band.start_s, band.end_s - band.start_s) for band in panel.bands if band.phase == phase]:
                axes.broken_barh(spans, (0, 1), transform=axes.get_xaxis_transform(), facecolor=colour, alpha=0.6)
        if panel.window_s is not None:
            axes.plot([0, panel.window_s], [0, 0], clip_on=False, zorder=3, **pen.of(Symbol.BAR))
        if panel.has_diagonal:
            axes.plot(placed.x.limits, placed.x.limits, **pen.of(Symbol.DASHES, Look(GREY)))
        for rule in panel.rules:
            style = pen.of(Symbol.LIMIT) if rule.is_limit else pen.of(Symbol.DASHES, Look(rule.colour))
            (axes.axhline if rule.channel == "y" else axes.axvline)(rule.value, **style)
        for trace in panel.traces:
            samples: Json = {"marker": "o", "markersize": 2.6 * pen.unit_pt} if trace.shows_samples else {}
            axes.plot(trace.t_s, trace.power_w, solid_joinstyle="round", **pen.line(trace.look, 1.1), **samples)
        if panel.series:
            self._series(axes, panel)
        if panel.cells:
            self._cells(axes, placed)

    def _mark(self, axes: Axes, places: Sequence[tuple[float, float]], style: Json, **more: Any) -> None:
        if places:
            xs, ys = zip(*places, strict=True)
            axes.add_line(Line2D(xs, ys, **style, **more))

    def _series(self, axes: Axes, panel: Panel) -> None:
        pen, most = self._pen, max(len(one.dots) for one in panel.series)
        size = 5.0 * math.sqrt(max(SMALLEST_DOT_SHARE, min(1, CROWDED_DOTS / max(most, 1))))

        def places(one: ChartSeries, **wanted: bool) -> list[tuple[float, float]]:
            dots = (dot for dot in one.dots if all(getattr(dot, name) == value for name, value in wanted.items()))
            return [(_at(panel.x, dot.x), dot.y) for dot in dots]

        for one in panel.series:
            if one.has_line and not panel.x.categories:
                self._mark(axes, sorted(places(one, joined=True)), pen.line(one.look))
            if bars := [[(_at(panel.x, d.x), end) for end in (d.low, d.high)] for d in one.dots if d.low is not None]:
                segments = np.array(bars, dtype=float)
                axes.add_collection(
                    LineCollection(list(segments), colors=one.look.colour, linewidths=pen.unit_pt), False
                )
            for is_joined, is_hollow in ((False, False), (False, True), (True, False), (True, True)):
                some = places(one, joined=is_joined, breaks_limit=is_hollow)
                self._mark(axes, some, pen.dot(one.look, is_hollow, size), alpha=1 if is_joined else 0.35, zorder=3)
            if one.has_diamonds:
                self._mark(axes, places(one, baseline=True), pen.of(Symbol.DIAMOND), zorder=4)
            self._mark(axes, places(one, winner=True), pen.of(Symbol.RING), zorder=5)
            self.tips += [(axes, _at(panel.x, dot.x), dot.y, _tip(dot, panel.y_title)) for dot in one.dots]

    def _cells(self, axes: Axes, placed: PlacedPanel) -> None:
        panel, pen, text = placed.panel, self._pen, self.layout.text
        values = np.full((len(panel.y.categories), len(panel.x.categories)), np.nan)
        places = [(_at(panel.x, dot.x), _at(panel.y, row)) for row, dot in panel.cells]
        for (x, y), (_, dot) in zip(places, panel.cells, strict=True):
            values[int(y), int(x)] = dot.y
            self.tips.append((axes, x, y, _tip(dot, panel.cell_title)))
        mesh = axes.pcolormesh(*(np.arange(count + 1) - 0.5 for count in values.shape[::-1]), values, cmap="viridis_r")
        winners, breaking = (
            [place for place, cell in zip(places, panel.cells, strict=True) if getattr(cell.dot, name)]
            for name in ("winner", "breaks_limit")
        )
        self._mark(axes, breaking, pen.of(Symbol.HOLLOW))
        self._mark(
            axes, winners, pen.of(Symbol.RING) | {"markeredgecolor": "white", "markeredgewidth": 4 * pen.unit_pt}
        )
        self._mark(axes, winners, pen.of(Symbol.RING))
        bar = self._axes(placed.left_pt + self.layout.panel_pt[0] + text.size_pt, placed.top_pt, 1.2 * text.size_pt)
        scale = charts.axis([cell.dot.y for cell in panel.cells])._replace(is_log=False, padded=False)
        mesh.set_clim(scale.low, scale.high)
        colours = self.figure.colorbar(mesh, cax=bar)
        ticks = layout.ticks_of(scale, self.layout.panel_pt[1], "y", text)
        colours.set_ticks(list(ticks.at), labels=list(ticks.labels))
        colours.set_label(layout.printable(panel.cell_title), size=layout.AXIS_TITLE_SIZE * text.size_pt)
        colours.outline.set_visible(False)
        if colours.solids:
            colours.solids.set(rasterized=False, edgecolor="face")


def _tip(dot: Dot, title: str) -> str:
    interval = "" if dot.low is None or dot.high is None else f" ({_number_text(dot.low)} to {_number_text(dot.high)})"
    return layout.printable(f"{dot.label}: {title} {_number_text(dot.y)}{interval}")


@contextlib.contextmanager
def _painted(chart: Chart, form: str) -> Iterator[_Painter]:
    font, size_pt = installed((*chart.style.font, *OTHER_SCRIPTS)), chart.style.text_pt
    settings = SETTINGS | {"font.family": list(font), "font.size": size_pt}
    settings |= dict.fromkeys(("axes.linewidth", "grid.linewidth"), size_pt / 12)
    for side in ("xtick", "ytick"):
        lengths = {"size": layout.TICK_LENGTH * size_pt, "pad": layout.TICK_PAD * size_pt, "width": size_pt / 12}
        settings |= {f"{side}.major.{name}": length_pt for name, length_pt in lengths.items()}
        settings |= {f"{side}.color": SOFT_INK, f"{side}.labelcolor": BLACK}
    defaults = {name: value for name, value in mpl.rcParamsDefault.items() if name != "backend"}
    with _one_at_a_time, mpl.rc_context(defaults | settings), warnings.catch_warnings(record=True) as caught:  # type: ignore[arg-type]
        warnings.filterwarnings("always", "Glyph")
        yield _Painter(chart, font)
    if form != "svg" and any("Glyph" in str(warning.message) for warning in caught):
        remedy = "Choose one that has them with --font, or write SVG."
        warnings.warn(f"No font here has some letters of {chart.name}. {remedy}", SweepctlWarning, stacklevel=2)


def _saved(painter: _Painter, form: str) -> bytes:
    file = io.BytesIO()
    painter.figure.savefig(file, format=form, dpi=PNG_DPI, metadata=NO_DATES.get(form))
    return file.getvalue()


def _with_any_font(svg: str, chart: Chart) -> str:
    """Whoever opens it may have other fonts than this machine."""
    families = ", ".join(f"'{name}'" for name in chart.style.font)
    return re.sub(r"(?<=style=\"font-size: )([^\"]*?font-family: )[^;\"]*", rf"\1{families}, sans-serif", svg)


def image(chart: Chart, form: str) -> bytes:
    with _painted(chart, form) as painter:
        content = _saved(painter, form)
    return _with_any_font(content.decode(), chart).encode() if form == "svg" else content


def inline_svg(chart: Chart) -> str:
    """A point is a pixel, and each dot tells its figures when it is pointed at."""
    with _painted(chart, "svg") as painter:
        svg, (width_pt, height_pt) = _with_any_font(_saved(painter, "svg").decode(), chart), painter.layout.size_pt
        tips = []
        for axes, x, y, text in painter.tips:
            left_pt, up_pt = axes.transData.transform((x, y))
            place = f'cx="{left_pt:.1f}" cy="{height_pt - up_pt:.1f}"'
            tips.append(f'<circle {place} r="5"><title>{html.escape(text)}</title></circle>')
    body = svg[svg.index("</defs>") + len("</defs>") : svg.rindex("</svg>")]  # those hold a style for every element
    body = re.sub(r">\s+<", "><", body)
    size = f'width="{width_pt:.0f}" height="{height_pt:.0f}" viewBox="0 0 {width_pt:.2f} {height_pt:.2f}"'
    label = html.escape(layout.printable(chart.drawn.title))
    return (
        f'<svg {size} role="img" aria-label="{label}" stroke-linejoin="round">{body}'
        f'<g class="tips" fill="transparent">{"".join(tips)}</g></svg>'
    )

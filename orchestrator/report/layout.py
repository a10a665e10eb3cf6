"""Where a chart's title, notes, panels, ticks and legend go. Lengths are in points, from the top left corner.

Matplotlib's own layout draws a figure twice, and cannot wrap a title or a legend to the figure's width.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import LogLocator, MaxNLocator

from orchestrator.errors import InputError
from orchestrator.report.charts import BASELINE_LOOK, BLACK, GREY, PHASE_COLOURS, Axis, Chart, Look, Panel

SMALL_PANEL_PT = 270, 170
SMALLEST_PANEL_PT = 30
MOST_COLUMNS = 3
SLANT = math.radians(30)
LONGEST_LABEL = 40
# In font sizes.
TITLE_SIZE, AXIS_TITLE_SIZE = 1.25, 1.1
LINE_HEIGHT = 1.3
SYMBOL_WIDTH = 2.2
TICK_LENGTH, TICK_PAD = 0.4, 0.3
TICK_GAPS = {"x": 5.0, "y": 2.2}
COLOUR_BAR_WIDTH = 7.5


class Symbol(Enum):
    LINE = auto()
    DOT = auto()
    HOLLOW = auto()
    RING = auto()
    DIAMOND = auto()
    DASHES = auto()
    LIMIT = auto()
    SWATCH = auto()
    BAR = auto()


class Key(NamedTuple):
    """An entry of the legend."""

    text: str
    symbols: tuple[Symbol, ...]
    look: Look = Look(BLACK)


def keys_of(panels: Sequence[Panel]) -> list[Key]:
    """For every line that has a name, and for each kind of mark in use."""
    series = [(one, one.has_line and not panel.x.categories) for panel in panels for one in panel.series]
    traces, rules = ([one for panel in panels for one in getattr(panel, name)] for name in ("traces", "rules"))
    dots = [dot for one, _ in series for dot in one.dots] + [cell.dot for panel in panels for cell in panel.cells]
    lines = [Key(trace.name, (Symbol.LINE,), trace.look) for trace in traces if trace.name]
    black = Key("baseline", (Symbol.LINE,), Look(BLACK))
    keys = [
        Key(one.name, (Symbol.LINE, Symbol.DOT) if has_line else (Symbol.DOT,), one.look)
        for one, has_line in series
        if one.name and one.look != BASELINE_LOOK
    ]
    keys += [key for key in lines if key != black]
    baseline = {
        Symbol.DASHES: any(not rule.is_limit for rule in rules),
        Symbol.LINE: black in lines or any(one.look == BASELINE_LOOK and has_line for one, has_line in series),
        Symbol.DIAMOND: any(one.has_diamonds for one, _ in series),
    }
    if symbols := tuple(symbol for symbol, is_used in baseline.items() if is_used):
        keys.append(Key("baseline", symbols))
    keys += [Key("best", (Symbol.RING,))] * any(dot.winner for dot in dots)
    keys += [Key(rule.label, (Symbol.LIMIT,)) for rule in rules if rule.is_limit]
    keys += [Key("breaks a limit", (Symbol.HOLLOW,))] * any(dot.breaks_limit for dot in dots)
    keys += [Key("as requested", (Symbol.DASHES,), Look(GREY))] * any(panel.has_diagonal for panel in panels)
    phases = {band.phase for panel in panels for band in panel.bands if band.end_s > band.start_s}
    keys += [Key(name, (Symbol.SWATCH,), Look(colour)) for name, colour in PHASE_COLOURS.items() if name in phases]
    keys += [Key("measured", (Symbol.BAR,))] * any(panel.window_s is not None for panel in panels)
    return list(dict.fromkeys(keys))


def printable(text: str) -> str:
    """No font has control codes, and XML refuses them."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


@functools.lru_cache(4096)
def _width(text: str, font: tuple[str, ...], is_bold: bool) -> float:
    """In font sizes."""
    properties = FontProperties(family=list(font), size=10, weight="bold" if is_bold else "normal")
    return float(text_to_path.get_text_width_height_descent(text, properties, ismath=False)[0]) / 10


class Lettering(NamedTuple):
    font: tuple[str, ...]
    size_pt: float
    is_bold: bool = False

    @property
    def line_pt(self) -> float:
        return LINE_HEIGHT * self.size_pt

    def width_pt(self, text: str) -> float:
        return self.size_pt * _width(text, self.font, self.is_bold)

    def wrapped(self, text: str, width_pt: float) -> list[str]:
        lines: list[str] = []
        for word in printable(text).split():
            if lines and self.width_pt(f"{lines[-1]} {word}") <= width_pt:
                lines[-1] += f" {word}"
                continue
            parts = math.ceil(self.width_pt(word) / max(width_pt, 1))
            letters = max(4, math.ceil(len(word) / max(parts, 1)))
            lines += [word[first : first + letters] for first in range(0, len(word), letters)]
        return lines


class Ticks(NamedTuple):
    limits: tuple[float, float]
    at: Sequence[float]
    labels: Sequence[str]
    is_slanted: bool = False


def _numbers_text(values: Sequence[float]) -> list[str]:
    """All with the same decimals, where that is short."""
    if all(not value or 1e-4 <= abs(value) < 1e9 for value in values):
        decimals = next((n for n in range(10) if all(abs(round(v, n) - v) <= 1e-9 * abs(v) for v in values)), 10)
        return [f"{value:z,.{decimals}f}".replace("-", "\N{MINUS SIGN}") for value in values]
    return [f"{value:.6g}" for value in values]


def _category_ticks(axis: Axis, length_pt: float, channel: str, text: Lettering) -> Ticks:
    labels = [printable(one if len(one) <= LONGEST_LABEL else f"{one[:LONGEST_LABEL]}…") for one in axis.categories]
    step_pt, widest_pt = length_pt / max(1, len(labels)), max(map(text.width_pt, labels), default=0.0)
    is_slanted = channel == "x" and axis.padded and widest_pt + text.size_pt / 2 > step_pt
    needed_pt = text.line_pt if channel == "y" else 2 * text.size_pt if is_slanted else widest_pt + text.size_pt / 2
    stride = max(1, math.ceil(needed_pt / step_pt))
    return Ticks((-0.5, len(labels) - 0.5), range(len(labels))[::stride], labels[::stride], is_slanted)


def ticks_of(axis: Axis, length_pt: float, channel: str, text: Lettering) -> Ticks:
    if axis.categories:
        return _category_ticks(axis, length_pt, channel, text)
    low, high = (math.log(end) if axis.is_log else end for end in (axis.low, axis.high))
    margin = (high - low) * text.size_pt / max(length_pt - 2 * text.size_pt, text.size_pt) * axis.padded
    limits = (math.exp(low - margin), math.exp(high + margin)) if axis.is_log else (low - margin, high + margin)
    count = max(3, round(length_pt / text.size_pt / TICK_GAPS[channel]))
    if axis.ticks:
        at, labels = list(map(float, axis.ticks)), list(map(str, axis.ticks))
    else:
        locator: LogLocator | MaxNLocator = MaxNLocator(count + 1, steps=[1, 2, 5, 10], min_n_ticks=3)
        if axis.is_log:
            locator = LogLocator(subs=(1, 2, 5) if 3 * (high - low) / math.log(10) <= count + 2 else (1,), numticks=99)
        at = [float(f"{one:.12g}") for one in locator.tick_values(*limits) if limits[0] <= one <= limits[1]]
        at = [0.0 if not axis.is_log and abs(one) < 1e-9 * (high - low) else one for one in at]
        labels = [_numbers_text([one])[0] for one in at] if axis.is_log else _numbers_text(at)
    kept, free_pt = [], -math.inf
    for value, label in zip(at, labels, strict=True):
        place_pt = length_pt * ((math.log(value) if axis.is_log else value) - low + margin) / (high - low + 2 * margin)
        half_pt = (text.width_pt(label) + text.size_pt / 2 if channel == "x" else text.line_pt) / 2
        if place_pt - half_pt >= free_pt:
            kept.append((value, label))
            free_pt = place_pt + half_pt
    return Ticks(limits, [value for value, _ in kept], [label for _, label in kept])


class Words(NamedTuple):
    """One line of text. Its place is the middle of its height."""

    text: str
    x_pt: float
    y_pt: float
    lettering: Lettering
    align: str = "left"
    is_soft: bool = False
    is_upright: bool = False
    """Whether it runs upwards."""


class PlacedPanel(NamedTuple):
    panel: Panel
    left_pt: float
    top_pt: float
    x: Ticks
    y: Ticks


class Layout:
    def __init__(self, chart: Chart, font: tuple[str, ...]) -> None:
        style, panels = chart.style, chart.drawn.panels
        self._chart, size_pt = chart, style.text_pt
        self.text, self._axis_title = Lettering(font, size_pt), Lettering(font, AXIS_TITLE_SIZE * size_pt)
        self._edge_pt = 2 if style.size_pt else 8
        columns = min(len(panels), style.columns or math.ceil(len(panels) / math.ceil(len(panels) / MOST_COLUMNS)))
        self._rows = [panels[first : first + columns] for first in range(0, len(panels), columns)]
        self.words: list[Words] = []
        self.panels: list[PlacedPanel] = []
        self.keys: list[tuple[Key, float, float]] = []
        """Each with the left end and the middle height of its symbol."""
        self.size_pt = self.panel_pt = (0.0, 0.0)
        if style.size_pt:
            self._fit(style.size_pt, columns)
        elif chart.wide:
            self._place(SMALL_PANEL_PT)
        else:
            self._place(((style.panel_pt[0] - (columns - 1) * size_pt) / columns, style.panel_pt[1]))

    def _fit(self, size_pt: tuple[float, float], columns: int) -> None:
        """What surrounds the panels depends a little on their size, so they take up the difference a few times."""
        counts = columns, len(self._rows)
        width_pt, height_pt = (side_pt / count for side_pt, count in zip(size_pt, counts, strict=True))
        for round_ in range(8):
            self._place((width_pt, height_pt), size_pt[0])
            spare_pt = [wanted - got for wanted, got in zip(size_pt, self.size_pt, strict=True)]
            if min(spare_pt) > -0.01 and (max(spare_pt) < 1 or round_ > 3):
                self.size_pt = size_pt
                return
            if round_ > 3:  # a label that wraps at one size and not at the next must not go on for ever
                spare_pt = [min(one_pt, 0.0) for one_pt in spare_pt]
            width_pt, height_pt = width_pt + spare_pt[0] / counts[0], height_pt + spare_pt[1] / counts[1]
            if min(width_pt, height_pt) < SMALLEST_PANEL_PT:
                break
        raise InputError(
            f"--size leaves no room for the chart {self._chart.drawn.title!r}. Make it larger, lower --font-size, "
            "choose fewer lines with --where, or add --no-title and --no-notes."
        )

    def _write(self, lines: Sequence[str], x_pt: float, top_pt: float, lettering: Lettering, align: str) -> float:
        """Returns where the next line would begin."""
        for place, line in enumerate(lines):
            self.words.append(Words(line, x_pt, top_pt + (place + 0.5) * lettering.line_pt, lettering, align))
        return top_pt + len(lines) * lettering.line_pt

    def _heading(self, width_pt: float) -> float:
        chart, text, left_pt = self._chart, self.text, self._edge_pt
        bold = Lettering(text.font, TITLE_SIZE * text.size_pt, is_bold=True)
        title = chart.drawn.title if chart.style.title is None else chart.style.title
        top_pt = self._write(bold.wrapped(title, width_pt), left_pt, self._edge_pt, bold, "left")
        for note in chart.notes if chart.style.notes else [chart.warning]:
            for line in text.wrapped(note, width_pt):
                self.words.append(Words(line, left_pt, top_pt + text.line_pt / 2, text, is_soft=True))
                top_pt += text.line_pt
        return top_pt + text.size_pt / 2

    def _y_titles(self, row: Sequence[Panel], height_pt: float) -> list[list[str]]:
        own = self._chart.style.y_label
        titles = [panel.y_title if own is None else own for panel in row]
        return [
            self._axis_title.wrapped(title, height_pt + 2 * self.text.size_pt) if title != before else []
            for before, title in itertools.pairwise(["", *titles])
        ]

    def _y_ticks(self, row: Sequence[Panel], height_pt: float) -> list[Ticks]:
        """A panel that has its neighbour's scale does without its own labels."""
        each = [ticks_of(panel.y, height_pt, "y", self.text) for panel in row]
        for place, (before, panel) in enumerate(itertools.pairwise(row), 1):
            if (panel.y, panel.y_title) == (before.y, before.y_title):
                each[place] = each[place]._replace(labels=[""] * len(each[place].at))
        return each

    def _place(self, panel_pt: tuple[float, float], figure_width_pt: float | None = None) -> None:
        self.words, self.panels, self.keys, self.panel_pt = [], [], [], panel_pt
        text, (width_pt, height_pt) = self.text, panel_pt
        tick_pt = (TICK_LENGTH + TICK_PAD) * text.size_pt
        y_ticks = [self._y_ticks(row, height_pt) for row in self._rows]
        y_titles = [self._y_titles(row, height_pt) for row in self._rows]
        lefts_pt, right_pt = [], float(self._edge_pt)
        for column in range(len(self._rows[0])):
            having = [place for place, row in enumerate(self._rows) if column < len(row)]
            labels_pt = max(
                (text.width_pt(one) for place in having for one in y_ticks[place][column].labels), default=0
            )
            titles_pt = max(len(y_titles[place][column]) for place in having) * self._axis_title.line_pt
            lefts_pt.append((right_pt, right_pt + titles_pt + text.size_pt / 4 + labels_pt + tick_pt))
            has_bar = any(self._rows[place][column].cells for place in having)
            right_pt = lefts_pt[-1][1] + width_pt + text.size_pt * (COLOUR_BAR_WIDTH if has_bar else 1)
        whole_pt = figure_width_pt or right_pt + self._edge_pt
        top_pt = self._heading(whole_pt - 2 * self._edge_pt)
        for place, row in enumerate(self._rows):
            top_pt = self._place_row(place, lefts_pt[: len(row)], top_pt, y_ticks[place], y_titles[place])
        top_pt = self._legend(lefts_pt[0][1] - text.size_pt, whole_pt - self._edge_pt, top_pt)
        self.size_pt = right_pt + self._edge_pt, top_pt + self._edge_pt

    def _place_row(
        self,
        place: int,
        lefts_pt: list[tuple[float, float]],
        top_pt: float,
        y_ticks: list[Ticks],
        y_titles: list[list[str]],
    ) -> float:
        row, text, (width_pt, height_pt) = self._rows[place], self.text, self.panel_pt
        below, own_title = self._rows[place + 1] if self._rows[place + 1 :] else [], self._chart.style.x_label
        bold = text._replace(is_bold=True)
        titles = [bold.wrapped(panel.title, width_pt) for panel in row]
        bottom_pt = panel_top_pt = top_pt + max(map(len, titles)) * bold.line_pt + text.size_pt / 4
        for column, (panel, (edge_pt, left_pt)) in enumerate(zip(row, lefts_pt, strict=True)):
            middle_pt, x_ticks = left_pt + width_pt / 2, ticks_of(panel.x, width_pt, "x", text)
            self.panels.append(PlacedPanel(panel, left_pt, panel_top_pt, x_ticks, y_ticks[column]))
            self._write(titles[column], middle_pt, top_pt, bold, "center")
            for number, line in enumerate(y_titles[column]):
                x_pt = edge_pt + (number + 0.5) * self._axis_title.line_pt
                self.words.append(
                    Words(line, x_pt, panel_top_pt + height_pt / 2, self._axis_title, "center", False, True)
                )
            slant_pt = max(map(text.width_pt, x_ticks.labels)) * math.sin(SLANT) if x_ticks.is_slanted else 0.0
            end_pt = panel_top_pt + height_pt + (TICK_LENGTH + TICK_PAD) * text.size_pt + 1.1 * text.size_pt + slant_pt
            if column >= len(below) or below[column].x_title != panel.x_title:
                lines = self._axis_title.wrapped(
                    panel.x_title if own_title is None else own_title, width_pt + text.size_pt
                )
                end_pt = self._write(lines, middle_pt, end_pt, self._axis_title, "center")
            bottom_pt = max(bottom_pt, end_pt)
        return bottom_pt + text.size_pt / 3

    def _legend(self, left_pt: float, right_pt: float, top_pt: float) -> float:
        text, x_pt, bottom_pt = self.text, left_pt, top_pt
        symbol_pt = SYMBOL_WIDTH * text.size_pt
        for key in keys_of(self._chart.drawn.panels):
            lines = text.wrapped(key.text, right_pt - left_pt - symbol_pt) or [""]
            needed_pt = symbol_pt + max(map(text.width_pt, lines))
            if x_pt > left_pt and x_pt + needed_pt > right_pt:
                x_pt, top_pt = left_pt, bottom_pt
            self.keys.append((key, x_pt, top_pt + text.line_pt / 2))
            bottom_pt = max(bottom_pt, self._write(lines, x_pt + symbol_pt, top_pt, text, "left"))
            x_pt += needed_pt + text.size_pt
        return bottom_pt

"""What a chart shows, as plain values. One set of charts serves paper, report and page. Lengths are in points."""

import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

# Okabe and Ito's palette, which every common kind of colour blindness can tell apart.
BLUE, VERMILION, GREEN, ORANGE, SKY, PURPLE, BLACK, GREY = (
    "#0072B2", "#D55E00", "#009E73", "#E69F00", "#56B4E9", "#CC79A7", "#222222", "#8A8F98",
)  # fmt: skip
PALETTE = [BLUE, ORANGE, GREEN, PURPLE, SKY, VERMILION, BLACK, GREY]
SERIES_COLOURS = PALETTE[:5]
"""Black is kept for the baseline and the answer, and vermilion for limits."""
RAMP_RGB = [(68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (230, 200, 30)]
"""From dark to light, for more series than that."""
SHAPES = "os^vP<>"
"""Matplotlib's markers. They tell series apart in a grey print. The diamond is the baseline's."""
DASHES: Sequence[tuple[float, ...]] = ((), (3, 1.2), (1, 1.2), (5, 1.2, 1, 1.2))
"""In line widths. They tell apart the lines of one sweep, where colour tells the sweeps apart."""
LOG_AXIS_RATIO = 40
"""Values that span more than this factor get a logarithmic axis."""
PHASE_COLOURS = {"ramp-up": ORANGE, "stable": "#DCEEF9", "ramp-down": PURPLE}
SANS = ("Helvetica", "Arial", "Liberation Sans", "DejaVu Sans")
SCREEN_FONT_PT, PAPER_FONT_PT = 11, 8
LONE_PANEL_PT = 440, 250


@dataclass(frozen=True)
class Style:
    size_pt: tuple[float, float] | None = None
    """Of the whole figure."""
    panel_pt: tuple[float, float] = LONE_PANEL_PT
    """Of the plotted area of a chart with one panel, where the figure's size is not given."""
    font: tuple[str, ...] = SANS
    """The first that is installed is used, and the others for the letters that it lacks."""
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


PLAIN = Style()


class Look(NamedTuple):
    colour: str
    shape: str = SHAPES[0]
    dashes: tuple[float, ...] = ()

    def variant(self, number: int) -> "Look":
        """For a further line in the same colour."""
        shape = SHAPES[(SHAPES.index(self.shape) + number) % len(SHAPES)]
        return Look(self.colour, shape, DASHES[number % len(DASHES)])


BASELINE_LOOK = Look(BLACK, "D")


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
    has_line: bool = True

    @property
    def has_diamonds(self) -> bool:
        """Whether its baselines are marked. If it had no other dots, the marks would hide its colour."""
        marked = [dot.baseline for dot in self.dots]
        return any(marked) and (self.look == BASELINE_LOOK or len(marked) == 1 or not all(marked))


class RuleLine(NamedTuple):
    """A line across a panel, at a value of `channel`."""

    value: float
    label: str
    colour: str = BLACK
    is_limit: bool = False
    channel: str = "y"


class Trace(NamedTuple):
    name: str
    look: Look
    t_s: np.ndarray
    power_w: np.ndarray
    shows_samples: bool = False


class Band(NamedTuple):
    phase: str
    start_s: float
    end_s: float


class Cell(NamedTuple):
    """Of a heat map. Its dot's `y` is the value that the colour shows."""

    row: str
    dot: Dot


class Axis(NamedTuple):
    low: float = 0.0
    high: float = 1.0
    is_log: bool = False
    padded: bool = True
    """Whether there is room beyond both ends for a dot and its ring."""
    categories: tuple[str, ...] = ()
    """In place of numbers, evenly spaced."""
    ticks: tuple[int, ...] = ()


def axis(values: Iterable[float | str | None]) -> Axis:
    """One that holds all these values."""
    known = [value for value in values if value is not None]
    numbers = [value for value in known if not isinstance(value, str)]
    if len(numbers) < len(known) or not known:
        return Axis(categories=tuple(dict.fromkeys(map(str, known))))
    low, high = min(numbers), max(numbers)
    if high - low <= 1e-9 * abs(high):
        return Axis(low - (abs(low) or 1) / 10, high + (abs(low) or 1) / 10)
    return Axis(low, high, is_log=low > 0 and high > LOG_AXIS_RATIO * low)


@dataclass
class Panel:
    x_title: str
    y_title: str
    x: Axis
    y: Axis
    title: str = ""
    series: Sequence[ChartSeries] = ()
    rules: Sequence[RuleLine] = ()
    has_diagonal: bool = False
    traces: Sequence[Trace] = ()
    bands: Sequence[Band] = ()
    window_s: float | None = None
    """The measured time, from zero."""
    cells: Sequence[Cell] = ()
    cell_title: str = ""


class Drawn(NamedTuple):
    panels: list[Panel]
    title: str
    notes: list[str]
    is_compact: bool = False
    """Whether its panels share the room of one."""


class Chart(NamedTuple):
    name: str
    section: str
    drawn: Drawn
    style: Style = PLAIN
    warning: str = ""
    """What it must say even without its title and notes."""

    @property
    def notes(self) -> list[str]:
        """What it shows and leaves out, whether or not that is printed on it."""
        return self.drawn.notes

    @property
    def wide(self) -> bool:
        """Whether it needs a page's whole width."""
        return len(self.drawn.panels) > 1 and not self.drawn.is_compact

    def image(self, form: str) -> bytes:
        """As svg, pdf or png."""
        from orchestrator.report import rendering

        return rendering.image(self, form)

    def inline(self) -> "InlineChart":
        from orchestrator.report import rendering

        return InlineChart(self.name, self.section, self.wide, rendering.inline_svg(self))


class InlineChart(NamedTuple):
    """A chart as an element of a page."""

    name: str
    section: str
    wide: bool
    svg: str

    @property
    def version(self) -> int:
        return zlib.crc32(self.svg.encode(errors="replace"))


def file_name(name: str) -> str:
    return re.sub(r"[^\w-]", "_", name)


def together(charts: Sequence[Chart]) -> Chart:
    """As the panels of one figure. Charts that have several panels each get a row."""
    first, counts = charts[0], {len(chart.drawn.panels) for chart in charts}
    notes = list(dict.fromkeys(note for chart in charts for note in chart.notes))
    titles = [chart.drawn.title.partition(" against ") for chart in charts]
    if len({against for _, _, against in titles}) == 1 and titles[0][1]:
        *names, last = (titles[0][0], *(name[:1].lower() + name[1:] for name, _, _ in titles[1:]))
        title = f"{', '.join(names)} and {last} against {titles[0][2]}" if names else first.drawn.title
    else:
        title = "; ".join(chart.drawn.title for chart in charts)
    style = first.style
    if style.columns is None and len(counts) == 1 and max(counts) > 1:
        style = replace(style, columns=max(counts))
    panels = [panel for chart in charts for panel in chart.drawn.panels]
    return first._replace(
        drawn=first.drawn._replace(panels=panels, title=title, notes=notes, is_compact=False), style=style
    )

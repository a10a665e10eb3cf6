"""Every chart, defined once for HTML, SVG, PNG and PDF. Data has fixed field names, so users' names stay text."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import altair as alt
import vl_convert

from orchestrator.records import Json

Rows = list[Json]
"""A chart's data, as Vega reads it."""
# Okabe and Ito's palette, which every common kind of colour blindness can tell apart.
BLUE, VERMILION, GREEN, ORANGE, SKY, PURPLE, BLACK, GREY = (
    "#0072B2", "#D55E00", "#009E73", "#E69F00", "#56B4E9", "#CC79A7", "#222222", "#8A8F98",
)  # fmt: skip
PALETTE = [BLUE, ORANGE, GREEN, PURPLE, SKY, VERMILION, BLACK, GREY]
WIDTH, HEIGHT = 440, 250
LOG_AXIS_RATIO = 40
"""Values that span more than this factor get a logarithmic axis."""
NEAR_ZERO_SHARE = 0.1
LEGEND_CHARACTERS = 64
LEGEND_SYMBOL_CHARACTERS = 4
CROWDED_ROWS = 60


class Chart(NamedTuple):
    name: str
    section: str
    spec: Json

    def image(self, form: str) -> bytes:
        """As svg, pdf or png."""
        if form == "svg":
            return vl_convert.vegalite_to_svg(self.spec).encode()
        if form == "pdf":
            return vl_convert.vegalite_to_pdf(self.spec)
        return vl_convert.vegalite_to_png(self.spec, scale=3)


def finish(name: str, section: str, chart: Any, title: str, subtitle: str | list[str]) -> Chart:
    styled = (
        chart.properties(title=alt.Title(title, subtitle=subtitle), width=WIDTH, height=HEIGHT)
        .configure(font="Helvetica, Arial, sans-serif", background="white", padding=8)
        .configure_title(
            anchor="start", fontSize=14, subtitleColor="#5B6270", subtitleFontSize=11, offset=10, limit=WIDTH + 40
        )
        .configure_axis(
            gridColor="#ECEEF1",
            domainColor=GREY,
            tickColor=GREY,
            labelFontSize=11,
            titleFontSize=12,
            titleFontWeight=400,
        )
        .configure_legend(orient="bottom", labelFontSize=11, labelLimit=WIDTH, titleFontWeight=400, symbolOpacity=1)
        .configure_view(stroke=None)
    )
    file_name = re.sub(r"[^\w-]", "_", name)
    return Chart(file_name, section, styled.to_dict(validate=False))


def _base(rows: Rows) -> Any:
    return alt.Chart({"values": rows})


def _scale(rows: Rows, field: str) -> Any:
    values = [row[field] for row in rows if isinstance(row.get(field), int | float)]
    wide = values and min(values) > 0 and max(values) > LOG_AXIS_RATIO * min(values)
    if wide:
        return alt.Scale(type="log", nice=False, padding=8)
    # Padded and then rounded, the axis of a positive quantity would start below zero.
    near_zero = bool(values) and 0 < min(values) < NEAR_ZERO_SHARE * max(values)
    return alt.Scale(zero=True) if near_zero and field == "y" else alt.Scale(zero=False, nice=field == "y", padding=8)


def _colour(rows: Rows) -> Any:
    series = list(dict.fromkeys(row["series"] for row in rows))
    if len(series) < 2:
        return alt.value(BLUE)
    colours: Json = {"range": PALETTE} if len(series) <= len(PALETTE) else {"scheme": "viridis"}
    columns = max(1, LEGEND_CHARACTERS // (max(map(len, series)) + LEGEND_SYMBOL_CHARACTERS))
    legend = alt.Legend(title=None, columns=columns, symbolLimit=16)
    return alt.Color("series:N", scale=alt.Scale(domain=series, **colours), legend=legend)


def _tips(*pairs: tuple[str, str]) -> list[Any]:
    return [
        alt.Tooltip("label:N", title="point"),
        *(alt.Tooltip(f"{f}:Q", title=title, format=",.5~r") for f, title in pairs),
    ]


def _where(chart: Any, rows: Rows, field: str, wanted: bool = True) -> list[Any]:
    """A layer for the rows whose field is set, or with none, no layer: Vega complains of an empty one."""
    chosen = [row for row in rows if (row.get(field) is not None and row[field] is not False) == wanted]
    return [chart.properties(data={"values": chosen})] if chosen else []


def _ring(base: Any, rows: Rows) -> list[Any]:
    return _where(base.mark_point(size=190, color=VERMILION, strokeWidth=2.5, opacity=1), rows, "winner")


def curve(rows: Rows, x_title: str, y_title: str, baselines: Rows, diagonal: bool = False) -> Any:
    """Rows have x, y, low, high, series, label and winner."""
    numeric = all(type(row["x"]) in (int, float) for row in rows)
    x = (
        alt.X("x:Q", title=x_title, scale=_scale(rows, "x"), axis=alt.Axis(tickCount=7))
        if numeric
        else alt.X("x:N", title=x_title, sort=None, axis=alt.Axis(labelAngle=-30))
    )
    y = alt.Y("y:Q", title=y_title, scale=_scale(rows + baselines, "y"))
    colour = _colour(rows)
    base = _base(rows).encode(x=x, y=y)
    tips = _tips(("y", y_title), ("low", "95% from"), ("high", "95% to"))
    bars = base.mark_rule(opacity=0.55, clip=True).encode(y=alt.Y("low:Q", title=y_title), y2="high:Q", color=colour)
    layers = [
        *_where(bars, rows, "low"),
        base.mark_circle(size=14 if len(rows) > CROWDED_ROWS else 45, opacity=1).encode(color=colour, tooltip=tips),
        *_ring(base, rows),
    ]
    if numeric:
        layers.insert(0, base.mark_line(strokeWidth=1.5).encode(color=colour))
    if baselines:
        layers.insert(0, _base(baselines).mark_rule(strokeDash=[5, 4], color=GREY).encode(y=y, tooltip=tips[:2]))
    if diagonal:
        layers.insert(0, base.mark_line(strokeDash=[5, 4], color=GREY).encode(y=alt.Y("x:Q", title=y_title)))
    return alt.layer(*layers)


def pareto(rows: Rows) -> Any:
    """Rows have slowdown x, saving y, front, series, label and winner."""
    x = alt.X("x:Q", title="Slowdown (%)", scale=alt.Scale(padding=10, nice=False))
    base = _base(rows).encode(x=x, y=alt.Y("y:Q", title="Energy saving (%)"))
    colour = _colour(rows)
    tips = _tips(("y", "saving %"), ("x", "slowdown %"))
    return alt.layer(
        *_where(base.mark_circle(size=24, opacity=0.3).encode(color=colour, tooltip=tips), rows, "front", False),
        *_where(base.mark_line(strokeWidth=1.5).encode(color=colour), rows, "front"),
        *_where(base.mark_circle(size=40, opacity=1).encode(color=colour, tooltip=tips), rows, "front"),
        *_ring(base, rows),
    )


def heat_map(rows: Rows, x_title: str, y_title: str, title: str) -> Any:
    x = alt.X("x:O", title=x_title, axis=alt.Axis(labelOverlap=True, labelAngle=0, labelSeparation=6))
    base = _base(rows).encode(x=x, y=alt.Y("y:O", title=y_title, sort="descending", axis=alt.Axis(labelOverlap=True)))
    colour = alt.Color("value:Q", title=title, scale=alt.Scale(scheme="viridis", reverse=True))
    return alt.layer(base.mark_rect().encode(color=colour, tooltip=_tips(("value", title))), *_ring(base, rows))


def trace(rows: Rows, bands: Rows) -> Any:
    """Rows have t, power and series; bands have start, end and phase."""
    phases = alt.Scale(domain=["ramp-up", "stable", "ramp-down", "measured"], range=[ORANGE, SKY, PURPLE, BLACK])
    base = _base(bands).encode(
        x=alt.X("start:Q", title="Time from the window's start (s)", scale=alt.Scale(nice=False)),
        x2="end:Q",
        fill=alt.Fill("phase:N", title=None, scale=phases),
        tooltip=["phase:N", alt.Tooltip("start:Q", format=".2f"), alt.Tooltip("end:Q", format=".2f")],
    )
    tips = [alt.Tooltip("t:Q", title="s", format=".2f"), alt.Tooltip("power:Q", title="W", format=".1f")]
    return alt.layer(
        *_where(base.mark_rect(opacity=0.28), bands, "window", False),
        *_where(base.mark_rect(y=HEIGHT - 5, y2=HEIGHT), bands, "window"),
        _base(rows)
        .mark_line(strokeWidth=1.3)
        .encode(x="t:Q", y=alt.Y("power:Q", title="Power (W)"), color=_colour(rows), tooltip=tips),
    )


def scatter(rows: Rows, x_title: str, y_title: str, order: Sequence[str]) -> Any:
    colour = alt.Color("series:N", title=None, scale=alt.Scale(domain=list(order), range=[GREY, VERMILION]))
    size = alt.condition(alt.datum.series == order[-1], alt.value(70), alt.value(16))
    return (
        _base(rows)
        .mark_circle(opacity=0.8)
        .encode(
            x=alt.X("x:Q", title=x_title),
            y=alt.Y("y:Q", title=y_title),
            color=colour,
            size=size,
            tooltip=_tips(("y", y_title)),
        )
    )

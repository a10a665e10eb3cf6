"""A tuning's report: its figures, its phases and its timeline."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime

import altair as alt

from orchestrator.leases.records import LeaseRecord
from orchestrator.report import charts
from orchestrator.report.charts import Chart
from orchestrator.report.html import render
from orchestrator.report.tables import Table
from orchestrator.tuning import text
from orchestrator.tuning.phases import IDLE
from orchestrator.tuning.records import Span
from orchestrator.tuning.stored import Tuning
from orchestrator.units import duration_text

TIME_UNITS = (("h", 3600), ("min", 60), ("s", 1))
LEAST_UNITS = 4
"""The time axis takes the largest unit of which the job lasted this many."""
IDLE_COLOUR = "#C9CDD4"
PLOTTED: Sequence[tuple[str, str, Callable[[Span], float | None]]] = (
    ("Power (W)", "Of all the job's GPUs together", lambda span: span.power_w),
    ("Clock (MHz)", "As the card ran it, whatever was asked", lambda span: span.achieved_mhz),
    (
        "Pace (% of baseline)",
        "Against the same phase with nothing set",
        lambda span: None if span.relative_pace is None or span.phase == IDLE else 100 * span.relative_pace,
    ),
    ("Time at the baseline (%)", "Every figure rests on these returns", lambda span: 100 * span.baseline_share),
)


def _phase_name(phase: int | None) -> str:
    return {None: "unknown", IDLE: "idle"}.get(phase, f"phase {phase}")


def timeline_charts(spans: Sequence[Span]) -> list[Chart]:
    if not spans:
        return []
    unit, unit_s = next((one for one in TIME_UNITS if spans[-1].end_s >= LEAST_UNITS * one[1]), TIME_UNITS[-1])
    working = sorted({span.phase for span in spans if span.phase})
    colours = {_phase_name(phase): charts.PALETTE[place % len(charts.PALETTE)] for place, phase in enumerate(working)}
    colours |= {_phase_name(span.phase): IDLE_COLOUR for span in spans if not span.phase}
    made = []
    for title, subtitle, value_of in PLOTTED:
        rows = [
            {
                "t": (span.start_s + span.end_s) / 2 / unit_s,
                "y": value,
                "phase": _phase_name(span.phase),
                "setting": str(span.setting),
            }
            for span in spans
            if (value := value_of(span)) is not None
        ]
        if not rows:
            continue
        times = alt.Scale(domain=[0, spans[-1].end_s / unit_s], nice=False)
        chart = (
            alt.Chart({"values": rows})
            .mark_circle(size=16, opacity=0.9)
            .encode(
                x=alt.X("t:Q", title=f"Time ({unit})", scale=times),
                y=alt.Y("y:Q", title=title, scale=alt.Scale(zero=False)),
                color=alt.Color("phase:N", title=None, scale=alt.Scale(domain=[*colours], range=[*colours.values()])),
                tooltip=["phase:N", "setting:N", alt.Tooltip("y:Q", title=title, format=",.4~r")],
            )
        )
        name = title.partition(" (")[0]
        made.append(charts.finish(name.lower(), "Timeline", chart, name, subtitle))
    return made


def tuning_page(lease: LeaseRecord, tuning: Tuning) -> str:
    phases = [text.phase_cells(phase) for phase in tuning.outcome.phases]
    facts = {name: getattr(lease, name) for name in ("id", "origin", "owner", "host", "gpu_uuid", "driver", "reason")}
    facts["exit status"] = lease.account.exit_status
    return render(
        "tuning.html",
        title=lease.name,
        lease=lease,
        created=f"{datetime.fromtimestamp(lease.created_at, UTC):%Y-%m-%d %H:%M} UTC",
        duration=duration_text(lease.account.time_s),
        energy=text.used_text(lease),
        tuning=tuning,
        notes=[*text.findings(tuning), *tuning.notes],
        phases=Table("Phases, each at its usual setting", text.PHASE_COLUMNS, phases),
        provenance=Table("Provenance", ["what", "value"], list(facts.items())),
        charts=timeline_charts(tuning.timeline),
    )

"""A tuning's report: its figures, its phases and its timeline."""

from collections.abc import Callable, Sequence

from orchestrator.leases.records import LeaseRecord
from orchestrator.report import charts
from orchestrator.report.charts import PLAIN, Axis, Chart, ChartSeries, Dot, Drawn, Look, Panel, Style
from orchestrator.report.html import moment_text, render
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
    (
        "Time at the baseline (%)",
        "The saving and slowdown are measured against this time",
        lambda span: 100 * span.baseline_share,
    ),
)


def _phase_name(phase: int | None) -> str:
    return {None: "unknown", IDLE: "idle"}.get(phase, f"phase {phase}")


def timeline_charts(spans: Sequence[Span], style: Style = PLAIN) -> list[Chart]:
    if not spans:
        return []
    unit, unit_s = next((one for one in TIME_UNITS if spans[-1].end_s >= LEAST_UNITS * one[1]), TIME_UNITS[-1])
    working = sorted({span.phase for span in spans if span.phase})
    colours = {_phase_name(phase): charts.PALETTE[place % len(charts.PALETTE)] for place, phase in enumerate(working)}
    colours |= {_phase_name(span.phase): IDLE_COLOUR for span in spans if not span.phase}
    made = []
    for title, subtitle, value_of in PLOTTED:
        series = {name: ChartSeries(name, Look(colour), has_line=False) for name, colour in colours.items()}
        for span in spans:
            if (value := value_of(span)) is not None:
                dot = Dot((span.start_s + span.end_s) / 2 / unit_s, value, str(span.setting))
                series[_phase_name(span.phase)].dots.append(dot)
        if shown := [one for one in series.values() if one.dots]:
            y = charts.axis(dot.y for one in shown for dot in one.dots)._replace(is_log=False)
            panel = Panel(f"Time ({unit})", title, Axis(0, spans[-1].end_s / unit_s), y, series=shown)
            name = title.partition(" (")[0]
            made.append(Chart(charts.file_name(name.lower()), "Timeline", Drawn([panel], name, [subtitle]), style))
    return made


def tuning_page(lease: LeaseRecord, tuning: Tuning) -> str:
    phases = [text.phase_cells(phase) for phase in tuning.outcome.phases]
    facts = {name: getattr(lease, name) for name in ("id", "origin", "owner", "host", "gpu_uuid", "driver", "reason")}
    facts["exit status"] = lease.account.exit_status
    return render(
        "tuning.html",
        title=lease.name,
        lease=lease,
        created=moment_text(lease.created_at),
        duration=duration_text(lease.account.time_s),
        energy=text.used_text(lease),
        tuning=tuning,
        notes=[*text.findings(tuning), *tuning.notes],
        phases=Table("Phases, each at its usual setting", text.PHASE_COLUMNS, phases),
        provenance=Table("Provenance", ["what", "value"], list(facts.items())),
        charts=timeline_charts(tuning.timeline),
    )

"""Tables for a paper: few columns, each with its unit, and notes that say what they show."""

import itertools
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.analysis import effects
from orchestrator.analysis.answer import Basis, Effect, Estimate
from orchestrator.analysis.goal import goal_text
from orchestrator.analysis.quantities import ENERGY, POWER, TIME, unit_of_work
from orchestrator.analysis.summary import Summary
from orchestrator.knobs import every_knob
from orchestrator.records import Json, Origin
from orchestrator.report import latex
from orchestrator.report.latex import Cell, Column, Number
from orchestrator.report.selection import place_text, value_text
from orchestrator.report.subject import Subject, warnings_of

NOTE_CHARACTERS = 90
MARKS: dict[str, str] = {Origin.SIMULATED: "Simulated", Origin.REPLAYED: "Replayed", Origin.IMPORTED: "Imported"}


class Row(NamedTuple):
    subject: Subject
    params: Json
    setting: str
    energy_j: Cell = None
    time_s: Cell = None
    power_w: Cell = None
    effect: Effect = Effect()


def _number(value: float | None, half_width: float | None = None) -> Cell:
    return None if value is None else Number(value, half_width)


def _percent(estimate: Estimate) -> Cell:
    """To the farther end of its interval."""
    if (pct := estimate.pct) is None:
        return None
    return Number(pct, max(abs(end - pct) for end in estimate.interval_pct) if estimate.interval_pct else None)


def _origin_notes(subjects: Sequence[Subject]) -> list[str]:
    notes = []
    for origin, mark in MARKS.items():
        if labels := [subject.label for subject in subjects if subject.results.sweep.origin == origin]:
            notes.append(f"{mark}." if len(labels) == len(subjects) else f"{mark}: {'; '.join(labels)}.")
    return notes


def _tabular(subjects: Sequence[Subject], rows: Sequence[Row], setting_title: str, notes: Sequence[str]) -> str:
    names = dict.fromkeys(name for row in rows for name in row.params)
    differing = [name for name in names if len({repr(row.params.get(name)) for row in rows}) > 1]
    held = place_text({name: rows[0].params[name] for name in names if name not in differing})
    starts = {place for place, row in enumerate(rows) if place == 0 or row.subject is not rows[place - 1].subject}
    units = [unit_of_work(row.subject.results.sweep) for row in rows]
    unit = units[0] if len(set(units)) == 1 else "unit"
    columns = []
    if len(subjects) > 1:
        columns.append(Column("", "", [row.subject.label if at in starts else "" for at, row in enumerate(rows)]))
    for name in differing:
        columns.append(Column(name, "", [value_text(r.params[name]) if name in r.params else None for r in rows]))
    columns.append(Column(setting_title, "", [row.setting for row in rows]))
    if len(set(units)) > 1:
        columns.append(Column("Unit", "", units))
    columns += [
        Column("Energy", f"J/{unit}", [row.energy_j for row in rows]),
        Column("Time", f"s/{unit}", [row.time_s for row in rows]),
        Column("Power", "W", [row.power_w for row in rows]),
        Column("Saving", "%", [_percent(row.effect.saving) for row in rows], 1),
        Column("Slowdown", "%", [_percent(row.effect.slowdown) for row in rows], 1),
    ]
    said = [f"{subjects[0].label}."] if len(subjects) == 1 else []
    said += [*_origin_notes(subjects), *([f"At {held}."] if held else []), *notes]
    if any(isinstance(cell, Number) and cell.half_width for column in columns for cell in column.cells):
        said.append("±\N{NO-BREAK SPACE}gives 95% intervals.")
    lines = textwrap.wrap(" ".join(said), NOTE_CHARACTERS, break_on_hyphens=False)
    return latex.tabular(columns, lines, starts if len(starts) < len(rows) else ())


def _point_row(subject: Subject, summary: Summary) -> Row:
    setting = summary.point.setting
    marks = ["baseline"] if summary.baseline and not setting.untouched else []
    if subject.wins(summary):
        marks.append("best")
    if summary in subject.breaking:
        marks.append("fails" if summary.fails_more_than(subject.baseline_of(summary)) else "breaks a limit")
    energy_j, time_s = (_number(summary.mean_of(name), summary.half_width(name)) for name in (ENERGY, TIME))
    effect = Effect() if summary.baseline else effects.effect(*subject.compared[summary])
    text = f"{setting} ({', '.join(marks)})" if marks else str(setting)
    return Row(subject, summary.point.params, text, energy_j, time_s, _number(summary.mean_of(POWER)), effect)


def _goal_note(subjects: Sequence[Subject]) -> str:
    goals = {subject.label: goal_text(subject.goal) for subject in subjects}
    if len(set(goals.values())) == 1:
        return f"Best for {goals[subjects[0].label]}."
    return " ".join(f"{label}: best for {goal}." for label, goal in goals.items())


def points(subjects: Sequence[Subject]) -> str:
    rows = [_point_row(subject, summary) for subject in subjects for summary in subject.places]
    marked = any(s.wins(summary) or summary in s.breaking for s in subjects for summary in s.places)
    return _tabular(subjects, rows, "Setting", [*[_goal_note(subjects)] * marked, *warnings_of(subjects)])


def best(subjects: Sequence[Subject]) -> str:
    rows, notes = [], [_goal_note(subjects), "Saving and slowdown are against the baseline."]
    for subject in subjects:
        for params, winner in subject.answers():
            if winner is None:
                rows.append(Row(subject, params, "none"))
                continue
            energy_j, time_s, power_w = map(_number, (winner.energy_j, winner.time_s, winner.power_w))
            setting = str(winner.point.setting)
            rows.append(Row(subject, params | winner.point.params, setting, energy_j, time_s, power_w, winner.effect))
            if winner.beats_baseline and winner.windows and not winner.windows.judged_on_active:
                notes.append(f"In the active window of {subject.label} at {winner.point}: {winner.windows.active}.")
    if any(winner and winner.basis == Basis.CURVE for subject in subjects for _, winner in subject.answers()):
        notes.append("Saving and slowdown also rest on a fit through neighbouring settings.")
    return _tabular(subjects, rows, "Best", notes + warnings_of(subjects))


def _cell(value: object) -> Cell:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return Number(value)
    return None if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def columns_of(subjects: Sequence[Subject], names: Sequence[str], rows: Sequence[Json], unit: str) -> str:
    """An export's own columns. `unit` is the work to which its times and energies refer."""
    headings = {
        **{knob.name: (knob.label.capitalize(), knob.unit) for knob in every_knob()},
        "time_s": ("Time", f"s/{unit}"),
        "energy_j": ("Energy", f"J/{unit}"),
        "power_w": ("Power", "W"),
        "energy_saving_pct": ("Saving", "%"),
        "slowdown_pct": ("Slowdown", "%"),
        "achieved_mhz": ("Achieved", "MHz"),
    }
    knobs = {knob.name for knob in every_knob()}
    columns = []
    for name in names:
        values = [row.get(name) for row in rows]
        whole = name in knobs and all(value is None or value % 1 == 0 for value in values)
        decimals = 0 if whole else 1 if name.endswith("_pct") and name in headings else None
        title, own_unit = headings.get(name, (name, ""))
        columns.append(Column(title, own_unit, list(map(_cell, values)), decimals, exact=name not in headings))
    sweeps = [row.get("sweep") for row in rows]
    starts = [at for at, (above, own) in enumerate(itertools.pairwise(sweeps), 1) if above != own]
    return latex.tabular(columns, _origin_notes(subjects), starts if len(starts) + 1 < len(rows) else ())

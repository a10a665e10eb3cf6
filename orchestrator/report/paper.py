"""Tables for a paper, as booktabs `tabular`s that plain pdflatex compiles: few columns, with units and notes."""

import itertools
import math
import textwrap
import unicodedata
from collections.abc import Collection, Sequence
from typing import NamedTuple

from orchestrator.answers import effects
from orchestrator.answers.answer import Basis, Effect, Estimate
from orchestrator.answers.goal import goal_text
from orchestrator.answers.quantities import ENERGY, POWER, TIME, unit_of_work
from orchestrator.answers.summary import Summary
from orchestrator.knobs import every_knob
from orchestrator.records import Json, Origin
from orchestrator.report.subject import Subject, place_text, value_text, warnings_of

SIGNIFICANT_DIGITS = 3
MOST_DECIMALS = 6
LARGEST_PLAIN = 1e9
SPELLINGS = {
    **{character: f"\\{character}" for character in "#%&_{}"},
    # These are missing from LaTeX's default fonts, or stand for other glyphs there.
    **{character: rf"\texttt{{\char{ord(character)}}}" for character in '"~^`'},
    "$": r"{\upshape\char36}",
    "\\": r"$\backslash$",
    "<": "$<$",
    ">": "$>$",
    "|": "$|$",
    # At the start of a row, these would be taken for options of the line break before it.
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "°": r"$^\circ$",
    "µ": r"$\mu$",
    "²": "$^2$",
    "–": "--",
    "—": "---",
    "ß": r"\ss{}",
    "ø": r"\o{}",
    "Ø": r"\O{}",
    "æ": r"\ae{}",
    "Æ": r"\AE{}",
    "ł": r"\l{}",
    "Ł": r"\L{}",
}
ACCENTS = {
    "\u0300": "`", "\u0301": "'", "\u0302": "^", "\u0303": "~", "\u0308": '"', "\u030a": "r", "\u030c": "v",
    "\u0327": "c",
}  # fmt: skip
NOTE_CHARACTERS = 90
MARKS: dict[str, str] = {Origin.SIMULATED: "Simulated", Origin.REPLAYED: "Replayed", Origin.IMPORTED: "Imported"}


class Number(NamedTuple):
    value: float
    half_width: float | None = None


Cell = Number | str | None


class PaperColumn(NamedTuple):
    name: str
    unit: str
    cells: Sequence[Cell]
    decimals: int | None = None
    """By default, enough for its smallest number."""
    exact: bool = False
    """Its numbers are the job's own, such as accuracies, and two that differ must not be printed alike."""


def _character(character: str) -> str:
    if character in SPELLINGS:
        return SPELLINGS[character]
    if character.isascii() and character.isprintable():
        return character
    decomposed = unicodedata.normalize("NFD", character)
    letter, mark = decomposed[0], decomposed[1:]
    if letter.isascii() and mark in ACCENTS:
        return f"\\{ACCENTS[mark]}{{{letter}}}"
    return rf"\texttt{{U+{ord(character):04X}}}"


def escaped(text: str) -> str:
    """A character that pdflatex has no glyph for is given by its number."""
    words = unicodedata.normalize("NFC", " ".join(text.split()))
    return "".join(
        "-{}" if character == "-" == following else _character(character)
        for character, following in zip(words, f"{words} "[1:], strict=True)
    )


def _decimals(numbers: Sequence[Number]) -> int:
    if all(isinstance(number.value, int) for number in numbers):
        return 0
    smallest = min((abs(number.value) for number in numbers if number.value), default=1.0)
    decimals = SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(smallest))
    if widths := sorted(number.half_width for number in numbers if number.half_width):
        # One more, where the usual interval would otherwise have no digit of its own.
        decimals += 1 if widths[len(widths) // 2] < 10**-decimals else 0
    return max(0, decimals)


def _decimals_to_tell_apart(numbers: Sequence[Number], fewest: int) -> int:
    values = {number.value for number in numbers}
    most = max(fewest, MOST_DECIMALS)
    distinct = len({round(value, most) for value in values})
    return next(n for n in range(fewest, most + 1) if len({round(value, n) for value in values}) >= distinct)


def _typeset_number(number: Number, decimals: int) -> str:
    value, width = number.value, number.half_width
    power = ""
    if value and (decimals > MOST_DECIMALS or abs(value) >= LARGEST_PLAIN):
        digits, _, exponent = f"{value:.{SIGNIFICANT_DIGITS - 1}e}".partition("e")
        value, width = float(digits), width and width / abs(value) * abs(float(digits))
        decimals, power = SIGNIFICANT_DIGITS - 1, rf" \times 10^{{{int(exponent)}}}"
    text = f"{value:z.{min(decimals, MOST_DECIMALS)}f}"
    if width and width < LARGEST_PLAIN:
        # Rounded up, so that no interval looks narrower than it is.
        text += rf" \pm {math.ceil(round(width * 10**decimals, 6)) / 10**decimals:.{decimals}f}"
        text = f"({text})" if power else text
    return f"${text}{power}$"


def _cells(column: PaperColumn) -> list[str]:
    numbers = [cell for cell in column.cells if isinstance(cell, Number)]
    decimals = _decimals(numbers) if column.decimals is None else column.decimals
    if column.exact:
        decimals = _decimals_to_tell_apart(numbers, decimals)
    return [
        _typeset_number(cell, decimals) if isinstance(cell, Number) else "--" if cell is None else escaped(cell)
        for cell in column.cells
    ]


def _row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def tabular(columns: Sequence[PaperColumn], notes: Sequence[str] = (), group_starts: Collection[int] = ()) -> str:
    """`group_starts` are the rows, counted from 0, that have a rule above them."""
    sides = "".join("l" if any(isinstance(cell, str) for cell in column.cells) else "r" for column in columns)
    lines = [r"% Needs \usepackage{booktabs}", rf"\begin{{tabular}}{{@{{}}{sides}@{{}}}}", r"\toprule"]
    lines.append(_row([escaped(column.name) for column in columns]))
    if any(column.unit for column in columns):
        lines.append(_row([f"({escaped(column.unit)})" if column.unit else "" for column in columns]))
    lines.append(r"\midrule")
    for place, cells in enumerate(zip(*map(_cells, columns), strict=True)):
        if place and place in group_starts:
            lines.append(r"\midrule")
        lines.append(_row(cells))
    lines.append(r"\bottomrule")
    lines += [
        _row([rf"\multicolumn{{{len(columns)}}}{{@{{}}l@{{}}}}{{\footnotesize {escaped(note)}}}"]) for note in notes
    ]
    return "\n".join([*lines, r"\end{tabular}", ""])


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
        columns.append(PaperColumn("", "", [row.subject.label if at in starts else "" for at, row in enumerate(rows)]))
    for name in differing:
        columns.append(PaperColumn(name, "", [value_text(r.params[name]) if name in r.params else None for r in rows]))
    columns.append(PaperColumn(setting_title, "", [row.setting for row in rows]))
    if len(set(units)) > 1:
        columns.append(PaperColumn("Unit", "", units))
    columns += [
        PaperColumn("Energy", f"J/{unit}", [row.energy_j for row in rows]),
        PaperColumn("Time", f"s/{unit}", [row.time_s for row in rows]),
        PaperColumn("Power", "W", [row.power_w for row in rows]),
        PaperColumn("Saving", "%", [_percent(row.effect.saving) for row in rows], 1),
        PaperColumn("Slowdown", "%", [_percent(row.effect.slowdown) for row in rows], 1),
    ]
    said = [f"{subjects[0].label}."] if len(subjects) == 1 else []
    said += [*_origin_notes(subjects), *([f"At {held}."] if held else []), *notes]
    if any(isinstance(cell, Number) and cell.half_width for column in columns for cell in column.cells):
        said.append("±\N{NO-BREAK SPACE}gives 95% intervals.")
    lines = textwrap.wrap(" ".join(said), NOTE_CHARACTERS, break_on_hyphens=False)
    return tabular(columns, lines, starts if len(starts) < len(rows) else ())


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
        columns.append(PaperColumn(title, own_unit, list(map(_cell, values)), decimals, exact=name not in headings))
    sweeps = [row.get("sweep") for row in rows]
    starts = [at for at, (above, own) in enumerate(itertools.pairwise(sweeps), 1) if above != own]
    return tabular(columns, _origin_notes(subjects), starts if len(starts) + 1 < len(rows) else ())

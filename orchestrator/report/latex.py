"""A booktabs `tabular` that plain pdflatex compiles, whatever its text."""

import math
import unicodedata
from collections.abc import Collection, Sequence
from typing import NamedTuple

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


class Number(NamedTuple):
    value: float
    half_width: float | None = None


Cell = Number | str | None


class Column(NamedTuple):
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


def _number(number: Number, decimals: int) -> str:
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


def _cells(column: Column) -> list[str]:
    numbers = [cell for cell in column.cells if isinstance(cell, Number)]
    decimals = _decimals(numbers) if column.decimals is None else column.decimals
    if column.exact:
        decimals = _decimals_to_tell_apart(numbers, decimals)
    return [
        _number(cell, decimals) if isinstance(cell, Number) else "--" if cell is None else escaped(cell)
        for cell in column.cells
    ]


def _row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def tabular(columns: Sequence[Column], notes: Sequence[str] = (), group_starts: Collection[int] = ()) -> str:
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

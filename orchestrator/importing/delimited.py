"""A delimited file as its first lines show it: separator, decimal mark, title lines and columns."""

import csv
import itertools
import re
import statistics
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.importing.cells import GROUPED_BY_COMMAS, QUANTITY, is_missing, is_value, quantity
from orchestrator.importing.columns import Column, Mapping, Scales, UnitSource, column_name, listed, unit_named
from orchestrator.importing.timestamps import is_timestamp

SPACES = " "
ONE_COLUMN = "\x1f"
"""A separator that no text holds."""
MOST_TITLE_LINES = 100
SAMPLED_ROWS = 7
# Cells that hold a space although spaces separate the columns: "GPU 0", a date with its time, "[Not Supported]", "5 W".
_SPACED_CELL = re.compile(
    r'"[^"]*"|(?:GPU(?:-C?I)? \d+(?!\S)|\d+[/.-]\d+[/.-]\d+ \d+:\S+(?: [AP]M)?|\[[^\]]*\]|\S+)'
    r"(?:(?<!\d) (?:\[[^\]\s]*\]|\([^)\s]*\)))?"
    r"(?:(?<=\d) (?:m?W|%|MHz|MiB|MB|°C)(?!\S))?"
)
_OTHER_UNITS = re.compile(r"[\[(]?(°?C|[KMG]i?B(/s)?|Idx|Id|YYYYMMDD|HH:MM:SS|unit|units)[\])]?", re.IGNORECASE)
SAMPLED_LINES = 300
EXAMPLE_ROWS = 8
LONGEST_LINE = 1 << 17


def split(line: str, separator: str) -> list[str]:
    if separator == SPACES:
        return [cell.strip('"') for cell in _SPACED_CELL.findall(line.lstrip("# \t"))]
    cells = line.split(separator)
    if '"' in line and len(line) < csv.field_size_limit():
        cells = next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip().strip('"') for cell in cells]


def header_cells(line: str, separator: str, width: int) -> list[str]:
    cells = split(line, separator)
    if separator == SPACES and len(cells) > width:
        cells = re.split(r"\s{2,}", line.strip("# \t"))  # Names such as "Power Draw" hold single spaces.
    return [cell.lstrip("# ") for cell in cells]


def is_units_row(cells: list[str]) -> bool:
    units = [cell for cell in cells if unit_named(cell) or _OTHER_UNITS.fullmatch(cell.lstrip("#"))]
    others = [cell for cell in cells if cell not in units and not is_missing(cell)]
    return len(units) >= max(len(others), 1) and not any(map(is_value, cells))


def is_data(cells: list[str]) -> bool:
    return 2 * sum(map(is_value, cells)) > sum(map(bool, cells))


def body_of(lines: list[str]) -> list[str]:
    """A few lines from below any titles, each of them a whole row."""
    later = lines[min(len(lines) // 2, max(len(lines) - SAMPLED_ROWS, 0)) :]
    whole = (line for line in later if re.search(r"\d", line) and line.count('"') % 2 == 0)
    rows = list(itertools.islice(whole, SAMPLED_ROWS)) or later
    if len(lines) <= 2 * SAMPLED_ROWS:
        return rows[min(len(rows) // 2, max(len(rows) - 3, 0)) :]
    return rows[:SAMPLED_ROWS]


def width_of(rows: list[list[str]]) -> int:
    return max(statistics.multimode(map(len, rows)))


def find_separator(lines: list[str], body: list[str]) -> str:
    for separator in "\t;|,":
        if sum(separator in line and len(split(line, separator)) > 1 for line in body) <= 0.4 * len(body):
            continue
        if separator != "," or not _commas_are_decimal(lines, body):
            return separator
    return SPACES if 2 * sum(len(split(line, SPACES)) > 1 for line in body) > len(body) else ONE_COLUMN


def _commas_are_decimal(lines: list[str], body: list[str]) -> bool:
    """Whether "103,913" is one number. It could also be two columns, and is taken so unless something says not."""
    if any(re.search(r"\D,|,\D|\d\.\d", line) for line in lines):
        return False
    if all(len(line.split()) > 1 for line in body):
        return True
    pairs = [line.strip().split(",") for line in lines if "," in line]
    if not all(len(pair) == 2 and pair[0].isdigit() and pair[1].isdigit() for pair in pairs):
        return False
    padded = any(len(after) > 1 and after[0] == "0" for _, after in pairs)
    return padded or len(pairs) < len(lines) or len({len(after) for _, after in pairs}) > 2


def has_decimal_comma(rows: list[list[str]], separator: str) -> bool:
    numbers = [found[1].strip() for cells in rows for cell in cells if (found := QUANTITY.fullmatch(cell))]
    commas = [text for text in numbers if text.rfind(",") > text.rfind(".")]
    if any(not GROUPED_BY_COMMAS.fullmatch(text) for text in commas):
        return True
    points = any("." in text and "e" not in text.lower() for text in numbers)
    return bool(commas) and not points and separator != "," and all(text.count(",") == 1 for text in commas)


def find_header(lines: list[str], body: list[list[str]], separator: str, is_known: Callable[[str], bool]) -> int | None:
    """The line with the most names above columns of numbers. Names that the caller knows count extra."""
    width = width_of(body)
    numeric = {i for cells in body for i, cell in enumerate(cells[:width]) if is_value(cell)}
    best, best_score, data_rows = None, 0, 0
    for at, line in enumerate(lines[:MOST_TITLE_LINES]):
        cells = header_cells(line, separator, width)
        names = {i for i, cell in enumerate(cells) if not is_value(cell) and not is_missing(cell)}
        if (numeric and len(cells) >= width and not names & numeric) or (best is not None and is_data(cells)):
            data_rows += 1
            if data_rows > 2 and best is not None:
                break
            continue
        known = sum(is_known(cells[i]) for i in names)
        fits = len(cells) == width or (separator != SPACES and len(cells) > 1 and known > 0)
        mostly_names = 2 * len(names & numeric) >= len(numeric) or known > 1
        is_title = width == 1 and (len(line.split()) > 2 or line.startswith(("#", "`")))
        if not fits or not mostly_names or (not known and (data_rows or is_title)):
            continue
        score = len(names & numeric) + 2 * known
        if score > best_score and not (best is not None and is_units_row(cells)):
            best, best_score = at, score
    return best


class Delimited:
    def __init__(
        self, path: Path, text: str, roles: dict[str, Scales], is_known: Callable[[str], bool], added_lines: int = 0
    ) -> None:
        """`text` is the start of the file. `is_known` says whether a cell is a name that the caller knows."""
        self.path, self._roles, self.added_lines = path, roles, added_lines
        numbered = {
            number: line
            for number, line in enumerate(text.split("\n", SAMPLED_LINES)[:SAMPLED_LINES], 1)
            if line.strip(' \t,;|"-:=+') and not line.startswith(("sep=", '"sep=', "```"))
        }
        numbers, lines = list(numbered), list(numbered.values())
        if not lines:
            raise InputError(f"{path} is empty.")
        if max(map(len, lines)) > LONGEST_LINE:
            raise InputError(f"{path} has a line that is over 128 KiB long. Is this a text log?")
        body = body_of(lines)
        self.separator = find_separator(lines, body)
        body_cells = [self.split(line) for line in body]
        self.width = width_of(body_cells)
        at = find_header(lines, body_cells, self.separator, is_known)
        self.header: list[str] = []
        self.heading: list[str] = []
        """The lines of the header and of a row of units, which tools repeat."""
        self.heading_end = 0
        """The number of the last of those lines."""
        self.rows_above: list[int] = []
        self._units: list[str] = []
        self._lines = lines
        if at is not None:
            self.header = header_cells(lines[at], self.separator, self.width)
            end = at + 1
            if end < len(lines) and is_units_row(below := self.split(lines[end])):
                self._units = below if self.separator != SPACES or len(below) == self.width else []
                end += 1
            self.heading, self.heading_end, self._lines = lines[at:end], numbers[end - 1], lines[end:]
            self.rows_above = [n for n in numbers[:at] if is_data(self.split(numbered[n]))]
            # A later session of the same logger can have other columns.
            rows = [row for row in map(self.split, self._lines[:EXAMPLE_ROWS]) if row[1:] and any(map(is_value, row))]
            self.width = width_of(rows if rows and self.header[1:] else body_cells)
        self.names = [name or str(i + 1) for i, name in enumerate(self.header + [""] * (self.width - len(self.header)))]
        """A column without a name goes by its number."""
        self.first_rows = self.sample(EXAMPLE_ROWS)
        has_commas = any("," in line for line in self._lines) and (self.separator != "," or '"' in text)
        self.decimal_comma = has_commas and has_decimal_comma(self.sample(), self.separator)

    def split(self, line: str) -> list[str]:
        return split(line, self.separator)

    def sample(self, most: int = SAMPLED_LINES) -> list[list[str]]:
        """The first rows that hold values."""
        whole = (row for row in map(self.split, self._lines) if len(row) == self.width and any(map(is_value, row)))
        return list(itertools.islice(whole, most))

    def examples(self, index: int) -> list[str]:
        return [row[index] for row in self.first_rows if index < len(row)]

    def numbers_in(self, cells: Iterable[str]) -> Iterator[float]:
        return (value for cell in cells if (value := quantity(cell, self.decimal_comma)[0]) is not None)

    def has_numbers(self, index: int) -> bool:
        return next(self.numbers_in(self.examples(index)), None) is not None

    def has_stamps(self, index: int) -> bool:
        return any(map(is_timestamp, self.examples(index)))

    def stated_unit(self, index: int) -> str:
        """The unit in a column's name, in a row of units, or beside its numbers."""
        below = unit_named(self._units[index]) if index < len(self._units) else ""
        beside = (quantity(cell)[1] for cell in self.examples(index))
        return column_name(self.names[index])[1] or below or next(filter(None, beside), "")

    def named(self, patterns: Iterable[str], fits: Callable[[int], bool] = lambda _: True) -> list[int]:
        """The fitting columns that match the first pattern that any does. Names are spelt as by `column_name`."""
        names = [column_name(name)[0] for name in self.header]
        for pattern in map(re.compile, patterns):
            if found := [i for i, name in enumerate(names) if pattern.fullmatch(name) and fits(i)]:
                return found
        return []

    def column(self, role: str, index: int) -> Column:
        column = Column(role, index, self.names[index], scales=self._roles.get(role, {}))
        if column.scales and (unit := self.stated_unit(index)) in column.scales:
            column.unit, column.unit_from = unit, UnitSource.FILE
        elif column.scales:
            column.unit, column.unit_from = next(iter(column.scales)), UnitSource.ASSUMED
        return column

    def find(self, wanted: str, option: str) -> int:
        """A column by its name, spelt exactly or loosely, or by its number."""
        if wanted in self.names:
            return self.names.index(wanted)
        if re.fullmatch("[0-9]{1,6}", wanted) and 0 < int(wanted) <= len(self.names):
            return int(wanted) - 1
        words, unit = column_name(wanted)
        alike = self.named([re.escape(words)], lambda i: unit in ("", column_name(self.names[i])[1]))
        if len(alike) != 1:
            count = f"{len(alike)} columns" if alike else "no column"
            raise InputError(f"{option}: {wanted!r} names {count} of {self.path}. {self.overview()}")
        return alike[0]

    def mapped(self, mapping: Mapping, repeatable: Container[str]) -> dict[str, list[Column]]:
        """The columns that the user chose for each role."""
        chosen: dict[str, list[Column]] = {role: [] for role in mapping}
        for role, choices in mapping.items():
            if len(choices) > 1 and role not in repeatable:
                raise InputError(f"--column: {role} is given twice. Keep one.")
            for name, unit in choices:
                column = self.column(role, self.find(name, f"--column {role}"))
                if unit:
                    column.unit, column.unit_from = unit, UnitSource.GIVEN
                elif column.assumed and unit_named(stated := self.stated_unit(column.index)):
                    raise InputError(f"{column.name!r} is in {stated}, and {role} needs {column.unit}. Convert it.")
                column.mapped = True
                chosen[role].append(column)
        return chosen

    def overview(self) -> str:
        """What the user needs to choose a column."""
        if self.header:
            filled = (name for i, name in enumerate(self.names) if any(self.header[i : i + 1] + self.examples(i)))
            return f"Its columns are {listed(filled)}."
        return f"It has no header, so columns go by their numbers from 1. They hold {listed(*self.sample(1) or [[]])}."

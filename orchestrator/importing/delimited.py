"""A delimited file's columns, as its first lines show them."""

import itertools
import re
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.importing import dialect
from orchestrator.importing.cells import is_value, quantity
from orchestrator.importing.columns import Column, Mapping, Scales, UnitSource, column_name, listed, unit_named
from orchestrator.importing.timestamps import is_timestamp

SAMPLED_LINES = 300
EXAMPLE_ROWS = 8
LONGEST_LINE = 1 << 17


class Delimited:
    def __init__(self, path: Path, text: str, roles: dict[str, Scales], is_known: Callable[[str], bool]) -> None:
        """`text` is the start of the file. `is_known` says whether a cell is a name that the caller knows."""
        self.path, self._roles = path, roles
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
        body = dialect.body_of(lines)
        self.separator = dialect.find_separator(lines, body)
        body_cells = [self.split(line) for line in body]
        self.width = dialect.width_of(body_cells)
        at = dialect.find_header(lines, body_cells, self.separator, is_known)
        self.header: list[str] = []
        self.heading: list[str] = []
        """The lines of the header and of a row of units, which tools repeat."""
        self.heading_end = 0
        """The number of the last of those lines."""
        self.rows_above: list[int] = []
        self._units: list[str] = []
        self._lines = lines
        if at is not None:
            self.header = dialect.header_cells(lines[at], self.separator, self.width)
            end = at + 1
            if end < len(lines) and dialect.is_units_row(below := self.split(lines[end])):
                self._units = below if self.separator != dialect.SPACES or len(below) == self.width else []
                end += 1
            self.heading, self.heading_end, self._lines = lines[at:end], numbers[end - 1], lines[end:]
            self.rows_above = [n for n in numbers[:at] if dialect.is_data(self.split(numbered[n]))]
            # A later session of the same logger can have other columns.
            rows = [row for row in map(self.split, self._lines[:EXAMPLE_ROWS]) if row[1:] and any(map(is_value, row))]
            self.width = dialect.width_of(rows if rows and self.header[1:] else body_cells)
        self.names = [name or str(i + 1) for i, name in enumerate(self.header + [""] * (self.width - len(self.header)))]
        """A column without a name goes by its number."""
        self.first_rows = self.sample(EXAMPLE_ROWS)
        has_commas = any("," in line for line in self._lines) and (self.separator != "," or '"' in text)
        self.decimal_comma = has_commas and dialect.has_decimal_comma(self.sample(), self.separator)

    def split(self, line: str) -> list[str]:
        return dialect.split(line, self.separator)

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

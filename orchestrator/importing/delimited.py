"""Delimited text as columns of cells. Arrow reads the rows; only those of another width pass through Python."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from orchestrator.errors import InputError
from orchestrator.importing import dialect
from orchestrator.importing.cells import quantity, to_arrow, to_numpy
from orchestrator.importing.columns import Choice, Column, Scales, UnitSource, column_name, find_column, unit_named
from orchestrator.importing.source import MOST_LINES_IN_A_CELL

SAMPLED_LINES = 300
LONGEST_LINE = 1 << 17
_QUOTED_LINES = re.compile(r'(?:^|[,;\t|])"(?:[^"]|"")*+', re.MULTILINE)
OddRows = list[tuple[int, str]]


@dataclass
class Rows:
    """Some rows of some columns, as trimmed text."""

    lines: np.ndarray
    cells: dict[int, pa.Array]

    def take(self, places: np.ndarray) -> "Rows":
        indices = to_arrow(places)
        return Rows(self.lines[places], {i: cells.take(indices) for i, cells in self.cells.items()})


class Delimited:
    def __init__(self, path: Path, blocks: Iterator[str], is_known: Callable[[str], bool]) -> None:
        """`is_known` says whether a text is a column's name that the caller knows."""
        self.path, self._blocks = path, blocks
        self._first = next(blocks, "")
        numbered = [
            (number, line)
            for number, line in enumerate(self._first.split("\n", SAMPLED_LINES)[:SAMPLED_LINES], 1)
            if line.strip(' \t,;|"-:=+') and not line.startswith(("sep=", '"sep=', "```"))
        ]
        lines = [line for _, line in numbered]
        if not lines:
            raise InputError(f"{path} is empty.")
        if max(map(len, lines)) > LONGEST_LINE:
            raise InputError(f"{path} has a line that is over 128 KiB long. Is this a text log?")
        body = dialect.body_of(lines)
        self.separator = dialect.find_separator(lines, body)
        body_cells = [dialect.split(line, self.separator) for line in body]
        self.width = dialect.width_of(body_cells)
        at = dialect.find_header(lines, body_cells, self.separator, is_known)
        self.header = None if at is None else dialect.header_cells(lines[at], self.separator, self.width)
        self._units: list[str] = []
        self._heading: list[str] = []
        start = 0
        if at is not None:
            start = at + 1
            if start < len(lines) and dialect.is_units_row(below := dialect.split(lines[start], self.separator)):
                self._units = below if self.separator != dialect.SPACES or len(below) == self.width else []
                start += 1
            self._heading = lines[at:start]
        self._skipped_lines = numbered[start - 1][0] if start else 0
        self._sampled = lines[start:]
        self._data_above = [number for number, line in numbered[: at or 0] if self._is_data(line)]
        self.left_out: dict[str, list[int]] = {}
        """The lines of rows that could not be given, by cause."""
        self.names = [name or str(i + 1) for i, name in enumerate(self.header or [""] * self.width)]
        """A column without a name goes by its number."""
        has_commas = any("," in line for line in self._sampled) and (self.separator != "," or '"' in self._first)
        self.decimal_comma = has_commas and dialect.has_decimal_comma(self.sample(), self.separator)

    def _is_data(self, line: str) -> bool:
        cells = dialect.split(line, self.separator)
        return len(cells) == self.width and 2 * sum(map(dialect.is_value, cells)) > self.width

    def sample(self, most: int = SAMPLED_LINES) -> list[list[str]]:
        """The first rows that hold values."""
        rows = (dialect.split(line, self.separator) for line in self._sampled)
        whole = (cells for cells in rows if len(cells) == self.width and any(map(dialect.is_value, cells)))
        return list(itertools.islice(whole, most))

    @cached_property
    def _first_rows(self) -> list[list[str]]:
        return self.sample(8)

    def examples(self, index: int) -> list[str]:
        return [cells[index] for cells in self._first_rows if index < len(cells)]

    def stated_unit(self, index: int) -> str:
        """The unit in a column's name, in a row of units, or beside its numbers."""
        below = unit_named(self._units[index]) if index < len(self._units) else ""
        beside = (quantity(cell)[1] for cell in self.examples(index))
        return column_name(self.names[index])[1] or below or next(filter(None, beside), "")

    def column(self, role: str, index: int, scales: Scales) -> Column:
        column = Column(role, index, self.names[index])
        if scales and self.stated_unit(index) in scales:
            column.unit, column.unit_from = self.stated_unit(index), UnitSource.FILE
        elif scales:
            column.unit, column.unit_from = next(iter(scales)), UnitSource.ASSUMED
        return column

    def chosen(self, role: str, choice: Choice, scales: Scales) -> Column:
        column = self.column(role, find_column(self.names, choice.name, f"{self.path}, {role}"), scales)
        column.mapped = True
        if choice.unit:
            column.unit, column.unit_from = choice.unit, UnitSource.GIVEN
        return column

    def rows(self, wanted: Sequence[int], may_be_cut: bool = False) -> Iterator[Rows]:
        """Everything below the header, once. `may_be_cut` is for files whose writer can be killed in mid-line."""
        wanted = sorted({0, *wanted})
        if self._data_above:
            self.left_out["they stand above the header"] = self._data_above
        body = "".join(self._first.split("\n", self._skipped_lines)[self._skipped_lines :])
        line = self._skipped_lines + 1
        for block in itertools.chain([body], self._blocks):
            for heading in self._heading:
                block = f"\n{block}".replace(f"\n{heading}\n", "\n\n")[1:]
            count = block.count("\n")
            if not block.endswith("\n"):
                whole, end, last = block.rpartition("\n")
                if may_be_cut and self._is_cut(last):
                    self.left_out["the file ends in mid-row"] = [line + count]
                    last = ""
                block, count = f"{whole}{end}{last}\n", count + 1
            rows = self._read(block, line, count, wanted)
            self._refuse_new_header(rows)
            if len(rows.lines):
                yield rows
            line += count

    def _is_cut(self, line: str) -> bool:
        """Whether a last line without a line end lacks cells, or the ending that all other rows have."""
        cells = dialect.split(line, self.separator)
        if not any(map(dialect.is_value, cells)):
            return False

        def ending(cell: str) -> str:
            return re.sub(r"\d", "0", cell.lstrip("0123456789"))

        usual = {ending(cell) for cell in self.examples(self.width - 1)[:-1] if dialect.is_value(cell)}
        shorter = len(usual) == 1 and ending(cells[-1]) not in usual and usual.pop().startswith(ending(cells[-1]))
        return len(cells) < self.width or (shorter and len(self._first_rows) > 3)

    def _read(self, block: str, first_line: int, count: int, wanted: list[int]) -> Rows:
        read = self._spaced if self.separator == dialect.SPACES else self._separated
        rows, odd = read(block, first_line, wanted)
        if len(rows.lines) + len(odd) < count and '"' in block:
            self._refuse_open_quote(block, first_line)
        rows = self._with_odd_rows(rows, odd)
        rows.cells = {i: pc.ascii_trim(cells, ' \t"') for i, cells in rows.cells.items()}
        filled = sum(to_numpy(pc.binary_length(cells)) for cells in rows.cells.values())
        return rows if np.all(filled) else rows.take(np.flatnonzero(filled))

    def _separated(self, block: str, first_line: int, wanted: list[int]) -> tuple[Rows, OddRows]:
        odd: OddRows = []

        def keep(row: csv.InvalidRow) -> str:
            odd.append((first_line + row.number - 1, row.text))
            return "skip"

        options = csv.ParseOptions(
            delimiter=self.separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=keep
        )
        cells = _read_csv(block, self.width, wanted, options)
        lines = first_line + np.arange(len(cells[0]) + len(odd))
        return Rows(np.delete(lines, [line - first_line for line, _ in odd]), cells), odd

    @cached_property
    def _word_starts(self) -> list[int]:
        """At which of a row's words each column starts, and where the last one ends."""
        example = self._first_rows[0] if self._first_rows else ["0"] * self.width
        return list(itertools.accumulate((len(cell.split()) or 1 for cell in example), initial=0))

    def _spaced(self, block: str, first_line: int, wanted: list[int]) -> tuple[Rows, OddRows]:
        options = csv.ParseOptions(delimiter=dialect.ONE_COLUMN, quote_char=False, ignore_empty_lines=False)
        texts = pc.ascii_trim_whitespace(_read_csv(block.replace(dialect.ONE_COLUMN, " "), 1, [0], options)[0])
        words, starts = pc.ascii_split_whitespace(texts), self._word_starts
        offsets = to_numpy(words.offsets)
        regular = np.diff(offsets) == starts[-1]
        cells = {}
        for i in wanted:
            places = range(starts[i], starts[i + 1]) if i < self.width else ()
            parts = [words.values.take(to_arrow(offsets[:-1][regular] + place)) for place in places]
            cells[i] = joined(parts)
        others = np.flatnonzero(~regular & (to_numpy(pc.binary_length(texts)) > 0))
        odd = [(first_line + int(at), texts[at].as_py()) for at in others]
        return Rows(first_line + np.flatnonzero(regular), cells), odd

    def _with_odd_rows(self, rows: Rows, odd: OddRows) -> Rows:
        """Short rows are filled up. Long ones, and short ones among spaces, cannot be matched to the columns."""
        lines, fitted = [], []
        most = max(self.width, len(self.names))
        for line, text in odd:
            cells = dialect.split(text, self.separator)
            if not any(map(dialect.is_value, cells)):
                self._refuse_other_names(line, dict(enumerate(cells)), needed=list(rows.cells))
            elif text.startswith("#"):
                continue
            elif any(cells[most:]):
                self.left_out.setdefault("they have more cells than the header", []).append(line)
            elif self.separator == dialect.SPACES and len(cells) < self.width:
                self.left_out.setdefault("they have fewer cells than the header", []).append(line)
            else:
                lines.append(line)
                fitted.append(cells + [""] * (most - len(cells)))
        if not fitted:
            return rows
        columns = {
            i: pa.concat_arrays([cells, pa.array([row[i] for row in fitted])]) for i, cells in rows.cells.items()
        }
        both = Rows(np.concatenate([rows.lines, lines]), columns)
        return both.take(np.argsort(both.lines))

    def _refuse_new_header(self, rows: Rows) -> None:
        """A header that comes again is dropped, provided that our columns are where they were."""
        if not self.header:
            return
        names = "|".join(re.escape(name) for name in self.header if name and not dialect.is_value(name))
        named = pc.match_substring_regex(rows.cells[0], f"^#? ?({names})$")
        if not named.true_count:
            return
        headers = []
        for at in to_numpy(pc.indices_nonzero(named)):
            cells = {i: column[at].as_py() for i, column in rows.cells.items()}
            if not any(map(dialect.is_value, cells.values())):
                self._refuse_other_names(int(rows.lines[at]), cells, needed=list(cells))
                headers.append(at)
        kept = rows.take(np.delete(np.arange(len(rows.lines)), np.array(headers, dtype=int)))
        rows.lines, rows.cells = kept.lines, kept.cells

    def _refuse_other_names(self, line: int, cells: dict[int, str], needed: list[int]) -> None:
        header = self.header or []
        names = {i: cell.lstrip("# ") for i, cell in cells.items() if cell}
        is_header = len(names) > 1 and any(name in header for name in names.values())
        if is_header and any(names.get(i, "") != header[i] for i in needed if i < len(header)):
            raise InputError(f"{self.path}, line {line}: a header with other columns begins. Split the file there.")

    def _refuse_open_quote(self, block: str, first_line: int) -> None:
        for found in _QUOTED_LINES.finditer(block):
            if found[0].count("\n") > MOST_LINES_IN_A_CELL or found.end() == len(block):
                line = first_line + block.count("\n", 0, found.start())
                raise InputError(f"{self.path}, line {line}: a quotation mark is never closed. Close or remove it.")


def joined(parts: list[pa.Array]) -> pa.Array:
    """Columns as one, with spaces between their cells."""
    if len(parts) == 1:
        return parts[0]
    space = pa.Array.from_buffers(pa.string(), 1, [None, pa.py_buffer(np.array([0, 1], np.int32)), pa.py_buffer(b" ")])
    return pc.binary_join_element_wise(*parts, space[0])


def _read_csv(block: str, width: int, wanted: list[int], options: csv.ParseOptions) -> dict[int, pa.Array]:
    raw = block.encode(errors="replace")
    names = [str(i) for i in range(width)]
    table = csv.read_csv(
        pa.py_buffer(raw),
        csv.ReadOptions(use_threads=False, block_size=len(raw) + 1, column_names=names),
        options,
        csv.ConvertOptions(
            check_utf8=False,
            column_types={str(i): pa.string() for i in wanted},
            include_columns=[str(i) for i in wanted if i < width],
        ),
    )
    present = {
        int(name): pa.concat_arrays(table[name].chunks or [pa.array([], pa.string())]) for name in table.column_names
    }
    return {i: present[i] if i in present else pc.utf8_slice_codeunits(present[0], 0, 0) for i in wanted}

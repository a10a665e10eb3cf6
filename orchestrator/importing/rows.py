"""A delimited file's rows. Arrow reads them; only those of another width pass through Python."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from orchestrator.errors import InputError
from orchestrator.importing import delimited
from orchestrator.importing.cells import is_value, joined
from orchestrator.importing.delimited import Delimited
from orchestrator.importing.source import MOST_LINES_IN_A_CELL

_QUOTED_LINES = re.compile(r'(?:^|[,;\t|])"(?:[^"]|"")*+', re.MULTILINE)
OddRows = dict[int, str]
"""Their text by line number."""


@dataclass
class Rows:
    """Some rows of some columns, as trimmed text."""

    lines: np.ndarray
    cells: dict[int, pa.Array]

    def take(self, places: np.ndarray) -> "Rows":
        indices = pa.array(places, pa.int64())
        return Rows(self.lines[places], {i: cells.take(indices) for i, cells in self.cells.items()})


def concatenated(parts: list[Rows]) -> Rows:
    cells = {i: pa.concat_arrays([part.cells[i] for part in parts]) for i in parts[0].cells}
    return Rows(np.concatenate([part.lines for part in parts]), cells)


class LeftOut:
    """How many rows were left out for each cause, and where the first was."""

    def __init__(self) -> None:
        self._causes: dict[str, tuple[int, str]] = {}

    def add(self, cause: str, lines: Sequence[int] | np.ndarray, example: str | None = None) -> None:
        if len(lines):
            first = f"line {lines[0]}" if example is None else f"line {lines[0]} ({example[:40]!r})"
            count, first = self._causes.get(cause, (0, first))
            self._causes[cause] = (count + len(lines), first)

    def warnings(self) -> list[str]:
        return [f"Rows left out because {why}: {n}, the first on {first}." for why, (n, first) in self._causes.items()]


def read_rows(
    table: Delimited, blocks: Iterable[str], wanted: Iterable[int], left_out: LeftOut, may_be_cut: bool = False
) -> Iterator[Rows]:
    """Everything below the header. `may_be_cut` is for files whose writer can be killed in mid-line."""
    left_out.add("they stand above the header", table.rows_above)
    columns, line, spaced = (
        sorted({0, *wanted}),
        table.heading_end + 1 - table.added_lines,
        table.separator == delimited.SPACES,
    )
    for number, block in enumerate(blocks):
        if number == 0:
            block = "".join(block.split("\n", table.heading_end)[table.heading_end :])
        if not block.endswith("\n"):
            whole, _, last = block.rpartition("\n")
            if may_be_cut and _is_cut(table, table.split(last)):
                left_out.add("the file ends in mid-row", [line + block.count("\n")])
                block = whole
            block += "\n"
        for heading in table.heading:
            if heading in block:
                block = f"\n{block}".replace(f"\n{heading}\n", "\n\n")[1:]
        rows, odd = (_spaced if spaced else _separated)(table, block, line, columns)
        quoted, read = '"' in block, len(rows.lines) + len(odd)
        count = block.count("\n") if quoted or spaced else read
        if quoted and read < count:
            _refuse_open_quote(table, block, line)
        for i, cells in rows.cells.items():
            rows.cells[i] = pc.ascii_trim(cells, ' \t"') if quoted else pc.ascii_trim_whitespace(cells)
        rows = _without_headers(table, _with_odd_rows(table, rows, odd, left_out))
        if len(rows.lines):
            yield rows
        line += count


def _is_cut(table: Delimited, cells: list[str]) -> bool:
    """Whether a last line without a line end lacks cells, or the ending that the first rows have."""

    def ending(cell: str) -> str:
        return re.sub(r"\d", "0", cell.lstrip("0123456789"))

    if not any(map(is_value, cells)):
        return False
    usual = {ending(cell) for cell in table.examples(table.width - 1)[:-1] if is_value(cell)}
    shorter = len(usual) == 1 and ending(cells[-1]) not in usual and usual.pop().startswith(ending(cells[-1]))
    return len(cells) < table.width or (shorter and len(table.first_rows) > 3)


def _separated(table: Delimited, block: str, first_line: int, wanted: list[int]) -> tuple[Rows, OddRows]:
    """A wanted column that the rows lack is empty."""
    odd: OddRows = {}

    def keep(row: csv.InvalidRow) -> str:
        odd[first_line + row.number - 1] = row.text
        return "skip"

    raw, present = block.encode(errors="replace"), [str(i) for i in wanted if i < table.width]
    read = csv.read_csv(
        pa.py_buffer(raw),
        csv.ReadOptions(use_threads=False, block_size=len(raw) + 1, column_names=list(map(str, range(table.width)))),
        csv.ParseOptions(
            delimiter=table.separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=keep
        ),
        csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(present, pa.string()), include_columns=present),
    )
    cells = {int(name): read[name].chunk(0) if len(read) else pa.array([], pa.string()) for name in present}
    cells |= {i: pc.utf8_slice_codeunits(cells[0], 0, 0) for i in wanted if i not in cells}
    lines = np.arange(first_line, first_line + len(read) + len(odd))
    return Rows(np.delete(lines, [line - first_line for line in odd]), cells), odd


def _spaced(table: Delimited, block: str, first_line: int, wanted: list[int]) -> tuple[Rows, OddRows]:
    """A column takes as many words as it does in the first row."""
    example = table.first_rows[0] if table.first_rows else ["0"] * table.width
    starts = list(itertools.accumulate((len(cell.split()) or 1 for cell in example), initial=0))
    lines = pc.split_pattern(pa.array([block.encode(errors="replace")], pa.string()), "\n").flatten()
    texts = pc.ascii_trim_whitespace(lines[:-1])
    words = pc.ascii_split_whitespace(texts)
    offsets = words.offsets.to_numpy()
    regular = np.diff(offsets) == starts[-1]
    cells = {}
    for i in wanted:
        if i >= table.width:
            raise InputError(f"{table.path}: the header has more names than the rows have cells. Mend the header.")
        cells[i] = joined([words.values.take(offsets[:-1][regular] + n) for n in range(*starts[i : i + 2])])
    others = np.flatnonzero(~regular & (pc.binary_length(texts).to_numpy() > 0)).tolist()
    return Rows(first_line + np.flatnonzero(regular), cells), {first_line + at: texts[at].as_py() for at in others}


def _with_odd_rows(table: Delimited, rows: Rows, odd: OddRows, left_out: LeftOut) -> Rows:
    """Short rows are filled up. Long ones, and short ones among spaces, cannot be matched to the columns."""
    fitted, most = {}, len(table.names)
    for line, text in odd.items():
        cells = table.split(text)
        if not any(map(is_value, cells)):
            _refuse_other_header(table, line, dict(enumerate(cells)), rows.cells)
        elif text.startswith("#"):
            continue
        elif any(cells[most:]):
            left_out.add("they have more cells than the header", [line])
        elif table.separator == delimited.SPACES and len(cells) < table.width:
            left_out.add("they have fewer cells than the header", [line])
        else:
            fitted[line] = cells + [""] * (most - len(cells))
    if not fitted:
        return rows
    filled_up = Rows(np.array(list(fitted)), {i: pa.array([row[i] for row in fitted.values()]) for i in rows.cells})
    both = concatenated([rows, filled_up])
    return both.take(np.argsort(both.lines))


def _without_headers(table: Delimited, rows: Rows) -> Rows:
    """Without empty rows, and without headers that come again."""
    if pc.all(pc.ascii_is_decimal(pc.utf8_slice_codeunits(rows.cells[0], 0, 1))).as_py():
        return rows
    kept = np.any([pc.binary_length(cells).to_numpy() > 0 for cells in rows.cells.values()], axis=0)
    names = "|".join(re.escape(name) for name in table.header if name and not is_value(name))
    if names:
        named = pc.match_substring_regex(rows.cells[0], f"^#? ?({names})$")
        for at in pc.indices_nonzero(named).to_pylist() if named.true_count else ():
            cells = {i: column[at].as_py() for i, column in rows.cells.items()}
            if not any(map(is_value, cells.values())):
                _refuse_other_header(table, rows.lines[at], cells, cells)
                kept[at] = False
    return rows if kept.all() else rows.take(np.flatnonzero(kept))


def _refuse_other_header(table: Delimited, line: int, cells: dict[int, str], needed: Iterable[int]) -> None:
    names = {i: cell.lstrip("# ") for i, cell in cells.items() if cell}
    is_header = len(names) > 1 and any(name in table.header for name in names.values())
    if is_header and any(names.get(i, "") != table.header[i] for i in needed if i < len(table.header)):
        raise InputError(f"{table.path}, line {line}: a header with other columns begins. Split the file there.")


def _refuse_open_quote(table: Delimited, block: str, first_line: int) -> None:
    for found in _QUOTED_LINES.finditer(block):
        if found[0].count("\n") > MOST_LINES_IN_A_CELL or found.end() == len(block):
            line = first_line + block.count("\n", 0, found.start())
            raise InputError(f"{table.path}, line {line}: a quotation mark is never closed. Close or remove it.")

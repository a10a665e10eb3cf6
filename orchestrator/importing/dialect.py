"""What a table's first lines show: its separator, its decimal mark, and where its header is."""

import csv
import itertools
import re
import statistics
from collections.abc import Callable

from orchestrator.importing.cells import GROUPED_BY_COMMAS, QUANTITY, is_missing, is_value
from orchestrator.importing.columns import unit_named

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

"""Rows and numbers from delimited text, however a person or a spreadsheet saved it."""

import csv
import itertools
import re
import statistics
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.textfile import lines, without_colours
from orchestrator.units import finite

SAMPLED_LINES = 300
MOST_LINES_IN_A_CELL = 10
Row = tuple[int, list[str]]
_QUANTITY = re.compile(r"([+-]?(?:\d[\d.,' ]{0,30}|[.,]\d{1,20})(?:[eE][+-]?\d{1,3})?)\s*([A-Za-z%°µ]{0,4})")
_GLUED = re.compile(
    r'"[^"]*"|(?:GPU(?:-I)? \d+|\d+[/.-]\d+[/.-]\d+ \d+:\S+(?: [AP]M)?|\[[^\]]*\]|\S+)'
    r"(?: (?:\[[^\]\s]*\]|\([^)\s]*\)))?"
    r"(?:(?<=\d) (?:m?W|%|MHz|MiB)(?!\S))?"
)


def column_name(cell: str) -> tuple[str, str]:
    """A header as (words, unit): "Power Draw [W]", "power.draw (w)" and "powerDraw_w" are all ("power_draw", "w")."""
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", "_", cell).lower().replace("%", " pct ").replace("µ", "u")
    words = re.findall(r"[a-z]+|\d+", text)
    unit = {"watts": "w", "watt": "w", "milliwatts": "mw", "joules": "j", "sec": "s", "seconds": "s"}
    last = unit.get(words[-1], words[-1]) if words else ""
    if last in ("w", "mw", "kw", "j", "mj", "kj", "wh", "s", "ms", "us", "ns", "mhz", "ghz", "pct"):
        return "_".join(words[:-1]), last
    return "_".join(words), ""


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        cells = _GLUED.findall(line.lstrip("# \t").replace("\xa0", " "))
        return [cell.strip('"') for cell in cells]
    if '"' in line:
        cells = next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True), [])
        if len(cells) == 1 and delimiter in cells[0] and re.search(r"[^\d,]", cells[0]):
            return _split(cells[0].replace('"', ""), delimiter)  # a whole row in one spreadsheet cell
        return [cell.strip().removeprefix("=").strip('"') if cell[:2] == '="' else cell.strip() for cell in cells]
    return [cell.strip() for cell in line.split(delimiter)]


def _records(numbered: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Lines without colour codes, and joined where a quoted cell holds a line break."""
    numbered = ((number, without_colours(line)) for number, line in numbered)
    for number, line in numbered:
        if line.count('"') % 2 and re.search(r'(^|[,;\t|]) ?"[^"]*$', line):
            rest = []
            for later in itertools.islice(numbered, MOST_LINES_IN_A_CELL):
                rest.append(later)
                if later[1].count('"') % 2:
                    line, rest = " ".join([line, *(text for _, text in rest)]), []
                    break
            yield from [(number, line), *rest]
        else:
            yield number, line


class Sheet:
    def __init__(self, path: Path, header_score: Callable[[list[str]], int]) -> None:
        """`header_score` says how many of a row's cells are known column names."""
        self.path, self._lines = path, _records(lines(path))
        head = [(n, line) for n, line in itertools.islice(self._lines, SAMPLED_LINES) if not re.match(r'"?sep=', line)]
        if not head:
            raise InputError(f"{path} is empty.")
        self.delimiter = self._sniff([line for _, line in head])
        rows = [(number, _split(line, self.delimiter)) for number, line in head]
        self.width = statistics.mode(len(cells) for _, cells in rows[len(rows) // 2 :])
        scores = [header_score(cells) * (len(cells) >= min(2, self.width)) for _, cells in rows[:50]]
        at = max(range(len(scores)), key=lambda i: (scores[i], i if len(rows[i][1]) == 1 else -i))
        self.header = [cell.lstrip("# ") for cell in rows[at][1]] if scores[at] else None
        self.sample = rows[at + 1 :] if self.header else rows
        self._comma = self._has_decimal_comma()

    def _sniff(self, head: list[str]) -> str:
        body = head[len(head) // 2 :]
        for delimiter in "\t;|,":
            if sum(len(_split(line, delimiter)) > 1 for line in body) >= 0.6 * len(body):
                decimal = delimiter == "," and not any(re.search(r"\D,|,\D|\d\.\d", line) for line in head)
                spaced = all(len(line.split()) > 1 for line in body)
                if not (decimal and (spaced or self._one_decimal_column(head, body))):
                    return delimiter
        return " "

    def _one_decimal_column(self, head: list[str], body: list[str]) -> bool:
        """Whether "103,913" is one number. It could also be two columns."""
        pairs = [line.strip().split(",") for line in body if "," in line]
        if not all(len(pair) == 2 and pair[0].isdigit() and pair[1].isdigit() and len(pair[1]) <= 9 for pair in pairs):
            return False
        if len(pairs) < len(body) or any(len(pair[1]) > 1 and pair[1][0] == "0" for pair in pairs):
            return True
        one_name = "," not in head[0] and bool(re.search("[A-Za-z]", head[0]))
        return one_name or len({len(pair[1]) for pair in pairs}) > 2

    def _has_decimal_comma(self) -> bool:
        numbers = [
            found[1].strip() for _, cells in self.sample for cell in cells if (found := _QUANTITY.fullmatch(cell))
        ]
        commas = [text for text in numbers if "," in text and text.rfind(",") > text.rfind(".")]
        if any(not re.fullmatch(r"[+-]?[1-9]\d{0,2}(,\d{3})+", text) for text in commas):
            return True
        points = any("." in text and "e" not in text.lower() for text in numbers)
        return bool(commas) and not points and self.delimiter != "," and all(text.count(",") == 1 for text in commas)

    def quantity(self, cell: str) -> tuple[float | None, str]:
        """A cell's number, and the unit written after it. [N/A], "-" and the like are None."""
        if not self._comma and "_" not in cell and (value := finite(cell)) is not None:
            return value, ""
        found = _QUANTITY.fullmatch(unicodedata.normalize("NFKC", cell).replace("−", "-").lstrip("'"))
        if not found:
            return None, ""
        digits = found[1].replace(" ", "").replace("'", "")
        if self._comma and ("," in digits or re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+", digits)):
            digits = digits.replace(".", "").replace(",", ".")
        return finite(digits.replace(",", "")), found[2].lower()

    def rows(self) -> Iterator[Row]:
        """Everything after the header, once."""
        yield from self.sample
        for number, line in self._lines:
            yield number, _split(line, self.delimiter)

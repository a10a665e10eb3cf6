"""Cells as numbers. Arrow converts a clean column at once; in any other, each distinct text is looked at."""

import contextlib
import math
import re
import unicodedata
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.importing.columns import Column, unit_named
from orchestrator.units import finite

# A number, its unit, and a remark as in "350 W (stock)".
QUANTITY = re.compile(
    r"([+-]?(?:\d[\d.,' ]{0,30}|[.,]\d{1,20})(?:[eE][+-]?\d{1,3})?)\s*([A-Za-z%°μ/]{0,8})(?: ?\([^\d()]{4,20}\))?"
)
GROUPED_BY_COMMAS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_GROUPED_BY_POINTS = re.compile(r"[1-9]\d{0,2}(\.\d{3})+")
_MISSING = re.compile(r"-*|#?n/?a|nan|null|none|undefined|\[.{3,30}\]", re.IGNORECASE)
_VALUE = re.compile(r"[\['(*+−-]{0,2}[.,]?\d|\w{3} \w{3} +\d")
LARGEST_VALUE = 1e100
"""Products of smaller values stay finite."""


def is_value(cell: str) -> bool:
    """Whether a cell starts as a number or a time does."""
    return bool(_VALUE.match(cell))


def is_missing(cell: str) -> bool:
    """Whether a cell says that there is no value, as nvidia-smi's [N/A] and [Not Supported] do."""
    return bool(_MISSING.fullmatch(cell))


def quantity(cell: str, decimal_comma: bool = False) -> tuple[float | None, str]:
    """A cell's number and its unit."""
    found = QUANTITY.fullmatch(unicodedata.normalize("NFKC", cell).replace("−", "-").strip("'*"))
    if not found:
        return None, ""
    digits = re.sub(r"[ '](?=\d{3}(?!\d))", "", found[1].strip())
    if decimal_comma and ("," in digits or _GROUPED_BY_POINTS.fullmatch(digits)):
        digits = digits.replace(".", "").replace(",", ".")
    elif GROUPED_BY_COMMAS.fullmatch(digits):
        digits = digits.replace(",", "")
    return finite(digits), unit_named(found[2]) or found[2]


def joined(parts: list[pa.Array]) -> pa.Array:
    """Columns as one, with spaces between their cells."""
    if len(parts) == 1:
        return parts[0]
    return pc.binary_join_element_wise(*parts, " ")


def distinct(cells: pa.Array) -> tuple[list[str], np.ndarray]:
    """The different texts in the order of their first appearance, and each cell's place among them."""
    encoded = pc.dictionary_encode(cells)
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def each_distinct(cells: pa.Array, convert: Callable[[str], float]) -> np.ndarray:
    texts, places = distinct(cells)
    return np.array([convert(text) for text in texts], dtype=float)[places]


def numbers(cells: pa.Array, column: Column, decimal_comma: bool) -> np.ndarray:
    """Values in the unit that we store, with NaN for what is none."""
    scale = column.scales.get(column.unit, 1.0)
    if not decimal_comma:
        with contextlib.suppress(pa.ArrowInvalid):
            bare = pc.ascii_rtrim(cells, " W") if column.unit == "W" else cells
            values = bare.cast(pa.float64()).to_numpy()
            return np.where(np.abs(values) < LARGEST_VALUE, values, np.nan) * scale

    def convert(cell: str) -> float:
        value, unit = quantity(cell, decimal_comma)
        if value is None or abs(value) >= LARGEST_VALUE:
            return math.nan
        return value * (column.scales.get(unit, math.nan) if unit and column.scales else scale)

    return each_distinct(cells, convert)

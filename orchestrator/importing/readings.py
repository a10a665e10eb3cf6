"""A log's rows as numbers for each GPU."""

import itertools
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.errors import InputError
from orchestrator.importing.cells import distinct, joined, numbers, to_numpy
from orchestrator.importing.columns import Column
from orchestrator.importing.delimited import Delimited
from orchestrator.importing.layout import Layout
from orchestrator.importing.rows import LeftOut, Rows, read_rows
from orchestrator.importing.timestamps import Timestamps

MOST_GPUS = 256
_GPU_NUMBER = re.compile(r"(?i)(?:gpu |card)?(\d{1,9})(?:\.0)?")


@dataclass
class Readings:
    """One GPU's rows. A row without a power keeps its place as NaN, which shows whose turn it was."""

    gpu: str
    power_w: np.ndarray
    t_s: np.ndarray | None
    energy_j: np.ndarray | None

    def take(self, rows: np.ndarray, gpu: str | None = None) -> "Readings":
        t_s, energy_j = (None if values is None else values[rows] for values in (self.t_s, self.energy_j))
        return Readings(gpu or self.gpu, self.power_w[rows], t_s, energy_j)


def _column_labels(columns: list[Column]) -> list[str]:
    """The GPUs' numbers where the names hold them, else the names, else their positions."""
    numbered = [re.findall(r"(?:gpu|device|power|pwr)\D{0,9}?(\d+)", column.name.lower()) for column in columns]
    for labels in ([found[-1] for found in numbered if found], [c.name for c in columns if not c.name.isdigit()]):
        if len(set(labels)) == len(columns):
            return labels
    return [str(position) for position in range(len(columns))]


def _row_labels(table: Delimited, layout: Layout, rows: Rows, left_out: LeftOut) -> Iterator[tuple[str, np.ndarray]]:
    """Each GPU that the rows name, and which rows do."""
    if not layout.gpu:
        yield "", np.ones(len(rows.lines), bool)
        return
    labels, places = distinct(joined([rows.cells[column.index] for column in layout.gpu]))
    if len(labels) > MOST_GPUS:
        raise InputError(
            f"{table.path} names over {MOST_GPUS} GPUs. If {layout.gpu[-1].name!r} does not say which "
            "GPU a row is of, add `--column gpu=NAME`, or `--column gpu=` for none."
        )
    examples = table.examples(layout.gpu[0].index)
    numbered = len(layout.gpu) == 1 and 2 * sum(map(str.isdigit, examples)) > len(examples)
    for place, label in enumerate(labels):
        if number := _GPU_NUMBER.fullmatch(label):
            yield str(int(number[1])), places == place
        elif numbered:
            left_out.add("they hold no GPU's number", rows.lines[places == place], label)
        else:
            yield label, places == place


def _read_ahead(parts: Iterator[Rows]) -> Iterator[Rows]:
    """Parse a long log's next rows on another core while the caller converts these."""
    yield from itertools.islice(parts, 2)
    if (rows := next(parts, None)) is None:
        return
    with ThreadPoolExecutor(1) as thread:
        while rows is not None:
            coming = thread.submit(next, parts, None)
            yield rows
            rows = coming.result()
    pa.default_memory_pool().release_unused()


def collect(table: Delimited, blocks: Iterable[str], layout: Layout, left_out: LeftOut) -> list[Readings]:
    def read(rows: Rows, column: Column) -> np.ndarray:
        if column.unit:
            return numbers(rows.cells[column.index], column, table.decimal_comma)
        return stamps.seconds(joined([rows.cells[part.index] for part in (layout.date, column) if part]))

    def report(cause: str, rows: Rows, faulty: np.ndarray, column: Column | None) -> None:
        if column and faulty.any():
            left_out.add(cause, rows.lines[faulty], rows.cells[column.index][int(faulty.argmax())].as_py())

    # Unlike a list of arrays, these grow without a second copy at the end.
    stores: dict[str, tuple[array[float], ...]] = defaultdict(lambda: (array("d"), array("d"), array("d")))
    stamps, own_labels = Timestamps(), _column_labels(layout.power) if len(layout.power) > 1 else [""]
    wanted = [column.index for column in layout.columns]
    for rows in _read_ahead(read_rows(table, blocks, wanted, left_out, may_be_cut=True)):
        t_s, energy_j = (read(rows, column) if column else None for column in (layout.time, layout.energy))
        timed = np.ones(len(rows.lines), bool) if t_s is None else ~np.isnan(t_s)
        for own_label, column in zip(own_labels, layout.power, strict=True):
            power_w, kept = read(rows, column), timed
            if own_label:  # Where each GPU has its column, an empty cell is another GPU's sample.
                kept = timed & (to_numpy(pc.binary_length(rows.cells[column.index])) > 0)
            report("they hold no power reading", rows, np.isnan(power_w) & kept, column)
            report("their power is not above 0", rows, (power_w <= 0) & kept, column)
            report("their time cannot be read", rows, (power_w > 0) & ~timed, layout.time)
            for label, chosen in _row_labels(table, layout, rows, left_out):
                gpu = f"{label} {own_label}".strip() or "0"
                for store, values in zip(stores[gpu], (power_w, t_s, energy_j), strict=True):
                    if values is not None:
                        store.frombytes(values[chosen & kept].tobytes())
    found = []
    for gpu, (powers, times, energies) in stores.items():
        t_s = np.frombuffer(times) if times else None
        if t_s is not None and stamps.wraps_after_s:
            t_s[1:] += stamps.wraps_after_s * np.cumsum(np.diff(t_s) < -stamps.wraps_after_s / 2)
        found.append(Readings(gpu, np.frombuffer(powers), t_s, np.frombuffer(energies) if energies else None))
    return [one for one in found if (one.power_w > 0).any()]

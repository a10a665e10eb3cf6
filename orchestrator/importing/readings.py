"""A log's rows as numbers for each GPU, with an account of the rows that were left out."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from orchestrator.errors import InputError
from orchestrator.importing.cells import distinct, numbers, to_numpy
from orchestrator.importing.columns import JOULES, SECONDS, WATTS
from orchestrator.importing.delimited import Delimited, Rows, joined
from orchestrator.importing.layout import Layout
from orchestrator.importing.timestamps import Timestamps

MOST_GPUS = 256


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
        return [
            f"Rows left out because {cause}: {count}, the first on {first}."
            for cause, (count, first) in self._causes.items()
        ]


class _Collector:
    def __init__(self, table: Delimited, layout: Layout, left_out: LeftOut) -> None:
        self._table, self._layout, self._left_out = table, layout, left_out
        self.stamps = Timestamps()
        # Unlike a list of arrays, these grow without a second copy at the end.
        self.found: dict[str, tuple[array, ...]] = defaultdict(lambda: (array("d"), array("d"), array("d")))

    def _times(self, rows: Rows) -> np.ndarray | None:
        time, date = self._layout.time, self._layout.date
        if time is None:
            return None
        if time.unit:
            return numbers(rows.cells[time.index], SECONDS, time.unit, self._table.decimal_comma)
        return self.stamps.seconds(joined([rows.cells[column.index] for column in (date, time) if column]))

    def _report(self, cause: str, rows: Rows, faulty: np.ndarray, index: int) -> None:
        if faulty.any():
            self._left_out.add(cause, rows.lines[faulty], rows.cells[index][int(faulty.argmax())].as_py())

    def _by_gpu(self, rows: Rows, kept: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        if not self._layout.gpu:
            yield "", kept
            return
        labels, places = distinct(joined([rows.cells[column.index] for column in self._layout.gpu]))
        if len(labels) > 2 * MOST_GPUS or len(self.found) > MOST_GPUS:
            raise InputError(
                f"{self._table.path} names over {MOST_GPUS} GPUs. If {self._layout.gpu[-1].name!r} does not say which "
                "GPU a row is of, add `--column gpu=NAME`, or `--column gpu=` for none."
            )
        for place, label in enumerate(labels):
            number = re.fullmatch(r"(?i)(?:gpu |card)?(\d+)(?:\.0)?", label)
            yield number[1] if number else label, kept & (places == place)

    def add(self, rows: Rows) -> None:
        layout, comma = self._layout, self._table.decimal_comma
        t_s, energy_j = self._times(rows), None
        if layout.energy:
            energy_j = numbers(rows.cells[layout.energy.index], JOULES, layout.energy.unit, comma)
        timed = np.ones(len(rows.lines), bool) if t_s is None else ~np.isnan(t_s)
        for own_label, column in layout.power.items():
            power_w = numbers(rows.cells[column.index], WATTS, column.unit, comma)
            missing = np.isnan(power_w)
            if own_label:  # Where each GPU has its column, an empty cell is another GPU's sample.
                missing &= to_numpy(pc.binary_length(rows.cells[column.index])) > 0
            self._report("they hold no power reading", rows, missing & timed, column.index)
            self._report("their power is not above 0", rows, (power_w <= 0) & timed, column.index)
            if layout.time:
                self._report("their time cannot be read", rows, (power_w > 0) & ~timed, layout.time.index)
            for label, chosen in self._by_gpu(rows, timed & ~np.isnan(power_w) if own_label else timed):
                if chosen.any():
                    stores = self.found[" ".join(filter(None, (label, own_label))) or "0"]
                    for store, values in zip(stores, (power_w, t_s, energy_j), strict=True):
                        if values is not None:
                            store.frombytes(values[chosen].tobytes())


def collect(table: Delimited, layout: Layout, left_out: LeftOut) -> list[Readings]:
    collector = _Collector(table, layout, left_out)
    for rows in table.rows([column.index for column in layout.columns], may_be_cut=True):
        collector.add(rows)
    for cause, lines in table.left_out.items():
        left_out.add(cause, lines)
    found = []
    for gpu, (powers, times, energies) in collector.found.items():
        t_s = np.frombuffer(times) if times else None
        if t_s is not None and collector.stamps.wraps_after_s:
            period_s = collector.stamps.wraps_after_s
            t_s[1:] += period_s * np.cumsum(np.diff(t_s) < -period_s / 2)
        found.append(Readings(gpu, np.frombuffer(powers), t_s, np.frombuffer(energies) if energies else None))
    return found

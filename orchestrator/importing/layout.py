"""Which columns of a power log hold what, and its rows as numbers for each GPU."""

import itertools
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.errors import InputError
from orchestrator.importing.cells import distinct, joined, numbers
from orchestrator.importing.columns import (
    JOULES,
    SECONDS,
    WATTS,
    Column,
    Mapping,
    Scales,
    UnitSource,
    ask_for,
    column_name,
    listed,
)
from orchestrator.importing.delimited import Delimited
from orchestrator.importing.formats import OTHER, SMI_ADVICE, SMI_QUERY, Format
from orchestrator.importing.rows import LeftOut, Rows, read_rows
from orchestrator.importing.timeline import SINCE_1970_S
from orchestrator.importing.timestamps import Timestamps, days_since_1970

ROLES: dict[str, Scales] = {"power_w": WATTS, "date": {}, "time_s": SECONDS, "energy_j": JOULES, "gpu": {}}
Places = dict[str, list[int]]
"""The columns for each role."""
# Patterns for names as `column_name` spells them, the best first.
_NUMBERED = r"(gpu|device)_\d+"
_POWER = (
    rf"{_NUMBERED}_(power|pwr)(_draw|_usage)?|(gpu_)?(power|pwr)(_draw)?(_gpu)?_\d+",
    r"gpu_(power|pwr)(_draw|_usage)?",
    *("power_draw", "power_draw_instant", "power_draw_average", "power", "pwr", "power_instant", "power_usage"),
    *("power_average", "dcgm_fi_dev_power_usage", "board_power"),
)
_TIME = (
    *("timestamp", "time_stamp", "datetime", "date_time", "time", "t", "elapsed", "elapsed_time", "time_elapsed", "ts"),
    *(r"relative_time(_process|_wall)?", "wall_time", r"(unix|epoch)_time(stamp)?", r"timestamp_\w+", "date"),
)
_GPU = (
    *("gpu_index", "gpu_id", "gpu_idx", "index", "gpu", "entity", "idx", "uuid", "gpu_uuid", r"(pci|gpu)_bus(_id)?"),
    *("serial", r"device(_id|_index)?", "card", "series"),
)
_ENERGY = ("totec", r"(gpu_)?(total_)?energy(_consumption)?")
_KNOWN = re.compile("|".join((*_POWER, *_TIME, *_GPU, *_ENERGY, _NUMBERED)))
_NOT_A_DRAW = re.compile(r"lim|cap|cpu|tdp|(^|_)(max|min|ram|per|perf|idle)(_|$)|flop|eff|state|management")
MOST_GPUS = 256
_GPU_NUMBER = re.compile(r"(?i)(?:gpu |card)?(\d{1,9})(?:\.0)?")


@dataclass
class Layout:
    power: list[Column]
    """Several columns are several GPUs."""
    date: Column | None
    time: Column | None
    energy: Column | None
    gpu: list[Column]
    """The columns that together say which GPU a row is of."""

    @property
    def columns(self) -> list[Column]:
        return [column for column in (*self.power, self.date, self.time, self.energy, *self.gpu) if column]


def is_known(cell: str) -> bool:
    words, unit = column_name(cell)
    return bool(_KNOWN.fullmatch(words)) or unit in WATTS


def _likely_power(table: Delimited) -> list[int]:
    """The likeliest first: those that name a GPU, or without a header, those with decimals."""
    found = {}
    for i, name in enumerate(table.names):
        words, unit = column_name(name)[0], table.stated_unit(i)
        looks_so = re.search("pow|pwr|watt|draw|^value$", words) if table.header else table.has_numbers(i)
        if (unit in WATTS or (looks_so and not unit)) and not _NOT_A_DRAW.search(words):
            found[i] = "gpu" in words if table.header else "." in "".join(table.examples(i))
    return sorted(found, key=lambda i: not found[i])


def _power_by_name(table: Delimited, known: Format, warnings: list[str]) -> list[int]:
    def in_watts(i: int) -> bool:
        return table.stated_unit(i) in WATTS

    def may_be_watts(i: int) -> bool:
        return table.stated_unit(i) in ("", *WATTS)

    if known.one_row_a_sample:  # A GPU's column is empty in another's rows.
        found = table.named(known.power, may_be_watts if known.units else in_watts)
    else:  # Some cards give [N/A] for power.draw and a value for power.draw.instant.
        found = table.named((*known.power, *_POWER), lambda i: may_be_watts(i) and table.has_numbers(i))
    if found := found or table.named(_POWER, may_be_watts) or table.named([f"{_NUMBERED}|gpu"], in_watts):
        return found
    only = list(filter(in_watts, _likely_power(table)))
    found = table.named([_NUMBERED], may_be_watts) or (only if len(only) == 1 and known is OTHER else [])
    if found:
        warnings.append(f"{listed(table.names[i] for i in found)}: taken as GPU power. If that is wrong, see --column.")
    return found


def _counts_in_turn(values: list[float]) -> bool:
    """As the GPUs' numbers do: 0, 1, 2, 0, 1, 2."""
    count = len(set(values))
    return 1 < count <= len(values) / 2 and all(value == (values[0] + n) % count for n, value in enumerate(values))


def _by_name(table: Delimited, known: Format, warnings: list[str]) -> Places:
    def names_gpus(i: int) -> bool:
        """Not so for a column "gpu" that holds the load, or an "index" that numbers the rows."""
        name, unit = column_name(table.names[i])
        if unit or known is not OTHER or name not in ("gpu", "index", "idx"):
            return not unit
        return all(n in range(16) for n in table.numbers_in(row[i] for row in table.sample(64) if i < len(row)))

    def takes_turns(i: int) -> bool:
        """Of two columns that may name the GPU, the one that does varies."""
        cells = [row[i] for row in table.sample(64) if i < len(row)]
        count = len(set(cells))
        return 1 < count <= len(cells) / 2 and cells[count:] == cells[:-count]

    times = table.named((*_TIME, "runtime") if known.name == "wandb" else _TIME)
    times = times or table.named([""], lambda i: i < 3 and table.stated_unit(i) in SECONDS)
    if not times or not (table.has_stamps(times[0]) or table.has_numbers(times[0])):
        times = table.named([".*"], table.has_stamps) or times
    if not times and next(table.numbers_in(table.names[:1]), 0) > SINCE_1970_S[0]:
        times = [0]  # A script put the time before every line, the header too.
    # Two models that take turns are two cards.
    models = table.named(["name"], lambda i: known is SMI_QUERY and len(set(table.examples(i)[1:])) > 1)
    gpus = table.named(_GPU, lambda i: names_gpus(i) and takes_turns(i)) or table.named(_GPU, names_gpus) or models
    if not gpus and known is OTHER:
        numbers = [list(table.numbers_in(cells)) for cells in zip(*table.sample(64), strict=True)]
        gpus = [i for i, values in enumerate(numbers) if _counts_in_turn(values) and i not in times]
    return {
        "power_w": _power_by_name(table, known, warnings),
        "date": table.named(["date"], lambda i: not table.has_stamps(i))[:1],
        "time_s": times[:1],
        "energy_j": table.named(_ENERGY)[:1],
        "gpu": table.named([r"(host|node)(_?name)?"])[:1] + gpus[:1],
    }


def _by_values(table: Delimited, warnings: list[str]) -> Places:
    """Without a header, only what the values make plain."""
    texts = list(zip(*table.sample(), strict=True))
    values = [list(table.numbers_in(cells)) for cells in texts]
    filled = [i for i, cells in enumerate(texts) if any(cells)]

    def rises(i: int) -> bool:
        return len(values[i]) > 1 and all(a < b for a, b in pairwise(values[i]))

    # The nvml-power sampler writes seconds, nanoseconds, elapsed ms and watts.
    if len(filled) == 4 and all(values[:4]) and all(v.is_integer() for v in values[0] + values[1]) and rises(2):
        table.names[2:4] = "3 [ms]", "4 [W]"
        return {"time_s": [2], "power_w": [3]}
    times = stamped = list(filter(table.has_stamps, filled))[:1]
    if not stamped and len(filled) > 1 and (rises(0) or min(values[0], default=0) > SINCE_1970_S[0]):
        times = [0]
    dates = [i - 1 for i in stamped if i > 0 and days_since_1970(texts[i - 1][0])]
    gpus = [i for i in filled if _counts_in_turn(values[i]) or texts[i][0].startswith("GPU-")][:1]
    taken = times + dates + gpus
    rest = [i for i in filled if values[i] and i not in taken]
    marked = [i for i in rest if table.stated_unit(i) in WATTS]
    power = bare = [i for i in rest if not table.stated_unit(i)]
    fractional = [i for i in bare if any(re.search(r"\d[.,]\d", cell) for cell in texts[i])]
    alike = len(bare + taken) == len(filled) and len(fractional) in (0, len(bare))
    if not alike or any(min(values[i]) <= 3 for i in bare) or (stamped and len(bare) > 1):
        power = marked or fractional
        power = [i for i in power if len(set(values[i])) > 1] or power  # A power limit stands still.
        power = power if len(power) == 1 else []
    if power and not marked and len(rest) > 1:
        which = ", ".join(str(i + 1) for i in power)
        warnings.append(f"There is no header, and GPU power is taken from column {which}. See --column.")
    return {"power_w": power, "date": dates, "time_s": times, "gpu": gpus}


def find_layout(table: Delimited, known: Format, mapping: Mapping, warnings: list[str]) -> Layout:
    doubts = [] if "power_w" in mapping else warnings
    places = _by_name(table, known, doubts) if table.header else _by_values(table, doubts)
    mapped = table.mapped(mapping, repeatable=("power_w", "gpu"))
    if len(mapped.get("power_w", places["power_w"])) > 1:  # One counter or label cannot belong to each of them.
        places |= {"energy_j": [], "gpu": []}
    taken = {column.index for columns in mapped.values() for column in columns}
    found = {role: [table.column(role, i) for i in places.get(role, ()) if i not in taken] for role in ROLES} | mapped
    date, time, energy = (next(iter(found[role]), None) for role in ("date", "time_s", "energy_j"))
    if time and table.has_stamps(time.index):
        time.unit, time.unit_from = "", None
    elif time and not table.has_numbers(time.index):
        warnings.append(f"{time.name!r} holds no times that can be read, but {listed(table.examples(time.index)[:1])}.")
        time = None
    layout = Layout(found["power_w"], date if time and not time.unit else None, time, energy, found["gpu"])
    for column in layout.columns:
        if column.assumed and (implied := [unit for unit in known.units if unit in column.scales]):
            column.unit, column.unit_from = implied[0], UnitSource.FORMAT
    return layout


def require_power(table: Delimited, known: Format, layout: Layout) -> None:
    if not layout.power:
        likely = [table.names[i] for i in _likely_power(table)]
        sentences = [f"{table.path} has no power column that is plainly the GPU's.", ask_for("power_w", likely)]
        if not likely or not table.header:
            sentences.insert(1, table.overview())
        if not likely and known is OTHER:
            sentences.append(SMI_ADVICE)
        raise InputError(" ".join(sentences))
    named = max((i + 1 for i, name in enumerate(table.header) if name), default=0)
    too_wide = any(any(row[len(table.header) :]) for row in table.first_rows if table.header)
    if table.first_rows and (named > table.width or too_wide) and not layout.power[0].mapped:
        raise InputError(
            f"{table.path}: the header has {named} names and the rows have {table.width} cells: "
            f"{listed(table.first_rows[0])}. Mend the header, or give the power's number with `--column power_w=N`."
        )


@dataclass
class GpuRows:
    """One GPU's rows. A row without a power keeps its place as NaN, which shows whose turn it was."""

    gpu: str
    power_w: np.ndarray
    t_s: np.ndarray | None
    energy_j: np.ndarray | None

    def take(self, rows: np.ndarray, gpu: str | None = None) -> "GpuRows":
        t_s, energy_j = (None if values is None else values[rows] for values in (self.t_s, self.energy_j))
        return GpuRows(gpu or self.gpu, self.power_w[rows], t_s, energy_j)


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


def collect(table: Delimited, blocks: Iterable[str], layout: Layout, left_out: LeftOut) -> list[GpuRows]:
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
                kept = timed & (pc.binary_length(rows.cells[column.index]).to_numpy() > 0)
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
        found.append(GpuRows(gpu, np.frombuffer(powers), t_s, np.frombuffer(energies) if energies else None))
    return [one for one in found if (one.power_w > 0).any()]

"""Which columns of a power log hold what."""

import re
from dataclasses import dataclass, field
from itertools import pairwise

from orchestrator.errors import InputError
from orchestrator.importing.cells import quantity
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
from orchestrator.importing.formats import OTHER, SMI_ADVICE, Format
from orchestrator.importing.not_a_trace import rows_are_runs
from orchestrator.importing.timeline import SINCE_1970_S
from orchestrator.importing.timestamps import days_since_1970, is_timestamp

ROLES: dict[str, Scales] = {"power_w": WATTS, "time_s": SECONDS, "date": {}, "energy_j": JOULES, "gpu": {}}

# Patterns for names as `column_name` spells them, the best first.
_ONE_OF_SEVERAL = r"((gpu|power|pwr|draw|device)_)+\d+(_power|_pwr|_draw|_usage)*"
_POWER = (
    r"(?=.*(power|pwr))" + _ONE_OF_SEVERAL,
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
_HOST = (r"host(_?name)?|node(_?name)?",)
_ENERGY = ("totec", r"(gpu_)?(total_)?energy(_consumption)?")
_NOT_A_DRAW = re.compile(r"lim|cap|cpu|tdp|(^|_)(max|min|ram|per|perf|idle)(_|$)|flop|eff|state|management")


@dataclass
class Layout:
    power: dict[str, Column] = field(default_factory=dict)
    """Columns by GPU. The one label is empty when there is one column."""
    time: Column | None = None
    date: Column | None = None
    energy: Column | None = None
    gpu: list[Column] = field(default_factory=list)
    """The columns that together say which GPU a row is of."""
    warnings: list[str] = field(default_factory=list)

    @property
    def columns(self) -> list[Column]:
        return [column for column in (*self.power.values(), self.date, self.time, self.energy, *self.gpu) if column]


_KNOWN = re.compile("|".join((*_POWER, *_TIME, *_GPU, *_ENERGY, _ONE_OF_SEVERAL)))


def is_known(cell: str) -> bool:
    words, unit = column_name(cell)
    return bool(_KNOWN.fullmatch(words)) or unit in WATTS


def _matching(table: Delimited, patterns: tuple[str, ...], among: list[int]) -> list[int]:
    """The columns that match the first pattern that any does."""
    names = {i: column_name(table.names[i])[0] for i in among}
    for pattern in map(re.compile, patterns):
        if found := [i for i, name in names.items() if pattern.fullmatch(name)]:
            return found
    return []


def _has_numbers(table: Delimited, index: int) -> bool:
    return any(quantity(cell, table.decimal_comma)[0] is not None for cell in table.examples(index))


def has_stamps(table: Delimited, index: int) -> bool:
    return any(map(is_timestamp, table.examples(index)))


def _power_columns(table: Delimited, known: Format, warnings: list[str]) -> list[int]:
    everything = list(range(len(table.names)))
    named = [i for i in everything if re.search(r"pow|pwr|watt|ppt|draw|gpu|dev", table.names[i].lower())]
    named = [i for i in named if table.stated_unit(i) in ("", *WATTS)]
    # Some cards give [N/A] for power.draw and a value for power.draw.instant.
    for among in ([i for i in named if _has_numbers(table, i)], named):
        found = _matching(table, known.power, named if known.name == "wandb" else among)
        if found := found or _matching(table, _POWER, among):
            return found
    in_watts = [i for i in everything if table.stated_unit(i) in WATTS]
    in_watts = [i for i in in_watts if not _NOT_A_DRAW.search(column_name(table.names[i])[0])]
    if known.name == "Grafana":
        return in_watts
    if known.power:
        return []
    if found := _matching(table, (r"gpu(_\d+)?",), in_watts) or _matching(table, (_ONE_OF_SEVERAL,), named):
        in_watts = found
    elif len(in_watts) != 1:
        return []
    if any(not table.stated_unit(i) or not re.match("gpu|$", column_name(table.names[i])[0]) for i in in_watts):
        warnings.append(
            f"{listed(table.names[i] for i in in_watts)}: taken as GPU power. If that is wrong, see --column."
        )
    return in_watts


def _from_header(table: Delimited, known: Format, mapping: Mapping) -> Layout:
    layout, everything = Layout(), list(range(len(table.names)))
    if "power_w" not in mapping.choices:
        layout.power = _labelled(
            [table.column("power_w", i, WATTS) for i in _power_columns(table, known, layout.warnings)]
        )
    times = _matching(table, (*_TIME, "runtime") if known.name == "wandb" else _TIME, everything)
    times = times or [i for i in everything[:3] if column_name(table.names[i]) in (("", "s"), ("", "ms"), ("", "us"))]
    if not times or not (has_stamps(table, times[0]) or _has_numbers(table, times[0])):
        times = [i for i in everything if has_stamps(table, i)] or times
    if not times and (quantity(table.names[0])[0] or 0) > SINCE_1970_S[0]:
        times = [0]  # A script put the time before every line, the header too.
    if times:
        layout.time = table.column("time_s", times[0], SECONDS)
    if (
        (dates := _matching(table, ("date",), everything))
        and dates[:1] != times[:1]
        and not has_stamps(table, dates[0])
    ):
        layout.date = table.column("date", dates[0], {})
    if energies := _matching(table, _ENERGY, everything):
        layout.energy = table.column("energy_j", energies[0], JOULES)
    if len(layout.power) <= 1:
        labels = _matching(table, _GPU, [i for i in everything if _could_name_gpus(table, i)])
        layout.gpu = [table.column("gpu", i, {}) for i in _matching(table, _HOST, everything)[:1] + labels[:1]]
    return layout


def _could_name_gpus(table: Delimited, index: int) -> bool:
    """Not so for a column "gpu" that holds the load, or an "index" that numbers the rows."""
    name, unit = column_name(table.names[index])
    if unit or name not in ("gpu", "index", "idx"):
        return not unit
    labels = [cells[index] for cells in table.sample(64) if index < len(cells)]
    if not labels or not all(quantity(label)[0] is not None for label in labels):
        return True
    if any(not re.fullmatch(r"[0-5]?[0-9](\.0)?|6[0-3]", label) for label in labels):
        return False
    different = len(set(labels))
    counts_rows = different == len(labels) > 16
    looks_like_load = name == "gpu" and max(map(float, labels)) >= 16 and 4 * different > len(labels)
    return not counts_rows and not looks_like_load


def _labelled(columns: list[Column]) -> dict[str, Column]:
    """By the GPU's number where the names hold one, else by name, else by position."""
    if len(columns) == 1:
        return {"": columns[0]}
    numbers = [re.findall(r"(?:gpu|device|power|pwr)\D{0,9}?(\d+)", column.name.lower()) for column in columns]
    for labels in ([found[-1] for found in numbers if found], [column.name for column in columns]):
        if len(set(labels)) == len(columns) and not all(column.name.isdigit() for column in columns):
            return dict(zip(labels, columns, strict=True))
    return {str(position): column for position, column in enumerate(columns)}


def _from_values(table: Delimited, mapping: Mapping) -> Layout:
    """Without a header, only what the values make plain."""
    layout, texts = Layout(), list(zip(*table.sample(), strict=True))
    values = [[v for cell in cells if (v := quantity(cell, table.decimal_comma)[0]) is not None] for cells in texts]
    filled = [i for i, cells in enumerate(texts) if any(cells)]

    def rises(i: int) -> bool:
        return len(values[i]) > 1 and all(a < b for a, b in pairwise(values[i]))

    def cycles(i: int) -> bool:
        count = len(set(values[i]))
        return 1 < count <= len(values[i]) / 2 and all(v == (values[i][0] + n) % count for n, v in enumerate(values[i]))

    # The nvml-power sampler writes seconds, nanoseconds, elapsed ms and watts.
    if len(filled) == 4 and all(values[:4]) and all(v.is_integer() for v in values[0] + values[1]) and rises(2):
        time = Column("time_s", 2, "3", "ms", UnitSource.FORMAT)
        return Layout({"": Column("power_w", 3, "4", "W", UnitSource.FORMAT)}, time)
    stamped = [i for i in filled if has_stamps(table, i)]
    since_1970 = bool(filled and values[0] and values[0][0] > 1e9)
    if stamped or (len(filled) > 1 and (rises(0) or since_1970)):
        layout.time = table.column("time_s", stamped[0] if stamped else 0, SECONDS)
    if stamped and stamped[0] and days_since_1970(texts[stamped[0] - 1][0]):
        layout.date = table.column("date", stamped[0] - 1, {})
    uuids = [i for i in filled if texts[i][0].startswith("GPU-")]
    layout.gpu = [table.column("gpu", i, {}) for i in filled if cycles(i) or i in uuids][:1]
    rest = [i for i in filled if values[i] and i not in [column.index for column in layout.columns]]
    marked = [i for i in rest if table.stated_unit(i) in WATTS]
    bare = [i for i in rest if not table.stated_unit(i)]
    fractional = [i for i in bare if any(re.search(r"\d[.,]\d", cell) for cell in texts[i])]
    only_watts = len(bare) + len(layout.columns) == len(filled) and all(min(values[i]) > 3 for i in bare)
    if only_watts and len(fractional) in (0, len(bare)) and (len(bare) == 1 or not stamped):
        found = bare
    else:
        found = marked or fractional
        found = [i for i in found if len(set(values[i])) > 1] or found  # A power limit stands still.
        if len(found) > 1 and "power_w" not in mapping.choices:
            raise InputError(
                f"{table.path} has no header, and columns {', '.join(str(i + 1) for i in found)} could each be the "
                f"power. Name one, as in `--column power_w={found[0] + 1}`."
            )
    if found and "power_w" not in mapping.choices:
        layout.power = _labelled([table.column("power_w", i, WATTS) for i in found])
        if not marked and len(rest) > 1:
            which = ", ".join(str(i + 1) for i in found)
            layout.warnings.append(f"There is no header, and GPU power is taken from column {which}. See --column.")
    return layout


def _apply(mapping: Mapping, table: Delimited, layout: Layout) -> None:
    for role, choices in mapping.choices.items():
        columns = [table.chosen(role, choice, ROLES[role]) for choice in choices]
        if role == "power_w":
            layout.power = _labelled(columns)
        elif role == "gpu":
            layout.gpu = columns
        elif len(columns) > 1:
            raise InputError(f"--column: {role} is given twice. Keep one.")
        elif role == "time_s":
            layout.time = next(iter(columns), None)
        elif role == "date":
            layout.date = next(iter(columns), None)
        else:
            layout.energy = next(iter(columns), None)
    powers = [column.index for column in layout.power.values()]
    layout.gpu = [column for column in layout.gpu if column.index not in powers]
    if layout.time and layout.time.index in powers:
        layout.time = None
    if len(powers) > 1 and "energy_j" not in mapping.choices:
        layout.energy = None  # One counter cannot belong to each of them.


def find_layout(table: Delimited, known: Format, mapping: Mapping, has_period: bool) -> Layout:
    layout = _from_header(table, known, mapping) if table.header else _from_values(table, mapping)
    _apply(mapping, table, layout)
    _settle_units(table, known, layout)
    said_to_be_samples = has_period or "time_s" in mapping.choices
    if known is OTHER and table.header and not said_to_be_samples and rows_are_runs(table, layout.time, layout.gpu):
        raise InputError(
            f"The rows of {table.path} look like whole runs, not like samples of one trace. Store them with "
            "`sweepctl import`. If they are samples, name their time with `--column time_s=NAME`, or give --period."
        )
    if not layout.power:
        raise _no_power(table, known)
    if table.header and table.sample(1) and "power_w" not in mapping.choices:
        named = max(i + 1 for i, name in enumerate(table.header) if name)
        if named > table.width or any(any(cells[len(table.names) :]) for cells in table.sample(3)):
            raise InputError(
                f"{table.path}: the header has {named} names and the rows have {table.width} cells, so they cannot be "
                "matched. Mend the header, or give the power's place in the rows, as in `--column power_w=2`."
            )
    return layout


def _settle_units(table: Delimited, known: Format, layout: Layout) -> None:
    """Fill in the units that the format implies. Dates and times of day have none."""
    implied = [(column, known.power_unit) for column in layout.power.values()]
    for column, unit in [*implied, (layout.energy, known.energy_unit), (layout.time, known.time_unit)]:
        if column and unit and column.unit_from == UnitSource.ASSUMED:
            column.unit, column.unit_from = unit, UnitSource.FORMAT
    if layout.time and has_stamps(table, layout.time.index):
        layout.time.unit, layout.time.unit_from = "", None
        return
    layout.date = None
    if layout.time and not _has_numbers(table, layout.time.index):
        example = next(iter(table.examples(layout.time.index)), "")
        layout.warnings.append(f"{layout.time.name!r} holds no times that can be read, but {example[:40]!r}.")
        layout.time = None


def _no_power(table: Delimited, known: Format) -> InputError:
    likely = [name for i, name in enumerate(table.names) if _is_likely_power(table, i)]
    likely.sort(key=lambda name: "gpu" not in name.lower())
    sentences = [f"{table.path} has no power column that is plainly the GPU's."]
    if table.header and not likely:
        sentences.append(f"Its columns are {listed(table.names)}.")
    sentences.append(ask_for("power_w", likely))
    if not likely and (known is OTHER or known.name.startswith("nvidia")):
        sentences.append(SMI_ADVICE)
    return InputError(" ".join(sentences))


def _is_likely_power(table: Delimited, index: int) -> bool:
    name, unit = column_name(table.names[index])[0], table.stated_unit(index)
    looks_so = unit in WATTS or (not unit and bool(re.search("pow|pwr|watt|draw", name)))
    return looks_so and not _NOT_A_DRAW.search(name)

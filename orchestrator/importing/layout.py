"""Which columns of a power log hold what."""

import re
from dataclasses import dataclass, field
from itertools import pairwise

from orchestrator.errors import InputError
from orchestrator.importing.sheet import Sheet, column_name
from orchestrator.importing.timestamps import is_timestamp

_POWER = (
    "power_draw",
    "power_draw_instant",
    "power_draw_average",
    "power",
    "pwr",
    "power_instant",
    "power_usage",
    "gpu_power",
    "power_average",
    "dcgm_fi_dev_power_usage",
    "gpu_power_draw",
    "board_power",
)
_TIME = ("timestamp", "time_stamp", "datetime", "date_time", "time", "t", "elapsed", "elapsed_time", "ts", "date")
_GPU = ("index", "gpu", "entity", "gpu_index", "gpu_id", "idx", "uuid", "gpu_uuid", "pci_bus_id", "device")
_ENERGY = ("totec", "energy", "total_energy_consumption", "total_energy")
_PER_GPU = re.compile(r"(?:(?:gpu|power|pwr|draw|device)_)+\d+(?:_power|_pwr|_draw)*")


@dataclass
class Layout:
    power: dict[str, int]
    """Columns by GPU label; the one label is empty when rows say which GPU they are of."""
    time: int | None = None
    date: int | None = None
    gpu: int | None = None
    energy: int | None = None
    units: dict[int, str] = field(default_factory=dict)


def header_score(cells: list[str]) -> int:
    names = [column_name(cell) for cell in cells]
    known = (*_POWER, *_TIME, *_GPU, *_ENERGY, "name", "temperature_gpu", "utilization_gpu", "clocks_sm")
    numbers = sum(bool(re.match(r"[\d.+-]", cell)) for cell in cells)
    score = sum(name in known or bool(_PER_GPU.fullmatch(name)) or (not name and bool(unit)) for name, unit in names)
    return 0 if numbers > len(cells) / 3 else score + 3 * any(name in _POWER for name, _ in names)


def _chosen(sheet: Sheet, wanted: str) -> int:
    names = [column_name(cell) for cell in sheet.header or ()]
    if wanted.isdigit() and 0 < int(wanted) <= sheet.width:
        return int(wanted) - 1
    for index, (name, _) in enumerate(names):
        if name == column_name(wanted)[0]:
            return index
    raise InputError(
        f"--power-column: {sheet.path} has no column {wanted!r}. Give a name, or a number from 1 to {sheet.width}."
    )


def _from_header(sheet: Sheet, header: list[str]) -> Layout:
    names, units = zip(*map(column_name, header), strict=True)

    def first(choices: tuple[str, ...]) -> int | None:
        return next((names.index(name) for name in choices if name in names), None)

    layout = Layout({}, first(_TIME), first(("date",)), first(_GPU), first(_ENERGY), dict(enumerate(units)))
    if layout.time is None:
        layout.time = next((i for i, name in enumerate(names) if not name and units[i] in ("s", "ms", "us")), None)
    if layout.date == layout.time:
        layout.date = None
    if "entity" in names and layout.energy is not None:
        layout.units[layout.energy] = "mj"
    if "entity" in names or "gtemp" in names:  # dmon writes its units on a line of their own
        layout.units |= {i: "w" for i, name in enumerate(names) if name in _POWER}
    each = {re.findall(r"\d+", name)[0]: i for i, name in enumerate(names) if _PER_GPU.fullmatch(name)}
    in_watts = [i for i, name in enumerate(names) if units[i] in ("w", "mw") and not re.search("lim|cap|cpu", name)]
    single = first(_POWER) if first(_POWER) is not None else in_watts[0] if len(in_watts) == 1 else None
    layout.power = each or ({} if single is None else {"": single})
    if layout.gpu is not None and layout.gpu < sheet.width:
        labels = [cells[layout.gpu] for _, cells in sheet.sample if len(cells) > layout.gpu]
        if names[layout.gpu] in ("index", "idx") and len(set(labels)) == len(labels) > 16:
            layout.gpu = None  # a row number
    return layout


def _from_values(sheet: Sheet) -> Layout:
    rows = [cells for _, cells in sheet.sample if len(cells) == sheet.width]
    rows = [cells for cells in rows if any(sheet.quantity(cell)[0] is not None for cell in cells)]
    columns = list(zip(*rows, strict=True))
    while columns and not any(columns[-1]):  # a separator at the end of each line
        columns.pop()
    numbers = [[value for cell in column if (value := sheet.quantity(cell)[0]) is not None] for column in columns]
    layout = Layout({}, next((i for i, column in enumerate(columns) if is_timestamp(column[-1])), None))

    def rises(values: list[float]) -> bool:
        return len(values) > 1 and all(a < b for a, b in pairwise(values))

    four_numbers = len(columns) == 4 and all(numbers)
    if four_numbers and all(value.is_integer() for value in numbers[0] + numbers[1]) and rises(numbers[2]):
        return Layout({"": 3}, time=2, units={2: "ms", 3: "w"})  # seconds, nanoseconds, elapsed ms, watts
    if layout.time is None and len(columns) > 1 and rises(numbers[0]):
        layout.time = 0
    for i, values in enumerate(numbers):
        count = len(set(values))
        if 1 < count <= len(values) / 2 and values == [float((values[0] + n) % count) for n in range(len(values))]:
            layout.gpu = i
    rest = [i for i, values in enumerate(numbers) if values and i not in (layout.time, layout.gpu)]
    marked = [i for i in rest if any(sheet.quantity(cell)[1] in ("w", "mw") for cell in columns[i])]
    fractional = [i for i in rest if any(re.search(r"\d[.,]\d", cell) for cell in columns[i])]
    plausible = all(min(numbers[i]) > 3 for i in rest) and len(fractional) in (0, len(rest))
    alike = len(rest) + (layout.time is not None) == len(columns) and plausible
    if alike and (len(rest) == 1 or layout.time is None or not is_timestamp(columns[layout.time][-1])):
        layout.power = {str(n) if len(rest) > 1 else "": i for n, i in enumerate(rest)}
        return layout
    candidates = marked or fractional or rest
    moving = [i for i in candidates if len(set(numbers[i])) > 1] or candidates  # a power limit stands still
    if len(moving) > 1 and not marked:
        raise InputError(
            f"{sheet.path} has no header, and columns {', '.join(str(i + 1) for i in moving)} could each be the "
            "power. Name one with --power-column."
        )
    layout.power = {"": moving[0]} if (marked or fractional or len(rest) == 1 and min(numbers[rest[0]]) > 3) else {}
    return layout


def find_layout(sheet: Sheet, power_column: str | None) -> Layout:
    try:
        layout = _from_header(sheet, sheet.header) if sheet.header else _from_values(sheet)
    except InputError:
        if not power_column:
            raise
        layout = Layout({}, next((i for i, cell in enumerate(sheet.sample[-1][1]) if is_timestamp(cell)), None))
    if power_column:
        layout.power = {"": _chosen(sheet, power_column)}
    if not layout.power:
        columns = f" Its columns are: {', '.join(sheet.header[:20])[:300]}." if sheet.header else ""
        raise InputError(
            f"{sheet.path} has no power column.{columns} Log power.draw with nvidia-smi, or name the column with "
            "--power-column."
        )
    return layout

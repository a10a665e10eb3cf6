"""Reading another tool's power log, and checking its sense before any number is given."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from orchestrator.errors import InputError
from orchestrator.importing import formats, timeline
from orchestrator.importing.columns import JOULES, SECONDS, WATTS, Column, Mapping, UnitSource
from orchestrator.importing.delimited import Delimited
from orchestrator.importing.formats import Format
from orchestrator.importing.layout import ROLES, GpuRows, Layout, collect, find_layout, is_known, require_power
from orchestrator.importing.rows import LeftOut
from orchestrator.importing.series import PowerSeries
from orchestrator.importing.source import Progress, no_progress, text_blocks
from orchestrator.importing.timeline import SINCE_1970_S, evenly_spaced

_SETTING = "clock|freq|cap$|limit|^graphics$|^core_?f$"
_DURATION = "duration|^(run|exec|execution|total|train|training)_?time|time_per_"
_OF_A_RUN = "score|^trial|^workload|^benchmark|^app|^kernel"
SHORTEST_TRACE = 20
"""A trace's observed clock may change with every row too."""
_WORK = "(model|workload|benchmark|app|application)(_name)?"
PLAUSIBLE_W = (1, 2500)
"""From an idle laptop GPU to a module with its CPU."""
SMALLEST_SENTINEL = 65535
COUNTER_TOLERANCE = 0.15
NO_TIMES = "The log has no usable timestamps. Give the sampling period with --period, or add `--column time_s=NAME`."


def rows_are_runs(table: Delimited, time: Column | None, gpu: list[Column]) -> bool:
    sample = table.sample()

    def named(pattern: str) -> list[int]:
        return table.named([f".*({pattern}).*"])

    def values(index: int) -> np.ndarray:
        """A column's first numbers, for the first GPU alone."""
        rows = [row for row in sample if len(row) > max([index, *(column.index for column in gpu)])]
        own = [row for row in rows if all(row[column.index] == rows[0][column.index] for column in gpu)]
        return np.array(list(table.numbers_in(row[index] for row in own)))

    def mostly_changes(index: int) -> bool:
        return len(values(index)) > 1 and bool(np.mean(np.diff(values(index)) != 0) > 0.7)

    if time is None:
        is_short = len(sample) < SHORTEST_TRACE
        return bool(named(_DURATION) or named(_OF_A_RUN) or (is_short and any(map(mostly_changes, named(_SETTING)))))
    times = values(time.index) if time.unit else np.empty(0)
    if len(times) < 2 or times[0] > SINCE_1970_S[0]:
        # Runs have a date too. But their durations rise and fall, where a trace's could only be the time elapsed.
        if named("energy|mean|avg|average") and any((np.diff(values(i)) < 0).any() for i in named(_DURATION)):
            return True
        return any(
            len({row[i] for row in sample if i < len(row)}) > max(0.7 * len(sample), 2) for i in table.named([_WORK])
        )
    # A trace's times rise, or are shuffled ticks from near 0; and its setting does not change with every row.
    steps = np.diff(times)
    unordered = np.mean(steps < 0) > 0.2 and (steps > 0).any()
    ticks = times.min() < np.ptp(times) and evenly_spaced(np.diff(np.unique(times)), tolerance=0.1)
    if unordered and (named(_OF_A_RUN) or not ticks):
        return True
    swept = any(map(mostly_changes, named(_SETTING)))
    ticking = len(steps) > 3 and evenly_spaced(np.abs(steps[steps != 0]))
    return swept and (not ticking or bool(named(_OF_A_RUN) and not evenly_spaced(steps)))


@dataclass(frozen=True)
class LogOptions:
    period_s: float | None = None
    """The time between samples. It overrides timestamps."""
    power_unit: str | None = None
    mapping: Mapping = field(default_factory=dict)
    sheet: str | None = None


@dataclass
class Log:
    format: str
    columns: list[Column]
    series: list[PowerSeries]
    warnings: list[str]


def read_log(path: Path, options: LogOptions | None = None, progress: Progress = no_progress) -> Log:
    options = options or LogOptions()
    top, blocks, added_lines = text_blocks(path, progress, options.sheet)
    first = top
    formats.refuse_unread(path, top)
    if formats.REPORT_MARK in top:
        blocks = formats.report_as_csv(itertools.chain([top], blocks))
        first = next(blocks)
    table = Delimited(path, first, ROLES, is_known, added_lines)
    known = formats.recognise(top, table)
    left_out, warnings = LeftOut(), list[str]()
    layout = find_layout(table, known, options.mapping, warnings)
    said_to_be_samples = options.period_s or "time_s" in options.mapping
    if known is formats.OTHER and not said_to_be_samples and rows_are_runs(table, layout.time, layout.gpu):
        raise InputError(
            f"The rows of {path} look like whole runs, not like samples of one trace. Store them with "
            "`sweepctl import`. If they are samples, name their time with `--column time_s=NAME`, or give --period."
        )
    require_power(table, known, layout)
    if options.power_unit:
        for column in layout.power:
            column.unit, column.unit_from = options.power_unit, UnitSource.GIVEN

    found = collect(table, itertools.chain([first], blocks), layout, left_out)
    warnings += left_out.warnings()
    if not found:
        causes = " ".join(left_out.warnings()) or "It has no rows."
        raise InputError(f"{path} has a power column but no power reading in it. {causes}")
    _settle_power_unit(path, found, layout.power, warnings)
    if layout.time and layout.time.unit_from in (UnitSource.ASSUMED, UnitSource.FORMAT) and not options.period_s:
        _settle_time_unit(found, layout.time, warnings)
    if options.mapping.get("gpu") != [] and len(layout.power) == 1 and not known.one_row_a_sample:
        found = [one for together in found for one in _separate_gpus(together, known, layout, warnings)]
    series = [one for readings in found if (one := _series(readings, layout, options, warnings))]
    series.sort(key=lambda one: (len(one.gpu), one.gpu))
    if options.period_s or all(one.t_s is None for one in series):
        layout.date = layout.time = None
    if all(one.counter_j is None for one in series):
        layout.energy = None
    return Log(known.name, layout.columns, series, list(dict.fromkeys(warnings)))


def _settle_power_unit(path: Path, found: list[GpuRows], columns: list[Column], warnings: list[str]) -> None:
    usual_w = max(timeline.typical(one.power_w, above=0) for one in found)
    lowest_w, highest_w = PLAUSIBLE_W
    if columns[0].assumed and highest_w < usual_w <= 1000 * highest_w:
        warnings.append(f"The power has no unit, and at {usual_w:g} it is read as milliwatts (see --unit).")
        for column in columns:
            column.unit, column.unit_from = "mW", UnitSource.VALUES
        for one in found:
            one.power_w *= WATTS["mW"]
        usual_w *= WATTS["mW"]
    if not lowest_w <= usual_w <= highest_w:
        doubt = f"{usual_w:g} W, read from {columns[0].name!r} in {columns[0].unit}, is not one GPU's power"
        if columns[0].unit_from != UnitSource.GIVEN:
            raise InputError(f"{path}: {doubt}. Give the unit with --unit, or another column with --column.")
        warnings.append(f"The units are doubtful: {doubt}.")
    # A failed reading can come out as the largest number that its field holds.
    ceiling_w = max(highest_w, 4 * usual_w)
    for one in found:
        if (absurd := one.power_w > ceiling_w).any():
            if columns[0].assumed and np.count_nonzero(one.power_w[absurd] < SMALLEST_SENTINEL) > 1:
                raise InputError(
                    f"{path}: {columns[0].name!r} has no unit and reaches {np.min(one.power_w[absurd]):g}, which is "
                    "too much for watts. If it is in milliwatts, add --unit mW. With --unit W such rows are left out."
                )
            warnings.append(f"GPU {one.gpu}: rows left out as their power is over {ceiling_w:g} W: {absurd.sum()}.")
            one.power_w[absurd] = np.nan


def _settle_time_unit(found: list[GpuRows], time: Column, warnings: list[str]) -> None:
    """Numbers whose unit the file does not state are seconds, unless their size says otherwise."""
    times = [one.t_s for one in found if one.t_s is not None]
    head = max(times, key=len)[: timeline.EXAMINED_SAMPLES]
    steps = np.abs(np.diff(head))
    step = timeline.typical(steps[steps > 0]) if steps.any() else 1.0
    earliest_s, latest_s = timeline.SINCE_1970_S
    units = [unit for unit in ("s", "ms", "us", "ns") if earliest_s < head[0] * SECONDS[unit] < latest_s]
    if units and 1e-5 < step * SECONDS[units[0]] <= 3600:
        time.unit, time.unit_from = units[0], UnitSource.VALUES
        for t_s in times:
            t_s *= SECONDS[time.unit]
    elif time.assumed and not 2e-4 < step < 100:
        # A spreadsheet's times count days.
        unit = next((unit for unit in ("d", "ms", "us") if step * SECONDS[unit] < 20), "ns")
        warnings.append(f"The time has no unit, and steps of {step:g} are hardly seconds. Add one: {time.flag(unit)}.")
        for one in found:
            one.t_s = None
    elif time.assumed and step >= 10:
        warnings.append(f"The time has no unit and is read as seconds. If it is not, add {time.flag('ms')}.")


def _separate_gpus(together: GpuRows, known: Format, layout: Layout, warnings: list[str]) -> list[GpuRows]:
    """Rows that no column tells apart can still be those of several GPUs, which are logged in turn."""
    t_s = together.t_s
    by_time = None if t_s is None else timeline.turns_by_time(t_s)
    if layout.gpu and not by_time:
        return [together]
    by_power = timeline.turns_by_power(together.power_w)
    if t_s is not None and by_time:
        count, tick_sizes = by_time
        head_s = t_s[: timeline.EXAMINED_SAMPLES]
        # Whole seconds also repeat when one GPU is logged several times a second.
        coarse = np.array_equal(head_s, head_s.round())
        if (layout.gpu and not by_power) or (coarse and timeline.is_one_curve(together.power_w, count)):
            warnings.append(f"Each time comes {count} times. The power looks like one GPU's, and is read so.")
            return [together]
        places = timeline.places_in_turn(count, tick_sizes)
    elif by_power and known.name.startswith("nvidia-smi"):
        count, places = by_power, np.arange(len(together.power_w)) % by_power
    else:
        if by_power:
            warnings.append(
                f"The power repeats every {by_power} rows, as if of several GPUs, but is read as one GPU's. "
                "If a column tells them apart, add `--column gpu=NAME`."
            )
        return [together]
    parts = [
        together.take(places == place, f"{together.gpu}#{place}" if layout.gpu else str(place))
        for place in range(count)
    ]
    parts = [part for part in parts if (part.power_w > 0).any()]
    if layout.gpu and len(parts) == 1:  # Of a GPU's partitions, only the first reports its power.
        return [together]
    warnings.append(
        f"No column tells the GPUs apart, but rows come in turns of {count}: read as {count} GPUs. "
        "If it is one GPU, add `--column gpu=`."
    )
    if unplaced := np.count_nonzero(places < 0):
        warnings.append(f"Rows left out because their turn lacks a row, so that their GPU is unknown: {unplaced}.")
    return parts


def _series(readings: GpuRows, layout: Layout, options: LogOptions, warnings: list[str]) -> PowerSeries | None:
    if options.period_s:  # A row without a reading still took its time.
        readings.t_s = np.arange(len(readings.power_w)) * options.period_s
    usable = readings.power_w > 0
    if not usable.any():
        return None
    if not usable.all():
        readings = readings.take(usable)
    if readings.t_s is not None and (once := timeline.each_period_once(readings.t_s, readings.power_w)):
        warnings.append(
            f"GPU {readings.gpu}: rows left out because their period is in the log already: {once.left_out}."
            + ("" if once.were_copies else " Their readings differ. If they are another GPU's, split the file.")
        )
        readings = readings.take(once.kept)
    if readings.t_s is not None and (order := timeline.sorting_order(readings.t_s)) is not None:
        readings = readings.take(order)
    series = PowerSeries(readings.gpu, readings.power_w)
    if readings.t_s is not None and not timeline.is_too_coarse(readings.t_s):
        series.t_s, series.breaks = timeline.tidy(readings.t_s, warnings)
    else:
        warnings.append(NO_TIMES)
    if series.stuck:
        warnings.append(f"GPU {series.gpu}: the sensor looks stuck at {series.power_w[0]:g} W. Do not trust this log.")
    if layout.energy and readings.energy_j is not None:
        _add_counter(series, readings.energy_j, layout.energy, warnings)
    return series


def _add_counter(series: PowerSeries, counter: np.ndarray, column: Column, warnings: list[str]) -> None:
    """`counter` is overwritten."""
    counter[1:][counter[1:] == 0] = np.nan  # Tools write 0 for a reading that failed.
    if len(counter) > 2 and counter[0] == 0 and counter[1] > 1000 * (counter[-1] - counter[1]):
        counter[0] = np.nan
    if (unknown := np.isnan(counter)).any():
        if unknown.sum() > len(counter) - 2:
            return
        counter[unknown] = np.interp(np.flatnonzero(unknown), np.flatnonzero(~unknown), counter[~unknown])
    if any((np.diff(counter[period]) < 0).any() for period in series.periods) or counter[-1] == counter[0]:
        warnings.append(f"{column.name!r} is not used: it is frozen, was reset, or is no running total of energy.")
        return
    counter -= counter[0]
    series.counter_j = counter
    sampled_j, counted_j = series.sampled_j, series.counted_j or 0.0
    if column.unit_from in (UnitSource.ASSUMED, UnitSource.VALUES):
        fitting = [unit for unit, size in JOULES.items() if sampled_j and 0.7 < counted_j * size / sampled_j < 1.4]
        if fitting:
            column.unit, column.unit_from = fitting[0], UnitSource.VALUES
            counter *= JOULES[column.unit]
        else:
            warnings.append(f"The energy counter has no unit, so it is not used. Give one, as in {column.flag('mJ')}.")
            series.counter_j = None
    elif sampled_j and abs(counted_j / sampled_j - 1) > COUNTER_TOLERANCE:
        warnings.append(
            f"GPU {series.gpu}: the counter gives {counted_j:.0f} J and the power {sampled_j:.0f} J. "
            "Are the period and the units right?"
        )

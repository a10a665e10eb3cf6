"""Reading another tool's power log, and checking its sense before any number is given."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from orchestrator.errors import InputError
from orchestrator.importing import timeline
from orchestrator.importing.columns import JOULES, SECONDS, WATTS, Column, Mapping, UnitSource
from orchestrator.importing.delimited import Delimited
from orchestrator.importing.formats import Format, recognise
from orchestrator.importing.layout import Layout, find_layout, is_known
from orchestrator.importing.readings import LeftOut, Readings, collect
from orchestrator.importing.series import Series, summarise
from orchestrator.importing.source import Progress, no_progress, text_blocks
from orchestrator.records import Json

PLAUSIBLE_W = (1, 2500)
"""From an idle laptop GPU to a module with its CPU."""
COUNTER_TOLERANCE = 0.15
NO_TIMES = "The log has no usable timestamps, so times are unknown. Give the sampling period with --period."


@dataclass(frozen=True)
class LogOptions:
    period_s: float | None = None
    """The time between samples. It overrides timestamps."""
    power_unit: str | None = None
    mapping: Mapping = field(default_factory=Mapping)


@dataclass
class Log:
    format: str
    columns: list[Column]
    series: list[Series]
    warnings: list[str]


def read_log(path: Path, options: LogOptions | None = None, progress: Progress = no_progress) -> Log:
    options = options or LogOptions()
    blocks = text_blocks(path, progress)
    first = next(blocks, "")
    known = recognise(path, first)
    blocks = itertools.chain([first], blocks)
    table = Delimited(path, known.to_csv(blocks) if known.to_csv else blocks, is_known)
    layout = find_layout(table, known, options.mapping, has_period=options.period_s is not None)
    if options.power_unit:
        for column in layout.power.values():
            column.unit, column.unit_from = options.power_unit, UnitSource.GIVEN

    left_out, warnings = LeftOut(), layout.warnings
    found = [one for one in collect(table, layout, left_out) if (one.power_w > 0).any()]
    warnings += left_out.warnings()
    if not found:
        causes = " ".join(left_out.warnings()) or "Does this GPU report power?"
        raise InputError(f"{path} has a power column but no power reading in it. {causes}")
    _settle_power_unit(path, found, layout, warnings)
    if layout.time and layout.time.unit:
        _settle_time_unit(found, layout.time, options, warnings)
    if options.mapping.choices.get("gpu") != []:
        found = [one for together in found for one in _separate_gpus(together, known, layout, warnings)]
    series = [one for readings in found if (one := _series(readings, layout, options, warnings))]
    series.sort(key=lambda one: (len(one.gpu), one.gpu))
    return Log(known.name, layout.columns, series, list(dict.fromkeys(warnings)))


def describe(series: Series) -> Json:
    """One GPU as `analyze --json` gives it."""
    return summarise(series).to_json()


def _settle_power_unit(path: Path, found: list[Readings], layout: Layout, warnings: list[str]) -> None:
    columns = list(layout.power.values())
    usual_w = max(timeline.typical(one.power_w[one.power_w > 0]) for one in found)
    lowest_w, highest_w = PLAUSIBLE_W
    if columns[0].unit_from == UnitSource.ASSUMED and highest_w < usual_w <= 1000 * highest_w:
        warnings.append(
            f"The power has no unit, and {usual_w:g} is too much for watts: read as milliwatts (see --unit)."
        )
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
            warnings.append(
                f"GPU {one.gpu}: rows left out because their power is over {ceiling_w:g} W: {absurd.sum()}."
            )
            one.power_w[absurd] = np.nan


def _settle_time_unit(found: list[Readings], time: Column, options: LogOptions, warnings: list[str]) -> None:
    """Numbers whose unit the file does not state are seconds, unless their size says otherwise."""
    t = max((one.t_s for one in found if one.t_s is not None), key=len)
    if time.unit_from not in (UnitSource.ASSUMED, UnitSource.FORMAT):
        return
    steps = np.abs(np.diff(t[: timeline.EXAMINED_SAMPLES]))
    step = timeline.typical(steps[steps > 0]) if steps.any() else 1.0
    earliest_s, latest_s = timeline.SINCE_1970_S
    units = [unit for unit in ("s", "ms", "us", "ns") if earliest_s < t[0] * SECONDS[unit] < latest_s]
    if units and 1e-5 < step * SECONDS[units[0]] <= 3600:
        time.unit, time.unit_from = units[0], UnitSource.VALUES
        for one in found:
            if one.t_s is not None:
                one.t_s *= SECONDS[time.unit]
    elif time.unit_from == UnitSource.FORMAT or options.period_s:
        return
    elif not 2e-4 < step < 100:
        # A spreadsheet's times count days.
        likely = "ms" if step > 1 else "d"
        warnings.append(
            f"The time has no unit, and steps of {step:g} are hardly seconds. Add one: {time.flag(likely)}."
        )
        for one in found:
            one.t_s = None
    elif step >= 10:
        warnings.append(f"The time has no unit and is read as seconds. If it is not, add {time.flag('ms')}.")


def _separate_gpus(together: Readings, known: Format, layout: Layout, warnings: list[str]) -> list[Readings]:
    """Rows that no column tells apart can still be those of several GPUs, which are logged in turn."""
    if known.one_row_a_sample or len(layout.power) > 1:
        return [together]
    t_s = together.t_s
    by_time = None if t_s is None else timeline.turns_by_time(t_s)
    if layout.gpu and not by_time:
        return [together]
    by_power = timeline.turns_by_power(together.power_w)
    if t_s is not None and by_time:
        head_s = t_s[: timeline.EXAMINED_SAMPLES]
        # Whole seconds also repeat when one GPU is logged several times a second.
        coarse = np.array_equal(head_s, head_s.round())
        if (layout.gpu and not by_power) or (coarse and timeline.is_one_curve(together.power_w, by_time)):
            warnings.append(f"Each time comes {by_time} times. The power looks like one GPU's, and is read so.")
            return [together]
        count, places = by_time, timeline.places_in_turn(t_s, by_time)
    elif by_power and known.name.startswith("nvidia-smi"):
        count, places = by_power, np.arange(len(together.power_w)) % by_power
    else:
        if by_power:
            warnings.append(
                f"The power repeats every {by_power} rows, as if of several GPUs, but is read as one GPU's. "
                "If a column tells them apart, add `--column gpu=NAME`."
            )
        return [together]
    warnings.append(
        f"No column tells the GPUs apart, but rows come in turns of {count}: read as {count} GPUs. "
        "If it is one GPU, add `--column gpu=`."
    )
    prefix = f"{together.gpu}#" if layout.gpu else ""
    return [together.take(places == place, f"{prefix}{place}") for place in range(count)]


def _series(readings: Readings, layout: Layout, options: LogOptions, warnings: list[str]) -> Series | None:
    if options.period_s:  # A row without a reading still took its time.
        readings.t_s = np.arange(len(readings.power_w)) * options.period_s
    usable = readings.power_w > 0
    if not usable.any():
        return None
    if not usable.all():
        readings = readings.take(usable)
    if readings.t_s is not None and (order := timeline.sorting_order(readings.t_s)) is not None:
        readings = readings.take(order)
    series = Series(readings.gpu, readings.power_w)
    if readings.t_s is not None and np.ptp(readings.t_s) > 1e-6:
        series.t_s, series.breaks = timeline.tidy(readings.t_s, warnings)
    else:
        warnings.append(NO_TIMES)
    if series.stuck:
        warnings.append(f"GPU {series.gpu}: the sensor looks stuck at {series.power_w[0]:g} W. Do not trust this log.")
    if layout.energy and readings.energy_j is not None:
        _add_counter(series, readings.energy_j, layout.energy, warnings)
    return series


def _add_counter(series: Series, counter: np.ndarray, column: Column, warnings: list[str]) -> None:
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
        if not fitting:
            warnings.append(f"The energy counter has no unit, so it is not used. Give one, as in {column.flag('mJ')}.")
            series.counter_j = None
            return
        column.unit, column.unit_from = fitting[0], UnitSource.VALUES
        counter *= JOULES[column.unit]
        counted_j *= JOULES[column.unit]
    if sampled_j and abs(counted_j / sampled_j - 1) > COUNTER_TOLERANCE:
        warnings.append(
            f"GPU {series.gpu}: the counter gives {counted_j:.0f} J and the power {sampled_j:.0f} J. "
            "Are the period and the units right?"
        )

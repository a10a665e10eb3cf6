"""Other tools' power logs: nvidia-smi, dcgmi and plain columns of watts."""

import math
import re
from array import array
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.analysis.phases import find_bursts, variation_pct
from orchestrator.errors import InputError
from orchestrator.importing.layout import Layout, find_layout, header_score
from orchestrator.importing.sheet import Sheet
from orchestrator.importing.timestamps import Timestamps, tidy

SCALES = {
    "w": 1,
    "mw": 1e-3,
    "kw": 1e3,
    "j": 1,
    "mj": 1e-3,
    "kj": 1e3,
    "wh": 3600,
    "s": 1,
    "ms": 1e-3,
    "us": 1e-6,
    "ns": 1e-9,
}
MOST_GPUS = 256
MOST_PLAUSIBLE_W = 2500
STUCK_SAMPLES = 30


@dataclass
class Series:
    """One GPU's samples."""

    gpu: str
    power_w: np.ndarray
    t_s: np.ndarray | None
    counter_j: np.ndarray | None
    """Energy since the first sample."""


@dataclass
class Log:
    series: list[Series]
    warnings: list[str]


def _collect(sheet: Sheet, layout: Layout, warnings: list[str]) -> dict[str, tuple[array, array, array]]:
    """Times, powers and counter values by GPU. Units written in the cells are noted in the layout."""
    found: dict[str, tuple[array, array, array]] = defaultdict(lambda: (array("d"), array("d"), array("d")))
    stamps, skipped, timed = Timestamps(), list[int](), False
    last_used = max(i for i in (*layout.power.values(), layout.time, layout.gpu, layout.energy) if i is not None)

    def number(cells: list[str], column: int | None) -> float:
        value, unit = sheet.quantity(cells[column]) if column is not None else (None, "")
        if value is None or column is None:
            return math.nan
        if unit not in SCALES:
            return value
        if layout.units.get(column) not in SCALES:
            layout.units[column] = unit
        return value * SCALES[unit] / SCALES[layout.units[column]]

    for line, cells in sheet.rows():
        if len(cells) <= last_used or (sheet.delimiter == " " and len(cells) < sheet.width):
            skipped += [line] * (len(skipped) < 1000 and any(sheet.quantity(cell)[0] is not None for cell in cells))
            continue
        t_s = None
        if layout.time is not None:
            t_s = stamps.seconds(
                cells[layout.time] if layout.date is None else f"{cells[layout.date]} {cells[layout.time]}"
            )
            if t_s is None:
                t_s = number(cells, layout.time)
            else:
                layout.units[layout.time], timed = "s", True
            timed = timed or not math.isnan(t_s)
        for label, column in layout.power.items():
            power_w = number(cells, column)
            if 0 < power_w < 1e12 and not (timed and t_s is not None and math.isnan(t_s)):
                gpu = label or (re.sub(r"^gpu ", "", cells[layout.gpu], flags=re.I) if layout.gpu is not None else "0")
                for values, value in zip(found[gpu], (t_s, power_w, number(cells, layout.energy)), strict=True):
                    values.append(math.nan if value is None else value)
            elif found and len(skipped) < 1000 and not header_score(cells) and cells[column] != "W":
                skipped.append(line)
        if len(found) > MOST_GPUS:
            raise InputError(
                f"{sheet.path} names over {MOST_GPUS} GPUs. Is column {(layout.gpu or 0) + 1} a GPU's index?"
            )
    if skipped:
        count = f"{len(skipped)}{' or more' * (len(skipped) >= 1000)}"
        warnings.append(f"Rows without a usable power reading were left out: {count}, the first on line {skipped[0]}.")
    return found


def _power_scale(values: np.ndarray, unit: str, warnings: list[str]) -> float:
    middle = float(np.median(values))
    scale = SCALES.get(unit, 1.0)
    if not unit and middle > MOST_PLAUSIBLE_W:
        scale = 1e-3
        warnings.append(
            f"The power has no unit, and {middle:g} is too much for watts: read as milliwatts (see --unit)."
        )
    if not 1 <= middle * scale <= MOST_PLAUSIBLE_W:
        warnings.append(f"The units are doubtful: {middle * scale:g} W is not a GPU's power. Give them with --unit.")
    return scale


def _time_scale(t: np.ndarray, unit: str, warnings: list[str]) -> float:
    if unit in SCALES:
        return SCALES[unit]
    if t[0] > 1e8:  # since 1970, in seconds or a thousandth part
        return 1000.0 ** -round(math.log(t[0] / 1.7e9, 1000))
    if len(t) > 1 and np.median(np.diff(t)) >= 10:
        warnings.append("The time has no unit and is read as seconds. If it is not, give --period.")
    return 1.0


def _counter(values: np.ndarray, unit: str, estimate_j: float | None, warnings: list[str]) -> np.ndarray | None:
    known = np.flatnonzero(values > 0)
    if len(known) < 2:
        return None
    counter = np.interp(np.arange(len(values)), known, values[known])
    if (np.diff(counter) < 0).any() or counter[-1] == counter[0]:
        warnings.append("The energy counter is frozen or was reset, so it is not used.")
        return None
    counter -= counter[0]
    if unit not in SCALES:
        if not estimate_j:
            warnings.append("The energy counter has no unit, so it is not used. Name it energy_j or energy_mj.")
            return None
        unit = "mj" if counter[-1] > 30 * estimate_j else "j"
    return counter * SCALES[unit]


def integral_j(t_s: np.ndarray, power_w: np.ndarray) -> float | None:
    return float(np.diff(t_s) @ (power_w[1:] + power_w[:-1]) / 2) or None


def read_log(
    path: Path, period_s: float | None = None, power_column: str | None = None, unit: str | None = None
) -> Log:
    sheet = Sheet(path, header_score)
    layout, warnings, series = find_layout(sheet, power_column), list[str](), []
    for gpu, columns in _collect(sheet, layout, warnings).items():
        times, power_w, energies = map(np.frombuffer, columns)
        if 0 < (untimed := int(np.isnan(times).sum())) < len(times):  # they came before the first readable time
            warnings.append(f"GPU {gpu}: rows without a usable time were left out at the start: {untimed}.")
            times, power_w, energies = times[untimed:], power_w[untimed:], energies[untimed:]
        power_w = power_w * _power_scale(
            power_w, unit or layout.units.get(layout.power.get(gpu, layout.power.get("", 0)), ""), warnings
        )
        t_s = None
        if period_s:
            t_s = np.arange(len(power_w)) * period_s
        elif not np.isnan(times).any() and np.ptp(times) > 0:
            t_s, order = tidy(times * _time_scale(times, layout.units.get(layout.time or 0, ""), warnings), warnings)
            power_w, energies = power_w[order], energies[order]
        else:
            warnings.append(
                "The log has no usable timestamps, so times are unknown. Give the sampling period with --period."
            )
        if len(power_w) >= STUCK_SAMPLES and np.ptp(power_w) == 0:
            warnings.append(f"GPU {gpu}: the sensor looks stuck at {power_w[0]:g} W. Do not trust these figures.")
        estimate_j = None if t_s is None else integral_j(t_s, power_w)
        counter_j = _counter(energies, layout.units.get(layout.energy or 0, ""), estimate_j, warnings)
        if counter_j is not None and estimate_j and not 0.85 < counter_j[-1] / estimate_j < 1.15:
            warnings.append(
                f"GPU {gpu}: the counter gives {counter_j[-1]:.0f} J and the power {estimate_j:.0f} J. "
                "Is the period right?"
            )
        series.append(Series(gpu, power_w, t_s, counter_j))
    if not series:
        raise InputError(f"{path} has a power column but no power reading in it. Does this GPU report power?")
    return Log(sorted(series, key=lambda one: (len(one.gpu), one.gpu)), list(dict.fromkeys(warnings)))


def describe(series: Series, threshold_w: float | None = None) -> dict[str, Any]:
    """What can be known of one GPU. Without times, that is power, and energy if a counter was logged."""
    t_s, power_w, counter_j = series.t_s, series.power_w, series.counter_j
    ticks = np.arange(len(power_w), dtype=float) if t_s is None else t_s
    bursts = find_bursts(ticks, power_w, threshold_w)
    active = [asdict(burst) for burst in bursts]
    for burst in active if t_s is None else ():
        ends_j = None if counter_j is None else np.interp((burst["start_s"], burst["end_s"]), ticks, counter_j)
        burst |= dict.fromkeys(("start_s", "stable_start_s", "stable_end_s", "end_s"))
        burst["energy_j"] = None if ends_j is None else float(ends_j[1] - ends_j[0]) or None
    sampled_j = None if t_s is None else integral_j(t_s, power_w)
    durations_s = [] if t_s is None else [burst.end_s - burst.start_s for burst in bursts]
    return {
        "gpu": series.gpu,
        "samples": len(power_w),
        "mean_power_w": float(power_w.mean()),
        "max_power_w": float(power_w.max()),
        "duration_s": None if t_s is None else float(t_s[-1]),
        "energy_j": sampled_j if counter_j is None else float(counter_j[-1]),
        "energy_source": "counter" if counter_j is not None else "samples" if sampled_j else None,
        "active_time_s": None if t_s is None else sum(durations_s),
        "active": active,
        "variation_pct": {
            "stable_power": variation_pct([burst.stable_power_w for burst in bursts]),
            "time": variation_pct(durations_s),
            "energy": variation_pct([burst["energy_j"] for burst in active if burst["energy_j"]]),
        },
    }

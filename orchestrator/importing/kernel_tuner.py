"""Kernel Tuner's cache: one entry for each configuration that it measured."""

import json
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.importing.columns import Column, UnitSource
from orchestrator.importing.recorded import Imported, Recorded
from orchestrator.knobs import GRAPHICS_CLOCK, MEMORY_CLOCK, POWER_LIMIT
from orchestrator.records import RESERVED_NAMES, Json, Run, Setting
from orchestrator.units import finite

_KNOBS = {"nvml_gr_clock": GRAPHICS_CLOCK, "nvml_mem_clock": MEMORY_CLOCK, "nvml_pwr_limit": POWER_LIMIT}
_OBSERVERS = ("nvml", "ps", "pmt")
_NOT_PARAMETERS = ("time", "times", "timestamp")
FAILED_MS = 1e19
"""Older versions write 1e20 as the time of a configuration that failed."""


def is_cache(text: str) -> bool:
    return '"tune_params":' in text or '"tune_params_keys":' in text


def _document(path: Path, text: str) -> Json:
    text = text.rstrip()
    try:
        # The file is left open, after a comma, while tuning goes on or if it was interrupted.
        document: Json = json.loads(text[:-1] + "}}" if text.endswith(",") else text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} looks like a Kernel Tuner cache, but is not valid JSON: {error}.") from None
    if not isinstance(document.get("cache"), dict) or not isinstance(document.get("tune_params"), dict):
        raise InputError(f"{path} looks like a Kernel Tuner cache, but lacks its 'cache' or its 'tune_params'.")
    return document


def _positive(entry: Json, key: str | None) -> float | None:
    value = finite(entry.get(key)) if key else None
    return value if value and 0 < value < FAILED_MS else None


def read_cache(path: Path, text: str) -> Imported:
    document = _document(path, text)
    entries = [entry for entry in document["cache"].values() if isinstance(entry, dict)]
    keys = {key for entry in entries for key in entry}
    knobs = {key: knob for key, knob in _KNOBS.items() if key in keys}
    power, energy = (
        next((f"{o}_{kind}" for o in _OBSERVERS if f"{o}_{kind}" in keys), None) for kind in ("power", "energy")
    )
    if not knobs or not (power or energy):
        raise InputError(
            f"{path} is a Kernel Tuner cache without a setting or without power. Tune one of {', '.join(_KNOBS)}, "
            "and observe nvml_power or nvml_energy."
        )
    params = [key for key in document["tune_params"] if key not in (*_KNOBS, *RESERVED_NAMES)]
    recorded = Recorded(str(document.get("device_name") or ""), str(document.get("kernel_name") or path.stem))
    for position, entry in enumerate(entries, 1):
        time_ms = _positive(entry, "time")
        if time_ms is None:
            continue
        run = Run(energy_source="imported", executions=1, id=position, time_s=time_ms / 1000)
        run.power_w, run.energy_j = _positive(entry, power), _positive(entry, energy)
        values = {knob: value for key, knob in knobs.items() if (value := _positive(entry, key)) and value < 1e6}
        run.setting = Setting.of({knob.name: round(v) if knob.unit == "MHz" else v for knob, v in values.items()})
        run.params = {key: _parameter(entry[key]) for key in params if key in entry}
        used = (*params, *knobs, *RESERVED_NAMES, *_NOT_PARAMETERS, power, energy)
        run.metrics = {key: value for key in entry if key not in used and (value := finite(entry[key])) is not None}
        recorded.runs.append(run)
    if not recorded.runs:
        raise InputError(f"{path} is a Kernel Tuner cache in which no configuration ran.")
    read = [(knob.name, key, knob.unit) for key, knob in knobs.items()]
    read += [("time_s", "time", "ms"), ("power_w", power or "", "W"), ("energy_j", energy or "", "J")]
    columns = [Column(role, 0, key, unit, UnitSource.FORMAT) for role, key, unit in read if key]
    failed = len(entries) - len(recorded.runs)
    warnings = [f"Entries left out because the configuration failed: {failed}."] if failed else []
    return Imported("Kernel Tuner", columns, [recorded], warnings)


def _parameter(value: object) -> int | float | str:
    return value if isinstance(value, int | float) and finite(value) is not None else str(value)

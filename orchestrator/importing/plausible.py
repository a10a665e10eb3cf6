"""Whether the numbers of a sweep table make sense in the roles and units that they were read in."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from orchestrator.errors import InputError
from orchestrator.importing.columns import Column, UnitSource, column_flag
from orchestrator.importing.recorded import Recorded
from orchestrator.importing.roles import Roles, all_roles
from orchestrator.importing.timeline import evenly_spaced, typical
from orchestrator.knobs import GRAPHICS_CLOCK, MEMORY_CLOCK, POWER_LIMIT
from orchestrator.records import Run

Values = dict[str, np.ndarray]
"""Each role's numbers in the unit that we store, with NaN where a row has none."""

RANGES = {GRAPHICS_CLOCK.name: (50, 5000), MEMORY_CLOCK.name: (50, 30_000), POWER_LIMIT.name: (5, 3000)}
"""What real cards can be set to. For these knobs, tables write 0 or -1 for "not set"."""
ONE_GPU_W = (0.5, 2500)
ONE_NODE_W = (0.05, 30_000)
LONGEST_RUN_S = 1e8
"""Three years. Seconds since 1970 are ten times as many."""


def _usual(values: np.ndarray) -> float | None:
    known = values[np.isfinite(values)]
    return typical(known) if len(known) else None


def _out_of_range(column: Column, values: np.ndarray, limits: tuple[float, float]) -> str | None:
    outside = values[(values < limits[0]) | (values > limits[1])]
    if not len(outside) or column.unit_from == UnitSource.GIVEN:
        return None
    scales = all_roles()[column.role]
    written = float(outside[0]) / scales[column.unit]
    problem = f"{column.name!r} holds {written:g}, which in {column.unit} is no plausible {column.role}."
    fitting = [unit for unit, size in scales.items() if limits[0] <= written * size <= limits[1]]
    if fitting and len(outside) == np.isfinite(values).sum():
        return f"{problem} If it is in {fitting[0]}, add {column.flag(fitting[0])}."
    return f"{problem} Mend it, or confirm the unit with {column.flag(column.unit)}."


def _are_samples(roles: Roles, values: Values) -> bool:
    """Whether the times are a clock's readings: since 1970, or ticking evenly while the setting stays."""
    time, times = roles.columns["time_s"], values["time_s"]
    if (_usual(times) or 0) > LONGEST_RUN_S and time.unit_from != UnitSource.GIVEN:
        return True
    if time.mapped or "repeat" in roles.columns or len(times) < 6:
        return False
    times = np.nan_to_num(times)
    steps = np.diff(times)
    stays = np.all([np.diff(np.nan_to_num(values[knob.role])) == 0 for knob in roles.knobs], axis=0)
    if stays.mean() < 0.6 or not evenly_spaced(steps[stays]):
        return False
    return bool(times.min() <= 1.5 * typical(steps[stays]) or evenly_spaced(steps))


def check_values(path: Path, roles: Roles, values: Values, warnings: list[str]) -> None:
    columns = roles.columns
    problems = [
        _out_of_range(knob, values[knob.role], RANGES[knob.role]) for knob in roles.knobs if knob.role in RANGES
    ]
    if power := columns.get("power_w"):
        limits = ONE_GPU_W if power.unit_from == UnitSource.ASSUMED else ONE_NODE_W
        problems.append(_out_of_range(power, values["power_w"], limits))
    if "time_s" in columns and _are_samples(roles, values):
        problems.append(
            f"{columns['time_s'].name!r} holds timestamps, not durations, so the rows are samples and not runs. Use "
            "`sweepctl analyze`, or write one log for each setting and import their folder. If they are durations, "
            f"add {columns['time_s'].flag('s')} with their unit."
        )
    if not any(problems):
        problems.append(_disagreement(roles, values, warnings))
    if any(problems):
        raise InputError("\n".join([f"{path} does not make sense as it was read.", *filter(None, problems)]))
    if POWER_LIMIT.name in values and power and (_usual(values["power_w"] / values[POWER_LIMIT.name]) or 0) > 1.3:
        warnings.append(
            f"The power is well above {columns[POWER_LIMIT.name].name!r}. Is that a percentage, or the power that of "
            "several GPUs?"
        )


def _disagreement(roles: Roles, values: Values, warnings: list[str]) -> str | None:
    """Energy is time × power, which tests the units of all three."""
    time, power, energy = (roles.columns.get(role) for role in ("time_s", "power_w", "energy_j"))
    assumed = [column for column in (time, energy) if column and column.unit_from == UnitSource.ASSUMED]
    remedy = " or ".join(column.flag("ms" if column is time else "mJ") for column in assumed)
    if time and energy and power:
        ratio = _usual(values["energy_j"] / values["time_s"] / values["power_w"])
        if ratio and not 0.7 < ratio < 1.4:
            problem = f"{energy.name!r} is {ratio:.3g} times {time.name!r} × {power.name!r}."
            if assumed:
                return f"{problem} Give the true units, as in {remedy}, or ignore one with `--column energy_j=`."
            warnings.append(f"{problem} Do they cover the same work?")
    elif time and energy:
        power_w = _usual(values["energy_j"] / values["time_s"])
        if power_w and not 2 <= power_w <= ONE_GPU_W[1]:
            problem = f"{energy.name!r} over {time.name!r} is {power_w:.3g} W, which is not one GPU's power."
            if assumed:
                return f"{problem} Give the true units, as in {remedy}."
            warnings.append(problem)
    elif assumed and not assumed[0].mapped:
        column = assumed[0]
        warnings.append(f"{column.name!r} has no unit and is read in {column.unit}. If that is wrong, add {remedy}.")
    return None


def observed_clocks(roles: Roles, values: Values) -> list[Column]:
    """Clock columns that hold what the GPU did under another knob: they form no grid with it."""
    found = []
    for column in roles.knobs:
        others = [values[knob.role] for knob in roles.knobs if knob is not column and knob not in found]
        if column.unit not in ("MHz", "GHz") or column.mapped or column.name == column.role or not others:
            continue
        clocks = np.nan_to_num(values[column.role])
        settings = np.nan_to_num(np.column_stack(others))
        pairs = np.unique(np.column_stack([clocks, settings]), axis=0)
        count, other_count = len(np.unique(clocks)), len(np.unique(settings, axis=0))
        asked_for = any(word in column.name.lower() for word in ("target", "set", "appl", "request", "lock_", "locked"))
        capped = POWER_LIMIT.name in values and len(np.unique(np.nan_to_num(values[POWER_LIMIT.name]))) > 1
        if capped and count > 1 and clocks.all() and not asked_for and len(pairs) < 0.6 * count * other_count:
            found.append(column)
    return found


def check_runs(path: Path, roles: Roles, sweeps: list[Recorded], rates: list[str], warnings: list[str]) -> None:
    """`rates` names the columns that look like work per second."""
    spreads, repeat_spreads = [], []
    for sweep in sweeps:
        by_point: dict[str, list[Run]] = defaultdict(list)
        for run in sweep.runs:
            if run.time_s:
                by_point[run.point.key].append(run)
        times_s = [[run.time_s or 0 for run in runs] for runs in by_point.values()]
        repeat_spreads += [max(some) / min(some) for some in times_s if len(some) > 1]
        if len(times_s) > 1:
            means_s = [sum(some) / len(some) for some in times_s]
            varying = [name for name in rates if _spread([run.metrics.get(name) for run in sweep.runs]) > 1.1]
            spreads.append((max(means_s) / min(means_s), varying))
    time = roles.columns.get("time_s")
    if time and not time.mapped and spreads and all(spread < 1.03 and varying for spread, varying in spreads):
        raise InputError(
            f"{path}: every run lasts as long, while {spreads[0][1][0]!r} varies, so the runs did different amounts "
            f"of work. Add {column_flag('rate', spreads[0][1][0])}, or {time.flag()} if the work was the same."
        )
    if repeat_spreads and typical(np.array(repeat_spreads)) > 1.5:
        warnings.append(
            f"Rows at the same setting are taken as repeats, but their times differ {max(repeat_spreads):.2g}-fold. "
            "If they are different workloads, name the column that says so with --by."
        )


def _spread(values: list[float | None]) -> float:
    known = [value for value in values if value and value > 0]
    return max(known) / min(known) if known else 1.0

"""Whether the numbers of a sweep table make sense in the roles and units that they were read in."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from orchestrator.errors import InputError
from orchestrator.importing.columns import Column, UnitSource, ask_for, column_flag
from orchestrator.importing.delimited import Delimited
from orchestrator.importing.recorded import Recorded
from orchestrator.importing.roles import ASKED_FOR, Roles, are_levels, is_plain_rate, levels_text, likely
from orchestrator.importing.timeline import evenly_spaced, typical
from orchestrator.knobs import GRAPHICS_CLOCK, MEMORY_CLOCK, POWER_LIMIT

Values = dict[str, np.ndarray]
"""Each role's numbers in the unit that we store, with NaN where a row has none."""

RANGES = {GRAPHICS_CLOCK.name: (50, 5000), MEMORY_CLOCK.name: (50, 30_000), POWER_LIMIT.name: (5, 3000)}
"""What real cards can be set to. For these knobs, tables write 0 or -1 for "not set"."""
ONE_GPU_W = (0.5, 2500)
ONE_NODE_W = (0.05, 30_000)
LONGEST_RUN_S = 1e8
"""Three years. Seconds since 1970 are ten times as many."""
# Ratios of the longest time to the shortest.
SAME_DURATION = 1.03
OTHER_RATE = 1.02
OTHER_COUNT = 1.05
OTHER_AMOUNT = 1.15
OTHER_WORK = 1.5


def _usual(values: np.ndarray) -> float | None:
    known = values[np.isfinite(values)]
    return typical(known) if len(known) else None


def _out_of_range(column: Column, values: np.ndarray, limits: tuple[float, float]) -> str | None:
    outside = values[(values < limits[0]) | (values > limits[1])]
    as_written = (np.nan_to_num(values) / column.scales[column.unit]).tolist()
    if len(outside) and column.role in RANGES and are_levels(as_written):
        return levels_text(column.name, as_written)
    if not len(outside) or column.unit_from == UnitSource.GIVEN:
        return None
    written = float(outside[0]) / column.scales[column.unit]
    problem = f"{column.name!r} holds {written:g}, which in {column.unit} is no plausible {column.role}."
    ends = [float(end(outside)) / column.scales[column.unit] for end in (np.min, np.max)]
    fitting = [
        unit for unit, size in column.scales.items() if limits[0] <= ends[0] * size <= ends[1] * size <= limits[1]
    ]
    if fitting and len(outside) == np.isfinite(values).sum():
        return f"{problem} If it is in {fitting[0]}, add {column.flag(fitting[0])}."
    return f"{problem} Mend it, or confirm the unit with {column.flag(column.unit)}."


def _are_samples(roles: Roles, values: Values) -> bool:
    """Whether the times are a clock's readings: since 1970, or ticking evenly while the setting stays."""
    time, times = roles.columns["time_s"], values["time_s"]
    if (_usual(times) or 0) > LONGEST_RUN_S:
        return True
    if time.mapped or "repeat" in roles.columns or len(times) < 6:
        return False
    times = np.nan_to_num(times)
    steps = np.diff(times)
    stays = np.all([np.diff(np.nan_to_num(values[knob.role])) == 0 for knob in roles.knobs], axis=0)
    if stays.mean() < 0.6 or not evenly_spaced(steps[stays]):
        return False
    return bool(times.min() <= 1.5 * typical(steps[stays]) or (evenly_spaced(steps) and (steps > 0).all()))


def check_values(path: Path, roles: Roles, values: Values, warnings: list[str]) -> None:
    columns = roles.columns
    problems = [
        _out_of_range(knob, values[knob.role], RANGES[knob.role]) for knob in roles.knobs if knob.role in RANGES
    ]
    if power := columns.get("power_w"):
        limits = ONE_GPU_W if power.assumed else ONE_NODE_W
        problems.append(_out_of_range(power, values["power_w"], limits))
    if (time := columns.get("time_s")) and _are_samples(roles, values):
        unit = "ns" if (_usual(values["time_s"]) or 0) > LONGEST_RUN_S else time.unit
        problems.append(
            f"{time.name!r} holds timestamps, not durations, so the rows are samples and not runs. Use "
            "`sweepctl analyze`, or write one log for each setting and import their folder. If they are durations, "
            f"give their unit, as in {time.flag(unit)}."
        )
    cap = columns.get(POWER_LIMIT.name)
    if cap and power and not any(problems) and (_usual(values["power_w"] / values[cap.role]) or 0) > 1.3:
        doubt = f"The power is well above {cap.name!r}. Is that a percentage, or the power that of several GPUs?"
        if cap.assumed:
            problems.append(f"{doubt} Convert it to watts, or confirm the unit with {cap.flag('W')}.")
        warnings.append(doubt)
    if not any(problems):
        problems.append(_disagreement(roles, values, warnings))
    if any(problems):
        raise InputError("\n".join([f"{path} does not make sense as it was read.", *filter(None, problems)]))


def _disagreement(roles: Roles, values: Values, warnings: list[str]) -> str | None:
    """Energy is time × power, which tests the units of all three."""
    time, power, energy = (roles.columns.get(role) for role in ("time_s", "power_w", "energy_j"))
    assumed = [column for column in (time, energy) if column and column.assumed]
    if not (time and energy):
        for column in assumed:
            flag = column.flag("m" + column.unit)
            warnings.append(f"{column.name!r} has no unit and is read in {column.unit}. If that is wrong, add {flag}.")
        return None
    power_w = values["energy_j"] / values["time_s"]
    if power:
        found, (low, high) = _usual(power_w / values["power_w"]), (0.7, 1.4)
        problem = f"{energy.name!r} is {found or 0:.3g} times {time.name!r} × {power.name!r}."
    else:
        found, (low, high) = _usual(power_w), (2, ONE_GPU_W[1])
        problem = f"{energy.name!r} over {time.name!r} is {found or 0:.3g} W, which is not one GPU's power."
    if not found or low < found < high:
        return None
    if not assumed:
        warnings.append(f"{problem} Do they cover the same work?")
        return None
    fitting = [
        column.flag(unit)
        for column in assumed
        for unit, size in column.scales.items()
        if low < (found / size if column is time else found * size) < high
    ]
    remedy = f"Give the true unit: {' or '.join(fitting)} would fit" if fitting else "No other unit fits"
    return f"{problem} {remedy}. To ignore the energy, add `--column energy_j=`."


def observed_clocks(roles: Roles, values: Values) -> list[Column]:
    """Clock columns that hold what the GPU did under a power limit: they form no grid with it."""
    caps = np.nan_to_num(values.get(POWER_LIMIT.name, np.empty(0))).tolist()
    found = []
    for column in roles.knobs if len(set(caps)) > 1 else ():
        clocks = np.nan_to_num(values[column.role]).tolist()
        was_set = column.mapped or column.name == column.role or re.search("|".join(ASKED_FOR), column.name.lower())
        count = len(set(clocks))
        is_grid = count > 1 and len(set(zip(clocks, caps, strict=True))) >= 0.6 * count * len(set(caps))
        if "MHz" in column.scales and all(clocks) and not was_set and not is_grid:
            found.append(column)
    return found


def _unequal_work(sweep: Recorded, column: str, role: str) -> bool:
    """Whether a rate or a count shows that the runs did different amounts of work, which their times would hide."""
    pairs = [(value, run.time_s) for run in sweep.runs if (value := run.metrics.get(column)) and run.time_s]
    spread, time_spread = _spread(value for value, _ in pairs), _spread(time_s for _, time_s in pairs)
    if spread > OTHER_RATE and time_spread**2 < spread:
        return True
    return role == "work" and "tok" in column.lower() and spread > OTHER_COUNT


def _work_spread(sweeps: list[Recorded], rate: str) -> float:
    """How much rate × time differs between the runs of the usual sweep."""
    each = ([(run.metrics.get(rate) or 0) * run.time_s for run in sweep.runs if run.time_s] for sweep in sweeps)
    return typical(np.array(list(map(_spread, each))))


def _sign_of_unequal_work(roles: Roles, sweeps: list[Recorded], table: Delimited) -> tuple[str, str] | None:
    """The role and name of the column that shows it. One rate that agrees with the times clears them."""
    rates = {table.names[i]: _work_spread(sweeps, table.names[i]) for i in roles.others if is_plain_rate(table, i)}
    if any(1 < spread < OTHER_RATE for spread in rates.values()):
        return None
    for role in ("rate", "work"):
        for name in likely(table, role, roles.others):
            if 2 * sum(_unequal_work(sweep, name, role) for sweep in sweeps) >= len(sweeps):
                return role, name
    return ("rate", next(iter(rates))) if rates and min(rates.values()) > OTHER_AMOUNT else None


def check_runs(path: Path, roles: Roles, sweeps: list[Recorded], table: Delimited, warnings: list[str]) -> None:
    across_settings, among_repeats = [], [1.0]
    for sweep in sweeps:
        by_point: dict[str, list[float]] = defaultdict(list)
        for run in sweep.runs:
            if run.time_s:
                by_point[run.point.key].append(run.time_s)
        among_repeats += map(_spread, by_point.values())
        if len(by_point) > 1:
            across_settings.append(_spread(sum(times_s) / len(times_s) for times_s in by_point.values()))
    time, is_counted = roles.columns.get("time_s"), not {"rate", "work"}.isdisjoint(roles.columns)
    if not is_counted and (sign := _sign_of_unequal_work(roles, sweeps, table)):
        role, name = sign
        problem = f"{name!r} does not follow the time, so the runs did different amounts of work."
        if not (time and time.mapped):
            vouch = f", or {time.flag()} if the work was the same" if time else ""
            raise InputError(f"{path}: {problem} Add {column_flag(role, name)}{vouch}.")
        warnings.append(problem)
    if not is_counted and across_settings and typical(np.array(across_settings)) < SAME_DURATION:
        warnings.append(
            f"{repr(time.name) if time else 'The time'} hardly changes with the setting. If runs were stopped after a "
            "fixed time, their energies cannot be compared: map a rate, or a time for one piece of work."
        )
    if not any(run.time_s for sweep in sweeps for run in sweep.runs):
        named = [ask_for(role, names) for role in ("time_s", "rate") if (names := likely(table, role, roles.others))]
        warnings.append(" ".join(["No time is known, so no slowdown can be given or limited.", *named]))
    for sweep in sweeps:
        unset = [run for run in sweep.runs if run.setting.untouched and run.time_s]
        quickest_s = min((run.time_s for run in sweep.runs if run.time_s), default=0.0)
        if unset and (unset[0].time_s or 0) > OTHER_AMOUNT * quickest_s:
            warnings.append(
                f"Line {unset[0].id} has no setting, so it is the baseline, although it is much slower than others. "
                "If its setting is only missing, fill it in."
            )
    if max(among_repeats) > OTHER_WORK:
        warnings.append(
            f"Rows at the same setting are taken as repeats, but their times differ up to {max(among_repeats):.2g}"
            "-fold. If they are different workloads, name the column that says so with --by."
        )


def _spread(values: Iterable[float | None]) -> float:
    known = [value for value in values if value and value > 0]
    return max(known) / min(known) if known else 1.0

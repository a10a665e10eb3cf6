"""What a run measured, by the names that goals and rules use."""

import math
import re
from collections.abc import Iterable, Sequence

from orchestrator.answers import finite
from orchestrator.knobs import every_knob
from orchestrator.records import Json, Run, Sweep
from orchestrator.spec.workload import RUN_READINGS

Quantities = dict[str, float | str | None]
"""Readings, parameters and metrics. Only a parameter can be text."""

OURS = "@"
"""Leads the names of the built-in objectives, to keep them apart from a user's metrics."""
ENERGY = "@energy"
TIME = "@time"
POWER = "@power"
EDP = "@edp"
ED2P = "@ed2p"
COSTS = (ENERGY, TIME, EDP, ED2P)
"""What the work costs, as against how the card ran."""
IDLE = "@idle"
WHOLE = ("@whole_energy", "@whole_time")
ACTIVE_TIME = "@active_time"
ACTIVE = ("@active_energy", ACTIVE_TIME)
"""`points_of` adds these only where they matter, as for a job that is idle for over NOTABLE_IDLE_PCT of a run."""
NOTABLE_IDLE_PCT = 10.0


def number(quantities: Quantities, name: str) -> float | None:
    value = quantities.get(name)
    return None if isinstance(value, str) else value


def _units_done(run: Run) -> float | None:
    """The units of work in one execution, if work is counted."""
    rate = run.metrics.get("units_per_s")
    return finite.finite_or_none(rate * run.time_s) if rate and run.time_s else None


def _energy_and_time(run: Run) -> tuple[float | None, float | None]:
    """Per unit of work where that is counted, because a job of fixed length does less when slowed."""
    rate = finite.finite_or_none(run.metrics.get("units_per_s"))
    per_unit_j = run.metrics.get("energy_per_unit_j")
    if rate and run.time_s:
        return per_unit_j, 1 / rate
    if per_unit_j is not None and "units_per_s" in run.metrics:
        return per_unit_j, None  # the rate overflowed
    return run.energy_j, run.time_s


def reading_names() -> list[str]:
    return list(dict.fromkeys([*RUN_READINGS, *(knob.achieved for knob in every_knob() if knob.achieved)]))


def quantities_of(run: Run, readings: Sequence[str] = ()) -> Quantities:
    """A caller with many runs passes the `reading_names()`."""
    found = {name: getattr(run, name) for name in readings or reading_names()}
    found |= run.metrics
    energy_j, time_s = run.energy_j, run.time_s
    if "units_per_s" in run.metrics:
        energy_j, time_s = _energy_and_time(run)
        if units := _units_done(run):
            found |= {name: j / units for name, j in run.metrics.items() if j and name.endswith("_energy_j")}
    found[ENERGY], found[TIME], found[POWER] = energy_j, time_s, run.power_w
    found[EDP] = found[ED2P] = None
    if energy_j and time_s:
        found[EDP], found[ED2P] = energy_j * time_s, energy_j * time_s * time_s
    if not finite.all_finite(found.values()):
        found = finite.finite_or_none(found)
    for name, value in run.params.items():
        if name not in run.metrics:
            found[name] = value
    return found


def idle_pct(run: Run) -> float | None:
    """The part of the whole command that lies outside its active window."""
    whole_s = run.details.get("whole_time_s", run.time_s)
    return 100 * (1 - run.active_time_s / whole_s) if run.active_time_s and whole_s else None


def is_often_idle(runs: Iterable[Run]) -> bool:
    shares_pct = [pct for run in runs if (pct := idle_pct(run)) is not None]
    return bool(shares_pct) and finite.mean(shares_pct) > NOTABLE_IDLE_PCT


def window_quantities(run: Run, by_rate: bool) -> Quantities:
    """IDLE, WHOLE and ACTIVE, per unit of work where that is counted."""
    units: float | None = 1.0
    if "units_per_s" in run.metrics:
        # A job times its own rate while it works, so that rate holds for the active window and not for the rest.
        rate, time_s = run.metrics["units_per_s"], run.active_time_s if by_rate else run.time_s
        units = rate * time_s if rate and time_s else None
    # A run that was measured over its active window keeps the whole command's figures among its details.
    whole = run.details.get("whole_energy_j", run.energy_j), run.details.get("whole_time_s", run.time_s)
    amounts = zip((*WHOLE, *ACTIVE), (*whole, run.active_energy_j, run.active_time_s), strict=True)
    found = {name: amount / units if amount is not None and units else None for name, amount in amounts}
    return finite.finite_or_none({IDLE: idle_pct(run), **found})


def mean_of(runs: Sequence[Quantities], name: str) -> float | None:
    numbers = values_of(runs, name)
    return finite.mean(numbers) if numbers else None


def values_of(runs: Sequence[Quantities], name: str) -> list[float]:
    return [value for run in runs if (value := run.get(name)) is not None and not isinstance(value, str)]


def mean_quantities(runs: Sequence[Quantities]) -> Quantities:
    means: Quantities = {}
    for name in {name: None for run in runs for name in run}:
        try:
            means[name] = math.fsum([run[name] for run in runs]) / len(runs)  # type: ignore[misc]
        except (KeyError, TypeError, OverflowError):  # missing from a run, text, or huge
            means[name] = runs[0].get(name) if (mean := mean_of(runs, name)) is None else mean
    return means


def _workload(sweep: Sweep) -> Json:
    return {**sweep.spec.get("workload", {}), **sweep.provenance.get("counted", {})}


def counted_by_rate(sweep: Sweep) -> bool:
    """Whether the job reports its own work per second, in place of a count."""
    return bool(_workload(sweep).get("rate"))


def unit_of_work(sweep: Sweep) -> str:
    """Follows "per". Jobs name their work in the plural."""
    unit = _name_of_work(sweep)
    if unit.endswith(("ches", "shes", "sses")):
        return unit.removesuffix("es")
    if unit.endswith("ies"):
        return unit.removesuffix("ies") + "y"
    return unit.removesuffix("s") if len(unit) > 3 and not unit.endswith("ss") else unit


def _name_of_work(sweep: Sweep) -> str:
    workload = _workload(sweep)
    imported = (column["column"] for column in sweep.provenance.get("imported_columns", ()) if column["role"] == "rate")
    counts = (column["column"] for column in sweep.provenance.get("imported_columns", ()) if column["role"] == "work")
    if rate := workload.get("rate") or next(imported, None):
        unit = re.sub(r"(?<=\w)(?:[_ ]per[_ ]|/)s(?:ec|econd)?$", "", rate)
        return unit if unit != rate else "unit of work"
    return workload.get("work") or next(counts, None) or workload.get("progress", {}).get("unit") or "execution"

"""What a run measured, by the names that goals and rules use."""

from collections.abc import Sequence

from orchestrator.analysis import finite
from orchestrator.knobs import every_knob
from orchestrator.records import Run, Sweep
from orchestrator.spec.model import RUN_FIGURES

Quantities = dict[str, float | str | None]
"""Readings, parameters and metrics. Only a parameter can be text."""

OURS = "@"
"""Leads the names of the built-in objectives, to keep them apart from a user's metrics."""
ENERGY = "@energy"
TIME = "@time"
POWER = "@power"
EDP = "@edp"
ED2P = "@ed2p"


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


def quantities_of(run: Run) -> Quantities:
    readings = [*RUN_FIGURES, *(knob.achieved for knob in every_knob() if knob.achieved)]
    found: Quantities = {name: getattr(run, name) for name in readings}
    found |= run.params
    found |= run.metrics
    if units := _units_done(run):
        found |= {name: value / units for name, value in run.metrics.items() if value and name.endswith("_energy_j")}
    energy_j, time_s = _energy_and_time(run)
    found |= {ENERGY: energy_j, TIME: time_s, POWER: run.power_w, EDP: None, ED2P: None}
    if energy_j and time_s:
        found |= {EDP: energy_j * time_s, ED2P: energy_j * time_s * time_s}
    return finite.finite_or_none(found)


def mean_quantities(runs: Sequence[Quantities]) -> Quantities:
    means: Quantities = {}
    for name in dict.fromkeys(name for run in runs for name in run):
        numbers = [value for run in runs if (value := number(run, name)) is not None]
        means[name] = finite.mean(numbers) if numbers else runs[0].get(name)
    return means


def counted_by_rate(sweep: Sweep) -> bool:
    """Whether the job reports its own work per second, in place of a count."""
    return bool(sweep.spec.get("workload", {}).get("rate"))


def unit_of_work(sweep: Sweep) -> str:
    workload = sweep.spec.get("workload", {})
    if rate := workload.get("rate"):
        unit = rate.removesuffix("_per_second").removesuffix("_per_sec").removesuffix("_per_s")
        return unit if unit != rate else "unit of work"
    return workload.get("work") or workload.get("progress", {}).get("unit") or "execution"

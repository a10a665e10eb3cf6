"""Runs and points as the rows that exports and notebooks get."""

from collections.abc import Sequence
from datetime import UTC, datetime

from orchestrator.analysis.points import comparisons
from orchestrator.analysis.pooled import Pooled
from orchestrator.analysis.quantities import (
    ACTIVE,
    ENERGY,
    IDLE,
    POWER,
    TIME,
    counted_by_rate,
    mean_of,
    window_quantities,
)
from orchestrator.analysis.summary import Summary, change_pct, metric_names, saving_pct
from orchestrator.knobs import every_knob
from orchestrator.records import RUN_COLUMNS, Json, Run, Sweep

ACTIVE_COLUMNS = ("active_time_s", "active_energy_j")
"""These names are not reserved: a parameter or metric that has one keeps its column."""


def _param_names(sweep: Sweep, runs: Sequence[Run]) -> list[str]:
    return [*sweep.spec.get("sweep", {}).get("params", ()), *(name for run in runs for name in run.params)]


def _metric_names(sweep: Sweep, runs: Sequence[Run]) -> list[str]:
    return [*sweep.spec.get("workload", {}).get("metrics", ()), *(name for run in runs for name in run.metrics)]


def our_active_columns(sweep: Sweep, runs: Sequence[Run]) -> list[str]:
    taken = {*_param_names(sweep, runs), *_metric_names(sweep, runs)}
    return [name for name in ACTIVE_COLUMNS if name not in taken]


def run_columns(sweep: Sweep, runs: Sequence[Run]) -> list[str]:
    knobs = [name for run in runs for name in run.setting.to_json()] or [knob.name for knob in every_knob()]
    names = ["sweep", "gpu_uuid", *knobs, *_param_names(sweep, runs), *RUN_COLUMNS, *_metric_names(sweep, runs)]
    return list(dict.fromkeys([*names, *ACTIVE_COLUMNS]))


def _timestamp(epoch_s: float | None) -> str | None:
    return datetime.fromtimestamp(epoch_s, UTC).isoformat(timespec="milliseconds") if epoch_s else None


def run_rows(sweep: Sweep, runs: Sequence[Run], columns: Sequence[str]) -> list[Json]:
    from_the_run = [*RUN_COLUMNS, *our_active_columns(sweep, runs)]
    rows = []
    for run in runs:
        values = {
            **run.metrics,
            **run.params,
            **run.setting.to_json(),
            **{name: getattr(run, name, None) for name in from_the_run},
            "sweep": sweep.id,
            "gpu_uuid": sweep.gpu_uuid,
            "simulated": sweep.simulated,
            "run_id": run.id,
            "flags": ";".join(run.flags),
            "started_at": _timestamp(run.started_at),
        }
        rows.append({name: values.get(name) for name in columns})
    return rows


def point_rows(sweep: Sweep, summaries: list[Summary]) -> list[Json]:
    """One row for each point. Energy and time are per unit of work where work is counted."""
    compared, by_rate = comparisons(summaries), counted_by_rate(sweep)
    active_names = dict(zip(("active_energy_j", "active_time_s"), ACTIVE, strict=True))
    active_columns = our_active_columns(sweep, [run for summary in summaries for run in summary.runs])
    rows = []
    for summary in summaries:
        row = {
            "sweep": sweep.id,
            "simulated": sweep.simulated,
            **summary.point.setting.to_json(),
            **summary.point.params,
            "baseline": summary.baseline,
            "runs": summary.run_count,
            "outliers": summary.outlier_count,
            "time_s": summary.mean_of(TIME),
            "time_ci_s": summary.half_width(TIME),
            "energy_j": summary.mean_of(ENERGY),
            "energy_ci_j": summary.half_width(ENERGY),
            "power_w": summary.mean_of(POWER),
            "power_ci_w": summary.half_width(POWER),
            "energy_saving_pct": saving_pct(*compared[summary]),
            "slowdown_pct": change_pct(*compared[summary], TIME),
            "achieved_mhz": summary.mean_of("achieved_mhz"),
            "flags": ";".join(summary.flags()),
        }
        row |= {name: summary.mean_of(name) for name in metric_names([summary]) if name not in row}
        if isinstance(summary, Pooled):
            row["cards"] = summary.count
        else:
            windows = (
                summary.each if IDLE in summary.each[0] else [window_quantities(run, by_rate) for run in summary.runs]
            )
            row |= {name: mean_of(windows, active_names[name]) for name in active_columns}
        rows.append(row)
    return rows

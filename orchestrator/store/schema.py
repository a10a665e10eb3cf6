"""The tables, as of migration HEAD. docs/database.md describes the columns."""

from typing import Any

import sqlalchemy as sa

HEAD = "0003"

metadata = sa.MetaData()


def _of(kind: Any, *names: str, nullable: bool = True) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=nullable) for name in names]


sweeps = sa.Table(
    "sweeps",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    *_of(sa.Text, "name", "state", "origin", nullable=False),
    *_of(sa.Text, "reason", "owner", "host", "gpu_uuid", "gpu_name", "driver"),
    *_of(sa.Integer, "seed", "runs_planned", "runs_done", nullable=False),
    *_of(sa.Double, "created_at", nullable=False),
    *_of(sa.Double, "ended_at"),
    *_of(sa.JSON, "spec", "provenance", nullable=False),
    sa.Index("sweeps_by_name", "name", "created_at"),
    sa.Index("sweeps_by_age", "created_at"),
)
runs = sa.Table(
    "runs",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("sweep_id", sa.Text, sa.ForeignKey(sweeps.c.id), nullable=False),
    *_of(sa.Text, "point", "stage", "status", "verdict", "flags", nullable=False),
    *_of(sa.Integer, "repeat", "attempt", nullable=False),
    *_of(sa.Boolean, "baseline", nullable=False),
    *_of(sa.Integer, "graphics_mhz", "memory_mhz"),
    *_of(sa.Double, "power_limit_w", "started_at", "wall_s", "window_s", "executions", "time_s", "energy_j"),
    *_of(sa.Double, "power_w", "uncertainty_j", "above_idle_j", "idle_power_w", "cpu_energy_j", "achieved_mhz"),
    *_of(sa.Double, "achieved_memory_mhz", "enforced_limit_w", "temperature_c", "utilization_pct"),
    *_of(sa.Text, "mechanism", "energy_source", "error"),
    *_of(sa.JSON, "params", "metrics", "details", nullable=False),
    sa.UniqueConstraint("sweep_id", "point", "repeat", "attempt", name="one_row_per_attempt"),
)
_finished = runs.c.status == "finished"
sa.Index(
    "one_finished_run", runs.c.sweep_id, runs.c.point, runs.c.repeat, unique=True,
    sqlite_where=_finished, postgresql_where=_finished,
)  # fmt: skip
samples = sa.Table(
    "samples",
    metadata,
    sa.Column("run_id", sa.Integer, sa.ForeignKey(runs.c.id), primary_key=True),
    sa.Column("gpu", sa.SmallInteger, primary_key=True),
    sa.Column("t_us", sa.BigInteger, primary_key=True),
    *_of(sa.Integer, "power_mw", "graphics_mhz", "memory_mhz", "temperature_c", "utilization_pct"),
    *_of(sa.BigInteger, "event_reasons", "energy_mj"),
    sqlite_with_rowid=False,
)
leases = sa.Table(
    "leases",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    *_of(sa.Text, "name", "kind", "state", "origin", "owner", "host", "gpu_uuid", nullable=False),
    *_of(sa.Text, "reason", "gpu_name", "driver", "basis"),
    *_of(sa.Double, "created_at", nullable=False),
    *_of(sa.Double, "granted_at", "ended_at", "time_s", "energy_j", "power_w", "saved_j"),
    *_of(sa.Integer, "exit_status"),
    *_of(sa.Boolean, "final", nullable=False),
    *_of(sa.JSON, "setting", "gpu_energy_j", "summary", "details", nullable=False),
    *_of(sa.JSON(none_as_null=True), "saved_ci_j"),
    sa.Index("leases_by_name", "name", "created_at"),
    sa.Index("leases_by_age", "created_at"),
    sa.Index("leases_by_kind", "kind", "created_at"),
)
gpu_usage = sa.Table(
    "gpu_usage",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    *_of(sa.Text, "host", "gpu_uuid", "job", "owner", "name", "place", "day", "note", nullable=False),
    *_of(sa.Text, "split"),
    *_of(sa.Double, "began_at", "ended_at", "time_s", "idle_j", "shared_j", "could_save_j", nullable=False),
    *_of(sa.Double, "energy_j", "saved_j", "saved_low_j", "saved_high_j"),
    *_of(sa.Integer, "tunings", nullable=False),
    sa.Index("gpu_usage_by_age", "ended_at"),
)

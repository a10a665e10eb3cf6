"""Sweeps, runs and samples."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def columns(kind: type[sa.types.TypeEngine], names: str, nullable: bool = True) -> list[sa.Column]:
    return [sa.Column(name, kind, nullable=nullable) for name in names.split()]


def upgrade() -> None:
    op.create_table(
        "sweeps",
        sa.Column("id", sa.Text, primary_key=True),
        *columns(sa.Text, "name state origin", nullable=False),
        *columns(sa.Text, "reason owner host gpu_uuid gpu_name driver"),
        *columns(sa.Integer, "seed runs_planned runs_done", nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("ended_at", sa.Double),
        *columns(sa.JSON, "spec provenance", nullable=False),
    )
    op.create_index("sweeps_by_name", "sweeps", ["name", "created_at"])
    op.create_index("sweeps_by_age", "sweeps", ["created_at"])
    op.create_table(
        "runs",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("sweep_id", sa.Text, sa.ForeignKey("sweeps.id"), nullable=False),
        *columns(sa.Text, "point stage status verdict flags", nullable=False),
        *columns(sa.Integer, "repeat attempt", nullable=False),
        sa.Column("baseline", sa.Boolean, nullable=False),
        *columns(sa.Integer, "graphics_mhz memory_mhz"),
        *columns(sa.Double, "power_limit_w started_at wall_s window_s executions time_s energy_j power_w"),
        *columns(sa.Double, "uncertainty_j above_idle_j idle_power_w cpu_energy_j achieved_mhz achieved_memory_mhz"),
        *columns(sa.Double, "enforced_limit_w temperature_c utilization_pct"),
        *columns(sa.Text, "mechanism energy_source error"),
        *columns(sa.JSON, "params metrics details", nullable=False),
        sa.UniqueConstraint("sweep_id", "point", "repeat", "attempt", name="one_row_per_attempt"),
    )
    finished = sa.text("status = 'finished'")
    op.create_index(
        "one_finished_run", "runs", ["sweep_id", "point", "repeat"], unique=True,
        sqlite_where=finished, postgresql_where=finished,
    )  # fmt: skip
    op.create_table(
        "samples",
        sa.Column("run_id", sa.Integer, sa.ForeignKey("runs.id"), primary_key=True),
        sa.Column("gpu", sa.SmallInteger, primary_key=True),
        sa.Column("t_us", sa.BigInteger, primary_key=True),
        *columns(sa.Integer, "power_mw graphics_mhz memory_mhz temperature_c utilization_pct"),
        *columns(sa.BigInteger, "event_reasons energy_mj"),
        sqlite_with_rowid=False,
    )

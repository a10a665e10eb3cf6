"""Leases and their accounts."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "leases",
        sa.Column("id", sa.Text, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("name", "kind", "state", "origin", "owner", "host")),
        sa.Column("gpu_uuid", sa.Text, nullable=False),
        *(sa.Column(name, sa.Text) for name in ("reason", "gpu_name", "driver", "basis")),
        sa.Column("created_at", sa.Double, nullable=False),
        *(
            sa.Column(name, sa.Double)
            for name in ("granted_at", "ended_at", "time_s", "energy_j", "power_w", "saved_j")
        ),
        sa.Column("exit_status", sa.Integer),
        sa.Column("final", sa.Boolean, nullable=False),
        *(sa.Column(name, sa.JSON, nullable=False) for name in ("setting", "gpu_energy_j", "summary", "details")),
        sa.Column("saved_ci_j", sa.JSON(none_as_null=True)),
    )
    op.create_index("leases_by_name", "leases", ["name", "created_at"])
    op.create_index("leases_by_age", "leases", ["created_at"])

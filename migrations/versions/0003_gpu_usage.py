"""The account of watched nodes."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    texts = ("host", "gpu_uuid", "job", "owner", "name", "place", "day", "note")
    op.create_table(
        "gpu_usage",
        sa.Column("id", sa.Text, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in texts),
        sa.Column("split", sa.Text),
        *(
            sa.Column(name, sa.Double, nullable=False)
            for name in ("began_at", "ended_at", "time_s", "idle_j", "shared_j", "could_save_j")
        ),
        *(sa.Column(name, sa.Double) for name in ("energy_j", "saved_j", "saved_low_j", "saved_high_j")),
        sa.Column("tunings", sa.Integer, nullable=False),
    )
    op.create_index("gpu_usage_by_age", "gpu_usage", ["ended_at"])
    op.create_index("leases_by_kind", "leases", ["kind", "created_at"])

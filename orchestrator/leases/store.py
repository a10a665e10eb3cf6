"""Reading and writing leases."""

import sqlalchemy as sa

from orchestrator.leases.records import LeaseRecord, Selection
from orchestrator.store.database import Database
from orchestrator.store.schema import leases
from orchestrator.store.store import put_row, storable_text


def put_lease(database: Database, lease: LeaseRecord) -> None:
    put_row(database, leases, lease.to_json())


def read_leases(database: Database, selection: Selection) -> list[LeaseRecord]:
    """Newest first."""
    columns = [column for column in leases.c if selection.id or column.name != "details"]
    query = sa.select(*columns).order_by(leases.c.created_at.desc(), leases.c.id.desc()).limit(selection.limit)
    if selection.id is not None:
        query = query.where(leases.c.id.startswith(storable_text(selection.id), autoescape=True))
    for name in ("name", "kind", "owner"):
        if (wanted := getattr(selection, name)) is not None:
            query = query.where(leases.c[name] == storable_text(wanted))
    if selection.since is not None:
        query = query.where(leases.c.ended_at.is_(None) | (leases.c.ended_at >= selection.since))
    if selection.before is not None:
        created_at, lease_id = selection.before
        query = query.where(leases.c.created_at <= created_at)
        query = query.where((leases.c.created_at < created_at) | (leases.c.id < lease_id))
    with database.reading() as connection:
        return [LeaseRecord.from_json(dict(row)) for row in connection.execute(query).mappings()]


def delete_lease(database: Database, lease_id: str) -> None:
    with database.writing() as connection:
        connection.execute(leases.delete().where(leases.c.id == storable_text(lease_id)))

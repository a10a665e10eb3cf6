"""Reading and writing leases."""

import sqlalchemy as sa

from orchestrator.leases.packed import JSON_FIELDS, LEASE_FIELDS, PackedLease
from orchestrator.leases.records import LeaseRecord, Selection
from orchestrator.store.database import Database
from orchestrator.store.schema import leases
from orchestrator.store.store import put_rows, starts_with, storable_text


def put_lease(database: Database, lease: LeaseRecord) -> None:
    put_rows(database, leases, [lease.to_json()])


def packed_leases(database: Database, selection: Selection) -> list[PackedLease]:
    """Newest first."""
    stored = {
        name: sa.cast(leases.c[name], sa.Text) if name in JSON_FIELDS else leases.c[name] for name in LEASE_FIELDS
    }
    columns = (stored if selection.id else stored | {"details": sa.literal("{}")}).values()
    query = sa.select(*columns).order_by(leases.c.created_at.desc(), leases.c.id.desc()).limit(selection.limit)
    if selection.id is not None:
        query = query.where(starts_with(leases.c.id, storable_text(selection.id)))
    if selection.kind is not None:
        query = query.where(leases.c.kind.in_(storable_text(selection.kind).split(",")))
    for name in ("name", "owner"):
        if (wanted := getattr(selection, name)) is not None:
            query = query.where(leases.c[name] == storable_text(wanted))
    if selection.since is not None:
        query = query.where(leases.c.ended_at.is_(None) | (leases.c.ended_at >= selection.since))
    if selection.before is not None:
        created_at, lease_id = selection.before
        query = query.where(leases.c.created_at <= created_at)
        query = query.where((leases.c.created_at < created_at) | (leases.c.id < lease_id))
    with database.reading() as connection:
        return list(map(tuple, connection.execute(query).all()))


def delete_lease(database: Database, lease_id: str) -> None:
    with database.writing() as connection:
        connection.execute(leases.delete().where(leases.c.id == storable_text(lease_id)))

"""Leases as plain rows, in which a site's hundreds of thousands are read and sent. It loads no database driver."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from orchestrator.leases.records import Account, LeaseKind, LeaseRecord
from orchestrator.records import Setting, State

RECORD_FIELDS = tuple(field.name for field in dataclasses.fields(LeaseRecord) if field.name != "account")
ACCOUNT_FIELDS = tuple(field.name for field in dataclasses.fields(Account))
LEASE_FIELDS = (*RECORD_FIELDS, *ACCOUNT_FIELDS)
JSON_FIELDS = ("setting", "gpu_energy_j", "saved_ci_j", "summary", "details")
PAGE = 2000

PackedLease = Sequence[Any]
"""LEASE_FIELDS as they are stored, with JSON_FIELDS as text."""
_ID, _CREATED_AT = LEASE_FIELDS.index("id"), LEASE_FIELDS.index("created_at")


def pack(lease: LeaseRecord) -> PackedLease:
    flat = lease.to_json()
    return [json.dumps(flat[name]) if name in JSON_FIELDS else flat[name] for name in LEASE_FIELDS]


def merged(stored: list[PackedLease], recent: Sequence[LeaseRecord], limit: int | None) -> list[PackedLease]:
    """Newest first. A recent record takes the place of its stored one."""
    if not recent:
        return stored
    latest = {row[_ID]: row for row in [*stored, *map(pack, recent)]}
    return sorted(latest.values(), key=lambda row: (row[_CREATED_AT], row[_ID]), reverse=True)[:limit]


def unpack(page: Sequence[PackedLease]) -> list[LeaseRecord]:
    if not page:
        return []
    columns: dict[str, Sequence[Any]] = dict(zip(LEASE_FIELDS, zip(*page, strict=True), strict=True))
    for name, parse in (("setting", lambda text: Setting.of(json.loads(text))), ("kind", LeaseKind), ("state", State)):
        parsed = {value: parse(value) for value in set(columns[name])}  # they have few values
        columns[name] = [parsed[value] for value in columns[name]]
    for name in JSON_FIELDS[1:]:  # as one document, a column is parsed several times faster
        columns[name] = json.loads(f"[{','.join(text or 'null' for text in columns[name])}]")
    columns["saved_ci_j"] = [interval and tuple(interval) for interval in columns["saved_ci_j"]]
    accounts = map(Account, *(columns[name] for name in ACCOUNT_FIELDS))
    return list(map(LeaseRecord, *(columns[name] for name in RECORD_FIELDS), accounts))

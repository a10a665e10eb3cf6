"""Leases as `status` and `watch` show them."""

import time
from collections.abc import Sequence
from typing import Any

from orchestrator import units
from orchestrator.cli import output
from orchestrator.leases.records import LeaseRecord, lease_note

COLUMNS = ("lease", "name", "kind", "state", "owner", "GPU", "setting", "power", "for", "note")
UUID_SHOWN = len("GPU-") + 8


def _title(lease: LeaseRecord) -> str:
    return f"{lease.name} (simulated)" if lease.simulated else lease.name


def _power_text(lease: LeaseRecord) -> str:
    """Of a lease that has ended, the mean: its last reading says little."""
    account, power_w = lease.account, lease.account.power_w
    if lease.ended_at is not None and account.energy_j is not None and account.time_s:
        power_w = account.energy_j / account.time_s
    return "" if power_w is None else f"{power_w:.0f} W"


def _age_text(lease: LeaseRecord) -> str:
    return units.duration_text((lease.ended_at or time.time()) - (lease.granted_at or lease.created_at))


def _row(lease: LeaseRecord) -> list[str]:
    gpus = ",".join(uuid[:UUID_SHOWN] for uuid in lease.uuids)
    setting = "" if lease.granted_at is None else str(lease.setting)
    who = [lease.id, _title(lease), lease.kind, lease.state, lease.owner]
    return [*who, gpus, setting, _power_text(lease), _age_text(lease), lease_note(lease)]


def line(lease: LeaseRecord) -> str:
    text = f"{_title(lease)} ({lease.id}), {lease.owner}'s {lease.kind}: {lease.state}"
    if lease.granted_at is not None:
        text += f", {_age_text(lease)} at {lease.setting}"
    if power := _power_text(lease):
        text += f", {power}"
    return "; ".join(filter(None, (text, lease_note(lease))))


def print_list(leases: Sequence[LeaseRecord]) -> None:
    columns = dict(zip(COLUMNS, zip(*map(_row, leases), strict=True), strict=True))
    filled = {name: cells for name, cells in columns.items() if any(cells)}
    output.table("", list(filled), list(zip(*filled.values(), strict=True)))


def live_lines(leases: Sequence[LeaseRecord]) -> list[Any]:
    from rich.text import Text

    return [Text(output.printable(line(lease))) for lease in leases]

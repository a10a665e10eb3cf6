"""`savings`: what leases used and saved. Energy is measured and savings are estimated, so they are never added up."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from orchestrator import units
from orchestrator.errors import InputError
from orchestrator.leases.leasing import each_recorded
from orchestrator.leases.records import SAVED_ON, LeaseKind, LeaseRecord, LenderReadings, Selection
from orchestrator.records import Json

JOULES_PER_KWH = 3.6e6


@dataclass
class Total:
    leases: int = 0
    hours: float = 0.0
    energy_kwh: float = 0.0
    unmetered: int = 0
    """Leases of which no energy is known."""
    estimated: int = 0
    """Leases that have an estimate of their saving."""
    saved_kwh: float = 0.0
    """The sum of those estimates. The other leases may have saved or lost."""
    saved_ci_kwh: tuple[float, float] | None = (0.0, 0.0)
    """The ends are summed as they are, since leases that rest on one sweep share its error. None if any lacks them."""

    def add(self, use: "_Use", energy_share: float = 1.0, saving_share: float = 1.0) -> None:
        hours, energy_kwh, saved_kwh, interval_kwh = use
        self.leases += 1
        self.hours += hours
        if energy_kwh is None:
            self.unmetered += 1
        else:
            self.energy_kwh += energy_share * energy_kwh
        if saved_kwh is None or not saving_share:
            return
        self.estimated += 1
        self.saved_kwh += saving_share * saved_kwh
        if self.saved_ci_kwh is None or interval_kwh is None:
            self.saved_ci_kwh = None
        else:
            low_kwh, high_kwh = self.saved_ci_kwh
            self.saved_ci_kwh = (low_kwh + saving_share * interval_kwh[0], high_kwh + saving_share * interval_kwh[1])


class _Use(NamedTuple):
    """What one lease counts for in the period."""

    hours: float
    energy_kwh: float | None
    saved_kwh: float | None
    saved_ci_kwh: tuple[float, float] | None


def _totals() -> dict[str, Total]:
    return defaultdict(Total)


@dataclass
class Totals:
    overall: Total = field(default_factory=Total)
    by_user: dict[str, Total] = field(default_factory=_totals)
    by_gpu: dict[str, Total] = field(default_factory=_totals)
    by_name: dict[str, Total] = field(default_factory=_totals)


def _share_since(lease: LeaseRecord, since: float | None) -> float:
    """A lease that began before the period counts with the part of its time that lies within."""
    time_s = lease.account.time_s
    if since is None or lease.granted_at is None or not time_s:
        return 1.0
    return min(1.0, max(0.0, (lease.granted_at + time_s - since) / time_s))


def _use_of(lease: LeaseRecord, since: float | None) -> tuple[_Use, dict[str, float]]:
    """With each GPU's joules. It has no more time and energy than its lender saw while the lease was in force."""
    account, lent = lease.account, LenderReadings.of(lease.account)
    time_s, energy_j, told_j = account.time_s or 0.0, account.energy_j, account.gpu_energy_j
    by_gpu = {uuid: 0.0 if lent else told_j.get(uuid, 0.0) for uuid in lease.uuids}
    if lent:
        time_s = min(time_s, lent.time_s)
        by_gpu |= {uuid: min(seen_j, told_j.get(uuid, seen_j)) for uuid, seen_j in lent.energy_j.items()}
        energy_j = energy_j and min(energy_j, sum(by_gpu.values()))
    share = _share_since(lease, since)
    kwh_a_joule, interval_j = share / JOULES_PER_KWH, account.saved_ci_j
    return _Use(
        share * time_s / 3600,
        energy_j and kwh_a_joule * energy_j,
        account.saved_j and kwh_a_joule * account.saved_j,
        interval_j and (kwh_a_joule * interval_j[0], kwh_a_joule * interval_j[1]),
    ), by_gpu


def _shares(by_gpu: dict[str, float]) -> dict[str, float]:
    total_j = sum(by_gpu.values())
    return {uuid: energy_j / total_j if total_j > 0 else 1 / len(by_gpu) for uuid, energy_j in by_gpu.items()}


def total_up(leases: Iterable[LeaseRecord], since: float | None = None) -> Totals:
    """Simulated leases, and those that were never granted, do not count."""
    totals = Totals()
    for lease in leases:
        if lease.simulated or lease.granted_at is None:
            continue
        use, by_gpu = _use_of(lease, since)
        for total in (totals.overall, totals.by_user[lease.owner], totals.by_name[lease.name]):
            total.add(use)
        shares = saving_shares = _shares(by_gpu)
        if isinstance(saved_on := lease.account.summary.get(SAVED_ON), list):
            saving_shares = _shares({uuid: by_gpu[uuid] for uuid in by_gpu if uuid in saved_on} or by_gpu)
        for uuid, share in shares.items():
            totals.by_gpu[uuid].add(use, share, saving_shares.get(uuid, 0.0))
    return totals


@dataclass(frozen=True)
class Savings:
    totals: Totals
    since: float | None
    price: float | None
    """Per kWh."""
    co2_g_per_kwh: float | None

    def cost(self, energy_kwh: float) -> float | None:
        return None if self.price is None else energy_kwh * self.price

    def co2_kg(self, energy_kwh: float) -> float | None:
        return None if self.co2_g_per_kwh is None else energy_kwh * self.co2_g_per_kwh / 1000

    def _total_json(self, total: Total) -> Json:
        return vars(total) | {
            "saved_ci_kwh": total.saved_ci_kwh if total.estimated else None,
            "cost": self.cost(total.energy_kwh),
            "saved_cost": self.cost(total.saved_kwh),
            "co2_kg": self.co2_kg(total.energy_kwh),
            "saved_co2_kg": self.co2_kg(total.saved_kwh),
        }

    def to_json(self) -> Json:
        totals = self.totals
        groups = (("by_user", "user", totals.by_user), ("by_gpu", "gpu_uuid", totals.by_gpu))
        return (
            self._total_json(totals.overall)
            | {"since": self.since}
            | {
                name: [{key: value} | self._total_json(total) for value, total in largest_first(group)]
                for name, key, group in (*groups, ("by_name", "name", totals.by_name))
            }
        )


def largest_first(group: dict[str, Total]) -> list[tuple[str, Total]]:
    return sorted(group.items(), key=lambda item: (-item[1].energy_kwh, item[0]))


def _start_of_period(text: str) -> float:
    try:
        return time.time() - units.seconds(text)
    except ValueError:
        try:
            return datetime.fromisoformat(text.strip()).timestamp()
        except (ValueError, OverflowError):
            raise InputError("--since: write a time within a year like 30d, or a date like 2026-01-31.") from None


def savings(
    since: str | None = None,
    price: float | None = None,
    co2_g_per_kwh: float | None = None,
    user: str | None = None,
    name: str | None = None,
) -> Savings:
    for option, value in (("--price", price), ("--co2", co2_g_per_kwh)):
        if value is not None and not (math.isfinite(value) and 0 <= value <= 1e9):
            raise InputError(f"{option}: give a number from 0 to a billion, for each kWh.")
    start = None if since is None else _start_of_period(since)
    recorded = each_recorded(Selection(name=name, owner=user, since=start))
    leases = (lease for lease in recorded if lease.kind != LeaseKind.SWEEP)  # their energy is in their runs
    return Savings(total_up(leases, start), start, price, co2_g_per_kwh)

"""`savings`: what leases used and saved. Energy is measured and savings are estimated, so they are never added up."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from orchestrator import units
from orchestrator.errors import InputError
from orchestrator.leases.leasing import recorded_leases
from orchestrator.leases.records import SAVED_ON, Account, LeaseKind, LeaseRecord, LenderReadings, Selection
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

    def add(self, account: Account, time_share: float, energy_share: float = 1.0, saving_share: float = 1.0) -> None:
        self.leases += 1
        if account.time_s is not None:
            self.hours += time_share * account.time_s / 3600
        if account.energy_j is None:
            self.unmetered += 1
        else:
            self.energy_kwh += time_share * energy_share * account.energy_j / JOULES_PER_KWH
        if account.saved_j is None or not saving_share:
            return
        scale = time_share * saving_share / JOULES_PER_KWH
        self.estimated += 1
        self.saved_kwh += scale * account.saved_j
        if self.saved_ci_kwh is None or account.saved_ci_j is None:
            self.saved_ci_kwh = None
        else:
            (low_kwh, high_kwh), (low_j, high_j) = self.saved_ci_kwh, account.saved_ci_j
            self.saved_ci_kwh = (low_kwh + scale * low_j, high_kwh + scale * high_j)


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


def _as_lent(lease: LeaseRecord) -> Account:
    """The account, with no more time and energy than its lender saw while the lease was in force."""
    account = lease.account
    if (lent := LenderReadings.of(account)) is None:
        return account
    time_s = None if account.time_s is None else min(account.time_s, lent.time_s)
    if account.energy_j is None:
        return replace(account, time_s=time_s)
    by_gpu = {uuid: min(seen_j, account.gpu_energy_j.get(uuid, seen_j)) for uuid, seen_j in lent.energy_j.items()}
    return replace(account, time_s=time_s, energy_j=min(account.energy_j, sum(by_gpu.values())), gpu_energy_j=by_gpu)


def _shares(account: Account, uuids: Sequence[str]) -> dict[str, float]:
    by_gpu = {uuid: account.gpu_energy_j.get(uuid, 0.0) for uuid in uuids}
    total_j = sum(by_gpu.values())
    return {uuid: energy_j / total_j if total_j > 0 else 1 / len(by_gpu) for uuid, energy_j in by_gpu.items()}


def total_up(leases: Iterable[LeaseRecord], since: float | None = None) -> Totals:
    """Simulated leases, and those that were never granted, do not count."""
    totals = Totals()
    for lease in leases:
        if lease.simulated or lease.granted_at is None:
            continue
        account, time_share, lent = _as_lent(lease), _share_since(lease, since), LenderReadings.of(lease.account)
        for total in (totals.overall, totals.by_user[lease.owner], totals.by_name[lease.name]):
            total.add(account, time_share)
        uuids = list(dict.fromkeys([*lease.uuids, *(lent.energy_j if lent else ())]))
        saved_on = account.summary.get(SAVED_ON)
        savers = [uuid for uuid in uuids if isinstance(saved_on, list) and uuid in saved_on]
        saving_shares = _shares(account, savers or uuids)
        for uuid, share in _shares(account, uuids).items():
            totals.by_gpu[uuid].add(account, time_share, share, saving_shares.get(uuid, 0.0))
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
    leases = recorded_leases(Selection(name=name, owner=user, since=start))
    leases = [lease for lease in leases if lease.kind != LeaseKind.SWEEP]  # their energy is in their runs
    return Savings(total_up(leases, start), start, price, co2_g_per_kwh)

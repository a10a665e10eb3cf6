"""What leases used and saved. Energy is measured and savings are estimated, so the two are never added up."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from orchestrator.lease.records import LeaseRecord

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

    def add(self, lease: LeaseRecord, time_share: float, energy_share: float) -> None:
        account = lease.account
        self.leases += 1
        if account.time_s is not None:
            self.hours += time_share * account.time_s / 3600
        scale = time_share * energy_share / JOULES_PER_KWH
        if account.energy_j is None:
            self.unmetered += 1
        else:
            self.energy_kwh += scale * account.energy_j
        if account.saved_j is None:
            return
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


def _share_of(lease: LeaseRecord) -> Callable[[str], float]:
    by_gpu = {uuid: lease.account.gpu_energy_j.get(uuid, 0.0) for uuid in lease.uuids}
    total_j = sum(by_gpu.values())
    return lambda uuid: by_gpu[uuid] / total_j if total_j > 0 else 1 / len(by_gpu)


def total_up(leases: Iterable[LeaseRecord], since: float | None = None) -> Totals:
    """Simulated leases, and those that were never granted, do not count."""
    totals = Totals()
    for lease in leases:
        if lease.simulated or lease.granted_at is None:
            continue
        time_share, share_of = _share_since(lease, since), _share_of(lease)
        for total in (totals.overall, totals.by_user[lease.owner], totals.by_name[lease.name]):
            total.add(lease, time_share, 1.0)
        for uuid in lease.uuids:
            totals.by_gpu[uuid].add(lease, time_share, share_of(uuid))
    return totals

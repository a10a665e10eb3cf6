"""`savings`: the totals of the leases on record, in energy, money and carbon."""

import math
import time
from dataclasses import dataclass
from datetime import datetime

from orchestrator import units
from orchestrator.app.leasing import recorded_leases
from orchestrator.errors import InputError
from orchestrator.lease.records import LeaseKind
from orchestrator.lease.selection import Selection
from orchestrator.lease.totals import Total, Totals, total_up
from orchestrator.records import Json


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

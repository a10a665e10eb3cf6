"""`savings`: what jobs used and saved. Energy is measured and savings are estimated, so they are never added up.

A watched node's energy is in the account's rows. A lease adds its saving, and whatever energy no watcher counted.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any, NamedTuple

from orchestrator.errors import InputError
from orchestrator.leases.leasing import each_recorded
from orchestrator.leases.records import SAVED_ON, LeaseKind, LeaseRecord, LenderReadings, Selection
from orchestrator.paths import Home
from orchestrator.records import Json
from orchestrator.results.listing import end_of, start_of
from orchestrator.transport import Route, Transport, transports
from orchestrator.usage.records import AMOUNTS, GROUPINGS, JOB_DETAILS, NO_JOB, Period

JOULES_PER_KWH = 3.6e6
USUAL_GROUPINGS = ("user", "gpu", "name")
KEY_NAMES = {"user": ("user",), "job": ("job", "user"), "gpu": ("gpu_uuid",)}
"""In JSON and CSV, where that is not the grouping's own name."""
ASKED_FOR = ",".join((LeaseKind.EXEC, LeaseKind.PYTHON, LeaseKind.TUNE))
"""A sweep's energy is in its runs, and an adopted job's saving in the account's rows."""

Key = tuple[str, ...]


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
    watched_gpu_hours: float = 0.0
    watched_kwh: float = 0.0
    """The part of `energy_kwh` that a node's watcher counted. The next three describe only that."""
    idle_kwh: float = 0.0
    shared_kwh: float = 0.0
    could_save_kwh: float = 0.0
    """A rough estimate of what tuning would have saved, while the site only watched."""

    @property
    def is_empty(self) -> bool:
        return not (self.leases or self.watched_gpu_hours)

    @property
    def is_metered(self) -> bool:
        return bool(self.watched_kwh) or self.unmetered < self.leases

    @property
    def has_saving(self) -> bool:
        return bool(self.estimated or self.saved_kwh)

    def _add_saving(self, saved_kwh: float, interval_kwh: tuple[float, float] | None) -> None:
        self.saved_kwh += saved_kwh
        if self.saved_ci_kwh is None or interval_kwh is None:
            self.saved_ci_kwh = None
        else:
            self.saved_ci_kwh = (self.saved_ci_kwh[0] + interval_kwh[0], self.saved_ci_kwh[1] + interval_kwh[1])

    def add(self, use: "_Use", energy_share: float = 1.0, saving_share: float = 1.0) -> None:
        hours, energy_kwh, saved_kwh, interval_kwh = use
        self.leases += 1
        self.hours += hours
        if energy_kwh is None:
            self.unmetered += 1
        else:
            self.energy_kwh += energy_share * energy_kwh
        if saved_kwh is not None and saving_share:
            self.estimated += 1
            interval_kwh = interval_kwh and (saving_share * interval_kwh[0], saving_share * interval_kwh[1])
            self._add_saving(saving_share * saved_kwh, interval_kwh)

    def add_watched(self, amounts: Sequence[Any]) -> None:
        """They are the sums of AMOUNTS."""
        time_s, energy_j, idle_j, shared_j, could_save_j, tunings, saved_j, low_j, high_j = amounts
        self.watched_gpu_hours += time_s / 3600
        if energy_j is not None:
            self.energy_kwh += energy_j / JOULES_PER_KWH
            self.watched_kwh += energy_j / JOULES_PER_KWH
        self.idle_kwh += idle_j / JOULES_PER_KWH
        self.shared_kwh += shared_j / JOULES_PER_KWH
        self.could_save_kwh += could_save_j / JOULES_PER_KWH
        if saved_j is not None:
            self.leases += tunings
            self.estimated += tunings
            self._add_saving(saved_j / JOULES_PER_KWH, (low_j / JOULES_PER_KWH, high_j / JOULES_PER_KWH))


class _Use(NamedTuple):
    """What one lease counts for in the period."""

    hours: float
    energy_kwh: float | None
    saved_kwh: float | None
    saved_ci_kwh: tuple[float, float] | None


def _use_of(lease: LeaseRecord, lent: LenderReadings | None, share: float) -> tuple[_Use, dict[str, float]]:
    """With each GPU's joules. It has no more time and energy than its lender saw while the lease was in force."""
    account = lease.account
    time_s, energy_j, told_j = account.time_s or 0.0, account.energy_j, account.gpu_energy_j
    by_gpu = {uuid: 0.0 if lent else told_j.get(uuid, 0.0) for uuid in lease.uuids}
    if lent:
        time_s = min(time_s, lent.time_s)
        by_gpu |= {uuid: min(seen_j, told_j.get(uuid, seen_j)) for uuid, seen_j in lent.energy_j.items()}
        energy_j = energy_j and max(0.0, min(energy_j, sum(by_gpu.values())) - lent.watched_j)
        if energy_j is None and lent.watched_j:
            energy_j = 0.0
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


@dataclass
class Totals:
    overall: Total
    groups: dict[str, dict[Key, Total]]
    """By the name of a grouping."""
    jobs: dict[Key, dict[str, str | None]] = field(default_factory=dict)
    """JOB_DETAILS, for the groups by job."""

    @classmethod
    def by(cls, groupings: Iterable[str]) -> "Totals":
        return cls(Total(), {name: defaultdict(Total) for name in groupings})

    def add_lease(self, lease: LeaseRecord, period: Period) -> None:
        """A simulated lease, and one that was never granted, do not count. A long one counts with its part within."""
        if lease.simulated or lease.granted_at is None:
            return
        if not (share := period.share_of(lease.granted_at, lease.granted_at + (lease.account.time_s or 0.0))):
            return
        lent = LenderReadings.of(lease.account)
        use, by_gpu = _use_of(lease, lent, share)
        self.overall.add(use)
        for name, group in self.groups.items():
            if name == "gpu":
                shares = saving_shares = _shares(by_gpu)
                if isinstance(saved_on := lease.account.summary.get(SAVED_ON), list):
                    saving_shares = _shares({uuid: by_gpu[uuid] for uuid in by_gpu if uuid in saved_on} or by_gpu)
                for uuid, energy_share in shares.items():
                    group[uuid,].add(use, energy_share, saving_shares.get(uuid, 0.0))
            elif name == "job":
                key = (lent and lent.job or lease.id, lease.owner)
                group[key].add(use)
                day = date.fromtimestamp(lease.ended_at or lease.granted_at).isoformat()
                details = self.jobs.setdefault(key, dict.fromkeys(JOB_DETAILS) | {"host": lease.host, "day": day})
                done = f"{'tuned' if lease.account.summary.get('tuned') else f'run at {lease.setting}'} as {lease.id}"
                details |= {"name": lease.name, "note": details["note"] or done}
            elif name == "day":
                group[date.fromtimestamp(lease.granted_at).isoformat(),].add(use)
            else:
                group[getattr(lease, GROUPINGS[name][0]),].add(use)

    def add_watched(self, by: str, rows: Iterable[Sequence[Any]]) -> None:
        """Every grouping covers all the rows, so only the first counts overall."""
        group, width, is_first = self.groups[by], len(GROUPINGS[by]), by == next(iter(self.groups))
        first_amount = -len(AMOUNTS)
        for row in rows:
            key, amounts = tuple([part or NO_JOB for part in row[:width]]), row[first_amount:]
            group[key].add_watched(amounts)
            if is_first:
                self.overall.add_watched(amounts)
            if by == "job":
                details = row[width:first_amount] if row[0] else [None] * len(JOB_DETAILS)
                if known := self.jobs.get(key):
                    details = [max(new or "", old or "") for new, old in zip(details, known.values(), strict=True)]
                self.jobs[key] = {name: value or None for name, value in zip(JOB_DETAILS, details, strict=True)}

    def largest_first(self, by: str) -> list[tuple[Key, Total]]:
        return sorted(self.groups[by].items(), key=lambda item: (-item[1].energy_kwh, item[0]))


@dataclass(frozen=True)
class Savings:
    totals: Totals
    period: Period
    price: float | None
    """Per kWh."""
    co2_g_per_kwh: float | None

    def cost(self, energy_kwh: float) -> float | None:
        return None if self.price is None else energy_kwh * self.price

    def co2_kg(self, energy_kwh: float) -> float | None:
        return None if self.co2_g_per_kwh is None else energy_kwh * self.co2_g_per_kwh / 1000

    def _total_json(self, total: Total) -> Json:
        return vars(total) | {
            "saved_ci_kwh": total.saved_ci_kwh if total.has_saving else None,
            "cost": self.cost(total.energy_kwh),
            "saved_cost": self.cost(total.saved_kwh),
            "co2_kg": self.co2_kg(total.energy_kwh),
            "saved_co2_kg": self.co2_kg(total.saved_kwh),
        }

    def _rows(self, by: str) -> Iterator[tuple[Json, Total]]:
        names, jobs = KEY_NAMES.get(by, (by,)), self.totals.jobs if by == "job" else {}
        for key, total in self.totals.largest_first(by):
            yield {**dict(zip(names, key, strict=True)), **jobs.get(key, {}), **self._total_json(total)}, total

    def rows(self, by: str) -> list[Json]:
        return [row for row, _ in self._rows(by)]

    def csv_table(self, by: str) -> tuple[list[str], Iterator[Json]]:
        """An interval is two columns, and what is not known is empty."""
        names = [*KEY_NAMES.get(by, (by,)), *(JOB_DETAILS if by == "job" else ())]
        names += ["energy_kwh", "cost", "co2_kg", "saved_kwh", "saved_low_kwh", "saved_high_kwh", "saved_cost"]
        names += ["saved_co2_kg", "watched_kwh", "watched_gpu_hours", "idle_kwh", "shared_kwh", "could_save_kwh"]
        names += ["leases", "hours"]

        def spelt_out(row: Json, total: Total) -> Json:
            row["saved_low_kwh"], row["saved_high_kwh"] = row["saved_ci_kwh"] or (None, None)
            if not total.has_saving:
                row["saved_kwh"] = row["saved_cost"] = row["saved_co2_kg"] = None
            if not total.is_metered:
                row["energy_kwh"] = row["cost"] = row["co2_kg"] = None
            return row

        return names, itertools.starmap(spelt_out, self._rows(by))

    def to_json(self) -> Json:
        groups = {f"by_{by}": self.rows(by) for by in self.totals.groups}
        return self._total_json(self.totals.overall) | self.period._asdict() | groups


def _period(since: str | None, until: str | None) -> Period:
    moments = []
    for option, text, moment_of in (("--since", since, start_of), ("--until", until, end_of)):
        try:
            moments.append(None if text is None else moment_of(text))
        except ValueError as error:
            raise InputError(f"{option}: {error}.") from None
    period = Period(*moments)
    if period.since is not None and period.until is not None and period.until <= period.since:
        raise InputError("--until: it is not after --since. Swap them.")
    return period


def usage_service() -> Transport:
    """Only a daemon writes the account, so the caller's own database is read only where none answers."""
    home = Home.find()

    def own_routes() -> list[Route]:
        from orchestrator.store.archive import Archive
        from orchestrator.usage.service import UsageService

        return UsageService(Archive(home)).routes()

    return transports(home, own_routes)[0]


def savings(
    since: str | None = None,
    price: float | None = None,
    co2_g_per_kwh: float | None = None,
    user: str | None = None,
    name: str | None = None,
    until: str | None = None,
    groupings: Sequence[str] = USUAL_GROUPINGS,
) -> Savings:
    for option, value in (("--price", price), ("--co2", co2_g_per_kwh)):
        if value is not None and not (math.isfinite(value) and 0 <= value <= 1e9):
            raise InputError(f"{option}: give a number from 0 to a billion, for each kWh.")
    period, totals, service = _period(since, until), Totals.by(groupings), usage_service()
    asked: Json = period._asdict() | {"owner": user, "name": name}
    query = {key: value for key, value in asked.items() if value is not None}
    for by in groupings:
        totals.add_watched(by, service.call("usage-sums", by=by, **query))
    for lease in each_recorded(Selection(name=name, kind=ASKED_FOR, owner=user, since=period.since)):
        totals.add_lease(lease, period)
    return Savings(totals, period, price, co2_g_per_kwh)

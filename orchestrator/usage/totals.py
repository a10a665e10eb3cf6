"""Adding up the account's rows and the leases, overall and by user, job, name, node, GPU or day.

A watched node's energy is in the account's rows. A lease adds its saving, and whatever energy no watcher counted.
A year of a cluster has a million jobs, so the groups are kept as Arrow's columns.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from datetime import date
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from orchestrator.leases.records import SAVED_ON, LeaseRecord, LenderReadings
from orchestrator.usage.records import AMOUNTS, GROUPINGS, JOB_DETAILS, JOULES_PER_KWH, NO_JOB, Period

KEY_NAMES = {"user": ("user",), "job": ("job", "user"), "gpu": ("gpu_uuid",)}
"""In JSON and CSV, where that is not the grouping's own name."""
MOST_LEASES_NOTED = 3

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
    saved_low_kwh: float | None = 0.0
    saved_high_kwh: float | None = 0.0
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

    @property
    def saved_ci_kwh(self) -> tuple[float, float] | None:
        low_kwh, high_kwh = self.saved_low_kwh, self.saved_high_kwh
        return None if low_kwh is None or high_kwh is None else (low_kwh, high_kwh)

    def plus(self, figures: Mapping[str, Any]) -> "Total":
        """`figures` has every field, and may have more."""
        return replace(self, **{name: own + figures[name] for name, own in vars(self).items() if own is not None})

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
            self.saved_kwh += saving_share * saved_kwh
            if interval_kwh is None or self.saved_low_kwh is None or self.saved_high_kwh is None:
                self.saved_low_kwh = self.saved_high_kwh = None
            else:
                self.saved_low_kwh += saving_share * interval_kwh[0]
                self.saved_high_kwh += saving_share * interval_kwh[1]


FIGURES = {field.name: pa.int64() if field.type is int else pa.float64() for field in fields(Total)}


def _watched_figures(sums: pa.Table) -> dict[str, pa.ChunkedArray]:
    """The fields of `Total` from the sums of AMOUNTS. Those that it leaves out are 0."""

    def kwh(name: str) -> pa.ChunkedArray:
        return pc.divide(sums[f"{name}_j"].fill_null(0.0), JOULES_PER_KWH)

    return {
        "leases": sums["tunings"],
        "estimated": sums["tunings"],
        "watched_gpu_hours": pc.divide(sums["time_s"], 3600.0),
        "watched_kwh": kwh("energy"),
    } | {
        f"{name}_kwh": kwh(name)
        for name in ("energy", "saved", "saved_low", "saved_high", "idle", "shared", "could_save")
    }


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


def key_names(by: str) -> tuple[str, ...]:
    return KEY_NAMES.get(by, (by,))


def text_names(by: str) -> tuple[str, ...]:
    """The columns of a grouping that come before its figures."""
    return (*key_names(by), *(JOB_DETAILS if by == "job" else ()))


def _watched_table(by: str, pages: Sequence[str]) -> pa.Table:
    texts = dict.fromkeys(text_names(by), pa.string())
    types = texts | dict.fromkeys(AMOUNTS, pa.float64())
    sums = pyarrow.csv.read_csv(
        pa.BufferReader("".join([",".join(types), "\n", *pages]).encode()),
        parse_options=pyarrow.csv.ParseOptions(newlines_in_values=True),
        convert_options=pyarrow.csv.ConvertOptions(column_types=types, null_values=[""], strings_can_be_null=True),
    )
    has_job = sums[0].is_valid()
    columns = {name: pc.if_else(has_job, sums[name], None) for name in texts}
    figures, zeros = _watched_figures(sums), pa.repeat(0, len(sums))
    return pa.table(columns | {name: figures.get(name, zeros).cast(kind) for name, kind in FIGURES.items()})


class Group(NamedTuple):
    key: Key
    total: Total
    job: dict[str, str | None]
    """JOB_DETAILS, for a group by job."""


class Totals:
    def __init__(self, watched: Mapping[str, Sequence[str]], leases: Iterable[LeaseRecord], period: Period) -> None:
        """`watched` has the pages of `usage-sums` for each grouping that is wanted."""
        self.overall = Total()
        self._leased: dict[str, dict[Key, Total]] = {by: defaultdict(Total) for by in watched}
        self._leased_jobs: dict[Key, dict[str, str | None]] = {}
        for lease in leases:
            self._add_lease(lease, period)
        tables = {by: _watched_table(by, pages) for by, pages in watched.items()}
        every_row = next(iter(tables.values()))
        self.overall = self.overall.plus({name: pc.sum(every_row[name], min_count=0).as_py() for name in FIGURES})
        self.tables = {by: self._with_leases(by, table) for by, table in tables.items()}
        """Each has `text_names` and then the fields of `Total`, with the largest user of energy first."""

    def _add_lease(self, lease: LeaseRecord, period: Period) -> None:
        """A simulated lease, and one that was never granted, do not count. A long one counts with its part within."""
        if lease.simulated or lease.granted_at is None:
            return
        if not (share := period.share_of(lease.granted_at, lease.granted_at + (lease.account.time_s or 0.0))):
            return
        lent = LenderReadings.of(lease.account)
        use, by_gpu = _use_of(lease, lent, share)
        self.overall.add(use)
        for name, group in self._leased.items():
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
                done = f"{'tuned' if lease.account.summary.get('tuned') else f'run at {lease.setting}'} as {lease.id}"
                details = self._leased_jobs.setdefault(key, {"host": lease.host, "day": day, "name": lease.name})
                if group[key].leases <= MOST_LEASES_NOTED + 1:
                    done = done if group[key].leases <= MOST_LEASES_NOTED else "under other leases too"
                    details["note"] = ", ".join(filter(None, [details.get("note"), done]))
            elif name == "day":
                group[date.fromtimestamp(lease.granted_at).isoformat(),].add(use)
            else:
                group[getattr(lease, GROUPINGS[name][0]),].add(use)

    def _with_leases(self, by: str, table: pa.Table) -> pa.Table:
        names = key_names(by)
        if leased := self._leased[by]:
            is_leased = pc.is_in(table[0], pa.array({key[0] for key in leased}))
            rows = {tuple(row[name] for name in names): row for row in table.filter(is_leased).to_pylist()}
            for key, total in leased.items():
                watched, details = rows.get(key, {}), self._leased_jobs[key] if by == "job" else {}
                # A lease knows its job's name best, and the watcher all else.
                told = {name: value for name, value in details.items() if name == "name" or not watched.get(name)}
                if watched.get("note"):
                    told["note"] = f"{details['note']}; also {watched['note']}"
                figures = vars(total.plus(watched) if watched else total)
                rows[key] = watched | dict(zip(names, key, strict=True)) | told | figures
            merged = pa.Table.from_pylist(list(rows.values()), table.schema)
            table = pa.concat_tables([table.filter(pc.invert(is_leased)), merged])
        for place, name in enumerate(names):  # only now, since a job may have that very name
            table = table.set_column(place, name, table[name].fill_null(NO_JOB))
        return table.combine_chunks().sort_by([("energy_kwh", "descending"), *((name, "ascending") for name in names)])

    def largest_first(self, by: str, most: int | None = None) -> list[Group]:
        table, width = self.tables[by].slice(0, most), len(key_names(by))
        rows = zip(*(column.to_pylist() for column in table.columns), strict=True)
        first = len(text_names(by))
        return [
            Group(row[:width], Total(*row[first:]), dict(zip(JOB_DETAILS, row[width:first], strict=False)))
            for row in rows
        ]

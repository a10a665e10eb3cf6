"""Turning readings into rows of the account. Each joule of a reading goes into exactly one row.

A row holds sums and is stored whole under its own id, so storing it twice counts nothing twice.
"""

import secrets
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import replace
from datetime import date, datetime, timedelta
from typing import NamedTuple

from orchestrator.leases.records import LeaseRecord, lease_note
from orchestrator.spec.nights import wall_moment
from orchestrator.units import duration_text
from orchestrator.usage.records import CardReading, NodeJob, Share, Usage

NOBODY = (Share(NodeJob()),)
KEPT_S = 120.0
"""A stored row is forgotten after this long with no reading. A job that comes back begins another."""
MOST_EARLIER = 2
MOST_REMEMBERED = 256
"""A job's note tells of its latest tuning, and of its MOST_EARLIER longest among the node's last MOST_REMEMBERED."""
MOST_USERS = 100
OTHERS = "(others)"
"""The running totals name no more users than that, and count the rest under this name."""


def figures_text(lease: LeaseRecord) -> str:
    """Of an adopted job's tuning, which covers only a part of the job."""
    figures = lease_note(replace(lease, reason=None))
    text = f"{figures} in that time" if figures else "no saving is claimed"
    return f"{text}. {lease.reason.removesuffix('.')}" if lease.reason else text


class _EndedTuning(NamedTuple):
    time_s: float
    job: str
    text: str


class NodeLedger:
    def __init__(self, host: str) -> None:
        self._host = host
        self._open: dict[tuple[str, NodeJob], tuple[Usage, float]] = {}
        """By card and job, the row that takes readings, and the midnight at which it closes."""
        self.unstored: dict[str, Usage] = {}
        self.latest: dict[str, CardReading] = {}
        self.by_user: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.by_gpu: defaultdict[str, Counter[str]] = defaultdict(Counter)
        """Joules since the start, by the names of a row's fields."""
        self._tunings: dict[str, tuple[NodeJob, LeaseRecord]] = {}
        """By lease, those whose last account is yet to come."""
        self._ended: deque[_EndedTuning] = deque(maxlen=MOST_REMEMBERED)

    def jobs(self) -> list[tuple[str, Share]]:
        """With its card, each job of which more is to be entered."""
        seen = [(reading.uuid, share) for reading in self.latest.values() for share in reading.shares]
        present = {share.job.id for _, share in seen}
        left = [(lease.uuids[0], Share(job, 0.0)) for job, lease in self._tunings.values() if job.id not in present]
        return seen + left

    def interrupt(self) -> None:
        """The watcher has gone, and its tunings with it."""
        self.latest.clear()
        self._tunings.clear()

    def _new_row(self, row_id: str, uuid: str, job: NodeJob, began_at: float) -> Usage:
        day = date.fromtimestamp(began_at).isoformat()
        return Usage(row_id, self._host, uuid, job.id, job.owner, job.name, job.place, day, began_at, began_at)

    def _row_for(self, reading: CardReading, job: NodeJob) -> Usage:
        began_at = reading.ended_at - reading.time_s
        row, closes_at = self._open.get((reading.uuid, job), (None, 0.0))
        if row is None or not row.began_at - KEPT_S <= began_at < closes_at:  # the first if the clock was set back
            row = self._new_row(f"u{secrets.token_hex(10)}", reading.uuid, job, began_at)
            closes_at = wall_moment(date.fromtimestamp(began_at), timedelta(days=1), None)
            self._open[reading.uuid, job] = row, closes_at
        row.ended_at = max(row.ended_at, min(reading.ended_at, closes_at))
        return row

    def _count(self, owner: str, uuid: str, **joules: float) -> None:
        is_named = owner in self.by_user or len(self.by_user) < MOST_USERS
        self.by_user[owner if is_named else OTHERS].update(joules)
        self.by_gpu[uuid].update(joules)

    def enter(self, reading: CardReading) -> None:
        self.latest[reading.uuid] = reading
        for job, fraction, note, _ in reading.shares or NOBODY:
            row = self._row_for(reading, job)
            self.unstored[row.id] = row
            row.time_s += reading.time_s
            row.note = note
            if reading.energy_j is None:
                continue
            energy_j, could_save_j = fraction * reading.energy_j, fraction * reading.could_save_j
            idle_j = fraction * reading.idle_j
            row.energy_j = (row.energy_j or 0.0) + energy_j
            row.idle_j += idle_j
            row.could_save_j += could_save_j
            if reading.split:
                row.shared_j += energy_j
                # Idle time is always split evenly, which says less of the method than a working time's split.
                row.split = row.split if reading.utilization_pct == 0 and row.split else reading.split.value
            self._count(job.owner, reading.uuid, energy_j=energy_j, idle_j=idle_j, could_save_j=could_save_j)

    def rename(self, job: NodeJob, name: str, since: float) -> None:
        """Give a lease's name to those of the job's rows that began since then."""
        for (_, its_job), (row, _) in self._open.items():
            if its_job == job and row.began_at >= since and (row.name, row.note) != (name, ""):
                row.name, row.note = name, ""
                self.unstored[row.id] = row

    def enter_tuning(self, job: NodeJob, lease: LeaseRecord) -> None:
        """What an adopted job has saved so far. Its energy is in the rows of its readings."""
        account, uuids = lease.account, lease.uuids
        if lease.granted_at is None or lease.ended_at is None or not uuids:
            return
        text = f"as {lease.id} for {duration_text(account.time_s)}: {figures_text(lease)}"
        before = sorted((one for one in self._ended if one.job == job.id), reverse=True)[:MOST_EARLIER]
        # A job shows the greatest of its rows' notes, which the date makes the latest.
        when = f"{datetime.fromtimestamp(lease.granted_at):%F %T}"
        note = ". Earlier it was tuned ".join([f"tuned on {when} {text}", *(one.text for one in before)])
        earlier = self._tunings.pop(lease.id, None)
        new_j = (account.saved_j or 0.0) - ((earlier[1].account.saved_j or 0.0) if earlier else 0.0)
        if account.final:
            self._ended.append(_EndedTuning(account.time_s or 0.0, job.id, text))
        else:
            self._tunings[lease.id] = job, lease
        for place, uuid in enumerate(uuids):
            row = self._new_row(f"{lease.id}-{place}", uuid, job, lease.granted_at)
            row.ended_at, row.note = lease.ended_at, note
            if account.saved_j is not None and account.saved_ci_j is not None:
                row.tunings = int(place == 0)
                row.saved_j, row.saved_low_j, row.saved_high_j = (
                    total_j / len(uuids) for total_j in (account.saved_j, *account.saved_ci_j)
                )
            self.unstored[row.id] = row
            self._count(job.owner, uuid, saved_j=new_j / len(uuids))

    def to_store(self) -> list[Usage]:
        """Copies of the rows that the database lacks as they now are."""
        return list(map(replace, self.unstored.values()))

    def stored(self, rows: Iterable[Usage], now: float) -> None:
        for row in rows:
            if self.unstored.get(row.id) == row:
                del self.unstored[row.id]
        self._open = {key: entry for key, entry in self._open.items() if entry[0].ended_at > now - KEPT_S}

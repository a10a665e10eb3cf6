"""Backing up, copying and pruning a database."""

import contextlib
import itertools
import math
import sqlite3
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import sqlalchemy as sa

from orchestrator.errors import InputError, NotFoundError, UnavailableError, no_such_sweep
from orchestrator.paths import drafted
from orchestrator.records import ENDED, Labelled, Run, RunStatus, Sample, Sweep
from orchestrator.store.database import Database
from orchestrator.store.schema import gpu_usage, leases, runs, samples, sweeps
from orchestrator.store.sqlite_file import OpenFile
from orchestrator.store.store import Store, insert_samples, put_rows

USAGE_PAGE = 5000


class Copied(NamedTuple):
    """Counts of sweeps, and of the leases that were copied or updated."""

    copied: int
    updated: int
    skipped: int
    leases: int


def _is_behind(copy: Sweep, original: Sweep) -> bool:
    """A copy that has gone on by itself, as after a move to Postgres, is not set back."""
    if copy.runs_done != original.runs_done:
        return copy.runs_done < original.runs_done
    return original.state in ENDED and (copy.state not in ENDED or (copy.ended_at or 0) < (original.ended_at or 0))


def _is_relabelled(copy: Sweep, original: Sweep) -> bool:
    """Whether the original was renamed or tagged later than the copy. Release 0.2 did not note when."""
    ours, theirs = (Labelled.of(sweep.name, sweep.provenance) for sweep in (copy, original))
    is_later = theirs.provenance.get("labelled_at", 0) >= ours.provenance.get("labelled_at", 0)
    return is_later and ours != theirs and "tags" in theirs.provenance


def _whole(source: Store, sweep_id: str) -> Sweep:
    """Raises NotFoundError if it has been deleted since it was listed."""
    for sweep in source.records([sweep_id]):
        return sweep
    raise no_such_sweep(sweep_id)


def _copy_whole(source: Store, target: Store, sweep: Sweep) -> None:
    measured = list(source.runs(sweep.id))
    sweep.runs_done = sum(run.status == RunStatus.FINISHED for run in measured)  # it may still be running

    def with_samples() -> Iterator[tuple[Run, Iterable[Sample]]]:
        yield from ((run, source.samples(run.id or 0)) for run in measured)
        _whole(source, sweep.id)  # a part of a sweep that was deleted meanwhile is not kept

    target.add_whole(sweep, with_samples())


def _catch_up(source: Store, target: Store, sweep: Sweep) -> None:
    present = {(run.point.key, run.repeat, run.attempt) for run in target.runs(sweep.id)}
    for run in source.runs(sweep.id):
        if (run.point.key, run.repeat, run.attempt) not in present:
            target.add_run(sweep.id, run, source.samples(run.id or 0))
    target.put_state(sweep)


def _bring(
    source: Store, target: Store, sweep: Sweep, present: Sweep | None
) -> Literal["copied", "updated", "skipped"]:
    if present is None:
        try:
            _copy_whole(source, target, _whole(source, sweep.id))
        except sa.exc.IntegrityError:  # another copy was first
            return "skipped"
        return "copied"
    if is_behind := _is_behind(present, sweep):
        _catch_up(source, target, _whole(source, sweep.id))
    if is_relabelled := _is_relabelled(present, sweep):
        target.change_labels(sweep.id, lambda _: Labelled.of(sweep.name, sweep.provenance))
    return "updated" if is_behind or is_relabelled else "skipped"


def _progress_of_leases(database: Database) -> dict[str, tuple[bool, bool, bool, float]]:
    """By id. Of two records of one lease, the later compares higher."""
    query = sa.select(leases.c.id, leases.c.ended_at, leases.c.final, leases.c.granted_at, leases.c.time_s)
    with database.reading() as connection:
        return {
            row.id: (row.ended_at is not None, row.final, row.granted_at is not None, row.time_s or 0)
            for row in connection.execute(query)
        }


def _copy_leases(source: Database, target: Database) -> int:
    present = _progress_of_leases(target)
    lacking = [
        lease_id
        for lease_id, progress in _progress_of_leases(source).items()
        if lease_id not in present or present[lease_id] < progress
    ]
    for lease_id in lacking:  # one by one, because their details are large
        with source.reading() as connection:
            row = connection.execute(leases.select().where(leases.c.id == lease_id)).mappings().first()
        if row is not None:
            put_rows(target, leases, [dict(row)])
    return len(lacking)


def _copy_usage(source: Database, target: Database) -> None:
    """A row only grows, so the one that ends later is the later."""
    after = ""
    while True:
        with source.reading() as connection:
            page = gpu_usage.select().where(gpu_usage.c.id > after).order_by(gpu_usage.c.id).limit(USAGE_PAGE)
            rows = connection.execute(page).mappings().all()
        if not rows:
            return
        with target.reading() as connection:
            known = sa.select(gpu_usage.c.id, gpu_usage.c.ended_at).where(gpu_usage.c.id.in_([r["id"] for r in rows]))
            present = {row.id: row.ended_at for row in connection.execute(known)}
        if lacking := [dict(row) for row in rows if present.get(row["id"], -math.inf) < row["ended_at"]]:
            put_rows(target, gpu_usage, lacking)
        after = rows[-1]["id"]


def copy(source: Store, target: Store) -> Copied:
    """Copy each sweep and lease that the target lacks, whole or not at all, and complete those copied unfinished."""
    present = {sweep.id: sweep for sweep in target.sweeps()}
    counts: Counter[str] = Counter()
    for sweep in reversed(source.sweeps()):
        with contextlib.suppress(NotFoundError):
            counts[_bring(source, target, sweep, present.get(sweep.id))] += 1
    _copy_usage(source.database, target.database)
    lease_count = _copy_leases(source.database, target.database)
    return Copied(counts["copied"], counts["updated"], counts["skipped"], lease_count)


class DeletionGuard:
    """Watches over a SQLite database for as long as sweeps may write to it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._file: OpenFile | None = None

    def check(self) -> bool:
        """Bring the database back if it was deleted, and say whether it was."""
        path = self._store.database.file
        if path is None:
            return False
        try:
            deleted = self._file is not None and self._file.deleted
            if self._file and deleted:
                self._bring_back(self._file)
            self._store.database.prepare()
            if self._file is None:
                self._file = OpenFile(path)
        except (sqlite3.Error, OSError) as error:
            raise UnavailableError(f"The database {path} cannot be opened or put back: {error}") from None
        return deleted

    def _bring_back(self, file: OpenFile) -> None:
        if rescued := file.bring_back():
            source = Store(f"sqlite:///{rescued}")
            copy(source, self._store)
            source.database.close()
            rescued.unlink()
        self.close()

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None


def backup(source: Store, path: Path) -> None:
    """Write a SQLite file, from either engine, while sweeps go on."""
    if path.exists():
        raise InputError(f"{path} exists already. Choose a new name, so that no backup is overwritten.")
    with drafted(path) as draft:
        target = Store(f"sqlite:///{draft}")
        copy(source, target)
        target.database.close()


def thinned(rows: Iterable[Sample], period_s: float) -> Iterator[Sample]:
    """One row for each period: its mean power, and the last of each other reading."""
    for _, bucket in itertools.groupby(rows, lambda row: (row.gpu, row.t_us // max(1, round(period_s * 1e6)))):
        columns = [[value for value in column if value is not None] for column in zip(*bucket, strict=True)]
        last = Sample._make(column[-1] if column else None for column in columns)
        yield last._replace(power_mw=round(statistics.fmean(columns[2])) if columns[2] else None)


def prune(store: Store, before: float, period_s: float | None) -> int:
    """Delete the samples of sweeps that ended before a time, or thin them. Runs stay. Returns the rows removed."""
    old = (
        sa.select(runs.c.id)
        .join(sweeps)
        .where(sweeps.c.state.in_([str(state) for state in ENDED]), sweeps.c.ended_at < before)
    )
    with store.database.reading() as connection:
        run_ids = list(connection.scalars(old))
    removed = 0
    for run_id in run_ids:  # one short transaction each, so that running sweeps are not held up
        kept = list(thinned(store.samples(run_id), period_s)) if period_s else []
        with store.database.writing() as connection:
            removed += connection.execute(samples.delete().where(samples.c.run_id == run_id)).rowcount - len(kept)
            insert_samples(connection, run_id, kept)
    return removed

"""Backing up, copying and pruning a database."""

import itertools
import os
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path

import sqlalchemy as sa

from orchestrator.errors import InputError
from orchestrator.records import ENDED, Sample
from orchestrator.store.schema import runs, samples, sweeps
from orchestrator.store.store import Store, insert_samples


def copy(source: Store, target: Store) -> tuple[int, int]:
    """Copy each sweep that the target lacks, whole or not at all. Returns how many were copied, and skipped."""
    present = {sweep.id for sweep in target.sweeps()}
    wanted = [sweep.id for sweep in reversed(source.sweeps())]
    for sweep_id in (sweep_id for sweep_id in wanted if sweep_id not in present):
        target.add_whole(source.sweep(sweep_id), ((r, source.samples(r.id or 0)) for r in source.runs(sweep_id)))
    return len(set(wanted) - present), len(set(wanted) & present)


def backup(source: Store, path: Path) -> None:
    """Write a SQLite file, from either engine, while sweeps go on."""
    if path.exists():
        raise InputError(f"{path} exists already. Choose a new name, so that no backup is overwritten.")
    draft = path.absolute().with_name(f".{path.name}.{os.getpid()}")
    target = Store(f"sqlite:///{draft}")
    try:
        copy(source, target)
        target.database.close()
        draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)


def thinned(rows: Iterable[Sample], period_s: float) -> Iterator[Sample]:
    """One row for each period: its mean power, and the last of each other reading."""
    for _, bucket in itertools.groupby(rows, lambda row: (row.gpu, row.t_us // max(1, round(period_s * 1e6)))):
        columns = [[value for value in column if value is not None] for column in zip(*bucket, strict=True)]
        last = Sample._make(column[-1] if column else None for column in columns)
        yield last._replace(power_mw=round(statistics.fmean(columns[2])) if columns[2] else None)


def prune(store: Store, before: float, period_s: float | None) -> int:
    """Delete the samples of sweeps that ended before a time, or thin them. Runs stay. Returns the rows removed."""
    old = sa.select(runs.c.id).join(sweeps).where(sweeps.c.state.in_(ENDED), sweeps.c.ended_at < before)
    with store.database.reading() as connection:
        run_ids = list(connection.scalars(old))
    removed = 0
    for run_id in run_ids:  # one short transaction each, so that running sweeps are not held up
        kept = list(thinned(store.samples(run_id), period_s)) if period_s else []
        with store.database.writing() as connection:
            removed += connection.execute(samples.delete().where(samples.c.run_id == run_id)).rowcount - len(kept)
            insert_samples(connection, run_id, kept)
    return removed

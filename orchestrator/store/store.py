"""Reading and writing sweeps, runs and samples."""

from collections.abc import Iterable, Iterator
from typing import Any

import sqlalchemy as sa

from orchestrator.errors import NotFoundError
from orchestrator.records import Run, Sample, Sweep, without_output
from orchestrator.store.database import Database
from orchestrator.store.schema import runs, samples, sweeps

PAGE = 2000
_BRIEF = [column for column in sweeps.c if column.name not in ("spec", "provenance")]


def _storable(row: dict[str, Any]) -> dict[str, Any]:
    """Postgres refuses NUL, and both engines refuse text that is not Unicode."""
    return {
        k: v.replace("\0", "").encode(errors="replace").decode() if isinstance(v, str) else v for k, v in row.items()
    }


def insert_samples(connection: sa.Connection, run_id: int, rows: Iterable[Sample]) -> None:
    # Straight to the driver: SQLAlchemy's own executemany is a third as fast.
    cursor: Any = connection.connection.cursor()
    columns = ", ".join(("run_id", *Sample._fields))
    if connection.dialect.name == "sqlite":
        cursor.executemany(f"INSERT INTO samples ({columns}) VALUES ({run_id:d}{', ?' * len(Sample._fields)})", rows)
        return
    with cursor.copy(f"COPY samples ({columns}) FROM STDIN") as copy:
        for row in rows:
            copy.write_row((run_id, *row))


def _insert_run(connection: sa.Connection, sweep_id: str, run: Run, rows: Iterable[Sample]) -> int:
    row = vars(run) | {"sweep_id": sweep_id, "point": run.point.key, "flags": ";".join(run.flags)}
    row["error"] = without_output(run.error)
    del row["id"]
    inserted: Any = connection.execute(runs.insert(), _storable(row))
    run_id: int = inserted.inserted_primary_key[0]
    insert_samples(connection, run_id, rows)
    return run_id


class Store:
    def __init__(self, url: str, patience_s: float = 10.0) -> None:
        self.database = Database(url, patience_s)

    def add_sweeps(self, new: list[Sweep]) -> None:
        with self.database.writing() as connection:
            connection.execute(sweeps.insert(), [_storable(vars(sweep)) for sweep in new])

    def add_whole(self, sweep: Sweep, measured: Iterable[tuple[Run, Iterable[Sample]]]) -> None:
        """Store a sweep that was measured elsewhere: all of it or none."""
        with self.database.writing() as connection:
            connection.execute(sweeps.insert(), _storable(vars(sweep)))
            for run, rows in measured:
                _insert_run(connection, sweep.id, run, rows)

    def update_sweep(self, sweep_id: str, **changes: Any) -> None:
        with self.database.writing() as connection:
            connection.execute(sweeps.update().where(sweeps.c.id == sweep_id).values(_storable(changes)))

    def add_run(self, sweep_id: str, run: Run, rows: Iterable[Sample]) -> bool:
        """Commit a run with its verdict and samples. False if it was there already."""
        try:
            with self.database.writing() as connection:
                run.id = _insert_run(connection, sweep_id, run, rows)
                done = sweeps.c.runs_done + int(run.status == "finished")
                connection.execute(sweeps.update().where(sweeps.c.id == sweep_id).values(runs_done=done))
        except sa.exc.IntegrityError:
            # A commit can succeed and its answer be lost. Anything else that breaks a constraint is a real fault.
            same = (runs.c.sweep_id == sweep_id, runs.c.point == run.point.key, runs.c.repeat == run.repeat)
            with self.database.reading() as connection:
                twin = sa.or_(runs.c.attempt == run.attempt, runs.c.status == "finished")
                if connection.scalar(sa.select(runs.c.id).where(*same, twin)) is None:
                    raise
            return False
        return True

    def sweep(self, reference: str) -> Sweep:
        """The sweep with this id, or else the newest of this name."""
        text = _storable({"": reference})[""]
        with self.database.reading() as connection:
            for column in (sweeps.c.id, sweeps.c.name):
                query = sweeps.select().where(column == text).order_by(sweeps.c.created_at.desc()).limit(1)
                if row := connection.execute(query).first():
                    return Sweep(**row._mapping)
        raise NotFoundError(f"There is no sweep {reference!r}. `sweepctl status` lists them.")

    def sweeps(self, limit: int | None = None) -> list[Sweep]:
        """The newest first, without their specs and provenance."""
        with self.database.reading() as connection:
            query = sa.select(*_BRIEF).order_by(sweeps.c.created_at.desc()).limit(limit)
            return [Sweep(**row._mapping) for row in connection.execute(query)]

    def runs_page(self, sweep_id: str, after_id: int) -> list[Run]:
        columns = [column for column in runs.c if column.name not in ("sweep_id", "point")]
        query = sa.select(*columns).where(runs.c.sweep_id == sweep_id, runs.c.id > after_id).order_by(runs.c.id)
        with self.database.reading() as connection:
            rows = connection.execute(query.limit(PAGE)).mappings().all()
        return [Run(**{**row, "flags": list(filter(None, row["flags"].split(";")))}) for row in rows]

    def runs(self, sweep_id: str) -> Iterator[Run]:
        after_id = 0
        while page := self.runs_page(sweep_id, after_id):
            yield from page
            after_id = page[-1].id or 0

    def samples_page(self, run_id: int, after: tuple[int, int] | None) -> list[Sample]:
        """Samples in order, after a (gpu, t_us) position."""
        query = sa.select(*(samples.c[name] for name in Sample._fields)).where(samples.c.run_id == run_id)
        if after:
            position = sa.tuple_(sa.literal(after[0]), sa.literal(after[1], sa.BigInteger))
            query = query.where(sa.tuple_(samples.c.gpu, samples.c.t_us) > position)
        with self.database.reading() as connection:
            rows = connection.execute(query.order_by(samples.c.gpu, samples.c.t_us).limit(10 * PAGE))
            return list(map(Sample._make, rows))

    def samples(self, run_id: int) -> Iterator[Sample]:
        after = None
        while page := self.samples_page(run_id, after):
            yield from page
            after = page[-1][:2]

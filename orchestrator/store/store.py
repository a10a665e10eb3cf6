"""Reading and writing sweeps, runs and samples."""

import dataclasses
import functools
import hashlib
import importlib
import itertools
import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import sqlalchemy as sa

from orchestrator.documents import Provenance, StoredSpec
from orchestrator.errors import RejectedError, UnavailableError, no_such_sweep
from orchestrator.records import ENDED, Json, Labelled, Run, RunStatus, Sample, Sweep, without_output
from orchestrator.store import lookup, packed
from orchestrator.store.database import Database
from orchestrator.store.packed import JSON_FIELDS, RUN_FIELDS, PackedRun, unpack
from orchestrator.store.schema import runs, samples, sweeps

PAGE = 2000
LONGEST_INDEXED_KEY = 2000
"""Postgres refuses an index entry of over 2,704 bytes."""
BRIEF = [sweeps.c[field.name] for field in dataclasses.fields(Sweep) if field.name not in ("spec", "provenance")]
LISTED = ("study", "tags", "gpu_indices", "labelled_at", "recurs_at")
"""The keys of a sweep's provenance that a listing has. The rest is bulky."""
ESCAPE, MASKED_ESCAPE = "\\u", "\\b~u"
SampleFields = tuple[int | None, ...]
"""A Sample, or its first fields alone. Leaving out unknown ones halves the time that SQLite takes to store them."""


def storable_text(text: str) -> str:
    """Postgres refuses NUL, and both engines refuse text that is not Unicode."""
    return text.replace("\0", "").encode(errors="replace").decode()


def _finite(value: Any) -> Any:
    """JSON has no infinity and no NaN. A number that is neither known nor finite is missing."""
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, dict):
        return {name: _finite(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_finite(inner) for inner in value]
    return value


def storable(row: Json) -> Json:
    return {name: storable_text(value) if isinstance(value, str) else _finite(value) for name, value in row.items()}


@functools.cache
def _upsert(dialect: str, table: sa.Table, columns: tuple[str, ...]) -> sa.Executable:
    """Each new statement would copy the table's columns, and leave them to the collector."""
    insert = importlib.import_module(f"sqlalchemy.dialects.{dialect}").insert(table)
    replacing = {name: insert.excluded[name] for name in columns if name != "id"}
    statement: sa.Executable = insert.on_conflict_do_update(index_elements=["id"], set_=replacing)
    return statement


def put_rows(database: Database, table: sa.Table, rows: Sequence[Json]) -> None:
    """Replace the rows of these ids, or add them."""
    with database.writing() as connection:
        connection.execute(_upsert(connection.dialect.name, table, tuple(rows[0])), list(map(storable, rows)))


def _point_key(connection: sa.Connection, run: Run) -> str:
    key = run.point.key
    if len(key) <= LONGEST_INDEXED_KEY or connection.dialect.name == "sqlite":
        return key
    return f"{key[:200]}#{hashlib.sha256(key.encode()).hexdigest()}"


def insert_samples(connection: sa.Connection, run_id: int, rows: Iterable[SampleFields]) -> None:
    rows = iter(rows)
    first = next(rows, None)
    if first is None:
        return
    rows = itertools.chain([first], rows)
    # Straight to the driver: SQLAlchemy's own executemany is a third as fast.
    cursor: Any = connection.connection.cursor()
    columns = ", ".join(("run_id", *Sample._fields[: len(first)]))
    if connection.dialect.name == "sqlite":
        cursor.executemany(f"INSERT INTO samples ({columns}) VALUES ({run_id:d}{', ?' * len(first)})", rows)
        return
    with cursor.copy(f"COPY samples ({columns}) FROM STDIN") as copy:
        for row in rows:
            copy.write_row((run_id, *row))


def _insert_run(connection: sa.Connection, sweep_id: str, run: Run, rows: Iterable[SampleFields]) -> int:
    row = vars(run) | {"sweep_id": sweep_id, "point": _point_key(connection, run), "flags": ";".join(run.flags)}
    row["error"] = without_output(run.error)
    del row["id"]
    inserted: Any = connection.execute(runs.insert(), storable(row))
    run_id: int = inserted.inserted_primary_key[0]
    insert_samples(connection, run_id, rows)
    return run_id


def _among(column: sa.Column[str], sweep_ids: Sequence[str]) -> sa.ColumnElement[bool]:
    return column.in_([storable_text(sweep_id) for sweep_id in sweep_ids])


def _masked_provenance(connection: sa.Connection) -> sa.ColumnElement[Any]:
    """A sweep's provenance as a document in which ESCAPE is masked.

    To find any key, Postgres decodes every escape of the document. It refuses a NUL, half a surrogate pair, and what
    its own encoding lacks, so one user's odd file name would break every listing.
    """
    masked = sa.func.replace(sa.cast(sweeps.c.provenance, sa.Text), ESCAPE, MASKED_ESCAPE)
    return sa.type_coerce(masked, sa.JSON) if connection.dialect.name == "sqlite" else sa.cast(masked, sa.JSON)


def _listed(connection: sa.Connection) -> sa.ColumnElement[str]:
    """The values of LISTED as the text of one JSON array. Either way the document is parsed only once."""
    document = _masked_provenance(connection)
    if connection.dialect.name == "sqlite":
        return sa.func.json_extract(document, *(f"$.{key}" for key in LISTED), type_=sa.Text)
    keys = sa.func.json_to_record(document).table_valued(*(sa.column(key, sa.JSON) for key in LISTED))
    values = keys.render_derived(with_types=True).c
    return sa.select(sa.cast(sa.func.json_build_array(*values), sa.Text)).correlate(sweeps).scalar_subquery()


def briefs(connection: sa.Connection, *conditions: sa.ColumnElement[bool], limit: int | None = None) -> list[Sweep]:
    """Newest first, with no spec and only the LISTED provenance."""
    query = sa.select(_listed(connection), *BRIEF).where(*conditions)
    rows = connection.execute(query.order_by(sweeps.c.created_at.desc()).limit(limit)).all()
    listed = json.loads(f"[{','.join(row[0] for row in rows)}]".replace(MASKED_ESCAPE, ESCAPE))
    return [
        Sweep(*row[1:], provenance=cast(Provenance, dict(zip(LISTED, values, strict=True))))  # type: ignore[misc]
        for row, values in zip(rows, listed, strict=True)
    ]


def starts_with(ids: sa.ColumnElement[str], start: str) -> sa.ColumnElement[bool]:
    """For ids of small letters and digits. The range lets the index serve, which a pattern alone does not."""
    return ids.between(start, start + "z" * 12) & ids.startswith(start, autoescape=True)


def with_labels(spec: StoredSpec, provenance: Provenance, labels: Labelled) -> Json:
    """The columns of a sweep that hold its name and tags."""
    named = spec | {"name": labels.name} if "name" in spec else spec
    return {"name": labels.name, "spec": named, "provenance": provenance | labels.provenance}


def _candidates(connection: sa.Connection, reference: str, caller: str) -> list[Sweep]:
    if exact := briefs(connection, sweeps.c.id == reference):
        return exact
    named = sweeps.c.name == reference
    for newest in briefs(connection, named, sweeps.c.owner == caller, limit=1) or briefs(connection, named, limit=1):
        if study := newest.provenance["study"]:
            of_study = sa.cast(_masked_provenance(connection)["study"], sa.Text) == json.dumps(study).replace(
                ESCAPE, MASKED_ESCAPE
            )
            return briefs(connection, named, sweeps.c.owner == newest.owner, of_study)
        return briefs(connection, named, sweeps.c.created_at > newest.created_at - lookup.ONE_SUBMISSION_S)
    if lookup.ID_PREFIX.fullmatch(reference):
        return briefs(connection, starts_with(sweeps.c.id, reference), limit=2)
    return []


class Store:
    def __init__(self, url: str, timeout_s: float = 10.0, may_create: bool = True) -> None:
        self.database = Database(url, timeout_s, may_create)

    def add_sweeps(self, new: list[Sweep]) -> None:
        """A sweep that is there already stays as it is."""
        with self.database.writing() as connection:
            ids = [sweep.id for sweep in new]
            present = set(connection.scalars(sa.select(sweeps.c.id).where(sweeps.c.id.in_(ids))))
            if rows := [storable(vars(sweep)) for sweep in new if sweep.id not in present]:
                connection.execute(sweeps.insert(), rows)

    def add_whole(self, sweep: Sweep, measured: Iterable[tuple[Run, Iterable[SampleFields]]]) -> None:
        """Store a sweep that was measured elsewhere: all of it or none."""
        with self.database.writing() as connection:
            connection.execute(sweeps.insert(), storable(vars(sweep)))
            for run, rows in measured:
                _insert_run(connection, sweep.id, run, rows)

    def update_sweep(self, sweep_id: str, **changes: Any) -> bool:
        """False if there is no such sweep."""
        with self.database.writing() as connection:
            update = sweeps.update().where(sweeps.c.id == sweep_id).values(storable(changes))
            return connection.execute(update).rowcount > 0

    def put_state(self, sweep: Sweep, may_add: bool = True) -> Labelled | None:
        """Bring a sweep's row up to date, but for its labels, which it returns, and its count of runs."""
        this = sweeps.c.id == sweep.id
        with self.database.writing() as connection:
            query = sa.select(sweeps.c.name, sweeps.c.spec, sweeps.c.provenance).where(this).with_for_update()
            if (row := connection.execute(query).first()) is None:
                if may_add:
                    connection.execute(sweeps.insert(), storable(vars(sweep) | {"runs_done": 0}))
                return None
            spec, labels = sweep.spec, Labelled.of(row.name, row.provenance)
            if spec.get("workload") and (env := (row.spec.get("workload") or {}).get("env")):
                spec = spec | {"workload": spec["workload"] | {"env": env}}  # a finished ticket forgets the names
            state = {name: getattr(sweep, name) for name in ("state", "reason", "ended_at", "runs_planned", "driver")}
            changes = state | with_labels(spec, sweep.provenance, labels)
            connection.execute(sweeps.update().where(this).values(storable(changes)))
        return labels

    def add_run(self, sweep_id: str, run: Run, rows: Iterable[Sample]) -> bool:
        """Commit a run with its verdict and samples. False if it was there already."""
        try:
            with self.database.writing() as connection:
                run.id = _insert_run(connection, sweep_id, run, rows)
                if run.status == RunStatus.FINISHED:
                    counted = sweeps.update().where(sweeps.c.id == sweep_id).values(runs_done=sweeps.c.runs_done + 1)
                    connection.execute(counted)
        except sa.exc.IntegrityError as error:
            # A commit can succeed and its answer be lost.
            if self._has_run(sweep_id, run):
                return False
            self.require_row(sweep_id)
            raise RejectedError(f"The database {self.database} refused a run: {error.orig}") from None
        return True

    def _has_run(self, sweep_id: str, run: Run) -> bool:
        with self.database.reading() as connection:
            query = sa.select(runs.c.id).where(
                runs.c.sweep_id == sweep_id,
                runs.c.point == _point_key(connection, run),
                runs.c.repeat == run.repeat,
                sa.or_(runs.c.attempt == run.attempt, runs.c.status == str(RunStatus.FINISHED)),
            )
            return connection.scalar(query) is not None

    def require_row(self, sweep_id: str) -> None:
        """A sweep's supervisor writes a missing row again, so its absence is an outage and no failure."""
        if self.runs_done(sweep_id) is None:
            raise UnavailableError(f"The database {self.database} has lost this sweep's row, which is being put back.")

    def runs_done(self, sweep_id: str) -> int | None:
        with self.database.reading() as connection:
            return connection.scalar(sa.select(sweeps.c.runs_done).where(sweeps.c.id == sweep_id))

    def find(self, reference: str, caller: str) -> list[Sweep]:
        """The `briefs` that an id or a name means to this user, oldest first, by the rule of `lookup.resolve`."""
        text, caller = storable_text(reference), storable_text(caller)
        with self.database.reading() as connection:
            return lookup.resolve(_candidates(connection, text, caller), text, caller)

    def sweep(self, sweep_id: str) -> Sweep:
        if not (found := self.records([sweep_id])):
            raise no_such_sweep(sweep_id)
        return found[0]

    def brief(self, sweep_id: str) -> Sweep | None:
        with self.database.reading() as connection:
            return next(iter(briefs(connection, sweeps.c.id == sweep_id)), None)

    def sweeps(self, limit: int | None = None) -> list[Sweep]:
        """The `briefs` of the last `limit` and of every unfinished one."""
        recent = sa.select(sweeps.c.id).order_by(sweeps.c.created_at.desc()).limit(limit)
        shown = sa.or_(sweeps.c.id.in_(recent), sweeps.c.state.not_in([str(state) for state in ENDED]))
        with self.database.reading() as connection:
            return briefs(connection) if limit is None else briefs(connection, shown)

    def records(self, sweep_ids: Sequence[str]) -> list[Sweep]:
        """Those of these sweeps that exist, whole."""
        with self.database.reading() as connection:
            return [
                Sweep(**row._mapping)
                for row in connection.execute(sweeps.select().where(_among(sweeps.c.id, sweep_ids)))
            ]

    def packed_runs(self, sweep_ids: Sequence[str], after_id: int, most: int = packed.PAGE) -> list[PackedRun]:
        """The next runs of these sweeps, in the order of their ids."""
        columns = [sa.cast(runs.c[name], sa.Text) if name in JSON_FIELDS else runs.c[name] for name in RUN_FIELDS]
        query = sa.select(runs.c.sweep_id, *columns).where(_among(runs.c.sweep_id, sweep_ids), runs.c.id > after_id)
        with self.database.reading() as connection:
            return list(map(tuple, connection.execute(query.order_by(runs.c.id).limit(most)).all()))

    def runs_page(self, sweep_id: str, after_id: int) -> list[Run]:
        return [run for _, run in unpack(self.packed_runs([sweep_id], after_id, PAGE))]

    def runs(self, sweep_id: str) -> Iterator[Run]:
        after_id = 0
        while page := self.runs_page(sweep_id, after_id):
            yield from page
            after_id = page[-1].id or 0

    def samples_page(self, run_id: int, after: tuple[int, int] | None) -> list[SampleFields]:
        """Samples in order, after a (gpu, t_us) position."""
        query = sa.select(*(samples.c[name] for name in Sample._fields)).where(samples.c.run_id == run_id)
        if after:
            position = sa.tuple_(sa.literal(after[0]), sa.literal(after[1], sa.BigInteger))
            query = query.where(sa.tuple_(samples.c.gpu, samples.c.t_us) > position)
        with self.database.reading() as connection:
            result = connection.execute(query.order_by(samples.c.gpu, samples.c.t_us).limit(packed.SAMPLES_IN_A_PAGE))
            return result.cursor.fetchall()  # type: ignore[return-value]  # whole numbers need none of its row objects

    def samples(self, run_id: int) -> Iterator[Sample]:
        after = None
        while page := self.samples_page(run_id, after):
            yield from map(Sample._make, page)
            after = Sample._make(page[-1])[:2]

    def relabel(self, sweep_id: str, name: str | None, retag: Callable[[list[str]], list[str]]) -> Labelled:
        """Give a sweep another name, unless that is None, and the tags that `retag` makes of its own."""

        def changed(own: Labelled) -> Labelled:
            tags = retag(own.provenance.get("tags", []))
            return Labelled(name or own.name, {"tags": tags, "labelled_at": time.time()})

        return self.change_labels(sweep_id, changed)

    def change_labels(self, sweep_id: str, change: Callable[[Labelled], Labelled]) -> Labelled:
        this = sweeps.c.id == sweep_id
        with self.database.writing() as connection:
            query = sa.select(sweeps.c.name, sweeps.c.spec, sweeps.c.provenance).where(this).with_for_update()
            if (row := connection.execute(query).first()) is None:
                raise no_such_sweep(sweep_id)
            labels = change(Labelled.of(row.name, row.provenance))
            connection.execute(sweeps.update().where(this).values(with_labels(row.spec, row.provenance, labels)))
        return labels

    def delete(self, sweep_id: str) -> None:
        """The sweep with its runs and samples: all of it or none."""
        its_runs = runs.c.sweep_id == sweep_id
        with self.database.writing() as connection:
            connection.execute(samples.delete().where(samples.c.run_id.in_(sa.select(runs.c.id).where(its_runs))))
            connection.execute(runs.delete().where(its_runs))
            connection.execute(sweeps.delete().where(sweeps.c.id == sweep_id))

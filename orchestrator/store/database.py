"""Connecting to SQLite or Postgres, and bringing the schema up to date."""

import contextlib
import csv
import io
import itertools
import os
import sqlite3
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import psutil
import sqlalchemy as sa

from orchestrator.errors import InputError, RejectedError, UnavailableError
from orchestrator.paths import Home, shipped
from orchestrator.store import sqlite_file
from orchestrator.store.schema import HEAD, metadata

NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "fuse.sshfs", "fuse.gluster", "9p")
CSV_PAGE = 2000
_UPGRADE_LOCK = 0x5357_4550
"""The key of the advisory lock that Postgres holds while a node changes the schema."""
_BAD_VALUE_CLASSES = ("22", "54")
"""The SQLSTATE classes of a value that is wrong or too large."""
_versions = sa.Table(
    "alembic_version",
    sa.MetaData(),
    sa.Column("version_num", sa.String(32)),
    sa.PrimaryKeyConstraint("version_num", name="alembic_version_pkc"),
)
"""As Alembic makes it."""


class SchemaError(UnavailableError):
    """The database is of another release. As in an outage, sweeps wait and their finished runs stay in the spool."""

    exit_status = 2


def database_url(home: Home, configured: str | None = None) -> str:
    return os.environ.get("SWEEPCTL_DATABASE_URL") or configured or f"sqlite:///{home.database}"


def _parsed(text: str) -> sa.URL:
    remedy = "Write sqlite:////absolute/path.db or postgresql://user@host/database."
    if text.startswith("sqlite:///") and "?" not in os.path.basename(text):
        url = sa.URL.create("sqlite", database=text.removeprefix("sqlite:///"))  # a path may hold % or ?
    else:
        try:
            url = sa.make_url(text)
        except (sa.exc.ArgumentError, ValueError):
            raise InputError(f"The database URL cannot be read. {remedy}") from None
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise InputError(f"The database must be a SQLite file or Postgres, not {url!r}. {remedy}")
    return url


def _revision_in(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table(_versions.name):
        return None
    return connection.scalar(_versions.select())


def _csv_of(rows: Iterable[Sequence[Any]]) -> str:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


class Database:
    def __init__(self, url: str, timeout_s: float = 10.0, may_create: bool = True) -> None:
        """`timeout_s` bounds each wait for a lock or a connection. Nothing is opened until it is needed."""
        self.url = _parsed(url)
        self.file = Path(self.url.database or "") if self.url.get_backend_name() == "sqlite" else None
        self._may_create = may_create
        self._revision: str | None = None
        self._file_id: sqlite_file.FileId | None = None
        if self.file:
            # The driver's own transaction handling loses updates between processes, so we say BEGIN ourselves.
            options: dict[str, Any] = {"timeout": timeout_s, "isolation_level": None}
        else:
            options = {"connect_timeout": max(2, round(timeout_s)), "tcp_user_timeout": 15_000}
            options["client_encoding"] = "utf8"  # or a SQL_ASCII cluster answers in bytes
        try:
            self._engine = sa.create_engine(
                self.url, connect_args=options, pool_pre_ping=not self.file, max_overflow=-1
            )
        except ImportError:
            raise InputError("Postgres needs its driver: pip install 'sweepctl[postgres]'.") from None
        weakref.finalize(self, self._engine.dispose)  # at exit too: closing is what folds SQLite's log into its file

        statements = (
            ("PRAGMA synchronous=FULL", "PRAGMA foreign_keys=ON", "PRAGMA journal_size_limit=67108864")
            if self.file
            else (f"SET lock_timeout = {round(timeout_s * 1000)}", "COMMIT")
        )

        # The engine keeps this function. If it named `self`, no Database would ever be collected and closed.
        @sa.event.listens_for(self._engine, "connect")
        def configure(connection: Any, _: Any) -> None:
            for statement in statements:
                connection.execute(statement)

    def __str__(self) -> str:
        return str(self.file or self.url.set(query={}).render_as_string(hide_password=True))

    @contextlib.contextmanager
    def _connected(self) -> Iterator[sa.Connection]:
        driver_error = self._engine.dialect.loaded_dbapi.Error
        try:
            with self._engine.connect() as connection:
                yield connection
        except sa.exc.IntegrityError:
            raise
        except (sa.exc.DBAPIError, driver_error) as error:
            original = getattr(error, "orig", error)
            cause = " ".join(str(original).split())[:300]
            sqlstate = getattr(original, "sqlstate", None) or ""
            if sqlstate.startswith(_BAD_VALUE_CLASSES) or isinstance(
                original, self._engine.dialect.loaded_dbapi.DataError
            ):
                raise RejectedError(f"The database {self} refused a value: {cause}") from None
            raise UnavailableError(f"The database {self} is unavailable: {cause}") from None
        except OverflowError as error:
            raise RejectedError(f"The database {self} refused a value: {error}") from None

    @contextlib.contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        self.prepare()
        with self._connected() as connection:
            yield connection

    @contextlib.contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        with self.reading() as connection:
            written_to = self._file_id
            if self.file:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection
            connection.commit()
        # SQLite commits to a deleted file without complaint.
        if self.file and sqlite_file.file_id(self.file) != written_to:
            raise self._deleted()

    def csv_pages(self, query: sa.Select[Any]) -> list[str]:
        """A query's rows as CSV with no header. Postgres writes them itself, several times faster than Python would."""
        with self.reading() as connection:
            if self.file:
                return [_csv_of(rows) for rows in connection.execute(query).partitions(CSV_PAGE)]
            compiled = query.compile(connection)
            cursor: Any = connection.connection.cursor()
            with cursor, cursor.copy(f"COPY ({compiled}) TO STDOUT CSV", compiled.params) as copy:
                lines = iter(copy)
                return list(iter(lambda: b"".join(itertools.islice(lines, CSV_PAGE)).decode(), ""))

    def _deleted(self) -> UnavailableError:
        return UnavailableError(f"The database {self} has been deleted or replaced.")

    def revision(self) -> str | None:
        with self._connected() as connection:
            return _revision_in(connection)

    def _follow_file(self, path: Path) -> None:
        """Make sure that our connections lead to the file that is at the path now."""
        if not path.exists():
            if self._file_id or not self._may_create:
                raise self._deleted()
            try:
                sqlite_file.create(path)
            except OSError as error:
                raise UnavailableError(f"Cannot create {self}: {error.strerror}. Set SWEEPCTL_HOME.") from None
        if (found := sqlite_file.file_id(path)) != self._file_id:
            self._engine.dispose()
            self._file_id, self._revision = found, None
        # SQLite takes an empty file for a new database, and deletes the log that other connections go on writing to.
        if (self._revision or not self._may_create) and sqlite_file.is_empty(path):
            raise UnavailableError(
                f"The database {self} was emptied while in use. Stop the daemon or `run`, put a backup in its place "
                "or delete it, and start again."
            )

    def prepare(self) -> None:
        """Create the schema if there is none, and see that it is this release's.

        Nodes of an older release may share a Postgres database, so only `upgrade` changes an existing one. A SQLite
        file belongs to one node, and is upgraded when it is opened.
        """
        if self.file:
            self._follow_file(self.file)
        if self._revision:
            return
        if not self.file and (found := self.revision()) and found < HEAD:
            raise SchemaError(
                f"The database {self} has schema {found}, and this release needs {HEAD}",
                "Once every node that shares it has this release, run `sweepctl db upgrade` on one of them.",
            )
        self.upgrade()

    def upgrade(self) -> None:
        """Bring the schema up to date. One from a newer release is refused before anything is written."""
        if self.file:
            self._follow_file(self.file)
        found = self.revision() or self._create()
        if found != HEAD:
            self._migrate(found)
        self._revision = HEAD

    @contextlib.contextmanager
    def _changing_schema(self) -> Iterator[sa.Connection]:
        """One transaction, for which any other process that wants the same waits."""
        with self._connected() as connection:
            if self.file:
                sqlite_file.use_write_ahead_log(cast(sqlite3.Connection, connection.connection.dbapi_connection))
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                connection.exec_driver_sql("SET LOCAL lock_timeout = 0")
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_UPGRADE_LOCK})")
            yield connection
            connection.commit()

    def _create(self) -> str:
        """Make today's tables at once, which spares loading Alembic. Another process may have been first."""
        with self._changing_schema() as connection:
            if found := _revision_in(connection):
                return found
            _versions.create(connection, checkfirst=True)
            metadata.create_all(connection, checkfirst=False)
            connection.execute(_versions.insert(), {"version_num": HEAD})
        return HEAD

    def _migrate(self, found: str) -> None:
        from alembic import command, config, script

        settings = config.Config()
        settings.set_main_option("script_location", str(shipped("migrations")).replace("%", "%%"))
        known = {step.revision for step in script.ScriptDirectory.from_config(settings).walk_revisions()}
        if found not in known:
            raise SchemaError(
                f"The database {self} has schema {found}, from a newer sweepctl or another program; this release "
                f"knows up to {HEAD}. It was left untouched. Install the release that wrote it, or a later one."
            )
        with self._changing_schema() as connection:
            settings.attributes["connection"] = connection
            command.upgrade(settings, "head")

    def warning(self) -> str | None:
        if not self.file:
            return None
        path = self.file.resolve()
        mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
        kind = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
        if not kind.startswith(NETWORK_FILE_SYSTEMS):
            return None
        return (
            f"{self} is on a network file system ({kind}), where SQLite's locks are unsafe. "
            "Point SWEEPCTL_HOME at a local disk, or SWEEPCTL_DATABASE_URL at Postgres."
        )

    def close(self) -> None:
        self._engine.dispose()

"""Connecting to SQLite or Postgres, and bringing the schema up to date."""

import contextlib
import os
import sqlite3
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import sqlalchemy as sa

from orchestrator.errors import InputError, UnavailableError
from orchestrator.paths import Home, shipped
from orchestrator.store.schema import HEAD

NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "fuse.sshfs", "fuse.gluster", "9p")
_UPGRADE_LOCK = 0x5357_4550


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


class Database:
    def __init__(self, url: str, patience_s: float = 10.0) -> None:
        """`patience_s` bounds each wait for a lock or a connection. Nothing is opened until it is needed."""
        self.url = _parsed(url)
        self.file = Path(self.url.database or "") if self.url.get_backend_name() == "sqlite" else None
        self._ready = False
        if self.file:
            # The driver's own transaction handling loses updates between processes, so we say BEGIN ourselves.
            options: dict[str, Any] = {"timeout": patience_s, "isolation_level": None}
        else:
            options = {"connect_timeout": max(2, round(patience_s)), "tcp_user_timeout": 15_000}
        try:
            self._engine = sa.create_engine(
                self.url, connect_args=options, pool_pre_ping=not self.file, max_overflow=-1
            )
        except ImportError:
            raise InputError("Postgres needs its driver: pip install 'sweepctl[postgres]'.") from None
        weakref.finalize(self, self._engine.dispose)  # at exit too: closing is what folds SQLite's log into its file

        @sa.event.listens_for(self._engine, "connect")
        def configure(connection: Any, _: Any) -> None:
            for statement in (
                ("PRAGMA synchronous=FULL", "PRAGMA foreign_keys=ON", "PRAGMA journal_size_limit=67108864")
                if self.file
                else (f"SET lock_timeout = {round(patience_s * 1000)}", "COMMIT")
            ):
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
            cause = " ".join(str(getattr(error, "orig", error)).split())[:300]
            raise UnavailableError(f"The database {self} is unavailable: {cause}") from None

    @contextlib.contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        self.prepare()
        with self._connected() as connection:
            yield connection

    @contextlib.contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        with self.reading() as connection:
            if self.file:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection
            connection.commit()

    def revision(self) -> str | None:
        with self._connected() as connection:
            if not sa.inspect(connection).has_table("alembic_version"):
                return None
            return connection.scalar(sa.text("SELECT version_num FROM alembic_version"))

    def prepare(self) -> None:
        """Create or upgrade the schema. One from a newer release is refused before anything is written."""
        if self._ready:
            return
        if self.file and not self.file.exists():
            try:
                self.file.parent.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileExistsError):
                    os.close(os.open(self.file, os.O_CREAT | os.O_EXCL, 0o600))
            except OSError as error:
                raise UnavailableError(f"Cannot create {self}: {error.strerror}. Set SWEEPCTL_HOME.") from None
        if (found := self.revision()) != HEAD:
            self._upgrade(found)
        self._ready = True

    def _upgrade(self, found: str | None) -> None:
        from alembic import command, config, script

        settings = config.Config()
        settings.set_main_option("script_location", str(shipped("migrations")).replace("%", "%%"))
        known = {step.revision for step in script.ScriptDirectory.from_config(settings).walk_revisions()}
        if found and found not in known:
            raise InputError(
                f"The database {self} has schema {found}, from a newer sweepctl or another program; this release "
                f"knows up to {HEAD}. It was left untouched. Install the release that wrote it, or a later one."
            )
        with self._connected() as connection:
            if self.file:
                use_write_ahead_log(connection.connection.dbapi_connection)
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                connection.exec_driver_sql("SET LOCAL lock_timeout = 0")
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_UPGRADE_LOCK})")
            settings.attributes["connection"] = connection
            command.upgrade(settings, "head")
            connection.commit()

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


def use_write_ahead_log(connection: Any) -> None:
    """Changing the journal mode ignores the busy timeout, and several processes may create one database at once."""
    for _ in range(100):
        with contextlib.suppress(sqlite3.OperationalError):
            connection.execute("PRAGMA journal_mode=WAL").fetchall()
            return
        time.sleep(0.05)

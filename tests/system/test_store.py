"""The same tests on SQLite and on a real Postgres."""

import math
import sqlite3
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import alembic.command
import alembic.config
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from orchestrator.errors import InputError, RejectedError
from orchestrator.leases.packed import unpack
from orchestrator.leases.records import Account, LeaseKind, LeaseRecord, Selection
from orchestrator.leases.store import packed_leases, put_lease
from orchestrator.paths import shipped
from orchestrator.records import Run, Sample, Sweep
from orchestrator.store import database, maintenance, schema
from orchestrator.store.database import SchemaError
from orchestrator.store.store import Store

NAME = "x'); DROP TABLE runs; -- ü"
SAMPLES = [
    Sample(gpu, 20_000 * i, 100_000 + i, 1980 if i % 5 == 0 else None, energy_mj=2**40)
    for gpu in (0, 1)
    for i in range(100)
]


@pytest.fixture
def store(database_url):
    store = Store(database_url)
    store.add_sweeps(
        [Sweep("old", NAME, created_at=1), Sweep("new", NAME, "done", created_at=2, ended_at=3, spec={"a": 1})]
    )
    yield store
    store.database.close()


def test_a_run_comes_back_as_it_went_in(store):
    run = Run(
        graphics_mhz=900,
        power_limit_w=312.5,
        params={"b": "x", "a": True},
        metrics={"m": None},
        flags=["a", "b"],
        energy_j=1 / 3,
    )
    store.add_run("new", run, SAMPLES)
    assert list(store.runs("new")) == [run] and list(store.samples(run.id)) == SAMPLES
    assert [(sweep.id, sweep.runs_done) for sweep in store.find(NAME, "ann")] == [("new", 1)]


def test_a_run_is_never_doubled_and_never_half_saved(store):
    def breaks_off():
        yield SAMPLES[0]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        store.add_run("new", Run(), breaks_off())
    assert list(store.runs("new")) == []
    attempts = [Run(status="failed", error="nul \0"), Run(attempt=1), Run(attempt=1), Run(attempt=2)]
    assert [store.add_run("new", run, SAMPLES) for run in attempts] == [True, True, False, False]
    assert store.sweep("new").runs_done == 1


def described(connection):
    """Every table as the database tells of it, with partial indexes and SQLite's options."""
    inspector, tables = sa.inspect(connection), {}
    for name in inspector.get_table_names():
        columns = {c["name"]: (str(c["type"]), c["nullable"], c["default"]) for c in inspector.get_columns(name)}
        indexes = [
            (index["name"], index["column_names"], index["unique"], list(map(str, index["dialect_options"].values())))
            for index in inspector.get_indexes(name)
        ]
        keys = (inspector.get_pk_constraint, inspector.get_foreign_keys, inspector.get_unique_constraints)
        tables[name] = (columns, indexes, [read(name) for read in keys], inspector.get_table_options(name))
    return tables


def test_a_new_database_is_what_the_migrations_build(store):
    settings = alembic.config.Config()
    settings.set_main_option("script_location", str(shipped("migrations")))
    with store.database.writing() as connection:
        created, everything = described(connection), sa.MetaData()
        everything.reflect(connection)
        everything.drop_all(connection)
        settings.attributes["connection"] = connection
        alembic.command.upgrade(settings, "head")
        assert described(connection) == created and set(created) > set(schema.metadata.tables)
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []
    assert store.database.revision() == schema.HEAD


def test_processes_create_and_write_one_database_at_once(database_url):
    code = f"""
import sys
from orchestrator.records import *
from orchestrator.store.store import Store
store = Store({database_url!r})
store.add_sweeps([Sweep(sys.argv[1], "x")])
for repeat in range(30):
    store.add_run(sys.argv[1], Run(repeat=repeat), [Sample(0, 0, 1)])
"""
    assert [child.wait() for child in [subprocess.Popen([sys.executable, "-c", code, name]) for name in "abc"]] == [
        0
    ] * 3
    assert [sweep.runs_done for sweep in Store(database_url).sweeps()] == [30] * 3


def test_a_newer_database_is_refused_untouched(store, database_url):
    with store.database.writing() as connection:
        connection.execute(sa.text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(SchemaError, match="newer sweepctl"):
        Store(database_url).add_sweeps([Sweep("more", "x")])
    assert store.database.revision() == "9999" and len(store.sweeps()) == 2


def test_the_stored_fixture_of_each_release_opens_whole(tmp_path, database_url):
    with sqlite3.connect(tmp_path / "old.db") as old:
        old.executescript((Path(__file__).parents[1] / "fixtures/schema-0001.sql").read_text())
    target = Store(database_url)
    assert maintenance.copy(Store(f"sqlite:///{tmp_path}/old.db"), target) == (1, 0, 0, 0)
    assert maintenance.copy(Store(f"sqlite:///{tmp_path}/old.db"), target) == (0, 0, 1, 0)
    runs = list(target.runs(target.find("fixture", "ann")[0].id))
    assert [run.graphics_mhz for run in runs] == [900, None] and all(list(target.samples(run.id)) for run in runs)


def test_a_value_that_cannot_be_stored_is_missing_or_refused_but_is_no_outage(store):
    store.add_run("new", Run(energy_j=math.inf, metrics={"m": math.nan}, details={"d": [-math.inf]}), SAMPLES)
    (run,) = store.runs("new")
    assert (run.energy_j, run.metrics, run.details) == (None, {"m": None}, {"d": [None]})
    with pytest.raises(RejectedError):
        store.add_run("new", Run(repeat=1), [Sample(0, 0, 2**70)])
    assert store.sweep("new").runs_done == 1


@pytest.fixture
def node(tmp_path):
    """A node's own database, with a sweep under way."""
    node = Store(f"sqlite:///{tmp_path}/node.db")
    node.add_sweeps([Sweep("night", "night", "running", spec={"repeats": 2})])
    node.add_run("night", Run(), SAMPLES)
    yield node
    node.database.close()


def test_a_copy_follows_a_sweep_to_its_end_and_through_an_extension(node, store):
    def contents(one):
        runs = [(vars(run) | {"id": None}, list(one.samples(run.id))) for run in one.runs("night")]
        return one.sweep("night"), runs

    assert maintenance.copy(node, store).copied == 1
    steps = (
        (Run(repeat=1, status="failed"), {"state": "failed", "ended_at": 10}),
        (Run(repeat=1, attempt=1, status="failed"), {"state": "failed", "ended_at": 20}),
        (Run(repeat=1, attempt=2), {"state": "done", "ended_at": 30}),
        (Run(repeat=2), {"state": "done", "ended_at": 40, "spec": {"repeats": 3}}),
    )
    for run, changes in steps:
        node.add_run("night", run, SAMPLES)
        node.update_sweep("night", **changes)
        assert [maintenance.copy(node, store).updated for _ in range(2)] == [1, 0]
        assert contents(store) == contents(node)


def test_a_copy_that_has_gone_on_by_itself_is_not_set_back(node, store):
    maintenance.copy(node, store)
    store.update_sweep("night", state="cancelled", ended_at=20)
    for state, ended_at in (("running", None), ("failed", 10)):
        node.update_sweep("night", state=state, ended_at=ended_at)
        assert maintenance.copy(node, store).skipped == 1 and store.sweep("night").state == "cancelled"


def test_leases_are_copied_and_backed_up_whole_and_followed_to_their_end(node, store, tmp_path):
    lease = LeaseRecord("l1", NAME, LeaseKind.TUNE, "running", "ann", "node", "GPU-1", created_at=1, granted_at=2)
    put_lease(node.database, lease)
    assert maintenance.copy(node, store).leases == 1
    lease.state, lease.ended_at = "done", 9
    lease.account = Account(time_s=7, energy_j=700, saved_ci_j=(1, 2), details={"timeline": [1, 2]}, final=True)
    put_lease(store.database, lease)
    assert maintenance.copy(node, store).leases == 0
    assert [maintenance.copy(store, node).leases for _ in range(2)] == [1, 0]
    maintenance.backup(store, tmp_path / "backup.db")
    for copy in (node, Store(f"sqlite:///{tmp_path}/backup.db")):
        assert unpack(packed_leases(copy.database, Selection(id="l1"))) == [lease]


def test_backup_thin_and_prune(store, tmp_path):
    for sweep in ("old", "new"):
        store.add_run(sweep, Run(), SAMPLES)
    maintenance.backup(store, tmp_path / "backup.db")
    with pytest.raises(InputError, match="exists"):
        maintenance.backup(store, tmp_path / "backup.db")
    assert maintenance.prune(store, before=10, period_s=1) == 196
    assert [(s.power_mw, s.graphics_mhz) for s in store.samples(2)] == [(100_024, 1980), (100_074, 1980)] * 2
    assert maintenance.prune(store, before=10, period_s=None) == 4
    assert list(store.samples(1)) == list(Store(f"sqlite:///{tmp_path}/backup.db").samples(2)) == SAMPLES


def test_sqlite_on_a_network_file_system_draws_a_warning(monkeypatch):
    mounts = [SimpleNamespace(mountpoint="/", fstype="ext4"), SimpleNamespace(mountpoint="/net", fstype="nfs4")]
    monkeypatch.setattr(database.psutil, "disk_partitions", lambda all: mounts)
    assert "nfs4" in database.Database("sqlite:////net/a.db").warning()
    assert database.Database("sqlite:////network/a.db").warning() is None

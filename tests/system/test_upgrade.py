"""A site upgrades as the changelog says."""

import contextlib
import json
import os
import subprocess
import sys

import pytest
import sqlalchemy as sa
from alembic import command, config

from orchestrator.errors import UnavailableError
from orchestrator.leases.packed import unpack
from orchestrator.leases.records import LeaseKind, LeaseRecord, Selection
from orchestrator.leases.store import packed_leases, put_lease
from orchestrator.paths import shipped
from orchestrator.records import Run
from orchestrator.store import schema
from orchestrator.store.database import Database
from tests.conftest import REPOSITORY
from tests.support.node import BOTH, date_and_time

SCHEMAS = {"595d221": "0001", "d17dcfd": "0002"}
"""By the commit of each release."""
LEASE = LeaseRecord("l1", "job", LeaseKind.EXEC, "done", "ann", "node", "GPU-1", created_at=1)


def with_oldest_schema(url):
    engine = sa.create_engine(Database(url).url, poolclass=sa.NullPool)
    settings = config.Config()
    settings.set_main_option("script_location", str(shipped("migrations")))
    with engine.begin() as connection:
        settings.attributes["connection"] = connection
        command.upgrade(settings, "0001")
    return contextlib.closing(Database(url))


@pytest.fixture
def old_node(machine, release):
    """Runs the released command line on a home of its own."""
    history = ["--git-dir", os.environ["SWEEPCTL_GIT_DIR"]] if "SWEEPCTL_GIT_DIR" in os.environ else []
    archive = subprocess.run(["git", *history, "archive", release], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    folder = machine.root / "released"
    folder.mkdir()
    subprocess.run(["tar", "x", "-C", folder], input=archive.stdout, check=True)

    def cli(*words, status=0):
        argv = [sys.executable, "-P", folder / "orchestrator/boot.py", "orchestrator.cli", *words]
        env = machine.env | {"SWEEPCTL_HOME": str(folder / "home")}
        done = subprocess.run(argv, env=env, cwd=machine.root, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done

    return cli


@pytest.mark.parametrize("release", SCHEMAS)
def test_a_new_node_waits_for_the_site_to_upgrade_a_shared_postgres(machine, postgres_server, old_node, release):
    url = machine.env["SWEEPCTL_DATABASE_URL"] = postgres_server.new_database()
    old_node("run", machine.spec(name="old", sweep=BOTH))
    old_node("db", "backup", "before.db")
    machine.daemon()
    assert "sweepctl db upgrade" in machine.cli("submit", machine.spec(name="new"), status=1).stderr
    with contextlib.closing(Database(url)) as database:
        assert database.revision() == SCHEMAS[release]
    assert json.loads(machine.cli("db", "upgrade", "--json").stdout)["revision"] == schema.HEAD
    machine.reach("done", machine.submit(machine.spec(name="later")))
    assert len(machine.rows("old")) == 2 and "newer sweepctl" in old_node("status", status=2).stderr


@pytest.mark.parametrize(("found", "remedy"), [("0001", "sweepctl db upgrade"), ("9999", "Install the release")])
def test_a_node_that_meets_another_schema_keeps_its_run_in_the_spool(machine, postgres_server, found, remedy):
    url = machine.env["SWEEPCTL_DATABASE_URL"] = postgres_server.new_database()
    daemon = machine.daemon()
    sweep_id = machine.submit(machine.spec(schedule={"start_at": date_and_time(2)}))
    daemon.terminate()
    daemon.wait()
    unsaved = machine.home / "spool" / f"{sweep_id}.unsaved"
    unsaved.write_text(json.dumps({"run": vars(Run(baseline=True, time_s=1.0, energy_j=123.0)), "samples": []}))
    with contextlib.closing(Database(url)) as database, database.writing() as connection:
        connection.execute(sa.text(f"UPDATE alembic_version SET version_num = '{found}'"))
        connection.commit()
        machine.daemon()
        machine.reach("waiting", sweep_id, remedy)
        assert unsaved.exists()
        connection.execute(sa.text(f"UPDATE alembic_version SET version_num = '{schema.HEAD}'"))
    machine.reach("done", sweep_id)
    assert [row["energy_j"] for row in machine.rows()] == ["123"]


def test_only_a_database_that_no_other_node_can_share_is_upgraded_when_it_is_opened(database_url):
    with with_oldest_schema(database_url) as database:
        if not database.file:
            with pytest.raises(UnavailableError, match="sweepctl db upgrade"):
                unpack(packed_leases(database, Selection()))
            with contextlib.closing(Database(database_url)) as from_another_node:
                from_another_node.upgrade()
        put_lease(database, LEASE)
        assert unpack(packed_leases(database, Selection())) == [LEASE] and database.revision() == schema.HEAD

"""A site upgrades as docs/operating.md says."""

import contextlib
import json
import os
import subprocess
import sys

import pytest
import sqlalchemy as sa
from alembic import command, config

from orchestrator.errors import UnavailableError
from orchestrator.leases.records import LeaseKind, LeaseRecord, Selection
from orchestrator.leases.store import put_lease, read_leases
from orchestrator.paths import shipped
from orchestrator.store import schema
from orchestrator.store.database import Database
from tests.conftest import REPOSITORY
from tests.support.node import BOTH

RELEASE = "595d221"
LEASE = LeaseRecord("l1", "job", LeaseKind.EXEC, "done", "ann", "node", "GPU-1", created_at=1)


def with_oldest_schema(url):
    engine = sa.create_engine(Database(url).url, poolclass=sa.NullPool)
    settings = config.Config()
    settings.set_main_option("script_location", str(shipped("migrations")))
    with engine.begin() as connection:
        settings.attributes["connection"] = connection
        command.upgrade(settings, schema.OLDEST_USABLE)
    return contextlib.closing(Database(url))


@pytest.fixture
def old_node(machine):
    """Runs the released command line on a home of its own."""
    history = ["--git-dir", os.environ["SWEEPCTL_GIT_DIR"]] if "SWEEPCTL_GIT_DIR" in os.environ else []
    archive = subprocess.run(["git", *history, "archive", RELEASE], cwd=REPOSITORY, capture_output=True)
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


def test_old_and_new_nodes_share_postgres_until_the_site_upgrades_it(machine, postgres_server, old_node):
    url = machine.env["SWEEPCTL_DATABASE_URL"] = postgres_server.new_database()
    old_node("run", machine.spec(name="old", sweep=BOTH))
    machine.daemon()
    machine.reach("done", machine.submit(machine.spec(name="new", sweep=BOTH)))
    assert len(machine.rows("old")) == len(json.loads(old_node("export", "new", "--json").stdout)) == 2
    with contextlib.closing(Database(url)) as database:
        assert database.revision() == "0001"
    assert json.loads(machine.cli("db", "upgrade", "--json").stdout)["revision"] == schema.HEAD
    machine.reach("done", machine.submit(machine.spec(name="later")))
    assert len(machine.rows("old")) == 2 and "newer sweepctl" in old_node("status", status=2).stderr


def test_only_a_database_that_no_other_node_can_share_is_upgraded_when_a_lease_needs_it(database_url):
    with with_oldest_schema(database_url) as database:
        assert read_leases(database, Selection()) == [] and database.revision() == schema.OLDEST_USABLE
        if not database.file:
            with pytest.raises(UnavailableError, match="sweepctl db upgrade"):
                put_lease(database, LEASE)
            with contextlib.closing(Database(database_url)) as from_another_node:
                from_another_node.upgrade()
        put_lease(database, LEASE)
        assert read_leases(database, Selection()) == [LEASE] and database.revision() == schema.HEAD

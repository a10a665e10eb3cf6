"""Nothing is lost or hidden when files are deleted, cut short or being replaced."""

import json
import shutil
import subprocess
import sys

import pytest

from orchestrator.errors import UnavailableError
from tests.conftest import REPOSITORY
from tests.support.node import BOTH, GATED, LATER, go
from tests.support.standin import until

SECOND_WAITS = ["sh", "-c", f"echo >> count; test $(wc -l < count) != 2 || {{ {GATED[2]}; }}; sleep 0.1"]


def executions(machine):
    count = machine.root / "count"
    return len(count.read_text()) if count.exists() else 0


@pytest.mark.parametrize("command", ["run", "submit"])
def test_a_deleted_database_comes_back_with_every_run(machine, command):
    if command == "submit":
        machine.daemon()
    started = machine.start(command, machine.spec(SECOND_WAITS, sweep=BOTH, repeats=2))
    until(lambda: executions(machine) == 2)
    for path in machine.home.glob("sweepctl.db*"):
        path.unlink()
    go(machine)
    machine.finish(started)
    if command == "submit":
        machine.reach("done")
        assert "was deleted" in machine.cli("ping").stdout
    assert len(machine.rows()) == executions(machine) == 4


def test_a_daemon_that_finds_its_database_gone_says_so_and_measures_again(machine):
    daemon = machine.daemon()
    machine.submit(machine.spec(SECOND_WAITS, sweep=BOTH))
    until(lambda: executions(machine) == 2)
    daemon.terminate()
    daemon.wait()
    for path in machine.home.glob("sweepctl.db*"):
        path.unlink()
    go(machine)
    machine.daemon()
    assert machine.reach("done")["runs_done"] == 2 and executions(machine) == 4
    assert "had lost 1 unfinished" in machine.client().call("ping")["problems"][0]


def test_an_emptied_database_is_reported_and_takes_no_run_until_it_is_replaced(machine):
    daemon = machine.daemon()
    machine.submit(machine.spec(SECOND_WAITS, sweep=BOTH))
    until(lambda: executions(machine) == 2)
    machine.cli("db", "backup", "backup.db")
    (machine.home / "sweepctl.db").write_bytes(b"")
    go(machine)
    machine.reach("waiting", reason="emptied")
    assert "emptied" in until(lambda: machine.client().call("ping")["database_problem"]) and machine.restored()
    daemon.terminate()
    daemon.wait()
    shutil.copy(machine.root / "backup.db", machine.home / "sweepctl.db")
    machine.daemon()
    machine.reach("done")
    assert len(machine.rows()) == executions(machine) == 2


def test_a_deleted_socket_is_made_again(machine):
    machine.daemon("--simulate", "h100")
    path = machine.home / "sweepctl.sock"
    mode = path.stat().st_mode
    path.unlink()
    until(path.exists)
    assert "was deleted" in machine.cli("ping").stdout and path.stat().st_mode == mode


def test_files_that_are_cut_short_are_named_and_stop_nothing_else(machine):
    daemon = machine.daemon()
    torn = machine.submit(machine.spec(name="torn", schedule=LATER))
    sweep = machine.submit(machine.spec(GATED, sweep=BOTH))
    machine.wait_until_changed()
    daemon.terminate()
    daemon.wait()
    ticket = machine.home / "spool" / f"{torn}.json"
    ticket.write_text(ticket.read_text()[:200])
    (machine.home / "spool" / f"{sweep}.unsaved").write_text('{"run": {"graphics_mhz": 9')
    go(machine)
    machine.daemon()
    assert str(ticket) in machine.reach("failed", "torn")["reason"]
    assert str(ticket) in "".join(machine.client().call("ping")["problems"])
    done = machine.reach("done")
    assert done["runs_done"] == 2 and "damaged" in done["warnings"][0]


def test_while_the_package_is_missing_sweeps_and_end_commands_wait(machine):
    installed, away = machine.root / "installed", machine.root / "away"
    for name in ("orchestrator", "workloads", "migrations"):
        shutil.copytree(REPOSITORY / name, installed / name)
    argv = [sys.executable, "-P", installed / "orchestrator/boot.py", "orchestrator.cli", "daemon"]
    machine.started.append(subprocess.Popen(argv, env=machine.env, stderr=subprocess.DEVNULL))
    until((machine.home / "sweepctl.sock").exists)
    until(lambda: machine.cli("ping", status=None).returncode == 0)
    machine.submit(machine.spec(GATED, sweep=BOTH))
    machine.submit(machine.spec(name="next"))
    dropped = machine.submit(machine.spec(name="dropped", schedule=LATER | {"on_end": ["touch", "ended"]}))
    machine.wait_until_changed()

    installed.rename(away)
    machine.client().call("sweeps", dropped, "cancel", body={})
    go(machine)
    for name in ("test", "next"):
        machine.reach("waiting", name, reason="upgrade")
    with pytest.raises(UnavailableError, match="upgrade"):
        machine.submit(machine.spec(gpus=[1]))
    assert machine.restored() and not (machine.root / "ended").exists()

    away.rename(installed)
    assert [machine.reach("done", name)["runs_done"] for name in ("test", "next")] == [2, 1]
    until((machine.root / "ended").exists)


def test_one_key_on_two_nodes_makes_two_sweeps_and_on_one_node_one(machine, postgres_server):
    machine.env["SWEEPCTL_DATABASE_URL"] = postgres_server.new_database()
    body = {"spec": json.loads(machine.spec(schedule=LATER).read_text()), "key": "nightly"}
    ids = []
    for node in ("first", "second"):
        machine.home = machine.root / node
        machine.daemon("--simulate", "h100", env={"SWEEPCTL_HOME": str(machine.home)})
        ids += [machine.client().call("sweeps", body=body)["sweeps"][0]["id"] for _ in range(2)]
    assert ids[0] == ids[1] != ids[2] == ids[3] and len(machine.client().call("sweeps")) == 2

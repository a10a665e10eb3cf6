"""What happens between nights: cards and drivers change, orders come from elsewhere, and databases are odd."""

import json
import shutil
import signal
import subprocess
import threading
import time

import psutil
import pytest
import sqlalchemy as sa

from orchestrator.daemon.surveys import FRESH_S
from orchestrator.records import Run, Sweep
from orchestrator.store import maintenance
from orchestrator.store.store import Store
from tests.conftest import needs_root
from tests.support.borrower import borrower
from tests.support.node import FIRST, GATED, LATER, OPEN_TO_USERS, SECOND, as_user, go
from tests.support.standin import until

CAP = {"power_limit_w": [300]}


def start_now(machine, sweep_id):
    """While no daemon runs."""
    path = machine.home / "spool" / f"{sweep_id}.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"start_at": 1}))


def test_a_sweep_that_waited_takes_its_card_as_it_finds_it_and_extends_only_against_that(machine):
    daemon = machine.daemon()
    sweep_id = machine.submit(machine.spec(["standin", "burn", "0", "0.3"], sweep=CAP, schedule=LATER))
    daemon.terminate()
    daemon.wait()
    machine.set(limit_mw=400_000, driver=590)
    start_now(machine, sweep_id)
    machine.daemon()
    assert machine.reach("done")["driver"] == "590.0"
    assert machine.json("show", "test")["provenance"]["gpus"][0]["power_limit_w"] == 400
    assert "above the 400 W found" in machine.cli("extend", "test", "--caps", "550", status=2).stderr
    machine.set(limit_mw=350_000)
    time.sleep(FRESH_S)
    assert "now has a limit of 350 W" in machine.cli("extend", "test", "--caps", "250", status=2).stderr
    assert machine.status()["state"] == "done"


def test_an_extension_that_is_cancelled_before_it_measures_leaves_the_sweep_done(machine):
    machine.daemon()
    go(machine)
    machine.reach("done", machine.submit(machine.spec(GATED, sweep=CAP)))
    spec = machine.json("show", "test")["spec"]
    (machine.root / "go").unlink()
    machine.cli("extend", "test", "--caps", "250")
    machine.cli("cancel", "test")
    assert machine.reach("done")["reason"] == "its extension was cancelled"
    until(lambda: machine.json("show", "test")["spec"] == spec)
    go(machine)
    machine.cli("extend", "test", "--caps", "250")
    assert machine.reach("done")["runs_done"] > 2


def test_the_tokens_that_ollama_prints_count_its_work(machine):
    script = "sleep 0.2; echo 'eval count:    120 token(s)' >&2; echo 'eval rate:     60.00 tokens/s' >&2"
    machine.cli("run", machine.spec(["sh", "-c", script], sweep=CAP))
    points = machine.json("export", "test", "--what", "points")
    assert {(point["work_unit"], round(1 / point["time_s"])) for point in points} == {("token", 60)}


@needs_root
def test_the_answer_of_a_resident_server_is_applied_with_that_server_attached(machine):
    shutil.copy("/bin/sleep", machine.root / "resident")
    server = subprocess.Popen([machine.root / "resident", "600"], env=machine.env, **as_user(machine, SECOND))
    machine.started.append(server)
    machine.add_client(server.pid)
    spec = machine.spec(["standin", "burn", "0", "0.3"], sweep=CAP, workload={"attach": ["resident"]})
    machine.cli("run", spec)
    assert "add --attach NAME" in machine.cli("exec", "--cap", "300", "--", "true", status=2).stderr
    seen = machine.cli("exec", "--best", "test", "--max-power", "350", "--", "standin", "show", "0").stdout
    assert json.loads(seen)["limit_mw"] == 300_000


@needs_root
def test_root_cancels_a_users_run_that_has_been_stopped(machine):
    machine.configure(OPEN_TO_USERS)
    machine.daemon()
    running = machine.start(
        "run", machine.spec(["sleep", "600"], sweep={"graphics_mhz": [900]}), **borrower(machine, FIRST)
    )
    machine.wait_until_changed()
    psutil.Process(running.pid).send_signal(signal.SIGSTOP)
    assert machine.json("cancel", machine.status()["id"])["state"] == "cancelled"
    until(lambda: machine.restored() and not machine.workloads())
    running.send_signal(signal.SIGCONT)
    machine.finish(running, status=1)
    assert machine.status()["state"] == "cancelled" and machine.restored()


ODD = {"history": [{"spec_before": {"file": "caf\udce9", "regex": "a\0b", "literal": "\\u0000"}}]}


@pytest.mark.parametrize("encoding", ["UTF8", "SQL_ASCII", "LATIN1"])
def test_odd_text_in_one_sweep_breaks_no_listing_in_any_encoding(postgres_server, tmp_path, encoding):
    url = postgres_server.new_database(encoding)
    store, labels = Store(url), {"tags": ["größe", "😀"], "study": "é"}
    store.add_sweeps([Sweep("odd", "größe", "done", provenance=ODD | labels), Sweep("plain", "plain", "done")])
    assert {sweep.name: sweep.provenance["tags"] for sweep in store.sweeps()} == {
        "größe": labels["tags"],
        "plain": None,
    }
    assert [sweep.id for sweep in store.find("größe", "root")] == ["odd"]
    maintenance.backup(store, tmp_path / "backup.db")
    assert Store(f"sqlite:///{tmp_path}/backup.db").sweep("odd").provenance == ODD | labels


def test_status_says_that_the_database_is_down(machine):
    machine.env["SWEEPCTL_DATABASE_URL"] = f"postgresql:///none?host={machine.root}"
    machine.daemon()
    failed = machine.cli("status", status=1)
    assert "is unavailable" in failed.stderr and "No sweeps yet" not in failed.stdout


def filled(url, count):
    store = Store(url)
    for number in range(count):
        sweep = Sweep(f"s{number}", f"night {number}", "done", created_at=number, runs_done=3)
        store.add_whole(sweep, ((Run(repeat=repeat), [(0, 0, 1)]) for repeat in range(3)))
    return store


@pytest.mark.parametrize("deleted", ["s0", "s1"])
def test_a_backup_leaves_out_a_sweep_that_is_deleted_while_it_runs(database_url, tmp_path, monkeypatch, deleted):
    store = filled(database_url, 3)
    samples = store.samples
    monkeypatch.setattr(store, "samples", lambda run_id: store.delete(deleted) or samples(run_id))
    maintenance.backup(store, tmp_path / "backup.db")
    assert {sweep.id for sweep in Store(f"sqlite:///{tmp_path}/backup.db").sweeps()} == {"s0", "s1", "s2"} - {deleted}


def test_copies_may_run_at_once_and_a_later_one_brings_the_later_labels(database_url, tmp_path):
    source, counts = filled(f"sqlite:///{tmp_path}/source.db", 20), []
    copies = [
        threading.Thread(target=lambda: counts.append(maintenance.copy(source, Store(database_url)))) for _ in range(2)
    ]
    for step in ("start", "join"):
        for copy in copies:
            getattr(copy, step)()
    assert len(counts) == 2 and sum(count.copied for count in counts) == 20
    target = Store(database_url)
    with target.database.reading() as connection:
        assert connection.scalar(sa.text("SELECT count(*) FROM runs")) == 60
    source.relabel("s0", "renamed", lambda _: ["paper"])
    source.relabel("s1", "earlier", list)
    target.relabel("s1", "later", list)
    assert maintenance.copy(source, target).updated == 1
    assert (target.sweep("s0").name, target.sweep("s0").provenance["tags"]) == ("renamed", ["paper"])
    assert target.sweep("s1").name == "later"

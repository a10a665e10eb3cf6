"""`run` without sudo: an unprivileged user's sweep on a root daemon's setters and store."""

import json
import signal
import sqlite3

import psutil
import pytest

from orchestrator.errors import DeniedError, InputError, UnavailableError
from tests.conftest import needs_root
from tests.support.borrower import borrower
from tests.support.node import BOTH, FIRST, OPEN_TO_USERS, SECOND, User
from tests.support.standin import until

pytestmark = [needs_root, pytest.mark.filterwarnings("ignore:You have no sweep named")]
CLOCK = {"graphics_mhz": [900]}
THIRD_BLOCKS = ["sh", "-c", "echo >> count; test $(wc -l < count) != 3 || sleep 600; sleep 0.1"]


@pytest.fixture
def first(machine):
    machine.configure(OPEN_TO_USERS)
    return borrower(machine, FIRST)


def executions(user):
    count = user["cwd"] / "count"
    return len(count.read_text()) if count.exists() else 0


def test_the_job_stays_in_the_callers_shell_and_its_results_are_theirs_in_the_daemons_store(machine, first):
    machine.daemon()
    script = "echo $(id -u) $(ulimit -n) $MINE > who; standin show 1 >> seen; echo rate 7; sleep 0.1"
    spec = machine.spec(["sh", "-c", script], sweep=BOTH, gpus=[0, 1], together=True)
    limits = psutil.Process().rlimit(psutil.RLIMIT_NOFILE)
    lower = {"preexec_fn": lambda: psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (777, limits[1]))}
    ended = machine.json("run", spec, **first | lower | {"env": first["env"] | {"MINE": "mine"}})
    assert (first["cwd"] / "who").read_text().split() == [str(FIRST), "777", "mine"]
    seen = [json.loads(line) for line in (first["cwd"] / "seen").read_text().splitlines()]
    assert {(one["lock_mhz"], one["limit_mw"]) for one in seen} == {(0, 700_000), (900, 400_000)}

    status = machine.status()
    assert ended["best"] and (status["state"], status["runs_done"], status["owner"]) == ("done", 2, str(FIRST))
    runs = machine.client().call("sweeps", "test", "runs")
    assert all(run["verdict"] != "invalid" and machine.client().call("runs", run["id"], "samples") for run in runs)
    assert "900 MHz" in machine.cli("logs", "test", **first).stdout
    assert [path.read_text().count("rate 7") for path in (machine.home / "logs" / status["id"]).iterdir()] == [1, 1]
    assert [(lease["kind"], lease["state"]) for lease in machine.client().call("leases")] == [("sweep", "done")]
    assert machine.restored() and not list(first["cwd"].glob("**/*.db"))
    assert machine.json("savings")["leases"] == 0
    assert machine.json("extend", "test", "--repeats", "2", **first)["runs_planned"] > 2


def test_it_is_paused_from_elsewhere_and_resumed_in_the_callers_shell_also_after_a_kill(machine, first):
    machine.daemon()
    running = machine.start("run", machine.spec(["sleep", "600"], sweep=CLOCK), **first)
    machine.wait_until_changed()
    until(lambda: machine.status()["point"] == "900 MHz")
    with pytest.raises(DeniedError, match="belongs to"):
        User(machine, SECOND).call("sweeps", "test", "pause", body={})
    machine.cli("pause", "test", **first)
    assert "is paused" in machine.finish(running, 1).stderr and machine.restored()

    running = machine.start("resume", "test", **first)
    machine.wait_until_changed()
    assert all(running.pid in [parent.pid for parent in job.parents()] for job in machine.workloads())
    machine.kill([psutil.Process(running.pid), *machine.processes("borrowing_runner")])
    machine.reach("paused", reason="resume")
    until(machine.restored)
    machine.cli("cancel", "test", **first)
    assert machine.status()["state"] == "cancelled"


def test_a_run_cut_short_by_the_daemons_death_is_measured_again_and_no_other_is(machine, first):
    daemon = machine.daemon()
    running = machine.start("run", machine.spec(THIRD_BLOCKS, sweep=CLOCK, repeats=2), **first)
    until(lambda: executions(first) == 3)
    daemon.kill()
    until(lambda: machine.restored() and not machine.workloads())
    machine.daemon()
    machine.finish(running)
    assert len(machine.rows("test", "--all")) == 4 and executions(first) == 5 and machine.restored()


def test_a_finished_run_that_the_daemon_cannot_take_waits_in_the_users_home(machine, first):
    daemon = machine.daemon()
    gated = ["sh", "-c", "echo >> count; until test -e go; do sleep 0.05; done; sleep 0.1"]
    running = machine.start("run", machine.spec(gated, sweep=CLOCK), **first)
    until(lambda: executions(first) == 1)
    database = sqlite3.connect(machine.home / "sweepctl.db", isolation_level=None)
    database.execute("BEGIN IMMEDIATE")
    (first["cwd"] / "go").touch()
    until(lambda: list(first["cwd"].glob("**/*.unsaved")) and machine.restored())
    daemon.kill()
    database.close()
    running.send_signal(signal.SIGINT)
    assert "No finished run is lost" in machine.finish(running, 1).stderr
    machine.daemon()
    machine.cli("resume", "test", **first)
    assert len(machine.rows("test", "--all")) == 2 and executions(first) == 2


def test_it_gives_way_to_another_users_process_and_goes_on_afterwards(machine, first):
    machine.daemon()
    running = machine.start("run", machine.spec(THIRD_BLOCKS, sweep=CLOCK, repeats=2), **first)
    until(lambda: executions(first) == 3)
    stranger = psutil.Popen(["sleep", "600"], env=machine.env, user=SECOND)
    machine.add_client(stranger.pid)
    machine.reach("waiting", reason="in use by")
    assert machine.restored()
    stranger.kill()
    stranger.wait()
    machine.finish(running)
    assert len(machine.rows()) == 4


def test_a_job_that_always_brings_another_users_process_fails_with_advice(machine, first):
    machine.daemon()
    running = machine.start("run", machine.spec(["sh", "-c", "echo >> count; sleep 600"], sweep=CLOCK), **first)
    for attempt in (1, 2, 3):
        until(lambda attempt=attempt: executions(first) == attempt)
        container = psutil.Popen(["sleep", "600"], env=machine.env)
        machine.add_client(container.pid)
        until(lambda: not machine.workloads())
        container.kill()
        container.wait()
    assert "workload.attach" in machine.finish(running, 1).stderr and machine.restored()


def test_a_lease_too_short_for_one_run_fails_the_sweep(machine, first):
    machine.configure(OPEN_TO_USERS + '[policy]\nmax_lease_time = "2s"')
    machine.daemon()
    failed = machine.cli("run", machine.spec(["sleep", "600"], sweep=CLOCK), status=1, **first)
    assert "max_lease_time ran out" in failed.stderr and machine.restored() and not machine.workloads()


def test_policy_and_the_callers_environment_refuse_it_before_anything_changes(machine, first):
    machine.configure(OPEN_TO_USERS + "[policy]\nmin_graphics_mhz = 1000")
    machine.daemon()
    assert "at least 1000" in machine.cli("run", machine.spec(sweep=CLOCK), status=2, **first).stderr
    capped = machine.spec(sweep={"power_limit_w": [400]})
    read_only = first | {"env": first["env"] | {"SWEEPCTL_READ_ONLY": "1"}}
    assert "READ_ONLY" in machine.cli("run", capped, status=2, **read_only).stderr
    machine.configure(OPEN_TO_USERS + "[policy]\nallow_leases = false")
    assert "allow_leases" in machine.cli("run", capped, status=2, **first).stderr
    machine.cli("run", machine.spec(name="as-found"), **first)
    assert machine.status("as-found")["state"] == "done" and machine.calls() == []


def test_the_daemon_takes_only_whole_runs_of_the_senders_own_borrowed_sweep(machine, first):
    machine.daemon()
    user, other = User(machine, FIRST), User(machine, SECOND)
    borrowed = user.call("borrowed", body=user.body(machine.spec(sweep=CLOCK)))["tickets"][0]["id"]
    queued = user.submit(machine.spec(name="queued", schedule={"start_at": "2100-01-01 00:00"}))
    run = {"run": {"time_s": 1.0}, "samples": 0}
    for sender, sweep_id, body, refusal in (
        (other, borrowed, run, "belongs to"),
        (user, queued, run, "daemon's own care"),
        (user, borrowed, {"run": {"verdict": "splendid"}, "samples": 0}, "splendid"),
        (user, borrowed, {"run": {"repeat": 2**70}, "samples": 0}, "refused a value"),
    ):
        with pytest.raises(InputError, match=refusal):
            sender.call("borrowed", sweep_id, "runs", body=body)
    for number in range(2):
        user.call("borrowed", borrowed, "samples", body={"first": number == 0, "rows": [[0, number, 100_000]]})
    with pytest.raises(UnavailableError, match="Only 2 of"):
        user.call("borrowed", borrowed, "runs", body=run | {"samples": 3})
    assert user.call("borrowed", borrowed, "runs", body=run | {"samples": 2})["added"]
    assert not user.call("borrowed", borrowed, "runs", body=run)["added"] and machine.status()["runs_done"] == 1

"""The service under faults and through the night, with real processes."""

import json
import os
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import time
import urllib.request

import pytest

from orchestrator.errors import DeniedError, InputError
from tests.conftest import REPOSITORY, needs_root
from tests.support.node import BOTH, GATED, LATER, clock_time, date_and_time, go, the_other_gpu_works
from tests.support.standin import CRASH, HANG, UNKNOWN, postgres, until


def test_submit_wait_and_read_while_gpus_run_side_by_side(machine):
    machine.cli("ping", status=1)
    daemon = machine.daemon()
    assert "already running" in machine.cli("daemon", status=2).stderr
    ids = machine.cli("submit", machine.spec(GATED, gpus=[0, 1], sweep=BOTH)).stdout.split()
    until(lambda: all(machine.controls(gpu)["lock_mhz"] == 900 for gpu in (0, 1)))
    follower = machine.start("logs", "-f", ids[0])
    until(lambda: machine.status(ids[0])["power_w"])
    assert "█" in machine.cli("watch").stdout
    go(machine)
    assert [machine.json("wait", sweep)["state"] for sweep in ids] == ["done", "done"]
    assert "900 MHz, 400 W #0" in machine.finish(follower).stdout
    through_socket = [machine.cli("export", ids[0], "--what", what).stdout for what in ("runs", "samples")]
    daemon.terminate()
    assert daemon.wait() == 0 and machine.restored()
    assert [machine.cli("export", ids[0], "--what", what).stdout for what in ("runs", "samples")] == through_socket


@pytest.mark.parametrize(
    "victim", ["orchestrator.cli", "orchestrator.sweep.measuring.runner", "orchestrator.", "SIGTERM"]
)
def test_a_restart_repeats_only_the_interrupted_run(machine, victim):
    daemon = machine.daemon()
    third_blocks = "echo >> count; test $(wc -l < count) != 3 || sleep 60; sleep 0.1"
    machine.submit(machine.spec(["sh", "-c", third_blocks], sweep=BOTH, repeats=3))
    until(
        lambda: (
            machine.processes("sleep 60")
            and machine.status()["runs_done"] == 2
            and (machine.root / "count").read_text() == "\n" * 3
        )
    )
    before = machine.client().call("sweeps", "test", "runs")
    daemon.terminate() if victim == "SIGTERM" else machine.kill(machine.processes(victim))
    if victim != "orchestrator.sweep.measuring.runner":
        daemon.wait()
        machine.daemon()
    assert machine.reach("done")["runs_done"] == 6
    after = machine.client().call("sweeps", "test", "runs")
    assert after[:2] == before and len(after) == 6 and (machine.root / "count").read_text() == "\n" * 7
    assert machine.restored() and not machine.workloads()


def test_priorities_pause_resume_cancel_and_the_end_command(machine):
    machine.daemon()
    on_end = {"on_end": ["sh", "-c", "echo $SWEEPCTL_NAME $SWEEPCTL_STATE >> ended"]}
    machine.submit(machine.spec(GATED, sweep=BOTH, schedule=on_end))
    machine.wait_until_changed()
    for name, priority in (("low", 0), ("high", 5), ("dropped", 9)):
        machine.submit(
            machine.spec(["sh", "-c", f"echo {name} >> order; sleep 0.1"], name=name, schedule={"priority": priority})
        )
    assert machine.json("cancel", "dropped")["state"] == "cancelled"
    machine.cli("wait", "dropped", status=1)
    assert machine.json("pause", "test")["state"] == "paused" and machine.restored()
    machine.reach("done", "low")
    assert (machine.root / "order").read_text().split() == ["high", "low"]
    go(machine)
    machine.cli("resume", "test")
    machine.reach("done")
    until(lambda: (machine.root / "ended").exists() and (machine.root / "ended").read_text() == "test done\n")
    assert "already done" in machine.cli("cancel", "test", status=2).stderr


def test_the_gpu_is_back_before_a_window_closes_and_the_sweep_goes_on_in_the_next(machine):
    daemon = machine.daemon()
    closes = int(time.time()) + 12
    windows = [f"{clock_time(-60)}-{clock_time(closes - time.time())}", f"{clock_time(18)}-{clock_time(600)}"]
    machine.submit(machine.spec(GATED, sweep=BOTH, schedule={"window": windows, "timezone": "UTC"}))
    machine.wait_until_changed()
    time.sleep(max(0, closes - time.time()))
    assert machine.restored()
    machine.reach("waiting", reason="window opens")
    daemon.kill()
    go(machine)
    machine.daemon()
    machine.reach("done")
    assert min(run["started_at"] for run in machine.client().call("sweeps", "test", "runs")) > closes + 4


def test_start_at_and_stop_by(machine):
    machine.daemon()
    machine.submit(machine.spec(name="first", schedule=LATER))  # a daemon's first submission takes longest
    machine.submit(
        machine.spec(GATED, sweep=BOTH, schedule={"start_at": date_and_time(3), "stop_by": date_and_time(9)})
    )
    machine.reach("waiting", reason="starts at")
    assert machine.calls() == []
    assert "stop_by" in machine.json("wait", "test", status=1)["reason"] and machine.restored()


def test_a_recurrence_that_fell_due_while_the_daemon_was_down_fires_once(machine):
    daemon = machine.daemon()
    first = machine.submit(machine.spec(schedule={"cron": "0 3 29 2 *"}))
    machine.reach("waiting", reason="starts at")
    daemon.terminate()
    daemon.wait()
    ticket = machine.home / "spool" / f"{first}.json"
    ticket.write_text(
        json.dumps(json.loads(ticket.read_text()) | {"state": "done", "recurs_at": time.time() - 3 * 86400})
    )
    machine.daemon()
    until(lambda: machine.status()["id"] != first)
    assert machine.reach("done")["recurs_at"] > time.time() and len(machine.json("status")) == 2
    assert machine.json("cancel", "test")["recurs_at"] is None


def test_a_gpu_that_someone_else_uses_is_waited_for(machine):
    theirs = subprocess.Popen(["sleep", "60"], env=machine.env)
    machine.set(foreign_pid=theirs.pid)
    machine.daemon()
    machine.submit(machine.spec(sweep=BOTH))
    machine.reach("waiting", reason=f"process {theirs.pid}")
    the_other_gpu_works(machine)
    assert machine.calls() == [] and theirs.poll() is None
    machine.set(foreign_pid=0)
    machine.reach("done")


def test_the_daemon_waits_for_a_foreground_run_of_another_home(machine):
    run = machine.start("run", machine.spec(GATED, sweep=BOTH), env={"SWEEPCTL_HOME": str(machine.root / "another")})
    machine.wait_until_changed()
    machine.daemon()
    machine.submit(machine.spec(sweep={"power_limit_w": [300]}))
    machine.reach("waiting", reason="in use by another sweep")
    go(machine)
    machine.finish(run)
    machine.reach("done")
    assert machine.restored()


@pytest.mark.parametrize("action", [HANG, CRASH])
def test_a_driver_call_that_hangs_or_crashes_costs_one_run(machine, action):
    machine.configure('driver_timeout = "6s"')
    machine.daemon()
    machine.submit(machine.spec(GATED, sweep=BOTH))
    machine.wait_until_changed()
    (runner,) = machine.processes("orchestrator.sweep.measuring.runner")
    machine.fault("GetClockInfo", action, times=1)
    the_other_gpu_works(machine)
    until(lambda: not runner.is_running())
    go(machine)
    assert machine.reach("done")["runs_done"] == 2 and machine.restored()


def test_cancel_answers_while_the_driver_hangs(machine):
    """The answer comes while the GPU is still changed and its runner still stuck, so it has waited for neither."""
    machine.configure('driver_timeout = "8s"')
    machine.daemon()
    machine.submit(machine.spec(GATED, sweep=BOTH))
    machine.wait_until_changed()
    machine.fault("*", HANG)
    the_other_gpu_works(machine)
    answer = machine.json("cancel", "test", status=1)
    assert answer["stopping"] == "cancelled" and "driver does not answer" in answer["reason"]
    assert not machine.workloads() and not machine.restored()
    machine.reach("cancelled", reason="NOT restored")
    machine.tool("mend")
    assert "NOT restored" not in machine.reach("cancelled", reason="has been since")["reason"]
    assert machine.restored() and not machine.journals() and not machine.client().call("ping")["quarantine"]


@pytest.mark.parametrize("fault", ["off the bus", "reset fails"])
def test_a_gpu_that_cannot_be_restored_is_quarantined_until_it_can(machine, fault):
    machine.daemon()
    machine.submit(machine.spec(GATED, sweep=BOTH))
    machine.wait_until_changed()
    machine.submit(machine.spec(name="next"))
    machine.set(lost=1) if fault == "off the bus" else machine.fault("ResetGpuLockedClocks", UNKNOWN)
    go(machine)
    the_other_gpu_works(machine)
    machine.reach("failed", reason="quarantined")
    machine.reach("waiting", "next", reason="quarantined")
    assert len(machine.journals()) == 1 and "quarantined" in machine.cli("ping").stdout and not machine.workloads()
    machine.set(lost=0)
    machine.tool("mend")
    machine.reach("done", "next")
    assert machine.restored() and not machine.journals()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (("set", 0, "driver", 595), "driver 595.0"),
        (("set", 1, "lost", 1), "GPU is lost"),
        (("create", 1), "stays on its GPU"),
    ],
    ids=["driver", "lost", "removed"],
)
def test_a_changed_driver_or_gpu_stops_a_resume(machine, change, reason):
    machine.daemon()
    first_passes = ["sh", "-c", f"test -e ran || exec touch ran; {GATED[-1]}"]
    machine.submit(machine.spec(first_passes, gpus=[1], sweep=BOTH))
    until(lambda: machine.status()["runs_done"] == 1)
    machine.cli("pause", "test")
    machine.tool(*change)
    go(machine)
    machine.cli("resume", "test")
    machine.reach("failed", reason=reason)
    assert machine.calls(0) == []
    if "driver" in change:
        machine.cli("resume", "test", "--accept-changes")
        machine.reach("done")


def outage(machine, begin, end, kill_meanwhile=False):
    """The GPU goes back, the finished run waits, and it is saved without being measured again."""
    daemon = machine.daemon()
    machine.submit(machine.spec(["sh", "-c", f"echo >> count; {GATED[2]}"], sweep=BOTH))
    machine.submit(machine.spec(name="spare"))
    machine.wait_until_changed()
    begin()
    go(machine)
    assert machine.reach("waiting", reason="database")["runs_done"] == 0 and machine.restored()
    assert machine.json("cancel", "spare")["state"] == "cancelled" and len(machine.json("status")) == 2
    if kill_meanwhile:
        machine.kill(machine.processes("orchestrator."))
        daemon.wait()
    end()
    if kill_meanwhile:
        machine.daemon()
    machine.reach("done")
    assert len(machine.rows()) == 2 and (machine.root / "count").read_text() == "\n\n"


def test_a_locked_database_loses_nothing_even_to_a_kill(machine):
    machine.cli("db", "upgrade")
    holder = sqlite3.connect(machine.home / "sweepctl.db", isolation_level=None)
    outage(machine, lambda: holder.execute("BEGIN IMMEDIATE"), holder.close, kill_meanwhile=True)


@pytest.mark.skipif(postgres.binaries() is None, reason="needs Postgres")
def test_postgres_going_down_loses_nothing(machine):
    server = postgres.Postgres()
    try:
        machine.env["SWEEPCTL_DATABASE_URL"] = server.new_database()
        outage(machine, server.stop, server.start)
    finally:
        server.close()


@needs_root
def test_a_full_disk_loses_nothing(machine):
    machine.home.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", machine.home], capture_output=True).returncode:
        pytest.skip("cannot mount a small file system")
    try:
        filler = machine.home / "filler"
        outage(machine, lambda: subprocess.run(["cp", "/dev/zero", filler], capture_output=True), filler.unlink)
    finally:
        subprocess.run(["umount", "-l", machine.home], check=True)


def test_two_nodes_share_one_postgres(machine, postgres_server):
    machine.env["SWEEPCTL_DATABASE_URL"] = postgres_server.new_database()
    other = {"SWEEPCTL_HOME": str(machine.root / "node2")}
    run = machine.start("run", machine.spec(name="there", gpus=[1]), env=other)
    machine.daemon()
    machine.reach("done", machine.submit(machine.spec(name="here")))
    machine.finish(run)
    assert len(machine.rows("there")) == len(machine.json("export", "here", env=other)) == 1
    assert "not started on this node" in machine.cli("cancel", "there", status=2).stderr


def test_site_policy(machine):
    machine.configure("[policy]\ngpus = [0]\nmin_graphics_mhz = 900\nmax_temperature_c = 80\nmax_sweeps_per_user = 1")
    machine.daemon()
    for keys, text in (
        ({"gpus": [1]}, "does not allow"),
        ({"sweep": {"graphics_mhz": [600]}}, "at least 900"),
        ({"sweep": {"power_limit_w": [700]}}, "above the 650 W"),
    ):
        with pytest.raises(DeniedError, match=text):
            machine.submit(machine.spec(**keys))
    assert "above the 650 W" in machine.cli("plan", machine.spec(sweep={"power_limit_w": [700]})).stderr
    machine.submit(machine.spec(GATED, sweep=BOTH))
    machine.wait_until_changed()
    with pytest.raises(DeniedError, match="unfinished"):
        machine.submit(machine.spec())
    machine.set(temperature_c=90)
    machine.reach("waiting", reason="90 °C")
    assert machine.restored()
    machine.set(temperature_c=60)
    go(machine)
    machine.reach("done")


def test_requests_are_bounded_in_size_and_rate_and_checked(machine):
    machine.configure("requests_per_s = 2")
    machine.daemon("--simulate", "v100")
    client = machine.client()
    for body in (
        [],
        {"spec": 1},
        {"spec": {"name": 5}},
        {"spec": {}, "cwd": "relative"},
        {"spec": {}, "env": {"A": "x" * (3 << 20)}},
    ):
        with pytest.raises(InputError):
            client.call("sweeps", body=body)
    assert 429 in [client._once("GET", "/v1/ping", None, 5)[0] for _ in range(60)]


def test_metrics_pass_promtool_and_feed_the_dashboard(machine):
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    machine.configure(f"[metrics]\nenabled = true\nport = {port}\n[auto]\nmode = 'watch'")
    machine.daemon()
    until(lambda: machine.client().call("usage-sums", by="gpu"))
    machine.submit(machine.spec(["sleep", "0.3"], name='a"} 1 \\', repeats=200))
    machine.start("exec", "--gpus", 1, "--cap", 300, "--name", 'b"} 2', "--", "sleep", 600)
    until(lambda: machine.status('a"} 1 \\')["time_left_s"])
    [lease] = until(lambda: [one for one in machine.client().call("leases", active=1) if one["power_w"]])
    machine.client().call("leases", lease["id"], "account", body={"energy_j": 900, "saved_j": 100})
    text = (
        urllib.request.build_opener(urllib.request.ProxyHandler({}))
        .open(f"http://127.0.0.1:{port}/metrics")
        .read()
        .decode()
    )
    assert r'name="a\"} 1 \\"' in text and 'sweepctl_sweeps{state="running"} 1' in text
    assert r'name="b\"} 2"' in text and 'sweepctl_leases{state="running"} 1' in text
    for panel in json.loads((REPOSITORY / "deploy/grafana.json").read_text())["panels"]:
        name = re.search(r"sweepctl_\w+", panel["targets"][0]["expr"])[0]
        assert f"\n{name}" in text
    if not shutil.which("promtool"):
        pytest.skip("needs promtool")
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)


def test_systemd_hears_ready_and_the_watchdog_and_accepts_the_unit(machine):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(machine.root / "notify"))
        systemd.settimeout(30)
        daemon = machine.daemon(
            env={"NOTIFY_SOCKET": str(machine.root / "notify"), "WATCHDOG_USEC": "400000", "JOURNAL_STREAM": "1:1"}
        )
        assert [systemd.recv(99) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
    daemon.send_signal(signal.SIGTERM)
    assert daemon.wait() == 0 and (machine.root / "daemon.log").read_text().startswith("<6>listening")
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze")
    (machine.root / "sweepctl.service").write_text(machine.cli("deploy", "sweepctl.service").stdout)
    checked = subprocess.run(
        ["systemd-analyze", "verify", machine.root / "sweepctl.service"], capture_output=True, text=True
    )
    assert checked.returncode == 0 and "sweepctl.service" not in checked.stderr, checked.stderr


def test_secrets_stay_out_of_the_database_and_a_forged_row_runs_nothing(machine):
    daemon = machine.daemon()
    machine.env["TOKEN"] = "hunter2-env"
    machine.submit(machine.spec(["sh", "-c", "env; exit 1"], workload={"env": {"KEY": "hunter2-spec"}}))
    machine.reach("failed")
    sweep = machine.submit(machine.spec(name="later", schedule={"start_at": date_and_time(4)}))
    daemon.terminate()
    daemon.wait()
    assert not any(b"hunter2" in path.read_bytes() for path in machine.home.glob("sweepctl.db*"))
    assert all(os.stat(machine.home / name).st_mode & 0o077 == 0 for name in ("spool", "logs", "sweepctl.db"))
    with sqlite3.connect(machine.home / "sweepctl.db") as database:
        forged = machine.spec(["touch", "forged"]).read_text()
        database.execute("UPDATE sweeps SET spec = ?", [forged])
        columns = "name, state, origin, seed, runs_planned, runs_done, created_at, spec, provenance"
        database.execute(
            f"INSERT INTO sweeps (id, {columns}) VALUES ('s0123456789', 'forged', 'queued', 'measured', 1, 1, 0, 0, ?, '{{}}')",
            [forged],
        )
    machine.daemon()
    machine.cli("resume", "forged", status=2)
    machine.reach("done", sweep)
    assert not (machine.root / "forged").exists()

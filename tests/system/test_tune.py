"""`sweepctl tune` with real processes, on the stand-in."""

import csv
import json
import os
import re
import signal
import socket
import subprocess
import sys

import pytest

from orchestrator import boot
from tests.support.standin import HANG, until

GPU_LOST = 15
UNTIL_TOLD = "standin job 0 1 100000 & while [ ! -e enough ]; do echo working; sleep 0.1; done; kill $!; echo finished"
"""A job that goes on working and printing until the test has seen what it came for."""
COUNTING = """
import subprocess, time
from orchestrator import measure
subprocess.Popen(["standin", "job", "0", "1", "4500"])
with measure() as region:
    for _ in range(45):
        time.sleep(0.1)
        region.count("images", 32)
"""
SERVING = """
import subprocess, sys, time
from prometheus_client import Counter, Histogram, start_http_server
tokens, latency = Counter("vllm:generation_tokens", ""), Histogram("request_seconds", "")
start_http_server(int(sys.argv[1]), "127.0.0.1")
for _ in range(45):
    with latency.time():
        subprocess.run(["standin", "job", "0", "1", "50"])
    tokens.inc(100)
    time.sleep(0.05)
"""


@pytest.fixture
def machine(machine):
    machine.become("h100")
    machine.set(voltage_pct=100, compute_pct=20)
    machine.env["PYTHONPATH"] = boot.ROOT
    return machine


def start(machine, *words, name="job", **options):
    files = ("--summary", f"{name}.json", "--trace", f"{name}.csv")
    return machine.start("tune", "--gpus", 0, "--name", name, *files, *words, **options)


def summary(machine, name="job"):
    return json.loads((machine.root / f"{name}.json").read_text())


def trace(machine, name="job"):
    path = machine.root / f"{name}.csv"
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def column(rows, name):
    return [float(row[name]) for row in rows if row[name]]


def start_until_changed(machine, *words):
    tuner = start(machine, "--max-slowdown", "20%", *words, "--", "sh", "-c", UNTIL_TOLD)
    until(lambda: not machine.restored(), what="the first setting")
    return tuner


def let_finish(machine, tuner, status=0):
    (machine.root / "enough").touch()
    done = machine.finish(tuner, status)
    assert done.stdout.endswith("working\nfinished\n")
    return done


def test_a_silent_job_is_tuned_shown_stored_reported_and_remembered(machine):
    machine.daemon()
    tuner = start_until_changed(machine)
    until(lambda: any(lease["saved_j"] for lease in machine.client().call("leases")), what="a live account")
    assert re.search(r"job +tune +running .* saving .*%.*, slowdown .*%", machine.cli("status").stdout)
    assert "once its job has ended" in machine.cli("delete", "job", "--yes", status=2).stderr
    done = let_finish(machine, tuner)
    figures = summary(machine)
    assert machine.restored() and not machine.journals()
    assert (figures["signal"], figures["exit_status"]) == ("dram", 0)
    assert figures["energy_saving_ci_pct"][0] < figures["energy_saving_pct"] < figures["energy_saving_ci_pct"][1]
    assert "DRAM traffic (GPM)" in done.stderr
    assert machine.json("savings")["saved_kwh"] == pytest.approx(figures["saved_j"] / 3.6e6, rel=0.01)
    machine.read("report", "job", "-o", machine.root / "job.html")
    assert figures["id"] in (machine.root / "job.html").read_text()
    shown = machine.cli("exec", "--gpus", 0, "--best", "job", "--", "standin", "show", 0).stdout
    assert json.loads(shown)["lock_mhz"] == figures["setting"]["graphics_mhz"]
    assert machine.json("delete", "job", "--yes") == {"deleted": [figures["id"]]}
    assert machine.client().call("leases", kind="tune") == []


def test_a_dry_run_sets_and_stores_nothing_and_leaves_streams_and_status_to_the_job(machine):
    script = "cat; standin job 0 35 100 loud; echo oops >&2; exit 7"
    words = ("--dry-run", "--progress", r"step (\d+)", "--", "sh", "-c", script)
    tuner = start(machine, *words, stdin=subprocess.PIPE, env={"SWEEPCTL_READ_ONLY": "1"})
    stdout, stderr = tuner.communicate("typed\n", timeout=60)
    assert tuner.returncode == 7
    assert stdout == "typed\n" + "".join(f"step {step}\n" for step in range(1, 36))
    assert "oops\n" in stderr
    assert 25 <= sum(column(trace(machine), "work")) <= 34
    assert (summary(machine)["id"], summary(machine)["energy_saving_pct"]) == (None, None)
    assert summary(machine)["energy_j"] == pytest.approx(3.5 * 600 + 72 * (summary(machine)["time_s"] - 3.5), rel=0.1)
    assert machine.calls() == [] and not machine.home.exists()


def test_a_job_whose_output_is_read_keeps_its_terminal(machine):
    ours, theirs = os.openpty()
    words = ("--dry-run", "--progress", "x", "--", "sh", "-c", "test -t 1 && test -t 2")
    machine.finish(start(machine, *words, stdout=theirs, stderr=theirs))
    os.close(ours)
    os.close(theirs)


def test_counts_a_metrics_page_a_log_and_dcgm_each_give_the_pace(machine):
    """All at once, since each takes seconds of real time."""
    machine.set(architecture=7, dcgm=1)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    served = ("--metrics", f"127.0.0.1:{port}", "--latency", "request_seconds")
    logging = "for step in $(seq 60); do echo step $step >> job.log; sleep 0.1; done"
    commands = {
        "counted": ("--", sys.executable, "-c", COUNTING),
        "served": (*served, "--", sys.executable, "-c", SERVING, port),
        "logged": ("--progress", r"step (\d+)", "--log", "job.log", "--", "sh", "-c", logging),
    }
    for tuner in [start(machine, "--dry-run", *words, name=name) for name, words in commands.items()]:
        machine.finish(tuner)
    counted, served, logged = (trace(machine, name) for name in commands)
    assert 30 * 32 <= sum(column(counted, "work")) <= 45 * 32
    assert 25 * 100 <= sum(column(served, "work")) <= 45 * 100
    assert min(column(served, "latency_s")) >= 0.05
    assert 45 <= sum(column(logged, "work")) <= 58
    assert max(column(counted, "dram_pct")) == pytest.approx(50), "from DCGM, which numbers this card 1"
    assert not machine.processes("dcgmi")


def test_a_running_job_is_found_on_its_gpu_tuned_and_left_running(machine):
    machine.become("h100", gpu=1)
    found = machine.controls(1)
    job = subprocess.Popen(["sh", "-c", "standin job 1 1 100000; true"], env=machine.env)
    machine.started.append(job)
    tuner = machine.start("tune", "--max-slowdown", "20%", "--summary", "job.json", "--pid", job.pid)
    until(lambda: machine.controls(1) != found, what="the first setting")
    tuner.send_signal(signal.SIGINT)
    machine.finish(tuner)
    assert job.poll() is None
    assert machine.controls(1) == found and machine.calls(0) == []
    assert (summary(machine)["exit_status"], len(summary(machine)["gpus"])) == (None, 1)


@pytest.mark.parametrize("victim", ["tuner", "daemon"])
def test_a_kill_restores_the_gpu_and_the_job_prints_on_to_its_end(machine, victim):
    daemon = machine.daemon()
    tuner = start_until_changed(machine, "--progress", r"step (\d+)")
    (tuner if victim == "tuner" else daemon).kill()
    until(machine.restored, what="the restore")
    let_finish(machine, tuner, status=-signal.SIGKILL if victim == "tuner" else 0)
    assert machine.restored()
    if victim == "daemon":
        assert "The tuning stopped before the job did" in summary(machine)["notes"][0]


@pytest.mark.parametrize("fault", [GPU_LOST, HANG])
def test_a_driver_that_fails_or_hangs_under_the_tuner_does_not_hold_the_job_up(machine, fault):
    tuner = start_until_changed(machine)
    machine.fault("GetSamples", fault)
    if fault == GPU_LOST:
        until(machine.restored, what="the restore")
    let_finish(machine, tuner)
    assert machine.restored()


def test_with_no_signal_it_says_so_and_changes_nothing(machine):
    machine.set(architecture=7, dram_pct=1)
    tuner = start(machine, "--", "sh", "-c", UNTIL_TOLD)
    until(lambda: any(row["state"] == "refused" for row in trace(machine)), what="the refusal")
    assert "no signal can bound the slowdown" in let_finish(machine, tuner).stderr
    assert machine.calls() == []
    assert summary(machine)["signal"] is None


def test_without_the_right_to_set_it_is_refused_before_the_job_starts(machine):
    machine.cli("tune", "--gpus", 0, "--", "touch", "ran", status=2, env={"SWEEPCTL_READ_ONLY": "1"})
    assert not (machine.root / "ran").exists()


def test_a_tuning_that_no_daemon_lent_can_be_deleted_as_soon_as_it_ends(machine):
    let_finish(machine, start_until_changed(machine))
    assert machine.json("delete", "job", "--yes") == {"deleted": [summary(machine)["id"]]}
    assert not list(machine.home.glob("leases/*.json"))
    assert "There is no" in machine.cli("show", "job", status=2).stderr

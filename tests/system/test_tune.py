"""`sweepctl tune` with real processes, on the stand-in."""

import csv
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from itertools import pairwise

import pytest

from orchestrator import boot
from orchestrator.tuning.wrapper import WATCHER
from tests.support.standin import HANG, job_command, until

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


def compared(machine):
    """Whether the trace shows a slice at a setting, one at the baseline, and a setting again."""
    return re.search("t+b+t", "".join(row["state"][0] for row in trace(machine)))


@pytest.mark.parametrize(
    "card",
    [{"architecture": 7, "memory_util_pct": 40}, {"dead_counters": 1}],
    ids=["utilisation that ignores the pace", "dead counters"],
)
def test_with_no_signal_it_saves_what_the_bound_allows(machine, card):
    machine.set(**card)
    tuner = start(machine, "--", "sh", "-c", UNTIL_TOLD)
    until(lambda: compared(machine) and len(trace(machine)) > 24, what="a comparison")
    done, figures, rows = let_finish(machine, tuner), summary(machine), trace(machine)
    stretched_s = [(float(row["end_s"]) - float(row["start_s"]), float(row["graphics_mhz"] or 1980)) for row in rows]
    lost_s = sum(time_s * (1 - clock_mhz / 1980) for time_s, clock_mhz in stretched_s)
    assert 0 < lost_s <= 0.055 * (sum(time_s for time_s, _ in stretched_s) - lost_s)
    assert (figures["signal"], figures["tuned"], figures["limit_kept"]) == (None, True, True)
    assert figures["slowdown_ci_pct"][0] == 0 and "the most that the clock can cost" in done.stderr


@pytest.mark.parametrize(
    ("env", "words", "cause"),
    [
        ({"SWEEPCTL_READ_ONLY": "1"}, ("--gpus", 0), "SWEEPCTL_READ_ONLY"),
        ({"SWEEPCTL_READ_ONLY": "1"}, (), "SWEEPCTL_READ_ONLY"),
        ({"STANDIN_STATE": "/nonexistent"}, ("--gpus", 1), "No NVIDIA GPU"),
        ({"CUDA_VISIBLE_DEVICES": ""}, (), "names no GPU"),
    ],
)
def test_a_job_whose_gpu_cannot_be_set_runs_untuned_and_is_told_why(machine, env, words, cause):
    script = "standin job 0 1 2000; echo $CUDA_VISIBLE_DEVICES; exit 7"
    done = machine.cli("tune", *words, "--summary", "job.json", "--", "sh", "-c", script, status=7, env=env)
    assert done.stdout == f"{words[1] if words else ''}\n" and cause in done.stderr
    assert (summary(machine)["tuned"], summary(machine)["exit_status"], machine.calls()) == (False, 7, [])


@pytest.mark.parametrize(
    "words", [("--gpus", 9), ("--max-slowdown", "lots"), ("--for", "0s"), ("--metrics", "x y"), ("--trace", "no/t.csv")]
)
def test_a_bad_flag_exits_2_before_the_job_starts(machine, words):
    machine.cli("tune", *words, "--", "touch", "ran", status=2)
    assert not (machine.root / "ran").exists()


@pytest.mark.parametrize("with_daemon", [True, False])
def test_a_busy_gpu_is_tuned_once_it_is_free_and_again_after_a_visit(machine, with_daemon):
    if with_daemon:
        machine.daemon()
    machine.set(foreign_pid=4_000_000)
    tuner = start(machine, "--max-slowdown", "20%", "--", "sh", "-c", UNTIL_TOLD)
    until(lambda: len(trace(machine)) > 3, what="the job's start")
    assert machine.calls() == []
    for visitor in (0, 4_000_000, 0):
        machine.set(foreign_pid=visitor)
        until(lambda: machine.restored() == bool(visitor) and bool(machine.journals()) != bool(visitor))  # noqa: B023
        if visitor:
            until(lambda: trace(machine)[-1]["state"] == "watching", what="the lease's end")
    assert "is in use by" in let_finish(machine, tuner).stderr
    until(lambda: machine.json("status", "--leases")[0]["final"])
    totals = machine.json("savings")
    assert totals["leases"] == 1 and 0 < totals["energy_kwh"] * 3.6e6 < summary(machine)["energy_j"]
    assert machine.restored()


def test_a_tuning_goes_on_after_the_daemon_restarts(machine):
    daemon = machine.daemon()
    tuner = start_until_changed(machine)
    daemon.terminate()
    daemon.wait()
    assert machine.restored()
    machine.daemon()
    until(lambda: not machine.restored(), what="the next setting")
    let_finish(machine, tuner)
    [lease] = machine.client().call("leases")
    assert (lease["id"], lease["state"], lease["final"]) == (summary(machine)["id"], "done", True)


def test_only_the_gpu_that_the_job_uses_is_taken_and_a_visitor_to_another_changes_nothing(machine):
    machine.become("h100", gpu=1)
    machine.daemon()
    tuner = machine.start("tune", "--max-slowdown", "20%", "--summary", "job.json", "--", "sh", "-c", UNTIL_TOLD)
    until(lambda: not machine.restored(), what="the first setting")
    machine.cli("exec", "--gpus", 1, "--cap", 300, "--", "true")
    machine.set(gpu=1, foreign_pid=4_000_000)
    calls = len(machine.calls())
    until(lambda: len(machine.calls()) > calls + 2, what="more settings")
    assert "lease has ended" not in let_finish(machine, tuner).stderr
    assert len(summary(machine)["gpus"]) == 1 and not any("Locked" in call for call in machine.calls(gpu=1))


@pytest.mark.parametrize("stopped", ["wrapper", "watcher"])
def test_a_tuner_that_is_stopped_gives_the_gpu_back_until_it_goes_on(machine, stopped):
    machine.daemon()
    job = subprocess.Popen(["standin", "job", "0", "1", "100000"], env=machine.env)
    machine.started.append(job)
    tuner = machine.start("tune", "--max-slowdown", "20%", "--pid", job.pid, process_group=0)
    until(lambda: not machine.restored(), what="the first setting")
    victim = tuner if stopped == "wrapper" else machine.processes(WATCHER)[0]
    victim.send_signal(signal.SIGTSTP if stopped == "wrapper" else signal.SIGSTOP)
    until(lambda: not machine.client().call("leases", active=1), what="the lease's end")
    assert machine.restored()
    victim.send_signal(signal.SIGCONT)
    until(lambda: not machine.restored(), what="the next setting")
    tuner.send_signal(signal.SIGINT)
    machine.finish(tuner)
    assert job.poll() is None and machine.restored()


def test_under_a_daemon_that_is_stopped_the_gpu_goes_back_and_the_interval_allows_for_the_doubt(machine):
    daemon = machine.daemon()
    job = subprocess.Popen(["standin", "job", "0", "1", "100000"], env=machine.env)
    machine.started.append(job)
    tuner = machine.start("tune", "--max-slowdown", "20%", "--summary", "job.json", "--pid", job.pid)
    until(lambda: not machine.restored(), what="the first setting")
    daemon.send_signal(signal.SIGSTOP)
    until(machine.restored)
    time.sleep(10)
    daemon.send_signal(signal.SIGCONT)
    until(lambda: not machine.restored(), what="the next setting")
    tuner.send_signal(signal.SIGINT)
    assert "not known which setting was in force" in machine.finish(tuner).stderr
    assert summary(machine)["slowdown_ci_pct"][1] > summary(machine)["slowdown_pct"] + 0.5 and machine.restored()


@pytest.mark.parametrize("stream", ["pipe", "file"])
@pytest.mark.parametrize(("burst", "step_ms"), [(400, 200), (80, 10)], ids=["bursts of 400", "8,000 a second"])
def test_long_lines_that_come_fast_are_all_counted(machine, burst, step_ms, stream):
    steps = 4000 // step_ms
    with open(machine.root / "out" if stream == "file" else os.devnull, "w") as out:
        words = ("--dry-run", "--progress", "item", "--", *job_command("items", steps, step_ms, burst))
        machine.finish(start(machine, *words, stdout=out))
    rows = trace(machine)
    if "too fast" in " ".join(summary(machine)["notes"]):  # on a machine that is short of cores
        assert any(not row["work"] for row in rows[2:])
    else:
        counted = [row for row in rows if row["work"]][1:]
        busy_s = sum(
            (float(row["end_s"]) - float(row["start_s"])) * float(row["graphics_pct"]) / 100 for row in counted
        )
        assert sum(column(counted, "work")) == pytest.approx(1000 * busy_s / step_ms * burst, abs=2 * burst, rel=0.05)


def test_a_server_is_known_by_what_it_does_and_not_by_its_name(machine):
    """All at once, since each takes seconds of real time. Each has a GPU to itself."""
    machine.tool("create", 5)
    (machine.root / "vllm").write_text(f"#!/bin/sh\nexec {' '.join(job_command('train', 6))}\n")
    (machine.root / "vllm").chmod(0o755)
    commands = {
        "listening": ("env", "A=1", "B=2", *job_command("train", 6, "listening")),
        "sleeping": job_command("bursts", 6),
        "named like one": ("./vllm", "serve"),
        "computing": job_command("train", 6, "computing"),
        "rank": ("env", "RANK=1", "WORLD_SIZE=2", *job_command("train", 6, "listening")),
    }
    tuners = [
        machine.start("tune", "--dry-run", "--gpus", gpu, "--summary", f"{gpu}.json", "--", *command)
        for gpu, command in enumerate(commands.values())
        if machine.become("h100", gpu) is None
    ]
    told = dict(zip(commands, (machine.finish(tuner).stderr for tuner in tuners), strict=True))
    kinds = [summary(machine, gpu)["job_kind"] for gpu in range(len(commands))]
    assert kinds == ["requests", "requests", "batch", "batch", "batch"], told
    assert "accepts connections" in told["listening"] and "it sleeps while" in told["sleeping"]
    assert "one rank of several" in told["rank"]


def test_two_ranks_that_start_apart_are_at_their_baselines_together(machine):
    machine.become("h100", gpu=1)
    machine.set(gpu=1, voltage_pct=100, compute_pct=20)
    tuners = []
    for rank in (0, 1):
        files = ("--summary", f"{rank}.json", "--trace", f"{rank}.csv")
        env = {"RANK": str(rank), "WORLD_SIZE": "2"}
        tuners.append(machine.start("tune", "--gpus", rank, *files, "--", *job_command("rank", 200, 100), env=env))
        time.sleep(1.3)
    for tuner in tuners:
        machine.finish(tuner)
    returns_s = [
        [
            float(row["end_s"])
            for before, row in pairwise(rows)
            if (before["state"], row["state"]) == ("tuned", "baseline")
        ]
        for rows in (trace(machine, 0), trace(machine, 1))
    ]
    assert returns_s[0] and returns_s[0] == pytest.approx(returns_s[1], abs=0.5)


def test_a_tuning_that_no_daemon_lent_can_be_deleted_as_soon_as_it_ends(machine):
    let_finish(machine, start_until_changed(machine))
    assert machine.json("delete", "job", "--yes") == {"deleted": [summary(machine)["id"]]}
    assert not list(machine.home.glob("leases/*.json"))
    assert "There is no" in machine.cli("show", "job", status=2).stderr


def test_a_tuning_whose_driver_hangs_claims_nothing_of_the_time_that_it_did_not_see(machine):
    machine.become("h100")
    machine.set(voltage_pct=100)
    job = machine.start("tune", "--summary", "s.json", "--", "standin", "job", 0, 1, 14_000)
    until(lambda: machine.controls()["lock_mhz"])
    machine.fault("GetSamples", HANG)
    assert "stopped answering" in machine.finish(job).stderr
    figures = json.loads((machine.root / "s.json").read_text())
    assert figures["limit_kept"] is None and figures["tuned"] and figures["time_s"] > 14


def test_a_job_that_waits_for_a_worker_of_its_own_is_a_batch_job(machine):
    machine.become("h100")
    told = machine.cli("tune", "--dry-run", "--summary", "0.json", "--", *job_command("loaded", 8)).stderr
    assert summary(machine, 0)["job_kind"] == "batch", told

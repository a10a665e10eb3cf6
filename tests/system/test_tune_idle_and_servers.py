"""`sweepctl tune` on jobs that wait: a notebook, a server with an objective, and a job that logs its own energy."""

import json
import socket
import statistics
import sys

import pytest

from tests.support.standin import job_command, until

LOGGING = """
import json, os, subprocess, time
work = subprocess.Popen(["standin", "job", "0", "1", "60000"])
while not (figures := json.load(open(os.environ["SWEEPCTL_SUMMARY"])))["energy_j"]:
    time.sleep(0.1)
work.kill()
print(figures["energy_j"])
"""


@pytest.fixture
def machine(machine):
    machine.become("h100")
    machine.set(voltage_pct=100, compute_pct=20, loaded_mw=50_000)
    return machine


def summary(machine):
    return json.loads((machine.root / "s.json").read_text())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_a_notebook_is_parked_between_its_cells_and_woken_by_them(machine):
    command = job_command("cells", 3, 3000, 7, "cells.json", "ipykernel_launcher")
    tuner = machine.start("tune", "--max-slowdown", "20%", "--summary", "s.json", "--", *command)
    until(lambda: (shown := json.loads(machine.tool("show", 0)))["lock_mhz"] and shown["power_mw"] < 130_000)
    assert "It was parked for" in machine.finish(tuner).stderr
    idle = summary(machine)["idle"]
    assert idle["wakes"] == 2 and 0 < idle["saved_j"] < 50 * idle["parked_s"]
    assert statistics.fmean(json.loads((machine.root / "cells.json").read_text())) < 1.2 * 3
    assert machine.restored() and not machine.journals()


def test_a_dry_run_tells_each_wake_and_the_idle_time(machine):
    done = machine.cli("tune", "--dry-run", "--summary", "s.json", "--", *job_command("cells", 3, 1000, 3))
    assert done.stderr.count("woke after") == 2 and "woke 2 times" in done.stderr
    assert summary(machine)["idle"]["parked_s"] == 0


def test_a_server_is_slowed_as_far_as_its_objective_allows(machine):
    port = free_port()
    command = job_command("serve", port, 25, 8, 30, "served.json")
    words = ("--metrics", port, "--slo", "ttft p90 < 500ms", "--summary", "s.json", "--report", "r.html")
    tuner = machine.start("tune", "--name", "server", *words, "--", *command)
    until(lambda: machine.controls()["lock_mhz"], what="a lower clock")
    assert "ttft p90 < 500ms was met" in machine.finish(tuner).stderr
    figures, latencies_s = summary(machine), json.loads((machine.root / "served.json").read_text())[1]
    (objective,) = figures["slo"]
    in_time_pct = 100 * statistics.fmean(latency_s <= 0.5 for latency_s in latencies_s)
    assert in_time_pct >= 90 and objective["met_pct"] == pytest.approx(in_time_pct, abs=2)
    assert (figures["max_slowdown_pct"], figures["slowdown_pct"], figures["limit_kept"]) == (None, None, True)
    assert figures["energy_per_token_j"] == pytest.approx(figures["energy_j"] / (10 * len(latencies_s)), rel=0.1)
    shown = [machine.read(*words) for words in (("show", "server"), ("status", "--all"), ("savings",))]
    assert "None" not in "".join([*shown, (machine.root / "r.html").read_text().partition("<svg")[0]])
    assert "no one setting" in machine.cli("exec", "--best", "server", "--", "true", status=2).stderr


def test_a_dry_run_reads_a_servers_page_on_a_machine_with_no_gpu(machine):
    port = free_port()
    machine.set(absent=1)
    command = job_command("serve", port, 7, 8, 1)
    told = machine.cli("tune", "--dry-run", "--metrics", port, "--summary", "s.json", "--", *command).stderr
    assert "The metrics page is vLLM's" in told and "tokens a second" in told
    assert summary(machine)["energy_j"] is None and summary(machine)["time_s"] > 6


@pytest.mark.parametrize("command", ["tune", "exec"])
def test_a_job_reads_its_own_energy_while_it_runs(machine, command):
    so_far_j = float(
        machine.cli(command, "--gpus", 0, "--summary", "s.json", "--", sys.executable, "-c", LOGGING).stdout
    )
    assert 0 < so_far_j <= summary(machine)["energy_j"]

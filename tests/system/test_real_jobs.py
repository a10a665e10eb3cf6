"""Jobs as people have them, on the stand-in: progress bars, long loading, and processes that others start."""

import json
import os
import subprocess
import sys

import pytest

from tests.conftest import needs_root
from tests.support.node import WE_MAY_HOLD
from tests.support.standin import NOT_SUPPORTED, until
from tests.system.test_users import FIRST, SECOND, as_user, node  # noqa: F401

CLOCK = {"graphics_mhz": [900]}
BARS = """
import os, sys, time
from tqdm import tqdm
print(os.get_terminal_size().columns, os.environ["TERM"], oct(os.umask(0)), file=open("/dev/stderr", "w"))
for _ in tqdm(range(3), desc="Loading weights", mininterval=0):
    time.sleep(0.1)
times = open("times", "w", buffering=1)
bar = tqdm(total=10_000, mininterval=0, miniters=1)
for step in range(1, 10_000):
    time.sleep(0.1 + 0.5 * (step % 3 == 0))
    print(step, time.monotonic(), file=times)
    bar.update()
    bar.write(str({"loss": 0.5}))
"""
OUTSIDE_DAEMON = "while read seconds < requests; do standin work 0 $seconds; echo > replies; done"
THROUGH_IT = ["sh", "-c", "echo 0.8 > requests; read _ < replies"]


def details(machine, row):
    return machine.json("show", "test", "--run", row["run_id"])["details"]


@pytest.fixture
def outside_daemon(machine):
    """Like Docker's, it starts the GPU's process when a client asks."""
    machine.set(busy=0)
    os.mkfifo(machine.root / "requests")
    os.mkfifo(machine.root / "replies")
    daemon = subprocess.Popen(["sh", "-c", OUTSIDE_DAEMON], env=machine.env, cwd=machine.root)
    machine.started.append(daemon)
    return daemon


def resident(machine, kind="compute", **options):
    process = subprocess.Popen(["sleep", "600"], env=machine.env, **options)
    machine.started.append(process)
    machine.add_client(process.pid, kind)
    return process


def test_a_stock_tqdm_bar_is_followed_to_the_step_with_no_terminal_of_the_submitters(machine):
    machine.env.pop("TERM", None)
    workload = {"progress": {"regex": r"(\d+)/\d+ \["}}
    spec = machine.spec([sys.executable, "-c", BARS], workload=workload, protocol={"min_measure": 0.01}, repeats=4)
    assert "killed when the sweep ends" in machine.cli("run", spec, umask=0o027).stderr
    ended_s = {int(step): float(t_s) for step, t_s in map(str.split, (machine.root / "times").read_text().splitlines())}
    for row in machine.json("export", "test"):
        counted = details(machine, row)["progress"]
        assert counted["of"] == 10_000 and row["executions"] == counted["to"] - counted["from"]
        # Steps differ by 0.5 s, so a bar that is read one drawing late would be off by that much.
        assert row["window_s"] == pytest.approx(ended_s[counted["to"]] - ended_s[counted["from"]], abs=0.2)
    assert "200 xterm 0o27" in machine.cli("logs", "test").stdout


def test_a_wait_is_reported_with_the_last_line_and_an_unmatched_pattern_draws_a_warning(machine):
    shorter_patience = "import orchestrator.sweep.jobs.host as host; host.UNMATCHED_AFTER_S = 1.2"
    events = machine.python(f"""
import dataclasses, json, os, pathlib
{shorter_patience}
from orchestrator.gpu.backend import backend_for
from orchestrator.clock import Clock
from orchestrator.meter.meter import Meter
from orchestrator.processes import Identity
from orchestrator.spec.workload import Workload
from orchestrator.sweep.channel import Channel
from orchestrator.sweep.jobs.continuous import PrintingJob
from orchestrator.sweep.jobs.job import RunRequest
from orchestrator.sweep.jobs.run_dirs import RunDirs
script = "printf loading; sleep 1.5; echo; echo iteration 1; standin burn 0 2.5; echo step 1; sleep 1; echo step 2; sleep 60"
workload = Workload.model_validate({{"command": ["sh", "-c", script], "progress": {{"regex": "step ([0-9]+)"}}}})
os.system("standin set 0 busy 0")
events, channel = [], Channel(None, None)
channel.emit = lambda event: events.append(dataclasses.asdict(event))
meter = Meter(backend_for().open([0]), Clock(), tick=channel.check)
job = PrintingJob(host.JobHost(workload, Identity.of_caller(), meter, channel, "t", RunDirs(pathlib.Path("r"), 1), {{}}), 0)
job.prepare(RunRequest({{}}, "run", 0, 0))
job.close()
print(json.dumps(events))
""")
    waits = [(event["what"], event["last_line"]) for event in events if event.get("what")]
    assert waits == [("the job to print its progress", line) for line in ("loading", "iteration 1", "step 1")]
    (warning,) = [event["text"] for event in events if "text" in event]
    assert warning.startswith("progress.regex 'step ([0-9]+)' has not matched")
    assert warning.endswith("Its last lines:\nloading\niteration 1")


def test_a_marker_needs_no_line_end(machine):
    script = "sleep 0.3; printf 'warming up... GO'; sleep 1; echo; printf STOP; sleep 1"
    machine.cli("run", machine.spec(["sh", "-c", script], workload={"window": {"start": "GO", "end": "STOP"}}))
    assert 0.7 < machine.json("export", "test")[0]["time_s"] < 1.7


@pytest.mark.parametrize("window", [{}, "active"])
def test_loading_is_left_out_of_the_active_window(machine, window):
    machine.set(busy=0)
    workload = {"window": window, "metrics": {"speed": {"regex": r"([\d.]+) t/s"}}, "rate": "speed"}
    script = "sleep 1.5; standin work 0 1; sleep 0.5; echo 1.2e+03 t/s"
    machine.cli("run", machine.spec(["sh", "-c", script], workload=workload))
    (row,) = machine.json("export", "test")
    stored = details(machine, row)
    assert (row["active_time_s"], row["active_energy_j"]) == pytest.approx(
        (stored["active_time_s"], 600 * stored["active_time_s"]), rel=0.05
    )
    whole_s = stored["whole_time_s"] if window else row["time_s"]
    assert 0.9 < stored["active_time_s"] < whole_s - 1.7 and (row["time_s"] == stored["active_time_s"]) == bool(window)
    assert (row["units_per_s"], row["energy_per_unit_j"]) == (1200, pytest.approx(600 / 1200, rel=0.05))
    assert stored["activity"]["dram_pct"] == pytest.approx(50, rel=0.2), "over the whole run it is 17%"


@pytest.mark.parametrize(("form", "seen"), [("index", "1 PCI_BUS_ID"), ("inherit", "0,1")])
def test_visible_devices(machine, form, seen):
    command = ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER > seen; sleep 0.1"]
    spec = machine.spec(command, workload={"visible_devices": form}, gpus=[1])
    machine.cli("run", spec, env={"CUDA_VISIBLE_DEVICES": "0,1"})
    assert (machine.root / "seen").read_text().strip() == seen


def test_run_and_submit_change_the_allocated_gpu_and_no_other(machine):
    in_a_job = {"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "1", "CUDA_VISIBLE_DEVICES": "1"}
    spec = machine.spec(["sh", "-c", "umask > mask; sleep 0.15"], sweep=CLOCK)
    machine.cli("run", spec, env=in_a_job)
    calls = machine.calls(1)
    machine.daemon()
    machine.cli("submit", spec, "--name", "queued", env={"CUDA_VISIBLE_DEVICES": "1"}, umask=0o027)
    machine.reach("done", "queued")
    assert (machine.root / "mask").read_text().strip() == "0027"
    for command in ("run", "submit"):
        assert "not among those that Slurm" in machine.cli(command, spec, "--gpus", 0, env=in_a_job, status=2).stderr
    assert calls and machine.calls(1) == 2 * calls and machine.calls(0) == []


def test_a_job_that_an_outside_daemon_starts_is_named_and_then_measured(machine, outside_daemon):
    complaint = machine.cli("run", machine.spec(THROUGH_IT, sweep=CLOCK, repeats=3), status=1).stderr
    assert "came and went" in complaint and 'attach = ["standin"]' in complaint
    assert len(machine.rows("test", "--all")) == 1 and machine.restored()
    machine.cli("run", machine.spec(THROUGH_IT, sweep=CLOCK, workload={"attach": ["standin"]}))
    assert [row["verdict"] for row in machine.rows()] == ["valid"] * 2
    assert machine.json("best", "test")["setting"] and machine.restored() and outside_daemon.poll() is None


def test_so_is_a_continuous_one_which_leaves_only_when_the_job_is_ended(machine):
    watcher = 'read job < requests; standin client 0 $$; while kill -0 "$job"; do sleep 0.1; done'
    os.mkfifo(machine.root / "requests")
    machine.started.append(subprocess.Popen(["sh", "-c", watcher], env=machine.env, cwd=machine.root))
    command = ["sh", "-c", "echo $$ > requests; while sleep 0.1; do echo step; done"]
    spec = machine.spec(command, sweep=CLOCK, workload={"progress": {"regex": "step"}}, protocol={"min_measure": 0.8})
    assert "came and went" in machine.cli("run", spec, status=1).stderr and machine.restored()


def test_measuring_beside_a_stranger_ends_in_an_answer(machine):
    stranger = resident(machine)
    machine.cli("run", machine.spec(sweep=CLOCK, protocol={"when_busy": "measure"}))
    rows = machine.json("export", "test")
    assert [row["verdict"] for row in rows] == ["suspect"] * 2 and all("shared_gpu" in row["flags"] for row in rows)
    assert f"process {stranger.pid} (sleep, " in details(machine, rows[0])["shared_with"]
    assert machine.json("best", "test")["setting"] and stranger.poll() is None


def test_the_daemon_ignores_the_sites_residents_and_never_changes_a_gpu_blind(machine):
    resident(machine)
    machine.configure('[policy]\nignore_processes = ["SLE*"]')
    machine.daemon()
    machine.submit(machine.spec(sweep=CLOCK))
    machine.reach("done")
    calls = machine.calls()
    machine.fault("GetComputeRunningProcesses_v3", 4)
    machine.submit(machine.spec(sweep=CLOCK, name="blind", protocol={"when_busy": "measure"}))
    machine.reach("failed", "blind", reason="list of processes cannot be read")
    assert machine.calls() == calls


@needs_root
def test_through_the_daemon_only_ones_own_processes_are_attached(node):  # noqa: F811
    first = as_user(node, FIRST)
    server = resident(node, **first)
    spec = node.spec(
        ["sh", "-c", "echo by name > /dev/stdout; sleep 0.2"], sweep=CLOCK, workload={"attach": [server.pid]}
    )
    node.cli("submit", spec, **as_user(node, SECOND))
    node.reach("failed", reason="is not yours")
    assert node.calls() == []
    sweep = json.loads(node.cli("submit", spec, "--json", **first).stdout)
    node.reach("done", (sweep[0] if isinstance(sweep, list) else sweep["sweeps"][0])["id"])
    assert server.poll() is None and node.restored()


def test_a_job_that_loads_a_gpu_outside_the_sweep_is_flagged(machine):
    shown = machine.cli("run", machine.spec(["standin", "work", "1", "2"]))
    assert "other_gpu_loaded" in machine.rows()[0]["flags"] and "also loads GPU 1" in shown.stderr


def test_a_stall_of_the_driver_is_not_booked_as_the_jobs_time(machine):
    command = ["sh", "-c", "sleep 0.3; standin fault 0 GetUtilizationRates -4 1 3000; sleep 0.7"]
    machine.cli("run", machine.spec(command))
    (row,) = machine.json("export", "test")
    assert 1 <= row["time_s"] < 2.5 and "sampling_gap" in row["flags"]


def test_a_stall_that_hides_a_marker_flags_the_run(machine):
    script = "standin fault 0 GetUtilizationRates -4 1 1500; sleep 0.6; echo GO; sleep 2; echo STOP"
    machine.cli("run", machine.spec(["sh", "-c", script], workload={"window": {"start": "GO", "end": "STOP"}}))
    assert "sampling_gap" in machine.rows()[0]["flags"]


@pytest.mark.parametrize("hook", ["before_run", "after_run"])
def test_a_run_that_holds_the_gpu_for_too_long_ends_its_sweep(machine, hook):
    machine.configure('[policy]\nmax_run_time = "2s"')
    spec = machine.spec(workload={hook: ["sleep", "600"]}, sweep=CLOCK, protocol={"retries": 20})
    assert "max_run_time of 2s" in machine.cli("run", spec, status=1).stderr
    assert len(machine.rows("test", "--all")) == 1 and machine.restored() and not machine.workloads()


def test_a_job_that_fills_its_folder_fails_and_only_that_runs_files_go(machine):
    machine.configure("[policy]\nmax_run_dir_mb = 20")
    (machine.root / "data").mkdir()
    (machine.root / "data/precious").touch()
    script = """if test -e ran; then ln -s $PWD/data $0/data; trap '' TERM; while head -c 1000000 /dev/urandom; do sleep 0.01; done > $0/out
    else touch ran $0/kept; sleep 0.1; fi"""
    spec = machine.spec(["sh", "-c", script, "{run_dir}"], repeats=3, sweep=CLOCK)
    assert "max_run_dir_mb of 20" in machine.cli("run", spec, status=1).stderr
    assert [row["status"] for row in machine.rows("test", "--all")] == ["finished", "failed"]
    assert [path.name for path in machine.home.glob("runs/*/*/*")] == ["kept"]
    assert (machine.root / "data/precious").exists() and machine.restored() and not machine.workloads()


@needs_root
def test_a_small_disk_is_never_filled(machine):
    machine.home.mkdir(exist_ok=True)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "none", machine.home], capture_output=True).returncode:
        pytest.skip("cannot mount a small disk")
    try:
        script = "while head -c 200000 /dev/urandom; do sleep 0.01; done > $0/out; touch full"
        complaint = machine.cli("run", machine.spec(["sh", "-c", script, "{run_dir}"]), status=1).stderr
        assert "half of the room on their disk" in complaint and not (machine.root / "full").exists()
        until(lambda: not list(machine.home.glob("runs/*/*/*")))
    finally:
        subprocess.run(["umount", "--lazy", machine.home], check=True)


SILENT = {"progress": {"counters": True}}


@pytest.mark.parametrize(("dram_pct", "signal", "slowdown_pct"), [(50, "dram", 50), (1, "cycles", 100)])
def test_a_job_that_prints_nothing_is_followed_by_the_cards_counters(machine, dram_pct, signal, slowdown_pct):
    """Half of its time follows the clock, so half the clock costs 50%. Cycles take stalls for work, and say more."""
    machine.set(busy=0, compute_pct=50, dram_pct=dram_pct)
    command = ["sh", "-c", "standin work 0 0.2; sleep 1; exec standin work 0 600"]
    shown = machine.cli("run", machine.spec(command, workload=SILENT, sweep={"graphics_mhz": [990]}))
    assert "estimated from the GPU's activity counters" in shown.stderr
    free, locked = sorted(machine.json("export", "test"), key=lambda row: not row["baseline"])
    assert 100 * (locked["time_s"] / free["time_s"] - 1) == pytest.approx(slowdown_pct, abs=2)
    assert {details(machine, row)["progress"]["signal"] for row in (free, locked)} == {signal}
    assert details(machine, free)["activity"]["dram_pct"] == pytest.approx(dram_pct, rel=0.02)
    assert f"it used {dram_pct}% of the memory's bandwidth" in " ".join(machine.cli("best", "test").stdout.split())
    assert machine.restored() and not machine.workloads()


@pytest.mark.parametrize(("card", "complaint"), [("a100", "needs a Hopper"), ("h100", "GPM answered Not Supported")])
def test_without_counters_such_a_job_is_told_to_print(machine, card, complaint):
    machine.become(card)
    machine.fault("GpmSampleGet", NOT_SUPPORTED)
    spec = machine.spec(["standin", "work", "0", "600"], workload=SILENT, protocol={"retries": 0})
    stderr = machine.cli("run", spec, status=1).stderr
    assert complaint in stderr and "progress.regex" in stderr


def test_a_hold_made_while_a_sweep_is_paused_draws_a_warning(machine):
    running = machine.start("run", machine.spec(["sh", "-c", "test -e resumed || sleep 600; sleep 0.15"], sweep=CLOCK))
    until(machine.workloads)
    running.terminate()
    assert "baseline has moved" not in machine.finish(running, status=1).stderr
    (machine.root / "resumed").touch()
    machine.configure(WE_MAY_HOLD)
    machine.cli("hold", "--cap", 400, "--gpus", 0)
    assert "its baseline has moved" in machine.cli("resume", "test").stderr
    assert any(check["topic"] == "hold" and "400 W" in check["message"] for check in machine.json("doctor")["checks"])

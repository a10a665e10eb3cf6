"""The cards that people have, acted out by the stand-in."""

import json
import os
import subprocess
import time
import tomllib

import pytest

from tests.support.standin import HANG, IGNORE, NO_PERMISSION, NOT_SUPPORTED, until
from tests.support.standin.profiles import CLOCK_TABLE, PROFILES

WORK = ["standin", "work", "0", "0.35"]
REPEATS = 3
"""A hiccup of the machine can double so short a run. It takes two others to outvote it."""
LOCK, APPLICATION = "graphics_lock", "application_clocks"
LOW = "clock_below_request"
METERS_FLAGS = {"sampling_gap", "sensor_disagreement"}  # a starved sampler raises these on any card

# For each profile: its sweep, and either the mechanism with (asked, achieved, flags) of each run, or the refusal.
CONFORMANCE = {
    "p100": ({"graphics_mhz": [900, "max"]}, APPLICATION, [(898, 898, []), (1328, 1328, [])]),
    "v100": ({"graphics_mhz": [900, "max"]}, LOCK, [(900, 900, []), (1380, 1380, [])]),
    "a100": ({"power_limit_w": ["60%"]}, "power_limit", [(None, 825, ["power_throttled"])]),
    "h100": ({"graphics_mhz": [900], "memory_mhz": "min"}, f"{APPLICATION}+{LOCK}", [(900, 900, [])]),
    "geforce-3090": (
        {"graphics_mhz": [900, "max"], "memory_mhz": "max"},
        f"memory_lock+{LOCK}",
        [(900, 900, [LOW]), (2100, 1905, [LOW])],
    ),
    "geforce-5090": (
        {"graphics_mhz": [1200, 1800, "max"]},
        LOCK,
        [(1200, 1177, [LOW]), (1800, 1777, [LOW]), (3105, 2730, [LOW])],
    ),
    "laptop": ({"graphics_mhz": [1200, "max"]}, LOCK, [(1200, 1200, []), (3105, 2490, [LOW])]),
    "container": ({"graphics_mhz": [900]}, None, "needs root (CAP_SYS_ADMIN)"),
    "mig": ({"graphics_mhz": [900]}, LOCK, [(900, 900, [])]),
    "no-application-clocks": ({"graphics_mhz": [900]}, LOCK, [(900, 900, [])]),
}


@pytest.mark.parametrize("name", PROFILES)
def test_every_card_ends_a_sweep_with_an_answer_or_a_true_explanation_and_is_restored(machine, name):
    sweep, mechanism, expected = CONFORMANCE[name]
    machine.become(name)
    spec = machine.spec(WORK, sweep=sweep, repeats=REPEATS, protocol={"when_busy": "measure"})
    if mechanism is None:
        assert expected in machine.cli("run", spec, status=2).stderr
    else:
        answer = machine.json("run", spec)["best"]
        rows = [row for row in machine.json("export", "test") if not row["baseline"]]
        rows.sort(key=lambda row: row["achieved_mhz"])
        flags = [sorted(set(row["flags"].split(";")) - METERS_FLAGS - {""}) for row in rows]
        seen = [(r["graphics_mhz"], r["achieved_mhz"], f) for r, f in zip(rows, flags, strict=True)]
        assert seen == [run for run in expected for _ in range(REPEATS)]
        assert {row["mechanism"] for row in rows} == {mechanism}
        assert answer.get("beats_baseline") and answer["apply"], machine.read("logs", "test")
        warned = any("Persistence mode is off" in caveat for caveat in answer["notes"])
        assert warned == (PROFILES[name].fields.get("persistence") == 0)
    assert machine.restored() and not machine.journals()


@pytest.mark.parametrize(
    ("name", "sweep", "explanation"),
    [
        ("laptop", {"power_limit_w": [60]}, "lacks this control"),
        ("laptop", {"memory_mhz": "all"}, "has no adjustable memory clock"),
        ("no-application-clocks", {"memory_mhz": "min"}, "offer no memory clock lock or application clocks"),
    ],
)
def test_a_knob_that_the_card_lacks_is_refused_by_name(machine, name, sweep, explanation):
    machine.become(name)
    assert explanation in machine.cli("run", machine.spec(WORK, sweep=sweep), status=2).stderr
    assert machine.restored() and not machine.journals()


def test_a_card_with_no_knob_is_not_sent_to_another(machine):
    for call in (*CLOCK_TABLE, "GetMaxClockInfo", "GetPowerManagementLimitConstraints"):
        machine.fault(call, NOT_SUPPORTED)
    stderr = machine.cli("plan", machine.spec(sweep={"graphics_mhz": "all"}), status=2).stderr
    assert "sweep parameters only" in stderr and "power_limit_w" not in stderr


def test_the_highest_reachable_clock_is_learned_for_later_sweeps(machine):
    machine.become("geforce-5090")
    spec = machine.spec(WORK, sweep={"graphics_mhz": ["max"]})
    machine.cli("run", spec)
    assert machine.json("gpus")[0]["reachable_mhz"] == 2730
    assert machine.json("plan", spec)["points"][-1]["graphics_mhz"] == 2730
    machine.cli("init", "first.toml")
    assert tomllib.loads((machine.root / "first.toml").read_text())["sweep"]["graphics_mhz"]["from"] == 1230


def checks_of(machine, *words, status=0):
    return {check["topic"]: check for check in machine.json("doctor", *words, status=status)["checks"]}


def test_verify_control_watches_the_clock_under_load_and_writes_a_record(machine):
    machine.become("geforce-5090")
    machine.install_cuda()
    checks = checks_of(machine, "--verify-control", "--record", "record.json")
    assert [checks[topic]["level"] for topic in ("control", "power limit", "restore")] == ["ok"] * 3
    assert "reaches 2730" in checks["highest clock"]["message"] and machine.restored()
    text = (machine.root / "record.json").read_text()
    record = json.loads(text)
    assert {(run["graphics_mhz"], run["achieved_mhz"]) for run in record["runs"]} >= {(1642, 1619), (3105, 2730)}
    assert record["card"]["reachable_mhz"] == 2730
    assert "GPU-" not in text and str(machine.root) not in text


def test_verify_control_fails_on_a_lock_that_does_nothing(machine):
    machine.become("h100")
    machine.install_cuda()
    machine.fault("SetGpuLockedClocks", IGNORE)
    machine.fault("GetPowerManagementLimitConstraints", NOT_SUPPORTED)
    control = checks_of(machine, "--verify-control", status=1)["control"]
    assert "does NOT follow" in control["message"] and "1980 MHz under load" in control["message"]


def test_verify_control_says_when_it_could_not_load_the_gpu(machine):
    machine.become("h100")
    machine.fault("GetPowerManagementLimitConstraints", NOT_SUPPORTED)
    control = checks_of(machine, "--verify-control", status=1)["control"]
    assert "NOT verified, because the GPU could not be loaded" in control["message"]


def test_verify_control_takes_the_visible_gpu(machine):
    machine.install_cuda()
    machine.fault("GetPowerManagementLimitConstraints", NOT_SUPPORTED, gpu=1)
    machine.cli("doctor", "--verify-control", env={"CUDA_VISIBLE_DEVICES": "1"})
    assert machine.calls(1) and machine.calls(0) == []


def test_doctor_shows_the_daemons_problems(machine):
    machine.daemon()
    machine.configure("[policy]\nmax_priority = ")
    (problem,) = until(lambda: machine.client().call("ping")["problems"])
    checks = machine.json("doctor", status=None)["checks"]
    warned = [check["message"] for check in checks if (check["topic"], check["level"]) == ("daemon", "warn")]
    assert len(warned) == 1 and problem.startswith(warned[0])


def test_verify_control_leaves_a_gpu_that_may_be_in_use_alone(machine):
    machine.fault("GetComputeRunningProcesses_v3", NO_PERMISSION)
    assert "cannot be listed" in checks_of(machine, "--verify-control", status=1)["control"]["message"]
    assert machine.calls() == []


def test_doctor_and_plan_list_residents(machine):
    with subprocess.Popen(["sleep", "60"]) as drawing, subprocess.Popen(["tail", "-f", "/dev/null"]) as ignored:
        try:
            machine.configure('[policy]\nignore_processes = ["tail"]')
            for pid, kind in ((os.getpid(), "mps"), (drawing.pid, "graphics"), (ignored.pid, "compute")):
                machine.add_client(pid, kind)
            plan, doctor = machine.json("plan", machine.spec()), machine.cli("doctor").stdout
        finally:
            drawing.kill()
            ignored.kill()
    assert f"in use by process {os.getpid()}" in " ".join(plan["warnings"])
    for text in (" ".join(plan["notes"]), doctor):
        assert f"job's energy: process {drawing.pid} (sleep" in text
        assert f"site policy: process {ignored.pid} (tail" in text
    assert f"in use by process {os.getpid()}" in doctor


SURVEY = """
import json
from orchestrator.errors import SweepctlError
from orchestrator.gpu import probe
try:
    print(json.dumps([gpu.index for gpu in probe.survey({timeout_s}, {wanted})]))
except SweepctlError as error:
    print(json.dumps(str(error)))
"""


def test_a_slow_start_is_not_taken_for_a_missing_driver(machine):
    """The start outlasts the time limit of a call, as one of 17 s outlasts the usual 15 s."""
    machine.set(start_ms=3200)
    assert machine.python(SURVEY.format(timeout_s=3, wanted=None)) == [0, 1]
    assert "Start nvidia-persistenced" in checks_of(machine)["driver"]["remedy"]
    machine.set(start_ms=600_000)
    assert "still starting" in machine.python(SURVEY.format(timeout_s=0.25, wanted=None))


def test_a_gpu_that_hangs_does_not_hold_up_a_healthy_one(machine):
    machine.fault("*", HANG, gpu=1)
    never_s = 3600
    assert machine.python(SURVEY.format(timeout_s=never_s, wanted=[0])) == [0]
    assert "did not answer" in machine.python(SURVEY.format(timeout_s=2, wanted=[0, 1]))
    listed = machine.cli("gpus", "--json")
    assert [gpu["index"] for gpu in json.loads(listed.stdout)] == [0] and "GPU 1" in listed.stderr
    machine.cli("run", machine.spec(sweep={"graphics_mhz": [900]}))
    assert machine.restored()


def test_stray_power_readings_never_pass_the_boundary(machine):
    machine.set(stray_mw=15_000_000, stray_every=2)
    time.sleep(0.3)
    read = """
import json, time
from orchestrator.gpu.backend import backend_for
(gpu,) = backend_for().open([0])
polled = [time.sleep(0.05) or gpu.state().power_w for _ in range(10)]
print(json.dumps([polled, [power_w for _, power_w in gpu.drain()]]))
"""
    polled, buffered = machine.python(read)
    assert None in polled and set(polled) <= {None, 600}
    assert len(buffered) < 120 and max(buffered) == 600


def test_a_plan_for_all_gpus_has_a_sweep_for_each(machine):
    spec = machine.spec(sweep={"graphics_mhz": [900]}, gpus="all")
    assert len(machine.json("plan", spec)["other_sweeps"]) == 1

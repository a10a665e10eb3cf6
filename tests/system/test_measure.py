"""`sweepctl measure`, `measure()` and the C header, on the stand-in: 600 W busy and 100 W idle."""

import os
import subprocess
import sys

import pytest

from orchestrator.errors import InputError
from orchestrator.gpu.device import select
from orchestrator.hardware import GpuInfo
from tests.conftest import needs_root
from tests.support.standin import STALL

C_PROGRAM = """
#include "sweepctl.h"
int main(void) {
    int status = system("sleep 0.3");
    sweepctl_begin("solve");
    status |= system("standin burn 0 0.3");
    sweepctl_end("solve");
    sweepctl_count("steps", 50);
    return status;
}
"""


def near_600_w(usage):
    """Starting the burner takes an unknown time, during which the GPU idles."""
    return usage["energy_j"] - 100 * usage["time_s"] == pytest.approx(500 * 0.3, rel=0.2)


def test_a_command_needs_no_home_and_keeps_its_output_out_of_the_json(machine):
    machine.set(busy=0)
    found = machine.json("measure", "--trace", "trace.csv", "--", "sh", "-c", "echo noise; standin burn 0 0.3")
    assert near_600_w(found) and found["energy_source"] == "counter_bracket"
    assert found["above_idle_j"] == pytest.approx(found["energy_j"] - 100 * found["time_s"])
    assert 0 < found["uncertainty_j"] < 0.04 * found["energy_j"] and found["cpu_energy_j"] is None
    assert not machine.home.exists() and machine.calls() == []
    (burst,) = machine.json("analyze", "trace.csv")["gpus"][0]["active"]
    assert burst["stable_power_w"] == pytest.approx(600, rel=0.02)


def test_a_failing_command_is_still_measured_and_a_missing_one_is_bad_input(machine):
    found = machine.json(
        "measure", "--trace", "w.txt", "--trace-format", "watts", "sh", "-c", "sleep 0.3; exit 7", status=1
    )
    assert found["exit_status"] == 7 and found["power_w"] == pytest.approx(600, rel=0.01)
    assert {float(line) for line in (machine.root / "w.txt").read_text().split()} == {600}
    assert "Cannot run" in machine.cli("measure", "--", "no-such-program", status=2).stderr
    assert "no GPU 5" in machine.cli("measure", "--gpu", "5", "--", "true", status=2).stderr


def test_it_says_when_it_may_be_measuring_the_wrong_gpu(machine):
    def notes(*words, **env):
        return " ".join(machine.json("measure", *words, env=env)["notes"])

    machine.set(busy=0)
    assert notes("true") == "" and "did no work" in notes("sleep", "1.1")
    machine.set(gpu=1, architecture=7)
    in_python = """
import json, warnings
from orchestrator import measure
with warnings.catch_warnings(record=True) as caught, measure():
    print(json.dumps([str(warning.message) for warning in caught]))
"""
    assert "may not be GPU 0" in machine.python(in_python)[0]


def test_it_counts_the_gpus_that_the_command_uses_and_no_other(machine):
    def counted(script):
        return [gpu["uuid"][-1] for gpu in machine.json("measure", "--", "sh", "-c", script)["gpus"]]

    for gpu in (0, 1):
        machine.set(gpu, busy=0)
    assert counted("standin work 1 0.6") == ["1"]
    assert counted("standin work 0 0.6 & standin work 1 0.6; wait") == ["0", "1"]
    machine.add_client(os.getpid(), "working", gpu=0)
    assert counted("standin work 1 0.6") == ["1"]


def test_a_counter_that_covers_a_cpu_too_is_not_used(machine):
    machine.set(module_mw=250_000)
    found = machine.json("measure", "--gpu", 0, "sleep", 1)
    assert found["energy_source"] == "buffer" and found["power_w"] == pytest.approx(600, rel=0.02)


@needs_root
def test_under_sudo_the_command_runs_as_the_caller(machine):
    script, sudo = 'id -u; test -w "$SWEEPCTL_MARKS"', {"SUDO_UID": "61001", "SUDO_GID": "61001"}
    assert machine.cli("measure", "--gpu", 0, "--", "sh", "-c", script, env=sudo).stdout.startswith("61001\n")


def test_a_gpu_named_twice_is_measured_once_and_a_uuid_may_be_shortened(machine):
    gpus = [GpuInfo(0, "GPU-8932f937-aa", "", ""), GpuInfo(1, "GPU-8941c001-bb", "", "")]
    assert select(gpus, "GPU-894").index == 1
    with pytest.raises(InputError, match="more than one"):
        select(gpus, "GPU-89")
    twice = f"0,{machine.json('gpus')[0]['uuid']}"
    assert "," not in machine.cli("measure", "--gpu", twice, "printenv", "CUDA_VISIBLE_DEVICES").stdout.split()[0]


def test_regions_nest_repeat_and_decorate(machine):
    machine.set(busy=0)
    found = machine.python("""
import json, subprocess, time
from orchestrator import measure
syncs = []

@measure
def burn():
    subprocess.run(["standin", "burn", "0", "0.3"])

again = measure("again", period="20ms", sync=lambda: syncs.append(1))
with again as outer:
    burn()
    time.sleep(0.4)
    burn()
    with again as inner:
        time.sleep(0.05)
print(json.dumps({"burns": [r.as_dict() for r in burn.results], "outer": outer.as_dict(), "inner": inner.time_s, "syncs": len(syncs)}))
""")
    assert [near_600_w(burn) and burn["name"] for burn in found["burns"]] == ["burn", "burn"]
    assert found["outer"]["above_idle_j"] == pytest.approx(300, rel=0.2)
    assert found["inner"] < found["outer"]["time_s"] - 1 and found["syncs"] == 4


def test_a_c_program_marks_regions_for_measure_and_for_sweeps(machine):
    machine.set(busy=0)
    (machine.root / "solve.c").write_text(C_PROGRAM)
    include = machine.cli("measure", "--include-dir").stdout.strip()
    subprocess.run(
        ["cc", "-std=c99", "-Wall", "-Werror", f"-I{include}", "solve.c", "-o", "solve"], cwd=machine.root, check=True
    )
    subprocess.run(["./solve"], cwd=machine.root, env=machine.env, check=True)
    found = machine.json("measure", "--", "./solve")
    (region,) = found["regions"]
    assert region["name"] == "solve" and near_600_w(region) and region["time_s"] < found["time_s"] - 0.29
    machine.cli("run", machine.spec(["./solve"], workload={"metrics": {"steps": {"reported": True}}, "work": "steps"}))
    (row,) = machine.json("export", "test")
    assert near_600_w(row) and row["energy_per_unit_j"] == pytest.approx(row["energy_j"] / 50)


def test_a_driver_that_stalls_as_the_command_ends_adds_nothing_to_its_time(machine):
    machine.set(busy=0)
    job = f"""
import subprocess, time
began_s = time.monotonic()
subprocess.run("standin burn 0 0.5; standin fault 0 GetUtilizationRates {STALL} 1 3000; sleep 0.4", shell=True)
open("own_s", "w").write(str(time.monotonic() - began_s))
"""
    found = machine.json("measure", "--", sys.executable, "-S", "-c", job)
    assert found["time_s"] == pytest.approx(float((machine.root / "own_s").read_text()), abs=1)
    assert found["gap_s"] > 2.9 and "sampling stood still" in " ".join(found["notes"])


def test_a_command_that_mostly_loads_gives_its_active_part_and_says_so(machine):
    machine.set(busy=0)
    found = machine.json("measure", "--", "sh", "-c", "sleep 1; standin burn 0 0.8; sleep 0.4")
    assert found["time_s"] > found["active_time_s"] + 1.3
    assert found["active_energy_j"] == pytest.approx(600 * found["active_time_s"], rel=0.05)
    assert found["active_energy_j"] * 5 / 6 == pytest.approx(found["above_idle_j"], rel=0.08)
    assert "the GPU was idle for" in " ".join(found["notes"])


def test_a_mig_id_leads_to_its_card_and_an_unknown_id_is_bad_input(machine):
    machine.set(gpu=1, mig=1)
    mig = {"CUDA_VISIBLE_DEVICES": "MIG-57a2d100-0000-0000-0000-000000000001"}
    found = machine.json("measure", "true", env=mig)
    assert found["gpus"][0]["uuid"].endswith("1") and "the whole card's" in " ".join(found["notes"])
    seen = machine.cli("measure", "--gpu", "1", "printenv", "CUDA_VISIBLE_DEVICES", env=mig).stdout.split()[0]
    assert seen == mig["CUDA_VISIBLE_DEVICES"]
    assert "names no GPU" in machine.cli("measure", "true", env={"CUDA_VISIBLE_DEVICES": "MIG-0"}, status=2).stderr

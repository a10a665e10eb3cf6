"""`sweepctl profile`, with a script that stands in for Nsight Compute."""

import json

COUNTERS = """==PROF== Connected to process 1
"ID","Kernel Name","Metric Name","Metric Unit","Metric Value"
"0","triad","gpu__time_duration.sum","ns","1,000,000"
"0","triad","dram__bytes.sum","byte","3,000,000,000"
"1","fill","gpu__time_duration.sum","ns","1,000,000"
"1","fill","dram__bytes.sum","byte","n/a"
"""
RECORDING_NCU = 'echo "$CUDA_VISIBLE_DEVICES $*" > called; standin show 0 > controls; cat counters.csv'


def install_ncu(machine, script):
    folder = machine.root / "bin"
    folder.mkdir(exist_ok=True)
    (folder / "ncu").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "ncu").chmod(0o755)
    (machine.root / "counters.csv").write_text(COUNTERS)
    machine.env["PATH"] = f"{folder}:{machine.env['PATH']}"


def test_counters_of_the_visible_gpu_are_stored_and_ncu_may_not_touch_the_clocks(machine):
    install_ncu(machine, RECORDING_NCU)
    found = machine.json("profile", "stream", env={"CUDA_VISIBLE_DEVICES": "1"})
    assert found["kernels"]["triad"]["dram_gbytes_per_s"] == 3000
    assert found["kernels"]["fill"]["dram_gbytes_per_s"] is None
    (row,) = machine.json("export", found["sweep"])
    assert (row["ncu_time_s"], row["ncu_dram_gbytes_per_s"], row["energy_j"]) == (0.002, 1500, None)
    uuid, _, arguments = (machine.root / "called").read_text().partition(" ")
    assert uuid == row["gpu_uuid"] and uuid.endswith("1")
    assert arguments.startswith("--clock-control none ") and machine.calls(1) == []


def test_a_refusal_by_ncu_is_explained(machine):
    install_ncu(machine, "echo '==ERROR== ERR_NVGPUCTRPERM'; exit 1")
    assert "may not read GPU performance counters" in machine.cli("profile", "stream", status=2).stderr
    install_ncu(machine, "echo '==WARNING== No kernels were profiled.'")
    assert "No kernels were profiled" in machine.cli("profile", "stream", status=1).stderr


def test_it_leaves_a_running_sweep_alone_and_puts_back_what_a_dead_one_left(machine):
    install_ncu(machine, RECORDING_NCU)
    machine.start("run", machine.spec(["sleep", "60"], sweep={"graphics_mhz": [900], "power_limit_w": [400]}))
    machine.wait_until_changed()
    refused = machine.cli("profile", "stream", status=None)
    assert refused.returncode != 0 and "in use" in refused.stderr and not (machine.root / "called").exists()

    machine.kill(machine.processes())
    assert not machine.restored()
    assert "Stored as" in machine.cli("profile", "stream").stdout
    assert json.loads((machine.root / "controls").read_text())["lock_mhz"] == 0
    assert machine.restored() and machine.journals() == []

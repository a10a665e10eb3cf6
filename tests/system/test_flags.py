"""Each flag, brought about on the stand-in."""

import os

import pytest

from tests.support.standin import IGNORE

CLOCK, CAP = {"graphics_mhz": [1200]}, {"power_limit_w": [300]}
RATE = {"metrics": {"rate": {"regex": r"rate (\S+)"}}}
DIP = "standin set 0 enforced_mw 250000; sleep 0.6; standin set 0 enforced_mw 0"
CASES = {
    "clock_not_applied": ("invalid", "", {"sweep": CLOCK}, "SetGpuLockedClocks"),
    "cap_not_applied": ("invalid", "", {"sweep": CAP}, "SetPowerManagementLimit"),
    "power_throttled": ("valid", "", {"sweep": CLOCK | CAP}, None),
    "cap_not_binding": ("valid", "", {"sweep": CLOCK | {"power_limit_w": [600]}}, None),
    "cap_overridden": ("suspect", "standin set 0 enforced_mw 250000", {"sweep": CAP}, None),
    "thermal_throttled": ("suspect", "standin set 0 reasons 64", {}, None),
    "settings_changed": ("invalid", "standin set 0 limit_mw 640000", {}, None),
    "settings_changed (lock)": ("invalid", "sleep 0.3; standin set 0 lock_mhz 1500", {"sweep": CLOCK}, None),
    "cap_overridden (dip)": ("suspect", DIP, {}, None),
    "foreign_process": ("invalid", f"standin client 0 {os.getpid()}", {"protocol": {"when_busy": "wait"}}, None),
    "shared_gpu": ("suspect", f"standin client 0 {os.getpid()}", {"protocol": {"when_busy": "measure"}}, None),
    "sensor_disagreement": ("suspect", "standin set 0 counter_pct 130; sleep 0.5", {}, None),
    "metric_missing": ("invalid", "echo nothing", {"workload": RATE}, None),
    "metric_missing (zero)": ("invalid", "echo rate 0", {"workload": RATE}, None),
    "rule_failed": ("invalid", "echo rate 3", {"workload": RATE | {"valid_if": ["rate > 5"]}}, None),
    "not_cooled": ("suspect", "", {"protocol": {"cool_to": "40C", "cool_timeout": "100ms"}}, None),
}


@pytest.mark.parametrize("case", CASES)
def test_flag(machine, case):
    verdict, script, keys, deaf_setter = CASES[case]
    if deaf_setter:
        machine.fault(deaf_setter, IGNORE)
    machine.cli("run", machine.spec(["sh", "-c", f"{script}\nsleep 0.4"], **keys), status=None)
    row = machine.rows("test", "--all")[0]
    assert case.split()[0] in row["flags"].split(";") and row["verdict"] == verdict
    assert float(row["energy_j"]) > 0
    if case == "power_throttled":
        assert (row["graphics_mhz"], row["achieved_mhz"], row["enforced_limit_w"]) == ("1200", "780", "300")


def test_an_idle_gpu_is_flagged(machine):
    machine.set(busy=0)
    machine.cli("run", machine.spec())
    assert [(row["verdict"], row["flags"]) for row in machine.rows()] == [("suspect", "gpu_idle")]


def test_our_own_workload_is_not_foreign(machine):
    machine.cli(
        "run", machine.spec(["sh", "-c", "standin set 0 foreign_pid $$; sleep 0.6; standin set 0 foreign_pid 0"])
    )
    assert machine.rows()[0]["flags"] == ""


def test_short_work_is_repeated_and_figures_are_per_execution(machine):
    machine.cli(
        "run",
        machine.spec(["sh", "-c", "echo >> count; sleep 0.05"], protocol={"min_measure": "600ms", "warmup_runs": 1}),
    )
    (row,) = machine.json("export", "test")
    assert row["window_s"] >= 0.6 and 1 < row["executions"] < len((machine.root / "count").read_text())
    assert row["time_s"] == pytest.approx(row["window_s"] / row["executions"])
    assert row["energy_j"] == pytest.approx(600 * row["time_s"], rel=0.01) and row["flags"] == ""


def test_a_window_that_cannot_reach_min_measure_is_short(machine):
    """Each execution keeps 8 MB of output, and repeating stops at the bound on that."""
    workload = {"output_limit_mb": 16}
    machine.cli(
        "run", machine.spec(["sh", "-c", "yes | head -c 8000000"], workload=workload, protocol={"min_measure": "1m"})
    )
    assert [(row["verdict"], row["flags"]) for row in machine.rows()] == [("suspect", "short_window")]

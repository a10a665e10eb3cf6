"""The GPU is always put back. Real processes, the real bindings and the stand-in library."""

import fcntl
import json
import os
import signal
import time

import pytest

from tests.support import standin
from tests.support.node import BOTH
from tests.support.standin import IGNORE, NO_PERMISSION, NOT_SUPPORTED, UNKNOWN, until

SEEN = {"metrics": {f"seen_{name}": {"json": name, "allow_zero": True} for name in standin.CONTROLS}}
LOOK = ["sh", "-c", "standin show 0; sleep 0.15"]


def test_every_point_runs_under_exactly_its_setting(machine):
    other = machine.controls(1)
    machine.cli(
        "run",
        machine.spec(LOOK, workload=SEEN, repeats=2, sweep={"graphics_mhz": [905, 1200], "power_limit_w": [350, 500]}),
    )
    rows = machine.rows()
    wanted = [("", ""), ("900", "350"), ("900", "500"), ("1200", "350"), ("1200", "500")]
    assert sorted((row["graphics_mhz"], row["power_limit_w"]) for row in rows) == sorted(wanted * 2)
    for row in rows:
        assert float(row["seen_lock_mhz"]) == float(row["graphics_mhz"] or 0)
        assert float(row["seen_limit_mw"]) == 1000 * float(row["power_limit_w"] or 650)
        assert (row["verdict"], row["simulated"]) == ("valid", "false")
        assert row["mechanism"] == ("" if row["baseline"] == "true" else "power_limit+graphics_lock")
    assert machine.restored() and not machine.journals()
    assert machine.controls(1) == other and not machine.calls(1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_pauses_and_restores(machine, number):
    run = machine.start("run", machine.spec(["sh", "-c", "test -e go || sleep 60"], sweep=BOTH))
    machine.wait_until_changed()
    run.send_signal(number)
    machine.finish(run, status=1)
    assert machine.restored() and not machine.processes() and not machine.journals()
    assert machine.json("status", "test")["state"] == "paused"
    if number == signal.SIGINT:
        (machine.root / "go").touch()
        assert machine.json("resume", "test")["state"] == "done"
        assert len(machine.rows("test", "--all")) == 2


@pytest.mark.parametrize("victim", ["orchestrator.cli", "orchestrator.sweep.measuring.runner"])
def test_the_survivor_of_a_kill_restores(machine, victim):
    run = machine.start("run", machine.spec(["sh", "-c", "setsid sleep 60 & sleep 60"], sweep=BOTH))
    machine.wait_until_changed()
    machine.kill(machine.processes(victim))
    machine.finish(run, status=None)
    until(lambda: machine.restored() and not machine.processes() and not machine.journals())
    assert machine.json("status", "test")["state"] == "paused"


def test_cancel_restores_although_the_supervisor_dies_after_it_was_asked(machine):
    machine.start("run", machine.spec(["sleep", "60"], sweep=BOTH))
    machine.wait_until_changed()
    victims = machine.processes("orchestrator.")
    for victim in victims:
        victim.suspend()
    cancelling = machine.start("cancel", "test")
    until(lambda: any("cancel" in path.name for path in (machine.home / "spool").iterdir()))
    machine.kill(victims)
    machine.finish(cancelling)
    assert machine.restored() and not machine.journals()


@pytest.mark.parametrize("then", ["restore", "run", "daemon", "cancel"])
def test_after_all_are_killed_whoever_comes_next_restores(machine, then):
    machine.start("run", machine.spec(["sh", "-c", "setsid sleep 60 & sleep 60"], sweep=BOTH))
    machine.wait_until_changed()
    machine.kill(machine.processes("orchestrator."))
    assert not machine.restored()
    elsewhere = {
        "SWEEPCTL_HOME": str(machine.root / "another"),
        "SWEEPCTL_DATABASE_URL": "postgresql://@/x?host=/missing",
    }
    if then == "restore":
        machine.cli("restore", env=elsewhere)
        calls = machine.calls()
        machine.cli("restore")
        assert machine.calls() == calls
    elif then == "run":
        machine.cli("run", machine.spec(name="next"), env={"SWEEPCTL_HOME": str(machine.root / "another")})
    elif then == "cancel":
        assert machine.json("cancel", "test")["state"] == "cancelled"
    else:
        machine.daemon()
    until(lambda: machine.restored() and not machine.workloads() and not machine.journals())


def test_cancel_from_another_terminal_restores(machine):
    run = machine.start("run", machine.spec(["sleep", "60"], sweep=BOTH))
    machine.wait_until_changed()
    assert machine.json("cancel", "test")["state"] == "cancelled"
    assert machine.restored()
    machine.finish(run, status=1)


def test_a_failing_workload_halts_with_its_last_lines_and_restores(machine):
    spec = machine.spec(["sh", "-c", "echo out of memory; exit 3"], sweep=BOTH, repeats=9)
    stderr = machine.cli("run", spec, status=1).stderr
    assert "5 runs in a row failed" in stderr and "status 3" in stderr and "out of memory" in stderr
    assert machine.restored() and machine.rows() == [] and len(machine.rows("test", "--all")) == 5


def test_without_a_setting_key_no_setter_is_called(machine):
    machine.cli("run", machine.spec(), env={"SWEEPCTL_READ_ONLY": "1"})
    for command in (["doctor"], ["gpus"], ["restore"], ["plan", machine.spec(sweep=BOTH)]):
        machine.cli(*command)
    assert machine.calls() == []


def test_read_only_refuses_a_sweep_and_a_restore(machine):
    read_only = {"SWEEPCTL_READ_ONLY": "1"}
    assert "SWEEPCTL_READ_ONLY" in machine.cli("run", machine.spec(sweep=BOTH), env=read_only, status=2).stderr
    assert machine.calls() == []
    machine.start("run", machine.spec(["sleep", "60"], sweep=BOTH))
    machine.wait_until_changed()
    machine.kill(machine.processes())
    calls = machine.calls()
    machine.cli("restore", env=read_only, status=1)
    assert machine.calls() == calls and machine.journals()


def test_no_other_library_receives_a_setter(machine):
    """With the stand-in off the library path, something else answers to its name, as a real driver would."""
    decoy = standin.build(machine.root / "decoy", '-DUUID_PREFIX="GPU-0ddba11-"')
    machine.env["LD_LIBRARY_PATH"] = str(decoy)
    assert machine.json("gpus")[0]["uuid"].startswith("GPU-0ddba11-")
    machine.cli("run", machine.spec(sweep=BOTH), status=2)
    machine.cli("doctor", "--verify-control", status=2)
    direct = """
from orchestrator.gpu import device
from orchestrator.gpu.nvidia import nvml, spelling
refused = 0
for knob in spelling.SPELLINGS:
    try:
        nvml.discover()[0].write(knob, (400_000,) if knob == "power_limit" else None)
    except device.RefusedError:
        refused += 1
print(refused)
"""
    assert machine.python(direct) == 4
    machine.daemon()
    machine.cli("submit", machine.spec(sweep=BOTH), status=2)
    del machine.env["SWEEPCTL_HOME"]
    body = {"spec": json.loads(machine.spec(["sh", "-c", "echo guard $SWEEPCTL_SETTER_UUID_PREFIX"]).read_text())}
    sweep = machine.client().call("sweeps", body=body)["sweeps"][0]["id"]  # with an empty environment
    machine.reach("done", sweep)
    assert f"guard {standin.UUID_PREFIX}" in machine.client().call("sweeps", sweep, "log")["text"]
    assert machine.calls() == []


def test_a_missing_permission_leaves_nothing_half_applied(machine):
    machine.fault("SetGpuLockedClocks", NO_PERMISSION)
    assert "needs root" in machine.cli("run", machine.spec(["touch", "ran"], sweep=BOTH), status=2).stderr
    assert machine.restored() and not machine.journals() and not (machine.root / "ran").exists()
    assert not any("Reset" in call for call in machine.calls())


@pytest.mark.parametrize(
    ("architecture", "sweep", "mechanism", "last_call"),
    [
        (4, {"graphics_mhz": [900]}, "application_clocks", "ResetApplicationsClocks 0 0"),
        (9, {"graphics_mhz": [900], "mechanism": "application"}, "application_clocks", "ResetApplicationsClocks 0 0"),
        (9, {"memory_mhz": [1593]}, "application_clocks", "ResetApplicationsClocks 0 0"),
        (7, {"memory_mhz": [1593]}, "memory_lock", "ResetMemoryLockedClocks 0 0"),
    ],
)
def test_each_mechanism_is_recorded_and_reset_by_its_own_call(machine, architecture, sweep, mechanism, last_call):
    machine.set(architecture=architecture)
    machine.cli("run", machine.spec(sweep=sweep))
    assert [(row["mechanism"], row["verdict"]) for row in machine.rows()] == [(mechanism, "valid"), ("", "valid")]
    assert len(machine.calls()) == 2 and machine.calls()[-1] == last_call and machine.restored()


def test_an_unsupported_lock_gives_way_to_application_clocks_which_return_to_what_was_found(machine):
    machine.set(app_graphics_mhz=1500)
    machine.fault("SetGpuLockedClocks", NOT_SUPPORTED)
    machine.cli("run", machine.spec(sweep={"graphics_mhz": [900]}))
    assert machine.calls() == [
        "SetGpuLockedClocks 900 900",
        "SetApplicationsClocks 2619 900",
        "SetApplicationsClocks 2619 1500",
    ]


def test_site_policy_names_the_lock_to_return_to(machine):
    machine.configure("[policy]\nreturn_lock_mhz = [345, 1410]")
    spec = machine.spec(sweep={"graphics_mhz": [900]}, goal={"minimize": "power"})
    assert machine.json("plan", spec)["restore_calls"] == ["nvmlDeviceSetGpuLockedClocks(345, 1410)"]
    (undo,) = machine.json("run", spec)["best"]["undo"]
    assert machine.calls()[-1] == "SetGpuLockedClocks 345 1410" and undo.endswith(" -lgc 345,1410")


def test_one_failed_reset_restores_the_rest_and_keeps_the_journal(machine):
    machine.fault("ResetGpuLockedClocks", UNKNOWN)
    began_s = time.monotonic()
    assert "NOT restored" in machine.cli("run", machine.spec(sweep=BOTH), status=1).stderr
    assert time.monotonic() - began_s > 10
    assert machine.controls() == machine.found | {"lock_mhz": 900}
    assert list(json.loads(machine.journals()[0].read_text())["undo"]) == ["graphics_lock"]
    machine.tool("mend")
    machine.cli("restore")
    assert machine.restored() and not machine.journals()


@pytest.mark.parametrize("call", ["ResetApplicationsClocks", "SetApplicationsClocks", "SetPowerManagementLimit"])
def test_a_restore_that_succeeds_without_effect_is_no_restore(machine, call):
    machine.set(app_graphics_mhz=1500 if call == "SetApplicationsClocks" else 1980)
    machine.start("run", machine.spec(["sleep", "60"], sweep=BOTH | {"mechanism": "application"}))
    until(machine.workloads)
    machine.kill(machine.processes())
    machine.fault(call, IGNORE)
    restore = """
import json
from orchestrator.gpu import journal, probe
print(json.dumps(probe.restore(*journal.journalled_uuids(), retry_s=0).to_json()))
"""
    report = machine.python(restore)
    assert report["state"] == "failed" and "did not return" in report["message"] and machine.journals()


def test_a_journal_from_an_earlier_boot_sets_nothing(machine):
    machine.start("run", machine.spec(["sleep", "60"], sweep=BOTH))
    machine.wait_until_changed()
    machine.kill(machine.processes())
    (journal,) = machine.journals()
    journal.write_text(json.dumps(json.loads(journal.read_text()) | {"boot_id": "an earlier one"}))
    calls = machine.calls()
    machine.cli("restore")
    assert machine.calls() == calls and not machine.journals()


def test_a_second_run_is_refused_and_leaves_the_first_alone(machine):
    machine.start("run", machine.spec(["sleep", "60"], sweep=BOTH))
    machine.wait_until_changed()
    calls, other_home = machine.calls(), {"SWEEPCTL_HOME": str(machine.root / "another")}
    assert "in use by another sweep" in machine.cli("run", machine.spec(sweep=BOTH), env=other_home, status=2).stderr
    machine.cli("run", machine.spec(sweep=BOTH), status=2)
    assert machine.json("status", "test")["state"] == "running"
    assert machine.json("restore", "--wait", "0", status=1)["gpus"][0]["state"] == "busy"
    assert machine.calls() == calls


def test_a_sweep_stops_early_when_no_clock_is_ever_applied(machine):
    machine.fault("SetGpuLockedClocks", IGNORE)
    assert (
        "clock_not_applied" in machine.cli("run", machine.spec(sweep={"graphics_mhz": "600:1500:45"}), status=1).stderr
    )
    assert [(row["verdict"], row["flags"]) for row in machine.rows() if row["graphics_mhz"]] == [
        ("invalid", "clock_not_applied")
    ] * 3


def test_settings_that_revert_between_runs_are_set_again(machine):
    revert = {"after_run": ["sh", "-c", "standin set 0 lock_mhz 0"]}
    machine.cli(
        "run",
        machine.spec(LOOK, workload=SEEN | revert, sweep={"graphics_mhz": [900], "power_limit_w": [400, 450, 500]}),
    )
    assert [row["seen_lock_mhz"] for row in machine.rows() if row["graphics_mhz"]] == ["900"] * 3


def test_a_dead_runners_changes_under_someone_elses_lock_are_not_called_restored(machine):
    machine.start("run", machine.spec(["sleep", "60"], sweep=BOTH))
    machine.wait_until_changed()
    machine.kill(machine.processes("orchestrator."))
    (lock,) = (machine.root / "custody").glob("*.lock")
    with lock.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        (report,) = machine.json("restore", "--wait", "0", "--skip-busy", status=1)["gpus"]
    assert (report["state"], report["abandoned"], report["holder_pid"]) == ("busy", True, os.getpid())
    assert "NOT restored" in report["message"] and not machine.restored()
    take_over = """
from orchestrator.gpu import journal, recovery
with recovery.exclusive(*journal.journalled_uuids()):
    print(journal.journalled_uuids())
"""
    assert machine.python(take_over) == []
    assert machine.restored() and not machine.workloads()


def test_a_knob_that_the_job_changed_is_put_back_and_its_lock_is_reported(machine):
    job = ["sh", "-c", "standin show 0; test -e did || standin set 0 app_memory_mhz 1593; touch did; sleep 0.15"]
    keys = SEEN | {"teardown": ["standin", "set", "0", "lock_mhz", "1200"]}
    machine.cli("run", machine.spec(job, workload=keys, sweep={"power_limit_w": [400]}))
    assert [row["seen_app_memory_mhz"] for row in machine.rows("test", "--all")] == ["2619", "2619"]
    assert machine.controls() == machine.found | {"lock_mhz": 1200}
    assert not any("Locked" in call for call in machine.calls())
    log = machine.cli("logs", "test").stdout
    assert "changed the application clocks" in log and "seems to have set the graphics clock lock to 1200" in log


def test_while_a_sweep_holds_a_cap_the_card_is_described_by_its_own_and_a_kill_loses_nothing(machine):
    job = ["sh", "-c", "standin set 0 app_graphics_mhz 1500; sleep 60"]
    machine.start("run", machine.spec(job, sweep={"power_limit_w": [250]}))
    until(lambda: machine.controls()["app_graphics_mhz"] == 1500)
    gpu = machine.json("gpus")[0]
    assert (gpu["power_limit_w"], gpu["application_clocks_mhz"]) == (650, [2619, 1980])
    assert machine.controls()["limit_mw"] == 250_000 and gpu["temporarily_changed"]
    machine.kill(machine.processes())
    machine.cli("restore")
    assert machine.restored() and not machine.journals()


def test_under_read_only_what_the_job_changed_is_only_reported(machine):
    job = ["sh", "-c", "standin set 0 limit_mw 680000; sleep 0.15"]
    machine.cli("run", machine.spec(job), env={"SWEEPCTL_READ_ONLY": "1"}, status=None)
    assert machine.calls() == [] and not machine.journals()
    assert "from 650 W to 680 W. It is left so" in machine.cli("logs", "test").stdout

"""`hold` and `release`, against the stand-in driver."""

import json
import os
import shutil

import pytest

from orchestrator.errors import InputError
from tests.conftest import needs_root
from tests.support.borrower import borrower
from tests.support.node import FIRST, GATED, GROUP, OPEN_TO_USERS, SECOND, WE_MAY_HOLD, go
from tests.support.standin import NO_PERMISSION, until

POLICY = f'hold_check_period = "1s"\n{WE_MAY_HOLD}'
HELD = {"limit_mw": 400_000, "lock_mhz": 1050}


@pytest.fixture
def site(machine):
    machine.configure(POLICY)
    return machine


def is_held(machine):
    return machine.controls() == machine.found | HELD


def place(machine, *gpus, duration_s=None):
    holds = [{"gpu": gpu, "setting": {"graphics_mhz": 1050, "power_limit_w": 400}} for gpu in gpus or [0]]
    return machine.client().call("holds", body={"holds": holds, "duration_s": duration_s})


def states(machine):
    return [hold["state"] for hold in machine.client().call("holds")["holds"]]


def test_a_hold_outlasts_the_daemon_a_restore_a_reboot_and_a_reverting_driver(site):
    daemon = site.daemon()
    site.cli("hold", "--clock", "1.05GHz", "--cap", "400", "--gpus", "0")
    assert is_held(site) and site.calls(1) == []
    daemon.terminate()
    daemon.wait()
    site.cli("restore")
    listed = site.cli("hold")
    assert is_held(site) and "is held at 1050 MHz, 400 W" in listed.stdout and "No daemon" in listed.stderr

    shutil.rmtree(site.root / "custody")  # as a reboot does
    site.set(**site.found)
    assert "NOT in force" in site.cli("hold").stdout
    site.daemon()
    assert is_held(site)
    site.set(limit_mw=700_000, lock_mhz=0)
    until(lambda: is_held(site))
    assert site.json("release")["holds"][0]["state"] == "released"
    assert site.restored() and states(site) == [] and site.journals() == []


def test_a_sweep_finds_the_hold_stays_under_it_and_returns_to_it_even_when_killed(site):
    site.daemon()
    place(site)
    for command in ("run", "submit"):
        assert "at which GPU 0" in site.cli(command, site.spec(sweep={"power_limit_w": [500]}), status=2).stderr
    site.submit(site.spec(sweep={"graphics_mhz": [600], "power_limit_w": ["75%"]}))
    site.reach("done")
    rows = {row["baseline"]: (row["achieved_mhz"], row["enforced_limit_w"]) for row in site.json("export", "test")}
    assert rows == {True: (1050, 400), False: (600, 300)} and is_held(site)

    site.submit(site.spec(["sleep", "600"], name="long", sweep={"graphics_mhz": [900]}))
    site.wait_until_changed()
    site.kill(site.processes())
    site.cli("restore")
    assert is_held(site)


def test_a_lease_stays_under_the_hold_and_returns_to_it(site):
    site.daemon()
    place(site)
    refused = site.cli("exec", "--gpus", "0", "--cap", "500", "--", "true", status=2)
    assert "at which GPU 0" in refused.stderr and is_held(site)
    shown = site.cli("exec", "--gpus", "0", "--clock", "1200", "--cap", "75%", "--", "standin", "show", "0").stdout
    assert (json.loads(shown)["lock_mhz"], json.loads(shown)["limit_mw"]) == (1200, 300_000) and is_held(site)


def test_a_sweep_gives_way_to_a_hold_and_is_admitted_again(site):
    site.daemon()
    site.submit(site.spec(["sleep", "600"], sweep={"graphics_mhz": [900], "power_limit_w": [500]}))
    until(lambda: site.workloads())
    site.cli("hold", "--cap", "550", "--gpus", "0")
    until(lambda: site.workloads())
    site.cli("hold", "--cap", "300", "--gpus", "0")
    site.reach("failed", reason="above the 300 W")
    assert site.controls() == site.found | {"limit_mw": 300_000}
    site.cli("release")
    assert site.restored() and states(site) == []


def test_a_timed_hold_lies_over_the_standing_one(site):
    site.daemon()
    site.cli("hold", "--cap", "550", "--gpus", "0")
    site.cli("hold", "--cap", "400", "--gpus", "0", "--for", "2s")
    until(lambda: states(site) == ["held"])
    assert site.calls() == [f"SetPowerManagementLimit {limit_w}000 0" for limit_w in (550, 400, 550)]


@pytest.mark.parametrize("command", [("exec", "--cap", 500, "--clock", 900), ("tune",)], ids=lambda words: words[0])
def test_a_hold_clamps_a_lease_at_once_and_outlasts_it(site, command):
    site.daemon()
    job = site.start(*command, "--gpus", 0, "--", *GATED)
    until(site.journals)
    site.cli("hold", "--cap", "400", "--gpus", "0")
    assert site.controls()["limit_mw"] == 400_000
    go(site)
    site.finish(job)
    assert site.controls() == site.found | {"limit_mw": 400_000} and states(site) == ["held"]


def test_after_a_boot_with_a_late_driver_no_work_gets_the_gpu_before_its_hold(site):
    site.cli("hold", "--cap", "400", "--gpus", "0")
    shutil.rmtree(site.root / "custody")
    site.set(**site.found, absent=1)
    site.configure(WE_MAY_HOLD)
    site.daemon()
    site.set(absent=0)
    assert "above the 400 W" in site.cli("exec", "--gpus", 0, "--cap", 600, "--", "true", status=2).stderr
    shown = site.cli("exec", "--gpus", 0, "--clock", 1500, "--", "standin", "show", "0").stdout
    assert json.loads(shown)["limit_mw"] == 400_000


def test_a_tighter_policy_lowers_a_hold_and_a_lease(site):
    site.daemon()
    site.cli("hold", "--cap", "450", "--gpus", "1")
    job = site.start("exec", "--gpus", 0, "--cap", 450, "--", *GATED)
    until(lambda: site.controls()["limit_mw"] == 450_000)
    site.configure(POLICY + "max_power_limit_w = 400")
    until(lambda: [site.controls(gpu)["limit_mw"] for gpu in (0, 1)] == [400_000, 400_000])
    assert len(site.calls()) == len(site.calls(1)) == 2
    go(site)
    assert "lowered to 400 W" in site.finish(job).stderr


def test_a_release_succeeds_after_an_update_has_shrunk_the_range(site):
    site.cli("hold", "--cap", "400", "--clock", "1050", "--gpus", "0")
    site.set(max_limit_mw=600_000)
    site.cli("release")
    assert site.controls() == site.found | {"limit_mw": 600_000}


def test_a_hold_expires_and_follows_the_policy_in_force(site):
    site.daemon()
    place(site, duration_s=1)
    assert is_held(site)
    until(lambda: site.restored() and states(site) == [])
    place(site)
    site.configure(POLICY + "min_power_limit_w = 450")
    until(lambda: site.restored() and states(site) == ["suspended"])
    with pytest.raises(InputError, match="at least 450"):
        place(site, 1)
    site.configure(POLICY)
    until(lambda: is_held(site) and states(site) == ["held"])


def test_a_hold_that_one_gpu_refuses_is_made_on_none(site):
    site.daemon()
    site.fault("SetGpuLockedClocks", NO_PERMISSION, gpu=1)
    other = site.controls(1)
    with pytest.raises(InputError, match="GPU 1"):
        place(site, 0, 1)
    assert site.restored() and site.controls(1) == other and states(site) == [] and site.journals() == []


def test_without_a_daemon_a_sweeps_answer_is_held_and_a_damaged_file_changes_nothing(site):
    site.cli("run", site.spec(["standin", "burn", "0", "0.5"], sweep={"graphics_mhz": [900]}, repeats=3))
    site.cli("run", "--simulate", "h100", "--builtin", "gemm", "--caps", "300", "--name", "model")
    assert "simulated" in site.cli("hold", "--best", "model", status=2).stderr
    assert "needs the daemon" in site.cli("hold", "--best", "test", "--for", "1h", status=2).stderr
    (hold,) = site.json("hold", "--best", "test", "--minimize", "power", "--gpus", "0")["holds"]
    assert site.controls()["lock_mhz"] == 900 and hold["sweep"] is not None

    (site.home / "holds" / f"{hold['gpu_uuid']}.json").write_text("{")
    site.daemon()
    assert "cannot be read" in site.cli("hold").stderr and site.controls()["lock_mhz"] == 900
    if os.geteuid() == 0:
        site.cli("release", "--gpus", "0")
        assert site.restored()


@needs_root
def test_policy_says_who_may_hold_and_roots_hold_is_roots_alone(machine):
    first, second = borrower(machine, FIRST, groups=(GROUP, 61005)), borrower(machine, SECOND)
    machine.configure(OPEN_TO_USERS)
    machine.daemon()
    assert "does not let" in machine.cli("hold", "--cap", "400", status=2, **first).stderr and machine.calls() == []
    machine.configure(OPEN_TO_USERS + "[policy]\nhold_groups = [61005]")
    assert "above the 650 W" in machine.cli("hold", "--cap", "700", "--gpus", "0", status=2, **first).stderr
    machine.cli("hold", "--cap", "80%", "--gpus", "0", **first)
    assert machine.controls()["limit_mw"] == 520_000
    for words in (["hold", "--cap", "300"], ["release"]):
        assert "READ_ONLY" in machine.cli(*words, status=2, **first | {"env": {"SWEEPCTL_READ_ONLY": "1"}}).stderr
    assert "does not let" in machine.cli("release", status=2, **second).stderr
    place(machine)
    assert "only root" in machine.cli("release", status=2, **first).stderr and is_held(machine)
    assert machine.json("hold", **second)["holds"][0]["owner"] == "root"

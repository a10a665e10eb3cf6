"""Site policy holds at every start, and refuses nothing that it allows."""

import json

import pytest

from orchestrator.errors import DeniedError
from tests.support.node import BOTH, GATED, go
from tests.support.standin import until

TIGHTER = {
    "gpus = [1]": "does not allow",
    "min_graphics_mhz = 1200": "at least 1200",
    "max_power_limit_w = 300": "at most 300",
}


def paused_sweep(machine):
    """Returns the daemon and the sweep's id."""
    daemon = machine.daemon()
    sweep = machine.submit(machine.spec(GATED, sweep=BOTH))
    machine.wait_until_changed()
    machine.client().call("sweeps", sweep, "pause", body={})
    machine.reach("paused")
    go(machine)
    return daemon, sweep


def test_a_resume_meets_the_policy_of_the_moment_with_the_daemon_and_without(machine):
    daemon, sweep = paused_sweep(machine)
    calls = machine.calls()
    for line, refusal in TIGHTER.items():
        machine.configure(f"[policy]\n{line}")
        with pytest.raises(DeniedError, match=refusal):
            machine.client().call("sweeps", sweep, "resume", body={})
    daemon.terminate()
    daemon.wait()
    assert "at most 300" in machine.cli("resume", sweep, status=2).stderr
    assert machine.calls() == calls


def test_tightening_stops_a_running_sweep_and_those_queued_behind_it(machine):
    machine.daemon()
    machine.submit(machine.spec(GATED, sweep=BOTH))
    machine.submit(machine.spec(name="next", sweep={"graphics_mhz": [600]}))
    machine.wait_until_changed()
    machine.configure("[policy]\nmin_graphics_mhz = 1200")
    for name in ("test", "next"):
        machine.reach("failed", name, reason="at least 1200")
    assert machine.restored() and not any(" 600 " in call for call in machine.calls())


def test_a_limit_that_the_administrator_has_lowered_on_the_card_is_not_raised_by_a_resume(machine):
    _, sweep = paused_sweep(machine)
    machine.set(limit_mw=300_000)
    calls = machine.calls()
    machine.client().call("sweeps", sweep, "resume", body={})
    machine.reach("failed", reason="above the 300 W")
    assert machine.calls() == calls


def test_an_extension_in_the_foreground_warns_before_it_raises_a_limit_that_has_been_lowered(machine):
    machine.cli("run", machine.spec(sweep={"power_limit_w": [500]}))
    machine.set(limit_mw=300_000)
    assert "500 W is above the 300 W" in machine.cli("extend", "test", "--repeats", "+1", "--accept-changes").stderr
    assert machine.controls()["limit_mw"] == 300_000


def test_a_simulating_daemon_calls_no_setter_for_a_real_sweep_that_it_finds(machine):
    daemon, paused = paused_sweep(machine)
    queued = machine.submit(machine.spec(name="queued", sweep=BOTH, schedule={"cron": "0 3 29 2 *"}))
    daemon.terminate()
    daemon.wait()
    ticket = machine.home / "spool" / f"{queued}.json"
    ticket.write_text(json.dumps(json.loads(ticket.read_text()) | {"start_at": 1, "recurs_at": 1}))
    calls = machine.calls()
    machine.daemon("--simulate", "h100")
    for sweep in (paused, queued):
        with pytest.raises(DeniedError, match="--simulate"):
            machine.client().call("sweeps", sweep, "resume", body={})
    machine.reach("done", machine.submit(machine.spec(name="simulated", sweep=BOTH)))
    assert machine.calls() == calls


def test_another_sweep_s_cap_is_not_taken_for_the_card_s_own(machine):
    machine.daemon()
    machine.submit(machine.spec(GATED, sweep={"power_limit_w": [250]}))
    until(lambda: machine.controls()["limit_mw"] == 250_000)
    machine.submit(machine.spec(name="second", sweep={"power_limit_w": [300, 400]}))
    go(machine)
    machine.reach("done", "second")
    assert sorted(row["enforced_limit_w"] for row in machine.json("export", "second")) == [300, 400, 650]

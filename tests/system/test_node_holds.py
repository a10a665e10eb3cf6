"""Holds in a window of hours, and a total that the node's cards share."""

import json
import time
from unittest import mock

import pytest

from orchestrator.sweep.scheduling import supervisor
from tests.support.auto import become_h100s, plain_job
from tests.support.node import WE_MAY_HOLD, clock_time
from tests.support.standin import UNKNOWN, until


@pytest.fixture
def machine(machine):
    machine.tool("create", 3)
    become_h100s(machine, 3)
    machine.env["TZ"] = "UTC"
    machine.configure(WE_MAY_HOLD)
    return machine


def caps_w(machine):
    return [machine.controls(gpu)["limit_mw"] // 1000 for gpu in range(3)]


def highest_sum_w(machine, after_calls):
    """Over every moment after so many setter calls, from the stand-in's own log of them."""
    limits_w, sums_w = [700] * 3, []
    for line in (machine.root / "gpus.calls").read_text().splitlines():
        gpu, call, first, *_ = line.split()
        if "PowerManagementLimit" in call:
            limits_w[int(gpu)] = int(first) // 1000
            sums_w.append(sum(limits_w))
    return max(sums_w[after_calls - 1 :])


def test_a_window_opens_across_a_restart_lies_over_the_standing_hold_and_closes(machine):
    assert "needs the daemon" in machine.cli("hold", "--cap", 300, "--window", "17:00-19:00", status=2).stderr
    daemon = machine.daemon()
    assert (
        "--window: '25:00' is not a time"
        in machine.cli("hold", "--cap", 300, "--window", "7:00-25:00", status=2).stderr
    )
    machine.cli("hold", "--cap", 500, "--gpus", 0)
    closes_s, window = time.monotonic() + 16, f"{clock_time(6)}-{clock_time(16)}"
    (placed,) = machine.json("hold", "--cap", 300, "--gpus", 0, "--window", window)["holds"]
    assert placed["state"] == "scheduled" and caps_w(machine)[0] == 500
    daemon.kill()
    daemon.wait()
    machine.daemon()
    until(lambda: caps_w(machine)[0] == 300)
    until(lambda: caps_w(machine)[0] == 500)
    assert time.monotonic() > closes_s - 1.5
    until(lambda: [one["state"] for one in machine.json("hold")["holds"]] == ["held", "scheduled"])
    machine.cli("release")
    assert caps_w(machine) == [700] * 3 and machine.json("hold")["holds"] == []


def test_unused_watts_go_to_a_busy_card_and_the_total_is_never_passed(machine):
    daemon = machine.daemon()
    assert "least that is possible is 600 W" in machine.cli("hold", "--total", "0.5kW", status=2).stderr
    assert "400 W of a total of 1200 W" in machine.read("hold", "--total", "1.2kW") and caps_w(machine) == [400] * 3
    plain_job(machine, gpu=0)
    until(lambda: caps_w(machine)[0] > 600, what="the move")
    daemon.kill()
    daemon.wait()
    machine.daemon()
    plain_job(machine, gpu=1)
    until(lambda: caps_w(machine) == [500, 500, 200], what="the second move")
    assert highest_sum_w(machine, after_calls=3) <= 1200
    machine.cli("release", "--gpus", 2)
    assert caps_w(machine) == [700] * 3 and machine.json("hold")["holds"] == []


def test_a_card_that_refuses_a_lower_cap_gives_no_watts_away(machine):
    machine.daemon()
    machine.cli("hold", "--total", 1200)
    machine.fault("SetPowerManagementLimit", UNKNOWN, gpu=2)
    plain_job(machine, gpu=0)
    until(lambda: caps_w(machine)[0] > 550, what="the move")
    assert caps_w(machine)[2] == 400 and sum(caps_w(machine)) <= 1200


def test_a_window_is_corrected_and_released_however_it_is_spelt_and_slips_are_pointed_out(machine):
    def held():
        return sorted((hold["total_w"] or 0, hold["gpu"][:5]) for hold in machine.json("hold")["holds"])

    machine.configure(WE_MAY_HOLD)
    machine.daemon()
    machine.cli("hold", "--cap", 600, "--gpus", 0)
    machine.cli("hold", "--total", "800W", "--window", "weekdays 17:00-19:00")
    machine.cli("hold", "--total", "900W", "--window", "17:00 to 19:00 Mon-Fri")
    assert held() == [(0, "GPU 0"), (900, "GPU 0"), (900, "GPU 1"), (900, "GPU 2")]
    machine.cli("release", "--window", "mon,tue,wed,thu,fri 17:00-19:00")
    assert "holds nothing back" in machine.cli("hold", "--total", "9kW").stderr
    machine.cli("release", "--total")
    assert held() == [(0, "GPU 0")]
    assert "lasts 22 hours" in machine.cli("hold", "--cap", 500, "--window", "19:00-17:00").stderr
    later = f"{clock_time(7200)}-{clock_time(7300)}"
    assert (
        "before its window opens"
        in machine.cli("hold", "--cap", 500, "--window", later, "--for", "1m", status=2).stderr
    )


def test_a_timed_total_lies_over_the_standing_one_and_no_total_or_release_ends_another_by_mistake(machine):
    machine.daemon()
    machine.cli("hold", "--total", 1200)
    assert "leave GPU 2" in machine.cli("hold", "--total", 600, "--gpus", "0,1", status=2).stderr
    machine.cli("hold", "--total", 750, "--for", "3s")
    assert caps_w(machine) == [250] * 3
    until(lambda: caps_w(machine) == [400] * 3)
    assert highest_sum_w(machine, after_calls=3) <= 1200
    machine.cli("hold", "--cap", 500, "--window", "weekdays 17:00-19:00")
    assert "weekdays 17:00-19:00" in machine.cli("release", "--window", "17:00-19:00", status=2).stderr


def test_a_sweep_and_a_lease_get_back_the_watts_that_their_cards_have_lent(machine):
    machine.daemon()
    machine.cli("hold", "--total", 1100)
    plain_job(machine, gpu=0)
    until(lambda: caps_w(machine) == [700, 200, 200], what="the move")
    machine.cli("run", machine.spec(["standin", "burn", "1", "0.4"], gpus=[1], sweep={"power_limit_w": [300]}))
    assert sorted(row["enforced_limit_w"] for row in machine.json("export", "test", "--all")) == [300, 366]
    machine.start("exec", "--gpus", 2, "--cap", "max", "--", "standin", "job", 2, 1, 600_000)
    until(lambda: caps_w(machine)[2] == 366, what="the even share")
    assert highest_sum_w(machine, after_calls=3) <= 1100


def test_a_card_that_has_lent_its_watts_is_shown_at_its_true_limit_and_no_saving_is_claimed_on_it(machine):
    daemon = machine.daemon()
    machine.cli("hold", "--total", 1050)
    machine.cli("run", machine.spec(["standin", "job", "0", "1", "400"], repeats=3, sweep={"graphics_mhz": [1200]}))
    plain_job(machine, gpu=0)
    until(lambda: caps_w(machine) == [650, 200, 200], what="the move")
    daemon.kill()
    daemon.wait()
    assert [gpu["power_limit_w"] for gpu in machine.json("gpus")] == [650, 200, 200]

    def summary_of(*setting):
        machine.cli("exec", "--gpus", 2, *setting, "--summary", "job.json", "--", "standin", "job", 2, 1, 1000)
        return json.loads((machine.root / "job.json").read_text())

    best = summary_of("--best", "test")
    assert best["saved_j"] is None and any("no saving is claimed" in warning for warning in best["warnings"])
    assert any("is now at 200 W" in warning for warning in summary_of("--cap", 315)["warnings"])
    with mock.patch.object(supervisor, "EVENING_S", 0.0):
        stuck = machine.cli("run", machine.spec(name="stuck", gpus=[1], sweep={"graphics_mhz": [1200]}), status=1)
    assert "See that the daemon runs" in stuck.stderr and caps_w(machine) == [650, 200, 200]


def test_a_total_is_in_force_while_its_watts_move_under_a_lease(machine):
    machine.daemon()
    machine.cli("hold", "--total", 1050)
    machine.start("exec", "--gpus", 0, "--clock", 1965, "--", "standin", "job", 0, 1, 600_000)
    states = set()
    until(lambda: states.update(one["state"] for one in machine.json("hold")["holds"]) or caps_w(machine)[0] == 650)
    assert states == {"held"}

"""Whether a clock followed its request, and what a sweep learns of its card."""

from dataclasses import replace

import pytest

from orchestrator.gpu.device import Controls, GpuState, Throttle, bits_of
from orchestrator.gpu.reach import remember, with_reach
from orchestrator.hardware import GpuInfo
from orchestrator.paths import Home
from orchestrator.records import Run
from orchestrator.sweep.measuring.reach import reachable_mhz
from orchestrator.sweep.measuring.verdict import RunObservation, gpu_flags

GEFORCE = GpuInfo(0, "GPU-1", "GeForce", "580", {9751: list(range(210, 3106, 15))}, 9751)
FOUND = Controls({"power_limit": (600_000,)}, 600_000)


def loaded(graphics_mhz, memory_mhz=9501, throttle=Throttle.NONE, enforced_mw=None):
    return GpuState(0.0, 300.0, graphics_mhz, memory_mhz, 60, 100, bits_of(throttle), enforced_mw)


def flags_of(writes, states):
    return gpu_flags(RunObservation(writes, FOUND, FOUND, FOUND, states, 300.0, 30.0, GEFORCE))


@pytest.mark.parametrize(
    ("lock_mhz", "readings_mhz", "flags"),
    [
        (1500, [1500] * 20, set()),
        (1500, [1493, 1470] * 10, {"clock_below_request"}),
        (3105, [2730] * 20, {"clock_below_request"}),
        (2760, [2745] * 5 + [2700] * 15, {"clock_below_request"}),
        (1500, [2730] * 20, {"clock_not_applied"}),
        (1500, [1515] * 20, {"clock_not_applied"}),
        (2400, [1200] * 20, {"clock_not_applied"}),
        (2700, [2700] * 5 + [2250] * 15, {"settings_changed"}),
        (1500, [2730] + [1500] * 4, set()),
    ],
    ids=["exact", "blackwell", "ceiling", "warming", "deaf", "a step above", "another's lock", "moved", "late"],
)
def test_a_graphics_lock(lock_mhz, readings_mhz, flags):
    assert flags_of({"graphics_lock": (lock_mhz, lock_mhz)}, list(map(loaded, readings_mhz))) == flags


@pytest.mark.parametrize(
    ("lock_mhz", "reading_mhz", "flags"),
    [(9751, 9501, {"clock_below_request"}), (5001, 9501, {"clock_not_applied"}), (9751, 5001, {"clock_not_applied"})],
)
def test_memory_in_p2_follows_its_lock(lock_mhz, reading_mhz, flags):
    assert flags_of({"memory_lock": (lock_mhz, lock_mhz)}, [loaded(1500, reading_mhz)] * 5) == flags


def test_a_sag_with_a_reason_is_neither_a_failure_nor_a_ceiling():
    states = [loaded(2400, throttle=Throttle.POWER_CAP, enforced_mw=600_000)] * 5
    assert flags_of({"graphics_lock": (3105, 3105)}, states) == {"power_throttled"}


@pytest.mark.parametrize("writes", [{}, {"power_limit": (600_000,)}])
def test_an_enforced_limit_that_dips_and_recovers_is_flagged(writes):
    dip = loaded(900, throttle=Throttle.POWER_CAP, enforced_mw=200_000)
    assert "cap_overridden" in flags_of(writes, [loaded(2730)] * 10 + [dip] + [loaded(2730)] * 10)


def run_at(asked_mhz, achieved_mhz, *flags):
    verdict = "invalid" if "clock_not_applied" in flags else "valid"
    return Run(graphics_mhz=asked_mhz, achieved_mhz=achieved_mhz, flags=list(flags), verdict=verdict)


@pytest.mark.parametrize(
    ("known_mhz", "runs", "learned_mhz"),
    [
        (None, [run_at(3105, 2700, "clock_below_request"), run_at(None, 2730)], 2730),
        (None, [run_at(1500, 1477, "clock_below_request"), run_at(None, 2730)], None),
        (None, [run_at(3105, 2400, "power_throttled")], None),
        (None, [run_at(3105, 2700, "clock_below_request"), run_at(1500, 2700, "clock_not_applied")], None),
        (2730, [run_at(2730, 2600, "clock_below_request")], 2730),
        (2730, [run_at(None, 2790)], 2790),
        (2730, [run_at(None, 3105)], None),
    ],
    ids=["met", "never tried", "capped", "deaf", "never lowered", "raised", "forgotten"],
)
def test_the_highest_reachable_clock(known_mhz, runs, learned_mhz):
    assert reachable_mhz(replace(GEFORCE, reachable_mhz=known_mhz), runs) == learned_mhz


def test_what_was_learned_holds_for_one_card_and_driver(tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEPCTL_HOME", str(tmp_path))
    home = Home.find()
    remember(home, GEFORCE, 2730)
    cards = [GEFORCE, replace(GEFORCE, driver="590"), replace(GEFORCE, uuid="GPU-2")]
    assert [with_reach(home, gpu).reachable_mhz for gpu in cards] == [2730, None, None]
    (tmp_path / "cards/GPU-1.json").write_text('{"dri')
    assert with_reach(home, GEFORCE) == GEFORCE

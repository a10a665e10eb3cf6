"""Whole sweeps show what each simulated card can and cannot do."""

import pytest

from tests.support.simulated import plan_of, runs_of


def test_the_simulator_caps_heats_and_lacks_what_each_card_lacks():
    capped = runs_of(plan_of("h100", repeats=1, sweep={"power_limit_w": [400]}))[0]
    assert capped.power_w == pytest.approx(400, rel=0.03) and capped.flags == ["power_throttled"]
    old = runs_of(plan_of("p100", repeats=1, sweep={"graphics_mhz": [1000]}))[0]
    assert (old.mechanism, old.energy_source, old.achieved_mhz) == ("application_clocks", "buffer", 999)
    hot = runs_of(plan_of(repeats=3, protocol={"min_measure": 20}), adjust=lambda gpu: setattr(gpu, "ambient_c", 70))
    assert "thermal_throttled" in hot[-1].flags

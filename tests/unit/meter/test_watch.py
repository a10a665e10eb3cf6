"""The running sums of a long job."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from orchestrator.hardware import GpuInfo
from orchestrator.meter.watch import GpuWatch, used_since


class Card:
    info = GpuInfo(0, "GPU-0", "card", "580", max_limit_w=700)

    def __init__(self, counter_j, power_w=100.0):
        self.counter_j, self.power_w = counter_j, power_w

    def energy_j(self):
        return self.counter_j

    def state(self):
        return SimpleNamespace(power_w=self.power_w, utilization_pct=100)

    def drain(self):
        return [(0, self.power_w)] * 50 if self.counter_j is not None else []


def test_a_counter_that_is_reset_costs_only_that_step():
    card = Card(0)
    accumulator = GpuWatch(card)
    for now_s, card.counter_j in ((0, 5000), (10, 6000), (20, 300), (30, 1300)):
        accumulator.read(now_s)
    assert (accumulator.sum.energy_j, accumulator.sum.metered_s) == (2000, 20)


def test_without_a_counter_power_is_integrated_but_not_across_a_silence_or_a_stray_reading():
    card = Card(None)
    accumulator = GpuWatch(card)
    for now_s, card.power_w in ((0, 100), (1, 15_000), (2, 300), (60, 300), (61, 300)):
        accumulator.read(now_s)
    assert (accumulator.sum.energy_j, accumulator.sum.metered_s) == (700, 3)


def test_a_job_that_ends_before_the_counter_moves_has_not_used_nothing():
    accumulator = GpuWatch(Card(5000))
    accumulator.read(0)
    first = replace(accumulator.sum)
    accumulator.read(0.02)
    assert used_since(accumulator.sum, first).energy_j == pytest.approx(2)


@pytest.mark.parametrize(
    "counter_j", [lambda t: 50 + 100 * t if t < 6 else 100 * (t - 6), lambda t: 160 * t], ids=["restarts", "module"]
)
def test_a_counter_that_is_not_the_gpus_energy_gives_way_to_the_samples(counter_j):
    card = Card(0)
    accumulator = GpuWatch(card)
    for now_s in range(21):
        card.counter_j = counter_j(now_s)
        accumulator.look(now_s)
    card.counter_j = counter_j(21)
    accumulator.read(21)
    assert (accumulator.sum.energy_j, accumulator.sum.metered_s) == pytest.approx((2100, 21))

"""Bursts in a trace."""

import csv
from pathlib import Path

import numpy as np
import pytest

from orchestrator.answers import phases
from orchestrator.answers.phases import find_bursts
from orchestrator.importing.logs import read_log
from orchestrator.importing.series import summarise

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.mark.parametrize(("idle_w", "load_w"), [(25, 33), (120, 700)])
def test_phases_need_no_threshold(idle_w, load_w):
    t_s = np.arange(0, 20, 0.02)
    shape = np.interp(t_s % 10, [2, 3, 7, 8], [0, 1, 1, 0])
    power_w = (idle_w + (load_w - idle_w) * shape) * np.random.default_rng(0).normal(1, 0.004, len(t_s))
    bursts = find_bursts(t_s, power_w)
    assert [(round(b.stable_start_s), round(b.stable_end_s)) for b in bursts] == [(3, 7), (13, 17)]
    assert all(
        b.start_s < b.stable_start_s - 0.4 and b.stable_power_w == pytest.approx(load_w, rel=0.01) for b in bursts
    )
    assert find_bursts(t_s, power_w, threshold_w=2 * load_w) == []


def test_a_long_trace_is_measured_in_pieces(monkeypatch):
    monkeypatch.setattr(phases, "SAMPLES_AT_ONCE", 37)
    monkeypatch.setattr(phases, "BURSTS_AT_ONCE", 3)
    power_w = np.tile(np.repeat([50.0, 250.0, 50.0], 10), 10)
    t_s = np.arange(300.0)
    assert phases.integral_j(t_s, power_w) == 299 * 50 + 100 * 200
    assert [(b.energy_j, b.idle_power_w) for b in find_bursts(t_s, power_w)] == [(2500, 50)] * 10


def trace_of(*levels_w):
    """Each level is held for a second."""
    power_w = np.repeat(levels_w, 50) * np.random.default_rng(0).normal(1, 0.004, 50 * len(levels_w))
    return np.arange(len(power_w)) * 0.02, power_w


@pytest.mark.parametrize(
    ("levels_w", "start_s"),
    [
        ((130, 73, 124, 645, 126), 3),
        ((73, 130, 73, 124, 645, 126, 73), 4),
        ((73, 124, 645, 126, 73, 130), 2),
    ],
)
def test_a_context_that_does_no_work_is_no_burst(levels_w, start_s):
    """An H100's levels: it stays at 130 W for a while after one process, and falls to 73 W before the next."""
    (burst,) = find_bursts(*trace_of(*levels_w))
    assert burst.start_s == pytest.approx(start_s, abs=0.02)
    assert burst.stable_power_w == pytest.approx(645, rel=0.01)


@pytest.mark.parametrize("light_w", [100, 160])
def test_light_work_beside_a_shelf_is_a_burst(light_w):
    bursts = find_bursts(*trace_of(73, light_w, 73, 124, 645, 126, 73))
    assert [burst.stable_power_w for burst in bursts] == pytest.approx([light_w, 645], rel=0.01)


def check_bursts(trace, marks):
    found = summarise(read_log(trace).series[0]).active
    origin_s, good = float(trace.read_text().split("\n")[1].split(",")[0]), []
    for mark in csv.DictReader(marks.open()):
        start_s, end_s = float(mark["start_s"]) - origin_s, float(mark["end_s"]) - origin_s
        if end_s - start_s >= 0.249:
            (burst,) = [b for b in found if b.start_s < end_s and b.end_s > start_s]
            sharp = max(abs(burst.start_s - start_s), abs(burst.end_s - end_s)) <= 0.06
            good.append(sharp and burst.energy_j == pytest.approx(float(mark["reference_j"]), rel=0.03))
    assert good and sum(good) >= 0.95 * len(good)


def test_bursts_in_an_h100_trace():
    check_bursts(FIXTURES / "h100-buffered.csv", FIXTURES / "h100-marks.csv")


def test_bursts_in_the_whole_h100_recording(recordings):
    check_bursts(recordings / "h100/buffered.csv", recordings / "h100/marks.csv")

"""Energy figures: on a recording of an H100, on the simulator, and under each fault of the sensor."""

import csv
import random
import statistics
from bisect import bisect_right
from pathlib import Path

import numpy as np
import pytest

from orchestrator.clock import VirtualClock
from orchestrator.gpu.device import State
from orchestrator.gpu.simulated.cards import CARDS, Load
from orchestrator.gpu.simulated.simulator import SimulatedGpu
from orchestrator.meter import trace
from orchestrator.meter.meter import Meter
from orchestrator.meter.rapl import CpuMeter
from orchestrator.sweep.steady import is_steady

FIXTURES = Path(__file__).parents[2] / "fixtures"
LOAD = Load(0.5, 1.0, 0.0, 0.2)


class RecordedH100:
    """Answers as the recorded card did at the clock's time."""

    info = CARDS["h100"].info("h100", 0)

    def __init__(self, clock):
        self.clock, self.drained = clock, 0
        self.polled, self.buffered = (
            np.loadtxt(FIXTURES / f"h100-{n}.csv", delimiter=",", skiprows=1) for n in ("polled", "buffered")
        )
        clock.wait(self.polled[0, 0] + 0.15)

    def _row(self):
        return self.polled[bisect_right(self.polled[:, 0], self.clock.now() + 0.005) - 1]

    def state(self):
        return State(self.clock.now(), self._row()[1] / 1000, 1980, 2619, 45, 0, 0)

    def energy_j(self):
        return self._row()[2] / 1000

    def drain(self):
        first, self.drained = self.drained, bisect_right(self.buffered[:, 0], self.clock.now())
        return [(t_s, power_mw / 1000) for t_s, power_mw in self.buffered[first : self.drained]]


def measure_burst(meter, length_s, during=lambda: None, after=lambda: None):
    clock = meter.clock
    meter.mark()
    start_s = clock.now()
    during()
    meter.sleep(length_s)
    after()
    end_s = clock.now()
    meter.mark()
    meter.sleep(meter.close_after(end_s) - end_s)
    meter.drain()
    return meter.measure([(start_s, end_s)]).total


def test_an_idle_level_that_has_since_fallen_gives_no_negative_energy():
    clock = VirtualClock()
    gpu = SimulatedGpu("h100", 0, clock, 0)
    meter = Meter([gpu], clock)
    meter.sleep(0.5)
    assert measure_burst(meter, 1).above_idle_j == pytest.approx(0, abs=1)
    energy = measure_burst(meter, 1, during=lambda: gpu.write("graphics_lock", (345, 345)))
    assert energy.energy_j > 100 and energy.above_idle_j is None and "above idle is unknown" in energy.notes[0]


def test_recorded_h100_bursts_match_their_reference():
    clock = VirtualClock()
    meter = Meter([RecordedH100(clock)], clock)
    sensor = meter.samplers[0].sensor
    assert (sensor.counter, sensor.counter_period_s) == ("stepped", pytest.approx(0.1))
    assert sensor.buffer_period_s == pytest.approx(0.02, rel=0.1)
    marks = [row for row in csv.DictReader((FIXTURES / "h100-marks.csv").open()) if float(row["start_s"]) > clock.now()]
    assert len(marks) >= 6
    for mark in marks:
        meter.sleep(float(mark["start_s"]) - clock.now())
        energy = measure_burst(meter, float(mark["end_s"]) - clock.now())
        assert energy.source == "counter_bracket"
        assert energy.energy_j == pytest.approx(float(mark["reference_j"]), rel=0.012)
        assert abs(energy.energy_j - float(mark["reference_j"])) < energy.uncertainty_j < 0.03 * energy.energy_j
        assert energy.above_idle_j == pytest.approx(energy.energy_j - 122 * energy.time_s, rel=0.01)


def rig(model="h100"):
    clock = VirtualClock()
    gpu = SimulatedGpu(model, 0, clock, seed=1)
    clock.wait(3)
    return clock, gpu


def simulated_burst(meter, gpu, length_s, midway=lambda: None):
    """The energy measured, and the truth."""
    meter.sleep(random.Random(meter.clock.now()).uniform(1.5, 1.6))
    truth = []

    def stop():
        midway()
        truth.append(gpu.operating.power_w * (1 + 0.0004 * (gpu.state().temperature_c - 60)) * length_s)
        gpu.run(None)

    return measure_burst(meter, length_s, lambda: gpu.run(LOAD), stop), truth[0]


@pytest.mark.parametrize(("model", "period_s"), [("h100", 0.1), ("v100", 0.02)])
@pytest.mark.parametrize("length_s", [0.005, 0.1, 1.0])
def test_the_period_is_learned_and_bursts_are_bracketed(model, period_s, length_s):
    clock, gpu = rig(model)
    meter = Meter([gpu], clock)
    assert meter.samplers[0].sensor.counter_period_s == pytest.approx(period_s)
    pairs = [simulated_burst(meter, gpu, length_s) for _ in range(20)]
    assert {energy.source for energy, _ in pairs} == {"counter_bracket"}
    assert statistics.fmean(abs(energy.energy_j / truth_j - 1) for energy, truth_j in pairs) < (
        0.01 if length_s > 0.01 else 0.05
    )
    assert sum(abs(energy.energy_j - truth_j) <= energy.uncertainty_j for energy, truth_j in pairs) >= 18


def stray(read, every):
    count = iter(range(1, 10**9))
    return lambda: read() if next(count) % every else None


FAULTS = {
    "no counter": ({"energy_j": lambda gpu: lambda: None}, "buffer", "absent"),
    "frozen counter": ({"energy_j": lambda gpu: lambda: 5.0}, "buffer", "frozen"),
    "no buffer": ({"drain": lambda gpu: list}, "counter_bracket", ""),
    "neither": ({"energy_j": lambda gpu: lambda: None, "drain": lambda gpu: list}, "polled", "absent"),
    "stray errors": ({"energy_j": lambda gpu: stray(gpu.energy_j, 3)}, "counter_bracket", ""),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_sensor_gives_a_labelled_fallback(fault):
    clock, gpu = rig()
    replacements, source, note = FAULTS[fault]
    for name, replace in replacements.items():
        setattr(gpu, name, replace(gpu))
    energy, truth_j = simulated_burst(Meter([gpu], clock), gpu, 2.0)
    assert energy.source == source and note in " ".join(energy.notes)
    assert abs(energy.energy_j - truth_j) <= energy.uncertainty_j < 0.1 * truth_j


@pytest.mark.parametrize(("value_j", "note"), [(1.0, "was reset"), (1e9, "implausible")])
def test_a_counter_that_jumps_within_the_window_is_set_aside(value_j, note):
    clock, gpu = rig()
    energy, truth_j = simulated_burst(Meter([gpu], clock), gpu, 2.0, lambda: setattr(gpu, "energy_j", lambda: value_j))
    assert energy.source == "buffer" and note in energy.notes[0]
    assert energy.energy_j == pytest.approx(truth_j, rel=0.01)


def test_with_no_power_reading_the_counter_stands_alone_and_with_nothing_energy_is_null():
    clock, gpu = rig()
    state = gpu.state
    gpu.drain, gpu.state = list, lambda: state()._replace(power_w=None)
    energy, truth_j = simulated_burst(Meter([gpu], clock), gpu, 5.0)
    assert energy.source == "counter" and abs(energy.energy_j - truth_j) <= energy.uncertainty_j
    gpu.energy_j = lambda: None
    energy, _ = simulated_burst(Meter([gpu], clock), gpu, 1.0)
    assert (energy.energy_j, energy.power_w, energy.source) == (None, None, "none")


def test_a_window_inside_a_steady_load_is_exact_and_reads_the_counter_only_at_its_ends():
    clock, gpu = rig()
    meter = Meter([gpu], clock)
    gpu.run(LOAD)
    meter.sleep(15.03)
    meter.mark()
    meter.sleep(0.57)
    meter.mark()
    meter.drain()
    energy = meter.measure([(clock.now() - 0.57, clock.now())]).total
    assert energy.source == "counter_edges" and len(meter.samplers[0].trace.readings) == 2
    assert energy.power_w == pytest.approx(gpu.operating.power_w, rel=0.005)


def test_a_trace_of_hours_stays_bounded_and_keeps_its_integral(monkeypatch):
    monkeypatch.setattr(trace, "MOST_POWER_SAMPLES", 5000)
    long = trace.Trace()
    for second in range(600):
        long.add_power([(second + (i + 1) / 50, 100.0 + 400 * (second % 2)) for i in range(50)])
    curve = long.curve(0.1, 600)
    assert len(curve.t_s) <= 5000 and curve.integral_j(0, 600) == pytest.approx(600 * 300, rel=1e-4)


def test_ringing_under_a_cap_is_not_steady_until_it_dies_down():
    ringing = trace.Trace()
    t_s = np.arange(0, 10, 0.02)
    ringing.add_power(list(zip(t_s, 700 + 200 * np.exp(-t_s / 2) * np.cos(t_s * 3.6), strict=True)))
    for moment_s in t_s[::5]:
        ringing.add_state(State(moment_s, 700, 1700, 2619, 60, 100, 4))
    assert [is_steady(ringing, 0, now_s) for now_s in (1, 2, 3.5, 8)] == [False, False, False, True]


def test_rapl_sums_packages_across_a_wrap(tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEPCTL_RAPL_DIR", str(tmp_path))
    assert CpuMeter().energy_j(0, 1) is None
    zones = {"intel-rapl:0": "package-0", "intel-rapl:0:0": "core", "intel-rapl:1": "package-1"}
    for zone, name in zones.items():
        (tmp_path / zone).mkdir()
        for file, text in {"name": name, "max_energy_range_uj": 100_000_000, "energy_uj": 90_000_000}.items():
            (tmp_path / zone / file).write_text(f"{text}\n")
    meter = CpuMeter()
    meter.read(0)
    for zone in zones:
        (tmp_path / zone / "energy_uj").write_text("20000000")
    meter.read(2)
    assert meter.energy_j(0, 2) == pytest.approx(60)

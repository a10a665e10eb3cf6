"""Energy figures: on a recording of an H100, on the simulator, and under each fault of the sensor."""

import csv
import random
import statistics
from pathlib import Path

import numpy as np
import pytest

from orchestrator.clock import VirtualClock
from orchestrator.gpu.device import GpuState
from orchestrator.gpu.simulated.simulator import SimulatedGpu, leakage_factor
from orchestrator.meter import trace
from orchestrator.meter.energy import SENSOR_LAG_S, snapshot_error_s
from orchestrator.meter.meter import Meter
from orchestrator.meter.rapl import CpuMeter
from orchestrator.sweep.measuring.measurer import is_steady
from tests.unit.meter.cards import LOAD, RECORDINGS, RecordedGpu, finish, read_h100, simulated, sleep_until

FIXTURES = Path(__file__).parents[2] / "fixtures"


def measure_burst(meter, length_s, during=lambda: None, after=lambda: None):
    clock = meter.clock
    meter.mark()
    start_s = clock.now()
    during()
    meter.sleep(length_s)
    after()
    end_s = clock.now()
    finish(meter, end_s)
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
    gpu = RecordedGpu(*read_h100(FIXTURES / "h100-polled.csv", FIXTURES / "h100-buffered.csv"))
    clock = gpu.clock
    meter = Meter([gpu], clock)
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
        assert abs(energy.energy_j - float(mark["reference_j"])) < energy.uncertainty_j
        assert energy.uncertainty_j < 0.03 * energy.energy_j + 0.005 * energy.power_w  # the ends: 5 ms of power
        assert energy.above_idle_j == pytest.approx(energy.energy_j - 122 * energy.time_s, rel=0.01)


def replayed_energy(recording, start_s, end_s, without=()):
    gpu = RecordedGpu(*recording, start_s - 0.62, without)
    meter = Meter([gpu], gpu.clock)
    sleep_until(meter, start_s)
    return measure_burst(meter, end_s - gpu.clock.now())


def test_recorded_fft_bursts_of_34_ms_lie_within_their_uncertainty_of_the_long_run():
    recording = read_h100(RECORDINGS / "fft-polled.csv", RECORDINGS / "fft-buffered.csv")
    marks = np.loadtxt(RECORDINGS / "fft-marks.csv", delimiter=",", skiprows=1)
    found = [(replayed_energy(recording, start_s, end_s), iterations) for start_s, end_s, iterations in marks]
    (long_j,) = [energy.energy_j / iterations for energy, iterations in found if energy.time_s > 1]
    errors = [abs(energy.energy_j / iterations / long_j - 1) for energy, iterations in found]
    assert len(found) == 15 and max(errors) > 0.06
    assert all(abs(energy.energy_j - long_j * iterations) <= energy.uncertainty_j for energy, iterations in found)


def test_recorded_bursts_of_a_quarter_to_one_second_need_no_buffer(recordings):
    recording = read_h100(recordings / "h100" / "polled.csv", recordings / "h100" / "buffered.csv")
    marks = np.loadtxt(recordings / "h100" / "marks.csv", delimiter=",", skiprows=1, usecols=(1, 2, 6))
    short = [mark for mark in marks if 0.24 < mark[1] - mark[0] < 1.1]
    assert len(short) == 36
    for start_s, end_s, reference_j in short:
        assert replayed_energy(recording, start_s, end_s, ("buffer",)).energy_j == pytest.approx(reference_j, rel=0.015)


def true_power_w(gpu):
    return gpu.operating.power_w * leakage_factor(gpu._temperature_c)


def loaded(meter, gpu, length_s, midway=lambda: None):
    """The energy measured under a load that starts now, and the truth."""
    truth = []

    def stop():
        midway()
        truth.append(true_power_w(gpu) * length_s)
        gpu.run(None)

    return measure_burst(meter, length_s, lambda: gpu.run(LOAD), stop), truth[0]


def simulated_burst(meter, gpu, length_s, midway=lambda: None):
    meter.sleep(random.Random(meter.clock.now()).uniform(1.5, 1.6))
    return loaded(meter, gpu, length_s, midway)


@pytest.mark.parametrize(("model", "period_s"), [("h100", 0.1), ("v100", 0.02)])
@pytest.mark.parametrize("length_s", [0.005, 0.1, 1.0])
def test_the_period_is_learned_and_bursts_are_bracketed(model, period_s, length_s):
    clock, gpu = simulated(model)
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
    clock, gpu = simulated()
    replacements, source, note = FAULTS[fault]
    for name, replace in replacements.items():
        setattr(gpu, name, replace(gpu))
    energy, truth_j = simulated_burst(Meter([gpu], clock), gpu, 2.0)
    assert energy.source == source and note in " ".join(energy.notes)
    assert abs(energy.energy_j - truth_j) <= energy.uncertainty_j < 0.1 * truth_j


@pytest.mark.parametrize(("value_j", "note"), [(1.0, "was reset"), (1e9, "implausible")])
def test_a_counter_that_jumps_within_the_window_is_set_aside(value_j, note):
    clock, gpu = simulated()
    energy, truth_j = simulated_burst(Meter([gpu], clock), gpu, 2.0, lambda: setattr(gpu, "energy_j", lambda: value_j))
    assert energy.source == "buffer" and note in energy.notes[0]
    assert energy.energy_j == pytest.approx(truth_j, rel=0.01)


def test_with_no_power_reading_the_counter_stands_alone_and_with_nothing_energy_is_null():
    clock, gpu = simulated()
    state = gpu.state
    gpu.drain, gpu.state = list, lambda: state()._replace(power_w=None)
    energy, truth_j = simulated_burst(Meter([gpu], clock), gpu, 5.0)
    assert energy.source == "counter" and abs(energy.energy_j - truth_j) <= energy.uncertainty_j
    gpu.energy_j = lambda: None
    energy, _ = simulated_burst(Meter([gpu], clock), gpu, 1.0)
    assert (energy.energy_j, energy.power_w, energy.source) == (None, None, "none")


def test_a_window_inside_a_steady_load_is_exact_and_reads_the_counter_only_at_its_ends():
    clock, gpu = simulated()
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


@pytest.mark.parametrize("period_s", [0.02, 0.044])
def test_the_error_of_snapshots_is_that_of_summing_a_filtered_step(period_s):
    sums_s = []
    for first_s in np.linspace(0, period_s, 500):
        snapshots = 1 - np.exp(-(first_s + period_s * np.arange(100)) / SENSOR_LAG_S)
        sums_s.append(snapshots.sum() * period_s - (first_s + 100 * period_s))
    assert snapshot_error_s(period_s) == pytest.approx(np.ptp(sums_s) / 2, rel=0.001)


@pytest.mark.parametrize("length_s", [0.25, 0.37, 0.5, 0.64, 1.0])
def test_without_a_buffer_a_short_command_is_exact_wherever_it_falls_between_refreshes(length_s):
    for phase_s in np.arange(0, 0.1, 0.004):
        clock, gpu = simulated()
        gpu.drain = list
        meter = Meter([gpu], clock)
        meter.sleep(phase_s)
        energy, truth_j = loaded(meter, gpu, length_s)
        assert energy.source == "counter_bracket"
        assert energy.energy_j == pytest.approx(truth_j, rel=0.005)


def three_in_a_row(buffered, length_s, pause_s):
    clock, gpu = simulated()
    if not buffered:
        gpu.drain = list
    meter = Meter([gpu], clock)
    meter.sleep(0.3)
    windows = []
    truth_j = 0.0
    for _ in range(3):
        meter.mark()
        start_s = clock.now()
        gpu.run(LOAD)
        meter.sleep(length_s)
        truth_j += true_power_w(gpu) * length_s
        gpu.run(None)
        windows.append((start_s, clock.now()))
        meter.mark()
        meter.close_after(clock.now())
        meter.sleep(meter.pause_between_s + 0.001 if pause_s is None else pause_s)
    finish(meter, windows[-1][1])
    return meter.measure(windows).total, truth_j


@pytest.mark.parametrize("buffered", [True, False])
@pytest.mark.parametrize("pause_s", [0.003, 0.02, 0.06, 0.15, 0.3])
def test_windows_that_follow_each_other_closely_are_not_taken_for_the_level_at_rest(buffered, pause_s):
    for length_s in np.linspace(0.25, 1, 12):
        energy, truth_j = three_in_a_row(buffered, length_s, pause_s)
        assert energy.time_s == pytest.approx(3 * length_s, abs=0.001)
        assert abs(energy.energy_j - truth_j) <= energy.uncertainty_j
        assert energy.energy_j == pytest.approx(truth_j, rel=0.04 if buffered else 0.13)


def test_with_the_pause_that_the_meter_asks_for_repeats_are_exact_without_a_buffer():
    for length_s in np.linspace(0.25, 1, 12):
        energy, truth_j = three_in_a_row(False, length_s, None)
        assert energy.energy_j == pytest.approx(truth_j, rel=0.005)


@pytest.mark.parametrize("buffered", [True, False])
def test_stray_readings_of_15_kw_are_left_out_when_no_counter_contradicts_them(buffered):
    clock, gpu = simulated()
    state, drain = gpu.state, gpu.drain
    chance = random.Random(0)
    gpu.energy_j = lambda: None
    gpu.state = lambda: state()._replace(power_w=15_000.0) if chance.random() < 0.1 else state()
    gpu.drain = lambda: [(t_s, 15_000.0 if chance.random() < 0.1 else w) for t_s, w in drain() if buffered]
    meter = Meter([gpu], clock)
    energy, truth_j = simulated_burst(meter, gpu, 4.0)
    assert abs(energy.energy_j - truth_j) <= energy.uncertainty_j < 0.06 * truth_j
    assert "impossible power readings were left out" in energy.notes
    assert max(sample.power_mw for sample in meter.samples(0, 0, clock.now())) < 700_000


def stalled_run(gpu, begins_s, stall_s):
    """Two seconds of work, in which one call to the driver takes `stall_s`. Returns the measurement and the truth."""
    meter = Meter([gpu], gpu._clock)
    clock = meter.clock
    meter.sleep(1)
    meter.mark()
    start_s = clock.now()
    end_s = start_s + 2
    gpu.run(LOAD)
    truth_j = true_power_w(gpu) * 2
    meter.sleep(begins_s)

    def stall():
        meter.tick = lambda: None
        clock.wait(end_s - clock.now())
        gpu.run(None)
        clock.wait(start_s + begins_s + stall_s - clock.now())

    meter.tick = stall
    meter.sleep(0)
    finish(meter, end_s)
    return meter.measure([(start_s, end_s)]), truth_j


@pytest.mark.parametrize("stall_s", [2.0, 6.0])
@pytest.mark.parametrize("begins_s", [0.3, 1.0, 1.7, 1.95])
@pytest.mark.parametrize("lacks", ["nothing", "buffer", "counter"])
def test_a_stall_over_the_end_is_flagged_and_the_energy_stays_within_its_uncertainty(lacks, begins_s, stall_s):
    _, gpu = simulated()
    if lacks == "buffer":
        gpu.drain = list
    if lacks == "counter":
        gpu.energy_j = lambda: None
    found, truth_j = stalled_run(gpu, begins_s, stall_s)
    assert found.has_gap and found.gap_s == pytest.approx(stall_s, abs=0.1)
    assert "stood still" in found.notes[-1]
    assert abs(found.total.energy_j - truth_j) <= found.total.uncertainty_j
    if lacks != "counter":
        assert found.total.energy_j == pytest.approx(truth_j, rel=0.02)


def test_a_pause_between_windows_is_no_gap_but_one_that_holds_up_a_marker_is():
    clock, gpu = simulated()
    meter = Meter([gpu], clock)
    meter.sleep(1)
    clock.wait(3)
    meter.mark()
    start_s = clock.now()
    meter.sleep(2)
    assert meter.measure([(start_s, clock.now())]).gap_s == 0

    meter.tick = lambda: clock.wait(2)
    meter.sleep(0)
    meter.tick = lambda: None
    marker_read_s = clock.now() + 0.001
    meter.sleep(2)
    assert meter.measure([(marker_read_s, clock.now())]).has_gap
    meter.sleep(300)
    assert not meter.measure([(marker_read_s, clock.now())]).has_gap


def test_a_refresh_that_is_seen_late_does_not_skew_the_period():
    seen_s = np.array([0, 0.11, 0.2, 0.3, 0.4, 0.5, 0.6])
    gpu = RecordedGpu([(t_s, 120, 1000 + 12 * step, 0) for step, t_s in enumerate(seen_s)], from_s=0.05)
    assert Meter([gpu], gpu.clock).samplers[0].sensor.counter_period_s == 0.1


def stall_once(gpu, at_s, stall_s):
    """The machine stands still just before the first read of the counter after a time."""
    read, clock = gpu.energy_j, gpu._clock

    def late():
        if clock.now() >= at_s:
            gpu.energy_j = read
            clock.wait(stall_s)
        return read()

    gpu.energy_j = late


@pytest.mark.parametrize("stall_s", [0.04, 0.09, 0.16, 0.33, 3.0])
@pytest.mark.parametrize(("model", "period_s"), [("h100", 0.1), ("v100", 0.02)])
def test_a_stall_while_the_sensor_is_learned_spoils_no_later_window(model, period_s, stall_s):
    for after_s in np.arange(0.005, 0.55, 0.031):
        clock, gpu = simulated(model)
        gpu.drain = list
        stall_once(gpu, clock.now() + after_s, stall_s)
        meter = Meter([gpu], clock)
        gpu.__dict__.pop("energy_j")
        assert meter.samplers[0].sensor.counter_period_s == period_s
        energy, truth_j = simulated_burst(meter, gpu, 0.35)
        assert energy.source == "counter_bracket"
        assert abs(energy.energy_j - truth_j) <= energy.uncertainty_j < 0.05 * truth_j


def test_a_stall_while_the_phase_is_learned_again_does_not_blur_it():
    for after_s in np.arange(0, 0.12, 0.004):
        clock, gpu = simulated()
        meter = Meter([gpu], clock)
        meter.sleep(61)
        meter.mark()
        stall_once(gpu, clock.now() + after_s, 0.04)
        meter.sleep(0.3)
        assert meter.samplers[0].trace.edge.error_s < 0.008


@pytest.mark.parametrize("read_s", [0.004, 0.017, 0.025])
def test_a_slow_driver_is_watched_until_its_period_is_sure(read_s):
    for phase_s in np.arange(0, 0.1, 0.007):
        clock, gpu = simulated()
        clock.wait(phase_s)
        chance = random.Random(phase_s)
        gpu.energy_j = lambda c=clock, r=chance, read=gpu.energy_j: c.wait(r.uniform(0.5, 1.5) * read_s) or read()
        assert Meter([gpu], clock).samplers[0].sensor.counter_period_s == 0.1


@pytest.mark.parametrize("has_counter", [True, False])
def test_polls_that_miss_most_of_a_refresh_are_within_their_uncertainty_and_no_disagreement(has_counter):
    for length_s in (0.22, 0.29, 0.35, 0.41, 0.48):
        for phase_s in np.arange(0, 0.1, 0.009):
            clock, gpu = simulated()
            gpu.drain = list
            if not has_counter:
                gpu.energy_j = lambda: None
            meter = Meter([gpu], clock)
            meter.sleep(0.5 + phase_s)
            energy, truth_j = loaded(meter, gpu, length_s)
            assert abs(energy.energy_j - truth_j) <= energy.uncertainty_j and not energy.disagreement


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
        ringing.add_state(GpuState(moment_s, 700, 1700, 2619, 60, 100, 4))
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

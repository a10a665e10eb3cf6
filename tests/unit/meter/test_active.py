"""The active window, on recordings of an H100 and an A100 and on made-up patterns of work."""

import csv

import numpy as np
import pytest

from orchestrator.meter.meter import Meter
from tests.unit.meter.cards import LOAD, RECORDINGS, RecordedGpu, finish, read_h100, simulated, sleep_until

JOBS = {
    # Each opens a context, loads its weights, waits 2 s, warms up with a few launches, takes its steps, and exits.
    "ResNet-50 training": {"command": (104.3, 115.278), "steps": (110.277, 112.784)},
    "GPT-2 decoding, 10 W above the context's draw": {"command": (133.3, 141.561), "steps": (137.832, 140.408)},
}


def replayed(polled, buffered, command, without=()):
    start_s, end_s = command
    gpu = RecordedGpu(polled, buffered, start_s - 0.6, without)
    meter = Meter([gpu], gpu.clock)
    sleep_until(meter, start_s)
    meter.mark()
    sleep_until(meter, end_s)
    finish(meter, end_s)
    return meter.active_window(start_s, end_s)


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize(
    ("without", "warm_up_s"), [((), 0.3), (("buffer",), 0.3), (("utilisation",), 0.8), (("buffer", "utilisation"), 0.3)]
)
def test_real_jobs_are_active_for_their_steps_and_not_for_loading_or_exiting(job, without, warm_up_s):
    recording = read_h100(RECORDINGS / "jobs-polled.csv", RECORDINGS / "jobs-buffered.csv")
    start_s, end_s = replayed(*recording, JOBS[job]["command"], without)
    first_step_s, last_step_s = JOBS[job]["steps"]
    assert first_step_s - warm_up_s < start_s < first_step_s + 0.1
    assert end_s == pytest.approx(last_step_s, abs=0.12)


def test_a_context_alone_is_not_work():
    recording = read_h100(RECORDINGS / "jobs-polled.csv", RECORDINGS / "jobs-buffered.csv")
    assert replayed(*recording, (106.9, 108.9)) is None


def test_the_h100s_long_bursts_are_found_to_a_few_samples(recordings):
    recording = read_h100(recordings / "h100" / "polled.csv", recordings / "h100" / "buffered.csv")
    with (recordings / "h100" / "marks.csv").open() as file:
        bursts = [(float(row["start_s"]), float(row["end_s"])) for row in csv.DictReader(file)]
    for start_s, end_s in bursts[:5]:
        assert replayed(*recording, (start_s - 2, end_s + 2)) == pytest.approx((start_s, end_s), abs=0.05)


@pytest.mark.parametrize("without", [(), ("utilisation",)])
def test_the_a100s_programs_are_active_while_their_engines_are(recordings, without):
    engine, busy_pct, power_w, energy_mj = 0, 10, 14, 15
    paths = sorted((recordings / "logs" / "a100-study").iterdir())
    assert len(paths) == 20
    for path in paths:
        rows = [line.split()[2:] for line in path.read_text().splitlines() if line.split()[:1] == ["GPU"]]
        table = np.array([row for row in rows if "N/A" not in row], dtype=float)
        t_s = 1 + 0.02 * np.arange(len(table))
        polled = np.column_stack((t_s, table[:, power_w], table[:, energy_mj] / 1000, table[:, busy_pct]))
        working_s = t_s[table[:, engine] > 0.3]
        assert replayed(polled, (), (t_s[0], t_s[-1]), without) == pytest.approx(working_s[[0, -1]], abs=0.3)


def made_up(work, lag_s=0.2):
    """A card that does `work`: (start, end, percent) each. Its utilisation is a mean over `lag_s`, that often."""
    t_s = np.arange(0, 30, 0.02)
    share = sum(((t_s > start_s) & (t_s <= end_s)) * percent / 100 for start_s, end_s, percent in work)
    each = round(lag_s / 0.02)
    means = share.reshape(-1, each).mean(axis=1)
    busy_pct = np.repeat([0, *np.ceil(100 * means[:-1])], each)
    power_w = 120 + 500 * share
    return np.column_stack((t_s, power_w, np.cumsum(power_w) * 0.02, busy_pct)), np.column_stack((t_s, power_w))


PATTERNS = {
    "equal bursts with long pauses all count": ([(t_s, t_s + 0.1, 100) for t_s in range(4, 25, 4)], (4, 24.1)),
    "loading and saving do not": ([(4, 4.2, 40), (10, 15, 100), (20, 20.2, 60)], (10, 15)),
    "a light phase after a heavy one does": ([(5, 8, 100), (8, 20, 8)], (5, 20)),
    "a pause between epochs stays inside": ([(5, 9, 100), (14, 18, 100)], (5, 18)),
    "work up to both ends is the whole command": ([(0, 30, 100)], (3, 27)),
    "the previous command's last work does not count": ([(0, 2.95, 100), (6, 7, 100)], (6, 7)),
}


@pytest.mark.parametrize("lag_s", [0.2, 1.0])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_patterns_of_work_with_prompt_and_with_slow_utilisation(pattern, lag_s):
    work, expected = PATTERNS[pattern]
    assert replayed(*made_up(work, lag_s), (3, 27), ("counter",)) == pytest.approx(expected, abs=0.1)


def test_several_gpus_are_active_from_the_first_ones_start_to_the_last_ones_end():
    clock, first = simulated()
    second = type(first)("h100", 1, clock, seed=1)
    meter = Meter([first, second], clock)
    start_s = clock.now()
    for gpu, load in ((first, LOAD), (second, LOAD), (first, None), (second, None)):
        meter.sleep(1)
        gpu.run(load)
    meter.sleep(1)
    finish(meter, start_s + 5)
    assert meter.active_window(start_s, start_s + 5) == pytest.approx((start_s + 1, start_s + 4), abs=0.05)

import pytest

from orchestrator.answers.bound import Bound, bottleneck
from orchestrator.clock import VirtualClock
from orchestrator.gpu.device import Activity, GpuState
from orchestrator.meter.activity import ActivityLog, Signal, activity_from_json, activity_to_json

TRAINING = Activity(graphics_pct=98.5, sm_pct=91.9, tensor_pct=13.4, dram_pct=52.3, fp32_pct=1.8)
IDLE = Activity(graphics_pct=0.0, sm_pct=0.0, tensor_pct=0.0, dram_pct=0.001, fp32_pct=0.0)


class CountingGpu:
    failure = None

    def __init__(self, activity):
        self.activity, self.reads = activity, 0

    def open_counters(self):
        return self

    def read(self):
        self.reads += 1
        return self.activity if self.reads > 1 else None

    def state(self):
        return GpuState(0.0, 500.0, 1500, None, None, None, None)

    def close(self):
        pass


def watched(log, clock, time_s):
    start_s = clock.now()
    log.mark()
    while clock.now() < start_s + time_s:
        clock.wait(0.125)
        log.poll()
    log.mark()
    return start_s, clock.now()


def test_a_window_gets_the_mean_of_its_own_time_over_all_gpus():
    clock, gpus = VirtualClock(), [CountingGpu(IDLE), CountingGpu(IDLE)]
    log = ActivityLog(gpus, clock)
    idle = watched(log, clock, 4)
    gpus[0].activity, gpus[1].activity = TRAINING, TRAINING._replace(dram_pct=47.7, fp32_pct=None)
    busy = watched(log, clock, 4)
    assert log.mean([busy]) == pytest.approx(TRAINING._replace(dram_pct=50.0))
    assert (log.best_signal(idle), log.best_signal(busy)) == (None, Signal.DRAM)
    assert log.work(Signal.DRAM, busy) == pytest.approx(2.0)
    assert log.work(Signal.CYCLES, busy) == pytest.approx(0.919 * 1.5 * 4)
    assert gpus[0].reads == 7


def test_no_mean_is_given_for_a_burst_between_readings_or_while_counters_fail():
    clock, gpu = VirtualClock(), CountingGpu(TRAINING)
    log = ActivityLog([gpu], clock)
    watched(log, clock, 3)
    assert log.mean([(0.5, 0.6)]) is None
    gpu.activity = None
    assert log.mean([watched(log, clock, 3)]) is None


def test_one_card_without_counters_leaves_the_group_without():
    clock, gpu = VirtualClock(), CountingGpu(TRAINING)
    log = ActivityLog([gpu, object()], clock)
    assert log.mean([watched(log, clock, 3)]) is None
    assert (log.available, gpu.reads) == (False, 0)


def test_stored_figures_leave_out_what_is_missing():
    assert "fp64_pct" not in activity_to_json(TRAINING)
    assert activity_from_json(activity_to_json(TRAINING) | {"newer_pct": 1.0}) == TRAINING


@pytest.mark.parametrize(
    ("activity", "bound"),
    [  # means of an H100's recording
        (Activity(99.2, 95.7, tensor_pct=92.9, dram_pct=23.9), Bound.COMPUTE),  # a matrix product
        (Activity(99.2, 98.7, tensor_pct=0.0, dram_pct=89.7, fp32_pct=1.1), Bound.MEMORY),  # a vector sum
        (Activity(34.4, 20.8, tensor_pct=2.1, dram_pct=9.2), Bound.HOST),  # decoding
        (TRAINING, Bound.MIXED),
        (Activity(99.0, 90.0, dram_pct=20.0), None),
        (Activity(), None),
    ],
)
def test_what_bounds_a_job(activity, bound):
    found = bottleneck(activity)
    assert (found and found.bound) == bound

from itertools import pairwise

import pytest

from orchestrator.gpu.simulated.cards import Load
from orchestrator.records import Setting
from orchestrator.tuning.controller import Tuner
from orchestrator.tuning.phases import Detector
from orchestrator.tuning.records import Options
from tests.support.paced import AS_FOUND, COMPUTE, IDLE, MEMORY, Job, Stage, modelled


def changes(job, setting_at=lambda time_s: AS_FOUND):
    """When the detector's answer changed, and to what. Every observation must be placed once, in order."""
    detector, answers, given, placed = Detector(), [(0.0, None)], [], []
    while not job.finished:
        given.append(job.advance(setting_at(job.time_s)))
        placed += [one.seen for one in detector.place(given[-1])]
        answers.append((job.time_s, detector.current))
    assert placed + detector.held_back == given
    return [now for before, now in pairwise(answers) if now[1] != before[1]]


@pytest.mark.parametrize("has_counters", [True, False])
@pytest.mark.parametrize("period_s", [0.25, 0.5])
def test_each_change_is_found_within_three_seconds_and_a_phase_is_known_again(period_s, has_counters):
    stages = [Stage(work, 10) for work in (COMPUTE, MEMORY, IDLE, COMPUTE, MEMORY)]
    found = changes(Job(stages, period_s=period_s, drift=0, has_counters=has_counters))
    assert [phase for _, phase in found] == [1, 2, 0, 1, 2]
    assert all(0 < at_s - 10 * index <= 3 for index, (at_s, _) in enumerate(found))


@pytest.mark.parametrize("work", [COMPUTE, MEMORY], ids=["compute", "memory"])
def test_a_change_of_clock_is_no_change_of_phase(work):
    assert len(changes(Job([Stage(work, 40)]), lambda time_s: Setting(900 if time_s % 8 > 4 else 1980))) == 1


def test_a_pause_on_the_host_is_no_change_of_phase():
    waiting = modelled("h100", Load(1.0, 0.3, 0.5, 0.55), pipes=(9.6, 8.9, 1.4))
    stages = [Stage(COMPUTE, 6), Stage(waiting, 6), Stage(COMPUTE, 3), Stage(IDLE, 1.4), Stage(COMPUTE, 3)]
    assert len(changes(Job(stages))) == 1


@pytest.mark.parametrize("work_s", [10 + tenths / 10 for tenths in range(8)])
def test_idle_is_found_as_soon_wherever_it_begins_in_an_observation(work_s):
    job, tuner = Job([Stage(COMPUTE, work_s), Stage(IDLE, 5)], drift=0), Tuner(Options())
    while tuner.observe(job.advance(AS_FOUND)).phase != 0:
        job.period_s = tuner.period_s
    assert 1.9 < job.time_s - work_s < 2.6


def test_work_that_alternates_within_a_second_is_one_phase():
    assert len(changes(Job([Stage(COMPUTE, 0.4), Stage(MEMORY, 0.3)] * 80))) == 1

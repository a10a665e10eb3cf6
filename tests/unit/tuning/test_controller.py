import json
import math
import pickle
import random
from statistics import fmean

import pytest

from orchestrator.errors import InputError
from orchestrator.gpu.device import Activity
from orchestrator.gpu.simulated.cards import CARDS, Load
from orchestrator.meter.activity import Signal
from orchestrator.records import Setting
from orchestrator.spec.model import Goal
from orchestrator.tuning import phases
from orchestrator.tuning.controller import Tuner
from orchestrator.tuning.records import Options, TunerState
from tests.support.paced import AS_FOUND, COMPUTE, IDLE, MEMORY, Job, Stage, at_fixed, best_fixed_pct, modelled

CLOCKS = CARDS["h100"].graphics_mhz
CAPS = range(200, 701, 10)


def tuner_for(clocks=CLOCKS, caps=CAPS, memory=None, **goal):
    return Tuner(Options(clocks, caps, Goal(**goal)), memory)


def run_altered(job, tuner, alter):
    """The decisions made when each observation is changed before the tuner sees it."""
    decisions = []
    job.run(lambda seen: decisions.append(tuner.observe(alter(seen))) or decisions[-1].setting)
    return decisions


def best_clock_pct(stages, limit_pct):
    return best_fixed_pct(stages, map(Setting, CLOCKS), limit_pct)


def assert_honest(tuner, job):
    """Twice the 95% interval, so that no seed fails by chance."""
    outcome = tuner.outcome()
    assert abs(outcome.slowdown_pct - job.slowdown_pct) <= outcome.slowdown_ci_pct[1] - outcome.slowdown_ci_pct[0]
    low, high = outcome.energy_saving_ci_pct
    assert abs(outcome.energy_saving_pct - job.saving_pct) <= high - low


@pytest.mark.parametrize("work", [COMPUTE, MEMORY], ids=["compute", "memory"])
@pytest.mark.parametrize(("step_s", "signal"), [(None, Signal.DRAM), (0.3, Signal.WORK)])
def test_two_minutes_get_most_of_the_best_saving(work, step_s, signal):
    tuner = tuner_for(max_slowdown="10%")
    job = Job([Stage(work, 120)], step_s=step_s).tuned_by(tuner)
    assert job.slowdown_pct <= 10.5
    assert job.saving_pct >= 0.7 * best_clock_pct(job.stages, 10)
    assert tuner.outcome().signal is signal
    assert_honest(tuner, job)


@pytest.mark.parametrize("clocks", [CLOCKS, ()], ids=["clocks", "caps"])
@pytest.mark.parametrize("limit_pct", [1, 5, 20])
def test_the_limit_holds_whenever_the_job_might_end(clocks, limit_pct):
    tuner, job = tuner_for(clocks, max_slowdown=f"{limit_pct}%"), Job([Stage(COMPUTE, 200)], seed=limit_pct)
    slowdowns = []
    run_altered(job, tuner, lambda seen: slowdowns.append(job.slowdown_pct) or seen)
    assert max(slowdowns) <= limit_pct + 1.5
    assert job.saving_pct > 0


def test_intervals_cover_the_truth_and_are_not_idly_wide():
    errors = []
    for seed in range(40):
        tuner = tuner_for()
        job = Job([Stage(COMPUTE, 100)], seed, drift=0.02, drift_s=10).tuned_by(tuner)
        outcome = tuner.outcome()
        low, high = outcome.slowdown_ci_pct
        errors.append(abs((low + high) / 2 - job.slowdown_pct) / ((high - low) / 2))
    assert sum(error <= 1 for error in errors) >= 36
    assert sum(error > 0.4 for error in errors) >= 8


def test_the_baseline_is_seldom_visited_where_the_last_of_the_limit_buys_little():
    def baseline_share(work, seed):
        tuner = tuner_for(max_slowdown="5%")
        job = Job([Stage(work, 1800)], seed, scatter=0.04).tuned_by(tuner)
        assert job.slowdown_pct <= 5.5
        return tuner.outcome().baseline_s / job.time_s

    hardly_slowed = modelled("h100", Load(1.0, 2.0, 0.04, 0.7), (10, 0, 10))
    assert fmean(baseline_share(hardly_slowed, seed) for seed in range(4)) < 0.75 * baseline_share(COMPUTE, 0)


def work_of(load, pipes=(10, 40, 5)):
    """With arithmetic for the share of its time that computes."""
    share = load.compute_s / CARDS["h100"].operate(load, 1980, 2619, 700).time_s
    return modelled("h100", load, tuple(share * pct for pct in pipes))


def ramp(length_s):
    """From bound by memory to bound by compute, too slowly to look like another phase."""
    return [Stage(work_of(Load(0.6 + step / 250, 1 - step / 1400, 0.02, 0.3)), length_s / 100) for step in range(100)]


def test_work_that_grows_dearer_is_not_undercharged():
    def undercharge_pct(seed):
        tuner = tuner_for(max_slowdown="2%")
        return Job(ramp(1800), seed).tuned_by(tuner).slowdown_pct - tuner.outcome().slowdown_pct

    assert fmean(map(undercharge_pct, range(4))) < 0.25


def trials():
    """More kinds of work than are remembered. The hungrier ones meet the card's own limit."""
    rng, stages = random.Random(1), []
    for _ in range(40):
        load = Load(rng.uniform(0.3, 2.5), 1, rng.choice([0.02, 0.1, 0.5]), rng.uniform(0.35, 0.8))
        pipes = (rng.uniform(3, 20), rng.uniform(5, 60), rng.uniform(2, 20))
        stages += [Stage(IDLE, 3), Stage(work_of(load, pipes), rng.uniform(22.5, 67.5))]
    return stages


@pytest.mark.parametrize(("stages", "seeds"), [(ramp(600), 6), (trials(), 1)], ids=["ramp", "trials"])
def test_the_one_setting_for_a_job_keeps_the_limit_on_its_earlier_work_too(stages, seeds):
    for seed in range(seeds):
        tuner = tuner_for(max_slowdown="5%")
        Job(stages, seed).tuned_by(tuner)
        assert at_fixed(stages, tuner.outcome().setting)[0] <= 5.5


def test_a_setting_whose_gain_is_in_doubt_is_tried_and_not_kept():
    stages = [Stage(work_of(Load(1, 0.4, 0.02, 0.45)), 900)]
    jobs = [Job(stages, seed).tuned_by(tuner_for(minimize="edp", max_slowdown="20%")) for seed in range(6)]
    assert fmean(job.slowdown_pct for job in jobs) < 3


def test_counters_that_have_frozen_are_not_used():
    tuner, job, frozen = tuner_for(max_slowdown="5%"), Job([Stage(COMPUTE, 300)]), COMPUTE(AS_FOUND).counters
    run_altered(job, tuner, lambda seen: seen._replace(counters=frozen))
    assert tuner.outcome().signal is None and job.slowdown_pct <= 5.5 and not tuner.outcome().notes


def test_memory_traffic_is_preferred_to_a_count_that_breaks_off():
    tuner, job = tuner_for(), Job([Stage(MEMORY, 120)], step_s=0.1)
    run_altered(job, tuner, lambda seen: seen._replace(work=None) if seen.end_s % 10 > 9.2 else seen)
    assert tuner.outcome().signal is Signal.DRAM


def test_a_steady_drift_is_not_taken_for_a_slowdown():
    class Fading(Job):
        def disturbance(self, duration_s):
            speed = math.exp(-self.time_s / 500)
            return speed, 1.0, speed

    tuner = tuner_for()
    job = Fading([Stage(COMPUTE, 200)]).tuned_by(tuner)
    assert tuner.outcome().slowdown_pct == pytest.approx(job.slowdown_pct, abs=0.15)


def test_rare_stalls_do_not_swamp_the_comparisons():
    tuner = tuner_for()
    job = Job([Stage(COMPUTE, 11.3), Stage(IDLE, 1.1)] * 40).tuned_by(tuner)
    low, high = tuner.outcome().slowdown_ci_pct
    assert high - low < 2.5
    assert_honest(tuner, job)


def test_one_unlucky_comparison_does_not_end_the_tuning():
    def misleading(seen):
        if seen.end_s > 10 or seen.setting.untouched:
            return seen
        counters = seen.counters._replace(dram_pct=0.88 * seen.counters.dram_pct)
        return seen._replace(counters=counters, energy_j=1.15 * seen.energy_j)

    job = Job([Stage(COMPUTE, 600)], scatter=0.002, drift=0)
    run_altered(job, tuner_for(), misleading)
    assert job.saving_pct > 0.8 * best_clock_pct(job.stages, 5) and job.slowdown_pct < 5.5


def test_each_phase_keeps_its_own_setting_and_idle_has_none():
    tuner = tuner_for()
    job = Job([Stage(COMPUTE, 60), Stage(MEMORY, 40), Stage(IDLE, 6)] * 6)
    decisions = run_altered(job, tuner, lambda seen: seen)
    compute, memory = tuner.outcome().phases
    assert memory.setting.graphics_mhz < 1400 < compute.setting.graphics_mhz
    assert {decision.setting for decision in decisions if decision.state is TunerState.IDLE} == {AS_FOUND}
    assert job.slowdown_pct <= 5.5
    assert job.saving_pct > best_clock_pct(job.stages, 5)
    assert_honest(tuner, job)


def test_a_change_that_looks_like_no_new_phase_ends_the_hold(monkeypatch):
    monkeypatch.setattr(phases, "TOLERANCE", (9.0, 9.0))
    tuner = tuner_for()
    job = Job([Stage(MEMORY, 400), Stage(COMPUTE, 60)], step_s=0.2).tuned_by(tuner)
    assert len(tuner.outcome().phases) == 1
    assert job.slowdown_pct <= 6


def test_it_steps_down_from_the_clock_that_the_cards_limit_allows():
    hot = modelled("h100", Load(1.0, 0.3, 0.01, 1.5))
    job = Job([Stage(hot, 60)]).tuned_by(tuner_for())
    assert max(setting.graphics_mhz or 0 for setting in job.settings) < hot(AS_FOUND).clock_mhz < 1700


def test_goals_choose_different_depths():
    clocks = {}
    for goal in ("ed2p", "energy", "power"):
        tuner = tuner_for(minimize=goal, max_slowdown="30%")
        Job([Stage(MEMORY, 400)], scatter=0.005, drift=0.001).tuned_by(tuner)
        clocks[goal] = tuner.outcome().phases[0].setting.graphics_mhz
    assert clocks["power"] < clocks["energy"] < clocks["ed2p"]


@pytest.mark.parametrize("goal", [{"minimize": "time"}, {"maximize": "units_per_s"}, {"max_slowdown": "0%"}])
def test_a_goal_of_speed_costs_no_time(goal):
    assert Job([Stage(COMPUTE, 60)]).tuned_by(tuner_for(**goal)).settings == [AS_FOUND]


def test_a_goal_that_cannot_be_followed_is_refused_with_those_that_can():
    with pytest.raises(InputError, match="maximize 'accuracy'.*energy"):
        tuner_for(maximize="accuracy")


def test_a_ceiling_is_a_cap_in_every_setting_and_the_account_says_so():
    tuner = tuner_for(max_power="405W")
    job = Job([Stage(IDLE, 3), Stage(COMPUTE, 60)]).tuned_by(tuner)
    assert {setting.power_limit_w for setting in job.settings[1:]} == {400}
    assert any(setting.graphics_mhz for setting in job.settings)
    assert "baseline is" in tuner.outcome().notes[-1]


@pytest.mark.parametrize(("caps", "ceiling_w"), [((), 400), (CAPS, 190)], ids=["no caps", "below the least cap"])
def test_the_clock_keeps_a_ceiling_that_no_cap_can(caps, ceiling_w):
    job = Job([Stage(COMPUTE, 40)]).tuned_by(tuner_for(caps=caps, max_power=f"{ceiling_w}W"))
    assert 0.8 * ceiling_w < COMPUTE(job.settings[-1]).power_w <= 1.03 * ceiling_w


def test_a_ceiling_that_nothing_keeps_is_admitted():
    tuner = tuner_for(max_power="50W")
    Job([Stage(COMPUTE, 20)]).tuned_by(tuner)
    assert any("nothing that could be set kept" in note for note in tuner.outcome().notes)


@pytest.mark.parametrize("length_s", [60, 300, 500])
def test_a_requirement_limits_the_depth(length_s):
    tuner, job = tuner_for(require=["p99_ms < 130"]), Job([Stage(MEMORY, length_s)])
    run_altered(job, tuner, lambda seen: seen._replace(metrics={"p99_ms": 100 * 1980 / seen.achieved_mhz}))
    assert 1980 / 1.3 < tuner.outcome().setting.graphics_mhz < 1800


def test_a_requirement_that_cannot_be_judged_changes_nothing():
    tuner = tuner_for(require=["p99_ms < 130"])
    assert Job([Stage(MEMORY, 20)]).tuned_by(tuner).settings == [AS_FOUND]
    assert "p99_ms < 130" in tuner.outcome().notes[0]


@pytest.mark.parametrize("missing", ["energy_j", "achieved_mhz"])
def test_without_power_or_a_clock_it_says_so_and_changes_nothing(missing):
    tuner, job = tuner_for(), Job([Stage(COMPUTE, 20)])
    last = run_altered(job, tuner, lambda seen: seen._replace(**{missing: None, "last_mhz": None}))[-1]
    assert job.settings == [AS_FOUND]
    assert last.state is TunerState.REFUSED
    assert "no power or no clock" in tuner.outcome().notes[0]
    assert (tuner.outcome().energy_saving_pct, tuner.outcome().tuned) == (None, False)


def test_when_the_count_stops_the_counters_take_over():
    job = Job([Stage(COMPUTE, 30), Stage(COMPUTE, 60, counted=False)], step_s=0.3)
    signals = [decision.signal for decision in run_altered(job, tuner_for(), lambda seen: seen)]
    assert (signals[40], signals[-1]) == (Signal.WORK, Signal.DRAM)


def test_progress_once_a_minute_is_enough():
    tuner = tuner_for()
    job = Job([Stage(COMPUTE, 2400)], period_s=1, step_s=60, drift=0.003)
    run_altered(job, tuner, lambda seen: seen._replace(counters=Activity(), memory_util_pct=None))
    assert job.slowdown_pct <= 5.5
    assert job.saving_pct > 0.6 * best_clock_pct(job.stages, 5)
    assert_honest(tuner, job)


@pytest.mark.parametrize("refused", [True, False], ids=["refused", "ignored"])
def test_a_clock_that_does_not_take_gives_way_to_the_cap(refused):
    tuner, job, asked = tuner_for(), Job([Stage(COMPUTE, 60)]), AS_FOUND
    while not job.finished:
        seen = job.advance(asked._replace(graphics_mhz=None))
        asked = tuner.observe(seen if refused else seen._replace(setting=asked)).setting
    assert tuner.outcome().setting.power_limit_w < 700
    assert tuner.outcome().notes == ("The clock did not take.",)


def test_when_nothing_takes_it_stops_asking():
    tuner, job = tuner_for(), Job([Stage(COMPUTE, 40)])
    while not job.finished:
        decision = tuner.observe(job.advance(AS_FOUND))
    assert (decision.setting, decision.state) == (AS_FOUND, TunerState.REFUSED)


def test_after_the_lease_it_only_watches_and_keeps_its_account():
    tuner, job, setting = tuner_for(), Job([Stage(MEMORY, 100)]), AS_FOUND
    while job.time_s < 50:
        setting = tuner.observe(job.advance(setting)).setting
    saved_j, changes = tuner.outcome().saved_j, len(job.settings)
    job.run(lambda seen: tuner.observe(seen, may_set=False).setting)
    assert job.settings[changes:] in ([], [AS_FOUND])
    assert tuner.outcome().saved_j == pytest.approx(saved_j, rel=0.02)
    assert tuner.outcome().notes == ()
    assert tuner.memory()["phases"]


def test_the_next_job_starts_from_the_stored_tuning():
    first = tuner_for()
    Job([Stage(MEMORY, 200)]).tuned_by(first)
    stored = json.loads(json.dumps(first.memory()))
    cold, warm = (Job([Stage(MEMORY, 40)], seed=1).tuned_by(tuner_for(memory=memory)) for memory in (None, stored))
    assert warm.saving_pct > cold.saving_pct + 2
    assert warm.slowdown_pct <= 5.5
    other, fresh = (Job([Stage(COMPUTE, 40)]).tuned_by(tuner_for(memory=memory)) for memory in (stored, None))
    assert other.settings == fresh.settings


@pytest.mark.parametrize("stored", [[], "text", {"phases": 3}, {"phases": [{"value": math.nan}]}])
def test_an_unreadable_tuning_is_a_cold_start(stored):
    warm, cold = (Job([Stage(MEMORY, 15)]).tuned_by(tuner_for(memory=memory)) for memory in (stored, None))
    assert warm.settings == cold.settings


def test_bad_readings_leave_every_figure_finite():
    tuner, job = tuner_for(), Job([Stage(COMPUTE, 200)], step_s=0.3)

    def spoil(seen):
        name = job.random.choice(["energy_j", "achieved_mhz", "work", "gpu_util_pct", "counters"])
        bad = job.random.choice([None, math.nan, math.inf, -1.0])
        if job.random.random() < 0.1:
            return seen._replace(**{name: Activity(*[bad] * 9) if name == "counters" else bad})
        return seen

    run_altered(job, tuner, spoil)
    outcome = tuner.outcome()
    assert all(map(math.isfinite, (*outcome.slowdown_ci_pct, *outcome.energy_saving_ci_pct)))
    assert job.slowdown_pct <= 5.5
    assert_honest(tuner, job)


def test_a_dry_run_shows_the_pace_and_sets_nothing():
    tuner = Tuner(Options())
    job = Job([Stage(COMPUTE, 20)]).tuned_by(tuner)
    assert job.settings == [AS_FOUND]
    assert tuner.outcome().signal is Signal.DRAM
    assert tuner.timeline()[-2].relative_pace == pytest.approx(1, abs=0.06)


def test_its_state_stops_growing(monkeypatch):
    monkeypatch.setattr(phases, "MOST_PHASES", 3)
    kinds = [modelled("h100", Load(1.0, 0.5, 0.03, 0.4), (2.0**power, 0, 0)) for power in range(2, 7)]
    sizes = []
    for rounds in (2, 8):
        tuner = Tuner(Options(CLOCKS, CAPS, most_spans=20))
        job = Job([Stage(kind, 15) for kind in kinds] * rounds).tuned_by(tuner)
        sizes.append(len(pickle.dumps(tuner)))
    assert sizes[1] < 1.1 * sizes[0]
    spans = tuner.timeline()
    assert (spans[0].start_s, spans[-1].end_s) == (0, pytest.approx(job.time_s))
    assert_honest(tuner, job)

"""The limit on jobs that mislead the tuner, and what is said of it."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from orchestrator.gpu.device import Activity, GpuState
from orchestrator.gpu.simulated.cards import CARDS, Load
from orchestrator.meter.activity import Signal
from orchestrator.records import Setting
from orchestrator.spec.model import Goal
from orchestrator.tuning.card import working_clocks_mhz
from orchestrator.tuning.commentary import Commentary
from orchestrator.tuning.controller import Tuner
from orchestrator.tuning.host import Ranks as Found
from orchestrator.tuning.host import may_serve, ranks_in
from orchestrator.tuning.records import HostActivity, JobKind, Observation, Options, Peers
from orchestrator.tuning.signals import SignalVerdict, Trust
from orchestrator.tuning.stored import Tuning
from orchestrator.tuning.text import limit_sentence
from orchestrator.tuning.traits import Traits
from orchestrator.tuning.tunings import StoredTuning
from orchestrator.tuning.veto import Settling
from tests.support.paced import (
    AS_FOUND,
    COMPUTE,
    IDLE,
    MEMORY,
    Job,
    Ranks,
    Server,
    Stage,
    arrivals,
    at_fixed,
    best_fixed_pct,
    modelled,
)

CLOCKS = CARDS["h100"].graphics_mhz
MIXED = modelled("h100", Load(1.0, 1.1, 0.0, 0.5))
ON_THE_GPU = modelled("h100", Load(1.0, 0.3, 0.0, 0.55))


def tuner_for(**options):
    return Tuner(Options(**{"clocks_mhz": CLOCKS, "caps_w": range(200, 701, 10)} | options))


def assert_kept_and_truly_told(tuner, slowdown_pct):
    outcome = tuner.outcome()
    assert slowdown_pct <= 5.5
    assert outcome.slowdown_ci_pct[0] - 0.2 <= slowdown_pct <= outcome.slowdown_ci_pct[1] + 0.2
    assert outcome.limit_kept is not False


def with_counters(seen, **changes):
    return seen._replace(counters=seen.counters._replace(**changes))


def alone(seen):
    return seen._replace(counters=Activity(*seen.counters[:3]))


def flat_traffic(seen, pace):
    return with_counters(seen, dram_pct=seen.counters.dram_pct / pace)


MISREADINGS = {
    "a count that ignores the pace": (0.02, lambda seen, pace: seen._replace(work=seen.work / pace)),
    "a count that shows half of it": (0.02, lambda seen, pace: seen._replace(work=seen.work / pace**0.5)),
    "such a count with no counters": (
        0.02,
        lambda seen, pace: seen._replace(work=seen.work / pace, counters=Activity()),
    ),
    "flat traffic": (None, flat_traffic),
    "flat traffic with nothing to check it": (None, lambda seen, pace: alone(flat_traffic(seen, pace))),
    "traffic that shows half": (None, lambda seen, pace: flat_traffic(seen, pace**0.5)),
    "frozen counters": (None, lambda seen, pace: seen._replace(counters=COMPUTE(AS_FOUND).counters)),
    "dead counters": (None, lambda seen, pace: seen._replace(counters=Activity(*[0.0] * 9))),
    "flat memory utilisation": (None, lambda seen, pace: seen._replace(counters=Activity(), memory_util_pct=40)),
    "SM activity that hides it": (
        None,
        lambda seen, pace: with_counters(alone(seen), dram_pct=0.2, sm_pct=60 / pace),
    ),
}


@pytest.mark.parametrize("misreading", MISREADINGS)
def test_a_wrong_signal_costs_saving_and_never_speed(misreading):
    step_s, distort = MISREADINGS[misreading]
    tuner = tuner_for()
    job = Job([Stage(COMPUTE, 600)], step_s=step_s, distort=distort).tuned_by(tuner)
    assert_kept_and_truly_told(tuner, job.slowdown_pct)
    assert job.saving_pct >= 3
    assert tuner.outcome().energy_saving_ci_pct[0] <= job.saving_pct


def test_a_count_and_counters_that_disagree_are_both_distrusted_aloud():
    tuner = tuner_for()
    Job([Stage(COMPUTE, 200)], step_s=0.02, distort=MISREADINGS["a count that ignores the pace"][1]).tuned_by(tuner)
    assert tuner.outcome().signal is None and "neither was trusted" in tuner.outcome().notes[0]


def test_where_a_count_shows_less_slowdown_than_the_counters_theirs_is_reported():
    tuner = tuner_for()
    job = Job([Stage(MEMORY, 1800)], step_s=0.02, distort=lambda seen, pace: seen._replace(work=seen.work / pace**0.7))
    job.tuned_by(tuner)
    outcome = tuner.outcome()
    assert outcome.signal == "work" and job.slowdown_pct > 3
    assert job.slowdown_pct <= outcome.slowdown_pct + 0.3 <= 5.5
    assert outcome.energy_saving_pct <= job.saving_pct + 0.3


def test_the_power_drawn_while_a_clock_changes_is_not_taken_for_a_saving():
    excess_pct = []
    for seed in range(3):
        tuners, job = [tuner_for(), tuner_for()], Ranks(MEMORY, IDLE, 300, [0, 0], [1, 1], seed)
        job.scatter, job.switch_ticks = 0.001, [5, 5]
        job.tuned_by(tuners)
        excess_pct.append(tuners[0].outcome().energy_saving_pct - job.saving_pct(0))
    assert sum(excess_pct) / 3 == pytest.approx(0, abs=0.15)


def test_what_reading_its_progress_costs_a_job_comes_out_of_the_limit():
    def printing(seen, pace):
        return seen._replace(printing_s=0.03 * seen.duration_s)

    tuner = tuner_for()
    job = Job([Stage(COMPUTE, 300)], step_s=0.02, distort=printing).tuned_by(tuner)
    outcome = tuner.outcome()
    assert 1 < job.slowdown_pct < 2.3 and outcome.slowdown_pct == pytest.approx(job.slowdown_pct + 3.2, abs=0.3)
    assert "--progress may itself have cost 3.0%" in outcome.notes[-1]


@pytest.mark.parametrize("is_server", [None, True, False])
def test_a_job_that_prints_before_any_work_on_the_gpu_has_no_slowdown_yet(is_server):
    tuner = Tuner(Options(server=is_server))
    tuner.observe(Observation(0.0, 0.5, 50.0, gpu_util_pct=0.0, printing_s=0.01))
    assert tuner.outcome().slowdown_pct is None


def test_a_signal_that_nothing_checks_earns_its_refund_by_falling_with_the_clock():
    tuner = tuner_for()
    job = Job([Stage(MEMORY, 1200)], distort=lambda seen, pace: alone(seen)).tuned_by(tuner)
    assert_kept_and_truly_told(tuner, job.slowdown_pct)
    assert job.saving_pct > 0.8 * best_fixed_pct(job.stages, map(Setting, CLOCKS), 5)


@pytest.mark.parametrize("clocks", [CLOCKS, ()], ids=["clocks", "caps"])
def test_with_no_signal_the_bound_is_spent_and_the_worst_case_is_reported(clocks):
    tuner = tuner_for(clocks_mhz=clocks)
    job = Job([Stage(COMPUTE, 600)], has_counters=False).tuned_by(tuner)
    outcome = tuner.outcome()
    assert 3.5 < job.slowdown_pct <= outcome.slowdown_pct + 0.05 <= 5.5
    assert (outcome.signal, outcome.slowdown_ci_pct[0], outcome.limit_kept) == (None, 0, True)
    assert job.saving_pct > max(3, outcome.energy_saving_ci_pct[0])


def test_the_bound_of_a_card_that_drops_its_clock_between_kernels_is_taken_from_its_working_clock():
    def dropping(seen, pace):
        resting = round(seen.end_s * 1000) % 2
        return seen._replace(achieved_mhz=(seen.achieved_mhz + 345) / 2, last_mhz=345 if resting else seen.last_mhz)

    half_busy, tuner = modelled("h100", Load(1.0, 0.1, 1.0, 0.6)), tuner_for()
    job = Job([Stage(half_busy, 300)], has_counters=False, distort=dropping).tuned_by(tuner)
    assert_kept_and_truly_told(tuner, job.slowdown_pct)


@pytest.mark.parametrize(("clocks", "switch_s"), [(CLOCKS, 0.5), (CLOCKS, 1.2), ((), 1.9)])
def test_a_setting_that_is_slow_to_act_hides_no_slowdown(clocks, switch_s):
    tuner = tuner_for(clocks_mhz=clocks)
    job = Job([Stage(MIXED, 600)], switch_s=switch_s, scatter=0.005, drift=0.002).tuned_by(tuner)
    assert_kept_and_truly_told(tuner, job.slowdown_pct)
    assert job.slowdown_pct > 3


def test_a_clock_has_settled_once_it_is_seen():
    settling, lock = Settling(), Setting(1500)
    read = [(AS_FOUND, 1980), (lock, 1980), (lock, 1500), (lock, 1500), (AS_FOUND, 1500), (AS_FOUND, 1980)]
    seen = [Observation(at / 2, at / 2 + 0.5, 1.0, setting, last_mhz=mhz) for at, (setting, mhz) in enumerate(read)]
    assert [settling.add(one) for one in seen][1:] == [float("inf"), 1.5, 1.5, float("inf"), 3.0]


def server(load, burst=1, service_s=0.025, work=ON_THE_GPU, **fields):
    arrivals_s = arrivals(random.Random(1), load, service_s, 400, burst)
    return Server(work, IDLE, arrivals_s, [service_s] * len(arrivals_s), **fields)


@pytest.mark.parametrize("host", ["sleeping", "spinning", "polling"])
@pytest.mark.parametrize(("load", "burst"), [(0.1, 1), (0.7, 1), (0.4, 30)])
def test_a_server_that_does_not_say_so_keeps_the_limit_on_its_latency(host, load, burst):
    tuner = tuner_for()
    job = server(load, burst, host=host).tuned_by(tuner)
    assert tuner.outcome().job_kind is JobKind.REQUESTS
    assert job.slowdown_pct <= 5 and job.p99_slowdown_pct <= 5.5
    assert job.saving_pct > 0.5 or load > 0.1


@pytest.mark.parametrize("host", ["sleeping", "spinning"])
def test_a_server_that_wakes_to_a_long_first_burst_is_not_taken_for_a_batch_job(host):
    tuner = tuner_for()
    job = Server(ON_THE_GPU, IDLE, [8 + 0.98 * number for number in range(100)], [1.0] * 100, host=host).tuned_by(tuner)
    assert tuner.outcome().job_kind is JobKind.REQUESTS and job.slowdown_pct <= 5


@pytest.mark.parametrize("cpu_shares", [[0.0] * 40 + [1.0] * 2, [0.0] * 3], ids=["computes", "is not yet seen to work"])
def test_a_job_that_does_not_sleep_just_before_its_first_work_is_a_batch_job(cpu_shares):
    tuner = Tuner(Options())
    for at, (busy_pct, cpu_share) in enumerate([(0.0, share) for share in cpu_shares] + [(100.0, 1.0)] * 10):
        host = HostActivity(cpu_share, False)
        tuner.observe(Observation(at / 2, at / 2 + 0.5, 100.0, counters=Activity(busy_pct), host=host))
    assert tuner.outcome().job_kind is JobKind.BATCH


def test_a_server_whose_latency_is_read_may_use_the_limit():
    tuner = tuner_for(server=True)
    arrivals_s = [number / 20 for number in range(8000)]
    job = Server(ON_THE_GPU, IDLE, arrivals_s, [0.025] * 8000, tells_latency=True).tuned_by(tuner)
    assert 3 < job.slowdown_pct <= 5.5
    assert (tuner.outcome().signal, tuner.outcome().slowdown_pct) == (
        Signal.LATENCY,
        pytest.approx(job.slowdown_pct, abs=0.3),
    )
    assert "Clients set the pace" in tuner.outcome().notes[-1]


def test_a_server_that_closes_its_socket_as_it_ends_was_still_a_server():
    def closing(seen, pace):
        return seen._replace(host=HostActivity(1.0, listens=seen.end_s < 17))

    tuner = tuner_for()
    assert Job([Stage(COMPUTE, 20)], distort=closing).tuned_by(tuner).settings == [AS_FOUND]
    assert tuner.outcome().job_kind is JobKind.REQUESTS


def test_a_server_that_is_never_idle_is_left_alone():
    tuner = tuner_for()
    job = Job([Stage(COMPUTE, 120)], host=HostActivity(1.0, listens=True)).tuned_by(tuner)
    assert job.settings == [AS_FOUND] and "accepts connections" in tuner.outcome().notes[0]


@pytest.mark.parametrize(
    ("busy", "host", "server_flag", "kind"),
    [
        (1.0, HostActivity(0.0, False), None, JobKind.BATCH),
        (0.4, HostActivity(1.0, False), None, JobKind.BATCH),
        (0.7, HostActivity(0.3, False), None, JobKind.BATCH),
        (0.5, HostActivity(0.5, False), None, JobKind.REQUESTS),
        (0.5, HostActivity(0.0, False), None, JobKind.REQUESTS),
        (1.0, HostActivity(), None, JobKind.REQUESTS),
        (0.5, HostActivity(0.0, True), False, JobKind.BATCH),
        (1.0, HostActivity(1.0, False), True, JobKind.REQUESTS),
        (0.5, HostActivity(0.0, False, Peers.SCHEDULED), None, JobKind.BATCH),
    ],
)
def test_a_job_is_a_batch_job_on_evidence(busy, host, server_flag, kind):
    tuner = Tuner(Options(server=server_flag))
    for at in range(20):
        tuner.observe(Observation(at / 2, at / 2 + 0.5, 100.0, counters=Activity(100 * busy), host=host))
    for at in range(20, 200):  # whatever it does after its last work
        tuner.observe(Observation(at / 2, at / 2 + 0.5, 50.0, counters=Activity(0.0), host=HostActivity(0.0, False)))
    assert tuner.outcome().job_kind is kind


@pytest.mark.parametrize("spins", [True, False])
@pytest.mark.parametrize("work", [COMPUTE, MIXED, MEMORY], ids=["compute", "mixed", "memory"])
def test_ranks_that_start_apart_keep_the_limit_and_save(work, spins):
    tuners = [tuner_for() for _ in range(3)]
    job = Ranks(work, IDLE, 600, [0, 3.3, 11.7], [1, 1, 1], spins=spins).tuned_by(tuners)
    assert_kept_and_truly_told(tuners[2], job.slowdown_pct(2))
    assert sum(map(job.saving_pct, range(3))) / 3 > 0.5 * job.best_fixed_pct(map(Setting, CLOCKS), 5)


@pytest.mark.parametrize("spins", [True, False])
def test_with_quiet_counters_no_rank_is_left_at_a_high_clock_while_others_slow_the_job(spins):
    for seed in range(3):
        job = Ranks(MIXED, IDLE, 300, [0, 3.3], [1, 1], seed, spins)
        job.scatter = 0.004
        job.tuned_by([tuner_for(), tuner_for()])
        assert min(map(job.saving_pct, range(2))) > 0.8 * job.best_fixed_pct(map(Setting, CLOCKS), 5)


def test_ranks_whose_wall_clocks_may_differ_keep_to_the_bound():
    tuners = [tuner_for() for _ in range(2)]
    Ranks(MEMORY, IDLE, 200, [0, 5], [1, 1], peers=Peers.UNSYNCHRONISED).tuned_by(tuners)
    clocks_mhz = {span.setting.graphics_mhz for tuner in tuners for span in tuner.timeline()} - {None}
    assert clocks_mhz and min(clocks_mhz) >= 1980 / 1.05


TORCHRUN = [{}, *({"RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"} for rank in range(2))]


@pytest.mark.parametrize(
    ("environments", "found"),
    [
        ([{"SLURM_PROCID": "0", "SLURM_NTASKS": "1"}], Found()),
        ([{"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "localhost"}], Found(True)),
        (TORCHRUN, Found(True, False, False)),
        (TORCHRUN[:2], Found(True, True, False)),
        ([{"RANK": "3", "WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8"}], Found(True, True, True)),
        ([{"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "2"}], Found(True, True, True)),
        ([{"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}], Found(True, True, False)),
        ([{"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}], Found(True, True, False)),
        ([{"RANK": "x", "WORLD_SIZE": "9" * 5000}], Found()),
    ],
)
def test_ranks_are_known_by_their_launchers_variables(environments, found):
    assert ranks_in(environments, gpu_processes=1) == found


def test_ranks_listen_for_each_other_and_a_server_on_a_port_of_its_own():
    ranks, environments = Found(True), [{"MASTER_PORT": "12355"}]
    assert not may_serve({12355, 28028, 60999}, ranks, environments)
    assert may_serve({12355, 8000}, ranks, environments)
    assert may_serve({60999}, Found(), [])


@pytest.mark.parametrize("has_counters", [True, False])
@pytest.mark.parametrize(
    "stages",
    [[Stage(COMPUTE, 400)], [Stage(MEMORY, 80), Stage(COMPUTE, 20), Stage(IDLE, 5)] * 6, [Stage(MIXED, 60)]],
    ids=["steady", "phases", "short"],
)
def test_the_setting_for_exec_best_keeps_the_limit_by_itself(stages, has_counters):
    tuner = tuner_for()
    Job(stages, has_counters=has_counters).tuned_by(tuner)
    slowdown_pct, saving_pct = at_fixed(stages, tuner.outcome().setting)
    assert slowdown_pct <= 5 and saving_pct > 3
    assert tuner.outcome().fixed_saving_ci_pct[0] <= saving_pct


@pytest.mark.parametrize(
    ("changes", "sentence"),
    [
        ({"slowdown_ci_pct": (4.0, 4.9)}, "The limit of 5% was kept."),
        ({"slowdown_ci_pct": (4.0, 5.3)}, "The limit of 5% was kept to within 0.3 points."),
        ({"limit_kept": False}, "The limit of 5% was PASSED."),
        (
            {"limit_kept": None, "slowdown_ci_pct": (0, 9.0), "job_kind": JobKind.REQUESTS},
            "It cannot be shown that the limit of 5% on latency was kept: the slowdown may have been up to 9.0%.",
        ),
    ],
)
def test_the_closing_line_says_what_became_of_the_limit(changes, sentence):
    tuner = tuner_for()
    Job([Stage(COMPUTE, 20)]).tuned_by(tuner)
    assert limit_sentence(Tuning(replace(tuner.outcome(), **changes), "", 5.0, None, (), ())) == sentence


def test_a_limit_that_was_passed_while_the_tuner_was_held_up_is_admitted():
    tuner, job, setting = tuner_for(goal=Goal(max_slowdown="2%")), Job([Stage(COMPUTE, 600)], scatter=0.002), AS_FOUND
    while job.time_s < 30 or setting.untouched:
        setting = tuner.observe(job.advance(setting)).setting
    job.period_s = 400
    tuner.observe(job.advance(Setting(1500)))
    assert job.slowdown_pct > 10 and tuner.outcome().limit_kept is not True


def test_a_response_that_lower_clocks_do_not_repeat_was_chance():
    trust = Trust(Signal.DRAM)
    for slowed in (0.0, 0.06):
        trust.add_response(0.25, slowed, 1e-4, probing=False)
    assert trust.verdict is SignalVerdict.TRUSTED
    trust.add_response(0.4, 0.0, 1e-4, probing=False)
    assert trust.verdict is SignalVerdict.UNPROVEN


def test_what_the_job_never_gave_is_told_within_a_minute_of_work():
    tuner, told = tuner_for(goal=Goal(require=["acuracy > 0.9"])), []
    source = SimpleNamespace(notes=lambda: ["--progress matched nothing"])
    commentary = Commentary(SimpleNamespace(tuner=tuner, observer=SimpleNamespace(source=source)), told.append, False)
    job = Job([Stage(COMPUTE, 60)])
    while not job.finished:
        seen = job.advance(AS_FOUND)
        commentary(seen, tuner.observe(seen))
    assert told[0] == "--progress matched nothing" and "acuracy" in told[1] and len(told) == 2


def test_the_answer_of_a_tuning_that_an_earlier_release_stored_keeps_its_limit():
    tuner = tuner_for()
    Job([Stage(COMPUTE, 300)]).tuned_by(tuner)
    outcome = replace(tuner.outcome(), tuned=None, setting=Setting(1500))
    stored = StoredTuning(None, Tuning(outcome, "", 5.0, None, (), tuple(tuner.timeline())))
    assert 1980 / 1.05 <= stored.recommended().graphics_mhz < 1980 / 1.04


def test_with_no_signal_work_that_a_cap_holds_at_two_clocks_is_charged_from_the_higher():
    def at(clock_mhz):
        return Observation(0, 1, 700, achieved_mhz=clock_mhz, gpu_util_pct=100)

    traits = Traits(server=False)
    for clock_mhz in [1935] * 6 + [1485] * 6:
        traits.add_baseline(at(clock_mhz))
    assert traits.working_mhz == 1935


def test_a_clock_that_is_read_in_a_gap_between_two_steps_is_not_the_clock_of_the_work():
    busy, gap, waiting = (GpuState(0, 100, mhz, 2619, 50, pct, 0) for mhz, pct in ((1500, 100), (345, 0), (1980, 0)))
    assert working_clocks_mhz([busy, gap, waiting], None) == [1500, 1980]
    assert working_clocks_mhz([gap], Activity(graphics_pct=97)) == [] and working_clocks_mhz([gap], None) == [345]


def test_slices_that_fell_on_different_work_do_not_discredit_a_signal():
    trust = Trust(Signal.DRAM)
    for excess in (-1.9, 0.02, -2.0, -1.9, -0.03):
        trust.add_check(0.15, excess, 0.1**2)
    assert trust.verdict is SignalVerdict.TRUSTED

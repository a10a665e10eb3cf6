"""Uneven jobs, idle cards, servers with objectives, and the rest of the node."""

import functools
import json
import random

import pytest

from orchestrator.gpu.device import Activity
from orchestrator.gpu.simulated.cards import Load
from orchestrator.records import Setting
from orchestrator.spec.model import Goal
from orchestrator.tuning.controller import Tuner
from orchestrator.tuning.ladder import Ladder
from orchestrator.tuning.records import HostActivity, Latencies, Observation, Options, Peers, Served, Slo, TunerState
from orchestrator.tuning.slo import SloAccount, SloPolicy
from orchestrator.tuning.stored import Tuning
from orchestrator.tuning.text import findings
from orchestrator.tuning.traits import Traits, Unevenness
from tests.support import replayed
from tests.support.paced import AS_FOUND, COMPUTE, IDLE, MEMORY, Job, Server, Stage, best_fixed_pct, modelled
from tests.support.replayed import CLOCKS_MHZ, Physics, Row
from tests.support.serving import ModelServer, Request

ON_THE_GPU = modelled("h100", Load(1.0, 0.3, 0.0, 0.55))


def tuner_for(memory=None, **options):
    return Tuner(Options(CLOCKS_MHZ, **options), memory)


def told(tuner, limit_pct=5.0):
    return " ".join(findings(Tuning(tuner.outcome(), "", limit_pct, None, (), ())))


def row(busy, tensor):
    counters = Activity(*(busy * pct for pct in (100, 90, 34, 30, 10, tensor, 0, 2, 0)))
    return Row(0.125, 550 * busy, CLOCKS_MHZ[-1], counters, 45 * busy, 100 * busy)


def uneven_rows(kind):
    """Batches of any size, or a few seconds of light generation before each second of training."""
    rng = random.Random(kind)
    if kind == "batches":
        return [row(busy, 40) for _ in range(200) for busy in [rng.uniform(0.3, 1)] * rng.randint(1, 6)]
    return [one for _ in range(20) for one in [row(rng.uniform(0.1, 0.3), 3)] * rng.randint(14, 36) + [row(1, 45)] * 12]


def uneven(kind, baseline_s, seed=0, **physics):
    return replayed.replay(replayed.stages_of(uneven_rows(kind), Physics(**physics), seed, baseline_s), seed)


@pytest.mark.parametrize("kind", ["batches", "rhythm"])
@pytest.mark.parametrize("sensitivity", [0.4, 1.0])
def test_an_uneven_job_gets_nearly_all_of_the_best_saving(kind, sensitivity):
    tuner = tuner_for()
    job = uneven(kind, 1500, sensitivity=sensitivity).tuned_by(tuner)
    outcome = tuner.outcome()
    assert outcome.slowdown_ci_pct[0] <= job.slowdown_pct <= min(5.5, outcome.slowdown_ci_pct[1])
    assert job.saving_pct >= 0.85 * best_fixed_pct(job.stages, map(Setting, CLOCKS_MHZ), 5)
    assert outcome.energy_saving_ci_pct[0] <= job.saving_pct <= outcome.energy_saving_ci_pct[1]
    assert max(phase.time_s for phase in outcome.phases) > 0.9 * job.time_s


def test_a_slowdown_that_the_gaps_hide_lies_within_the_interval():
    tuner = tuner_for()
    job = uneven("rhythm", 600, hidden=1.0).tuned_by(tuner)
    outcome = tuner.outcome()
    assert outcome.slowdown_ci_pct[0] <= job.slowdown_pct < outcome.slowdown_pct - 1


def test_the_next_uneven_job_starts_where_this_one_ended():
    first = tuner_for()
    uneven("rhythm", 600, sensitivity=0.3).tuned_by(first)
    cold, warm = (
        [uneven("rhythm", 90, seed, sensitivity=0.3).tuned_by(tuner_for(memory)) for seed in range(1, 5)]
        for memory in (None, json.loads(json.dumps(first.memory())))
    )
    assert sum(job.saving_pct for job in warm) > sum(job.saving_pct + 1 for job in cold)
    assert max(job.slowdown_pct for job in warm) <= 5.5


def notebook(host, cell_s=3.0, switch_s=0.05, count=60):
    rng, arrivals_s = random.Random(0), [1.0]
    for _ in range(count):
        arrivals_s.append(arrivals_s[-1] + cell_s + 9 * rng.lognormvariate(0, 1))
    return Server(ON_THE_GPU, IDLE, arrivals_s, [cell_s] * len(arrivals_s), host=host, switch_s=switch_s)


def recovered(job):
    top_w, lowest_w = IDLE(AS_FOUND).power_w, IDLE(Setting(CLOCKS_MHZ[0])).power_w
    return (job.idle_s * top_w - job.idle_j) / (job.idle_s * (top_w - lowest_w))


def test_a_notebook_is_parked_between_its_cells_and_the_saving_is_measured():
    tuner = tuner_for()
    job = notebook("notebook").tuned_by(tuner)
    outcome = tuner.outcome()
    assert recovered(job) > 2 / 3 and outcome.idle.wakes >= 58
    assert outcome.idle.saved_j == pytest.approx(job.idle_s * IDLE(AS_FOUND).power_w - job.idle_j, rel=0.05)
    assert outcome.energy_saving_ci_pct[0] <= job.saving_pct <= outcome.energy_saving_ci_pct[1]
    assert "It was parked for" in told(tuner)


@pytest.mark.parametrize("host", ["notebook", "spinning"])
@pytest.mark.parametrize(("cell_s", "switch_s"), [(0.2, 0.02), (1.0, 0.5), (3.0, 0.2)])
def test_each_wake_is_charged_to_the_limit(host, cell_s, switch_s):
    tuner = tuner_for()
    job = notebook(host, cell_s, switch_s).tuned_by(tuner)
    assert job.slowdown_pct <= (tuner.outcome().slowdown_pct or 0) + 0.1 <= 5.5
    assert sorted(job.latencies_s)[-4] <= 1.055 * cell_s


def test_a_batch_job_is_parked_for_a_long_pause_and_goes_deeper_as_it_lasts():
    tuner, job = tuner_for(), Job([Stage(COMPUTE, 30), Stage(IDLE, 200), Stage(COMPUTE, 30)])
    job.tuned_by(tuner)
    parked_mhz = [
        span.setting.graphics_mhz for span in tuner.timeline() if span.phase == 0 and span.setting.graphics_mhz
    ]
    assert parked_mhz[0] > parked_mhz[-1] and parked_mhz[-1] < 600
    assert job.slowdown_pct <= 5.5 and tuner.outcome().idle.parked_s > 180


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ({"goal": Goal(max_slowdown="0%")}, {}),
        ({"goal": Goal(minimize="time")}, {}),
        ({}, {"host": HostActivity(1.0, False, Peers.SCHEDULED)}),
        ({}, {"distort": lambda seen, pace: seen._replace(achieved_mhz=345, last_mhz=345) if seen.is_idle else seen}),
    ],
    ids=["no limit", "speed", "a rank", "a card that idles down by itself"],
)
def test_no_card_is_parked_where_that_would_gain_nothing_or_cost_too_much(options, fields):
    tuner = tuner_for(**options)
    Job([Stage(COMPUTE, 30), Stage(IDLE, 60)], **fields).tuned_by(tuner)
    assert tuner.outcome().idle.parked_s == 0


def test_a_clock_that_is_lowered_at_every_observation_is_not_taken_to_be_ignored():
    tuner = tuner_for(server=True, slos=[Slo("e2e p95 < 60s", "e2e", 95, 2.5)])
    ModelServer(requests(120, 5), tuner._options.slos, switch_s=0.5).tuned_by(tuner)
    assert not any("did not take" in note for note in tuner.outcome().notes)


def requests(seconds, rate_hz, burst_at_s=None):
    rng, times_s = random.Random(0), [1.0]
    while times_s[-1] < seconds:
        in_burst = burst_at_s is not None and 0 < times_s[-1] - burst_at_s < 10
        times_s.append(times_s[-1] + rng.expovariate(rate_hz * (5 if in_burst else 1)))
    return [Request(at_s, rng.randint(200, 2000), rng.randint(20, 200)) for at_s in times_s]


def served(arrivals, *slos, **options):
    tuner = tuner_for(server=True, slos=slos, **options)
    alone = ModelServer(arrivals).run(lambda seen: AS_FOUND)
    job = ModelServer(arrivals, slos).tuned_by(tuner)
    return tuner, job, alone, 100 * (1 - job.energy_j / alone.energy_j)


TTFT = Slo("ttft p99 < 500ms", "ttft", 99, 0.5)


def test_an_objective_is_met_through_a_burst_and_is_the_only_limit():
    tuner, job, _, saving_pct = served(requests(600, 4, burst_at_s=400), TTFT)
    outcome = tuner.outcome()
    assert job.met_pct(TTFT) >= 98.9 and saving_pct > 25
    assert outcome.slos[0].met_pct == pytest.approx(job.met_pct(TTFT))
    assert (outcome.limit_kept, outcome.slowdown_pct) == (True, None)
    assert outcome.energy_saving_ci_pct[0] <= saving_pct <= outcome.energy_saving_ci_pct[1]
    assert outcome.energy_per_token_j == pytest.approx(
        job.energy_j / sum(one.generated for one in requests(600, 4, 400)), rel=0.01
    )
    assert "limit of" not in told(tuner, None) and "ttft p99 < 500ms was met" in told(tuner, None)


def test_a_clock_that_wanders_is_not_said_to_have_been_mostly_at_the_baseline():
    tuner, *_ = served(requests(60, 4), TTFT)
    assert Tuning(tuner.outcome(), "", None, None, (), tuner.timeline()).usual_setting.graphics_mhz < 1500


def test_the_tightest_of_several_objectives_decides():
    itl = Slo("itl p90 < 10ms", "itl", 90, 0.01)
    (_, _, _, loose_pct), (_, job, _, tight_pct) = (served(requests(300, 2), *slos) for slos in ([TTFT], [TTFT, itl]))
    assert job.met_pct(itl) >= 89 and 0 < tight_pct < loose_pct


def test_with_a_limit_on_the_slowdown_too_both_hold():
    _, job, alone, _ = served(requests(200, 4), TTFT, goal=Goal(max_slowdown="5%"))
    assert job.mean_s("e2e") <= 1.055 * alone.mean_s("e2e")


def test_an_objective_that_the_baseline_misses_leaves_the_gpu_there_and_is_said_to_be_missed():
    tuner, _, _, saving_pct = served(requests(120, 4), Slo("ttft p99 < 50ms", "ttft", 99, 0.05))
    outcome = tuner.outcome()
    assert (outcome.limit_kept, outcome.tuned, round(saving_pct)) == (False, False, 0)
    assert outcome.saved_j is None and "energy saving" not in told(tuner, None)
    assert any("missed even at the baseline" in note for note in outcome.notes)
    assert any("over 40 ms counted as late" in note for note in outcome.notes)


def test_a_page_that_falls_silent_sends_the_gpu_to_the_baseline():
    tuner, job, decisions = tuner_for(server=True, slos=[TTFT]), ModelServer(requests(70, 4), [TTFT]), {}

    def decide(seen):
        decisions[round(seen.end_s)] = decision = tuner.observe(seen if seen.end_s < 60 else seen._replace(served=None))
        return decision.setting

    job.run(decide)
    assert any(decisions[at].state is TunerState.TUNED for at in range(50, 60)) and decisions[64].setting == AS_FOUND


def test_a_slower_job_must_save_more_than_the_rest_of_the_node_costs():
    results = {}
    for rest_w in (0, 3000):
        tuner = tuner_for(rest_of_node_w=rest_w)
        results[rest_w] = (Job([Stage(COMPUTE, 900)]).tuned_by(tuner), tuner)
    job, tuner = results[0]
    true_w = (job.baseline_j - job.energy_j) / (job.time_s - job.baseline_s)
    assert tuner.outcome().break_even_rest_of_node_w == pytest.approx(true_w, rel=0.2) and true_w < 1500
    assert "would vanish if the rest of the node drew" in told(tuner)
    assert results[3000][0].slowdown_pct < job.slowdown_pct / 4, "only trying settings costs time"


def test_work_that_a_lower_clock_hardly_slows_is_still_tuned_beside_a_hungry_node():
    tuner = tuner_for(rest_of_node_w=1000)
    job = Job([Stage(MEMORY, 600)]).tuned_by(tuner)
    true_pct = 100 * (1 - (job.energy_j + 1000 * job.time_s) / (job.baseline_j + 1000 * job.baseline_s))
    assert true_pct > 5 and tuner.outcome().node_saving_pct == pytest.approx(true_pct, abs=1)
    assert tuner.outcome().rest_of_node_w == 1000


@pytest.mark.parametrize(("under_load_mhz", "bias"), [(1980, 0.0), (1650, 0.09)])
def test_a_clock_that_recovers_in_the_gaps_is_known_to_overstate_the_work(under_load_mhz, bias):
    traits, half_busy = Traits(server=False), Activity(graphics_pct=50.0)
    for second in range(20):
        mean_mhz = (under_load_mhz + 1980) / 2
        traits.add_baseline(Observation(second, second + 1, 300, Setting(), mean_mhz, half_busy, last_mhz=1980))
    assert traits.gap_bias == pytest.approx(bias, abs=0.005)


def swamped(apart_s):
    """The outcome of bursts that take about 20 s to serve, and the true saving."""
    rng = random.Random(0)
    arrivals = [Request(1 + at_s + rng.random(), 2000, 20) for at_s in range(0, 1400, apart_s) for _ in range(300)]
    tuner, job, alone, _ = served(sorted(arrivals), Slo("ttft p99 < 80s", "ttft", 99, 80.0))
    alone_j = alone.energy_j + (job.time_s - alone.time_s) * Physics().idle_w(CLOCKS_MHZ[-1])
    return tuner.outcome(), 100 * (1 - job.energy_j / alone_j)


@pytest.mark.parametrize("apart_s", [120, 22], ids=["parked between bursts", "never empty"])
def test_a_swamped_server_is_not_credited_with_busy_power_for_its_longer_backlog(apart_s):
    outcome, true_pct = swamped(apart_s)
    assert outcome.energy_saving_ci_pct[0] <= true_pct <= outcome.energy_saving_ci_pct[1]
    assert outcome.energy_saving_pct == pytest.approx(true_pct, abs=1)


def test_no_saving_is_given_where_the_baseline_has_hardly_met_the_work():
    def entry(tokens_at_baseline):
        account = SloAccount()
        for second in range(600):
            tokens = tokens_at_baseline if account.wants_baseline else 100
            seen = Observation(second, second + 1, 130 + tokens, Setting(), counters=Activity(tokens), work=tokens)
            account.add(seen, account.wants_baseline)
        return account.entry(0.0, 130.0)

    assert entry(tokens_at_baseline=0) is None and entry(tokens_at_baseline=100).saved_j.value == pytest.approx(
        0, abs=1
    )


def paged(change):
    """The outcome, the true joules for each token and the clock at each second, with the page changed by `change`."""
    arrivals = requests(120, 4)
    tuner, job, clocks_mhz = tuner_for(server=True, slos=[TTFT]), ModelServer(arrivals, [TTFT]), {}

    def decide(seen):
        setting = tuner.observe(seen._replace(served=change(seen.end_s, seen.served))).setting
        clocks_mhz[round(seen.end_s)] = setting.graphics_mhz
        return setting

    return tuner, job.run(decide).energy_j / sum(one.generated for one in arrivals), clocks_mhz


NOTHING_NEW = Served((Latencies(0, 0, 0, 0.5),), 0, 0, waiting=0, running=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda at_s, page: page if at_s < 40 else None,
        lambda at_s, page: page if at_s < 40 else NOTHING_NEW,
        lambda at_s, page: page if at_s < 40 else NOTHING_NEW._replace(running=3),
        lambda at_s, page: page if at_s < 40 else NOTHING_NEW._replace(running=None),
        lambda at_s, page: None if 40 < at_s < 80 else Served(NOTHING_NEW.latencies) if 80 < at_s < 81 else page,
    ],
    ids=["gone", "stale", "frozen with requests in flight", "frozen with no count of those", "back after a restart"],
)
def test_an_objective_is_not_said_to_be_met_by_a_page_that_missed_much_of_the_work(change):
    tuner, _, clocks_mhz = paged(change)
    assert clocks_mhz[39] and not any(clocks_mhz[at_s] for at_s in range(45, 79))
    assert tuner.outcome().limit_kept is None and "cannot be shown to have been met" in told(tuner, None)
    assert tuner.outcome().energy_per_token_j is None


def counting_only_when(is_fresh):
    """A page that shows all that has happened at those times, and at the others stands still."""
    unshown = []

    def change(at_s, page):
        unshown.append(page)
        if not is_fresh(at_s):
            return NOTHING_NEW._replace(running=3)
        whole = functools.reduce(Served.then, unshown)._replace(running=3, waiting=0)
        unshown.clear()
        return whole

    return change


def test_a_page_that_thaws_gives_the_true_energy_of_a_token():
    tuner, true_j, clocks_mhz = paged(counting_only_when(lambda at_s: not 40 < at_s < 80))
    assert not any(clocks_mhz[at_s] for at_s in range(45, 79)) and tuner.outcome().limit_kept is True
    assert tuner.outcome().energy_per_token_j == pytest.approx(true_j, rel=0.01)


def test_the_tokens_that_a_thawed_page_brings_are_no_saving():
    arrivals, change = requests(600, 4), counting_only_when(lambda at_s: not 250 < at_s < 400)
    tuner, job = tuner_for(server=True, slos=[TTFT]), ModelServer(arrivals, [TTFT])

    def decide(seen):
        page = change(seen.end_s, seen.served)
        return tuner.observe(seen._replace(served=page, work=page.tokens)).setting

    true_pct = 100 * (1 - job.run(decide).energy_j / ModelServer(arrivals).run(lambda seen: AS_FOUND).energy_j)
    assert tuner.outcome().energy_saving_pct == pytest.approx(true_pct, abs=3)


def test_a_server_that_counts_only_at_the_end_of_long_requests_is_still_tuned():
    tuner, _, clocks_mhz = paged(counting_only_when(lambda at_s: at_s % 8 < 0.6))
    assert sum(bool(clocks_mhz[at_s]) for at_s in range(60, 120)) > 40 and tuner.outcome().limit_kept is True


def test_a_rule_that_a_low_clock_breaks_keeps_the_objectives_from_going_back_there():
    tuner, met = tuner_for(server=True, slos=[TTFT], goal=Goal(require=["achieved_mhz > 1400"])), []

    def decide(seen):
        met.append(seen.achieved_mhz > 1400)
        return tuner.observe(seen).setting

    ModelServer(requests(300, 4), [TTFT]).run(decide)
    assert sum(met) > 0.98 * len(met) and tuner.outcome().tuned
    assert any("whenever achieved_mhz > 1400" in note for note in tuner.outcome().notes)


def test_a_queue_that_a_low_clock_left_behind_is_not_blamed_on_the_baseline():
    def notes(is_lowered_at_first):
        policy = SloPolicy([TTFT])
        for second in range(20):
            page = Served((Latencies(10, 10, 10, 0.5),), 10, waiting=30 - second)
            policy.add(Observation(second, second + 1, 300, Setting(), served=page), second or not is_lowered_at_first)
        return " ".join(policy.notes())

    assert "even at the baseline" in notes(is_lowered_at_first=False) and not notes(is_lowered_at_first=True)


def test_requests_that_were_late_while_the_page_was_silent_are_not_blamed_on_the_baseline():
    late = iter([Served((Latencies(100, 50, 50, 0.5),), 100, waiting=0, running=0)])
    tuner, *_ = paged(lambda at_s, page: page if at_s < 40 else NOTHING_NEW if at_s < 80 else next(late, page))
    assert tuner.outcome().limit_kept is False and not any("even at" in note for note in tuner.outcome().notes)


def clock_after(busy_pcts, late=0, waiting=0, last_requests=20):
    """A second of 20 requests for each busy share. Some of the first are late, and some wait after the last."""
    policy, ladder = SloPolicy([TTFT]), Ladder(Options(CLOCKS_MHZ))
    for second, busy_pct in enumerate(busy_pcts, 1):
        latencies = Latencies(20, late if second == 1 else 0, 0, 0.5)
        is_last = second == len(busy_pcts)
        page = Served((latencies,), last_requests if is_last else 20, waiting=waiting * is_last)
        policy.add(Observation(second - 1, second, 300, Setting(), counters=Activity(busy_pct), served=page), False)
    return ladder.setting(policy.level(ladder)).graphics_mhz or CLOCKS_MHZ[-1]


def test_a_server_in_debt_to_its_objective_answers_a_queue_sooner():
    assert clock_after([100] * 61, waiting=3) < 1000 < 1500 < clock_after([100] * 61, late=20, waiting=3)


def test_a_queue_is_judged_by_how_fast_the_server_can_work_and_not_by_how_little_it_has_had_to():
    assert clock_after([60] * 61, waiting=12) < 800 < 950 < clock_after([100] * 61, waiting=12)


def test_a_surge_sends_a_lightly_loaded_server_to_the_top_clock_before_its_queue_is_long():
    assert clock_after([15] * 60, waiting=1) < 550 < 1950 < clock_after([15] * 60, waiting=1, last_requests=60)


def test_only_a_server_that_is_lightly_loaded_even_in_its_bursts_goes_deeper_and_sooner():
    light, bursty = [15] * 60, [100, *[1] * 5] * 10
    assert clock_after(light) < 550 < 690 < clock_after(bursty) < 750
    assert clock_after(light[:10]) < 750 < 1400 < clock_after(bursty[:10])


def test_a_regular_gap_is_parked_at_once_and_woken_just_before_its_usual_end():
    arrivals_s = [1.0 + 10 * cell for cell in range(360)]
    job = Server(ON_THE_GPU, IDLE, arrivals_s, [3.0] + [0.2] * 359, host="spinning").tuned_by(tuner_for())
    assert recovered(job) > 0.5 and sorted(job.latencies_s)[-4] <= 1.05 * 0.2


@pytest.mark.parametrize(("tensor_pcts", "is_blended"), [((60, 20), True), ((20, 60), False)])
def test_arithmetic_is_blended_into_the_pace_only_where_it_makes_up_for_the_traffic(tensor_pcts, is_blended):
    unevenness = Unevenness()
    for second in range(20):
        counters = Activity(80.0, 70.0, (20.0, 60.0)[second % 2], tensor_pct=tensor_pcts[second % 2])
        unevenness.add(Observation(second, second + 1, 300, Setting(), 1980, counters))
    assert bool(unevenness.blend) is is_blended


def test_a_quiet_server_is_credited_with_its_parking_before_the_rest_can_be_measured():
    tuner, _, _, saving_pct = served(requests(150, 0.1), TTFT)
    outcome = tuner.outcome()
    assert outcome.saved_j == pytest.approx(outcome.idle.saved_j, rel=0.1) and outcome.energy_saving_pct > 10
    assert outcome.energy_saving_pct <= saving_pct <= outcome.energy_saving_ci_pct[1]
    assert any("Only parking's saving" in note for note in outcome.notes)


@pytest.mark.parametrize(("host", "is_parked"), [("spinning", False), ("notebook", True)])
def test_a_job_that_cannot_yet_pay_for_a_wake_is_told_so(host, is_parked):
    tuner = tuner_for()
    Server(ON_THE_GPU, IDLE, [1.0 + 12 * cell for cell in range(8)], [0.3] * 8, host=host).tuned_by(tuner)
    outcome = tuner.outcome()
    assert bool(outcome.idle.parked_s) is is_parked
    assert any("was not parked" in note for note in outcome.notes) is not is_parked

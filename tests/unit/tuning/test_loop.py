"""The observer and the loop, on the modelled job in virtual time."""

import json
from itertools import pairwise

import pytest

from orchestrator.errors import InputError
from orchestrator.gpu.backend import backend_for
from orchestrator.leases.records import LARGEST_SUMMARY_BYTES, LeaseKind, LeaseRecord
from orchestrator.meter.activity import Signal
from orchestrator.records import Setting, State
from orchestrator.spec.model import Goal
from orchestrator.tuning.commentary import Commentary
from orchestrator.tuning.loop import Loop, Settable, options_for
from orchestrator.tuning.modelled import CHECKPOINT, EVALUATION, TRAINING, ModelledJob
from orchestrator.tuning.records import Options
from orchestrator.tuning.stored import tuning_in

SHORT = (TRAINING._replace(time_s=120), EVALUATION._replace(time_s=20), CHECKPOINT, TRAINING._replace(time_s=60))


def modelled(model="h100", gpus=1, phases=SHORT):
    job = ModelledJob(model, backend_for(model).survey()[:gpus], phases=phases)
    return job, job.observer()


def loop_of(job, observer, **goal):
    return Loop(observer, Options(goal=Goal(**goal)), job)


def lease_with(account):
    return LeaseRecord("l1", "job", LeaseKind.TUNE, State.DONE, "someone", "node", "GPU-1", 0.0, account=account)


@pytest.fixture(scope="module")
def tuned():
    job, observer = modelled(gpus=2)
    loop, together = loop_of(job, observer), []

    def look(seen, decision):
        if clock_mhz := decision.setting.graphics_mhz:
            together.append(all(gpu.operating.graphics_mhz <= clock_mhz for gpu in job.gpus))

    loop.run(job.run_for, [look])
    return job, loop, together


def test_the_account_agrees_with_the_models_truth(tuned):
    job, loop, together = tuned
    tuning, truth = loop.tuning(), job.true_effect()
    account = loop.account(tuning)
    assert together and all(together), "the GPUs of one job move together"
    assert truth.saving.pct > 8 and truth.slowdown.pct < 5.5
    assert tuning.effect.saving.pct == pytest.approx(truth.saving.pct, abs=1.5)
    assert tuning.effect.slowdown.pct == pytest.approx(truth.slowdown.pct, abs=1.5)
    assert (account.time_s, account.energy_j) == pytest.approx((job.clock.now(), job.energy_j), rel=0.002)
    assert account.saved_ci_j[0] < account.saved_j < account.saved_ci_j[1]
    assert tuning.signal_text == "DRAM traffic (GPM)"


def test_a_tuning_comes_back_from_its_stored_form(tuned):
    _, loop, _ = tuned
    tuning = loop.tuning()
    stored = LeaseRecord.from_json(json.loads(json.dumps(lease_with(loop.account(tuning)).to_json())))
    assert tuning_in(stored) == tuning
    assert len(json.dumps(stored.account.summary)) < LARGEST_SUMMARY_BYTES
    with pytest.raises(InputError, match="no figures"):
        tuning_in(stored.without_details())


def test_nothing_more_is_set_once_the_gpus_have_gone_back():
    job, observer = modelled(phases=SHORT[:1])

    def take_back(seen, decision):
        if seen.end_s > 40 and job.offered:
            job.apply(Setting())
            job.offered = None

    loop = loop_of(job, observer)
    loop.run(job.run_for, [take_back])
    tuning = loop.tuning()
    assert all(span.setting.untouched for span in tuning.timeline if span.start_s > 42)
    assert tuning.effect.saving.pct == pytest.approx(job.true_effect().saving.pct, abs=1.5)
    assert not any("did not take" in note for note in tuning.notes)


def test_a_dry_run_names_the_signal_the_pace_and_each_phase():
    job, observer = modelled("a100", phases=[phase._replace(time_s=12) for phase in SHORT])
    loop, said = Loop(observer, Options(), None), []
    loop.run(job.run_for, [Commentary(loop, said.append, running=True)])
    assert [line.split(" ", 1)[1] for line in said if line.endswith("begins")] == [
        "phase 1 begins", "phase 2 begins", "idle begins", "phase 1 begins",
    ]  # fmt: skip
    assert sum("DRAM traffic (DCGM), which may misjudge" in line for line in said) == 1
    assert any("phase 1: pace 71." in line for line in said), "90% of the bandwidth for 100 of each 126 ms"
    assert (loop.tuning().outcome.signal, loop.tuning().outcome.saved_j) == (Signal.DRAM, None)


def test_a_gpu_that_the_job_leaves_idle_counts_in_the_energy_but_not_in_the_pace():
    job, observer = modelled(gpus=2)
    job.gpus[1].begin(CHECKPOINT)
    seen = observer.observe(Setting(), job.run_for)
    assert seen.counters.dram_pct == pytest.approx(job.gpus[0].activity().dram_pct, rel=0.04)
    assert seen.energy_j == pytest.approx(job.energy_j, rel=0.03)
    assert observer.notes() == [f"{job.gpus[1].info} did no work for the job. Its energy counts, and it was not tuned."]


def test_the_card_is_read_less_often_while_nothing_is_compared():
    job, observer = modelled(phases=SHORT[:1])
    observed = []
    loop_of(job, observer).run(job.run_for, [lambda seen, decision: observed.append((seen, decision))])
    following = [(before.reason, round(seen.duration_s, 3)) for (_, before), (seen, _) in pairwise(observed)]
    assert {period_s for reason, period_s in following if reason == "comparing with the baseline"} == {0.5}
    assert {period_s for _, period_s in following} == {0.5, 0.8}


def test_the_last_moment_of_a_job_is_too_short_to_ask_the_counters_about():
    job, observer = modelled()
    assert observer.observe(Setting(), lambda _: not job.run_for(0.05)) is None
    assert job.counters[0].read() is not None, "they were left unread"
    assert observer.used[0].energy_j > 0


@pytest.mark.parametrize(("model", "known"), [("h100", True), ("p100", False)])
def test_the_counter_bridges_a_suspension_and_without_one_the_energy_is_unknown(model, known):
    job, observer = modelled(model)
    observer.observe(Setting(), job.run_for)
    before_j = job.energy_j
    seen = observer.observe(Setting(), lambda _: job.run_for(30))
    assert seen.energy_j == (pytest.approx(job.energy_j - before_j, rel=0.005) if known else None)


def test_caps_stay_within_policy_and_the_limit_found_and_include_the_ceiling():
    (gpu,) = backend_for("h100").survey(wanted=[0])
    gpu.power_limit_w = 650
    caps_w = options_for(
        Options(goal=Goal(max_power=433.5)), Settable([gpu], {"power_limit_w": [301, 500, 700]})
    ).caps_w
    assert (caps_w[0], caps_w[-1]) == (301, 650)
    assert 433 in caps_w

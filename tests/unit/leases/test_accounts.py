"""What one lease is said to have saved, and what many add up to."""

import random
from dataclasses import replace

import pytest

from orchestrator.gpu.standing import Baseline
from orchestrator.hardware import GpuInfo
from orchestrator.leases.estimate import Expectation, estimate
from orchestrator.leases.records import SAVED_ON, Account, LeaseKind, LeaseRecord, LenderReadings
from orchestrator.records import Origin, State, Sum
from orchestrator.usage.records import Period
from orchestrator.usage.totals import Totals

KWH = 3.6e6
SWEEP = Expectation("s1", "train", power_w=400, saving_pct=20, saving_ci_pct=(10, 50))
GPUS = [GpuInfo(index, f"G{index}", "H100", "580", power_limit_w=700) for index in range(2)]


def lease(owner="a", gpus="G0", origin=Origin.MEASURED, granted_at=0.0, **account):
    record = LeaseRecord("l1", "train", LeaseKind.EXEC, State.DONE, owner, "node", gpus, 0.0, origin=origin)
    record.granted_at, record.account = granted_at, Account(time_s=3600, **account)
    return record


def total_up(leases, since=None):
    return Totals({"user": [], "gpu": []}, leases, Period(since))


def groups(totals, by):
    return {group.key[0]: group.total for group in totals.largest_first(by)}


def test_a_saving_is_of_what_the_baseline_would_have_used():
    saving = estimate(SWEEP, GPUS[:1], [Sum(3600, 9)])
    assert saving.saved_j == pytest.approx(900) and saving.saved_ci_j == pytest.approx((400, 3600))


@pytest.mark.parametrize("power_w", [290, 510])
def test_no_saving_is_claimed_for_a_job_that_draws_unlike_the_sweep(power_w):
    saving = estimate(SWEEP, GPUS[:1], [Sum(10 * power_w, 10)])
    assert saving.saved_j is None and f"{power_w} W" in saving.warning


@pytest.mark.parametrize(
    ("draws_w", "saved_j", "warning"),
    [
        ((400, 400), 200, None),
        ((400, 80), 100, "little use of GPU 1,"),
        ((80, 90), None, "drew 90 W on a GPU, where train saw 400 W"),
        ((690, 690), None, "drew 690 W on a GPU, where train saw 400 W"),
    ],
)
def test_a_job_that_uses_only_some_of_its_gpus_saves_on_those(draws_w, saved_j, warning):
    saving = estimate(replace(SWEEP, power_w=800), GPUS, [Sum(draw_w, 1) for draw_w in draws_w])
    assert saving.saved_j == saved_j and (saving.warning is None if warning is None else warning in saving.warning)


LOCKED = {"graphics_lock": [1200, 1200]}


@pytest.mark.parametrize(
    ("baseline", "found", "claimed"),
    [
        (Baseline({}, 500), {"held": LOCKED}, False),
        (Baseline(LOCKED, 500), {"held": LOCKED}, True),
        (Baseline(LOCKED, 500), {}, False),
        (Baseline({}, 500), {"power_limit_w": 450}, False),
        (Baseline({}, 500), {"power_limit_w": 600, "held": {"power_limit": [600_000]}}, True),
        (Baseline(), {"power_limit_w": 600, "held": {"power_limit": [600_000]}}, False),
        (Baseline({"power_limit": [400_000]}, 400, 400), {}, False),
        (Baseline({}, 500), {"found_lock_mhz": [345, 1200]}, False),
        (Baseline({}, 500), {"power_profiles": [3]}, False),
        (Baseline({}, 500, moved=True), {}, False),
    ],
)
def test_what_a_hold_or_a_lower_limit_has_already_saved_is_not_claimed_again(baseline, found, claimed):
    saving = estimate(replace(SWEEP, baseline=baseline), [replace(GPUS[0], **found)], [Sum(400, 1)])
    assert saving.saved_j == (100 if claimed else None)


def test_measured_energy_and_estimated_savings_are_kept_apart():
    totals = total_up(
        [
            lease(energy_j=2 * KWH, saved_j=KWH, saved_ci_j=(0.5 * KWH, 2 * KWH)),
            lease("b", energy_j=KWH),
            lease("b"),
            lease(origin=Origin.SIMULATED, energy_j=KWH, saved_j=KWH),
            lease(granted_at=None),
        ]
    )
    overall = totals.overall
    assert (overall.leases, overall.estimated, overall.unmetered) == (3, 1, 1)
    assert (overall.energy_kwh, overall.saved_kwh) == pytest.approx((3, 1))
    assert overall.saved_ci_kwh == pytest.approx((0.5, 2)) and groups(totals, "user")["b"].estimated == 0


def test_a_lease_is_divided_among_its_gpus_and_cut_at_the_start_of_the_period():
    both = lease(gpus="G0,G1", energy_j=4 * KWH, gpu_energy_j={"G0": 3 * KWH, "G1": KWH}, saved_j=KWH)
    totals = total_up([both], since=1800)
    assert [groups(totals, "gpu")[uuid].energy_kwh for uuid in ("G0", "G1")] == pytest.approx([1.5, 0.5])
    assert totals.overall.saved_kwh == pytest.approx(0.5) and totals.overall.saved_ci_kwh is None


def test_a_saving_stays_on_the_gpus_that_worked():
    both = lease(gpus="G0,G1", energy_j=KWH, saved_j=KWH, summary={SAVED_ON: ["G1"]})
    assert [total.saved_kwh for total in groups(total_up([both]), "gpu").values()] == pytest.approx([0, 1])


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_of_leases_stays_within_the_boards_counter_and_its_interval_holds_the_saving(seed):
    """Each job idles for a part of its lease, some outlive it, and some report what cannot be."""
    rng, leases, board_j, saved_j = random.Random(seed), [], 0.0, 0.0
    narrow = replace(SWEEP, saving_ci_pct=(19, 21))
    for _ in range(10):
        work_s, idle_s, outlived_j = rng.uniform(5, 100), rng.choice([0, 5, 500]), rng.choice([0, 0, 1e5])
        used = Sum(400 * work_s + 80 * idle_s, work_s + idle_s, idle_j=80 * idle_s, idle_s=idle_s)
        saving, record = estimate(narrow, GPUS[:1], [used]), lease()
        account = Account(used.metered_s, used.energy_j + outlived_j, {}, None, saving.saved_j, saving.saved_ci_j)
        if is_false := rng.random() < 0.2:
            account = replace(account, energy_j=1e15, saved_j=1e15)
        record.account = LenderReadings(used.metered_s, {"G0": used.energy_j}, 1400 * used.metered_s).entered_in(
            account
        )
        leases.append(record)
        board_j, saved_j = board_j + used.energy_j, saved_j + (0 if is_false else 100 * work_s)
    total = total_up(leases).overall
    assert total.energy_kwh * KWH == pytest.approx(board_j)
    assert total.saved_ci_kwh[0] <= saved_j / KWH <= total.saved_ci_kwh[1]

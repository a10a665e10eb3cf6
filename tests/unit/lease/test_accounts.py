"""What one lease is said to have saved, and what many add up to."""

from dataclasses import replace

import pytest

from orchestrator.hardware import GpuInfo
from orchestrator.lease.records import Account, LeaseKind, LeaseRecord
from orchestrator.lease.saving import Baseline, Expectation, estimate
from orchestrator.lease.totals import total_up
from orchestrator.records import Origin, State

KWH = 3.6e6
SWEEP = Expectation("s1", "train", power_w=400, saving_pct=20, saving_ci_pct=(10, 50))
GPUS = [GpuInfo(index, f"G{index}", "H100", "580", power_limit_w=700) for index in range(2)]


def lease(owner="a", gpus="G0", origin=Origin.MEASURED, granted_at=0.0, **account):
    record = LeaseRecord("l1", "train", LeaseKind.EXEC, State.DONE, owner, "node", gpus, 0.0, origin=origin)
    record.granted_at, record.account = granted_at, Account(time_s=3600, **account)
    return record


def test_a_saving_is_of_what_the_baseline_would_have_used():
    saving = estimate(SWEEP, GPUS[:1], [3600], time_s=9)
    assert saving.saved_j == pytest.approx(900) and saving.saved_ci_j == pytest.approx((400, 3600))


@pytest.mark.parametrize("power_w", [290, 510])
def test_no_saving_is_claimed_for_a_job_that_draws_unlike_the_sweep(power_w):
    saving = estimate(SWEEP, GPUS[:1], [10 * power_w], time_s=10)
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
    saving = estimate(replace(SWEEP, power_w=800), GPUS, draws_w, time_s=1)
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
    ],
)
def test_what_a_hold_or_a_lower_limit_has_already_saved_is_not_claimed_again(baseline, found, claimed):
    saving = estimate(replace(SWEEP, baseline=baseline), [replace(GPUS[0], **found)], [400], time_s=1)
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
    assert overall.saved_ci_kwh == pytest.approx((0.5, 2)) and totals.by_user["b"].estimated == 0


def test_a_lease_is_divided_among_its_gpus_and_cut_at_the_start_of_the_period():
    both = lease(gpus="G0,G1", energy_j=4 * KWH, gpu_energy_j={"G0": 3 * KWH, "G1": KWH}, saved_j=KWH)
    totals = total_up([both], since=1800)
    assert [totals.by_gpu[uuid].energy_kwh for uuid in ("G0", "G1")] == pytest.approx([1.5, 0.5])
    assert totals.overall.saved_kwh == pytest.approx(0.5) and totals.overall.saved_ci_kwh is None

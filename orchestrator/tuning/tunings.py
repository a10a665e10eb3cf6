"""Stored tunings: finding one, its report, the setting that it recommends, and the start that it gives the next job."""

import math
from dataclasses import dataclass

from orchestrator.answers.goal_changes import GoalChanges
from orchestrator.errors import InputError
from orchestrator.gpu.standing import Baseline
from orchestrator.hardware import GpuInfo
from orchestrator.leases.estimate import Expectation
from orchestrator.leases.leasing import lease_now, recorded_leases
from orchestrator.leases.records import TUNINGS, LeaseRecord, LenderReadings, Selection
from orchestrator.meter.activity import Signal
from orchestrator.records import Json, Setting
from orchestrator.tuning.stored import Tuning, tuning_in
from orchestrator.users import caller_name, user_name

HALF_CLOCK_STEP_MHZ = 7.5
"""A clock moves to the nearest that the card has, which may be this much lower."""
MOST_EARLIER = 50
"""How many tunings of one name are looked through for one that made a comparison."""


@dataclass(frozen=True)
class StoredTuning:
    lease: LeaseRecord
    """The caller judges its `owner`, `simulated`, `gpu_name` and `driver`."""
    tuning: Tuning

    def to_json(self) -> Json:
        lease, account = self.lease, self.lease.account
        return {
            "id": lease.id or None,
            "name": lease.name,
            "origin": lease.origin,
            "gpus": lease.uuids,
            "exit_status": account.exit_status,
            "energy_j": account.energy_j,
            "time_s": account.time_s,
        } | self.tuning.to_json()

    def check_unchanged(self, goal: GoalChanges) -> None:
        if flags := goal.flags():
            raise InputError(
                f"{flags[0]}: {self.lease.name} is a tuning, which answers only its own goal ({self.tuning.goal}). "
                "Give the new goal to `sweepctl tune`."
            )

    def recommended(self) -> Setting:
        """What `exec --best` applies: a setting that keeps the tuning's limit by itself."""
        outcome = self.tuning.outcome
        if self.tuning.max_slowdown_pct is None:
            raise InputError(
                f"The tuning {self.lease.name} had objectives as its only limit, and no one setting keeps those. "
                "Run the server under `sweepctl tune` again."
            )
        if not outcome.comparisons:
            raise InputError(
                f"The tuning {self.lease.name} ({self.lease.id}) compared no setting with the baseline, so it has no "
                f"answer. `sweepctl report {self.lease.id}` says why."
            )
        return outcome.setting if outcome.tuned is not None else self._within_limit(outcome.setting)

    def _within_limit(self, setting: Setting) -> Setting:
        """Release 0.2 stored the longest phase's setting. If that may pass the limit, give one that cannot."""
        outcome, limit_pct = self.tuning.outcome, self.tuning.max_slowdown_pct or 0.0
        if outcome.signal in (Signal.WORK, Signal.DRAM, Signal.LATENCY) and all(
            phase.setting == setting and (phase.slowdown_pct or 0.0) <= limit_pct for phase in outcome.phases
        ):
            return setting
        top_mhz = max((span.achieved_mhz or 0.0 for span in self.tuning.timeline), default=0.0)
        if setting.graphics_mhz is None or not top_mhz or outcome.signal in (Signal.BUSY_TIME, Signal.LATENCY):
            return Setting()
        least_mhz = math.ceil(top_mhz / (1 + limit_pct / 100) + HALF_CLOCK_STEP_MHZ)
        return Setting(max(setting.graphics_mhz, min(least_mhz, round(top_mhz))), None, setting.power_limit_w)

    def expectation(self, gpus: int) -> Expectation:
        outcome, lease = self.tuning.outcome, self.lease
        power_w = outcome.fixed_power_w and outcome.fixed_power_w * gpus / len(lease.uuids)
        baseline = Baseline(**lent.baseline) if (lent := LenderReadings.of(lease.account)) else Baseline()
        saving_pct, interval_pct = outcome.fixed_saving_pct, outcome.fixed_saving_ci_pct
        return Expectation(lease.id, lease.name, power_w, saving_pct, interval_pct, baseline)

    def caveats(self) -> list[str]:
        return [] if self.lease.owner == caller_name() else [f"{self.lease.name} is {self.lease.owner}'s tuning."]


def tuning_of(lease: LeaseRecord) -> StoredTuning:
    """From a listing's record, which lacks the details."""
    whole = lease_now(lease)
    return StoredTuning(whole, tuning_in(whole))


def earlier_tuning(name: str, gpu: GpuInfo, uid: int | None = None) -> StoredTuning | None:
    """The user's newest of this name that learned something, on this model of card, and simulated only if it is."""
    owner = caller_name() if uid is None else user_name(uid)
    for lease in recorded_leases(Selection(name=name, kind=TUNINGS, owner=owner, limit=MOST_EARLIER)):
        same_card = (lease.gpu_name, lease.origin) == (gpu.name, gpu.origin)
        if same_card and lease.account.saved_j is not None:
            return tuning_of(lease)
    return None


def report_page(stored: StoredTuning) -> str:
    from orchestrator.tuning.report import tuning_page

    return tuning_page(stored.lease, stored.tuning)

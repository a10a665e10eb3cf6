"""Stored tunings: finding one, its report, the setting that it recommends, and the start that it gives the next job."""

from dataclasses import dataclass

from orchestrator.analysis.goal_changes import GoalChanges
from orchestrator.app.leasing import find_recorded, recorded_leases
from orchestrator.errors import InputError
from orchestrator.hardware import GpuInfo
from orchestrator.lease.records import LeaseKind, LeaseRecord
from orchestrator.lease.saving import Expectation
from orchestrator.lease.selection import Selection
from orchestrator.records import Json
from orchestrator.search.tuner.records import PhaseSummary
from orchestrator.tuning.card import mean_of_known
from orchestrator.tuning.record import Tuning, tuning_in
from orchestrator.users import caller_name

DOMINANT_SHARE = 0.9
MOST_EARLIER = 50
"""How many tunings of one name are looked through for one that made a comparison."""


@dataclass(frozen=True)
class Stored:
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

    def recommended(self) -> PhaseSummary:
        """What `exec --best` applies: the longest phase's setting, with what it is believed to do to that phase."""
        phase = self.tuning.main_phase
        if phase is None or not self.tuning.outcome.comparisons:
            raise InputError(
                f"The tuning {self.lease.name} ({self.lease.id}) compared no setting with the baseline, so it has no "
                f"answer. `sweepctl report {self.lease.id}` says why."
            )
        return phase

    def expectation(self, gpus: int) -> Expectation:
        """A saving is expected of the fixed setting only if its phase was nearly all of the job."""
        phase, lease = self.recommended(), self.lease
        share = phase.time_s / self.tuning.outcome.time_s
        held = [span for span in self.tuning.timeline if (span.phase, span.setting) == (phase.phase, phase.setting)]
        power_w = mean_of_known(span.power_w for span in held)
        if share < DOMINANT_SHARE or power_w is None or phase.energy_saving_pct is None:
            return Expectation(lease.id, lease.name, None, None, None)
        return Expectation(
            lease.id, lease.name, power_w * gpus / len(lease.uuids), share * phase.energy_saving_pct, None
        )

    def caveats(self) -> list[str]:
        """What to say when one fixed setting takes the place of the tuner."""
        phase, limit_pct = self.recommended(), self.tuning.max_slowdown_pct
        caveats = []
        if self.lease.owner != caller_name():
            caveats.append(f"{self.lease.name} is {self.lease.owner}'s tuning.")
        if len({one.setting for one in self.tuning.outcome.phases}) > 1:
            caveats.append(
                f"{self.lease.name} had phases with settings of their own. {phase.setting} is that of the longest, "
                "and may slow the others more."
            )
        if phase.slowdown_pct is not None and phase.slowdown_pct > limit_pct:
            caveats.append(
                f"{phase.setting} slows its phase by about {phase.slowdown_pct:.1f}%. The tuner kept the whole job "
                f"within {limit_pct:g}% by spending part of it at other settings."
            )
        return caveats


def _with_details(lease: LeaseRecord) -> Stored:
    whole = next(iter(recorded_leases(Selection(id=lease.id))), lease)
    return Stored(whole, tuning_in(whole))


def find_tuning(reference: str) -> Stored | None:
    found = find_recorded(reference, LeaseKind.TUNE)
    return None if found is None else _with_details(found)


def earlier_tuning(name: str, gpu: GpuInfo) -> Stored | None:
    """The caller's newest of this name that learned something, on this model of card. A model's never serves a card."""
    for lease in recorded_leases(Selection(name=name, kind=LeaseKind.TUNE, owner=caller_name(), limit=MOST_EARLIER)):
        same_card = (lease.gpu_name, lease.origin) == (gpu.name, gpu.origin)
        if same_card and lease.account.saved_j is not None:
            return _with_details(lease)
    return None


def report_page(stored: Stored) -> str:
    from orchestrator.report.tuning import tuning_page

    return tuning_page(stored.lease, stored.tuning)

"""A tuning's use of its lease: applying settings so that no failure reaches the job, and passing on the account."""

from dataclasses import replace

from orchestrator.errors import InputError, SweepctlError
from orchestrator.lease.borrowed import Lease
from orchestrator.records import Setting
from orchestrator.search.tuner.records import Decision, Observation
from orchestrator.tuning.loop import Loop

REPORT_PERIODS_S = (3.0, 60.0)
REPORT_SHARE = 0.05
"""An account carries the whole timeline, so the wait between two grows with the job's age, within these bounds."""


class LeaseSetter:
    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._refusal: str | None = None
        self._given_up: str | None = None

    @property
    def can_set(self) -> bool:
        return self._given_up is None and self._lease.ended is None

    @property
    def setting(self) -> Setting:
        return self._lease.setting if self.can_set else Setting()

    def apply(self, setting: Setting) -> None:
        try:
            self._lease.apply(setting)
        except (SweepctlError, OSError) as error:
            if isinstance(error, InputError) and not setting.untouched:
                self._refusal = f"{setting} was refused. {error}"
            else:
                self.give_up(str(error))

    def give_up(self, reason: str) -> None:
        """The GPUs go back, and the job runs on."""
        if self.can_set:
            self._given_up = reason
            self._lease.release()

    def notes(self) -> list[str]:
        """Ask before the lease is released in the ordinary way."""
        notes = [self._refusal] if self._refusal else []
        if reason := self._given_up or (self._lease.ended and self._lease.ended.reason):
            notes.append(f"The tuning stopped before the job did. {reason}")
        return notes


class Reporter:
    """A follower of the loop that keeps `status` and `savings` up to date."""

    def __init__(self, lease: Lease, setter: LeaseSetter, loop: Loop) -> None:
        self._lease = lease
        self._setter = setter
        self._loop = loop
        self._due_s = 0.0

    def __call__(self, seen: Observation, decision: Decision) -> None:
        age_s = self._loop.observer.time_s
        if age_s < self._due_s:
            return
        shortest_s, longest_s = REPORT_PERIODS_S
        self._due_s = age_s + min(longest_s, max(shortest_s, REPORT_SHARE * age_s))
        account = self._loop.account(self._loop.tuning(self._setter.notes()))
        doing = {"phase": decision.phase, "state": decision.state, "reason": decision.reason}
        self._lease.report(replace(account, summary=account.summary | doing))

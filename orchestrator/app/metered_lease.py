"""Some work under one setting, and the account of it. `exec` and `orchestrator.hold` are both this."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from orchestrator.app.choosing import Choice
from orchestrator.app.leasing import open_lease
from orchestrator.gpu.device import GpuInfo
from orchestrator.lease.borrowed import Lease
from orchestrator.lease.records import Account, Terms
from orchestrator.lease.saving import Saving, estimate
from orchestrator.meter.tally import Sum, Tally
from orchestrator.records import Json, Setting

LOOK_S = 1.0
"""How often `look` wants calling."""
ACCOUNT_PERIOD_S = 10.0
START_PATIENCE_S = 30.0
READ_PATIENCE_S = 0.5
LAST_READ_PATIENCE_S = 2.0
LEAST_COVERAGE = 0.98
"""Of the time. With less the energy is not the job's, and is given only as a lower bound."""
SLACK_S = 0.25
"""The readings are taken just outside the work, by a process that may have to wait for a core."""
SHORT_S = 2.0
"""Under this, the sensor's 100 ms steps can put the figure several percent off."""


@dataclass
class Outcome:
    """The figures so far. They are final once the work has ended."""

    setting: Setting
    gpus: list[GpuInfo] = field(repr=False)
    lease: str | None = None
    """Its id. There is none where nothing is set."""
    time_s: float = 0.0
    energy_j: float | None = None
    power_w: float | None = None
    energy_at_least_j: float | None = None
    """What was metered, where the driver failed for part of the time."""
    held_s: float | None = None
    """For how long the setting was in force."""
    ended_early: str | None = None
    """Why the setting did not last."""
    restored: bool = True
    saved_j: float | None = None
    saved_ci_j: tuple[float, float] | None = None
    best: str | None = None
    """The id of the sweep or tuning whose answer this is."""
    warnings: list[str] = field(default_factory=list)

    @property
    def rough(self) -> bool:
        return self.time_s < SHORT_S

    def to_json(self) -> Json:
        return vars(self) | {"setting": self.setting.to_json(), "gpus": [gpu.uuid for gpu in self.gpus]}


class MeteredLease:
    """Making one waits for the grant, or raises the refusal. After that nothing here raises."""

    def __init__(self, terms: Terms, choice: Choice, gpus: list[GpuInfo], tell: Callable[[str], None]) -> None:
        self._expected, self._tell = choice.expected, tell
        self.outcome = Outcome(Setting(), gpus, best=None if choice.expected is None else choice.expected.source)
        for warning in choice.warnings:
            self._warn(warning)
        self._tally = Tally([gpu.uuid for gpu in gpus])
        self._lease: Lease | None = None
        try:
            if choice.setting:
                self._lease = open_lease(replace(terms, setting=choice.setting), gpus, tell)
                self.outcome.setting, self.outcome.lease = self._lease.setting, self._lease.grant.id
            self._first = self._tally.read(START_PATIENCE_S)
        except BaseException:
            self.abandon()
            raise
        self._began_s = self._accounted_s = time.monotonic()
        self._sums: Sequence[Sum] = []
        self._sums_held: Sequence[Sum] = []

    def abandon(self) -> None:
        """The work could not start."""
        self._tally.close()
        if self._lease:
            self._lease.close(Account(final=True))

    def _warn(self, text: str) -> None:
        self.outcome.warnings.append(text)
        self._tell(text)

    def _read(self, patience_s: float) -> None:
        outcome = self.outcome
        outcome.time_s = time.monotonic() - self._began_s
        if self._first is not None and (sums := self._tally.read(patience_s)) is not None:
            self._sums = [now.since(first) for now, first in zip(sums, self._first, strict=True)]
        if self._lease and outcome.ended_early is None:
            outcome.ended_early = self._lease.ended_early
            self._sums_held, outcome.held_s = self._sums, outcome.time_s
        metered_s = min((one.metered_s for one in self._sums), default=0.0)
        metered_j = sum(one.energy_j for one in self._sums) if metered_s > 0 else None
        complete = metered_s >= LEAST_COVERAGE * outcome.time_s - SLACK_S
        outcome.energy_j, outcome.energy_at_least_j = (metered_j, None) if complete else (None, metered_j)
        outcome.power_w = None if outcome.energy_j is None else outcome.energy_j / metered_s

    def _saving(self) -> Saving:
        if self._expected is None or self._lease is None or not self._sums_held:
            return Saving()
        metered_s = min(one.metered_s for one in self._sums_held)
        return estimate(self._expected, self._lease.grant.gpus, [one.energy_j for one in self._sums_held], metered_s)

    def _account(self, exit_status: int | None = None, final: bool = False) -> Account:
        outcome = self.outcome
        outcome.saved_j, outcome.saved_ci_j, _ = self._saving()
        by_gpu = {gpu.uuid: one.energy_j for gpu, one in zip(outcome.gpus, self._sums, strict=False) if one.metered_s}
        return Account(
            time_s=outcome.time_s,
            energy_j=sum(by_gpu.values()) if by_gpu else None,
            gpu_energy_j=by_gpu,
            power_w=outcome.power_w,
            saved_j=outcome.saved_j,
            saved_ci_j=outcome.saved_ci_j,
            basis=outcome.best,
            exit_status=exit_status,
            final=final,
        )

    def look(self) -> None:
        just_ended = self._lease and self._lease.ended and self.outcome.ended_early is None
        if just_ended or time.monotonic() - self._accounted_s >= ACCOUNT_PERIOD_S:
            self._accounted_s = time.monotonic()
            self._read(READ_PATIENCE_S)
            if self._lease:
                self._lease.report(self._account())

    def finish(self, exit_status: int | None = None) -> Outcome:
        outcome = self.outcome
        self._read(LAST_READ_PATIENCE_S)
        self._tally.close()
        if self._lease:
            self._lease.close(self._account(exit_status, final=True))
            outcome.ended_early = self._lease.ended_early  # the news may have crossed our release
            outcome.restored = bool(self._lease.ended and self._lease.ended.restored)
        if warning := self._saving().warning:
            self._warn(warning)
        if outcome.energy_j is None:
            self._warn("The GPU's energy could not be read for all of the time, so the job's total is unknown.")
        elif outcome.rough:
            outcome.warnings.append("The energy of so short a job is rough. `sweepctl measure` is made for that.")
        return outcome

"""What is asked for, granted and accounted, and which records a reader wants."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from enum import StrEnum, auto
from operator import attrgetter
from typing import Self

from orchestrator.hardware import GpuInfo
from orchestrator.knobs import Value
from orchestrator.records import Json, Origin, Setting, State
from orchestrator.units import energy_text, finite

LARGEST_DETAILS_BYTES = 512 << 10
LARGEST_SUMMARY_BYTES = 8 << 10
SAVED_ON = "saved_on"
"""The key in an account's summary of the GPUs to which its saving belongs."""
SAVING_NOTE = "saving_note"
"""The key in an account's summary of why it claims no saving, or none for some of its GPUs."""
LENT = "lent"
"""The key in an account's summary of what the lender itself saw. No borrower can write it."""
Asked = Mapping[str, float | str]
"""For some knobs, by name, a value as a spec may write it: 1200, "1.2GHz", "70%" or "max"."""


class LeaseKind(StrEnum):
    """What the borrower is."""

    EXEC = auto()
    PYTHON = auto()
    TUNE = auto()
    SWEEP = auto()
    AUTO = auto()
    """The daemon's own tuning of a job that did not ask. It gives way to any other."""

    @property
    def is_tuning(self) -> bool:
        return self in (LeaseKind.TUNE, LeaseKind.AUTO)


TUNINGS = f"{LeaseKind.TUNE},{LeaseKind.AUTO}"
"""As the kind of a selection."""


def asked_for(setting: Setting) -> dict[str, float]:
    return {knob.name: value for knob, value in setting.items()}


def new_lease_id() -> str:
    return "l" + os.urandom(5).hex()


@dataclass(frozen=True)
class Terms:
    name: str
    kind: LeaseKind
    gpus: Sequence[str]
    """Whole UUIDs, since lender and borrower may number the cards differently."""
    setting: Asked = field(default_factory=dict)
    """The first setting. With none, the GPUs stay as found until one is applied."""
    wait: bool = False
    duration_s: float | None = None
    attach: Sequence[int | str] = ()
    """Other users' processes that are the job's, as those that Docker starts are. Site policy must allow it."""
    mechanism: str = "auto"
    for_uid: int | None = None
    """The user on whose behalf root asks. The lease is theirs, and so must the GPUs' processes be."""
    for_pid: int | None = None
    """The borrower's own process that starts the job, if that is not the one that asks."""
    resumes: str | None = None
    """The id of the borrower's lease that has ended and is to go on, with its record."""
    attach_if_allowed: Sequence[str] = ()
    """Those that the sweep whose answer is applied took for the job's. Where policy forbids it, they are left out."""
    slurm_job: int | None = None
    """The Slurm job that it is for, or is asked for within. It names the owner's row in the account, and no more."""


@dataclass(frozen=True)
class Applied:
    setting: Setting
    """With each value moved to the nearest that the cards take."""
    writes: list[dict[str, Value]]
    """For each GPU, what was written to each control."""

    def to_json(self) -> Json:
        return {"setting": self.setting.to_json(), "writes": self.writes}

    @classmethod
    def from_json(cls, data: Json) -> Self:
        writes = [{name: tuple(value) for name, value in one.items()} for one in data["writes"]]
        return cls(Setting.of(data["setting"]), writes)


@dataclass(frozen=True)
class Grant:
    id: str
    gpus: list[GpuInfo]
    """As found, under any hold."""
    choices: dict[str, list[float]]
    """For each knob that the cards have, ascending, the values that site policy allows now."""
    applied: Applied
    ends_at: float | None = None

    def to_json(self) -> Json:
        return vars(self) | {"gpus": [asdict(gpu) for gpu in self.gpus], "applied": self.applied.to_json()}

    @classmethod
    def from_json(cls, data: Json) -> Self:
        gpus = [GpuInfo.from_json(gpu) for gpu in data["gpus"]]
        return cls(data["id"], gpus, data["choices"], Applied.from_json(data["applied"]), data["ends_at"])


@dataclass(frozen=True)
class Account:
    """What the borrower measured, from the start of the job until now."""

    time_s: float | None = None
    energy_j: float | None = None
    gpu_energy_j: dict[str, float] = field(default_factory=dict)
    """The same by UUID, where it is known."""
    power_w: float | None = None
    """The draw of late."""
    saved_j: float | None = None
    """An estimate. None where there is no ground for one."""
    saved_ci_j: tuple[float, float] | None = None
    basis: str | None = None
    """What the estimate rests on, such as a sweep's id."""
    exit_status: int | None = None
    summary: Json = field(default_factory=dict)
    """A few figures, which every listing carries."""
    details: Json = field(default_factory=dict)
    """Whatever is bulky, such as a timeline. Only a lease that is asked for by itself carries them."""
    final: bool = False

    @classmethod
    def from_json(cls, data: Json) -> Self:
        account = cls(**{one.name: data[one.name] for one in fields(cls) if one.name in data})
        if account.saved_ci_j is None:
            return account
        low_j, high_j = account.saved_ci_j
        return replace(account, saved_ci_j=(low_j, high_j))


@dataclass(frozen=True)
class LenderReadings:
    """What the lender's own readings show of the time for which a lease was in force."""

    time_s: float = 0.0
    energy_j: dict[str, float] = field(default_factory=dict)
    """By UUID."""
    highest_j: float = 0.0
    """What the GPUs would have used at their highest limits."""
    baseline: Json = field(default_factory=dict)
    """The first GPU as it was found, as `gpu.standing.Baseline` has it."""
    watched_j: float = 0.0
    """The part of the energy that is in the node's account too."""
    job: str | None = None
    """The job's id there."""

    def plus(self, later: "LenderReadings") -> "LenderReadings":
        energy_j = Counter(self.energy_j) + Counter(later.energy_j)
        return LenderReadings(
            self.time_s + later.time_s,
            dict(energy_j),
            self.highest_j + later.highest_j,
            later.baseline,
            self.watched_j + later.watched_j,
            self.job or later.job,
        )

    @classmethod
    def of(cls, account: Account) -> "LenderReadings | None":
        """None for a record whose lender took no readings."""
        try:
            return cls(**account.summary[LENT])
        except (KeyError, TypeError):
            return None

    def entered_in(self, account: Account) -> Account:
        """A saving that no work on these GPUs can have made is left out."""
        account = replace(account, summary=account.summary | {LENT: asdict(self)})
        if account.saved_j is not None and abs(account.saved_j) > self.highest_j:
            return replace(account, saved_j=None, saved_ci_j=None)
        if account.saved_ci_j is not None:
            low_j, high_j = account.saved_ci_j
            return replace(account, saved_ci_j=(max(low_j, -self.highest_j), min(high_j, self.highest_j)))
        return account


@dataclass
class LeaseRecord:
    id: str
    name: str
    kind: LeaseKind
    state: State
    """Waiting, running, done once it is given back or its time is up, cancelled, or else failed."""
    owner: str
    host: str
    gpu_uuid: str
    """Several are joined by commas."""
    created_at: float
    reason: str | None = None
    origin: str = Origin.MEASURED
    gpu_name: str | None = None
    driver: str | None = None
    setting: Setting = field(default_factory=Setting)
    """The latest."""
    granted_at: float | None = None
    ended_at: float | None = None
    account: Account = field(default_factory=Account)

    @property
    def uuids(self) -> list[str]:
        return self.gpu_uuid.split(",") if self.gpu_uuid else []

    @property
    def simulated(self) -> bool:
        return self.origin != Origin.MEASURED

    def without_details(self) -> "LeaseRecord":
        return replace(self, account=replace(self.account, details={}))

    def to_json(self) -> Json:
        """Flat, as the table has it."""
        own = {name: value for name, value in vars(self).items() if name != "account"}
        return own | {"setting": self.setting.to_json()} | vars(self.account)

    @classmethod
    def from_json(cls, data: Json) -> Self:
        record = cls(**{one.name: data[one.name] for one in fields(cls) if one.name in data})
        record.kind, record.state = LeaseKind(data["kind"]), State(data["state"])
        record.setting, record.account = Setting.of(data["setting"]), Account.from_json(data)
        return record


def _percent_text(lease: LeaseRecord, name: str) -> str | None:
    """The summary is the borrower's own word, and may hold anything."""
    summary = lease.account.summary
    if (pct := finite(summary.get(f"{name}_pct"))) is None:
        return None
    match summary.get(f"{name}_ci_pct"):
        case [low, high] if None not in (ends := (finite(low), finite(high))):
            return f"{pct:.1f}% ({ends[0]:.1f} to {ends[1]:.1f})"
    return f"{pct:.1f}%"


def lease_note(lease: LeaseRecord, joules_text: Callable[[float], str] = energy_text) -> str:
    parts = [lease.reason] if lease.reason else []
    saving, slowdown = _percent_text(lease, "energy_saving"), _percent_text(lease, "slowdown")
    if saving and slowdown:
        parts.append(f"saving {saving}, slowdown {slowdown}")
    elif lease.account.saved_j is not None:
        parts.append(f"saved about {joules_text(lease.account.saved_j)}")
    return "; ".join([*(part.removesuffix(".") for part in parts[:-1]), *parts[-1:]])


@dataclass(frozen=True)
class Selection:
    id: str | None = None
    """An id or its start. Only a selection by id carries the accounts' details."""
    name: str | None = None
    kind: str | None = None
    """Several are joined by commas."""
    owner: str | None = None
    since: float | None = None
    """Those that had not ended by this time."""
    limit: int | None = None
    before: tuple[float, str] | None = None
    """The time of creation and the id of the last lease on the page before."""

    def holds_for(self, lease: LeaseRecord) -> bool:
        if self.id is not None and not lease.id.startswith(self.id):
            return False
        if self.since is not None and lease.ended_at is not None and lease.ended_at < self.since:
            return False
        if self.before is not None and (lease.created_at, lease.id) >= self.before:
            return False
        if self.kind is not None and lease.kind not in self.kind.split(","):
            return False
        return self.name in (None, lease.name) and self.owner in (None, lease.owner)

    def among(self, leases: Iterable[LeaseRecord]) -> list[LeaseRecord]:
        """Newest first. Of two records of one lease, the later in `leases` counts."""
        latest = {lease.id: lease for lease in leases}
        found = sorted(filter(self.holds_for, latest.values()), key=attrgetter("created_at", "id"), reverse=True)
        found = found[: self.limit]
        return found if self.id else [lease.without_details() for lease in found]

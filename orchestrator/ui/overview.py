"""What the live page shows: the daemon, each GPU with whoever has it, the queue, and a search of all on record."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from orchestrator.errors import InputError, SweepctlError, suggest
from orchestrator.holds import holding
from orchestrator.holds.records import Holdings, HoldStatus
from orchestrator.job.neighbours import Resident, residents
from orchestrator.leases import leasing
from orchestrator.leases.records import LeaseKind, LeaseRecord, Selection
from orchestrator.meter.monitor import Seen, Watched
from orchestrator.paths import Home
from orchestrator.records import ENDED, Json, State
from orchestrator.results import listing
from orchestrator.results.listing import Filter
from orchestrator.status import Status, quarantine_text
from orchestrator.transport import Client
from orchestrator.usage.savings import usage_service

T = TypeVar("T")
Work = Status | LeaseRecord
PING_TIMEOUT_S = 3.0
MOST_ENDED = 8
LOOKED_BACK = 100
"""Records come in the order in which they were made, and what has just ended may have been made well before others."""
KINDS = ("sweep", "tuning", "lease")


@dataclass(frozen=True)
class Daemon:
    version: str | None = None
    """None if none answers."""
    simulate: str | None = None
    hangs: bool = False
    """It takes connections and answers nothing, so every other question to it would wait too."""
    problems: Sequence[str] = ()
    quarantine: dict[str, str] = field(default_factory=dict)
    """Why a GPU is not back as it was found, by its UUID."""


@dataclass(frozen=True)
class GpuPanel:
    gpu: Watched
    holders: list[Work]
    holds: list[HoldStatus]
    processes: list[Resident]
    quarantine: str | None
    jobs: list[Json]
    """As the node's account has them."""


@dataclass(frozen=True)
class Overview:
    daemon: Daemon
    problems: list[str]
    cards: list[GpuPanel]
    gpu_problems: list[str]
    other_holds: list[HoldStatus]
    """Of GPUs that the driver does not show."""
    running: list[Work]
    queue: list[Work]
    """What waits, is paused or is due to recur. Oldest first."""
    ended: list[Work]
    """Newest first."""
    complete: bool
    """Whether sweeps and leases could be listed. If not, an empty list does not mean that there are none."""


def daemon_now() -> Daemon:
    home = Home.find()
    client = Client.find(home)
    try:
        health = (client or Client.require(home)).ping(PING_TIMEOUT_S)
    except SweepctlError as error:
        # Doing without a daemon is no fault. One that hangs, or that this user may not reach, is.
        worth_telling = client is not None or error.exit_status == 2
        return Daemon(hangs=client is not None, problems=[str(error)] if worth_telling else [])
    problems = [*health.problems, *filter(None, [health.database_problem])]
    return Daemon(health.version, health.simulate, False, problems, health.quarantine)


def _card(
    gpu: Watched, running: Sequence[Work], holds: Sequence[HoldStatus], daemon: Daemon, jobs: Sequence[Json]
) -> GpuPanel:
    uuid = gpu.info.uuid
    return GpuPanel(
        gpu,
        [work for work in running if uuid in work.uuids and not work.simulated],
        [status for status in holds if status.hold.gpu_uuid == uuid],
        residents(gpu.reading.clients or (), ()) if gpu.reading else [],
        daemon.quarantine.get(uuid),
        [job for job in jobs if job["gpu_uuid"] == uuid],
    )


def _is_to_come(work: Work) -> bool:
    return work.state != State.RUNNING and (work.state not in ENDED or bool(getattr(work, "recurs_at", None)))


def _recent_sweeps() -> list[Status]:
    statuses = listing.listing(everything=False, recent=2 * LOOKED_BACK).statuses
    unfinished = sum(status.state not in ENDED for status in statuses)
    if unfinished <= LOOKED_BACK:
        return statuses
    return listing.listing(everything=False, recent=unfinished + LOOKED_BACK).statuses


def overview(seen: Seen) -> Overview:
    """A part that cannot be read becomes a problem, and leaves the others."""
    daemon = daemon_now()
    problems, missed = list(daemon.problems), []

    def attempt(what: str, read: Callable[[], T], otherwise: T) -> T:
        if daemon.hangs:
            return otherwise
        try:
            return read()
        except SweepctlError as error:
            missed.append(f"The {what} cannot be listed. {error}")
            return otherwise

    sweeps: list[Status] = attempt("sweeps", _recent_sweeps, [])
    leases: list[LeaseRecord] = attempt("leases", leasing.active_leases, [])
    newest = Selection(limit=LOOKED_BACK + len(leases))
    past: list[LeaseRecord] = attempt("past leases", lambda: leasing.recorded_leases(newest), [])
    holdings = attempt("holds", holding.current, Holdings([], []))
    jobs: list[Json] = attempt("jobs", lambda: usage_service().call("jobs"), []) if daemon.version else []

    # A sweep without sudo has a lease too, which would only show it twice.
    lent = {lease.id: lease for lease in [*leases, *(lease for lease in past if lease.ended_at is not None)]}
    works: list[Work] = [*sweeps, *(lease for lease in lent.values() if lease.kind != LeaseKind.SWEEP)]
    works.sort(key=lambda work: work.created_at)
    running = [work for work in works if work.state == State.RUNNING]
    ended = sorted((w for w in works if w.state in ENDED), key=lambda work: -(work.ended_at or work.created_at))

    shown = {gpu.info.uuid for gpu in seen.gpus}
    problems += [quarantine_text(uuid, why) for uuid, why in daemon.quarantine.items()]
    problems += [
        f"{status.label} left {uuid} changed. Put it back with `sweepctl restore`."
        for status in sweeps
        for uuid in status.quarantined
        if uuid not in daemon.quarantine
    ]
    return Overview(
        daemon,
        [*problems, *missed, *holdings.warnings],
        [_card(gpu, running, holdings.holds, daemon, jobs) for gpu in seen.gpus],
        seen.problems,
        [status for status in holdings.holds if status.hold.gpu_uuid not in shown],
        running,
        list(filter(_is_to_come, works)),
        ended[:MOST_ENDED],
        complete=not (daemon.hangs or missed),
    )


def kind_of(work: Work) -> str:
    if isinstance(work, Status):
        return "sweep"
    return "tuning" if work.kind.is_tuning else "lease"


def _text_of(work: Work) -> str:
    tags = work.tags if isinstance(work, Status) else []
    fields = (work.id, work.name, work.owner, work.host, work.gpu_name, work.origin, work.state, *tags)
    return "\n".join(filter(None, fields)).casefold()


def _has(work: Work, word: str) -> bool:
    # Any few digits are likely to be somewhere in a UUID, so only its start counts.
    in_uuid = word.startswith("gpu-") and any(uuid.casefold().startswith(word) for uuid in work.uuids)
    return in_uuid or word in _text_of(work)


def search(words: str, kind: str | None, wanted: Filter) -> list[Work]:
    """Newest first. Each word must be a part of the id, name, owner, node, GPU, origin, state or a tag."""
    if kind is not None and kind not in KINDS:
        raise InputError(f"kind: {kind[:60]!r} is not known. {suggest(kind, KINDS)}")
    found: list[Work] = []
    if kind in (None, "sweep"):
        found += listing.listing(everything=True, wanted=wanted).statuses
    if kind != "sweep":
        leases = filter(wanted.passes, leasing.each_recorded(Selection()))
        found += [lease for lease in leases if lease.kind != LeaseKind.SWEEP and kind in (None, kind_of(lease))]
    each_word = words.casefold().split()
    return sorted((w for w in found if all(_has(w, word) for word in each_word)), key=lambda work: -work.created_at)

"""What the live page shows: the daemon, each GPU with whoever has it, the queue, and a search of all on record."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from orchestrator.errors import InputError, SweepctlError, suggest
from orchestrator.holds import holding
from orchestrator.holds.records import Holdings, HoldStatus
from orchestrator.job.neighbours import Resident, residents
from orchestrator.leases import leasing
from orchestrator.leases.records import LeaseKind, LeaseRecord, Selection
from orchestrator.meter.monitor import Seen, Watched
from orchestrator.paths import Home
from orchestrator.records import ACTIVE, ENDED, Json, State
from orchestrator.results import listing
from orchestrator.status import Status, quarantine_text
from orchestrator.transport import Client
from orchestrator.usage.service import usage_service

T = TypeVar("T")
Work = Status | LeaseRecord
PING_TIMEOUT_S = 3.0
MOST_ENDED = 8
LOOKED_BACK = 100
"""Records come in the order in which they were made, and what has just ended may have been made well before others."""
HANGS = "The daemon is not answering. It may be stopped or overloaded: see `systemctl status sweepctl`."
GPU_NUMBER = re.compile(r"\bgpu ?(\d{1,2})(?!\S)")
SHORTEST_UUID_PART = 6
"""Fewer digits are likely to be somewhere in any UUID."""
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
        return Daemon(hangs=client is not None, problems=[HANGS if client else str(error)] if worth_telling else [])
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


def overview(seen: Seen, daemon: Daemon) -> Overview:
    """A part that cannot be read becomes a problem, and leaves the others."""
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
    is_part = len(word) >= SHORTEST_UUID_PART or word.startswith("gpu-")
    return word in _text_of(work) or (is_part and any(word in uuid.casefold() for uuid in work.uuids))


def gpu_numbers(work: Work, known: Mapping[str, int]) -> list[int]:
    """A lease records only UUIDs. `known` has the numbers of this node's."""
    if isinstance(work, Status) and work.gpu_indices:
        return work.gpu_indices
    return [known[uuid] for uuid in work.uuids] if not work.simulated and set(work.uuids) <= set(known) else []


def active_at(work: Work) -> float:
    return time.time() if work.state in ACTIVE else work.ended_at or work.created_at


class Search(NamedTuple):
    words: str = ""
    """Each must be `GPU` with its number, or a part of the id, name, owner, node, GPU, origin, state or a tag."""
    kind: str | None = None
    state: str | None = None
    active_since: float = 0.0


def search(wanted: Search, known_numbers: Mapping[str, int]) -> list[Work]:
    """What is going on, and then what ended last."""
    for name, value, choices in (("kind", wanted.kind, KINDS), ("state", wanted.state, list(map(str, State)))):
        if value is not None and value not in choices:
            raise InputError(f"{name}: {value[:60]!r} is not known. {suggest(value, choices)}")
    found: list[Work] = []
    if wanted.kind in (None, "sweep"):
        found += listing.listing(everything=True).statuses
    if wanted.kind != "sweep":
        leases = leasing.each_recorded(Selection(since=wanted.active_since or None))
        found += [lease for lease in leases if lease.kind != LeaseKind.SWEEP and wanted.kind in (None, kind_of(lease))]
    text = wanted.words.casefold()
    words, cards = GPU_NUMBER.sub("", text).replace("*", " ").split(), list(GPU_NUMBER.finditer(text))

    def matches(work: Work) -> bool:
        return (
            wanted.state in (None, work.state)
            and active_at(work) >= wanted.active_since
            and all(_has(work, word) for word in words)
            and all(int(card[1]) in gpu_numbers(work, known_numbers) or _has(work, card[0]) for card in cards)
        )

    def rank(work: Work) -> tuple[bool, float]:
        return work.state in ACTIVE, work.ended_at or work.created_at

    return sorted(filter(matches, found), key=rank, reverse=True)

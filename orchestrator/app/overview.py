"""What goes on at this node now: the daemon, each GPU with whoever has it, the queue, and what has just ended."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from orchestrator.app import following, holding, leasing
from orchestrator.daemon.client import Client
from orchestrator.errors import SweepctlError
from orchestrator.gpu.monitor import Seen, Watched
from orchestrator.lease.records import LeaseKind, LeaseRecord
from orchestrator.lease.selection import Selection
from orchestrator.paths import Home
from orchestrator.records import ENDED, State
from orchestrator.scheduler.holds import Holdings, HoldStatus
from orchestrator.status import Status, quarantine_text
from orchestrator.sweep.neighbours import Resident, residents

T = TypeVar("T")
Work = Status | LeaseRecord
PING_PATIENCE_S = 3.0
MOST_ENDED = 8
LOOKED_BACK = 100
"""Records come in the order in which they were made, and what has just ended may have been made well before others."""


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
class Card:
    gpu: Watched
    holders: list[Work]
    hold: HoldStatus | None
    processes: list[Resident]
    quarantine: str | None


@dataclass(frozen=True)
class Overview:
    daemon: Daemon
    problems: list[str]
    cards: list[Card]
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
        answer = (client or Client.require(home)).call("ping", timeout_s=PING_PATIENCE_S)
    except SweepctlError as error:
        # Doing without a daemon is no fault. One that hangs, or that this user may not reach, is.
        worth_telling = client is not None or error.exit_status == 2
        return Daemon(hangs=client is not None, problems=[str(error)] if worth_telling else [])
    problems = [*answer.get("problems", ()), *filter(None, [answer["database_problem"]])]
    return Daemon(answer["version"], answer["simulate"], False, problems, answer["quarantine"])


def _card(gpu: Watched, running: Sequence[Work], holds: Sequence[HoldStatus], daemon: Daemon) -> Card:
    uuid = gpu.info.uuid
    return Card(
        gpu,
        [work for work in running if uuid in work.uuids and not work.simulated],
        next((status for status in holds if status.hold.gpu_uuid == uuid), None),
        residents(gpu.reading.clients or (), ()) if gpu.reading else [],
        daemon.quarantine.get(uuid),
    )


def _is_to_come(work: Work) -> bool:
    return work.state != State.RUNNING and (work.state not in ENDED or bool(getattr(work, "recurs_at", None)))


def _recent_sweeps() -> list[Status]:
    statuses = following.listing(everything=False, recent=2 * LOOKED_BACK).statuses
    unfinished = sum(status.state not in ENDED for status in statuses)
    if unfinished <= LOOKED_BACK:
        return statuses
    return following.listing(everything=False, recent=unfinished + LOOKED_BACK).statuses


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
        [_card(gpu, running, holdings.holds, daemon) for gpu in seen.gpus],
        seen.problems,
        [status for status in holdings.holds if status.hold.gpu_uuid not in shown],
        running,
        list(filter(_is_to_come, works)),
        ended[:MOST_ENDED],
        complete=not (daemon.hangs or missed),
    )

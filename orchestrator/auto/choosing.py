"""Which of the jobs on a node's cards may be tuned, and what that is estimated to be worth. All of it is pure."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from orchestrator.auto.identity import JobProcess
from orchestrator.job.neighbours import any_matches
from orchestrator.processes import ProcessId
from orchestrator.spec.policy import Auto
from orchestrator.tuning.parking import CLOCKED_IDLE
from orchestrator.usage.records import CardReading
from orchestrator.users import user_name

TOO_YOUNG = "it had not run for min_job_time"
SENSITIVITY = 0.8
DEEPEST = 0.2
SAVING_PER_DEPTH = 1.2
"""For the estimate: the share of the busy time that follows the clock, the most that the log of the clock falls, and
the share of the energy that this saves. They are round figures near what the tuner gets on the replayed recordings."""


class Candidate(NamedTuple):
    """A job that may be tuned."""

    process: JobProcess
    uuids: tuple[str, ...]
    is_alone: bool
    """Whether no other job of its owner's is on those cards."""


def _objection(process: JobProcess, auto_: Auto) -> str | None:
    if process.objection or process.uid is None:
        return process.objection
    if process.uid in auto_.except_users or user_name(process.uid) in auto_.except_users:
        return "the site excepts its user"
    return "the site excepts its program" if any_matches(process.names, auto_.except_processes) else None


def _from_neighbours(process: JobProcess, others: Sequence[JobProcess], objections: Mapping[str, str]) -> str | None:
    if any(other.tenant != process.tenant for other in others):
        return "it shares a GPU with another owner's job"
    return "it shares a GPU with a job that is not to be tuned" if any(o.job.id in objections for o in others) else None


def choose(
    present: Mapping[str, Sequence[JobProcess]],
    ages_s: Mapping[ProcessId, float],
    auto_: Auto,
    refusals: Mapping[str, str],
) -> tuple[dict[ProcessId, Candidate], dict[str, str]]:
    """The jobs that may be tuned, and by their ids why the others may not.

    `present` has each card's processes. `refusals` are reasons that are known of some cards and jobs, by UUID or id.
    """
    cards: dict[ProcessId, list[str]] = defaultdict(list)
    firsts: dict[ProcessId, JobProcess] = {}
    objections: dict[str, str] = {}
    for uuid, processes in present.items():
        for process in processes:
            if why := _objection(process, auto_) or refusals.get(process.job.id):
                objections.setdefault(process.job.id, why)
            if process.root and uuid not in cards[process.root]:
                cards[process.root].append(uuid)
                firsts.setdefault(process.root, process)
    chosen: dict[ProcessId, Candidate] = {}
    reasons = dict(objections)
    for root in sorted(firsts, key=lambda root: (-ages_s[root], root)):
        process, uuids = firsts[root], tuple(sorted(cards[root]))
        others = [other for uuid in uuids for other in present[uuid] if other.root != root]
        why = objections.get(process.job.id) or next(filter(None, map(refusals.get, uuids)), None)
        why = why or _from_neighbours(process, others, objections)
        if not why and (older := next((chosen[other.root] for other in others if other.root in chosen), None)):
            why = f"it shares a GPU with its owner's {older.process.job.name}, which is tuned within the limit of both"
        if why := why or (TOO_YOUNG if ages_s[root] < auto_.min_job_time_s else None):
            reasons.setdefault(process.job.id, why)
        else:
            chosen[root] = Candidate(process, uuids, not others)
    return chosen, reasons


class Manner(Enum):
    BATCH = auto()
    NOTEBOOK = auto()
    SERVER = auto()


PARKED_SHARE = {Manner.BATCH: 0.0, Manner.NOTEBOOK: 0.8, Manner.SERVER: 0.3}
"""Of the idle power that follows the clock, the share that parking recovers."""


def could_save_j(reading: CardReading, manner: Manner, busy_share: float, max_slowdown_pct: float) -> float:
    """A rough estimate, from utilisation alone. `busy_share` is the job's usual one."""
    energy_j = reading.energy_j or 0.0
    if manner is not Manner.BATCH:
        return reading.idle_j * CLOCKED_IDLE * PARKED_SHARE[manner] if max_slowdown_pct else 0.0
    if not busy_share:
        return 0.0
    return energy_j * SAVING_PER_DEPTH * min(DEEPEST, math.log1p(max_slowdown_pct / 100 / (SENSITIVITY * busy_share)))

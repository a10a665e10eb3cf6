"""The veto, which holds every policy's proposal to the limit, and the allowance within which policies plan."""

from typing import NamedTuple

from orchestrator.tuning.kind import Evidence
from orchestrator.tuning.ledger import Entry, Figure
from orchestrator.tuning.records import JobKind, Peers

CAUTION = 2.0
LEAST_CAUTION = 0.3
"""Plans keep the estimate CAUTION errors below the limit plus its grace, and LEAST_CAUTION errors below the limit."""
TOLERANCE = 0.005
"""The top of the slowdown's interval may pass the limit by half a point, or by a tenth of a limit under 5%."""
PLANNED_TOLERANCE = 0.8
"""Plans use this share of it, so that the veto seldom has to act."""
RESERVE = 0.01
"""Plans leave this share of the limit unspent, even where the time lost is known exactly."""


def tolerance(limit: float) -> float:
    return min(TOLERANCE, limit / 10)


class Allowance(NamedTuple):
    """What the job may still lose. For a server, seconds are those of the GPU's work, before any queueing."""

    job_s: float
    """The time so far that counts towards the limit."""
    rate: float
    """The share of each further second that may be lost."""
    grace: float
    in_hand_s: float
    """What plans may spend beyond that. It is negative while too much may have been lost."""
    until_veto_s: float
    """The same, up to the point at which the veto acts."""
    steady: bool
    """Whether time saved up may not be spent at once. A request would feel all of it, and so would another rank."""

    @property
    def steady_loss(self) -> float:
        return self.rate + self.grace

    def forbids(self, loss: float, period_s: float) -> bool:
        """Whether a setting that may lose this share of the time must not be in force for the next observation."""
        if self.steady and loss > self.steady_loss * (2 - PLANNED_TOLERANCE):
            return True
        return (loss - self.rate) * period_s > self.until_veto_s


def allowance(entry: Entry, evidence: Evidence, limit: float, of_latency: bool) -> Allowance:
    """`of_latency` says that the phase at hand is judged by measured latency, in which queueing already shows."""
    server = evidence.kind is JobKind.REQUESTS
    job_s = evidence.busy_s if server else evidence.earning_s
    queueing = max(evidence.queueing, evidence.queueing_now) if server and not of_latency else 1.0
    rate, most = limit / (1 + limit), (limit + tolerance(limit)) / (1 + limit + tolerance(limit))
    grace = PLANNED_TOLERANCE * (most - rate)
    lost_s, error_s = entry.lost_s.value, entry.error(entry.lost_s)
    margin_s = max(LEAST_CAUTION * error_s, CAUTION * error_s + entry.lost_s.above - grace * job_s)
    planned_s = max(lost_s + RESERVE * rate * job_s, min(lost_s + margin_s, entry.most_lost_s))
    return Allowance(
        job_s=job_s,
        rate=rate / queueing,
        grace=grace / queueing,
        in_hand_s=(rate * job_s - planned_s) / queueing,
        until_veto_s=(most * job_s - entry.charged_s) / queueing,
        steady=(server and not of_latency) or evidence.peers is not Peers.NONE,
    )


def limit_kept(slowdown: Figure, limit: float) -> bool | None:
    """None if the interval lies across the limit."""
    low_pct, high_pct = slowdown.ci_pct
    if high_pct <= 100 * (limit + tolerance(limit)):
        return True
    return False if low_pct > 100 * limit else None

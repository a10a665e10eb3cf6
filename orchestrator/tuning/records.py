"""What the tuner is told, and what it answers."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from statistics import fmean
from typing import NamedTuple

from orchestrator.gpu.device import Activity
from orchestrator.meter.activity import Signal
from orchestrator.records import Setting
from orchestrator.spec.model import Goal

DEFAULT_SLOWDOWN_PCT = 5.0
PERIOD_S = 0.5
CALM_PERIOD_S = 0.8
"""An observation costs an H100's host up to 6 ms, so they are fewer while nothing is being compared or doubted.

With a longer period, a change of phase could take over 3 s to find.
"""
ADOPTED_PERIOD_S = 2.0
"""The same for a job that the daemon has adopted, since a node has many."""
ADOPTED_SPANS = 120
"""A node's watcher and its daemon both hold the timelines of all adopted jobs."""
IDLE_BELOW_PCT = 0.5
SURELY_BUSY_PCT = 20.0
"""Activity that read zero while utilisation is this high are dead, as DCGM's can be after a fault."""


class Slo(NamedTuple):
    """A percentile objective, such as `ttft p99 < 500ms`."""

    text: str
    metric: str
    """`ttft`, `itl`, `e2e`, or a histogram's own name."""
    percentile: float
    threshold_s: float

    @property
    def counts_waiting(self) -> bool:
        """Whether time in the queue is part of it."""
        return not re.search("itl|inter_token|per_(output_)?token", self.metric)


@dataclass(frozen=True)
class Options:
    """What may be set, and to what end. With neither clocks nor caps the tuner only watches."""

    clocks_mhz: Sequence[int] = ()
    """The graphics clocks that may be asked for. They are tuned if there are any."""
    caps_w: Sequence[float] = ()
    """The power limits that may be asked for. They are tuned if there is no clock, or the clock does not take."""
    goal: Goal = field(default_factory=Goal.model_construct)
    """Without `max_slowdown` the limit is DEFAULT_SLOWDOWN_PCT. `max_power` is for each GPU."""
    gpus: int = 1
    server: bool | None = None
    """Whether the user says that the job serves requests. None leaves it to the evidence."""
    slos: Sequence[Slo] = ()
    rest_of_node_w: float = 0.0
    """What else stays on for as long as the job runs, for each GPU."""
    calm_period_s: float = CALM_PERIOD_S
    """How long an observation lasts while nothing is being compared or doubted."""
    most_spans: int = 600
    """In the timeline. It is an even number."""

    @property
    def limits_slowdown(self) -> bool:
        """Objectives are the only limit, unless one on the slowdown is given too."""
        return not self.slos or self.goal.max_slowdown_pct is not None

    @property
    def max_slowdown_pct(self) -> float:
        return DEFAULT_SLOWDOWN_PCT if self.goal.max_slowdown_pct is None else self.goal.max_slowdown_pct


class JobKind(StrEnum):
    BATCH = "batch"
    """The limit is on its running time."""
    REQUESTS = "requests"
    """It may be waiting for requests, so the limit is on their latency."""


class Peers(StrEnum):
    """Whether the job is a rank that works in step with others, which this tuner does not set."""

    NONE = "none"
    SCHEDULED = "scheduled"
    """It is, and they read the same wall clock."""
    UNSYNCHRONISED = "unsynchronised"
    """It is, and their wall clocks may differ from ours."""
    UNRELATED = "unrelated"
    """Other jobs work on its GPUs. No signal follows the pace of each, so the clock's ratio is all that is known."""


class HostActivity(NamedTuple):
    """What the job's processes did during an observation."""

    cpu_share: float | None = None
    """The share of the time in which the busiest of them computed or waited for a disk."""
    listens: bool | None = None
    """Whether any accepts connections that could be requests. None if they cannot be inspected."""
    peers: Peers = Peers.NONE
    epoch_offset_s: float = 0.0
    """The wall clock less the observation's own."""
    is_notebook: bool = False
    """Whether the GPU's work comes from Jupyter kernels, which run one cell at a time."""


class Latencies(NamedTuple):
    """What one objective's histogram took in."""

    total: float
    late: float
    near: float
    """How many passed the last edge that lies a fifth or more below the threshold."""
    edge_s: float
    """The last bucket's edge within the threshold. What passes it counts as late."""


class Served(NamedTuple):
    """What a server's page showed since the observation before."""

    latencies: tuple[Latencies | None, ...] = ()
    """For each objective. None if the page lacks its histogram."""
    requests: float | None = None
    tokens: float | None = None
    """Those generated, on a server that is known to count them."""
    prompt_tokens: float = 0.0
    waiting: float | None = None
    running: float | None = None
    """These two are numbers of requests, as they last stood."""

    @property
    def present(self) -> float:
        return (self.waiting or 0.0) + (self.running or 0.0)

    @property
    def has_counted(self) -> bool:
        return any((self.requests, self.tokens, self.prompt_tokens, *(new.total for new in self.latencies if new)))

    def then(self, later: "Served") -> "Served":
        def both(first: float | None, second: float | None) -> float | None:
            return second if first is None else first + (second or 0.0)

        latencies = tuple(
            new._replace(total=old.total + new.total, late=old.late + new.late, near=old.near + new.near)
            if old and new
            else new or old
            for old, new in zip(self.latencies, later.latencies, strict=True)
        )
        counts = (both(self.requests, later.requests), both(self.tokens, later.tokens))
        return Served(latencies, *counts, self.prompt_tokens + later.prompt_tokens, later.waiting, later.running)


class Observation(NamedTuple):
    """What happened since the observation before, less than a second ago. Times are on any steady clock."""

    start_s: float
    end_s: float
    energy_j: float | None
    """Of all the job's GPUs together."""
    setting: Setting = Setting()
    """The last one that was applied successfully."""
    achieved_mhz: float | None = None
    counters: Activity = Activity()
    memory_util_pct: float | None = None
    gpu_util_pct: float | None = None
    """It tells busy from idle, and is never taken for the pace."""
    work: float | None = None
    """Units finished in this time: 0 between two progress lines, None if nothing counts the work."""
    work_at_s: float | None = None
    """When the last of them was reported, if that is known better than `end_s`."""
    latency_s: float | None = None
    """The mean over the requests that finished in this time."""
    metrics: Mapping[str, float] | None = None
    """Fresh values of the names that the goal's `require` uses."""
    last_mhz: float | None = None
    """The clock at `end_s`. It shows when a new setting has taken effect."""
    host: HostActivity = HostActivity()
    served: Served | None = None
    printing_s: float = 0.0
    """The most that the job can have lost by printing in such a way that we can read its progress."""
    stirred: bool = False
    """Whether it ended early, on the first sign of work on an idle card."""
    parked: bool = False
    """The tuner sets this on an observation that the parking policy accounts for."""

    @property
    def power_w(self) -> float | None:
        return None if self.energy_j is None else self.energy_j / self.duration_s

    @property
    def is_idle(self) -> bool:
        busy_pct = self.busy_pct
        return busy_pct is not None and busy_pct < IDLE_BELOW_PCT

    @property
    def duration_s(self) -> float:
        return self.end_s - self.start_s

    @property
    def busy_pct(self) -> float | None:
        for value in (self.counters.graphics_pct, self.counters.sm_pct, self.gpu_util_pct):
            if value is not None:
                return value
        return None

    @property
    def busy_share(self) -> float:
        """From 0 to 1. A card that does not say is taken to be always busy."""
        busy_pct = self.busy_pct
        return 1.0 if busy_pct is None else min(1.0, busy_pct / 100)

    def plausible(self) -> "Observation":
        """With None for any reading that is negative or not finite, and for counters that are dead."""
        seen = self
        readings = (self.energy_j, self.achieved_mhz, self.memory_util_pct, self.gpu_util_pct, self.work)
        if not all(value is None or 0 <= value < math.inf for value in (*readings, self.latency_s, *self.counters)):
            energy_j, achieved_mhz, memory_util_pct, gpu_util_pct, work = map(_plausible, readings)
            seen = self._replace(
                energy_j=energy_j,
                achieved_mhz=achieved_mhz,
                counters=Activity(*map(_plausible, self.counters)),
                memory_util_pct=memory_util_pct,
                gpu_util_pct=gpu_util_pct,
                work=work,
                latency_s=_plausible(self.latency_s),
            )
        if (seen.gpu_util_pct or 0.0) >= SURELY_BUSY_PCT and (seen.busy_pct or 0.0) < IDLE_BELOW_PCT:
            return seen._replace(counters=Activity())
        return seen


def _plausible(value: float | None) -> float | None:
    return value if value is not None and 0 <= value < math.inf else None


def _mean_of_all(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if len(known) == len(values) else None


def as_one(gpus: Sequence[Observation]) -> Observation:
    """Several GPUs of one job over the same time. Times, setting, work and latency are those of the first."""
    mean_j = _mean_of_all([gpu.energy_j for gpu in gpus])
    return gpus[0]._replace(
        energy_j=None if mean_j is None else mean_j * len(gpus),
        achieved_mhz=_mean_of_all([gpu.achieved_mhz for gpu in gpus]),
        last_mhz=_mean_of_all([gpu.last_mhz for gpu in gpus]),
        counters=Activity(*map(_mean_of_all, zip(*(gpu.counters for gpu in gpus), strict=True))),
        memory_util_pct=_mean_of_all([gpu.memory_util_pct for gpu in gpus]),
        gpu_util_pct=_mean_of_all([gpu.gpu_util_pct for gpu in gpus]),
    )


class TunerState(StrEnum):
    WATCHING = "watching"
    """Learning a phase at the baseline, or there is nothing to set."""
    TUNED = "tuned"
    BASELINE = "baseline"
    """A slice for comparison, or no setting is worth its slowdown just now."""
    IDLE = "idle"
    PARKED = "parked"
    """Idle, with the clock lowered."""
    REFUSED = "refused"
    """Nothing can be set, or the card does not report what tuning needs."""


class Decision(NamedTuple):
    setting: Setting
    """What should be in force from now on. `Setting()` is the GPU as it was found."""
    state: TunerState
    reason: str
    """For people. It changes no more often than the setting does."""
    phase: int | None = None
    """Counted from 1 in order of appearance; 0 is idle, and None is not yet known."""
    signal: Signal | None = None


@dataclass(frozen=True)
class PhaseSummary:
    phase: int
    time_s: float
    signal: Signal | None
    setting: Setting
    """The one at which it spent most time, the baseline's slices aside."""
    slowdown_pct: float | None
    energy_saving_pct: float | None
    """Both are what that setting is believed to do to this phase."""


@dataclass(frozen=True)
class Idling:
    """The time since the job's first work in which its GPUs had none."""

    time_s: float
    wakes: int
    parked_s: float
    saved_j: float | None
    """By parking, against idle time at the baseline. It is part of the whole saving."""


@dataclass(frozen=True)
class SloResult:
    objective: str
    target_pct: float
    met_pct: float | None
    """The share of requests within the threshold. None if there were none."""
    requests: int
    threshold_s: float | None
    """The bucket's edge by which they were judged."""
    unread_s: float = 0.0
    """The working time of which the page told nothing, where that was enough to matter."""

    @property
    def kept(self) -> bool | None:
        """Like the limit on slowdown, it has a tolerance: a tenth of the share that may be late, or half a point."""
        if self.met_pct is None:
            return None
        if self.target_pct - self.met_pct > min(0.5, (100 - self.target_pct) / 10):
            return False
        return None if self.unread_s else True


@dataclass(frozen=True)
class TuningResult:
    """The whole job so far against its own baseline slices, exploration included. Intervals are 95%, low and high."""

    time_s: float
    energy_j: float | None
    baseline_s: float
    """How much of the time was spent at the baseline."""
    comparisons: int
    signal: Signal | None
    """The one that was relied on for longest. None if the slowdown is only known not to pass the clock's bound."""
    signal_uncertainty_pct: float | None
    """How many points of the slowdown's interval, on either side, the signals' systematic error would make alone."""
    saved_j: float | None
    energy_saving_pct: float | None
    energy_saving_ci_pct: tuple[float, float] | None
    slowdown_pct: float | None
    slowdown_ci_pct: tuple[float, float] | None
    setting: Setting
    """The one setting that would keep the whole job within the limit, which `exec --best` applies."""
    phases: tuple[PhaseSummary, ...]
    notes: tuple[str, ...]
    """Sentences that belong beside the figures: refusals, and what the baseline or the slowdown means here."""
    tuned: bool | None = None
    """Whether anything was set. This and the fields below are None in a tuning that release 0.2 stored."""
    job_kind: JobKind | None = None
    limit_kept: bool | None = None
    """None also where the slowdown's interval lies across the limit."""
    fixed_saving_pct: float | None = None
    fixed_saving_ci_pct: tuple[float, float] | None = None
    fixed_power_w: float | None = None
    """What `setting` is believed to save, and the GPUs to draw, over the whole job."""
    idle: Idling | None = None
    slos: tuple[SloResult, ...] = ()
    energy_per_token_j: float | None = None
    rest_of_node_w: float | None = None
    node_saving_pct: float | None = None
    """The saving with that draw counted for each GPU."""
    break_even_rest_of_node_w: float | None = None
    """The draw for each GPU at which the longer running time would use up the saving."""


@dataclass(frozen=True)
class Span:
    """A stretch of the timeline. Spans grow longer as the job does, so that their number stays bounded."""

    start_s: float
    """Since the first observation."""
    end_s: float
    phase: int | None
    setting: Setting
    """Both are those that held for most of the span."""
    baseline_share: float
    power_w: float | None
    achieved_mhz: float | None
    relative_pace: float | None
    """1 is the phase's pace at the baseline."""

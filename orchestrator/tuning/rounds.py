"""A round at one level: a slice of time at it, one at the baseline, another at it, and then a hold."""

import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.meter.activity import Signal
from orchestrator.tuning.ladder import BASELINE
from orchestrator.tuning.records import Observation
from orchestrator.tuning.signals import traffic_of, work_done

GOLDEN = (math.sqrt(5) - 1) / 2
"""Its multiples spread evenly and never repeat, so holds varied by them keep step with no rhythm of the job."""
ODD_SLICES = 2
"""A hold ends after this many slices running that are unlike the comparison's."""


class Rate:
    """One sum over another, and how much the parts scatter."""

    def __init__(self) -> None:
        self.amount = 0.0
        self.over = 0.0
        self._parts = 0
        self._last = (0.0, 0.0)
        self._squared_steps = 0.0

    def add(self, amount: float, over: float) -> None:
        self.amount += amount
        self.over += over
        if over > 0:
            if self._parts:
                last_amount, last_over = self._last
                self._squared_steps += (amount / over - last_amount / last_over) ** 2 * min(over, last_over)
            self._last = (amount, over)
            self._parts += 1

    @property
    def value(self) -> float | None:
        return self.amount / self.over if self.amount > 0 and self.over > 0 else None

    @property
    def relative_variance(self) -> float | None:
        """Of the value, from the steps between parts, which drift hardly touches."""
        if self._parts < 2 or self.value is None:
            return None
        return self._squared_steps / (2 * (self._parts - 1) * self.over * self.value**2)


class JudgedObservation(NamedTuple):
    """An observation, with what the controller has worked out about it."""

    seen: Observation
    level: int | None
    settled_s: float
    """When the setting was seen to have taken full effect. Infinite if it has not been."""
    working_s: float
    """The part of its time against which the pace is taken: see `Evidence.working_s`."""
    bound_s: float
    """The most of that time that the setting can have cost."""
    energy_j: float | None
    actual_s: float
    """`working_s` with the gaps as they fell. It and `energy_j` have them at their usual length: see `Gaps`."""


class Gaps(NamedTuple):
    """The usual time in which the card waits for the host, for each unit of its traffic, and its power then.

    In an uneven job most of the noise is in these gaps, which a lower clock does not lengthen. Putting the usual in
    their place leaves the busy time for each unit of work to compare. That overstates a slowdown which the gaps hide.
    """

    per_traffic_s: float
    power_w: float
    variance: float
    mix_variance: float
    """Of one observation's traffic, and of its arithmetic against its traffic, as shares of their means."""

    def evened(self, step: JudgedObservation, blend: float) -> JudgedObservation:
        seen = step.seen
        if (traffic := traffic_of(seen, blend)) is None:
            return step
        working_s = seen.busy_share * seen.duration_s + self.per_traffic_s * traffic
        energy_j = None if seen.energy_j is None else seen.energy_j + self.power_w * (working_s - seen.duration_s)
        return step._replace(working_s=working_s, bound_s=min(step.bound_s, working_s), energy_j=energy_j)


def report_time_s(seen: Observation) -> float:
    return seen.end_s if seen.work_at_s is None else seen.work_at_s


class _Pace(Rate):
    """One signal's pace. Counted work is timed from report to report, so a step that straddles an edge is left out."""

    def __init__(self, signal: Signal, blend: float = 0.0) -> None:
        super().__init__()
        self.signal, self._blend = signal, blend
        self.measured_s = 0.0
        self.reported_s: float | None = None
        self._working = Rate()

    def take(self, step: JudgedObservation) -> None:
        seen = step.seen
        if self.signal is Signal.WORK:
            self._take_report(step)
        elif seen.start_s < step.settled_s:
            return
        elif self.signal is Signal.LATENCY:
            if seen.latency_s:
                self.add(seen.work or 1.0, (seen.work or 1.0) * seen.latency_s)
                self.measured_s += seen.duration_s
        elif (amount := traffic_of(seen, self._blend) if self._blend else work_done(self.signal, seen)) is not None:
            self.add(amount, step.working_s)
            self.measured_s += seen.duration_s

    def _take_report(self, step: JudgedObservation) -> None:
        seen = step.seen
        if seen.work is None:  # some of the count was lost
            self.reported_s = None
            return
        self._working.add(step.working_s, seen.duration_s)
        if seen.work and (at_s := report_time_s(seen)) >= step.settled_s:
            if self.reported_s is not None and at_s > self.reported_s:
                self.add(seen.work, (at_s - self.reported_s) * (self._working.value or 0.0))
                self.measured_s += at_s - self.reported_s
            self.reported_s, self._working = at_s, Rate()


class Slice:
    """Pace and power over a few seconds at one setting."""

    def __init__(self, design: "Design") -> None:
        self._server = design.server
        self.pace = _Pace(design.signal, design.blend) if design.signal else None
        self.witness = _Pace(design.witness) if design.witness else None
        self.power = Rate()
        self.least_pace = Rate()
        """The pace if it followed the clock entirely, where the baseline's is 1."""
        self.evening = Rate()
        """The time with the usual gaps, over the time that really passed."""
        self.activity = Rate()
        """Of the multiprocessors. It falls while a rank waits for others, even if it spins in a kernel."""
        self._settled_s = 0.0
        self._settling = Rate()

    @property
    def settling_excess_j(self) -> float:
        """What was drawn, while the setting took effect, beyond the power under it."""
        power_w = self.power.value
        return self._settling.amount - power_w * self._settling.over if power_w else 0.0

    @property
    def measured_s(self) -> float:
        if self.pace is None:
            return self._settled_s
        return self.pace.measured_s if self.pace.value else 0.0

    def interrupt(self) -> None:
        for pace in (self.pace, self.witness):
            if pace:
                pace.reported_s = None

    def add(self, step: JudgedObservation) -> None:
        seen, pace = step.seen, self.pace
        timed = pace is None or pace.signal is not Signal.WORK or pace.reported_s is not None
        over_s = seen.duration_s if self._server else step.working_s
        if seen.start_s < step.settled_s:
            if step.energy_j is not None:
                self._settling.add(step.energy_j, over_s)
        elif timed:
            self._settled_s += seen.duration_s
            self.least_pace.add(step.working_s - step.bound_s, step.working_s)
            self.evening.add(step.working_s, step.actual_s)
            self.activity.add((seen.counters.sm_pct or 0.0) * seen.duration_s, seen.duration_s)
            if step.energy_j is not None:
                self.power.add(step.energy_j, over_s)
        for one in (pace, self.witness):
            if one:
                one.take(step)


class Contrast(NamedTuple):
    log_ratio: float
    """The setting's value over the baseline's."""
    flank_gap: float
    """The log of the first slice at the setting over the second. They should agree."""
    scatter_variance: float | None
    """A guess at the variance of `log_ratio`, from the scatter within the slices."""

    @property
    def flank_variance(self) -> float:
        """Another guess. With a variance of v in each slice, `log_ratio` has 1.5 v and the gap 2 v."""
        return 0.75 * self.flank_gap**2


def contrast(before: Rate | None, baseline: Rate | None, after: Rate | None) -> Contrast | None:
    """Steady drift cancels. So does the bias of taking logs, because the three slices are equally long."""
    rates = [rate for rate in (before, baseline, after) if rate]
    logs = [math.log(rate.value) for rate in rates if rate.value]
    if len(logs) < 3:
        return None
    first, middle, last = logs
    scatters = [part for rate in rates if (part := rate.relative_variance) is not None]
    scatter = 1.5 * sum(scatters) / len(scatters) if scatters else None
    return Contrast((first + last) / 2 - middle, first - last, scatter)


@dataclass
class Spent:
    """What passed at one level."""

    time_s: float = 0.0
    energy_j: float = 0.0
    bound_s: float = 0.0
    stalled_j: float = 0.0
    """The energy of stalls, of which no comparison speaks."""

    def add(self, step: JudgedObservation, share: float) -> None:
        """`share` is the part of the observation that was not a stall."""
        self.time_s += share * step.working_s
        self.energy_j += share * (step.energy_j or 0.0)
        self.bound_s += step.bound_s
        self.stalled_j += (1 - share) * (step.energy_j or 0.0)

    def __add__(self, other: "Spent") -> "Spent":
        return Spent(*map(operator.add, vars(self).values(), vars(other).values()))


class Tolerance(NamedTuple):
    """How far the logs of pace and power may move in a hold before the comparison no longer speaks for it."""

    pace: float = math.inf
    power: float = math.inf


def _moved(now: Rate | None, then: Rate | None, leeway: float) -> bool:
    if now is None or then is None or now.value is None or then.value is None:
        return False
    return abs(math.log(now.value / then.value)) > leeway


class Design(NamedTuple):
    """How a round measures."""

    signal: Signal | None
    witness: Signal | None
    server: bool
    slice_s: float
    timeout_s: float
    """A slice that is not full after this long never will be, since its signal has stopped."""
    gaps: Gaps | None = None
    blend: float = 0.0
    """See `traffic_of`."""


class Round:
    def __init__(self, level: int, hold_s: float, design: Design) -> None:
        self.level = level
        self.hold_s = hold_s
        self.design = design
        self.slices: list[Slice] = []
        """Those that are complete: three make the comparison."""
        self.spent = Spent()
        self.leeway = Tolerance()
        self._open = self._new_slice()
        self._waited_s = 0.0
        self._restarted = False
        self._odd_slices = 0

    def _new_slice(self) -> Slice:
        return Slice(self.design)

    @property
    def compared(self) -> bool:
        return len(self.slices) == 3

    @property
    def wanted(self) -> int:
        return BASELINE if len(self.slices) == 1 else self.level

    @property
    def changed(self) -> bool:
        """Whether the job has changed during the hold, though its phase looks the same."""
        return self._odd_slices >= ODD_SLICES

    @property
    def finished(self) -> bool:
        return (self.compared and self.hold_s <= 0) or self.changed or self._waited_s > self.design.timeout_s

    def interrupt(self) -> None:
        """Another phase came between. Start again once, but go on after that, or a short phase would never be done."""
        self._open.interrupt()
        if not self.compared and not self._restarted:
            self.slices, self._open = [], self._new_slice()
            self._restarted, self._waited_s = True, 0.0

    def add(self, step: JudgedObservation, stall: bool) -> bool:
        """True when this completes the comparison."""
        self._waited_s += step.seen.duration_s
        if self.compared:
            self.hold_s -= step.seen.duration_s
        if stall or step.level != self.wanted:
            self._open.interrupt()
            return False
        self._open.add(step)
        if self._open.measured_s < self.design.slice_s:
            return False
        done, self._open, self._waited_s = self._open, self._new_slice(), 0.0
        if not self.compared:
            self.slices.append(done)
            return self.compared
        last = self.slices[-1]
        odd = _moved(done.pace, last.pace, self.leeway.pace) or _moved(done.power, last.power, self.leeway.power)
        self._odd_slices = self._odd_slices + 1 if odd else 0
        return False

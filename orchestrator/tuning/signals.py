"""Which reading stands for a job's pace, and whether it can be trusted.

A lower clock slows work by no more than its ratio. That bound is what a setting is charged, and a signal earns a refund
only once a second one has agreed with it, or it has been seen to fall with the clock.
"""

import math
from enum import Enum, auto

from orchestrator.gpu.device import Activity
from orchestrator.meter.activity import Signal
from orchestrator.tuning.records import Observation

LEAST_DRAM_PCT = 2.0
"""Below this, traffic that is not the job's own, and the counter's resolution, are a large part of the reading."""
LEAST_ARITHMETIC_PCT = 0.3
BACKGROUND_DRAM_PCT = 0.05
"""Traffic that does not follow the job's pace, and so hides a part of any slowdown."""
LEAST_DRAM_ERROR = 0.001
"""On an H100, traffic strayed by about this much from the pace of steady jobs that were slowed by up to a fifth."""
DRAM_ERROR_PER_DEPTH = 0.005
BATCHING_ERROR_PER_DEPTH = 0.02
"""A slower server forms larger batches, which hides a part of the slowdown from its busy time."""
DISAGREEMENT = 0.25
"""Two signals disagree when their slowdowns differ, beyond noise, by this share of the clock's bound."""
OTHER_WORK = 0.7
"""No clock parts two signals by this much more than its bound. The slices of that comparison held different work."""
SIGNIFICANT = 3.0
"""In standard errors."""
NOISE_ERRORS = 3.0
"""A difference of up to a third of this many standard errors is put down to noise."""
LEAST_RESPONSE = 0.15
RESPONSE_ERRORS = 4.0
"""A signal has responded to the clock once it has fallen by this share of the bound, and by this many errors."""
PROBE_DEPTHS = (0.35, 0.9)
"""A signal that nothing can check is tried at these depths until it falls. Any work slows at 40% of its clock."""
ROUNDS_BEFORE_PROBING = 2
TRUST_MEMORY = 0.9
"""The share of its weight that a comparison keeps at each later one, so that a signal which goes wrong is noticed."""
LEAST_DIFFERENCE_NOISE = 0.003
LEAST_GAP_ROUNDS = 8
MOVED_CLOCK = 0.02

LABELS = {
    Signal.WORK: "the job's own count of work",
    Signal.DRAM: "DRAM traffic",
    Signal.LATENCY: "the server's latency",
    Signal.BUSY_TIME: "busy time for each unit of work",
    Signal.ARITHMETIC: "the card's count of arithmetic",
    Signal.ACTIVITY: "SM activity × clock",
    Signal.MEMORY_UTIL: "memory utilisation",
}


def arithmetic_pct(seen: Observation) -> float | None:
    """The floating-point units' activity. Integer work is left out, since a kernel that spins does that."""
    counters = seen.counters
    pipes = (counters.tensor_pct, counters.fp64_pct, counters.fp32_pct, counters.fp16_pct)
    known = [pct for pct in pipes if pct is not None]
    return sum(known) if known else None


def work_done(signal: Signal, seen: Observation) -> float | None:
    """An amount in proportion to the work that the observation holds. Latency gives none."""
    if signal is Signal.DRAM:
        return None if seen.counters.dram_pct is None else seen.counters.dram_pct * seen.duration_s
    if signal is Signal.ARITHMETIC:
        pct = arithmetic_pct(seen)
        return None if pct is None or not seen.achieved_mhz else pct * seen.achieved_mhz * seen.duration_s
    return seen.work


def traffic_of(seen: Observation, blend: float) -> float | None:
    """The work by its DRAM traffic. With `blend`, the usual traffic for a unit of arithmetic, by the mean of both.

    Where a job's batches differ, one that moves more data often computes less.
    """
    traffic = work_done(Signal.DRAM, seen)
    if traffic is None or not blend:
        return traffic
    arithmetic = work_done(Signal.ARITHMETIC, seen)
    return None if arithmetic is None else (traffic + blend * arithmetic) / 2


def systematic_error(signal: Signal, depth: float, dram_pct: float | None, server: bool = False) -> float:
    """The standard error of a slowdown, as a share. `depth` is the log of the baseline's clock over the setting's."""
    error = BATCHING_ERROR_PER_DEPTH * depth if server and signal is not Signal.LATENCY else 0.0
    if signal is not Signal.DRAM:
        return error
    background = depth * BACKGROUND_DRAM_PCT / (dram_pct or 100.0)
    return math.hypot(error, DRAM_ERROR_PER_DEPTH * depth, background, min(depth, LEAST_DRAM_ERROR))


class FrozenCounters:
    """Counters that read exactly the same at another clock have stopped, and are left out until they move again."""

    def __init__(self) -> None:
        self._last: Observation | None = None
        self._is_frozen = False

    def without(self, seen: Observation) -> Observation:
        last, self._last = self._last, seen
        if last is None or seen.counters != last.counters or not seen.counters.dram_pct:
            self._is_frozen = False
        elif seen.setting != last.setting and not math.isclose(
            seen.achieved_mhz or 0.0, last.achieved_mhz or 0.0, rel_tol=MOVED_CLOCK
        ):
            self._is_frozen = True
        return seen._replace(counters=Activity()) if self._is_frozen else seen


class _Slope:
    """A line through the origin, fitted to points that each come with a guess at their variance."""

    def __init__(self, memory: float = 1.0) -> None:
        self._memory = memory
        self.points = 0.0
        self._xx = self._xy = self._variances = 0.0

    def add(self, x: float, y: float, variance: float) -> None:
        self.points = self._memory * self.points + 1
        self._xx = self._memory * self._xx + x * x
        self._xy = self._memory * self._xy + x * y
        self._variances = self._memory * self._variances + variance

    @property
    def value(self) -> float:
        return self._xy / self._xx if self._xx else 0.0

    @property
    def error(self) -> float:
        return math.sqrt(self._variances / self.points / self._xx) if self._xx else math.inf


class SignalVerdict(Enum):
    UNPROVEN = auto()
    TRUSTED = auto()
    CONTRADICTED = auto()
    FLAT = auto()


class Trust:
    """What the comparisons of one phase have shown of its signal. Slowdowns here are logs of ratios."""

    def __init__(self, signal: Signal | None) -> None:
        self._signal = signal
        self._is_flat = False
        self._proof: tuple[float, float] | None = None
        """The bound and the slowdown of the comparison in which it responded."""
        self._since_proof = _Slope()
        self._silent_rounds = self._probes = 0
        self._response = _Slope()
        self._difference, self._recent_difference = _Slope(), _Slope(TRUST_MEMORY)
        self._hidden, self._second_share = _Slope(), _Slope()

    @property
    def probe_depth(self) -> float | None:
        """How deep to look next for a response from a signal that has shown none."""
        due = self.verdict is SignalVerdict.UNPROVEN and self._silent_rounds >= ROUNDS_BEFORE_PROBING
        return PROBE_DEPTHS[min(self._probes, len(PROBE_DEPTHS) - 1)] if due else None

    def add_response(self, bound: float, slowed: float, variance: float, probing: bool) -> None:
        """The signal showed `slowed` where the clock's bound was `bound`."""
        if self._is_flat or bound <= 0:
            return
        fitted = self._response
        fitted.add(bound, slowed, variance)
        if self._proof is not None:
            self._confirm(self._proof, bound, slowed, variance)
            return
        clear_now = slowed > max(LEAST_RESPONSE * bound, RESPONSE_ERRORS * math.sqrt(variance))
        clear_in_all = fitted.value > max(LEAST_RESPONSE, RESPONSE_ERRORS * fitted.error)
        # One comparison says little of its own noise, so the first proves nothing.
        if self._silent_rounds > 0 and (clear_now or clear_in_all):
            self._proof, self._since_proof = (bound, slowed if clear_now else fitted.value * bound), _Slope()
        self._silent_rounds += 1
        self._probes += probing
        self._is_flat = self._probes >= len(PROBE_DEPTHS) and self._proof is None

    def _confirm(self, proof: tuple[float, float], bound: float, slowed: float, variance: float) -> None:
        """Work is no faster at a lower clock, so a response that deeper comparisons do not repeat was chance."""
        proven_bound, proven_slowed = proof
        if bound >= proven_bound:
            self._since_proof.add(1.0, slowed, variance)
            if self._since_proof.value < proven_slowed / 2:
                self._proof = None

    def add_check(self, bound: float, excess: float, variance: float, is_blended: bool = False) -> None:
        """A second signal showed `excess` more slowdown than this one, where the clock's bound was `bound`.

        `is_blended` says that the slowdown was taken as the mean of the two.
        """
        if bound > 0 and abs(excess) < bound + OTHER_WORK:
            for slope in (self._difference, self._recent_difference):
                slope.add(bound, excess, max(variance, LEAST_DIFFERENCE_NOISE**2))
            self._second_share.add(bound, bound / 2 if is_blended else 0.0, 0.0)

    def add_gaps(self, bound: float, hidden: float, variance: float) -> None:
        """With its gaps as they fell, the job was slowed by `hidden` less than with the usual ones."""
        if bound > 0:
            self._hidden.add(bound, hidden, variance)

    @property
    def hidden(self) -> tuple[float, float]:
        """How much of the bound the gaps surely hide, and how much they may. It is negative if they surely grow."""
        if self._hidden.points < LEAST_GAP_ROUNDS:
            return 0.0, 1.0
        value, margin = self._hidden.value, SIGNIFICANT * self._hidden.error
        return max(0.0, value - margin) + min(0.0, value + margin), min(1.0, max(0.0, value + margin))

    @property
    def verdict(self) -> SignalVerdict:
        if self._signal is None:
            return SignalVerdict.UNPROVEN
        difference = self._recent_difference
        # Latency also holds waiting and the host's work, so it need not move as the GPU's own work does.
        if self._signal is not Signal.LATENCY and abs(difference.value) > DISAGREEMENT + SIGNIFICANT * difference.error:
            return SignalVerdict.CONTRADICTED
        if difference.points or self._proof is not None:
            return SignalVerdict.TRUSTED
        return SignalVerdict.FLAT if self._is_flat else SignalVerdict.UNPROVEN

    @property
    def dispute(self) -> float:
        """How much more slowdown than was measured either signal may show, as a share of the bound.

        A difference within noise counts for little. One clear of it counts in full, with the top of its interval.
        A second signal that is too noisy to show a disagreement disputes nothing.
        """
        size, error = abs(self._difference.value), self._difference.error
        weight = 1 / (1 + (error / DISAGREEMENT) ** 4)
        size = weight * min(max(0.0, 3 * size - NOISE_ERRORS * error), size + 2 * error)
        counted = self._second_share.value
        if self._difference.value > 0:
            return size * (1 - counted)
        return size * counted if counted else -size

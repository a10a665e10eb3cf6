"""What a phase looks like at the baseline, and so which signal can follow its pace."""

from collections import defaultdict, deque

from orchestrator.meter.activity import Signal
from orchestrator.tuning.kind import ALWAYS
from orchestrator.tuning.records import Observation
from orchestrator.tuning.rounds import Gaps, report_time_s
from orchestrator.tuning.signals import LEAST_ARITHMETIC_PCT, LEAST_DRAM_PCT, arithmetic_pct, work_done

MEMORY_S = 30.0
REFERENCE_MEMORY_S = 6.0
"""The baseline's clock and power are followed more closely: a card's own limit moves them with the data."""
FEWEST_CLOCKS = 4
CLOCKS_KEPT = 12
MIXED_CLOCKS = 1.04
STALL_BELOW = 0.8
RARE_STALLS = 0.25
"""An observation less busy than STALL_BELOW of the usual is a stall, if no more than RARE_STALLS of them are."""
BUSY_MARGIN = 1.05
TINY_KERNELS = 0.25
UNEVEN = 0.08
"""Work is uneven when its busy share scatters by this share of itself."""
GAPS_MEMORY_S = 120.0
LEAST_BLEND_S = 8.0
BLEND_NOISE = 0.02
BLEND_GAIN = 0.5
"""Traffic that scatters by BLEND_NOISE is blended with arithmetic, if that leaves BLEND_GAIN of its variance."""
LEAST_WAITING_POWER = 0.15
"""As a share of the mean power."""
FREQUENT_S = 5.0
"""Work that is reported less often makes comparisons slow, so DRAM traffic is preferred to it."""
OVERDUE = 4.0
"""A count has stopped when it is this many of its usual gaps late, and FREQUENT_S more."""


def bound_share(seen: Observation) -> float:
    """The share of the time that a lower clock can stretch: that in which the card is busy, and a little more.

    Where utilisation is far above the engine's counter, the job launches tiny kernels, and the gaps stretch too.
    """
    busy, utilised = seen.busy_share, (seen.gpu_util_pct or 0.0) / 100
    return 1.0 if utilised > busy + TINY_KERNELS else min(1.0, max(busy, utilised) * BUSY_MARGIN)


class Mean:
    """Over the last `memory_s`, roughly."""

    def __init__(self, memory_s: float = MEMORY_S) -> None:
        self.value: float | None = None
        self.time_s = 0.0
        self._memory_s = memory_s

    def add(self, value: float | None, duration_s: float) -> None:
        if value is not None:
            self.time_s += duration_s
            share = min(1.0, duration_s / min(self.time_s, self._memory_s))
            self.value = value if self.value is None else self.value + share * (value - self.value)


class ArrivalRate:
    """How often something arrives while a phase runs."""

    def __init__(self) -> None:
        self.gap_s = Mean()
        self._last_s: float | None = None
        self._silent_s = 0.0

    def interrupt(self) -> None:
        self._last_s = None

    def add(self, seen: Observation, arrived: bool) -> None:
        self._silent_s += seen.duration_s
        if arrived:
            at_s = report_time_s(seen)
            if self._last_s is not None and at_s > self._last_s:
                self.gap_s.add(at_s - self._last_s, at_s - self._last_s)
            self._last_s, self._silent_s = at_s, 0.0

    @property
    def usual_gap_s(self) -> float | None:
        """None if they have not begun, or have stopped."""
        gap_s = self.gap_s.value
        return gap_s if gap_s is not None and self._silent_s <= OVERDUE * gap_s + FREQUENT_S else None


class Unevenness:
    """How the card's busy share varies in a phase, and how its traffic, arithmetic and power go with that."""

    def __init__(self) -> None:
        self._time_s = 0.0
        self._means = [0.0] * 12

    def add(self, seen: Observation) -> None:
        traffic, busy, power_w = seen.counters.dram_pct, seen.busy_share, seen.power_w
        if traffic is None or power_w is None:
            return
        arithmetic = (work_done(Signal.ARITHMETIC, seen) or 0.0) / seen.duration_s
        values = [busy, traffic, arithmetic, power_w, (seen.gpu_util_pct or 0.0) / 100, power_w * busy]
        values += [busy**2, traffic**2, arithmetic**2, busy * traffic, busy * arithmetic, traffic * arithmetic]
        self._time_s += seen.duration_s
        share = min(1.0, seen.duration_s / min(self._time_s, GAPS_MEMORY_S))
        self._means = [mean + share * (value - mean) for mean, value in zip(self._means, values, strict=True)]

    def _variance(self, of_busy: float, of_traffic: float, of_arithmetic: float) -> float:
        """Of a sum of those three, each as a share of its mean. The weights add up to 0."""
        b, t, a = (
            weight / mean for weight, mean in zip((of_busy, of_traffic, of_arithmetic), self._means, strict=False)
        )
        products = (b * b, t * t, a * a, 2 * b * t, 2 * b * a, 2 * t * a)
        return max(0.0, sum(product * mean for product, mean in zip(products, self._means[6:], strict=True)))

    @property
    def blend(self) -> float:
        """For `traffic_of`. It is 0 unless traffic and arithmetic together are much steadier than traffic alone."""
        busy, traffic, arithmetic = self._means[:3]
        if not (busy and traffic and arithmetic) or self._time_s < LEAST_BLEND_S:
            return 0.0
        alone, together = self._variance(-1, 1, 0), self._variance(-1, 0.5, 0.5)
        return traffic / arithmetic if alone > max(together / BLEND_GAIN, BLEND_NOISE**2) else 0.0

    @property
    def gaps(self) -> Gaps | None:
        """None if the work is steady, or if its kernels are so small that the gaps between them stretch too."""
        busy, traffic, arithmetic, power_w, utilised, power_busy, busy_2 = self._means[:7]
        variance = busy_2 - busy**2
        if variance <= (UNEVEN * busy) ** 2 or not (traffic and arithmetic) or utilised > busy + TINY_KERNELS / 2:
            return None
        waiting_w = power_w - busy * (power_busy - power_w * busy) / variance
        waiting_w = min(max(waiting_w, LEAST_WAITING_POWER * power_w), power_w)
        return Gaps((1 - busy) / traffic, waiting_w, variance / busy**2, self._variance(0, 1, -1))


class Traits:
    def __init__(self, server: bool) -> None:
        self._server = server
        self._means: dict[str, Mean] = defaultdict(Mean)
        self._means.update(achieved_mhz=Mean(REFERENCE_MEMORY_S), power_w=Mean(REFERENCE_MEMORY_S))
        self.baseline_s = 0.0
        self._clocks_mhz: deque[float] = deque(maxlen=CLOCKS_KEPT)
        self._dips = Mean(2 * MEMORY_S)
        self.work = ArrivalRate()
        self.latencies = ArrivalRate()
        self._count_has_broken = False
        """A count that breaks off, as a bar for each epoch does, may not be of the same work throughout."""
        self.unevenness = Unevenness()

    def mean(self, name: str) -> float | None:
        return self._means[name].value

    def interrupt(self) -> None:
        self.work.interrupt()
        self.latencies.interrupt()

    def working_share(self, seen: Observation) -> float:
        """1, or how much of the usual work a stall held. One such in a short slice would swamp the comparison."""
        usual_pct, busy_pct = self.mean("busy_pct"), seen.busy_pct
        if self._server or not usual_pct or busy_pct is None:
            return 1.0
        dip = busy_pct < STALL_BELOW * usual_pct
        self._dips.add(float(dip), seen.duration_s)
        return busy_pct / usual_pct if dip and (self._dips.value or 0.0) <= RARE_STALLS else 1.0

    def add_reports(self, seen: Observation) -> None:
        self.work.add(seen, bool(seen.work))
        self._count_has_broken |= seen.work is None and self.work.usual_gap_s is not None
        if self._server:
            self.latencies.add(seen, bool(seen.latency_s))

    @property
    def working_mhz(self) -> float | None:
        """The clock under load. A card that is often idle may drop its clock then, so its highest of late is taken."""
        if (self.mean("busy_pct") or 100.0) >= 100 * ALWAYS:
            mean_mhz, highest_mhz = self.mean("achieved_mhz"), max(self._clocks_mhz, default=0.0)
            # With no signal, two kinds of work that a cap holds at different clocks look like one phase.
            is_mixed = mean_mhz and highest_mhz > MIXED_CLOCKS * mean_mhz and self.signals()[0] is None
            return highest_mhz if is_mixed else mean_mhz
        return max(self._clocks_mhz) if len(self._clocks_mhz) >= FEWEST_CLOCKS else None

    @property
    def gap_bias(self) -> float:
        """The most by which the mean clock overstates that under load, as a share.

        A card whose own limit holds each burst down is back at its top in the gaps.
        """
        top_mhz, mean_mhz, busy = self.working_mhz, self.mean("clock_mhz"), (self.mean("busy_pct") or 100.0) / 100
        return max(0.0, (top_mhz / mean_mhz - 1) * (1 - busy) / busy) if top_mhz and mean_mhz else 0.0

    def add_baseline(self, seen: Observation) -> None:
        self.baseline_s += seen.duration_s
        if seen.achieved_mhz:
            self._clocks_mhz.append(max(seen.achieved_mhz, seen.last_mhz or 0.0))
        readings = {
            "dram_pct": seen.counters.dram_pct or 0.0,
            "arithmetic_pct": arithmetic_pct(seen) or 0.0,
            "achieved_mhz": seen.achieved_mhz,
            "clock_mhz": seen.achieved_mhz,
            "busy_pct": seen.busy_pct,
            "bound_share": bound_share(seen),
            "latency_s": seen.latency_s,
            "power_w": None if seen.energy_j is None else seen.energy_j / seen.duration_s,
        }
        for name, value in readings.items():
            self._means[name].add(value, seen.duration_s)

    def signals(self) -> tuple[Signal | None, Signal | None]:
        """The best signal of the pace, and the next best, against which it is checked."""
        gap_s = self.work.usual_gap_s
        offered = [
            (Signal.LATENCY, self.latencies.usual_gap_s is not None),
            # A server counts its work as requests end, and does more of it at a time when it is slowed.
            (Signal.WORK, gap_s is not None and gap_s <= FREQUENT_S and not (self._server or self._count_has_broken)),
            (Signal.DRAM, (self.mean("dram_pct") or 0.0) >= LEAST_DRAM_PCT),
            (Signal.WORK, gap_s is not None),
        ]
        signal = next((signal for signal, usable in offered if usable), None)
        checks = [
            (Signal.DRAM, signal is not Signal.DRAM and (self.mean("dram_pct") or 0.0) >= LEAST_DRAM_PCT),
            (Signal.ARITHMETIC, (self.mean("arithmetic_pct") or 0.0) >= LEAST_ARITHMETIC_PCT),
        ]
        return signal, signal and next((witness for witness, usable in checks if usable), None)

"""How cards differ as they were found, and which stand out."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import NamedTuple

from orchestrator.answers.answer import doubts_among
from orchestrator.answers.caveats import on_origin, on_tally
from orchestrator.answers.finite import finite_or_none
from orchestrator.answers.intervals import relative_variance
from orchestrator.answers.quantities import ENERGY, POWER, TIME
from orchestrator.answers.study import card_names, card_of
from orchestrator.answers.summary import DEVIATIONS_PER_MEDIAN_GAP, Places, Summary, gather
from orchestrator.answers.tally import Tally
from orchestrator.answers.work import measure_of, workload_of
from orchestrator.errors import InputError
from orchestrator.flags import Flag
from orchestrator.records import Json, Run, Sweep
from orchestrator.units import percent_text, some_of

FEWEST_TO_STAND_OUT = 3
OUTLIER_DEVIATIONS = 4
"""Among 400 cards that differ by chance alone, one passes this in about 40 fleets."""
SMALLEST_TIME_OUTLIER = 0.02
SMALLEST_ENERGY_OUTLIER = 0.05
"""Power sensors are themselves only good to about this."""
HOT_C = 8.0
"""Above the median card."""
LOWER = 0.99
MUCH_LOWER = 0.95
"""Shares of the median card's clock, limit or draw."""


class OutlierCause(StrEnum):
    HEAT = auto()
    POWER = auto()
    CLOCK = auto()
    UNKNOWN = auto()


class CardMedians(NamedTuple):
    """One card's medians at one point."""

    sweep: Sweep
    runs: int
    time_s: float
    energy_j: float | None
    power_w: float | None
    achieved_mhz: float | None
    temperature_c: float | None
    limit_w: float | None
    time_variance: float | None
    flags: frozenset[str]


@dataclass(frozen=True)
class FleetCard:
    name: str
    reading: CardMedians
    """At the point where it is furthest from the other cards."""
    time_pct: float
    energy_pct: float | None
    """Both against the median card."""
    cause: OutlierCause
    evidence: str
    outlying: bool = False

    @property
    def excess(self) -> float:
        """In time or in energy, as a multiple of the least that makes an outlier."""
        return max(self.time_pct / SMALLEST_TIME_OUTLIER, (self.energy_pct or 0) / SMALLEST_ENERGY_OUTLIER) / 100

    def __str__(self) -> str:
        energy = "" if self.energy_pct is None else f" and {percent_text(self.energy_pct, '+')}% energy"
        return f"{self.name}, at {percent_text(self.time_pct, '+')}% time{energy} against the median card"

    def to_json(self) -> Json:
        reading, sweep = self.reading, self.reading.sweep
        measured = ("runs", "time_s", "energy_j", "power_w", "achieved_mhz", "temperature_c")
        return {
            "sweep": sweep.id,
            **{name: getattr(sweep, name) for name in ("gpu_uuid", "gpu_name", "host")},
            **{name: getattr(reading, name) for name in measured},
            "time_pct": self.time_pct,
            "energy_pct": self.energy_pct,
            "outlier": self.outlying,
            "cause": self.cause if self.outlying else None,
            "evidence": self.evidence if self.outlying else None,
        }


@dataclass(frozen=True)
class Fleet:
    cards: list[FleetCard]
    """Slowest first."""
    spread_pct: float | None
    """The coefficient of variation of the cards' median times."""
    energy_spread_pct: float | None
    repeat_spread_pct: float | None
    """The same between one card's repeats, for the median card."""
    notes: list[str]

    @property
    def worst(self) -> FleetCard:
        return max(self.cards, key=lambda card: (card.outlying and card.excess > 1, card.excess))

    @property
    def outliers(self) -> list[FleetCard]:
        return [card for card in self.cards if card.outlying]

    @property
    def simulated(self) -> bool:
        return any(card.reading.sweep.simulated for card in self.cards)

    def to_json(self) -> Json:
        return finite_or_none(
            {
                "cards": len(self.cards),
                "simulated": self.simulated,
                "spread_pct": self.spread_pct,
                "energy_spread_pct": self.energy_spread_pct,
                "repeat_spread_pct": self.repeat_spread_pct,
                "worst": self.worst.to_json(),
                "outliers": [card.to_json() for card in self.outliers],
                "each": [card.to_json() for card in self.cards],
                "notes": self.notes,
            }
        )


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return finite_or_none(statistics.median(known)) if known else None


def _reading(sweep: Sweep, summary: Summary) -> CardMedians | None:
    times_s = summary.values(TIME)
    if not (time_s := _median(times_s)):
        return None
    medians = [_median(summary.values(name)) for name in (ENERGY, POWER, "achieved_mhz", "temperature_c")]
    energy_j, power_w, achieved_mhz, temperature_c = medians
    limit_w = _median(run.enforced_limit_w for run in summary.runs)
    return CardMedians(
        *(sweep, summary.count, time_s, energy_j, power_w, achieved_mhz, temperature_c, limit_w),
        *(relative_variance(times_s), frozenset(summary.flags())),
    )


def _usual(readings: Sequence[CardMedians]) -> CardMedians:
    """The median card."""
    return readings[0]._replace(
        time_s=statistics.median(reading.time_s for reading in readings),
        energy_j=_median(reading.energy_j for reading in readings),
        power_w=_median(reading.power_w for reading in readings),
        achieved_mhz=_median(reading.achieved_mhz for reading in readings),
        temperature_c=_median(reading.temperature_c for reading in readings),
        limit_w=_median(reading.limit_w for reading in readings),
    )


def _share(ours: float | None, usual: float | None) -> float | None:
    return ours / usual if ours and usual else None


def _cause(ours: CardMedians, usual: CardMedians) -> tuple[OutlierCause, str]:
    """What most likely holds a card back, and the readings that say so."""
    clock, power = _share(ours.achieved_mhz, usual.achieved_mhz), _share(ours.power_w, usual.power_w)
    clocks = f"{ours.achieved_mhz:.0f} MHz against {usual.achieved_mhz:.0f}" if clock else ""
    watts = f"{ours.power_w:.0f} W against {usual.power_w:.0f}" if power else ""
    clock_is_low = clock is not None and clock < LOWER

    def seen(*texts: str) -> str:
        return ", ".join(filter(None, texts))

    heat = ""
    if ours.temperature_c and usual.temperature_c and ours.temperature_c > usual.temperature_c + HOT_C:
        heat = f"{ours.temperature_c:.0f} °C against {usual.temperature_c:.0f}"
    if Flag.THERMAL_THROTTLED in ours.flags:
        return OutlierCause.HEAT, seen("it throttled for heat", heat, clocks)
    if (_share(ours.limit_w, usual.limit_w) or 1) < LOWER:
        return OutlierCause.POWER, seen(f"its limit is {ours.limit_w:.0f} W against {usual.limit_w:.0f}", clocks)
    if heat:
        return OutlierCause.HEAT, seen(heat, clocks, watts)
    if clock_is_low and (Flag.POWER_THROTTLED in ours.flags or (power or 0) > MUCH_LOWER):
        return OutlierCause.POWER, seen("the same power buys it a lower clock", clocks, watts)
    if clock is not None and not LOWER <= clock <= 1 / LOWER:
        return OutlierCause.CLOCK, seen(clocks, watts)
    if power is not None and not MUCH_LOWER <= power <= 1 / MUCH_LOWER:
        return OutlierCause.POWER, seen(watts, clocks)
    if clock is None or ours.temperature_c is None:
        return OutlierCause.UNKNOWN, "its clock or temperature was not recorded"
    return OutlierCause.UNKNOWN, "its heat, power and clock are as usual, so look at its host"


def _card(name: str, pairs: Sequence[tuple[CardMedians, CardMedians]]) -> FleetCard:
    """`pairs` holds its reading and the median card's, for each point that it shares with others."""
    time = statistics.fmean(ours.time_s / usual.time_s for ours, usual in pairs)
    energies = [share for ours, usual in pairs if (share := _share(ours.energy_j, usual.energy_j))]
    ours, usual = max(pairs, key=lambda pair: abs(pair[0].time_s / pair[1].time_s - 1))
    energy_pct = 100 * (statistics.fmean(energies) - 1) if energies else None
    return FleetCard(name, ours, 100 * (time - 1), energy_pct, *_cause(ours, usual))


def _farthest_pct(offsets_pct: Sequence[float], smallest: float) -> float:
    """How far from the median card chance may put one."""
    if len(offsets_pct) < FEWEST_TO_STAND_OUT:
        return math.inf
    deviation_pct = DEVIATIONS_PER_MEDIAN_GAP * statistics.median(map(abs, offsets_pct))
    return max(100 * smallest, OUTLIER_DEVIATIONS * deviation_pct)


def _spread_pct(offsets_pct: Sequence[float]) -> float | None:
    variance = relative_variance([100 + pct for pct in offsets_pct])
    return None if variance is None else 100 * math.sqrt(variance)


Peers = dict[tuple[str | None, str, str], dict[str, CardMedians]]
"""The readings that can be compared: by model, workload, and point with what its joules are for, and then by card."""


def _joined(peers: Peers, imported: set[str]) -> Peers:
    """Imported tables that share no card are taken for one workload, as when each node has a file of its own."""
    studies: dict[str, set[str]] = defaultdict(set)
    for (_, workload, _), readings in peers.items():
        if workload in imported:
            studies[workload].update(readings)
    if len(studies) < 2 or sum(map(len, studies.values())) > len(set().union(*studies.values())):
        return peers
    joined: Peers = defaultdict(dict)
    for (model, workload, point), readings in peers.items():
        joined[model, "" if workload in imported else workload, point] |= readings
    return joined


def fleet_of(cards: Iterable[tuple[Sweep, Sequence[Run]]]) -> Fleet:
    """Each card is set beside those of its model that ran the same baseline."""
    sweeps: dict[str, Sweep] = {}
    separate: Peers = defaultdict(dict)
    imported = set()
    places: Places = {}
    tally, finished = Tally(), []
    for sweep, runs in cards:
        sweeps[card_of(sweep)] = sweep
        if (workload := workload_of(sweep)) is None:
            imported.add(workload := sweep.name)
        as_found = [run for run in runs if run.baseline]
        tally.add(Tally.of(as_found, ()))
        for summary in gather(as_found, places):
            finished.append(summary)
            if reading := _reading(sweep, summary):
                point = f"{summary.point.key} per {measure_of(sweep, summary)}"
                separate[sweep.gpu_name, workload, point][card_of(sweep)] = reading
    peers = _joined(separate, imported)
    pairs = defaultdict(list)
    for readings in (readings for readings in peers.values() if len(readings) > 1):
        usual = _usual(list(readings.values()))
        for card, reading in readings.items():
            pairs[card].append((reading, usual))
    if not pairs:
        raise InputError(
            "It takes two or more cards of one model that ran the same workload, counted alike. Sweep with "
            '`gpus = "all"`, name several sweeps, or import a table with a gpu_uuid column.'
        )
    names = dict(zip(sweeps, card_names(list(sweeps.values())), strict=True))
    notes = list(dict.fromkeys(note for sweep in sweeps.values() if sweep.simulated for note in on_origin(sweep)))
    notes += doubts_among(on_tally(tally, finished))
    if peers is not separate:
        notes.append("These tables have different names and no card in common, so they are taken for one workload.")
    if len({(model, workload) for (model, workload, _), readings in peers.items() if len(readings) > 1}) > 1:
        notes.append("Each card is set only beside cards of its model that ran the same workload.")
    if alone := [name for card, name in names.items() if card not in pairs]:
        notes.append(f"Left out, with no valid baseline like another card's: {some_of(alone)}.")
    if len(pairs) < FEWEST_TO_STAND_OUT:
        notes.append("Of two cards, neither can be called an outlier.")
    return _judged([_card(names[card], its) for card, its in pairs.items()], notes)


def _judged(cards: list[FleetCard], notes: list[str]) -> Fleet:
    times_pct = [card.time_pct for card in cards]
    energies_pct = [card.energy_pct for card in cards if card.energy_pct is not None]
    repeat_variance = _median(card.reading.time_variance for card in cards)
    repeat_pct = None if repeat_variance is None else 100 * math.sqrt(repeat_variance)
    farthest_time_pct = _farthest_pct(times_pct, SMALLEST_TIME_OUTLIER)
    farthest_energy_pct = _farthest_pct(energies_pct, SMALLEST_ENERGY_OUTLIER)

    def outlying(card: FleetCard) -> bool:
        # A few cards can agree by chance more closely than their own repeats do.
        noise_pct = OUTLIER_DEVIATIONS * (repeat_pct or 0) / math.sqrt(card.reading.runs)
        if abs(card.time_pct) > max(farthest_time_pct, noise_pct):
            return True
        return (card.energy_pct or 0) > max(farthest_energy_pct, noise_pct)

    judged = sorted((replace(card, outlying=outlying(card)) for card in cards), key=lambda card: -card.time_pct)
    return Fleet(judged, _spread_pct(times_pct), _spread_pct(energies_pct), repeat_pct, notes)

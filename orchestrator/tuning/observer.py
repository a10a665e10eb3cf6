"""One observation after another of a job: the GPUs that it uses as one, its processes, and what it says itself."""

from collections.abc import Callable, Sequence
from typing import Protocol

from orchestrator.clock import Clock
from orchestrator.gpu.device import Gpu
from orchestrator.records import Setting
from orchestrator.tuning.card import CardReader
from orchestrator.tuning.records import CALM_PERIOD_S, PERIOD_S, HostActivity, Observation, as_one
from orchestrator.tuning.sources.source import JobReport, PaceSource

POLLS_WITH_COUNTERS = 2
POLLS_WITHOUT_COUNTERS = 5
"""Counters are means over the whole period. Utilisation is a snapshot, so it takes more looks."""
ALERT_POLL_S = 0.025
"""The sensors refresh every 0.1 s, and all that a sign of work waits to be read is lost at the parked clock."""
WORKING_PCT = 1.0
"""A GPU of the job's that was ever this busy is one on which it works. On others it only has a context."""
UNUSED_PERIOD_S = 1.5
"""A GPU that the job may yet use is read this often, so that its energy until then is known."""


Wait = Callable[[float], bool]
"""Lets this many seconds pass. It answers True, perhaps sooner, once there is nothing more to observe."""


class Processes(Protocol):
    def uses(self, gpu: Gpu) -> bool:
        """Whether the GPU lists a process of the job's now."""

    def read(self, uuids: Sequence[str]) -> HostActivity: ...


class JobObserver:
    def __init__(
        self, cards: Sequence[CardReader], named: bool, processes: Processes, source: PaceSource | None, clock: Clock
    ) -> None:
        """`cards` are all that the job may use. If the user `named` them, each is its own, listed there or not."""
        self.source = source
        self._cards, self._named, self._processes, self._clock = cards, named, processes, clock
        self._listed: set[CardReader] = set()
        self._were_busy: set[CardReader] = set()
        self._first_s = self._start_s = clock.now()

    @property
    def time_s(self) -> float:
        return self._start_s - self._first_s

    @property
    def used(self) -> list[CardReader]:
        """The cards whose energy is the job's."""
        return [card for card in self._cards if self._named or card in self._listed]

    @property
    def working(self) -> list[CardReader]:
        """The cards that are tuned. Until the job works on any, they are those that the user named."""
        own = [card for card in self._cards if card in self._listed] or self.used
        return [card for card in own if card in self._were_busy] or (self.used if self._named else [])

    def start(self) -> None:
        self._first_s = self._start_s = self._clock.now()
        for card in self._cards:
            card.start(self._start_s)
            if self._named:
                card.open_counters()

    def observe(
        self, setting: Setting, wait: Wait, period_s: float = PERIOD_S, awaits_work: bool = False
    ) -> Observation | None:
        """Watch for one period, or with `awaits_work` until the first sign of any.

        None if the end came first: the last moments count only in each card's energy.
        """
        working, stirred = self.working, False
        polls = POLLS_WITH_COUNTERS if all(card.counters for card in working) else POLLS_WITHOUT_COUNTERS
        if period_s > CALM_PERIOD_S:
            polls = max(1, polls // 2)
        if awaits_work:
            polls = round(period_s / ALERT_POLL_S)
        if self.source:
            self.source.expect(self._start_s + period_s)
        for poll in range(1, polls + 1):
            if wait(max(0.0, self._start_s + period_s * poll / polls - self._clock.now())):
                self._read_cards()
                return None
            if awaits_work:
                if stirred := any(card.stirs() for card in working):
                    break
            elif poll < polls:
                for card in working:
                    card.poll()
        told = self.source.take() if self.source else JobReport()
        start_s, each = self._start_s, self._read_cards()
        seen = self._together(each) if each else Observation(start_s, self._start_s, None, gpu_util_pct=0.0)
        self._find_cards()
        host = self._processes.read([card.gpu.info.uuid for card in self.used])
        return seen._replace(setting=setting, host=host, stirred=stirred, **told._asdict())

    def _read_cards(self) -> dict[CardReader, Observation]:
        self._start_s = self._clock.now()
        return {card: card.observe(self._start_s) for card in self.used}

    def _find_cards(self) -> None:
        for card in self._cards:
            newcomer = self._processes.uses(card.gpu) and card not in self._listed
            if (
                not self._named
                and card not in self._listed
                and (newcomer or card.unread_s(self._start_s) > UNUSED_PERIOD_S)
            ):
                card.observe(self._start_s)
            if newcomer:
                self._listed.add(card)
                card.open_counters()

    def _together(self, each: dict[CardReader, Observation]) -> Observation:
        """GPUs on which the job does no work count in the energy, but do not dilute the signals."""
        for card, seen in each.items():
            if max(seen.busy_pct or 0, seen.gpu_util_pct or 0) >= WORKING_PCT or seen.busy_pct is None:
                self._were_busy.add(card)
        if len(each) == 1:
            return next(iter(each.values()))
        working = [each[card] for card in self.working] or list(each.values())
        return as_one(working)._replace(energy_j=as_one(list(each.values())).energy_j)

    @property
    def counters_name(self) -> str | None:
        return next((card.counters.name for card in self._cards if card.counters), None)

    def notes(self) -> list[str]:
        notes = self.source.notes() if self.source else []
        for card in self.used:
            if card.counters and card.counters.failure:
                notes.append(f"The counters of {card.gpu.info} failed: {card.counters.failure}.")
            if self._were_busy and card not in self.working:
                notes.append(f"{card.gpu.info} did no work for the job. Its energy counts, and it was not tuned.")
        if self._cards and not self.used:
            notes.append(
                "No GPU listed a process of the job's. If its work runs elsewhere, as in a container or a server, "
                "name its GPUs with --gpus, and its process with --attach."
            )
        return notes

    def close(self) -> None:
        for card in self._cards:
            card.close()

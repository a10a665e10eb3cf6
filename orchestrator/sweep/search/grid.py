"""Every point, in shuffled rounds."""

import random
from collections.abc import Iterator

from orchestrator.answers.intervals import relative_half_width
from orchestrator.answers.quantities import ENERGY, number
from orchestrator.records import Point, Setting
from orchestrator.spec.plan import Plan
from orchestrator.sweep.search.history import History, Step
from orchestrator.sweep.search.timing import run_time_s, time_left_s


def round_of(plan: Plan, seed: int, repeat: int) -> Iterator[Point]:
    """One repeat of every point. Points that share parameters stay together, so a worker or server stays warm."""
    shuffler = random.Random(f"{seed}/{repeat}")
    for params in shuffler.sample(plan.combinations, len(plan.combinations)):
        settings = shuffler.sample(plan.settings, len(plan.settings))
        # The very first run changes a setting, so that a missing permission shows at once. The baseline follows,
        # so that a sweep cut short has one.
        settings.insert(1 if repeat == 0 else shuffler.randint(0, len(settings)), Setting())
        yield from (Point(setting, params) for setting in settings)


class Grid:
    def __init__(self, plan: Plan, seed: int) -> None:
        self._plan = plan
        self._repeats = plan.spec.repeats
        self._slots = ((point, n) for n in range(self._repeats.max) for point in round_of(plan, seed, n))
        self._slot = next(self._slots, None)
        self._rounds: dict[str, list[int]] = {}

    def _precise(self, history: History, point: Point, repeat: int) -> bool:
        """Whether the repeats before this one already gave the precision asked for."""
        if repeat < self._repeats.min:
            return False
        energies = [value for seen in history.quantities(point, range(repeat)) if (value := number(seen, ENERGY))]
        if repeat > self._repeats.min and history.step(point, repeat - 1):
            return True  # it stopped in an earlier round
        width = relative_half_width(energies)
        return not energies or (width is not None and 100 * width <= self._repeats.precision)

    def _rounds_with_work(self, history: History, baseline: Point) -> list[int]:
        """The rounds in which earlier sittings left any point of these parameters unmeasured."""
        if baseline.key not in self._rounds:
            points = [baseline, *(Point(setting, baseline.params) for setting in self._plan.settings)]
            self._rounds[baseline.key] = [
                n for n in range(self._repeats.min) if not all(history.closed_earlier(point, n) for point in points)
            ]
        return self._rounds[baseline.key]

    def _step(self, history: History, point: Point, repeat: int) -> Step | None:
        if history.sitting.number and point.setting.untouched and repeat < self._repeats.min:
            # Whatever an extension measures has a baseline in the same round, as in the first sitting.
            rounds = self._rounds_with_work(history, point)
            if repeat not in rounds:
                return None
            return history.step(point, history.first_fresh_repeat(point) + rounds.index(repeat))
        step = history.step(point, repeat)
        return step if step and not self._precise(history, point, repeat) else None

    def next(self, history: History) -> Step | None:
        while self._slot:
            if step := self._step(history, *self._slot):
                in_time = run_time_s(history, step.point, self._plan) <= time_left_s(self._plan, history)
                return step if in_time or not history.usable else None
            self._slot = next(self._slots, None)
        return None

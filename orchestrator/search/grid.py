"""Every point, in shuffled rounds."""

import random
from collections.abc import Iterator

from orchestrator.analysis.intervals import relative_half_width
from orchestrator.analysis.quantities import ENERGY, number
from orchestrator.records import Point, Setting
from orchestrator.search.history import History, Step
from orchestrator.spec.plan import Plan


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
        self._repeats = plan.spec.repeats
        self._slots = ((point, n) for n in range(self._repeats.max) for point in round_of(plan, seed, n))
        self._slot = next(self._slots, None)

    def _precise(self, history: History, point: Point, repeat: int) -> bool:
        """Whether the repeats before this one already gave the precision asked for."""
        if repeat < self._repeats.min:
            return False
        energies = [value for seen in history.quantities(point, range(repeat)) if (value := number(seen, ENERGY))]
        if repeat > self._repeats.min and history.step(point, repeat - 1):
            return True  # it stopped in an earlier round
        width = relative_half_width(energies)
        return not energies or (width is not None and 100 * width <= self._repeats.precision)

    def next(self, history: History) -> Step | None:
        while self._slot:
            step = history.step(*self._slot)
            if step and not self._precise(history, *self._slot):
                return step
            self._slot = next(self._slots, None)
        return None

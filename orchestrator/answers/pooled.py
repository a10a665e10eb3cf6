"""A study's points. Each card counts as one repeat, so the intervals hold the spread between cards."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from orchestrator.answers import finite
from orchestrator.answers.answer import LimitCheck
from orchestrator.answers.intervals import Ratio, mean_ratio, relative_variance
from orchestrator.answers.quantities import COSTS, TIME, Quantities, number
from orchestrator.answers.summary import Summary, in_order
from orchestrator.knobs import Knob


class Pooled(Summary):
    """One point on many cards. `each` holds the cards' means, and `runs` only one run, as an example."""

    def __init__(self, first: Summary, objective: str) -> None:
        super().__init__(first.place, first.baseline, first.runs[-1:], [])
        self._judged = {objective, TIME}
        self.cards: list[str] = []
        self.reference: Pooled | None = None
        """Its baseline."""
        self.checks: list[LimitCheck] = []
        self._run_count = self._outlier_count = 0
        self._noise: dict[str, list[float]] = defaultdict(list)
        self._flags: set[str] = set()
        self._flags_of_all = set(first.flags())

    def add(self, card: str, own: Summary, means: Quantities, checks: Sequence[LimitCheck] = ()) -> None:
        self.cards.append(card)
        self.each.append(means)
        self.checks += checks
        self._run_count += own.run_count
        self._outlier_count += own.outlier_count
        for name in self._judged:
            if (variance := own.scatter(name)) is not None:
                self._noise[name].append(variance / own.count)
        for run in own.runs:
            self._flags.update(run.flags)
            self._flags_of_all.intersection_update(run.flags)

    @property
    def run_count(self) -> int:
        return self._run_count

    @property
    def outlier_count(self) -> int:
        return self._outlier_count

    def flags(self) -> list[str]:
        return sorted(self._flags)

    def never_bound(self, knob: Knob) -> bool:
        return knob.unbound_flag in self._flags_of_all

    def ratios(self, other: "Pooled | None", name: str) -> dict[str, float]:
        """On each card that has both."""
        if other is None:
            return {}
        theirs = dict(zip(other.cards, other.each, strict=True))
        return {
            card: ratio
            for card, means in zip(self.cards, self.each, strict=True)
            if (ours := number(means, name)) is not None
            and (divisor := number(theirs.get(card, {}), name))
            and (ratio := finite.finite_or_none(ours / divisor)) is not None
        }

    def _mean_of(self, name: str) -> float | None:
        # A slow card is slow at every setting, so costs are averaged as shares of each card's own baseline.
        if self.reference and not self.baseline and name in COSTS:
            level, ratios = self.reference.mean_of(name), list(self.ratios(self.reference, name).values())
            if level and ratios:
                return finite.finite_or_none(level * finite.mean(ratios))
        return super()._mean_of(name)

    @property
    def freedom(self) -> int:
        return max(self.run_count - self.count, self.count - 1)

    def scatter(self, name: str) -> float | None:
        """The choice is for these very cards, so it is judged against their repeats, if they have any."""
        if noise := self._noise.get(name):
            return finite.mean(noise)
        if self.baseline:
            return None
        if not (ratios := self.ratios(self.reference, name)):
            return super().scatter(name)
        variance = relative_variance(list(ratios.values()))
        return None if variance is None else variance / 2  # a ratio holds the noise of two points

    def ratio_to(self, other: Summary, name: str) -> Ratio | None:
        ratios = self.ratios(other, name) if isinstance(other, Pooled) else {}
        # Two studies may have few cards in common, and are then compared as two samples.
        if 2 * len(ratios) > min(self.count, other.count):
            return mean_ratio(list(ratios.values()))
        return super().ratio_to(other, name)


class Pool:
    """Takes a study's cards one at a time, and keeps only their means."""

    def __init__(self, objective: str) -> None:
        self._objective = objective
        self._points: dict[str, Pooled] = {}

    def point(self, own: Summary) -> Pooled:
        if own.point.key not in self._points:
            self._points[own.point.key] = Pooled(own, self._objective)
        return self._points[own.point.key]

    def every_point(self) -> list[Pooled]:
        points = sorted(self._points.values(), key=in_order)
        references: dict[str, Pooled] = {}
        # Imported cards may differ in their top setting. The one that most of them have is the study's baseline.
        for point in sorted(points, key=lambda point: point.count):
            if point.baseline:
                references[point.place.params_key] = point
        for point in points:
            point.reference = references.get(point.place.params_key)
            point.baseline = point is point.reference
        return points


def on_most_cards(points: Sequence[Pooled]) -> list[Summary]:
    """A setting that few cards have tried cannot stand for the study."""
    most: Counter[str] = Counter()
    for point in points:
        most[point.place.params_key] = max(most[point.place.params_key], point.count)
    return [point for point in points if point.baseline or 2 * point.count > most[point.place.params_key]]

"""Sharing a total of watts among cards, so that their caps never add up to more. All of it is pure."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

HEADROOM = 1.15
"""A card that is not held back keeps this much more than the most that it has lately drawn."""
MEMORY_S = 30.0
AT_CAP = 0.97
LEAST_MOVE_W = 25
"""Each move makes a tuning start again, so none is made for less."""


class Card(NamedTuple):
    low_w: float
    high_w: float
    """Its share stays within these."""
    in_force_w: float
    """The highest limit that it has now, or is about to be given."""
    need_w: float | None = None
    """Infinite if its cap holds it back, and None if that is not known."""
    is_stuck: bool = False
    """It does not take a cap just now."""


class Draws:
    """What each card has lately drawn. One thread may add while another asks."""

    def __init__(self) -> None:
        self.swept: set[str] = set()
        """The cards that a sweep has or waits for. A change of its cap would interrupt it."""
        self._recent: dict[str, deque[tuple[float, float, float]]] = defaultdict(lambda: deque(maxlen=100))
        self._held_back_s: dict[str, float] = {}
        """When each was last at its cap. A cap that has risen since may be only a first step towards its share."""

    def add(self, uuid: str, now_s: float, power_w: float | None, limit_w: float | None) -> None:
        """`limit_w` is the limit that was holding the clock down, if one was."""
        if power_w is not None:
            self._recent[uuid].append((now_s, power_w, limit_w or 0.0))

    def need_w(self, uuid: str, cap_w: float, now_s: float) -> float | None:
        recent = [draw for draw in self._recent[uuid].copy() if now_s - draw[0] <= MEMORY_S]
        if not recent:
            return None
        at_cap_s = [at_s for at_s, *draw in recent if max(draw) >= AT_CAP * cap_w]
        self._held_back_s[uuid] = max([self._held_back_s.get(uuid, -math.inf), *at_cap_s])
        if now_s - self._held_back_s[uuid] <= MEMORY_S:
            return math.inf
        return HEADROOM * max(power_w for _, power_w, _ in recent)


def levelled(total_w: float, ranges_w: Sequence[tuple[float, float]]) -> list[float]:
    """The same whole watts for each, as far as their ranges allow, and as many as fit the total."""

    def at(level_w: int) -> list[float]:
        return [min(max(level_w, low_w), high_w) for low_w, high_w in ranges_w]

    low, high = 0, math.ceil(max((high_w for _, high_w in ranges_w), default=0))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if sum(at(middle)) <= total_w else (low, middle - 1)
    return at(low)


def _targets_w(total_w: float, cards: Sequence[Card]) -> list[float]:
    now_w = [min(max(card.in_force_w, card.low_w), card.high_w) for card in cards]
    if any(card.need_w is None for card in cards) or sum(now_w) > total_w:
        return levelled(total_w, [(card.low_w, card.high_w) for card in cards])
    needs_w = [min(max(math.ceil(min(card.need_w or 0.0, card.high_w)), card.low_w), card.high_w) for card in cards]
    if sum(needs_w) > total_w:
        shares_w = levelled(total_w, [(card.low_w, need_w) for card, need_w in zip(cards, needs_w, strict=True)])
    else:
        shares_w = levelled(total_w, [(need_w, card.high_w) for card, need_w in zip(cards, needs_w, strict=True)])
    gains_w = [new - old for card, old, new in zip(cards, now_w, shares_w, strict=True) if card.need_w == math.inf]
    is_worthwhile = max(gains_w, default=0) >= LEAST_MOVE_W or sum(shares_w) - sum(now_w) >= LEAST_MOVE_W
    return shares_w if is_worthwhile else now_w


def next_caps_w(total_w: float, cards: Mapping[str, Card], may_raise: bool) -> dict[str, float]:
    """One step towards the cards' shares. A cap rises only by watts that no card can be using."""
    free = {uuid: card for uuid, card in cards.items() if not card.is_stuck}
    left_w = total_w - sum(card.in_force_w for card in cards.values() if card.is_stuck)
    targets_w = dict(zip(free, _targets_w(left_w, list(free.values())), strict=True))
    even_w = dict(zip(cards, levelled(total_w, [(card.low_w, card.high_w) for card in cards.values()]), strict=True))
    spare_w, caps_w = total_w - sum(card.in_force_w for card in cards.values()) if may_raise else 0.0, {}
    for uuid, card in cards.items():
        target_w = targets_w.get(uuid, min(even_w[uuid], card.in_force_w))
        caps_w[uuid] = min(target_w, card.in_force_w + max(0, math.floor(spare_w)))
        if card.in_force_w < caps_w[uuid] < min(target_w, card.in_force_w + LEAST_MOVE_W):
            caps_w[uuid] = card.in_force_w  # until more has been freed
        spare_w -= max(0.0, caps_w[uuid] - card.in_force_w)
    return caps_w

"""Sharing a total of watts."""

import math
import random

import pytest

from orchestrator.holds.totals import Card, Draws, levelled, next_caps_w


def settled(total_w, cards):
    for _ in range(3):
        caps_w = next_caps_w(total_w, cards, may_raise=True)
        cards = {
            uuid: card if card.is_stuck else card._replace(in_force_w=caps_w[uuid]) for uuid, card in cards.items()
        }
    return [card.in_force_w for card in cards.values()]


def cards(*each):
    return {f"G{place}": Card(200, 700, *one) for place, one in enumerate(each)}


def test_unlike_cards_get_the_same_as_far_as_they_take_it():
    assert levelled(1000, [(100, 250), (200, 700), (200, 700)]) == [250, 375, 375]


@pytest.mark.parametrize(
    ("now", "shares_w"),
    [
        ([(700,), (700,), (700,)], [400, 400, 400]),
        ([(400, math.inf), (400, 120), (400, 120)], [700, 250, 250]),
        ([(700, math.inf), (250, math.inf), (250, 120)], [500, 500, 200]),
        ([(700, 120), (250, 120), (250, 120)], [700, 250, 250]),
        ([(400, math.inf), (400, 395), (400, 390)], [400, 400, 400]),
        ([(700, None, True), (700,), (700,)], [700, 250, 250]),
    ],
    ids=["at first", "one busy", "two busy", "nobody needs more", "too little to move", "one refuses"],
)
def test_the_shares(now, shares_w):
    assert settled(1200, cards(*now)) == shares_w


@pytest.mark.parametrize("seed", range(30))
def test_the_sum_is_never_passed_whichever_caps_are_set_first_or_fail(seed):
    rng = random.Random(seed)
    total_w = rng.randint(1600, 5000)
    limits_w = dict.fromkeys("abcdefgh", total_w // 8)
    for _ in range(40):
        now = {
            uuid: Card(200, 700, limit_w, rng.choice([math.inf, rng.uniform(80, 700)]), rng.random() < 0.1)
            for uuid, limit_w in limits_w.items()
        }
        caps_w = next_caps_w(total_w, now, rng.random() < 0.7)
        assert sum(max(caps_w[uuid], limits_w[uuid]) for uuid in caps_w) <= total_w and min(caps_w.values()) >= 200
        limits_w |= {uuid: cap_w for uuid, cap_w in caps_w.items() if rng.random() < 0.8}


def test_a_card_needs_more_while_its_own_cap_holds_it_back():
    draws = Draws()
    draws.add("bursty", 0, 250, limit_w=400)
    draws.add("leased", 0, 290, limit_w=300)
    assert draws.need_w("bursty", 400, 1) == math.inf and draws.need_w("leased", 400, 1) == pytest.approx(333.5)
    assert draws.need_w("bursty", 400, 100) is None


def test_a_newcomer_gets_its_share_in_two_steps_although_the_first_takes_it_off_its_cap():
    draws, caps_w, seen = Draws(), {"old": 600, "new": 234, "a": 216, "b": 216}, []
    draws.add("new", 0, 234, limit_w=234)
    for now_s in range(1, 25, 4):
        for uuid, power_w in (("old", caps_w["old"]), ("new", 220), ("a", 100), ("b", 100)):
            draws.add(uuid, now_s, power_w, None)
        now = {uuid: Card(200, 600, cap_w, draws.need_w(uuid, cap_w, now_s)) for uuid, cap_w in caps_w.items()}
        caps_w = next_caps_w(1300, now, may_raise=True)
        seen.append((caps_w["old"], caps_w["new"]))
    assert seen == [(450, 268), *[(450, 450)] * 5]

"""A study of many cards: `best`, `fleet`, `compare`, and the answer that `exec --best` takes."""

import random
import statistics

import pytest
from scipy import stats

from orchestrator import load
from orchestrator.answers.best import Question
from orchestrator.answers.goal_changes import GoalChanges
from orchestrator.answers.study import Digest
from orchestrator.applying.choosing import AskedSetting, choose
from orchestrator.errors import DeniedError, InputError
from orchestrator.hardware import GpuInfo
from orchestrator.spec.model import Goal
from orchestrator.store import schema
from orchestrator.store.archive import own_store
from tests.unit.cli.studies import answered, home, imported, rows_of, said  # noqa: F401

CURVE = {1380: (1.0, 250), 1200: (1.04, 200), 900: (1.3, 150)}
WATTS_AT_900 = (140, 145, 150, 180)
"""The last card does better at 1200 MHz."""


@pytest.fixture
def four_cards(tmp_path):
    cards = [rows_of("job", CURVE | {900: (1.3, w)}, gpu_uuid=f"GPU-{i}") for i, w in enumerate(WATTS_AT_900)]
    return imported(tmp_path, [row for rows in cards for row in rows])


def test_best_answers_for_the_study_and_each_card_and_its_interval_holds_their_spread(four_cards):
    best = answered("best", "job")
    assert [card["setting"]["graphics_mhz"] for card in best["cards"]] == [900, 900, 900, 1200]
    savings_pct = [100 * (1 - 1.3 * power_w / 250) for power_w in WATTS_AT_900]
    assert (best["setting"]["graphics_mhz"], best["intervals_from"]) == (900, "cards")
    assert best["energy_saving_pct"] == pytest.approx(statistics.fmean(savings_pct))
    by_scipy = stats.ttest_1samp(savings_pct, 0).confidence_interval()
    low, high = best["energy_saving_ci_pct"]
    assert high - low == pytest.approx(by_scipy.high - by_scipy.low, rel=0.02)


def test_a_name_covers_every_card_and_an_id_one(four_cards):
    assert {row["gpu_uuid"] for row in answered("export", "job")} == {f"GPU-{i}" for i in range(4)}
    assert [len(load(name).runs) for name in ("job", four_cards[0].id)] == [36, 9]
    assert len(answered("show", "job")["sweeps"]) == len(load("job").points) / 3 == 4


def chosen_mhz(*cards, model="V100", **goal):
    gpus = [GpuInfo(card, f"GPU-{card}", model, "580") for card in cards]
    return choose(AskedSetting(best="job", goal=GoalChanges(**goal)), gpus).setting["graphics_mhz"]


def test_a_job_on_one_card_gets_its_answer_and_on_several_the_study_s(four_cards):
    assert [chosen_mhz(3), chosen_mhz(3, 0), chosen_mhz(9)] == [1200, 900, 900]
    assert chosen_mhz(3, 0, max_power="160W") == 900  # which the first of them could not keep by itself


def test_an_answer_does_not_outlast_a_change_to_a_run_or_to_the_card(four_cards):
    assert chosen_mhz(0) == 900
    with pytest.raises(InputError, match="does not carry over"):
        chosen_mhz(0, model="A100")
    with own_store().database.writing() as connection:
        connection.execute(schema.runs.update().where(schema.runs.c.graphics_mhz == 900).values(energy_j=999))
    assert chosen_mhz(0) == 1200


def test_among_several_models_a_job_gets_the_answer_of_its_own(tmp_path):
    other = CURVE | {900: (1.3, 200)}
    cards = [("V100", CURVE), ("V100", CURVE), ("A100", other), ("A100", other)]
    imported(
        tmp_path,
        [
            row
            for i, (model, curve) in enumerate(cards)
            for row in rows_of("job", curve, gpu=model, gpu_uuid=f"GPU-{i}")
        ],
    )
    assert [chosen_mhz(0, 1), chosen_mhz(2, 3, model="A100")] == [900, 1200]
    with pytest.raises(InputError, match="several models"):
        chosen_mhz(1, 2)


USUAL = {"achieved_mhz": 1380, "temperature_c": 60}


@pytest.mark.parametrize(
    ("readings", "power_w", "cause"),
    [
        ({"achieved_mhz": 1150, "temperature_c": 84}, 220, "heat"),
        ({"achieved_mhz": 1150}, 250, "power"),
        ({"achieved_mhz": 1150}, 190, "clock"),
        ({}, 250, "unknown"),
    ],
)
def test_fleet_names_the_slow_card_and_the_likely_cause(tmp_path, readings, power_w, cause):
    rng = random.Random(0)
    factors = [rng.gauss(1, 0.01) for _ in range(15)]
    cards = [rows_of("job", {1380: (f, 250)}, gpu_uuid=f"GPU-{i}", **USUAL) for i, f in enumerate(factors)]
    cards.append(rows_of("job", {1380: (1.2, power_w)}, gpu_uuid="GPU-slow", **USUAL | readings))
    imported(tmp_path, [row for rows in cards for row in rows])
    fleet = answered("fleet", "job")
    assert [(card["gpu_uuid"], card["cause"]) for card in fleet["outliers"]] == [("GPU-slow", cause)]
    assert fleet["cards"] == 16
    assert fleet["spread_pct"] == pytest.approx(100 * stats.variation([*factors, 1.2], ddof=1))
    assert fleet["repeat_spread_pct"] == pytest.approx(0.1, rel=0.01)


def test_cards_that_differ_by_chance_are_no_outliers(tmp_path):
    rng = random.Random(0)
    cards = [rows_of("job", {1380: (rng.gauss(1, 0.02), 250)}, 1, gpu_uuid=f"GPU-{i}") for i in range(40)]
    sweeps = imported(tmp_path, [row for rows in cards for row in rows])
    assert "No card is an outlier" in said("fleet", "job")
    with pytest.raises(InputError, match="two or more cards"):
        said("fleet", sweeps[0].id)


def test_compare_gives_the_change_at_equal_settings_and_fails_past_a_threshold(tmp_path):
    imported(tmp_path, rows_of("before", CURVE) + rows_of("after", CURVE | {600: (2, 100)}, slower=1.04))
    (change,) = answered("compare", "before", "after", "--threshold", "5%")["changes"]
    assert sorted(point["setting"]["graphics_mhz"] for point in change["points"]) == sorted(CURVE)
    low, high = change["time_change_ci_pct"]
    assert 3.5 < low < change["time_change_pct"] == pytest.approx(4) and 4 < high < 4.5
    assert "time rose by 4.0%" in said("compare", "before", "after", "--threshold", "3%", status=1)
    assert answered("compare", "after", "before", "--threshold", "3%")["regressions"] == []


def test_a_nightly_check_does_not_pass_for_want_of_a_common_point(tmp_path):
    imported(tmp_path, rows_of("before", CURVE) + rows_of("after", {1300: (1, 240), 600: (2, 100)}))
    with pytest.raises(InputError, match="no point in common"):
        said("compare", "before", "after", "--threshold", "3%")


def test_a_nightly_check_does_not_pass_by_comparing_a_study_with_itself(four_cards):
    with pytest.raises(InputError, match="compared with itself"):
        said("compare", "job", "job", "--threshold", "3%")


def test_a_limit_on_a_study_is_said_to_be_on_the_mean(four_cards):
    assert "at most 5% slower on average over 4 cards:" in said("best", "job", "--max-slowdown", "5%")


def test_an_import_cannot_be_extended_and_is_told_why(four_cards):
    with pytest.raises(DeniedError, match="job was imported"):
        said("extend", "job", "--repeats", "+1")


def with_shares(folder, *shares):
    """Two cards of one model, found at limits of 700 and 650 W. Each draws all of its cap."""
    rows = []
    for card, limit_w in enumerate((700, 650)):
        curve = {limit_w * share // 100: (1.0, limit_w * share // 100) for share in shares} | {700: (1.0, 600)}
        rows += rows_of("job", curve, knob="power_limit_w", gpu_uuid=f"GPU-{card}")
    imported(folder, rows)
    cards = list(load("job").cards())
    for sweep, runs in cards:  # as a sweep of ours has them
        for run in runs:
            if run.baseline:
                run.power_limit_w = None
        sweep.spec["sweep"] = {"power_limit_w": [f"{share}%" for share in shares]}
        sweep.origin = "measured"
    return Digest(cards, Question(Goal())).recommendation()


def test_a_share_that_comes_to_other_watts_on_each_card_gives_each_its_answer(tmp_path):
    best = with_shares(tmp_path, 80)
    assert best.found and best.overall.winner is None and "A share comes to other watts" in best.overall.notes[0]
    assert [card.own.overall.winner.point.setting.power_limit_w for card in best.cards] == [560, 520]
    assert "No clock or power limit" not in said("best", "job")
    said("report", "job", "-o", tmp_path / "report.html")
    assert "a best for each" in (tmp_path / "report.html").read_text()
    with pytest.raises(InputError, match="no one answer for these GPUs. No setting"):
        chosen_mhz(0, 1)


def test_several_shares_give_the_study_a_cap_that_lies_within_those_of_every_card(tmp_path):
    best = with_shares(tmp_path, 60, 80)
    assert best.overall.winner.point.setting.power_limit_w == 420
    assert best.overall.winner.effect.saving.pct == pytest.approx(30)
    assert "Measured on too few of the cards to compete: 390 W" in " ".join(best.overall.notes)

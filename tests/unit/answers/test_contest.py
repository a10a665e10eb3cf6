"""Among ties, the faster and the simpler setting wins."""

from orchestrator.records import Setting
from tests.support.runs import BASELINE, CURVE, answer_to, chosen_mhz, notes_of, repeats, sweep_of
from tests.support.simulated import answer_of, plan_of, runs_of


def capped(limit_w, energies_j, mhz=900, flags=("cap_not_binding",)):
    return repeats(mhz, energies_j, knobs={"power_limit_w": limit_w}, flags=list(flags))


def test_of_two_that_cannot_be_told_apart_the_faster_wins():
    runs = [*CURVE, *repeats(1000, [70.8, 71.8, 69.8], 1.1)]
    assert chosen_mhz(runs) == 1000
    assert "900 MHz measured better, but only within the noise" in notes_of(runs)


def test_a_faster_point_that_is_clearly_worse_does_not_win():
    assert chosen_mhz([*CURVE, *repeats(1000, [73, 74, 72], 1.1)]) == 900


def test_a_faster_tie_must_itself_beat_the_baseline():
    runs = [*BASELINE, *repeats(900, [96.5, 97.5, 95.5], 1.2), *repeats(1200, [98, 99, 97], 1.1)]
    assert chosen_mhz(runs) == 900


def test_of_two_as_fast_the_one_with_fewer_knobs_wins():
    runs = [*BASELINE, *repeats(900, [70.5, 71.5, 69.5]), *capped(200, [70, 71, 69], flags=["power_throttled"])]
    assert answer_to(runs).winner.point.setting == Setting(graphics_mhz=900)


def test_a_cap_that_never_bound_is_left_out():
    answer = answer_to([*BASELINE, *capped(200, [70, 71]), *capped(300, [70.2, 71.2])])
    assert answer.winner.point.setting == Setting(graphics_mhz=900)
    assert answer.winner.measured.setting == Setting(graphics_mhz=900, power_limit_w=200)
    assert (answer.winner.apply, answer.winner.ties) == (["sudo nvidia-smi -i 0 -lgc 900,900"], [])
    assert "200 W that never bound" in " ".join(answer.notes)


def test_a_cap_that_made_a_measured_difference_stays():
    """A job that mostly loads can be flagged so, although the cap holds back its short bursts."""
    answer = answer_to([*BASELINE, *capped(200, [70, 71]), *capped(300, [80, 81])])
    assert answer.winner.point.setting.power_limit_w == 200
    assert answer_to([*BASELINE, *capped(200, [70, 71], mhz=None)]).winner.point.setting.power_limit_w == 200


def test_a_cap_above_the_limit_found_stays():
    gpu = {"index": 0, "uuid": "GPU-1", "name": "card", "driver": "580.1", "power_limit_w": 250.0}
    answer = answer_to([*BASELINE, *capped(300, [70, 71])], sweep_of(provenance={"gpus": [gpu]}))
    assert answer.winner.point.setting.power_limit_w == 300


def test_clocks_against_caps_on_the_simulator_needs_no_cap():
    plan = plan_of("h100", sweep={"graphics_mhz": [1035, 1140], "power_limit_w": [500, 700]}, repeats=2)
    answer = answer_of(runs_of(plan))
    assert answer["beats_baseline"] and answer["setting"]["power_limit_w"] is None


def test_noise_elsewhere_does_not_tie_a_lone_run_with_a_steady_best():
    steady, lone = repeats(1110, [838, 844, 839], 1.08), repeats(1200, [872], 1.05)
    noisy_baseline = repeats(None, [1093, 1034, 1066])
    noisy_point = [*repeats(None, [1064, 1067, 1061]), *repeats(600, [1040, 960, 1000], 1.5)]
    for others in (noisy_baseline, noisy_point):
        winner = answer_to([*others, *steady, *lone, *repeats(1005, [852], 1.15)]).winner
        assert winner.point.setting.graphics_mhz == 1110
        assert 1200 not in [tie.setting.graphics_mhz for tie in winner.ties]
    assert chosen_mhz([*noisy_baseline, *repeats(1110, [820, 862, 839], 1.08), *lone]) == 1200


def test_repeats_that_are_copies_are_not_taken_for_steady():
    runs = [*repeats(None, [1093, 1034, 1066]), *repeats(1110, [840] * 3, 1.08), *repeats(1200, [850], 1.05)]
    assert chosen_mhz(runs) == 1200

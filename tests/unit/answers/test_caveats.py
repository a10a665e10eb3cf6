"""What qualifies an answer is said."""

import pytest

from orchestrator.records import Run
from tests.support.runs import BASELINE, CURVE, answer_to, notes_of, repeats, sweep_of
from tests.support.simulated import plan_of


@pytest.mark.parametrize(
    ("runs", "note"),
    [
        ([*repeats(None, [100, 102, 98]), *repeats(900, [99.5, 101, 98])], "Nothing beats the baseline"),
        (CURVE[:9], "edge of the range"),
        ([CURVE[0], CURVE[6]], "Too few repeats"),
        ([*BASELINE, *repeats(900, [70, 71], knobs={"power_limit_w": 300}, flags=["cap_not_binding"])], "cap never bound"),
        ([Run(repeat=i, baseline=True, energy_j=100 + 2 * i + i % 2 / 10, started_at=1 + i) for i in range(4)], "drifted by +5.9%"),
    ],
)  # fmt: skip
def test_caveats_are_said(runs, note):
    assert note in notes_of(runs)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("shared_gpu", "Another process shared the GPU"),
        ("processes_unknown", "process list could not be read"),
        ("sampling_gap", "driver stopped answering"),
        ("graphics_client", "graphics client, such as a desktop"),
        ("other_gpu_loaded", "loaded a GPU outside the sweep"),
    ],
)
def test_a_flag_on_any_run_is_explained(flag, words):
    notes = answer_to([*CURVE, *repeats(1300, [90, 91], flags=[flag])]).notes
    assert [note for note in notes if words in note and f"2 of 14 runs ({flag})" in note]
    assert words not in notes_of(CURVE)


def test_the_process_that_shared_the_gpu_is_named():
    shared = repeats(900, [70, 71], flags=["shared_gpu"], details={"shared_with": "process 12 (vllm, ann)"})
    assert "shared with process 12 (vllm, ann)" in notes_of([*BASELINE, *shared])


def test_a_clock_below_its_request_says_what_was_achieved():
    answer = answer_to([*BASELINE, *repeats(3105, [70, 71], achieved_mhz=2730.0, flags=["clock_below_request"])])
    assert answer.winner.achieved == {"graphics_mhz": 2730}
    assert "3105 MHz ran at 2730 MHz" in " ".join(answer.notes)


def test_a_top_cap_that_never_bound_is_no_edge():
    loose = repeats(900, [70, 71], knobs={"power_limit_w": 300}, flags=["cap_not_binding"])
    notes = notes_of([*BASELINE, *repeats(900, [80, 81], knobs={"power_limit_w": 200}), *loose])
    assert "never bound" in notes and "edge" not in notes


def test_one_of_a_card_s_two_values_is_no_edge():
    runs = [
        *BASELINE,
        *repeats(None, [70], knobs={"memory_mhz": 1593}),
        *repeats(None, [90], knobs={"memory_mhz": 2619}),
    ]
    spec = plan_of("h100", sweep={"memory_mhz": "all"}).spec.to_json()
    assert "edge" not in notes_of(runs, sweep_of(spec=spec))

"""What `best` prints beside the winner: the trade-off, the lines that apply it, and a year's saving."""

import configparser

import pytest

from orchestrator.errors import InputError
from tests.unit.cli.studies import answered, home, imported, rows_of, said  # noqa: F401

CURVE = {1400: (1, 300), 1300: (1.015, 270), 1200: (1.04, 235), 1100: (1.09, 218), 1000: (1.15, 203), 900: (1.25, 180)}


@pytest.fixture(autouse=True)
def job(tmp_path, home):  # noqa: F811
    imported(tmp_path, rows_of("job", CURVE))


def test_each_step_of_the_trade_off_is_the_answer_that_its_limit_gives():
    best = answered("best", "job")
    steps = {step["max_slowdown_pct"]: step["setting"]["graphics_mhz"] for step in best["trade_off"]}
    assert steps == {1: None, 2: 1300, 5: 1200, 10: 1100, 20: 1000}
    assert best["knee"]["setting"]["graphics_mhz"] == 1200
    for limit_pct, mhz in steps.items():
        limited = answered("best", "job", "--max-slowdown", f"{limit_pct}%")
        assert (limited["setting"]["graphics_mhz"], limited["trade_off"]) == (mhz, [])


def test_the_exec_line_comes_first():
    lines = [line.split(":", 1)[1].strip() for line in said("best", "job").splitlines() if " 900" in line]
    assert lines[1:3] == ["sweepctl exec --clock 900 -- COMMAND", "sudo nvidia-smi -i 0 -lgc 900,900"]


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("exec", "sweepctl exec --clock 900 -- COMMAND\n"),
        ("hold", "sweepctl hold --clock 900\n"),
        ("nvidia-smi", "sudo nvidia-smi -i 0 -lgc 900,900\n# to undo: sudo nvidia-smi -i 0 -rgc\n"),
        ("slurm", "#SBATCH --comment=sweepctl:clock=900\n"),
    ],
)
def test_a_format_prints_the_setting_alone(form, text):
    assert said("best", "job", "--format", form) == text
    assert said("best", "job", "--format", form, "--max-slowdown", "1%").startswith("# Nothing beats the baseline")
    assert said("best", "job", "--format", form, "--max-power", "10W", status=1) == ""


def test_a_drop_in_sets_before_the_service_and_undoes_after_it():
    unit = configparser.ConfigParser()
    unit.read_string(said("best", "job", "--format", "systemd"))
    assert unit["Service"]["ExecStartPre"] == "+nvidia-smi -i 0 -lgc 900,900"
    assert unit["Service"]["ExecStopPost"] == "-+nvidia-smi -i 0 -rgc"


def test_a_year_is_projected_for_fixed_work_and_for_fixed_hours():
    year = answered("best", "job", "--gpus", 10, "--hours", 1000, "--price", 0.2, "--co2", 400)["projection"]
    # 10,000 GPU hours at 300 W, against 12,500 or 10,000 at 180 W.
    work, hours = year["fixed_work"], year["fixed_hours"]
    assert (year["baseline_kwh"], work["saved_kwh"], hours["saved_kwh"]) == pytest.approx((3000, 750, 1200))
    assert (work["saved_money"], work["saved_co2_kg"], work["hours"]) == pytest.approx((150, 300, 1250))
    assert (hours["work_lost_pct"], year["break_even_rest_of_node_w"]) == pytest.approx((20, 300))
    low, high = work["saved_range_kwh"]
    assert 740 < low < 750 < high < 760


def test_the_rest_of_the_node_can_make_a_slower_setting_a_loss():
    words = ("best", "job", "--hours", 1000, "--rest-of-node", "400W")
    assert answered(*words)["projection"]["fixed_work"]["saved_kwh"] == pytest.approx(700 - 1.25 * 580)
    assert "this setting is a loss" in said(*words)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--hours", "9000"], "in a year"),
        (["--price", "nan"], "not a number"),
        (["--format", "slurn"], "slurm"),
        (["--format", "exec", "--price", "1"], "only the setting"),
    ],
)
def test_bad_input_is_refused(words, cause):
    with pytest.raises(InputError, match=cause):
        said("best", "job", *words)

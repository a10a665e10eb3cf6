"""Files of the shapes that people publish, from the file to the answer."""

import json
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from orchestrator.cli import build_app

CASES = Path(__file__).parent / "cases"


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEPCTL_HOME", str(tmp_path / "home"))

    def run(command, *words):
        """The JSON that it prints, or the text of its refusal."""
        result = CliRunner().invoke(build_app(command), [command, *map(str, words), "--json"])
        return json.loads(result.stdout) if result.stdout else str(result.exception) + result.stderr

    return run


@pytest.fixture
def written(tmp_path):
    def write(text):
        (tmp_path / "table.csv").write_text(text)
        return tmp_path / "table.csv"

    return write


def answer(cli, path, *flags, limit="none"):
    (sweep,) = cli("import", path, *flags)["sweeps"]
    best = cli("best", sweep["id"], "--max-slowdown", limit)
    setting = [value for value in best["setting"].values() if value]
    return *setting, round(best["energy_saving_pct"], 1), round(best["slowdown_pct"], 1)


def suggested(refusal):
    return shlex.split(refusal.split("`")[1])


@pytest.mark.parametrize(
    ("name", "limit", "expected"),
    [
        ("table-time-column-unread.csv", "5%", (200, 22.0, 4.0)),
        ("table-observed-clock-range.md", "none", (200, 21.4, 11.1)),
        ("table-tokens-per-second.md", "none", (200, 21.4, 11.1)),
        ("table-coref-memf.csv", "none", (1200, 5000, 20.6, 10.0)),
        ("table-workbook.xlsx", "none", (200, 22.2, 10.0)),
    ],
)
def test_a_table_needs_no_flag(cli, name, limit, expected):
    assert answer(cli, CASES / "tables" / name, limit=limit) == expected


FIXED_WINDOWS = [
    (CASES / "tables/table-fixed-window.csv").read_text(),
    "cap_w,duration_s,energy_j,tokens_per_s\n600,30,17400,5000\n500,30,14700,4850\n400,30,11850,3800\n",
    "cap_w,duration_s,energy_j,steps\n600,30,17400,5000\n500,30,14700,4850\n400,30,11850,3800\n",
    "cap_w,time_s,power_w,output_tokens\n600,2,580,10000\n500,1,490,4850\n400,3,395,11400\n",
]


@pytest.mark.parametrize("text", FIXED_WINDOWS)
def test_rows_of_unequal_work_are_refused_with_the_flag_that_gives_the_truth(cli, written, text):
    refusal = cli("import", written(text))
    assert "different amounts of work" in refusal
    assert answer(cli, written(text), *suggested(refusal)) == (500, 12.9, 3.1)


def test_a_fixed_window_with_no_count_names_no_winner(cli, written):
    cli("import", written("cap_w,energy_j,power_w\n600,17400,580\n500,14700,490\n400,11850,395\n"))
    best = cli("best", "table")
    assert not best["found"] and "stopped after a fixed time" in best["notes"][0]
    assert cli("best", "table", "--same-work")["setting"]["power_limit_w"] == 400


def test_with_no_time_a_limit_on_slowdown_is_refused(cli, written):
    stored = cli("import", written("cap_w,energy_j,wall\n300,260,1\n200,200,1.3\n"))
    assert "No time is known" in stored["warnings"][-1]
    assert "no limit on slowdown can be judged" in cli("best", "table", "--max-slowdown", "5%")


def test_rows_that_any_column_tells_apart_are_not_pooled(cli, written):
    assert len(cli("import", CASES / "tables/table-numbered-groups.csv")["sweeps"]) == 8
    uneven = (
        "cap_w,seq,time_s,power_w\n300,1,1,280\n250,1,1.1,240\n200,1,1.3,190\n150,1,1.8,140\n300,2,2,280\n100,3,9,90\n"
    )
    assert len(cli("import", written(uneven))["sweeps"]) == 3


def test_copies_are_no_repeats(cli, written):
    stored = cli("import", written("cap_w,time_s,power_w\n" + 3 * "300,1,280\n200,1.1,190\n"))
    assert stored["sweeps"][0]["runs_done"] == 2 and "copies" in stored["warnings"][0]


@pytest.mark.parametrize(
    "flags", [[], ["--column", "graphics_mhz=freq_bin"], ["--column", "graphics_mhz=freq_bin:GHz"]]
)
def test_numbers_of_levels_are_never_read_as_clocks(cli, flags):
    refusal = cli("import", CASES / "tables/table-clock-bins.csv", *flags)
    assert "0 to 6, which are numbers of levels" in refusal and "GHz" not in refusal and "=freq_bin" not in refusal


def energies_j(cli, path, *flags):
    return [round(gpu["energy_j"], 2) for gpu in cli("analyze", path, *flags)["gpus"]]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("log-gpu-and-index.csv", [350.05, 352.55, 355.05, 357.55]),
        ("log-same-period-twice.csv", [1560]),
        ("log-json-lines.jsonl", [1440]),
    ],
)
def test_a_log_needs_no_flag(cli, name, expected):
    assert energies_j(cli, CASES / "logs" / name) == expected


def test_unnamed_milliwatts_are_not_dropped_as_too_many_watts(cli):
    path, column = CASES / "logs/log-milliwatts-unnamed.tsv", ("--column", "power_w=GPU")
    assert "--unit mW" in cli("analyze", path, *column)
    assert energies_j(cli, path, *column, "--unit", "mW") == [11.21]


def test_a_period_that_two_loggers_saw_counts_once_and_a_repeated_hour_twice(cli, written):
    def log(*seconds):
        return written(
            "timestamp,power_w\n" + "".join(f"{1.8e9 + t_s},{100 + n % 7 / 6}\n" for n, t_s in enumerate(seconds))
        )

    assert energies_j(cli, log(*range(11), *(t_s + 0.5 for t_s in range(4, 20)))) == pytest.approx([1960], abs=5)
    assert energies_j(cli, log(*range(0, 3660, 60), *range(60, 3660, 60)))[0] == pytest.approx(100.5 * 7140, rel=0.01)


def test_json_records_may_be_nested_and_stand_in_an_array(cli, written):
    rows = [{"t": t_s, "gpu": {"power_w": 100}} for t_s in range(5)]
    assert energies_j(cli, written(json.dumps(rows, indent=1))) == [400]
    assert energies_j(cli, written("\n".join(map(json.dumps, rows)) + '\n{"t": 5, "gp')) == [400]
    assert "line 2" in cli("analyze", written('{"t": 0}\nnonsense\n{"t": 1}\n'))


def markdown(*rows):
    return "".join(f"| {row} |\n" for row in rows)


RATES = ("cap | tok/s | Avg power", "200 W | 90 | 198 W", "250 W | 98 | 240 W", "300 W | 100 | 280 W")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (markdown(*RATES) + "\n1. Speed is flat across the range, so 200 W is enough.\n", (200, 21.4, 11.1)),
        (markdown(*RATES).replace("250 W", "250 W (stock)"), (200, 10.2, 8.9)),
        (markdown("board cap | actual draw | core clock | decode", "300 W | 280 W | 1900 MHz | 100 tok/s",
                  "250 W | 240 W | 1800 MHz | 98 tok/s", "200 W | 198 W | 1700 MHz | 90 tok/s"), (200, 21.4, 11.1)),
    ],
)  # fmt: skip
def test_tables_in_readmes(cli, written, text, expected):
    assert answer(cli, written(text)) == expected


def test_two_tables_in_one_readme_are_not_pooled(cli, written):
    assert "several tables" in cli("import", written(f"## A\n{markdown(*RATES)}\n## B\n{markdown(*RATES)}"))


@pytest.mark.parametrize("column", ["tokens", "Tokens Generated", "Gen t/s"])
def test_answers_of_unequal_length_are_refused_with_the_right_role(cli, written, column):
    amounts = (92, 98, 100) if "/s" in column else (9200, 12740, 10500)
    path = written(
        f"cap_w,power_w,time_s,{column}\n200,198,100,{{}}\n250,245,130,{{}}\n300,290,105,{{}}\n".format(*amounts)
    )
    assert answer(cli, path, *suggested(cli("import", path))) == (200, 25.8, 8.7)


def test_a_json_line_that_is_left_out_is_named_by_its_place_in_the_file(cli, written):
    lines = [json.dumps({"t": t_s, "power_w": 100}) for t_s in range(30)]
    lines[2:2], lines[6] = [""], json.dumps({"t": "soon", "power_w": 100})
    warnings = cli("analyze", written("\n".join(lines) + "\n"))["warnings"]
    assert len(warnings) == 1 and "line 7" in warnings[0]

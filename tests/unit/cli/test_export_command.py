"""The files that export, compare, plot and report write, and those that they refuse."""

import csv
import io
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from orchestrator.errors import InputError
from tests.unit.cli.studies import answered, home, imported, rows_of, said  # noqa: F401

CURVE = {250: (1, 240), 200: (1.1, 195), 150: (1.5, 149)}


@pytest.fixture(scope="module")
def two_cards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cards")
    with mock.patch.dict(os.environ, SWEEPCTL_HOME=str(folder / "home")):
        imported(folder, rows_of("old", CURVE, knob="power_limit_w", gpu="P100_a&b"))
        imported(folder, rows_of("new", CURVE, slower=0.5, knob="power_limit_w"))
    return folder / "home"


@pytest.fixture(autouse=True)
def cards(tmp_path, home, monkeypatch, two_cards):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    shutil.copytree(two_cards, tmp_path / "home")


@pytest.mark.parametrize(
    ("line", "start"),
    [
        ("export old -o t.tex", b"% Needs"),
        ("export old -o t.MD", b"| sweep"),
        ("export old -o t", b"sweep,"),
        ("export old --format csv -o t.txt", b"sweep,"),
        ("export old --what runs -o t.tex", b"% Needs"),
        ("compare old new -o t.pdf", b"%PDF"),
        ("compare old new -o t.csv", b"sweep_label,"),
        ("plot old new -o t.svg", b"<?xml"),
    ],
)
def test_the_ending_chooses_the_format(line, start):
    said(*line.split())
    assert Path(line.split()[-1]).read_bytes().startswith(start)


@pytest.mark.parametrize(
    "line",
    [
        *("export old -o t.xlsx", "export old -o t.pdf", "export old --format csv -o t.tex", "report old -o t.pdf"),
        *("compare old new -o t.docx", "plot old -o t.eps", "plot old -o t.html", "plot old --format png -o t.pdf"),
    ],
)
def test_any_other_ending_is_refused(line):
    with pytest.raises(InputError, match=line.split()[-1]):
        said(*line.split())
    assert not Path(line.split()[-1]).exists()


@pytest.mark.parametrize("folder", ["run-1.5", "plots.v2", "plots.new/"])
def test_a_folder_may_have_a_dot_in_its_name(folder):
    assert answered("plot", "old", "--chart", "pareto", "-o", folder)["files"] == [f"{Path(folder)}/pareto.svg"]


def test_the_latex_table_has_units_the_answers_and_their_origin():
    text = said("export", "old", "new", "--what", "best", "--format", "latex")
    assert r"(J/execution) & (s/execution) & (W) & (\%) & (\%) \\" in text and "Imported." in text
    assert r"P100\_a\&b & 200 W & $215$ & $1.101$ & $195$ & $10.6 \pm 0.3$ & $10.0 \pm 0.3$ \\" in text
    points = said("export", "old", "--format", "tex", "--max-slowdown", "20%")
    assert "250 W (baseline) &" in points and "200 W (best) &" in points and "150 W (breaks a limit) &" in points


def test_several_sweeps_are_labelled_and_rows_and_columns_can_be_chosen():
    options = "--label a --label b --where power_limit_w=150W --columns sweep_label,power_limit_w,work_unit"
    rows = list(csv.reader(io.StringIO(said("export", "old", "new", "--what", "points", *options.split()))))
    assert rows[1:] == [[label, cap_w, "execution"] for label in "ab" for cap_w in ("250", "150")]
    (row,) = answered("export", "new", "--what", "best")
    best = answered("best", "new")
    assert [row["slowdown_low_pct"], row["slowdown_high_pct"]] == best["slowdown_ci_pct"]
    with pytest.raises(InputError, match="Did you mean 'energy_j'"):
        said("export", "old", "--columns", "energy")


def test_columns_name_the_unit_of_work_of_an_imported_rate_too(tmp_path):
    rates = [f"{watts},{watts**0.5},{watts}" for watts in (150, 200, 250)]
    (tmp_path / "llm.csv").write_text("\n".join(["power_limit_w,tokens_per_s,power_w", *rates]))
    said("import", "llm.csv", "--name", "llm", "--column", "rate=tokens_per_s")
    assert "J/token" in said("show", "llm") and "J/token" in said("export", "llm", "--format", "latex")
    heading, first, second = said("compare", "llm", "old").splitlines()[:3]
    assert "J/unit" in heading and first.endswith("token") and second.endswith("execution")

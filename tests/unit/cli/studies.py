"""Studies that come from tables, and the commands that read them, all in this process."""

import csv
import json

import pytest
from typer.testing import CliRunner

from orchestrator.cli import build_app
from orchestrator.importing.importer import Hints, import_table


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEPCTL_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("COLUMNS", "200")


def imported(folder, rows):
    """Each row is a dict, all with the same keys."""
    path = folder / "table.csv"
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return import_table(path, Hints()).sweeps


def rows_of(workload, curve, repeats=3, slower=1.0, knob="graphics_mhz", **columns):
    """`curve` has the time and the power at each value of the knob. Each repeat takes 0.1% longer than the last."""
    labels = {"workload": workload, "gpu": "V100"} | columns
    return [
        labels | {knob: value, "repeat": i, "time_s": slower * time_s * (1 + i / 1000), "power_w": power_w}
        for value, (time_s, power_w) in curve.items()
        for i in range(repeats)
    ]


def said(*words, status=0):
    done = CliRunner().invoke(build_app(words[0]), list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.stdout


def answered(*words, status=0):
    return json.loads(said(*words, "--json", status=status))

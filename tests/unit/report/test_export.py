"""Rows, and the files that they are written as."""

import csv
import dataclasses
import io
import json

import pytest

from orchestrator import knobs
from orchestrator.report.export import TEXT_WRITERS, export_of
from tests.support.runs import BASELINE, repeats, results_of

ACTIVE = {"active_time_s": 0.5, "active_energy_j": 60.0}


def written(form, data):
    file = io.StringIO()
    TEXT_WRITERS[form](file, data)
    return file.getvalue()


@pytest.mark.parametrize("what", ["runs", "points"])
def test_the_active_window_has_the_last_columns(what):
    results = results_of([*BASELINE, *repeats(900, [70], details=ACTIVE, metrics={"late": 1})])
    rows = json.loads(written("json", export_of(results, what)))
    assert list(rows[-1].items())[-2:] == list(ACTIVE.items())
    assert rows[0]["active_time_s"] is None


@pytest.mark.parametrize("what", ["runs", "points"])
@pytest.mark.parametrize("kind", ["metrics", "params"])
def test_a_user_s_column_of_the_same_name_stays_theirs(what, kind):
    runs = [*repeats(None, [100], details=ACTIVE), *repeats(900, [70], details=ACTIVE, **{kind: {"active_time_s": 7}})]
    rows = list(csv.DictReader(io.StringIO(written("csv", export_of(results_of(runs), what)))))
    assert [(row["active_time_s"], row["active_energy_j"]) for row in rows] == [("", "60"), ("7", "60")]


@pytest.mark.parametrize("what", ["runs", "points"])
def test_a_new_knob_has_a_column_in_which_zero_is_a_value(monkeypatch, what):
    monkeypatch.setitem(knobs._knobs, "offset_mv", dataclasses.replace(knobs.MEMORY_CLOCK, name="offset_mv"))
    results = results_of([*repeats(None, [100]), *repeats(None, [70], knobs={"offset_mv": 0})])
    assert [row["offset_mv"] for row in export_of(results, what).rows] == [None, 0]

"""Runs come back from their rows whole, although they share what recurs."""

import copy
import dataclasses
import json
import pickle

from orchestrator.records import Run
from orchestrator.store.packed import JSON_FIELDS, RUN_FIELDS, unpack

RUNS = [
    Run(repeat=i, graphics_mhz=900 + i % 2, mechanism="lock", metrics={"n": i}, flags=["a", "b"][:i], id=i)
    for i in range(3)
]


def test_a_page_gives_back_its_runs_with_one_copy_of_a_recurring_value():
    rows = [vars(run) | {"flags": ";".join(run.flags)} for run in RUNS]
    page = [
        ["s1", *(json.dumps(row[name]) if name in JSON_FIELDS else row[name] for name in RUN_FIELDS)] for row in rows
    ]
    runs = [run for _, run in unpack(json.loads(json.dumps(page)))]
    assert runs == RUNS and runs[0].mechanism is runs[2].mechanism


def test_a_run_serves_as_any_plain_record_does():
    run = RUNS[2]
    assert vars(run) == dataclasses.asdict(run)
    changed = copy.copy(run)
    changed.note = "a program's own"
    assert vars(changed) is vars(changed) and vars(changed)["note"] == changed.note
    assert Run(**vars(run)) == copy.copy(run) == copy.deepcopy(run) == pickle.loads(pickle.dumps(run)) == run

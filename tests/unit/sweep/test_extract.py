"""Metrics are read right, or the run is flagged."""

import io
import json
import math
import pprint

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tqdm import tqdm

from orchestrator.job.lines import plain
from orchestrator.job.numbers import Units
from orchestrator.records import Run
from orchestrator.spec.workload import Workload
from orchestrator.sweep import metrics as extracting
from orchestrator.sweep.measuring.verdict import judge_metrics
from orchestrator.sweep.metrics import Output, extract


def judged(text, metric, name="x", units=None, run=None, **keys):
    workload = Workload.model_validate({"command": "job", "metrics": {name: metric}, **keys})
    extracted = extract(workload.metrics, [Output(text)], units or Units())
    run = run or Run(time_s=2.0, energy_j=600.0, power_w=300.0)
    run.metrics = extracted.values
    judge_metrics(run, workload, extracted.unreadable)
    json.dumps(run.metrics, allow_nan=False)
    return run


def read(text, units=None, name="x", **metric):
    run = judged(text, metric, name, units)
    assert run.flags == []
    return run.metrics[name]


@pytest.mark.parametrize(
    ("text", "pattern", "value"),
    [
        ("rate: 1.736e+04", r"rate: ([\d.]+)", 17360),
        ("done: 1.736e+04 items/s", r"([\d.]+) items/s", 17360),
        ("done: 1.736E4 items/s", r"done: ([\d.]+).*items", 17360),
        ("lr 5e-05", r"lr (\d+)", 5e-05),
        ("12.7 items/s", r"(\d+) items/s", 12.7),
        ("tokens: 17,360.5 in all", r"tokens: ([\d.]+)", 17360.5),
        ("tokens: 1_017_360.5 in all", r"tokens: ([\d.]+)", 1017360.5),
        ("17_360 items/s", r"(\d+) items/s", 17360),
        ("saved ckpt_1_000", r"ckpt_(\d+)", 1),
        ("shard 3_12", r"shard (\d+)", 3),
        ("gain -0.5 dB", r"([\d.]+) dB", -0.5),
        ("took 12.5.", r"took ([\d.]+)", 12.5),
        ("run-7 done", r"(\d+) done", 7),
        ("--7 done", r"(\d+) done", 7),
        ("rate,123,456", r"rate,(\d+)", 123),
        ("123,456", r"^\d+,(\d+)", 456),
        ("123,456,7.5,x", r"^(\d+)", 123),
        ("version 1.2.3", r"version (\d+)", 1),
        ("time 12.345", r"time (\d+)\.\d+", 12),
        ("Mop/s total = 0.1234D+04", r"total = ([\d.]+)", 1234),
        ("0.25d-01 s", r"([\d.]+) s", 0.025),
        ("3d-4", r"(\d+)d-", 3),
        ("copied, 1,5 GB/s", r"([\d.]+) GB/s", 1.5),
        ("rate: 12,75", r"rate: ([\d.]+)", 12.75),
        ("rate: -0,125", r"rate: (\S+)", -0.125),
        ("12,75", r"^(\d+)", 12),
        ("sizes: 1,2,3", r"sizes: (\d+)", 1),
        ("pair: 1,2.5", r"pair: (\d+)", 1),
        ("pair: 1,2", r"pair: \d+,(\d+)", 2),
        ("reward 3\nreward -2.5", r"reward ([\d.]+)", -2.5),
        ("reward 3 at\nreward -2.5e-01 at", r"reward ([\d.]+)", -0.25),
        ("reward -2.5\nreward 3", r"reward (\d+\.?\d*)", 3),
        ("job 3\njob-7", r"job ?(\d+)", 3),
        ("3epochs", r"(\d+)", 3),
        ("id 12e45f", r"id (\d+)", 12),
        ("speed fast\nspeed n/a\nspeed 3", r"speed (\S+)", 3),
        ("loss nan\nloss 0.4", r"loss ([\d.]+)", 0.4),
        ("loss 0.4\ngrad nan, info inference", r"loss ([\d.]+)", 0.4),
    ],
)
def test_a_pattern_gives_the_whole_number_and_no_more(text, pattern, value):
    assert read(text, regex=pattern) == pytest.approx(value)


@given(st.floats(1e-20, 1e20), st.sampled_from(["{}", "{:g}", "{:.3e}", "{:E}", "{:,.25f}"]))
def test_the_usual_pattern_reads_whatever_python_prints(value, form):
    printed = form.format(value)
    if len(printed) < 40:
        for pattern in (r"rate: ([\d.]+)", r"([\d.]+) items/s"):
            assert read(f"rate: {printed} items/s", regex=pattern) == float(printed.replace(",", ""))


@pytest.mark.parametrize("pattern", [r"loss ([\d.]+)", r"loss (\S+)", r"loss (\d+\.\d+) at", r"loss ([-+.\de]+) at"])
@pytest.mark.parametrize("word", ["NaN", "nan", "-nan", "inf", "-Infinity"])
@pytest.mark.parametrize("take", ["last", "mean", "min"])
def test_a_diverged_value_is_not_replaced_by_an_earlier_one(pattern, word, take):
    run = judged(f"loss 0.4 at 1\nloss {word} at 2\n", {"regex": pattern, "take": take})
    assert (run.flags, run.metrics) == (["metric_unreadable"], {"x": None})
    assert f"{float(word):g}" in run.error


@pytest.mark.parametrize("printed", ["NaN", "Infinity", "1e308", "1e999", '"nan"', "9" * 400])
@pytest.mark.parametrize("take", ["last", "sum", "mean"])
def test_json_that_holds_no_usable_number_is_flagged(printed, take):
    text = f'{{"x": 0.4}}\n{{"x": {printed}}}\n{{"x": {printed}}}'
    assert judged(text, {"json": "x", "take": take}, work="x").flags == ["metric_unreadable"]


@pytest.mark.parametrize("key", ["work", "rate"])
@pytest.mark.parametrize("printed", ["1e-308", "-5"])
def test_work_that_cannot_be_divided_by_is_flagged(key, printed):
    run = judged(f"x {printed}", {"regex": r"x (\S+)"}, **{key: "x"})
    assert run.flags == ["metric_unreadable"] and run.metrics["energy_per_unit_j"] is None


def test_a_reported_nan_is_flagged():
    workload = Workload.model_validate({"command": "job", "metrics": {"x": {"reported": True}}})
    extracted = extract(workload.metrics, [Output(reported={"x": 1.0}), Output(reported={"x": math.nan})], Units())
    assert extracted.values == {"x": None} and list(extracted.unreadable) == ["x"]


@pytest.mark.parametrize(
    ("first", "second", "value"),
    [
        ("950 MH/s", "1.05 GH/s", 1050),
        ("1.05GH/s", "950MH/s", 0.95),
        ("900 H/s", "1.2 kH/s", 1200),
        ("950", "1.2k", 1200),
        ("950 items", "1.2k items", 1200),
        ("900 MiB/s", "1.5 GiB/s", 1536),
        ("800 ms", "1.2 s", 1200),
        ("900ms/step", "2s/step", 2000),
        ("1.25it/s", "2.00s/it", 0.5),
        ("5 in", "7 min", 7),
        ("5 tokens", "7 images", 7),
    ],
)
@pytest.mark.parametrize("pattern", [r"speed ([\d.]+)", r"speed ([\d.]+).*$"])
def test_later_runs_keep_the_unit_of_the_first(first, second, value, pattern):
    units = Units()
    read(f"speed {first}", units, regex=pattern)
    assert read(f"speed {second}", units, regex=pattern) == pytest.approx(value)
    assert bool(units.conversions) == (value != 7)


def test_a_pattern_that_spells_out_the_unit_follows_the_line_when_the_prefix_changes():
    text = "[1] speed: 950 MH/s\n[2] speed: 1.05 GH/s\n[3] pool: 7.5 TH/s\n"
    assert read(text, regex=r"([\d.]+) MH/s") == pytest.approx(1050)
    assert read(text, regex=r"([\d.]+) MH/s", take="mean") == pytest.approx(1000)
    assert read("p50: 800 ms\np99: 1.2 s", regex=r"p50: ([\d.]+) ms") == 800


def test_a_name_that_ends_in_a_unit_of_time_settles_it():
    assert read("p99 1.2 s", name="p99_ms", regex=r"p99 ([\d.]+)") == pytest.approx(1200)


def test_the_rate_of_a_real_bar_stays_a_rate_when_it_falls_below_one_a_second():
    units = Units()
    for steps, rate in ((40, 4.0), (5, 0.5)):
        assert read(tqdm.format_meter(steps, 100, 10.0), units, regex=r", +([\d.]+)(?:it/s|s/it)") == rate


def test_a_bar_is_read_as_lines():
    screen = io.StringIO()
    list(tqdm(range(30), file=screen, colour="green"))
    assert read(plain(screen.getvalue().encode()), regex=r"\| (\d+)/30") == 30


RECORD = {"name": 'a "}" b', "run": {"tokens": [3, 41.5]}, "ok": True, "none": None}


@pytest.mark.parametrize(
    "printed",
    [json.dumps(RECORD), json.dumps(RECORD, indent=2), json.dumps(RECORD, indent="\t"), repr(RECORD)]
    + [pprint.pformat(RECORD, width=20), json.dumps([{"run": 1}, RECORD], indent=2)],
)
def test_a_document_is_found_among_log_lines(printed):
    text = f"it's loading {{weights}} [1/2]\n{{'cut': [1,\nINFO {{rank 0}} result: {printed} (final)\n[done] bye }}\n"
    assert read(text, json="run.tokens.1") == 41.5


def test_python_dictionaries_as_training_loops_print_them():
    assert read(f"{ {'loss': np.float64(0.25), 'lr': -1e-05} }", json="loss") == 0.25
    assert read("{'loss': tensor(0.25, device='cuda:0', grad_fn=None)}", json="loss") == 0.25
    assert read("{'loss': '1.736e+04', 'epoch': '1'}", json="loss") == 17360
    assert judged(f"{ {'loss': 0.4} }\n{ {'loss': math.nan} }", {"json": "loss"}).flags == ["metric_unreadable"]


def test_an_inner_key_is_not_taken_for_an_outer_one():
    assert read("log\n" + json.dumps({"x": 1, "inner": {"x": 2}}, indent=1), json="x", take="sum") == 1


@given(st.text("{}[]'\":,x1e\\\n -", max_size=40))
def test_no_output_breaks_the_reading(text):
    for metric in ({"json": "x"}, {"regex": r"(\S+)"}, {"regex": r"x|(\d)"}):
        run = judged(text, metric)
        assert (run.metrics["x"] in (None, 0)) == bool(run.flags)


def test_a_slow_regex_gives_up(monkeypatch):
    monkeypatch.setattr(extracting, "REGEX_TIMEOUT_S", 0.02)
    workload = Workload.model_validate({"command": "job", "metrics": {"x": {"regex": r"^((?:a|a)*)$"}}})
    extracted = extract(workload.metrics, [Output("a" * 60 + "b")], Units())
    assert extracted.values == {"x": None} and "took too long" in extracted.notes[0]


def test_a_rate_is_charged_the_power_of_the_work_and_not_of_the_loading():
    run = Run(time_s=15.0, energy_j=2700.0, power_w=180.0, details={"active_time_s": 2.5, "active_energy_j": 1500.0})
    metrics = judged("400 t/s", {"regex": r"(\d+) t/s"}, run=run, rate="x").metrics
    assert metrics == {"x": 400, "units_per_s": 400, "energy_per_unit_j": 1.5}


@pytest.mark.parametrize("word", ["N/A", "n/a", "NA", "None", "null", "--", "?", "#N/A", "error"])
@pytest.mark.parametrize("pattern", [r"accuracy: ([\d.]+)", r"accuracy: (\S+)", r"accuracy:\s*(\d\.?\d*)"])
def test_a_metric_that_ends_in_no_value_does_not_keep_its_earlier_one(word, pattern):
    run = judged(f"accuracy: 0.95\nfinal accuracy: {word}\n", {"regex": pattern}, valid_if=["x > 0.9"])
    assert run.metrics["x"] is None and "metric_unreadable" in run.flags
    assert read(f"accuracy: {word}\naccuracy: 0.95\n", regex=pattern, take="mean") == 0.95


@pytest.mark.parametrize("last", ["null", '"N/A"'])
def test_a_json_metric_that_ends_in_no_value_does_not_keep_its_earlier_one(last):
    assert judged(f'{{"acc": 0.95}}\n{{"acc": {last}}}\n', {"json": "acc"}).metrics["x"] is None
    assert read(f'{{"acc": {last}}}\n{{"acc": 0.95}}\n{{"done": true}}\n', json="acc") == 0.95


def test_words_elsewhere_are_no_missing_value():
    assert read("12\n---\nwarnings: none\n", regex=r"(\d+)") == 12
    assert read("rate 5\nrate --verbose\nrate unknown to us\n", regex=r"rate (\d+)") == 5

"""The report's pages, without their charts."""

import re

import pytest

from orchestrator.answers.compare import compare
from orchestrator.report.html import comparison_page, report_page
from tests.support.runs import BASELINE, CURVE, repeats, results_of

HOSTILE = "<img src=x onerror=alert(1)>{{ 7 * 7 }}"


def test_users_text_stays_text():
    runs = [run for mhz in (None, 900) for run in repeats(mhz, [mhz or 1000], params={"p": HOSTILE})]
    results = results_of(runs, gpu_name=HOSTILE, provenance={HOSTILE: HOSTILE})
    results.sweep.name = HOSTILE
    recommendation = results.recommend(per="p")
    for page in (report_page(results, recommendation, []), comparison_page(compare([recommendation] * 2), [])):
        assert "<img" not in page and "&lt;img src=x onerror=alert(1)&gt;{{ 7 * 7 }}" in page


def test_the_answer_stands_in_tiles_with_its_commands():
    results = results_of(CURVE)
    page = report_page(results, results.recommend(), [])
    assert "<b>900 MHz</b><small>from 3 runs" in page and "<b>30.0%</b><small>95% interval 27.9 to 32.0%" in page
    applying, undoing = (block for block in re.findall("<pre>(.*?)</pre>", page, re.DOTALL) if "nvidia-smi" in block)
    assert "-lgc" in applying and "-rgc" not in applying and "-rgc" in undoing and "-lgc" not in undoing


def test_a_job_that_mostly_loads_has_tiles_for_both_windows():
    runs = [
        *repeats(None, [100], details={"active_time_s": 0.2, "active_energy_j": 50}),
        *repeats(900, [90], 1.05, details={"active_time_s": 0.25, "active_energy_j": 40}),
    ]
    results = results_of(runs)
    page = report_page(results, results.recommend(), [])
    assert "Slowdown, whole run</span><b>5.0%" in page and "Slowdown, active window</span><b>25.0%" in page


def test_a_sweep_with_no_answer_says_why():
    results = results_of(BASELINE)
    assert "No measured point meets" in report_page(results, results.recommend(max_power="1W"), [])
    assert "No run is valid" in report_page(results_of(repeats(900, [1], verdict="invalid")), None, [])


@pytest.mark.parametrize(
    ("workload", "unit"),
    [({"rate": "tokens_per_s"}, "token"), ({"rate": "tps"}, "unit of work"), ({"work": "images"}, "image"), ({"work": "batches"}, "batch"), ({}, "execution")],
)  # fmt: skip
def test_the_unit_of_work_is_named(workload, unit):
    assert f"means per {unit}," in report_page(results_of(BASELINE, spec={"workload": workload}), None, [])

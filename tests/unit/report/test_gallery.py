"""Which charts a sweep gets."""

import dataclasses

from orchestrator import knobs
from orchestrator.report.gallery import Gallery
from tests.support.runs import repeats, results_of


def test_a_new_knob_gets_curves_and_a_heat_map_and_huge_metrics_are_left_out(monkeypatch):
    offset = dataclasses.replace(knobs.MEMORY_CLOCK, name="offset_mv", label="offset", unit="mV", achieved=None)
    monkeypatch.setitem(knobs._knobs, offset.name, offset)
    runs = repeats(None, [100])
    for mhz, value, energy_j in ((900, 0, 70), (900, 50, 75), (1200, 0, 80), (1200, 50, 85)):
        runs += repeats(mhz, [energy_j], knobs={"offset_mv": value}, metrics={"gflops": 1e308})
    results = results_of(runs)
    charts = {chart.name: chart.drawn.panels[0] for chart in Gallery(results, results.recommend()).draw()}
    assert charts["energy-vs-offset_mv"].x_title == "Offset (mV)"
    assert [(row, dot.x) for row, dot in charts["heat-graphics_mhz-offset_mv"].cells if dot.winner] == [("0", "900")]
    assert "gflops-vs-offset_mv" not in charts

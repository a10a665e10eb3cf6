"""What a program writes to the pipe of marks."""

import math

from orchestrator.meter import marks
from orchestrator.meter.meter import Meter
from orchestrator.paths import MARKS_VARIABLE
from tests.unit.meter.cards import simulated


def test_bad_lines_are_passed_over_and_a_metric_that_is_no_number_is_kept(tmp_path, monkeypatch):
    clock, gpu = simulated()
    reader = marks.MarkReader(tmp_path / "marks", Meter([gpu], clock))
    monkeypatch.setenv(MARKS_VARIABLE, str(reader.path))
    now_s = clock.now()
    reader.path.write_text("rubbish\nmetric many steps\nbegin nan solve\nend inf solve\n")
    marks.send("begin", now_s - 1000, "another clock")
    marks.send("end", now_s, "another clock")
    marks.send("begin", now_s - 1, "solve")
    marks.send("end", now_s, "solve")
    for loss in (0.4, math.nan):
        marks.send("metric", loss, "loss")
    reader.read()
    reader.close()
    assert reader.regions == [("solve", now_s - 1, now_s)]
    assert list(reader.metrics) == ["loss"] and math.isnan(reader.metrics["loss"])

"""The filters of `status`, and the live table."""

import io
from dataclasses import replace
from datetime import datetime

import pytest
from rich.console import Console

from orchestrator.cli.board import live_table
from orchestrator.records import Sweep
from orchestrator.results.listing import Filter, end_of, start_of
from orchestrator.status import Status

SWEEP = Sweep(
    "s0123456789", "DGEMM [big]", "running", owner="ann", host="gpu03.example.org", gpu_uuid="GPU-3fa91c2e-77",
    gpu_name="NVIDIA GeForce RTX 4090", created_at=datetime(2026, 3, 1, 18).timestamp(),
    provenance={"tags": ["paper", "driver=580"], "gpu_indices": [2]},
)  # fmt: skip


@pytest.mark.parametrize(
    ("part", "passing", "failing"),
    [
        ("name", ["dgemm*", "DGEMM [big]"], ["gemm"]),
        ("user", ["ann"], ["an"]),
        ("host", ["gpu0[1-4]", "gpu03.example.org"], ["gpu04"]),
        ("gpu", ["2", "4090", "rtx", "3fa9", "GPU-3fa9"], ["3", "40", "h100"]),
        ("tags", [["paper", "driver=*"]], [["paper", "draft"]]),
        ("states", [["done", "running"]], [["done"]]),
        ("since", [start_of("2026-03-01")], [start_of("2026-03-01 18:01"), start_of("2026-03-02")]),
        ("until", [end_of("2026-03-01")], [end_of("2026-03-01 17:00"), end_of("2026-02-28")]),
    ],
)
def test_each_filter(part, passing, failing):
    assert [value for value in passing + failing if Filter(**{part: value}).passes(Status.of(SWEEP))] == passing


def test_a_time_may_be_an_age_or_a_recent_day_and_nothing_else():
    assert start_of("1d") - start_of("7d") == pytest.approx(6 * 86400, abs=60)
    assert start_of("2 weeks") == pytest.approx(start_of("14days"), abs=60)
    assert start_of("90 mins") == pytest.approx(start_of("1h30m"), abs=60)
    assert start_of("yesterday") < end_of("yesterday") == start_of(f"{datetime.now():%F}") == start_of("today")
    for text in ("lately", "2026", "2026-13-01", "9999-12-31"):
        with pytest.raises(ValueError, match="is no time"):
            end_of(text)


@pytest.mark.parametrize("names", [["resnet50-" * 9] * 8, [f"resnet50-imagenet-batch-{n}" for n in range(8)]])
@pytest.mark.parametrize("nodes", [1, 2])
def test_eight_cards_have_a_line_each_at_80_columns(names, nodes):
    busy = replace(
        Status.of(SWEEP), simulated=True, runs_done=110, runs_planned=333, time_left_s=4000, power_w=[650.0] * 40,
        point="1410 MHz, 400 W batch=128 precision=bf16",
    )  # fmt: skip
    statuses = [replace(busy, name=name, host=f"gpu0{n % nodes}", gpu_indices=[n]) for n, name in enumerate(names)]
    console = Console(file=io.StringIO(), width=80)
    console.print(live_table(statuses, 80))
    text = console.file.getvalue()
    assert "[simulated]" in text
    for n, line in enumerate(text.splitlines()[-8:]):
        card = f"gpu0{n % nodes}:{n}" if nodes > 1 else str(n)
        assert len(line) <= 80 and {card, "running", "110/333", "1h06m", "650"} <= set(line.split())


def test_a_month_runs_from_its_first_day_to_the_end_of_its_last():
    assert (start_of("2026-12"), end_of("2026-12")) == (start_of("2026-12-01"), end_of("2026-12-31"))


@pytest.mark.parametrize(
    ("typed", "clean"), [("2027-1", "2027-01"), ("2027-1-4", "2027-01-04"), ("2027-1-4 18:00", "2027-01-04 18:00")]
)
def test_a_date_needs_no_leading_zeros(typed, clean):
    assert (start_of(typed), end_of(typed)) == (start_of(clean), end_of(clean))

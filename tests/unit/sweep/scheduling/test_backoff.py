import pytest

from orchestrator.backoff import Backoff
from orchestrator.sweep.messages import RunnerOutcome


def test_pauses_grow_from_two_seconds_to_thirty_and_progress_starts_them_afresh():
    backoff, lengths_s = Backoff(), []
    for _ in range(15):
        backoff.pause(["gpu"], "busy", now=100)
        lengths_s.append(backoff.in_force(["gpu"], now=100).until - 100)
    assert lengths_s[:2] == pytest.approx([2, 2.6]) and lengths_s == sorted(lengths_s) and lengths_s[-2:] == [30, 30]
    backoff.forget(["gpu"])
    assert not backoff.troubled(["gpu"])
    backoff.pause(["gpu"], "busy", now=100)
    assert backoff.in_force(["gpu"], now=100).until == 102


def test_a_pause_holds_only_its_own_key_and_only_until_its_end():
    backoff = Backoff()
    backoff.pause(["gpu"], "busy", now=100)
    assert backoff.in_force(["sweep", "gpu"], now=101.9).reason == "busy"
    assert backoff.in_force(["sweep", "other gpu"], now=101) is None
    assert backoff.in_force(["gpu"], now=102) is None and backoff.troubled(["gpu"])


def test_setting_the_clock_back_does_not_stretch_a_pause():
    backoff = Backoff()
    backoff.pause(["gpu"], "busy", now=10_000)
    assert backoff.in_force(["gpu"], now=10_000 - 3600) is None


def test_endings_are_counted_by_sweep_and_kind_until_progress():
    backoff = Backoff()
    endings = [
        ("a", RunnerOutcome.CRASHED),
        ("a", RunnerOutcome.BUSY),
        ("b", RunnerOutcome.CRASHED),
        ("a", RunnerOutcome.CRASHED),
    ]
    assert [backoff.count(*ending) for ending in endings] == [1, 1, 1, 2]
    backoff.forget(["a"])
    assert [backoff.count(sweep, RunnerOutcome.CRASHED) for sweep in "ab"] == [1, 2]

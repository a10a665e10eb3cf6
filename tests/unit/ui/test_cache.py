"""The page shows the last result until the next is ready."""

import threading

from orchestrator.errors import UnavailableError
from orchestrator.ui import cache
from orchestrator.ui.cache import Cache, Cached

PATIENT_S = 30


def test_a_version_is_worked_out_once_and_stands_in_for_the_next(monkeypatch):
    monkeypatch.setattr(cache, "REST_FACTOR", 0)
    kept, calls, go = Cache(), [], threading.Event()

    def work():
        calls.append(len(calls) + 1)
        if len(calls) > 1:
            go.wait(PATIENT_S)
        return calls[-1]

    assert kept.get("a", 1, work, PATIENT_S) == kept.get("a", 1, work) == Cached(1, None, current=True)
    assert kept.get("a", 2, work) == kept.get("a", 2, work) == Cached(1, None, current=False)
    go.set()
    assert kept.get("a", 2, work, PATIENT_S) == Cached(2, None, current=True) and calls == [1, 2]


def test_during_a_rest_a_result_is_brought_up_to_date_only_for_someone_who_waits(monkeypatch):
    monkeypatch.setattr(cache, "REST_FACTOR", 1e9)
    kept = Cache()
    for key, version in (("a", 1), ("b", 1), ("a", 2)):
        assert kept.get(key, version, lambda: sum(range(10**6)), PATIENT_S).current
    assert not kept.get("b", 2, lambda: "refreshed").current
    assert kept.get("b", 2, lambda: "opened", PATIENT_S) == Cached("opened", None, current=True)


def test_a_failure_is_told_beside_the_last_result_and_tried_again(monkeypatch):
    monkeypatch.setattr(cache, "REST_FACTOR", 0)
    monkeypatch.setattr(cache, "RETRY_S", 0)
    kept = Cache()

    def away():
        raise UnavailableError("The database is away.")

    kept.get("a", 1, lambda: "first", PATIENT_S)
    assert kept.get("a", 2, away, PATIENT_S) == Cached("first", "The database is away.", current=False)
    assert "ZeroDivisionError" in kept.get("a", 2, lambda: 1 / 0, PATIENT_S).problem
    assert kept.get("a", 2, lambda: "second", PATIENT_S) == Cached("second", None, current=True)

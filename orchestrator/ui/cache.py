"""Results that take a while, worked out one at a time beside the page, which shows the last until the next is ready."""

import logging
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from orchestrator.errors import SweepctlError

T = TypeVar("T")
MOST_KEPT = 64
REST_FACTOR = 5
"""Bringing a result up to date is followed by a rest this many times as long: the cores are the measured jobs'."""
LONGEST_REST_S = 60.0
RETRY_S = 5.0
log = logging.getLogger("sweepctl")


@dataclass(frozen=True)
class Cached(Generic[T]):
    value: T | None = None
    problem: str | None = None
    current: bool = False
    """False while a newer one is due."""


@dataclass
class _Entry:
    value: Any = None
    problem: str | None = None
    version: Hashable = None
    retry_s: float = 0.0
    job: Future[None] | None = None


class Cache:
    def __init__(self) -> None:
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="results")
        self._lock = threading.Lock()
        self._entries: dict[Hashable, _Entry] = {}
        self._rests_until_s = 0.0

    def once(self, work: Callable[[], T]) -> T:
        """Take a turn on the same thread, and keep nothing."""
        return self._worker.submit(work).result()

    def get(self, key: Hashable, version: Hashable, work: Callable[[], T], timeout_s: float = 0.0) -> Cached[T]:
        """The result for this version if it comes in time, or else the last one. Waiting for it cuts a rest short."""
        with self._lock:
            entry = self._entries[key] = self._entries.pop(key, _Entry())  # the latest asked for goes last
            if len(self._entries) > MOST_KEPT:
                del self._entries[next(iter(self._entries))]
            if self._is_due(entry, version, awaited=timeout_s > 0):
                entry.job = self._worker.submit(self._fill, entry, version, work)
        if entry.job:
            wait([entry.job], max(0.0, timeout_s))
        with self._lock:
            return Cached(entry.value, entry.problem, entry.version == version and entry.problem is None)

    def _is_due(self, entry: _Entry, version: Hashable, awaited: bool) -> bool:
        if entry.job is None:
            return True
        outdated = entry.version != version or entry.problem is not None
        not_before_s = entry.retry_s if awaited else max(self._rests_until_s, entry.retry_s)
        return outdated and entry.job.done() and time.monotonic() >= not_before_s

    def _fill(self, entry: _Entry, version: Hashable, work: Callable[[], object]) -> None:
        began_s, value, problem = time.thread_time(), entry.value, None
        try:
            value = work()
        except SweepctlError as error:
            problem = str(error)
        except Exception as error:  # one sweep's odd data must not take the page from everybody else's
            log.exception("Results could not be worked out")
            problem = f"This could not be worked out ({type(error).__name__}). The terminal of `sweepctl ui` says why."
        now_s, rest_s = time.monotonic(), REST_FACTOR * (time.thread_time() - began_s)
        with self._lock:
            if entry.value is not None:  # the first time also loads libraries, and somebody is waiting for it
                self._rests_until_s = min(now_s + LONGEST_REST_S, max(now_s, self._rests_until_s) + rest_s)
            entry.value, entry.problem, entry.version = value, problem, version
            entry.retry_s = now_s + RETRY_S if problem else 0.0

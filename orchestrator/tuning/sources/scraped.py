"""Work and latency from a Prometheus page on this machine, such as an inference server has."""

import http.client
import ipaddress
import math
import re
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from orchestrator.errors import InputError
from orchestrator.tuning.sources.source import PaceSource, start_thread

KNOWN_COUNTERS = ("vllm:generation_tokens_total", "sglang:generation_tokens_total", "tgi_request_generated_tokens_sum")
"""The tokens that vLLM, SGLang and Text Generation Inference have produced."""
PERIOD_S = 0.5
TIMEOUT_S = 2.0
LARGEST_PAGE = 8 << 20

REQUEST_COUNTERS = ("nv_inference_request_success",)
"""Triton's latencies are counters of the time that all requests took. This counts those requests."""
SECONDS_IN = {"seconds": 1.0, "s": 1.0, "milliseconds": 1e-3, "ms": 1e-3, "microseconds": 1e-6, "us": 1e-6, "ns": 1e-9}
_RATE = re.compile(r"throughput|(^|_)(rate|qps|rps|tps)(_|$)|per_?s(ec(ond)?s?)?(_|$)|tokens_seconds$")
_TIME = re.compile(r"latency|duration|delay|wait(_|$)|time|ttft|itl|tpot|e2e")

Totals = Mapping[str, float]
"""Each series' name, with the sum over its labels."""


class MetricsUrl(NamedTuple):
    host: str
    port: int
    path: str

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"http://{host}:{self.port}{self.path}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def page_at(text: str) -> MetricsUrl:
    """From a port, HOST:PORT or a URL."""
    remedy = "Give a port, or a URL like http://localhost:8000/metrics."
    address = f"localhost:{text}" if text.isdigit() else text
    try:
        url = urlsplit(address if "://" in address else f"http://{address}")
        port = url.port
    except ValueError as error:
        raise InputError(f"--metrics: {text[:200]!r} is no address ({error}). {remedy}") from None
    if url.scheme != "http" or not _is_loopback(url.hostname or "") or not re.fullmatch(r"[!-~]+", text):
        raise InputError(f"--metrics: {text[:200]!r} is not plain HTTP on this machine's loopback. {remedy}")
    path = url.path if url.path.strip("/") else "/metrics"
    return MetricsUrl(url.hostname or "", port or http.client.HTTP_PORT, f"{path}?{url.query}" if url.query else path)


def fetch(page: MetricsUrl) -> str:
    """No proxy is asked and no redirection is followed, so nothing leaves the machine."""
    connection = http.client.HTTPConnection(page.host, page.port, timeout=TIMEOUT_S)
    try:
        connection.request("GET", page.path, headers={"Accept": "text/plain"})
        response = connection.getresponse()
        if response.status != http.HTTPStatus.OK:
            raise ValueError(f"it answered {response.status} {response.reason}")
        body = response.read(LARGEST_PAGE + 1)
    finally:
        connection.close()
    if len(body) > LARGEST_PAGE:
        raise ValueError(f"it is larger than {LARGEST_PAGE >> 20} MB")
    return body.decode(errors="replace")


def _plain(name: str) -> str:
    """A goal's rule cannot spell a colon, so an underscore stands for one."""
    return name.replace(":", "_")


def seconds_in_unit_of(name: str) -> float | None:
    """What a metric's values must be multiplied by to give seconds. None if its name is not that of a time."""
    name = _plain(name).lower().removesuffix("_total")
    if _RATE.search(name):
        return None
    return SECONDS_IN.get(name.rpartition("_")[2], 1.0 if _TIME.search(name) else None)


class PageReader(PaceSource):
    """Turns one page after another into what happened between them."""

    def __init__(self, work_name: str | None, latency_name: str | None, metric_names: Collection[str] = ()) -> None:
        super().__init__()
        self._work_names = [work_name, f"{work_name}_total"] if work_name else list(KNOWN_COUNTERS)
        self._latency_name = latency_name
        self._metric_names = metric_names
        self._before: Totals = {}
        self._has_latency = False
        self._types: dict[str, str] = {}
        self._averaged: set[str] = set()
        names = [*self._work_names, *filter(None, [latency_name]), *metric_names, *REQUEST_COUNTERS]
        spelt = "|".join(re.escape(_plain(name)).replace("_", "[_:]") for name in names)
        # Nearly all of a server's page is buckets, and parsing them would cost several percent of a core.
        self._wanted_line = re.compile(rf"\n(?:{spelt})(?:_sum|_count|_total)?[{{ \t].*")
        self._type_line = re.compile(rf"# TYPE ({spelt})(?:_total)? (\w+)")

    def _totals(self, text: str) -> Totals:
        totals: dict[str, float] = defaultdict(float)
        for family in text_string_to_metric_families("".join(self._wanted_line.findall(f"\n{text}"))):
            for sample in family.samples:
                totals[_plain(sample.name)] += sample.value
        return {name: total for name, total in totals.items() if math.isfinite(total)}

    def _rise(self, totals: Totals, name: str) -> float | None:
        """None also when the count fell, because the server started again."""
        now, before = totals.get(_plain(name)), self._before.get(_plain(name))
        return None if now is None or before is None or now < before else now - before

    def _level(self, totals: Totals, name: str) -> float | None:
        """A gauge's value, or the mean of what a histogram or summary took in since the page before."""
        if f"{_plain(name)}_count" not in totals:
            return totals.get(_plain(name))
        total, count = self._rise(totals, f"{name}_sum"), self._rise(totals, f"{name}_count")
        return total / count if total is not None and count else None

    def _is_counter(self, totals: Totals, name: str) -> bool:
        return self._types.get(name) == "counter" or name.endswith("_total") or f"{name}_total" in totals

    def _latency_s(self, totals: Totals) -> float | None:
        if self._latency_name is None or (unit_s := seconds_in_unit_of(self._latency_name)) is None:
            return None
        name = _plain(self._latency_name)
        if not self._is_counter(totals, name):
            level = self._level(totals, name)
            return None if level is None else unit_s * level
        spent = self._rise(totals, name if name in totals else f"{name}_total")
        requests = next(filter(None, (self._rise(totals, counter) for counter in REQUEST_COUNTERS)), None)
        return unit_s * spent / requests if spent is not None and requests else None

    def read(self, text: str, t_s: float) -> None:
        totals = self._totals(text)
        self._types = {_plain(name): kind for name, kind in self._type_line.findall(text)}
        self._averaged |= {name for name in self._metric_names if f"{_plain(name)}_count" in totals}
        work_name = next((name for name in self._work_names if _plain(name) in totals), None)
        if work_name and (work := self._rise(totals, work_name)) is not None:
            self.label = f"the counter {work_name}"
            self.count(work, t_s)
        else:
            self.lose_count()
        latency_s = self._latency_s(totals)
        self._has_latency = self._has_latency or latency_s is not None
        levels = {name: level for name in self._metric_names if (level := self._level(totals, name)) is not None}
        self.tell(latency_s, levels)
        self._before = totals

    def miss(self) -> None:
        self._before = {}
        self.lose_count()

    def notes(self) -> list[str]:
        notes = [
            f"--require: {name} is a histogram or summary, so the rule judges its mean, and not a percentile."
            for name in sorted(self._averaged)
        ]
        if not self.label:
            notes.append(f"The metrics page has no counter {self._work_names[0]}. Name the job's work with --work.")
        if self._latency_name and not self._has_latency:
            notes.append(f"--latency: {self._latency_problem(self._latency_name)}")
        return notes

    def _latency_problem(self, name: str) -> str:
        if self._is_counter(self._before, _plain(name)):
            return f"{name} is a counter, and the page counts no requests to divide it by. Name a histogram."
        return f"the metrics page never gave a value of {name}."


class ScrapedWork(PageReader):
    """The page need not be there yet: a server takes minutes to load its model."""

    def __init__(
        self, page: MetricsUrl, work_name: str | None, latency_name: str | None, metric_names: Collection[str]
    ) -> None:
        super().__init__(work_name, latency_name, metric_names)
        self._page = page
        self._failure = "it was never asked"
        self._has_answered = False
        self._closing = threading.Event()
        start_thread("scrape", self._scrape)

    def _scrape(self) -> None:
        while not self._closing.is_set():
            try:
                self.read(fetch(self._page), time.monotonic())
                self._has_answered = True
            except (OSError, ValueError, IndexError, http.client.HTTPException) as error:
                self._failure = str(error)[:200]
                self.miss()
            self._closing.wait(PERIOD_S)

    def notes(self) -> list[str]:
        return super().notes() if self._has_answered else [f"--metrics: {self._page} was not read: {self._failure}."]

    def close(self) -> None:
        self._closing.set()

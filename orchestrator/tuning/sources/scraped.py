"""Work and latency from a Prometheus page on this machine, such as an inference server has."""

import contextlib
import http.client
import ipaddress
import math
import queue
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from orchestrator import units
from orchestrator.errors import InputError
from orchestrator.tuning.records import Latencies, Served, Slo
from orchestrator.tuning.sources.engines import LATENCIES, UNKNOWN, Engine, engine_of
from orchestrator.tuning.sources.source import PaceSource, start_thread

PERIOD_S = 1.0
"""How often the page is read while nobody says when it is wanted."""
LEAD_S = 0.03
"""The page is asked for this long before it is wanted, and as much longer as it last took."""
NEAR = 0.8
TIMEOUT_S = 2.0
LONGEST_THRESHOLD_S = 600.0
LARGEST_PAGE = 8 << 20

SECONDS_IN = {"seconds": 1.0, "s": 1.0, "milliseconds": 1e-3, "ms": 1e-3, "microseconds": 1e-6, "us": 1e-6, "ns": 1e-9}
_RATE = re.compile(r"throughput|(^|_)(rate|qps|rps|tps)(_|$)|per_?s(ec(ond)?s?)?(_|$)|tokens_seconds$")
_NAME, _PERCENTILE = r"([A-Za-z_:][\w:]*)", r"p(\d{1,3}(?:\.\d{1,4})?)"
_OBJECTIVE = re.compile(rf"\s*{_NAME}\s+{_PERCENTILE}\s*(?:<=?|≤)\s*(\S.*?[a-z])\s*", re.ASCII | re.IGNORECASE)
_PERCENTILE_FIRST = re.compile(rf"^\s*(p[\d.]+)\s+{_NAME}", re.ASCII | re.IGNORECASE)
_TIME = re.compile(r"latency|duration|delay|wait(_|$)|time|ttft|itl|tpot|e2e")

Totals = Mapping[str, float]
"""Each series' name, with the sum over its labels. A bucket's edge, or a `mode`, follows the name in braces."""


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


def check_latency_name(option: str, name: str) -> None:
    if seconds_in_unit_of(name) is None:
        raise InputError(
            f"{option}: {name[:200]} is not the name of a time. "
            f"Name a latency: {', '.join(LATENCIES)}, or one like vllm:e2e_request_latency_seconds."
        )


def slo_from(text: str) -> Slo:
    example = "Write it like 'ttft p99 < 500ms', in quotes and with a unit."
    if text.count("<") > 1:
        raise InputError(f"--slo: {text[:200]!r} has several objectives. Give --slo once for each.")
    if "{" in text:
        raise InputError(f"--slo: {text[:200]!r} has labels. An objective is on all of a page's requests: drop them.")
    if ">" in text:
        raise InputError(f"--slo: {text[:200]!r} has the wrong sign. An objective is a time to stay under. {example}")
    if (found := _OBJECTIVE.fullmatch(_PERCENTILE_FIRST.sub(r"\2 \1", text[:500]))) is None:
        raise InputError(f"--slo: {text[:200]!r} is no objective. {example}")
    metric = found[1].lower() if found[1].lower() in LATENCIES else found[1].removesuffix("_bucket")
    check_latency_name("--slo", metric)
    try:
        percentile, threshold_s = float(found[2]), units.seconds(found[3])
    except ValueError as error:
        raise InputError(f"--slo: {error}.") from None
    if not (percentile > 0 and threshold_s > 0):
        raise InputError(f"--slo: no server can meet {text[:200]!r}. {example}")
    if percentile >= 100:
        raise InputError(f"--slo: p{found[2]} lets no request be late, so no lower clock can be tried. Take p99.9.")
    if percentile < 1:
        raise InputError(f"--slo: a percentile is in percent, so p{found[2]} would let nearly all be late. {example}")
    if threshold_s > LONGEST_THRESHOLD_S:
        raise InputError(f"--slo: {found[3]} is {units.duration_text(threshold_s)}. Milliseconds are written ms.")
    return Slo(f"{metric} p{percentile:g} < {found[3]}", metric, percentile, threshold_s)


class PageReader(PaceSource):
    """Turns one page after another into what happened between them."""

    def __init__(
        self,
        work_name: str | None,
        latency_name: str | None,
        metric_names: Collection[str] = (),
        slos: Sequence[Slo] = (),
    ) -> None:
        super().__init__()
        self._work_name, self._latency_name, self._metric_names, self._slos = (
            work_name,
            latency_name,
            metric_names,
            slos,
        )
        self._before: Totals = {}
        self._has_latency = False
        self._types: dict[str, str] = {}
        self._averaged: set[str] = set()
        self._models: set[str] = set()
        self._has_missed = False
        self._problems: dict[Slo, str] = {}
        self._know(UNKNOWN)

    def _know(self, engine: Engine) -> None:
        def spelt(names: Iterable[str]) -> str:
            plain = (_plain(name).partition("{")[0] for name in names)
            return "|".join(re.escape(name).replace("_", "[_:]") for name in plain) or "(?!)"

        self._engine, self.engine_name = engine, engine.name
        self._work_names = (self._work_name, f"{self._work_name}_total") if self._work_name else engine.work
        self._latency_names = engine.names_for(self._latency_name) if self._latency_name else ()
        counts = (*engine.work, *engine.prompt_tokens, *engine.requests, *engine.waiting, *engine.running)
        names = spelt((*self._work_names, *self._latency_names, *self._metric_names, *counts))
        histograms = spelt(name for slo in self._slos for name in engine.names_for(slo.metric))
        # Nearly all of a server's page is buckets, and parsing them all would cost several percent of a core.
        self._wanted_line = re.compile(rf"\n(?:(?:{names})(?:_sum|_count|_total)?|(?:{histograms})_bucket)[{{ \t].*")
        self._type_line = re.compile(rf"# TYPE ({spelt(self._latency_names)})(?:_total)? (\w+)")

    def _totals(self, text: str) -> Totals:
        totals: dict[str, float] = defaultdict(float)
        for family in text_string_to_metric_families("".join(self._wanted_line.findall(text))):
            for name, labels, value, *_ in family.samples:
                if labels.get("tp_rank", "0") != "0" and "dp_rank" not in labels:  # it repeats the first rank's figures
                    continue
                totals[_plain(name)] += value
                if name.endswith("_bucket") and value and (model := labels.get("model_name") or labels.get("model")):
                    self._models.add(model)
                if part := labels.get("le") or labels.get("mode"):
                    totals[f"{_plain(name)}{{{part}}}"] += value
        return {name: total for name, total in totals.items() if math.isfinite(total)}

    def _rise(self, totals: Totals, name: str) -> float | None:
        """None also when the count fell, because the server started again."""
        now, before = totals.get(_plain(name)), self._before.get(_plain(name))
        return None if now is None or before is None or now < before else now - before

    def _first_rise(self, totals: Totals, names: Iterable[str]) -> float | None:
        return next((self._rise(totals, name) for name in names if _plain(name) in totals), None)

    def _level(self, totals: Totals, name: str) -> float | None:
        """A gauge's value, or the mean of what a histogram or summary took in since the page before."""
        if f"{_plain(name)}_count" not in totals:
            return totals.get(_plain(name))
        total, count = self._rise(totals, f"{name}_sum"), self._rise(totals, f"{name}_count")
        return total / count if total is not None and count else None

    def _is_counter(self, totals: Totals, name: str) -> bool:
        return self._types.get(name) == "counter" or name.endswith("_total") or f"{name}_total" in totals

    def _latency_s(self, totals: Totals, name: str) -> float | None:
        """A counter holds the time that all requests took, or all tokens."""
        unit_s, name = seconds_in_unit_of(name) or 1.0, _plain(name)
        if not self._is_counter(totals, name):
            level = self._level(totals, name)
            return None if level is None else unit_s * level
        spent = self._rise(totals, name if name in totals else f"{name}_total")
        of_tokens = name in map(_plain, self._engine.itl)
        count = self._first_rise(totals, self._engine.work if of_tokens else self._engine.requests)
        return unit_s * spent / count if spent is not None and count else None

    def _latencies(self, totals: Totals, slo: Slo) -> Latencies | None:
        name = next((name for name in self._engine.names_for(slo.metric) if f"{_plain(name)}_bucket" in totals), None)
        if name is None:
            self._problems[slo] = f"the page has no histogram of {slo.metric}"
            return None
        start, unit_s = f"{_plain(name)}_bucket{{", seconds_in_unit_of(name) or 1.0
        keys = {float(key[len(start) : -1]) * unit_s: key for key in totals if key.startswith(start)}
        within_s = [edge_s for edge_s in keys if edge_s <= slo.threshold_s * (1 + 1e-9)]
        if not within_s:
            self._problems[slo] = f"the first bucket of {name} ends at {1000 * min(keys):g} ms, so none is in time"
            return None
        self._problems.pop(slo, None)
        edge_s = max(within_s)
        near_s = max((one_s for one_s in within_s if one_s <= NEAR * edge_s), default=edge_s)
        rises = [rise for one_s in (max(keys), edge_s, near_s) if (rise := self._rise(totals, keys[one_s])) is not None]
        total, in_time, early = rises if len(rises) == 3 else (0.0, 0.0, 0.0)
        return Latencies(total, total - in_time, total - early, edge_s)

    def _served(self, totals: Totals) -> Served:
        engine = self._engine
        waiting, running = (
            next((totals[_plain(name)] for name in names if _plain(name) in totals), None)
            for names in (engine.waiting, engine.running)
        )
        return Served(
            tuple(self._latencies(totals, slo) for slo in self._slos),
            self._first_rise(totals, engine.requests),
            self._first_rise(totals, engine.work) if engine.work_is_tokens else None,
            self._first_rise(totals, engine.prompt_tokens) or 0.0,
            waiting,
            running,
        )

    def read(self, text: str, t_s: float) -> None:
        text = f"\n{text}"
        if self._engine is UNKNOWN and (engine := engine_of(text)) is not UNKNOWN:
            self._know(engine)
        totals = self._totals(text)
        self._types = (
            {_plain(name): kind for name, kind in self._type_line.findall(text)} if self._latency_names else {}
        )
        self._averaged |= {name for name in self._metric_names if f"{_plain(name)}_count" in totals}
        work_name = next((name for name in self._work_names if _plain(name) in totals), None)
        if work_name and not self._has_missed and (work := self._rise(totals, work_name)) is not None:
            self.label = f"the counter {work_name.partition('{')[0]}"
            self.count(work, t_s)
        else:
            self.lose_count()
        latency_s = next(
            (one for name in self._latency_names if (one := self._latency_s(totals, name)) is not None), None
        )
        self._has_latency = self._has_latency or latency_s is not None
        levels = {name: level for name in self._metric_names if (level := self._level(totals, name)) is not None}
        self.tell(latency_s, levels, self._served(totals) if self._slos or self._engine is not UNKNOWN else None)
        self._before, self._has_missed = totals, False

    def miss(self) -> None:
        """The next page still shows which requests were late meanwhile, and the tokens. It shows no rate."""
        lasting = set(map(_plain, self._engine.work)) if self._engine.work_is_tokens else set()
        self._before = {name: total for name, total in self._before.items() if "_bucket{" in name or name in lasting}
        self._has_missed = True
        self.lose_count()

    def notes(self) -> list[str]:
        notes = [
            f"--require: {name} is a histogram or summary, so the rule judges its mean. --slo takes a percentile."
            for name in sorted(self._averaged)
        ]
        if not self.label and not self._slos:
            missing = f"has no counter {self._work_names[0]}" if self._work_names else "is of no server that is known"
            notes.append(f"The metrics page {missing}. Name the job's work with --work.")
        if len(self._models) > 1:
            notes.append(
                f"--slo: the objectives are on the requests of {len(self._models)} models together, "
                "so one with few requests may miss them."
            )
        if self._latency_name and not self._has_latency:
            notes.append(f"--latency: {self._latency_problem(self._latency_name)}")
        return notes + [
            f"--slo {slo.text}: {why}, and the GPU stays at the baseline." for slo, why in self._problems.items()
        ]

    def _latency_problem(self, name: str) -> str:
        if self._is_counter(self._before, _plain(name)):
            return f"{name} is a counter, and the page counts no requests to divide it by. Name a histogram."
        return f"the metrics page never gave a value of {name}."


class ScrapedWork(PageReader):
    """The page need not be there yet: a server takes minutes to load its model."""

    def __init__(
        self,
        page: MetricsUrl,
        work_name: str | None,
        latency_name: str | None,
        metric_names: Collection[str],
        slos: Sequence[Slo],
    ) -> None:
        super().__init__(work_name, latency_name, metric_names, slos)
        self._page = page
        self._failure = "it was never asked"
        self._was_reached = False
        self._has_answered = False
        self._wanted: queue.SimpleQueue[float | None] = queue.SimpleQueue()
        start_thread("scrape", self._scrape)

    def expect(self, at_s: float) -> None:
        self._wanted.put(at_s)

    def _scrape(self) -> None:
        """The queue is the early signal, so each page is read just before the observation that it belongs to ends."""
        due_s, took_s = time.monotonic(), 0.0
        while True:
            with contextlib.suppress(queue.Empty):
                if (at_s := self._wanted.get(timeout=max(0.0, due_s - time.monotonic()))) is None:
                    return
                due_s = at_s - LEAD_S - took_s
                continue
            began_s = time.monotonic()
            try:
                self.read(fetch(self._page), time.monotonic())
                self._has_answered = True
            except (OSError, ValueError, IndexError, http.client.HTTPException) as error:
                self._note_failure(error)
                self.miss()
            took_s, due_s = time.monotonic() - began_s, time.monotonic() + PERIOD_S

    def _note_failure(self, error: Exception) -> None:
        """Every server refuses connections as it starts and ends, which says less than any other failure."""
        if not isinstance(error, ConnectionError):
            self._was_reached = True
            self._failure = f"it took over {TIMEOUT_S:g} s" if isinstance(error, TimeoutError) else str(error)[:200]
        elif not self._was_reached:
            self._failure = str(error)[:200]

    def notes(self) -> list[str]:
        return super().notes() if self._has_answered else [f"--metrics: {self._page} was not read: {self._failure}."]

    def close(self) -> None:
        self._wanted.put(None)

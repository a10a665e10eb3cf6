"""Metrics from a job's output. A pure function of the kept output, so that it can be run again later."""

import json
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import regex

from orchestrator.spec.workload import Metric
from orchestrator.textfile import without_colours
from orchestrator.units import finite

REGEX_TIMEOUT_S = 1.0
_THOUSANDS = regex.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_TAKE: dict[str, Callable[[list[float]], float]] = {
    "last": lambda values: values[-1],
    "first": lambda values: values[0],
    "sum": sum,
    "mean": statistics.fmean,
    "min": min,
    "max": max,
    "count": len,
}


@dataclass
class Output:
    """What is kept of one execution."""

    text: str = ""
    inside: str | None = None
    """The part printed within the window, when markers or regions made it narrower than the whole."""
    complete: bool = True
    """False if lines that hold metrics may have been dropped."""
    files: dict[str, str] = field(default_factory=dict)
    reported: dict[str, float] = field(default_factory=dict)


def plain(raw: bytes) -> str:
    """Output without colours, and with a progress bar's carriage returns as line ends."""
    text = raw.decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    return without_colours(text)


def number(text: object) -> float | None:
    if isinstance(text, str):
        text = text.strip().rstrip(".,")
        text = text.replace(",", "") if _THOUSANDS.fullmatch(text) else text
    return finite(text)


def _documents(text: str, whole: bool) -> Iterator[Any]:
    """A file's one JSON value, or else the object on each line, after any log prefix."""
    lines = (line[line.index("{") :] for line in text.split("\n") if "{" in line)
    for candidates in ([text.lstrip("\ufeff")] if whole else [], lines):
        for candidate in candidates:
            try:
                yield json.loads(candidate)
            except (ValueError, RecursionError):
                continue
            if candidates is not lines:
                return


def _lookup(document: Any, key: str) -> Any:
    if isinstance(document, dict) and key in document:
        return document[key]
    for part in key.split("."):
        if isinstance(document, list) and regex.fullmatch(r"-?[0-9]{1,9}", part):
            document = next(iter(document[int(part) :]), None)
        else:
            document = document.get(part) if isinstance(document, dict) else None
    return document


def _values(metric: Metric, text: str) -> list[float]:
    if metric.regex is not None:
        matches = regex.finditer(metric.regex, text, regex.MULTILINE, timeout=REGEX_TIMEOUT_S)
        found = [1.0 if metric.take == "count" else number(match[1]) for match in matches]
    else:
        found = [number(_lookup(document, metric.key or "")) for document in _documents(text, whole=True)]
    return [value for value in found if value is not None]


def _one(name: str, metric: Metric, output: Output) -> float | None:
    if metric.reported:
        return output.reported.get(name)
    if metric.file:
        values = _values(metric, output.files.get(metric.file, ""))
    elif metric.take in ("first", "last"):  # a summary is often printed just after the window
        values = _values(metric, output.inside or "") or _values(metric, output.text)
    elif output.complete:
        values = _values(metric, output.text if output.inside is None else output.inside)
    else:
        return None
    return finite(_TAKE[metric.take](values)) if values or metric.take == "count" else None


def extract(
    metrics: Mapping[str, Metric], outputs: list[Output], tick: Callable[[], None] = lambda: None
) -> tuple[dict[str, float | None], list[str]]:
    """Each metric's mean over the executions, or None if any lacks it; and notes on what went wrong."""
    found: dict[str, float | None] = {}
    notes = []
    for name, metric in metrics.items():
        tick()
        try:
            values = [_one(name, metric, output) for output in outputs]
        except TimeoutError:
            values = []
            notes.append(f"the regex of metric {name} took over {REGEX_TIMEOUT_S:g} s; simplify it")
        known = [value for value in values if value is not None]
        found[name] = finite(sum(known) / len(known)) if known and len(known) == len(values) else None
    if not all(output.complete for output in outputs):
        notes.append("the output was cut, so totals over it are unknown; raise workload.output_limit_mb")
    return found, notes

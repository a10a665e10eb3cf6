"""Metrics from a job's output: patterns, JSON, and the tokens that known programs print. It is pure."""

import ast
import itertools
import json
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import regex

from orchestrator.documents import StoredWorkload
from orchestrator.job.numbers import NUMBER, Quantity, Units, caught, convert, is_usable, number
from orchestrator.spec.workload import Metric, Workload

TIMEOUT_S = 5.0
LONGEST_PYTHON = 100_000
"""Python's parser takes a hundred times the memory of its input."""
# Balanced brackets, with strings skipped. A line that begins with a letter or digit is a log's next line, so a
# document that was cut short fails there and not at the end of the output.
_DOCUMENT = regex.compile(
    r"""(?= \{\s*["'] | \[\s*\{ )
    ( [\[{] (?: [^\[\]{}"'\n]++ | \n(?!\w) | "(?:[^"\\\n]|\\.)*+" | '(?:[^'\\\n]|\\.)*+' | (?1) )*+ [\]}] )""",
    regex.VERBOSE,
)
_UNPARSABLE = (ValueError, SyntaxError, RecursionError, MemoryError)
_ABSENT = object()
REGEX_TIMEOUT_S = 1.0
LONGEST_LEAD = 200
_NOT_A_NUMBER = regex.compile(r"(?<!\w)[-+]?(?:nan|inf|infinity)(?!\w)", regex.IGNORECASE)
_NO_VALUE = regex.compile(
    r"""(?<![\w/-]) (?: \#?n/a | n\.a\. | na | none | null | nil | ---? | \?{1,3}
                     | (?<=[:=][ \t]*) (?: undefined | unknown | unavailable | error | failed ) ) (?![\w/-])""",
    regex.IGNORECASE | regex.VERBOSE,
)
_MINUS = regex.compile(r"(?<![\w.-])-(?=\.?\d)")
_NUMBER_GROUP = regex.compile(f"({NUMBER})")
_TOTALS: dict[str, Callable[[list[float]], float]] = {"sum": sum, "mean": statistics.fmean, "min": min, "max": max}
COUNT, RATE = "tokens", "tokens_per_s"
Counting = tuple[str, str]
"""A key of PATTERNS, and COUNT or RATE."""


def _python_value(node: ast.expr) -> object:
    """What a repr stands for. Nothing is executed, and whatever is not plain data becomes None."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name("nan" | "inf" as word):
            return float(word)
        case ast.UnaryOp(ast.USub(), operand):
            positive = _python_value(operand)
            return -positive if isinstance(positive, int | float) else None
        case ast.Call(args=[wrapped]):  # np.float64(0.4), tensor(0.4, device='cuda:0')
            return _python_value(wrapped)
        case ast.List(items) | ast.Tuple(items):
            return [_python_value(item) for item in items]
        case ast.Dict(keys, values):
            pairs = zip(keys, values, strict=True)
            return {str(key.value): _python_value(value) for key, value in pairs if isinstance(key, ast.Constant)}
    return None


def _parse(text: str) -> object:
    try:
        return json.loads(text)
    except _UNPARSABLE:
        if len(text) > LONGEST_PYTHON:
            return None
    try:
        with warnings.catch_warnings(action="ignore"):  # of odd escapes in strings
            return _python_value(ast.parse(text, mode="eval").body)
    except _UNPARSABLE:
        return None


def documents(text: str) -> Iterator[object]:
    """The text's one JSON value, or else each object or list of objects in it. Raises TimeoutError."""
    try:
        yield json.loads(text.lstrip("\ufeff"))
        return
    except _UNPARSABLE:
        position = 0
    deadline_s = time.monotonic() + TIMEOUT_S
    while found := _DOCUMENT.search(text, position, timeout=TIMEOUT_S):
        if time.monotonic() > deadline_s:
            raise TimeoutError
        document = _parse(found[0])
        if document is None:
            position = found.start() + 1
        else:
            position = found.end()
            yield document


def _at(document: object, key: str) -> object:
    if isinstance(document, dict) and key in document:
        return document[key]
    for part in key.split("."):
        if isinstance(document, dict):
            document = document.get(part, _ABSENT)
        elif isinstance(document, list) and regex.fullmatch(r"-?[0-9]{1,9}", part):
            document = document[int(part)] if -len(document) <= int(part) < len(document) else _ABSENT
        else:
            return _ABSENT
    return document


def values_at(document: object, key: str) -> list[object]:
    """What a dotted key leads to, null too. In a list of records, as llama-bench prints, it is looked up in each."""
    found = [_at(document, key)]
    if found == [_ABSENT] and isinstance(document, list):
        found = [_at(record, key) for record in document]
    return [value for value in found if value is not _ABSENT and not isinstance(value, dict | list)]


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


@dataclass
class Extracted:
    values: dict[str, float | None] = field(default_factory=dict)
    """Each metric's mean over the executions, or None if any lacks it."""
    unreadable: dict[str, float] = field(default_factory=dict)
    """The metrics that came out as NaN, infinite or absurdly large, with that value."""
    notes: list[str] = field(default_factory=list)


def _search(pattern: str, text: str) -> Iterator[regex.Match[str]]:
    return regex.finditer(pattern, text, regex.MULTILINE, timeout=REGEX_TIMEOUT_S)


def _missed_words(pattern: str, text: str, words: regex.Pattern[str]) -> dict[int, str]:
    """Where the pattern would have matched, had the job printed digits in place of one of these words."""
    by_end = {word.end(): word[0] for word in words.finditer(text)}
    if not by_end:
        return {}
    missed: dict[int, str] = {}
    for ending in ("000", "0.0"):  # one for patterns that want a whole number, and one for those that want a point
        with_digits = words.sub(partial(_as_digits, ending), text)
        missed |= {end: by_end[end] for match in _search(pattern, with_digits) if (end := match.end(1)) in by_end}
    return missed


def _as_digits(ending: str, word: regex.Match[str]) -> str:
    """As many as the word has letters, so that nothing moves."""
    return ending.rjust(len(word[0]), "0")[-len(word[0]) :]


def _missed_negatives(pattern: str, text: str) -> dict[int, Quantity]:
    """Where the pattern would have matched, had the number been above zero."""
    signs = {sign.start() for sign in _MINUS.finditer(text)}
    if not signs:
        return {}
    missed = {}
    for match in _search(pattern, _MINUS.sub("0", text)):
        if match.start(1) in signs and (quantity := caught(_NUMBER_GROUP.match(text, match.start(1)) or match)):
            missed[match.end(1)] = quantity
    return missed


def _missed_prefixes(text: str, match: regex.Match[str], unit: str) -> dict[int, Quantity]:
    """Lines like that of a match, which a pattern that spells out "MH/s" misses once the job prints "GH/s"."""
    lead = text[text.rfind("\n", 0, match.start(1)) + 1 : match.start(1)]
    if not unit or unit not in match[0] or len(lead) > LONGEST_LEAD or not any(map(str.isalpha, lead)):
        return {}
    with_any_digits = r"[\d. ]++".join(regex.escape(part) for part in regex.split(r"[\d. ]+", lead.rstrip()))
    missed = {}
    for line in _search(rf"^{with_any_digits} *({NUMBER})(.*)", text):
        other = caught(line)
        if other is None or not other.unit or other.unit == unit:
            continue
        value = convert(other.value, other.unit, unit)
        respelt = text[line.start() : line.end(1)] + line[2].replace(other.unit, unit, 1)
        if value is not None and any(_search(match.re.pattern, respelt)):
            missed[line.end(1)] = Quantity(value, unit)
    return missed


def _matched(pattern: str, text: str) -> list[Quantity]:
    by_end: dict[int, Quantity] = {}
    last = None
    for match in _search(pattern, text):
        if quantity := caught(match):
            by_end[match.end(1)] = quantity
            last = match
    if last:
        by_end = _missed_prefixes(text, last, by_end[last.end(1)].unit or "") | by_end
    by_end = _missed_negatives(pattern, text) | by_end
    # Before its first number a job may say that it has none yet. After it, that is its latest word.
    if last and any(map(str.isalpha, last[0].replace(last[1], "", 1))):  # a bare number's pattern fits any word
        first = min(by_end)
        by_end |= {end: Quantity(math.nan) for end in _missed_words(pattern, text, _NO_VALUE) if end > first}
    by_end |= {end: Quantity(float(word)) for end, word in _missed_words(pattern, text, _NOT_A_NUMBER).items()}
    return [by_end[end] for end in sorted(by_end)]


def _quantities(metric: Metric, text: str) -> list[Quantity]:
    if metric.regex is None:
        printed = [value for document in documents(text) for value in values_at(document, metric.key or "")]
        values = itertools.dropwhile(lambda value: value is None, map(number, printed))
        return [Quantity(math.nan if value is None else value) for value in values]
    if metric.take == "count":
        return [Quantity(1.0) for _ in _search(metric.regex, text)]
    return _matched(metric.regex, text)


def _of_execution(name: str, metric: Metric, output: Output, units: Units) -> float | None:
    if metric.reported:
        return output.reported.get(name)
    if metric.file:
        found = _quantities(metric, output.files.get(metric.file, ""))
    elif metric.take in ("first", "last"):  # a summary is often printed just after the window
        found = _quantities(metric, output.inside or "") or _quantities(metric, output.text)
    elif output.complete:
        found = _quantities(metric, output.text if output.inside is None else output.inside)
    else:
        return None
    if metric.take == "count":
        return len(found)
    if not found:
        return None
    if metric.take in ("first", "last"):
        return units.express(name, found[0 if metric.take == "first" else -1])
    return _combine([units.express(name, quantity) for quantity in found], _TOTALS[metric.take])


def _combine(values: list[float], total: Callable[[list[float]], float]) -> float:
    """A total, or the first value that spoils it."""
    spoilt = [value for value in values if not is_usable(value)]
    return spoilt[0] if spoilt else total(values)


def extract(
    metrics: Mapping[str, Metric], outputs: Sequence[Output], units: Units, tick: Callable[[], None] = lambda: None
) -> Extracted:
    """`units` is shared by all the runs of a sweep, and learns from each."""
    extracted = Extracted(dict.fromkeys(metrics))
    for name, metric in metrics.items():
        values = []
        try:
            for output in outputs:
                tick()
                values.append(_of_execution(name, metric, output, units))
        except TimeoutError:
            extracted.notes.append(f"reading metric {name} took too long; simplify its regex, or print less")
            continue
        known = [value for value in values if value is not None]
        mean = _combine(known, statistics.fmean) if known else math.nan
        if known and not is_usable(mean):
            extracted.unreadable[name] = mean
        elif known and len(known) == len(outputs):
            extracted.values[name] = mean
    if not all(output.complete for output in outputs):
        extracted.notes.append("the output was cut, so totals over it are unknown; raise workload.output_limit_mb")
    return extracted


class Patterns(NamedTuple):
    """The patterns of what one program prints after each answer. Both leave out the prompt's own figures."""

    tokens: str | None
    rate: str | None


PATTERNS = {
    "ollama": Patterns(r"^[ \t]*eval count:\s+(\d+) token", r"^[ \t]*eval rate:\s+([\d.]+) tokens/s"),
    "ollama-api": Patterns(r'"eval_count":\s*(\d+)', None),
    "llama.cpp": Patterns(
        r"(?<!prompt )eval time =\s+[\d.]+ ms /\s+(\d+) (?:runs|tokens)",
        r"(?<!prompt )eval time =[^\n(]*\([^\n]*?([\d.]+) tokens per second",
    ),
    "llama-cli": Patterns(None, r"\[ Prompt: [\d.]+ t/s \| Generation: ([\d.]+) t/s \]"),
}


def recognised(workload: Workload, output: str) -> Counting | None:
    """How to count the work of a job whose spec does not say.

    One answer's own rate leaves the loading of its model out. Several answers are added up instead.
    """
    if workload.counts_work or not {COUNT, RATE}.isdisjoint({*workload.metrics, *workload.params}):
        return None
    for program, (count, rate) in PATTERNS.items():
        if rate and len(regex.findall(rate, output, regex.MULTILINE)) == 1:
            return program, RATE
        if count and regex.search(count, output, regex.MULTILINE):
            return program, COUNT
    return None


def counted_as(counting: Counting) -> StoredWorkload:
    """The key of [workload] that it stands for."""
    return {"rate": RATE} if counting[1] == RATE else {"work": COUNT}


def with_tokens(workload: Workload, counting: Counting) -> Workload:
    patterns, name = PATTERNS[counting[0]], counting[1]
    read = {"regex": patterns.rate} if name == RATE else {"regex": patterns.tokens, "take": "sum"}
    metrics = workload.metrics | {name: Metric.model_validate(read)}
    return workload.model_copy(update={"metrics": metrics, **counted_as(counting)})

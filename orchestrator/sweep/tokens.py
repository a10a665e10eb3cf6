"""The tokens that ollama and llama.cpp print, which count the work of a job whose answers vary in length."""

from typing import NamedTuple

import regex

from orchestrator.records import Json
from orchestrator.spec.workload import Metric, Workload

COUNT, RATE = "tokens", "tokens_per_s"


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
Counting = tuple[str, str]
"""A key of PATTERNS, and COUNT or RATE."""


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


def counted_as(counting: Counting) -> Json:
    """The key of [workload] that it stands for."""
    return {"rate": RATE} if counting[1] == RATE else {"work": COUNT}


def with_tokens(workload: Workload, counting: Counting) -> Workload:
    patterns, name = PATTERNS[counting[0]], counting[1]
    read = {"regex": patterns.rate} if name == RATE else {"regex": patterns.tokens, "take": "sum"}
    metrics = workload.metrics | {name: Metric.model_validate(read)}
    return workload.model_copy(update={"metrics": metrics, **counted_as(counting)})

"""What of a stored spec others may see, and what a report may carry. Users put keys on command lines."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from orchestrator.records import Json

HIDDEN = "(hidden)"
_COMMANDS = {"command", "setup", "before_run", "after_run", "teardown", "on_end"}
_SECRET_NAME = r"[\w.-]*(?:key|token|secret|passw(?:or)?d|pwd|credentials?|auth\w*)"
_SECRET_OPTION = re.compile(f"-{_SECRET_NAME}", re.IGNORECASE)
_SECRET_VALUE = re.compile(
    rf"""( (?<![\w.-]) (?: -{_SECRET_NAME}\s+ | {_SECRET_NAME}["']?\s*[=:]\s* (?:(?:bearer|basic)\s+)? | bearer\s+ ) )
         (?: "[^"]*" | '[^']*' | [^\s&]+ )
       | ( ://[^\s/:@]*: ) [^\s/@]+ (?=@)
       | \b (?: sk-|hf_|gh[pousr]_|glpat-|xox[abp]-|AKIA|nvapi- ) [\w-]{{12,}}""",
    re.IGNORECASE | re.VERBOSE,
)


def _with_commands(value: Any, change: Callable[[Sequence[str]], list[str]]) -> Any:
    if isinstance(value, list):
        return [_with_commands(inner, change) for inner in value]
    if not isinstance(value, dict):
        return value
    return {
        name: change(inner) if name in _COMMANDS and isinstance(inner, list) else _with_commands(inner, change)
        for name, inner in value.items()
    }


def for_others(spec: Mapping[str, Any]) -> Json:
    """With each command's program, and neither its arguments nor the environment."""
    public: Json = _with_commands(spec, lambda words: [*words[:1], *[HIDDEN] * (len(words) > 1)])
    if isinstance(workload := public.get("workload"), dict) and "env" in workload:
        public["workload"] = workload | {"env": {}}
    return public


def _masked(words: Sequence[str]) -> list[str]:
    texts = [_SECRET_VALUE.sub(lambda hit: (hit[1] or hit[2] or "") + HIDDEN, str(word)) for word in words]
    return [HIDDEN if _SECRET_OPTION.fullmatch(before) else text for before, text in pairwise(["", *texts])]


def without_secrets(spec: Mapping[str, Any]) -> Json:
    """Without the arguments that look like keys, tokens or passwords."""
    masked: Json = _with_commands(spec, _masked)
    return masked

"""Placeholders in commands. `{name}` is replaced, `{{` and `}}` are literal braces, and `${name}` is the shell's."""

import re
from collections.abc import Iterable, Mapping

from orchestrator.records import Scalar

PROVIDED = ("seed", "run_dir", "port")
_TOKEN = re.compile(r"\{\{|\}\}|(?<!\$)\{([A-Za-z_][A-Za-z0-9_]*)\}")


def placeholders(texts: Iterable[str]) -> set[str]:
    return {found[1] for text in texts for found in _TOKEN.finditer(text) if found[1]}


def fill(text: str, values: Mapping[str, Scalar]) -> str:
    # JSON such as {"a": {"b": 1}} ends in two braces that nobody meant as an escape.
    escaped = "{{" in text

    def replacement(found: re.Match[str]) -> str:
        if not found[1]:
            return found[0][0] if escaped or found[0] != "}}" or "{" not in _TOKEN.sub("", text) else found[0]
        value = values[found[1]]
        return str(value).lower() if isinstance(value, bool) else str(value)

    return _TOKEN.sub(replacement, text)

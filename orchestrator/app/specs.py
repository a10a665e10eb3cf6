"""The spec that a file, a command and single keys add up to."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orchestrator.records import Json
from orchestrator.spec.load import read_document, validate
from orchestrator.spec.model import Spec


def toml_value(text: str) -> Any:
    """A value as TOML reads it, or else the text itself, so that strings need no quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text


def _put(document: Json, dotted_key: str, value: Any) -> None:
    *parents, last = dotted_key.split(".")
    section = document
    for parent in parents:
        if not isinstance(section.get(parent), dict):
            section[parent] = {}
        section = section[parent]
    section[last] = value


def build_spec(file: Path | None, keys: Sequence[tuple[str, Any]] = (), fallback_name: str = "sweep") -> Spec:
    """`keys` are dotted, and override the file's. A sweep is named after its file, unless it has a name."""
    document = read_document(file) if file else {}
    document.setdefault("name", file.stem if file and str(file) != "-" else fallback_name)
    for dotted_key, value in keys:
        _put(document, dotted_key, value)
    return validate(Spec, document, str(file) if file else "The sweep")

"""Reading TOML or JSON into a model, with errors that name the key and the remedy."""

import json
import sys
import tomllib
import typing
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from orchestrator.errors import InputError, suggest
from orchestrator.records import Json
from orchestrator.textfile import decode

M = TypeVar("M", bound=BaseModel)
LARGEST_BYTES = 1 << 20


def read_document(path: Path) -> Json:
    """A TOML or JSON file; "-" is standard input."""
    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
            raw = file.read(LARGEST_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. `sweepctl init` writes a starter spec.") from None
    if len(raw) > LARGEST_BYTES:
        raise InputError(f"{path} is over the limit of 1 MiB. Use ranges in place of long lists.")
    return parse_document(decode(raw), str(path))


def parse_document(text: str, name: str) -> Json:
    form = "JSON" if text.lstrip().startswith("{") else "TOML"
    try:
        data: Json = json.loads(text) if form == "JSON" else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = "Put text in straight quotes, and regular expressions in single ones." if form == "TOML" else ""
        raise InputError(f"{name} is not valid {form}: {error}. {hint}".strip()) from None
    data.pop("$schema", None)
    return data


def _sections(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [model for argument in typing.get_args(annotation) for model in _sections(argument)]


def _keys(model: type[BaseModel]) -> dict[str, Any]:
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def _unknown_key(model: type[BaseModel], location: list[str]) -> str:
    *parents, key = location
    section = model
    for part in parents:
        section = next(iter(_sections(_keys(section).get(part))), section)
    homes = [f"under [{name}]" for name, kind in _keys(model).items() if any(key in _keys(s) for s in _sections(kind))]
    if key in _keys(model):
        homes.append("at the top, before any [section]")
    return f"unknown key. It belongs {homes[0]}." if homes else f"unknown key. {suggest(key, _keys(section))}"


def validate(model: type[M], data: Any, name: str = "The spec") -> M:
    try:
        return model.model_validate(data)
    except ValidationError as failure:
        lines: dict[str, str] = {}
        for error in failure.errors()[:20]:
            location = [str(part)[:80] for part in error["loc"]]
            if error["type"] == "extra_forbidden":
                message = _unknown_key(model, location)
            elif error["type"] == "value_error":
                message = error["msg"].removeprefix("Value error, ")
            elif error["type"] == "missing":
                message = "this key is required"
            else:
                message = f"{error['msg']}, not {str(error['input'])[:60]!r}"
            key = ".".join(part for part in location if part not in ("[key]", "int", "str", "bool", "float"))
            lines.setdefault(key, f"{key}: {message}" if key else message)
        raise InputError(f"{name} is not valid:\n  " + "\n  ".join(lines.values())) from None

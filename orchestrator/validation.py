"""Checking a document against a pydantic model, with errors that name the key."""

import typing
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from orchestrator.errors import InputError, suggest

M = TypeVar("M", bound=BaseModel)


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


def validate(model: type[M], data: Any, name: str = "The spec", typed_as: Mapping[str, str] = {}) -> M:
    """`typed_as` has the flags that stand for some keys, by which an error names them."""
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
            lines.setdefault(key, f"{typed_as.get(key, key)}: {message}" if key else message)
        raise InputError(f"{name} is not valid:\n  " + "\n  ".join(lines.values())) from None

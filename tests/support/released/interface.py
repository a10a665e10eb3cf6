"""The names that the product offers: flags, spec keys and Python."""

import dataclasses
import functools
import importlib
import inspect
import re
import typing
from pathlib import Path

import typer

import orchestrator
from orchestrator.cli import build_app

LATER = ("run", "hold")
"""The first release lacks these functions."""
MODULES = (
    "orchestrator.errors",
    "orchestrator.records",
    "workloads.base",
    "workloads.data",
    "workloads.pipeline",
    "workloads.schedule",
)


def flags():
    found = {}

    def visit(name, command):
        options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
        found[name] = [flag for option in options for flag in (*option.opts, *option.secondary_opts)]
        for word, inner in getattr(command, "commands", {}).items():
            visit(f"{name} {word}", inner)

    visit("sweepctl", typer.main.get_command(build_app()))
    return found


def spec_keys(schema):
    """Every dotted key in the JSON schema of a spec, with the words that it takes where it takes a choice."""
    found = {}

    def visit(node, key):
        if not isinstance(node, dict):
            return
        if "$ref" in node:
            visit(schema["$defs"][node["$ref"].rpartition("/")[2]], key)
        found.setdefault(key, []).extend(node.get("enum", []))
        for inner in (*node.get("anyOf", []), *node.get("oneOf", []), *node.get("allOf", []), node.get("items")):
            visit(inner, key)
        for inner in (node.get("additionalProperties"), *node.get("patternProperties", {}).values()):
            visit(inner, f"{key}.NAME")
        for name, inner in node.get("properties", {}).items():
            visit(inner, f"{key}.{name}")

    visit(schema, "spec")
    return found


def header_functions():
    text = (Path(orchestrator.__file__).parent / "include/sweepctl.h").read_text()
    return {"sweepctl.h": re.findall(r"void (sweepctl_[a-z]+\(.*?\))", text)}


def _parameters(function):
    if not callable(function) or (isinstance(function, type) and issubclass(function, Exception)):
        return None
    return [
        {
            "name": one.name,
            "positional": one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD),
            "optional": one.default is not one.empty or one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD),
        }
        for one in inspect.signature(function).parameters.values()
    ]


def _is_ours(value):
    return getattr(value, "__module__", "").partition(".")[0] in ("orchestrator", "workloads")


def members(label, thing):
    """The public attributes of a class or an object, without evaluating its properties."""
    kind = thing if isinstance(thing, type) else type(thing)
    names = {*vars(thing), *(name for base in kind.__mro__ if _is_ours(base) for name in vars(base))}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    found = {}
    for name in sorted(name for name in names if not name.startswith("_")):
        member = getattr(kind, name, None)
        found[f"{label}.{name}"] = _parameters(member) if inspect.isroutine(member) and _is_called(member) else None
    return found


def _is_called(member):
    return not isinstance(member, functools.cached_property)


def python_names(results, imported_too=True):
    """Each released name, with its parameters if it is called. `results` is something that `load` returned.

    A constant that a module only imports is no promise, so it is not pinned; but importing it keeps a promise.
    """
    found = {
        "orchestrator.load": _parameters(orchestrator.load),
        "orchestrator.measure": _parameters(orchestrator.measure),
        **{
            f"orchestrator.{name}": _parameters(getattr(orchestrator, name))
            for name in LATER
            if hasattr(orchestrator, name)
        },
        "orchestrator.cli.main": _parameters(importlib.import_module("orchestrator.cli").main),
    }
    for module in map(importlib.import_module, MODULES):
        assigned = re.findall(r"^([A-Za-z]\w*)(?::.*)? = ", inspect.getsource(module), re.M)
        for name, value in vars(module).items():
            label = f"{module.__name__}.{name}"
            if name.startswith("_") or typing.is_typeddict(value):
                continue
            if _is_ours(value) and (isinstance(value, type) or inspect.isfunction(value)):
                found[label] = _parameters(value)
                if isinstance(value, type):
                    found |= members(label, value)
            elif imported_too or name in assigned:
                found[label] = None
    return found | members("load()", results) | members("measure()", orchestrator.measure())


def constants():
    records = importlib.import_module("orchestrator.records")
    return {name: list(getattr(records, name)) for name in ("KNOBS", "ENDED", "RUN_COLUMNS")}


def errors():
    """What catches each error, and the status with which it ends a command."""
    module = importlib.import_module("orchestrator.errors")
    kinds = [
        kind for kind in vars(module).values() if isinstance(kind, type) and issubclass(kind, module.SweepctlError)
    ]
    return {kind.__name__: [f"exit {kind.exit_status}", *(base.__name__ for base in kind.__mro__)] for kind in kinds}

"""Checking a spec's parameters against the built-in workloads."""

from typing import Any

from orchestrator import boot
from orchestrator.errors import InputError, suggest
from orchestrator.hardware import GpuInfo
from orchestrator.records import Params, params_text

WHICH = "workload"
"""The parameter that names the workload, when a sweep covers several."""


def catalogue() -> Any:
    """The `workloads.catalogue` module: ours, even beside a user's own `workloads/`."""
    boot.pin("workloads")
    from workloads import catalogue

    return catalogue


def find(name: str) -> Any:
    try:
        return catalogue().find(name)
    except KeyError:
        raise InputError(f"workload.builtin: there is no {name!r}. {suggest(name, catalogue().names())}") from None
    except ImportError as error:
        raise InputError(f"workload.builtin: {name!r} cannot be loaded ({error}). Reinstall its package.") from None


def resolve(names: list[str], params: Params) -> tuple[str, Params]:
    """The workload that a point runs, and its own parameters."""
    return str(params.get(WHICH, names[0])), {name: value for name, value in params.items() if name != WHICH}


def builtin_metrics(names: list[str]) -> set[str]:
    return {metric for name in names for metric in find(name).metric_names()}


def builtin_combinations(names: list[str], combinations: list[Params], gpu: GpuInfo) -> list[Params]:
    """Each workload with the parameters that apply to it."""
    workloads = {name: find(name) for name in names}
    known = {param for workload in workloads.values() for param in workload.parameters()}
    if unknown := set(combinations[0]) - known:
        name = min(unknown)
        raise InputError(f"sweep.params.{name}: {', '.join(names)} has no such parameter. {suggest(name, known)}")
    found = []
    for name, workload in workloads.items():
        applicable = workload.parameters()
        for combination in combinations:
            params = {key: value for key, value in combination.items() if key in applicable}
            try:
                needed = workload(params).device_bytes()
            except ValueError as error:
                raise InputError(f"sweep.params of {name}: {error}.") from None
            if gpu.memory_bytes is not None and needed > gpu.memory_bytes:
                raise InputError(
                    f"sweep.params: {name} with {params_text(params)} needs {needed / 2**30:.1f} GiB, "
                    f"and {gpu} has {gpu.memory_bytes / 2**30:.1f}. Choose a smaller size."
                )
            found.append({WHICH: name, **params} if len(names) > 1 else params)
    return found

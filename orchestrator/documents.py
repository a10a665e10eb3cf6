"""The two JSON documents that are stored with a sweep, as types. docs/database.md describes them.

They stay dictionaries, so that whatever any release stored passes through whole. Any key may be missing.
"""

from typing import Any, TypedDict


class StoredWorkload(TypedDict, total=False):
    """The keys of `spec.workload.Workload` that are read without checking the spec again."""

    command: list[str]
    builtin: list[str]
    env: dict[str, str]
    attach: list[int | str]
    metrics: dict[str, Any]
    window: str
    progress: dict[str, Any]
    server: dict[str, Any]
    work: str
    rate: str


class StoredSpec(TypedDict, total=False):
    """A `spec.model.Spec` after its checks. An imported sweep has none."""

    name: str
    seed: int
    gpus: list[int | str]
    workload: StoredWorkload
    sweep: dict[str, Any]
    search: dict[str, Any]
    goal: dict[str, Any]
    protocol: dict[str, Any]
    schedule: dict[str, Any]
    sensors: dict[str, dict[str, Any]]


class Provenance(TypedDict, total=False):
    """Where a sweep's figures come from, and what has been done with it."""

    study: str
    series: str
    host: str
    versions: dict[str, str]
    simulate: str | None
    gpus: list[dict[str, Any]]
    """Each card's `GpuInfo`, as the sweep found it."""
    gpu_indices: list[int]
    resolved: dict[str, list[float]]
    """For each knob, every value that the sweep may set."""
    return_lock_mhz: list[int] | None
    sensors: dict[str, dict[str, Any]]
    """How each card's power sensor behaved, by UUID."""
    baseline_moved: bool
    counted: StoredWorkload
    """The `work` or `rate` that its runner recognised in the job's output."""
    borrowed: bool
    """Its owner's own process measured it, on the daemon's setters."""
    recurs_at: float
    extension: dict[str, Any]
    """Its latest `Sitting`."""
    history: list[dict[str, Any]]
    """What each extension added."""
    tags: list[str]
    labelled_at: float
    extracted_from: str
    imported_from: str
    imported_columns: list[dict[str, Any]]
    stored_on: str

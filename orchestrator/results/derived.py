"""Sweeps that no runner measured: imported, read anew from kept output, or profiled."""

import dataclasses
import socket
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from orchestrator import __version__
from orchestrator.errors import InputError
from orchestrator.importing.table import Recorded
from orchestrator.paths import Home
from orchestrator.processes import Identity
from orchestrator.records import Run, Sample, Sweep, new_id
from orchestrator.results.loaded import Results
from orchestrator.results.sources import Local
from orchestrator.spec.model import WORK_METRICS, Spec
from orchestrator.store.store import Store
from orchestrator.sweep import verdict
from orchestrator.sweep.bench import run_name
from orchestrator.sweep.extract import Output, extract


def own_store() -> Store:
    return Local(Home.find()).store


def finished_sweep(name: str, origin: str, runs: int, **more: Any) -> Sweep:
    now, owner = time.time(), Identity.of_caller().name
    name = " ".join("".join(filter(str.isprintable, name)).split())[:200] or origin
    sweep = Sweep(
        new_id(),
        name,
        "done",
        None,
        origin,
        owner,
        runs_planned=runs,
        runs_done=runs,
        created_at=now,
        ended_at=now,
        **more,
    )
    sweep.provenance |= {"versions": {"sweepctl": __version__}, "stored_on": socket.gethostname()}
    return sweep


def store_imported(
    recorded: list[Recorded], name: str | None, path: Path, samples: Callable[[str], Iterable[Sample]]
) -> list[Sweep]:
    store, stored = own_store(), []
    several_gpus = len({one.gpu for one in recorded}) > 1
    for one in recorded:
        parts = [name] if name and len(recorded) == 1 else [name, one.gpu * several_gpus, one.workload]
        origin = "simulated" if one.simulated else "imported"
        sweep = finished_sweep("-".join(filter(None, parts)), origin, len(one.runs), gpu_name=one.gpu or None)
        sweep.provenance["imported_from"] = path.resolve().name
        store.add_whole(
            sweep, ((run, samples(run.details["file"]) if "file" in run.details else ()) for run in one.runs)
        )
        stored.append(sweep)
    return stored


def extract_again(results: Results, spec: Spec) -> tuple[Sweep, list[str]]:
    old, workload = results.sweep, spec.workload
    if not (workload and workload.command and old.spec.get("workload", {}).get("command") and old.origin == "measured"):
        raise InputError("Only a measured sweep of a command has output to read again, and the spec must have one too.")
    measured_as = old.provenance.get("extracted_from", old.id)
    stale = {*old.spec["workload"].get("metrics", ()), *WORK_METRICS}
    runs, warnings = [run for run in results.attempts if run.status == "finished"], []
    for run in runs:
        outputs = [Output(**output) for output in results.source.output(measured_as, run_name(run))]
        found, notes = extract(workload.metrics, outputs)
        run.metrics = {name: value for name, value in run.metrics.items() if name not in stale} | found
        run.flags = [flag for flag in run.flags if flag not in ("metric_missing", "rule_failed")]
        verdict.judge_metrics(run, workload)
        verdict.conclude(run)
        warnings += [*notes, *([run.error] if run.error else [])]
    record = spec.for_the_record()
    reading = {key: record["workload"].get(key) for key in ("metrics", "work", "valid_if")}
    corrected = old.spec | {"workload": old.spec["workload"] | reading, "goal": record["goal"]}
    new = dataclasses.replace(old, id=new_id(), created_at=time.time(), spec=corrected, runs_done=len(runs))
    new.provenance = old.provenance | {"extracted_from": measured_as}
    new.state, new.reason, new.ended_at = "done", f"metrics read again from {old.id}, which is {old.state}", time.time()
    own_store().add_whole(new, ((run, results.source.samples(run.id or 0)) for run in runs))
    return new, list(dict.fromkeys(warnings))


def store_profile(name: str, run: Run, **about: Any) -> Sweep:
    """Counters get a sweep of their own, with no energy, so that they are never mixed with energy runs."""
    sweep = finished_sweep(name, "profiled", 1, **about)
    own_store().add_whole(sweep, [(run, ())])
    return sweep

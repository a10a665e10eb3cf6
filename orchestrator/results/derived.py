"""Sweeps that no runner measured: imported or profiled."""

import socket
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from orchestrator import __version__
from orchestrator.importing.table import Recorded
from orchestrator.paths import Home
from orchestrator.processes import Identity
from orchestrator.records import Run, Sample, Sweep, new_id
from orchestrator.results.sources import Local
from orchestrator.store.store import Store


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


def store_profile(name: str, run: Run, **about: Any) -> Sweep:
    """Counters get a sweep of their own, with no energy, so that they are never mixed with energy runs."""
    sweep = finished_sweep(name, "profiled", 1, **about)
    own_store().add_whole(sweep, [(run, ())])
    return sweep

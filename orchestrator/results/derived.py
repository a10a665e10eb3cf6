"""Sweeps that no runner measured: imported or profiled."""

import itertools
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator import __version__
from orchestrator.paths import Home
from orchestrator.processes import Identity
from orchestrator.records import Origin, Run, State, Sweep, new_id
from orchestrator.results.sources import Local
from orchestrator.store.store import SampleFields, Store

if TYPE_CHECKING:
    from orchestrator.importing.recorded import Imported, Recorded

LONGEST_NAME = 200


def own_store() -> Store:
    return Local(Home.find()).store


def finished_sweep(name: str, origin: str, runs: int, **more: Any) -> Sweep:
    """`more` holds other fields of Sweep."""
    now = time.time()
    printable = "".join(filter(str.isprintable, " ".join(name.split())))
    sweep = Sweep(
        id=new_id(),
        name=printable[:LONGEST_NAME].strip() or origin,
        state=State.DONE,
        origin=origin,
        owner=Identity.of_caller().name,
        runs_planned=runs,
        runs_done=runs,
        created_at=now,
        ended_at=now,
        **more,
    )
    sweep.provenance |= {"versions": {"sweepctl": __version__}, "stored_on": socket.gethostname()}
    return sweep


def _names(recorded: list["Recorded"], given: str | None) -> list[str]:
    """Cards that are known by UUID share their workload's name. GPUs that are known only by model do not."""
    models = ["" if one.gpu_uuid else one.gpu for one in recorded]
    if len(set(models)) == 1:
        models = [""] * len(recorded)
    own = [(model, one.workload) for model, one in zip(models, recorded, strict=True)]
    if given and len(set(own)) == 1:
        return [given] * len(recorded)
    return ["-".join(filter(None, (given, *parts))) for parts in own]


def store_imported(
    store: Store,
    imported: "Imported",
    name: str | None,
    path: Path,
    progress: Callable[[str, float], None],
) -> list[Sweep]:
    """The sweeps of one name form a study."""
    stored, studies = [], defaultdict[str, str](new_id)
    total, count = sum(len(one.runs) for one in imported.sweeps), itertools.count(1)

    def with_samples(runs: list[Run]) -> Iterator[tuple[Run, Iterable[SampleFields]]]:
        for run in runs:
            yield run, imported.samples_of(run)
            progress("Storing", next(count) / total)

    for one, own_name in zip(imported.sweeps, _names(imported.sweeps, name), strict=True):
        origin = Origin.SIMULATED if one.simulated else Origin.IMPORTED
        sweep = finished_sweep(own_name, origin, len(one.runs), gpu_name=one.gpu or None, gpu_uuid=one.gpu_uuid or None)
        sweep.provenance |= {
            "study": studies[own_name],
            "imported_from": path.resolve().name,
            "imported_columns": [column.to_json() for column in imported.columns],
        }
        store.add_whole(sweep, with_samples(one.runs))
        stored.append(sweep)
    return stored


def store_profile(name: str, run: Run, **about: Any) -> Sweep:
    """Counters get a sweep of their own, with no energy, so that they are never mixed with energy runs."""
    sweep = finished_sweep(name, Origin.PROFILED, 1, **about)
    own_store().add_whole(sweep, [(run, ())])
    return sweep

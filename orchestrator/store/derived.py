"""Sweeps that no runner measured: imported or profiled."""

import socket
import time
from typing import Any

from orchestrator import __version__
from orchestrator.processes import Identity
from orchestrator.records import LONGEST_NAME, Origin, Run, State, Sweep, new_id
from orchestrator.store.archive import own_store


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


def store_profile(name: str, run: Run, **about: Any) -> Sweep:
    """Counters get a sweep of their own, with no energy, so that they are never mixed with energy runs."""
    sweep = finished_sweep(name, Origin.PROFILED, 1, **about)
    own_store().add_whole(sweep, [(run, ())])
    return sweep

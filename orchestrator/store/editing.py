"""Changing a stored sweep's name and tags, and deleting it."""

import time
from collections.abc import Callable

import sqlalchemy as sa

from orchestrator.errors import no_such_sweep
from orchestrator.records import Labelled
from orchestrator.store.schema import runs, samples, sweeps
from orchestrator.store.store import Store, with_labels


def relabel(store: Store, sweep_id: str, name: str | None, retag: Callable[[list[str]], list[str]]) -> Labelled:
    """Give a sweep another name, unless that is None, and the tags that `retag` makes of its own."""

    def changed(own: Labelled) -> Labelled:
        tags = retag(own.provenance.get("tags", []))
        return Labelled(name or own.name, {"tags": tags, "labelled_at": time.time()})

    return change_labels(store, sweep_id, changed)


def change_labels(store: Store, sweep_id: str, change: Callable[[Labelled], Labelled]) -> Labelled:
    this = sweeps.c.id == sweep_id
    with store.database.writing() as connection:
        query = sa.select(sweeps.c.name, sweeps.c.spec, sweeps.c.provenance).where(this).with_for_update()
        if (row := connection.execute(query).first()) is None:
            raise no_such_sweep(sweep_id)
        labels = change(Labelled.of(row.name, row.provenance))
        connection.execute(sweeps.update().where(this).values(with_labels(row.spec, row.provenance, labels)))
    return labels


def delete(store: Store, sweep_id: str) -> None:
    """The sweep with its runs and samples: all of it or none."""
    its_runs = runs.c.sweep_id == sweep_id
    with store.database.writing() as connection:
        connection.execute(samples.delete().where(samples.c.run_id.in_(sa.select(runs.c.id).where(its_runs))))
        connection.execute(runs.delete().where(its_runs))
        connection.execute(sweeps.delete().where(sweeps.c.id == sweep_id))

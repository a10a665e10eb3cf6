"""Changing a stored sweep's name and tags, and deleting it."""

from collections.abc import Callable

import sqlalchemy as sa

from orchestrator.errors import no_such_sweep
from orchestrator.store.schema import runs, samples, sweeps
from orchestrator.store.store import Store


def relabel(store: Store, sweep_id: str, name: str | None, retag: Callable[[list[str]], list[str]]) -> list[str]:
    """Give a sweep another name, unless that is None, and the tags that `retag` makes of its own. Returns those."""
    this = sweeps.c.id == sweep_id
    with store.database.writing() as connection:
        query = sa.select(sweeps.c.spec, sweeps.c.provenance).where(this).with_for_update()
        if (row := connection.execute(query).first()) is None:
            raise no_such_sweep(sweep_id)
        tags = retag(row.provenance.get("tags", []))
        update = sweeps.update().where(this).values(provenance=row.provenance | {"tags": tags})
        if name is not None:
            update = update.values(name=name, spec=row.spec | {"name": name} if "name" in row.spec else row.spec)
        connection.execute(update)
    return tags


def delete(store: Store, sweep_id: str) -> None:
    """The sweep with its runs and samples: all of it or none."""
    its_runs = runs.c.sweep_id == sweep_id
    with store.database.writing() as connection:
        connection.execute(samples.delete().where(samples.c.run_id.in_(sa.select(runs.c.id).where(its_runs))))
        connection.execute(runs.delete().where(its_runs))
        connection.execute(sweeps.delete().where(sweeps.c.id == sweep_id))

"""Finding the sweeps that an id or a name means."""

import sqlalchemy as sa

from orchestrator import studies
from orchestrator.errors import no_such_sweep
from orchestrator.records import Sweep
from orchestrator.store.schema import sweeps
from orchestrator.store.store import BRIEF, Store, storable_text

_STUDY = sweeps.c.provenance["study"].as_string()
_SHOWN = ("study", "tags", "gpu_indices")
"""What is read of the provenance, most of which is bulky."""


def _newest(connection: sa.Connection, limit: int | None, *conditions: sa.ColumnElement[bool]) -> list[Sweep]:
    query = sa.select(*BRIEF, *(sweeps.c.provenance[key].label(key) for key in _SHOWN))
    query = query.where(*conditions).order_by(sweeps.c.created_at.desc()).limit(limit)
    return [
        Sweep(**{column.name: row[column.name] for column in BRIEF}, provenance={key: row[key] for key in _SHOWN})
        for row in connection.execute(query).mappings()
    ]


def _candidates(connection: sa.Connection, reference: str, caller: str) -> list[Sweep]:
    if exact := _newest(connection, 1, sweeps.c.id == reference):
        return exact
    named = sweeps.c.name == reference
    for newest in _newest(connection, 1, named, sweeps.c.owner == caller) or _newest(connection, 1, named):
        if study := newest.provenance["study"]:
            return _newest(connection, None, named, sweeps.c.owner == newest.owner, study == _STUDY)
        return _newest(connection, None, named, sweeps.c.created_at > newest.created_at - studies.ONE_SUBMISSION_S)
    if studies.ID_PREFIX.fullmatch(reference):
        return _newest(connection, 2, sweeps.c.id.startswith(reference))
    return []


def find(store: Store, reference: str, caller: str) -> list[Sweep]:
    """The sweeps, oldest first and without their specs, by the rule of `studies.resolve`."""
    text, caller = storable_text(reference), storable_text(caller)
    with store.database.reading() as connection:
        found = studies.resolve(_candidates(connection, text, caller), text, caller)
    if not found:
        raise no_such_sweep(reference)
    return found

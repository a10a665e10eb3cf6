"""Finding the sweeps that an id or a name means."""

import json

import sqlalchemy as sa

from orchestrator import studies
from orchestrator.errors import no_such_sweep
from orchestrator.records import Sweep
from orchestrator.store.schema import sweeps
from orchestrator.store.store import ESCAPE, MASKED_ESCAPE, Store, briefs, listed, storable_text


def _candidates(connection: sa.Connection, reference: str, caller: str) -> list[Sweep]:
    if exact := briefs(connection, sweeps.c.id == reference):
        return exact
    named = sweeps.c.name == reference
    for newest in briefs(connection, named, sweeps.c.owner == caller, limit=1) or briefs(connection, named, limit=1):
        if study := newest.provenance["study"]:
            of_study = listed(connection, "study") == json.dumps(study).replace(ESCAPE, MASKED_ESCAPE)
            return briefs(connection, named, sweeps.c.owner == newest.owner, of_study)
        return briefs(connection, named, sweeps.c.created_at > newest.created_at - studies.ONE_SUBMISSION_S)
    if studies.ID_PREFIX.fullmatch(reference):
        return briefs(connection, sweeps.c.id.startswith(reference), limit=2)
    return []


def find(store: Store, reference: str, caller: str) -> list[Sweep]:
    """The sweeps, oldest first and without their specs, by the rule of `studies.resolve`."""
    text, caller = storable_text(reference), storable_text(caller)
    with store.database.reading() as connection:
        found = studies.resolve(_candidates(connection, text, caller), text, caller)
    if not found:
        raise no_such_sweep(reference)
    return found

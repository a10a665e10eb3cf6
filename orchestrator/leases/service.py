"""The leases service: the records of leases, in the spool while they may change and then in the database."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from orchestrator.errors import DeniedError, InputError, NotFoundError, SweepctlError, UnavailableError
from orchestrator.leases.packed import PAGE, PackedLease, merged, unpack
from orchestrator.leases.records import LeaseRecord, Selection
from orchestrator.leases.spool import LeaseSpool
from orchestrator.records import Json
from orchestrator.store.archive import Archive
from orchestrator.transport import Pages, Request, Route
from orchestrator.units import finite
from orchestrator.users import user_name

LARGEST_LIMIT = 2**31 - 1
QUICK_S = 1.0
TIMEOUT_S = 30.0
MOST_WITH_DETAILS = 2
"""Of the records with their details that one request gets: enough to show that the start of an id is ambiguous."""


async def flush_lease_spool(spool: LeaseSpool, archive: Archive) -> None:
    if not spool.entries:
        return
    from orchestrator.leases.store import put_lease

    try:
        await archive.write(spool.copy_to, lambda lease: put_lease(archive.store.database, lease))
    except (SweepctlError, OSError) as error:
        spool.problem = f"The records of {len(spool.entries)} leases are kept on this node for now. {error}"
    else:
        spool.problem = None


def check_tuning_deletable(lease: LeaseRecord, uid: int) -> None:
    """Deleting it touches no GPU, so the owner in its record is trusted."""
    label = f"{lease.name} ({lease.id})"
    if not lease.kind.is_tuning:
        raise InputError(f"{label} is no tuning. The records of other leases are kept.")
    if uid != 0 and lease.owner != user_name(uid):
        raise DeniedError(f"{label} belongs to {lease.owner}. Only they or root may do that.")
    if lease.ended_at is None:
        raise InputError(f"{label} is {lease.state} on {lease.host}. Delete it once its job has ended.")


def _still_open(lease: LeaseRecord) -> InputError:
    return InputError(f"The record of {lease.name} ({lease.id}) is still being written. Try again once its job ends.")


def _selection(request: Request) -> Selection:
    query, limit = request.query, min(request.number("limit", 0), LARGEST_LIMIT)
    for name in ("since", "before_at"):
        if name in query and finite(query[name]) is None:
            raise InputError(f"{name} must be a time in seconds since 1970.")
    named = {name: query.get(name) for name in ("id", "name", "kind", "owner")}
    before = (float(query["before_at"]), query.get("before_id", "")) if "before_at" in query else None
    return Selection(**named, since=finite(query.get("since")), limit=limit if limit > 0 else None, before=before)


class LeasesService:
    def __init__(self, archive: Archive, spool: LeaseSpool, lent_here: Callable[[], list[LeaseRecord]] = list) -> None:
        """`lent_here` gives the leases of this process's own lender, which are newer than their files."""
        self._archive, self._spool, self._lent_here = archive, spool, lent_here

    def routes(self) -> list[Route]:
        return [
            Route("GET", "leases", self.listing),
            Route("GET", "lease-rows", self.rows),
            Route("GET", "leases/{id}", self.one),
            Route("POST", "leases/{id}/delete", self.delete),
        ]

    def _recent(self) -> list[LeaseRecord]:
        """All that the database may lack. They are read first, since one may move there at any moment."""
        return [*(entry.record for entry in self._spool.read_others()), *self._lent_here()]

    async def _page(self, selection: Selection) -> list[PackedLease]:
        """A lease that is in force can be found by its id while the database is away."""
        archive, recent, stored = self._archive, selection.among(self._recent()), []
        if archive.has_database:
            from orchestrator.leases.store import packed_leases

            timeout_s = QUICK_S if selection.id and recent else TIMEOUT_S
            with contextlib.suppress(UnavailableError) if selection.id and recent else contextlib.nullcontext():
                stored = await archive.ask(packed_leases, archive.store.database, selection, timeout_s=timeout_s)
        return merged(stored, recent, selection.limit)

    async def rows(self, request: Request) -> list[PackedLease]:
        """One page of the listing."""
        selection = _selection(request)
        return await self._page(
            replace(selection, limit=min(selection.limit or PAGE, MOST_WITH_DETAILS if selection.id else PAGE))
        )

    async def listing(self, request: Request) -> list[Json] | Pages:
        selection = replace(_selection(request), id=None)
        if request.number("active", 0):
            return [lease.to_json() for lease in selection.among(self._recent()) if lease.ended_at is None]
        return self._pages(selection)

    async def _pages(self, selection: Selection) -> Pages:
        left = selection.limit or LARGEST_LIMIT
        while left:
            page = unpack(await self._page(replace(selection, limit=min(left, PAGE))))
            yield [lease.to_json() for lease in page]
            if len(page) < PAGE:
                return
            selection, left = replace(selection, before=(page[-1].created_at, page[-1].id)), left - len(page)

    async def _named(self, request: Request) -> LeaseRecord:
        start = request.path["id"]
        found = unpack(await self._page(Selection(id=start, limit=MOST_WITH_DETAILS)))
        if not found:
            raise NotFoundError(f"There is no lease {start[:40]}.")
        if len(found) > 1:
            raise InputError(f"Several leases start with {start}. Give more of the id.")
        return found[0]

    async def one(self, request: Request) -> Json:
        return (await self._named(request)).to_json()

    async def delete(self, request: Request) -> Json:
        from orchestrator.leases.store import delete_lease

        archive, spool, lease = self._archive, self._spool, await self._named(request)
        check_tuning_deletable(lease, request.caller.uid)
        spool.find(lease.id)
        await flush_lease_spool(spool, archive)
        if lease.id in spool.entries:  # it would be copied to the database again
            raise UnavailableError(spool.problem) if spool.problem else _still_open(lease)
        await archive.write(delete_lease, archive.store.database, lease.id)
        return {"deleted": [lease.id]}

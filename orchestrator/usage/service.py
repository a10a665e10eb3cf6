"""The usage service: the account's sums, and the jobs that are on each card now."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from orchestrator.errors import InputError
from orchestrator.paths import Home
from orchestrator.records import Json
from orchestrator.store.archive import Archive
from orchestrator.transport import Request, Route, Transport, transports
from orchestrator.units import finite
from orchestrator.usage.ledger import NodeLedger
from orchestrator.usage.records import GROUPINGS, Period

TIMEOUT_S = 55.0
"""Within the time for which a client waits."""


async def _nothing() -> None:
    pass


async def _one_by_one(pages: Sequence[str]) -> AsyncIterator[list[str]]:
    for page in pages:
        yield [page]


class UsageService:
    def __init__(
        self, archive: Archive, ledger: NodeLedger | None = None, flush: Callable[[], Awaitable[None]] = _nothing
    ) -> None:
        """`flush` brings the database up to date with the daemon's `ledger`."""
        self._archive, self._ledger, self._flush = archive, ledger, flush

    def routes(self) -> list[Route]:
        return [Route("GET", "usage-sums", self.sums), Route("GET", "jobs", self.jobs)]

    async def sums(self, request: Request) -> AsyncIterator[list[str]]:
        query, archive = request.query, self._archive
        if query.get("by") not in GROUPINGS:
            raise InputError(f"by must be one of {', '.join(GROUPINGS)}.")
        for name in Period._fields:
            if name in query and finite(query[name]) is None:
                raise InputError(f"{name} must be a time in seconds since 1970.")
        if not archive.has_database:
            return _one_by_one([])
        from orchestrator.usage.store import summed_usage

        await self._flush()
        period = Period(*(finite(query.get(name)) for name in Period._fields))
        wanted = {name: query[name] for name in ("owner", "name", "job", "host") if name in query}
        pages = await archive.ask(
            summed_usage, archive.store.database, query["by"], period, wanted, timeout_s=TIMEOUT_S
        )
        return _one_by_one(pages)

    async def jobs(self, _: Request) -> list[Json]:
        return [
            share.job._asdict() | {"gpu_uuid": uuid, "fraction": share.fraction, "note": share.note}
            for uuid, share in (self._ledger.jobs() if self._ledger else ())
        ]


def usage_service() -> Transport:
    """Only a daemon writes the account, so the caller's own database is read only where none answers."""
    home = Home.find()
    return transports(home, lambda: UsageService(Archive(home)).routes())[0]

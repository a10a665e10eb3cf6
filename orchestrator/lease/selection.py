"""Which leases a reader wants."""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter

from orchestrator.lease.records import LeaseRecord


@dataclass(frozen=True)
class Selection:
    id: str | None = None
    """An id or its start. Only a selection by id carries the accounts' details."""
    name: str | None = None
    kind: str | None = None
    owner: str | None = None
    since: float | None = None
    """Those that had not ended by this time."""
    limit: int | None = None
    before: tuple[float, str] | None = None
    """The time of creation and the id of the last lease on the page before."""

    def holds_for(self, lease: LeaseRecord) -> bool:
        if self.id is not None and not lease.id.startswith(self.id):
            return False
        if self.since is not None and lease.ended_at is not None and lease.ended_at < self.since:
            return False
        if self.before is not None and (lease.created_at, lease.id) >= self.before:
            return False
        return all(
            wanted in (None, value)
            for wanted, value in ((self.name, lease.name), (self.kind, lease.kind), (self.owner, lease.owner))
        )

    def among(self, leases: Iterable[LeaseRecord]) -> list[LeaseRecord]:
        """Newest first. Of two records of one lease, the later in `leases` counts."""
        latest = {lease.id: lease for lease in leases}
        found = sorted(filter(self.holds_for, latest.values()), key=attrgetter("created_at", "id"), reverse=True)
        found = found[: self.limit]
        return found if self.id else [lease.without_details() for lease in found]

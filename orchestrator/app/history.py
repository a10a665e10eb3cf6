"""Searching all the sweeps and leases on record."""

from orchestrator.app import following, leasing
from orchestrator.app.filtering import Filter
from orchestrator.app.overview import Work
from orchestrator.errors import InputError, suggest
from orchestrator.lease.records import LeaseKind
from orchestrator.lease.selection import Selection
from orchestrator.status import Status

KINDS = ("sweep", "tuning", "lease")


def kind_of(work: Work) -> str:
    if isinstance(work, Status):
        return "sweep"
    return "tuning" if work.kind == LeaseKind.TUNE else "lease"


def _text_of(work: Work) -> str:
    tags = work.tags if isinstance(work, Status) else []
    fields = (work.id, work.name, work.owner, work.host, work.gpu_name, work.origin, work.state, *tags)
    return "\n".join(filter(None, fields)).casefold()


def _has(work: Work, word: str) -> bool:
    # Any few digits are likely to be somewhere in a UUID, so only its start counts.
    in_uuid = word.startswith("gpu-") and any(uuid.casefold().startswith(word) for uuid in work.uuids)
    return in_uuid or word in _text_of(work)


def search(words: str, kind: str | None, wanted: Filter) -> list[Work]:
    """Newest first. Each word must be a part of the id, name, owner, node, GPU, origin, state or a tag."""
    if kind is not None and kind not in KINDS:
        raise InputError(f"kind: {kind[:60]!r} is not known. {suggest(kind, KINDS)}")
    found: list[Work] = []
    if kind in (None, "sweep"):
        found += following.listing(everything=True, wanted=wanted).statuses
    if kind != "sweep":
        leases = filter(wanted.passes, leasing.recorded_leases(Selection()))
        found += [lease for lease in leases if lease.kind != LeaseKind.SWEEP and kind in (None, kind_of(lease))]
    each_word = words.casefold().split()
    return sorted((w for w in found if all(_has(w, word) for word in each_word)), key=lambda work: -work.created_at)

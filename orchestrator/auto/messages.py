"""What passes between the daemon and the node's watcher. Hanging up means "end the tunings, and report once more"."""

from typing import NamedTuple

from orchestrator.leases.records import LeaseRecord
from orchestrator.spec.policy import Config
from orchestrator.usage.records import CardReading, NodeJob


class NodeOrder(NamedTuple):
    """The daemon sends one at the start, and another whenever it would differ."""

    home: str
    config: Config
    taken: frozenset[str] = frozenset()
    """The UUIDs of the cards that a sweep is running on, or that somebody has asked a lease for."""


class Tuned(NamedTuple):
    """An adopted job's account so far."""

    job: NodeJob
    uid: int
    lease: LeaseRecord


class NodeReport(NamedTuple):
    readings: list[CardReading]
    tuned: list[Tuned]
    problems: list[str]

"""Who is on the other end of the socket, by the kernel's word and never by their own."""

import array
import os
import socket
import struct
import time
from dataclasses import dataclass

from orchestrator.errors import DeniedError
from orchestrator.records import Json, Sweep
from orchestrator.scheduler.tickets import Ticket
from orchestrator.spec.privacy import for_others
from orchestrator.users import user_name

_SO_PEERGROUPS = 59
BURST_S = 10.0


@dataclass
class Peer:
    pid: int
    uid: int
    gid: int
    groups: list[int]

    @classmethod
    def of(cls, connection: socket.socket) -> "Peer":
        pid, uid, gid = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        try:
            groups = array.array("I", connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024)).tolist()
        except OSError:  # an old kernel, or over 256 groups: fewer rights are safe
            groups = [gid]
        return cls(pid, uid, gid, groups)

    def owns(self, ticket: Ticket | None) -> bool:
        return self.uid == 0 or (ticket is not None and ticket.identity.uid == self.uid)

    def view_of(self, sweep: Sweep) -> Json:
        is_own = self.uid in (0, os.geteuid()) or sweep.owner == user_name(self.uid)
        if is_own:
            return vars(sweep)
        return vars(sweep) | {"spec": for_others(sweep.spec), "provenance": for_others(sweep.provenance)}

    def must_own(self, ticket: Ticket) -> None:
        if not self.owns(ticket):
            raise DeniedError(f"{ticket.name} ({ticket.id}) belongs to {ticket.owner}. Only they or root may do that.")

    def must_be_able_to_run(self) -> None:
        if os.geteuid() != 0 and self.uid not in (0, os.geteuid()):
            raise DeniedError(
                "This daemon does not run as root, so it cannot run work as you. Use the system's service."
            )


class RateLimit:
    """A token bucket for each user."""

    def __init__(self, per_s: float) -> None:
        self._per_s = per_s
        self._buckets: dict[int, tuple[float, float]] = {}

    def allows(self, uid: int) -> bool:
        now_s, most = time.monotonic(), max(1.0, self._per_s * BURST_S)
        tokens, then_s = self._buckets.get(uid, (most, now_s))
        tokens = min(most, tokens + (now_s - then_s) * self._per_s)
        allowed = tokens >= 1
        self._buckets[uid] = (tokens - 1 if allowed else tokens, now_s)
        return allowed

"""Whether a leased GPU has a process that is not its borrower's."""

import contextlib
import time
from collections.abc import Sequence

import psutil

from orchestrator import processes
from orchestrator.gpu.device import Client, Gpu, works_unlisted
from orchestrator.scheduler.holder_messages import Order
from orchestrator.sweep.neighbours import Claims, Resident, listing, residents

UNSEEN_GRACE_S = 2.0
"""The driver lists a process for a moment after its end, when nobody can say any more whose it was."""


class Trespass:
    def __init__(self, gpus: Sequence[Gpu], order: Order) -> None:
        self._gpus, self._order = gpus, order
        self._claims = Claims(order.attach, order.ignore)
        self._welcome: set[Client] = set()
        self._unseen_since_s: dict[int, float] = {}
        self._in_container = processes.in_container()

    def _family(self) -> set[int]:
        """The borrower's process and all that it has started, under whichever user."""
        with contextlib.suppress(psutil.Error):
            if (pid := self._order.job_pid or self._order.pid) is not None:
                return {pid, *(one.pid for one in psutil.Process(pid).children(recursive=True))}
        return set()

    def _is_welcome(self, resident: Resident) -> bool:
        is_harmless = resident.ignored and not resident.may_serve_others(self._order.uid)
        if resident.uid == self._order.uid or is_harmless or self._claims.names(resident.pid):
            return True
        # As in a sweep, only root may slow down what another user draws.
        return (resident.graphics and self._order.privileged) or resident.pid in self._family()

    def _overdue(self, unseen: list[Resident], granted: bool) -> list[Resident]:
        now_s = time.monotonic()
        self._unseen_since_s = {one.pid: self._unseen_since_s.get(one.pid, now_s) for one in unseen}
        if not granted:
            return unseen
        # In a container the driver lists the job under its number outside, which we cannot see.
        if unseen and self._in_container and self._order.privileged and len(unseen) <= len(self._family()):
            return []
        return [one for one in unseen if now_s - self._unseen_since_s[one.pid] > UNSEEN_GRACE_S]

    def _has_hidden_work(self, gpu: Gpu, clients: Sequence[Client]) -> bool:
        """The borrower's own MPS server accounts for its work, and root's may carry anyone's."""
        own_uids = {self._order.uid} - {0}
        listed = residents(clients, self._order.ignore)
        return all(one.ignored and one.uid not in own_uids for one in listed) and works_unlisted(gpu)

    def look(self, granted: bool) -> str | None:
        """Why the GPUs may not be changed now, if so."""
        lists = [(gpu, gpu.clients()) for gpu in self._gpus]
        present = {client for _, clients in lists for client in clients or ()}
        self._welcome &= present
        others: dict[int, Resident] = {}
        for client in present - self._welcome:
            [resident] = residents([client], self._order.ignore)
            if self._is_welcome(resident):
                self._welcome.add(client)
            else:
                others[client.pid] = resident
        unseen = [resident for resident in others.values() if resident.uid is None]
        excused = set(unseen) - set(self._overdue(unseen, granted))
        for gpu, clients in lists:
            if clients is None and "*" not in self._order.attach:
                return (
                    f"The processes on {gpu.info} cannot be listed, so it may be in use by someone else. "
                    "If it is yours alone, root can add --attach '*'."
                )
            if not granted and "*" not in self._order.attach and self._has_hidden_work(gpu, clients or ()):
                return (
                    f"{gpu.info} is busy with work whose process is not listed here, such as another container's. "
                    "If that is yours, root can add --attach '*'."
                )
            if strangers := {others[one.pid] for one in clients or () if one.pid in others} - excused:
                return f"{gpu.info} is in use by {listing(strangers)}."
        return None

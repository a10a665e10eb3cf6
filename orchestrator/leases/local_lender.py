"""Lending GPUs to this very process, where there is no daemon. It is the daemon's own machinery, on a thread."""

import asyncio
import contextlib
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any, TypeVar

from orchestrator import boot
from orchestrator.errors import SweepctlError
from orchestrator.gpu.quarantine import Quarantine
from orchestrator.holds.keeper import HoldKeeper
from orchestrator.leases.events import Cause, Ended, Event
from orchestrator.leases.loan import Borrower, LenderContext
from orchestrator.leases.queue import LeaseQueue
from orchestrator.leases.records import Account, Applied, Asked, Terms
from orchestrator.leases.spool import LeaseSpool
from orchestrator.paths import Home
from orchestrator.processes import ProcessId
from orchestrator.spec.policy import Site

T = TypeVar("T")
LOOK_AROUND_S = 1.0


class LocalLender:
    def __init__(self, home: Home, terms: Terms) -> None:
        self._home = home
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._woken = asyncio.Event()
        site = Site(home.config)
        HoldKeeper(home, site).publish()
        lending = LenderContext(
            home, site, LeaseSpool(home), Quarantine(lambda: site.config.driver_timeout_s, lambda _: None)
        )
        self._leases = LeaseQueue(lending, self._woken.set)
        uid = os.geteuid() if terms.for_uid is None else terms.for_uid
        self._borrower = Borrower(uid, ProcessId.ours(), privileged=True, through_daemon=False)
        self._loan = self._leases.ask(terms, self._borrower, self._events.put)
        self._loop = asyncio.new_event_loop()
        self._serving = self._loop.create_task(self._serve())
        self._thread = threading.Thread(target=self._run, name="sweepctl-lender", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(asyncio.wait([self._serving]))

    async def _serve(self) -> None:
        while True:
            self._leases.look_around()
            for loan in self._leases.waiting():
                self._leases.consider(loan, time.time(), {})
            self._woken.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), LOOK_AROUND_S)

    def _result_of(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _soon(self, call: Callable[..., object], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # it has been closed
            self._loop.call_soon_threadsafe(call, *arguments)

    def events(self) -> Iterator[Event]:
        while not isinstance(event := self._events.get(), Ended):
            yield event
        yield event

    def apply(self, lease_id: str, setting: Asked) -> Applied:
        return self._result_of(self._loan.apply(setting))

    def report(self, lease_id: str, account: Account) -> None:
        async def enter() -> None:
            self._leases.account(lease_id, self._borrower.uid, account)

        self._result_of(enter())

    def release(self) -> None:
        self._soon(self._leases.end, self._loan, Cause.RELEASED, "")

    def close(self) -> None:
        """The record is safe in the spool, so nobody need wait for the database."""
        self._soon(self._serving.cancel)
        self._thread.join(LOOK_AROUND_S)
        if not self._loan.granted:
            return
        command = boot.command(__name__, str(self._home.root), str(self._home.config), self._loan.record.id)
        nowhere = subprocess.DEVNULL
        with contextlib.suppress(OSError):
            copier = subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere, start_new_session=True)
            threading.Thread(target=copier.wait, daemon=True).start()


def main() -> None:
    """Copy one lease to the database, with all that dead lenders have left."""
    from orchestrator.leases.store import put_lease
    from orchestrator.store.database import Database, database_url

    root, config, lease_id = sys.argv[1:]
    home = Home.at(Path(root))
    spool = LeaseSpool(home)
    spool.adopt_orphans()
    spool.find(lease_id)
    with contextlib.suppress(SweepctlError):
        database = Database(database_url(home, Site(Path(config)).config.database_url))
        spool.copy_to(lambda lease: put_lease(database, lease))

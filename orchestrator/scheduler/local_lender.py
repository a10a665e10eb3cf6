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

from orchestrator import boot, processes
from orchestrator.errors import SweepctlError
from orchestrator.lease.events import Cause, Ended, Event
from orchestrator.lease.records import Account, Applied, Asked, Terms
from orchestrator.paths import Home
from orchestrator.scheduler.holds_keeper import HoldKeeper
from orchestrator.scheduler.lease_book import Book
from orchestrator.scheduler.lease_terms import Borrower
from orchestrator.scheduler.leases import Leases
from orchestrator.scheduler.quarantine import Quarantine
from orchestrator.scheduler.site import Site
from orchestrator.scheduler.tenancy import Lending
from orchestrator.scheduler.tickets import Tie

T = TypeVar("T")
LOOK_AROUND_S = 1.0


class LocalLender:
    def __init__(self, home: Home, terms: Terms) -> None:
        self._home = home
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._woken = asyncio.Event()
        site = Site(home.config)
        HoldKeeper(home, site).publish()
        lending = Lending(home, site, Book(home), Quarantine(site, lambda _: None))
        self._leases = Leases(lending, self._woken.set)
        uid = os.geteuid() if terms.for_uid is None else terms.for_uid
        self._borrower = Borrower(uid, Tie(*processes.this_process()), privileged=True, through_daemon=False)
        self._tenancy = self._leases.ask(terms, self._borrower, self._events.put)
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
            for tenancy in self._leases.waiting():
                self._leases.consider(tenancy, time.time(), {})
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
        return self._result_of(self._tenancy.apply(setting))

    def report(self, lease_id: str, account: Account) -> None:
        async def enter() -> None:
            self._leases.account(lease_id, self._borrower.uid, account)

        self._result_of(enter())

    def release(self) -> None:
        self._soon(self._leases.end, self._tenancy, Cause.RELEASED, "")

    def close(self) -> None:
        """The record is safe in the book, so nobody need wait for the database."""
        self._soon(self._serving.cancel)
        self._thread.join(LOOK_AROUND_S)
        if not self._tenancy.granted:
            return
        command = boot.command(__name__, str(self._home.root), str(self._home.config), self._tenancy.record.id)
        nowhere = subprocess.DEVNULL
        with contextlib.suppress(OSError):
            copier = subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere, start_new_session=True)
            threading.Thread(target=copier.wait, daemon=True).start()


def main() -> None:
    """Copy one lease to the database, with all that dead lenders have left."""
    from orchestrator.store.database import Database, database_url
    from orchestrator.store.leases import put_lease

    root, config, lease_id = sys.argv[1:]
    home = Home.at(Path(root))
    book = Book(home)
    book.adopt_orphans()
    book.find(lease_id)
    with contextlib.suppress(SweepctlError):
        database = Database(database_url(home, Site(Path(config)).config.database_url))
        book.copy_to(lambda lease: put_lease(database, lease))

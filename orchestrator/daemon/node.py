"""The daemon's task that keeps the node's watcher running, and enters what it reports in the account."""

import asyncio
import contextlib
import gc
import json
import logging
import math
import socket
import time
from typing import IO, NamedTuple

from orchestrator.auto.messages import NodeOrder, NodeReport
from orchestrator.children import Child
from orchestrator.daemon.holds import HoldsTask
from orchestrator.errors import SweepctlError
from orchestrator.job.wrapper import LEAN
from orchestrator.leases.loan import Loan
from orchestrator.leases.records import LeaseKind
from orchestrator.paths import write_durably
from orchestrator.records import ACTIVE, State
from orchestrator.store.spool import WATCHING
from orchestrator.sweep.scheduling.supervisor import Supervisor
from orchestrator.usage import notices
from orchestrator.usage.ledger import NodeLedger
from orchestrator.usage.records import CardReading, NodeJob, Share, Usage
from orchestrator.usage.service import UsageService
from orchestrator.usage.store import put_usage

WATCHER = "orchestrator.auto.watcher"
TICK_S = 1.0
RESTART_S = (1.0, 60.0)
END_TIMEOUT_S = 8.0
STORE_PERIOD_S = 30.0
"""A kill of the daemon loses no more of the account than this."""
STORE_TIMEOUT_S = 10.0
FIRST_READING_S = 3.0
"""A job's first reading can begin this long before the job does."""
LAST_READING_S = 8.0
"""Readings come in batches, so a job's last can end this long after the last that was seen under its lease."""

log = logging.getLogger("sweepctl")


class _LeasedJob(NamedTuple):
    """What a job under a lease is entered as."""

    id: str
    name: str
    lease: str
    seen_at: float
    """When it last ran under that lease."""


class NodeTask:
    def __init__(self, supervisor: Supervisor, holds: HoldsTask, simulate: str | None) -> None:
        self._supervisor, self._holds, self._simulate = supervisor, holds, simulate
        self._queue, self._home = supervisor.queue, supervisor.home
        self.ledger = NodeLedger(socket.gethostname())
        self.service = UsageService(self._queue, self.ledger, self.store)
        self._watcher_problems: list[str] = []
        self._store_problem: str | None = None
        self._unstored_file = self._home.root / "usage.json"
        self._child: Child | None = None
        self._claim: IO[str] | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._storing = asyncio.Lock()
        self._closing = False
        self._under_leases: dict[str, _LeasedJob] = {}
        """By the job's own id. A job's last reading comes after its lease has ended."""

    @property
    def problems(self) -> list[str]:
        watcher = [f"The node's account is incomplete. {problem}" for problem in self._watcher_problems]
        return [*watcher, *filter(None, [self._store_problem])]

    def start(self) -> None:
        """Call it once the socket answers, since the watcher borrows through that."""
        if self._simulate:
            return
        try:
            with contextlib.suppress(FileNotFoundError):
                self.ledger.unstored = {row["id"]: Usage(**row) for row in json.loads(self._unstored_file.read_text())}
        except (OSError, ValueError, TypeError, KeyError) as error:
            self._queue.report(f"{self._unstored_file} is damaged, and the account lacks its rows: {error}")
        self._tasks = [asyncio.create_task(self._keep_watching()), asyncio.create_task(self._keep_storing())]

    async def stop(self) -> None:
        self._closing = True
        if self._child:
            self._child.hang_up()
            await asyncio.wait(self._tasks[:1], timeout=END_TIMEOUT_S)
        for task in self._tasks:
            task.cancel()
        await self.store()

    @property
    def _is_wanted(self) -> bool:
        return not self._closing and (self._supervisor.site.config.auto.mode != "off" or self._holds.keeper.has_total)

    async def _keep_watching(self) -> None:
        pause_s = RESTART_S[0]
        while not self._closing:
            if not self._is_wanted:
                self._watcher_problems = []
                await asyncio.sleep(TICK_S)
                continue
            began_s = time.monotonic()
            try:
                self._child = Child(WATCHER, LEAN, cwd="/")
                await self._follow(self._child)
            except Exception:
                log.exception("the node's watcher could not be followed")
            finally:
                if self._child:
                    self._child.kill()
                self._child = None
                self._claim_account(False)
                self.ledger.interrupt()
            if self._is_wanted:
                pause_s = (
                    RESTART_S[0] if time.monotonic() - began_s > 5 * RESTART_S[0] else min(2 * pause_s, RESTART_S[1])
                )
                self._watcher_problems = ["Its watcher has ended, and is being started again."]
                log.error("%s", self.problems[0])
                await asyncio.sleep(pause_s)

    async def _follow(self, child: Child) -> None:
        """Until it ends or falls silent."""
        site = self._supervisor.site
        ordered: NodeOrder | None = None
        while True:
            config, taken = site.config, self._taken()
            if not self._is_wanted:
                child.hang_up()
            elif ordered is None or config is not ordered.config or taken != ordered.taken:
                child.post(ordered := NodeOrder(str(self._home.root), config, taken))
            if self._is_wanted:
                self._claim_account(config.auto.mode != "off")
            try:
                report: NodeReport | None = await child.receive_on_loop(max(config.driver_timeout_s, END_TIMEOUT_S))
            except EOFError:
                return
            if report is None:
                return
            self._take(report)

    def _taken(self) -> frozenset[str]:
        leased = (
            loan.terms.gpus for loan in self._supervisor.leases.loans.values() if loan.terms.kind != LeaseKind.AUTO
        )
        swept = (ticket.uuids for ticket in self._queue.tickets.values() if ticket.state == State.RUNNING)
        return frozenset().union(*leased, *swept)

    def _claim_account(self, is_kept: bool) -> None:
        """While the lock is held, lenders leave their leases' energy to the account."""
        if is_kept and self._claim is None:
            with contextlib.suppress(OSError):
                self._claim = self._queue.spool.claim(WATCHING)
        elif not is_kept and self._claim:
            self._claim.close()
            self._claim = None

    def _as_entered(self, job: NodeJob) -> NodeJob:
        entered = self._under_leases.get(job.id)
        return job._replace(id=entered.id, name=entered.name) if entered else job

    def _runs_under(self, loan: Loan, reading: CardReading, share: Share) -> bool:
        """Other jobs of the same user may be on the card, and keep their own rows."""
        terms, process, job = loan.terms, loan.borrower.process, share.job
        if not loan.granted or reading.ended_at < (loan.record.granted_at or math.inf):
            return False
        if (terms.for_pid or (process and process.pid)) in share.lineage:
            return True
        if (job.id, job.owner) == (loan.job, loan.record.owner):
            return True
        if entered := self._under_leases.get(job.id):
            return entered.lease == loan.record.id
        # What a container's runtime starts for the lease is known only by its coming afterwards.
        before = self.ledger.latest.get(reading.uuid)
        return bool(terms.attach) and (before is None or all(one.job.id != job.id for one in before.shares))

    def _under_lease(self, reading: CardReading) -> CardReading:
        """All the steps under one `exec` or `tune` are one job of its name, so that its saving stands beside them."""
        for loan in self._supervisor.leases.loans.values():
            if loan.terms.kind in (LeaseKind.SWEEP, LeaseKind.AUTO) or reading.uuid not in loan.terms.gpus:
                continue
            for job in (share.job for share in reading.shares if self._runs_under(loan, reading, share)):
                loan.job = loan.job or job.id
                self._under_leases[job.id] = _LeasedJob(loan.job, loan.terms.name, loan.record.id, reading.ended_at)
                # `tune` asks for its lease only once the job has worked for a moment.
                process = loan.borrower.process
                began_at = process.started_at if process else loan.record.created_at
                self.ledger.rename(job, loan.terms.name, began_at - FIRST_READING_S)
        shares: dict[NodeJob, Share] = {}
        for job, fraction, note, _ in reading.shares:
            entered = self._as_entered(job)
            fraction += shares[entered].fraction if entered in shares else 0.0
            shares[entered] = Share(entered, fraction, "" if job.id in self._under_leases else note)
        return reading._replace(shares=list(shares.values()), split=reading.split if len(shares) > 1 else None)

    def _take(self, report: NodeReport) -> None:
        for problem in set(report.problems) - set(self._watcher_problems):
            log.warning("%s", problem)
        self._watcher_problems = report.problems
        if self._holds.keeper.has_total:
            tickets = [*self._queue.tickets.values(), *self._queue.spool.in_foreground()]
            self._holds.keeper.draws.swept = {uuid for one in tickets if one.state in ACTIVE for uuid in one.uuids}
        for reading in report.readings:
            power_w = None if reading.energy_j is None or not reading.time_s else reading.energy_j / reading.time_s
            self._holds.keeper.draws.add(reading.uuid, time.monotonic(), power_w, reading.limit_w)
            if self._claim:
                self.ledger.enter(self._under_lease(reading))
            self._under_leases = {
                job: one for job, one in self._under_leases.items() if reading.ended_at - one.seen_at < LAST_READING_S
            }
        for job, uid, lease in report.tuned:
            self.ledger.enter_tuning(job, lease)
            if lease.account.final:
                notices.leave(self._home, uid, job, lease)

    async def _keep_storing(self) -> None:
        gc.freeze()  # the libraries need not be walked again
        while True:
            await asyncio.sleep(STORE_PERIOD_S)
            await self.store()
            if self._child:
                gc.collect()  # see `auto.watcher.COLLECT_PERIOD_S`

    async def store(self) -> None:
        """Rows that the database does not take wait in a file."""
        async with self._storing:
            if not (rows := self.ledger.to_store()):
                return
            try:
                await asyncio.wait_for(self._queue.write(put_usage, self._queue.store.database, rows), STORE_TIMEOUT_S)
            except (SweepctlError, OSError) as error:
                self._store_problem = f"{len(rows)} rows of the account are kept on this node for now. {error}"
                with contextlib.suppress(OSError):
                    await asyncio.to_thread(write_durably, self._unstored_file, [vars(row) for row in rows])
            else:
                self._store_problem = None
                self.ledger.stored(rows, time.time())
                with contextlib.suppress(OSError):
                    self._unstored_file.unlink()

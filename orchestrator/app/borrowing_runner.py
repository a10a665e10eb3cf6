"""The runner of a sweep without root. It is its owner's own process, and a lease changes the GPUs for it."""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from orchestrator.app.borrowed_store import BorrowedStore
from orchestrator.daemon.client import TIMEOUT_S, Client
from orchestrator.daemon.lease_client import DaemonLender
from orchestrator.errors import InputError, LeaseEndedError, SweepctlError
from orchestrator.gpu import rights
from orchestrator.gpu.custody import Custody
from orchestrator.gpu.device import Gpu, RefusedError, Writes
from orchestrator.gpu.journal import Entry, Journal
from orchestrator.gpu.undoing import RESTORE_PATIENCE_S
from orchestrator.lease.borrowed import RELEASE_PATIENCE_S, Lease
from orchestrator.lease.events import Cause
from orchestrator.lease.records import LONGEST_NAME, Account, LeaseKind, Terms
from orchestrator.paths import Home
from orchestrator.records import Setting
from orchestrator.spec.model import Spec
from orchestrator.store.store import Store
from orchestrator.sweep import runner
from orchestrator.sweep.channel import BEAT_S, Channel, Interrupted
from orchestrator.sweep.means import Means
from orchestrator.sweep.messages import Beat, Order, Outcome, Stalled

OUTCOMES = {
    Cause.BUSY: Outcome.BUSY,
    Cause.EXPIRED: Outcome.BUSY,
    Cause.DENIED: Outcome.REFUSED,
    Cause.INVALID: Outcome.REFUSED,
    Cause.REVOKED: Outcome.STOPPED,
}
"""After any other cause, the sweep waits for the daemon."""
MOST_CUT_SHORT = 3
ALWAYS_CUT_SHORT = (
    f"Another user's process has cut {MOST_CUT_SHORT} runs in a row short. If it is the job's own, as one that Docker "
    "starts is, name it in workload.attach, which needs allow_attaching_others. Otherwise resume later."
)


class _CutShort:
    """Counts the runs in a row that lost their lease to a stranger. Each has a runner of its own, so it is a file."""

    def __init__(self, order: Order) -> None:
        self._path = Home.at(Path(order.home)).private("live") / f"{order.sweep_id}.cut"

    def count(self) -> int:
        with self._path.open("ab") as file:
            file.write(b".")
            return file.tell()

    def forget(self) -> None:
        self._path.unlink(missing_ok=True)


def _roots_entry(gpu: Gpu) -> Entry | None:
    try:
        return Journal(gpu.info.uuid).read_roots()
    except (SweepctlError, OSError):
        return None


class _Loan:
    """One lease on all of a sweep's GPUs. Its thread only notes what it hears, for the runner's own to act on."""

    def __init__(
        self, client: Client, terms: Terms, gpus: Sequence[Gpu], channel: Channel, cut_short: _CutShort
    ) -> None:
        self._gpus, self._channel, self._cut_short = gpus, channel, cut_short
        self._heard: list[str | Stalled] = []
        self._lease: Lease | None = None
        self._over: str | None = None
        self._stopped_by_us = False
        self._runs = 0
        self._entries: list[Entry | None] = []
        self.writes: list[Writes] = []
        channel.emit(Beat(extra_s=TIMEOUT_S))
        self._lease = self._await_grant(DaemonLender(client, terms))

    def _hear(self, text: str) -> None:
        if self._lease is None or self._lease.ended is None:
            self._heard.append(text)
        elif not self._channel.stopping:
            self._stopped_by_us = True
            self._channel.ask_to_stop()

    def _pass_on(self) -> None:
        while self._heard:
            heard = self._heard.pop(0)
            if isinstance(heard, Stalled):
                self._channel.emit(heard)
            else:
                self._channel.caution(heard)

    def _await_grant(self, lender: DaemonLender) -> Lease:
        with ThreadPoolExecutor(1) as thread:
            granting = thread.submit(Lease, lender, self._hear, lambda reason: self._heard.append(Stalled(reason)))
            try:
                while not wait([granting], BEAT_S).done:
                    self._pass_on()
                    self._channel.check()
            except Interrupted:
                lender.close()
                raise
        try:
            return granting.result()
        except InputError as refusal:
            raise RefusedError(str(refusal)) from None

    def _interruption(self) -> Interrupted:
        assert self._lease
        ended = self._lease.ended
        if ended is None or ended.cause == Cause.RELEASED:
            return Interrupted(Outcome.UNAVAILABLE, self._over or "The lease has ended.")
        if ended.cause == Cause.EXPIRED and not self._runs:
            return Interrupted(Outcome.FAILED, "The site's max_lease_time ran out before one run had finished.")
        if ended.cause == Cause.BUSY and self._cut_short.count() >= MOST_CUT_SHORT:
            self._cut_short.forget()
            return Interrupted(Outcome.FAILED, f"{ended.reason} {ALWAYS_CUT_SHORT}")
        return Interrupted(OUTCOMES.get(ended.cause, Outcome.UNAVAILABLE), f"its lease has ended: {ended.reason}")

    def _ask(self, setting: Setting) -> None:
        assert self._lease
        self._channel.emit(Beat(extra_s=TIMEOUT_S))
        try:
            self.writes = self._lease.apply(setting).writes
        except LeaseEndedError as error:
            self._over = str(error)
            raise self._interruption() from None
        except InputError as refusal:
            raise RefusedError(str(refusal)) from None

    @property
    def has_moved(self) -> bool:
        return bool(self._lease and self._lease.moves)

    def apply(self, setting: Setting) -> None:
        self._pass_on()
        self._ask(setting)
        self._entries = [_roots_entry(gpu) for gpu in self._gpus]

    def restore(self) -> None:
        """A lease that is over has been put back by its holder."""
        if any(self.writes):
            with contextlib.suppress(Interrupted, RefusedError):
                self._ask(Setting())
            self.writes = []

    def confirm(self) -> None:
        """The holder's journals say so even while the daemon is silent. If they cannot be read, it is asked."""
        assert self._lease
        if None in self._entries or self._entries != [_roots_entry(gpu) for gpu in self._gpus]:
            self._ask(self._lease.setting)
        self._runs += 1
        self._cut_short.forget()
        self._pass_on()

    @contextlib.contextmanager
    def lasting(self) -> Iterator[None]:
        assert self._lease
        try:
            yield
        except Interrupted as interruption:
            if self._stopped_by_us and interruption.outcome == Outcome.STOPPED:
                raise self._interruption() from None
            raise
        finally:
            self._channel.emit(Beat(extra_s=2 * RELEASE_PATIENCE_S))
            self._lease.close(Account(final=True))


class _LentCustody(Custody):
    """One GPU of a loan. It has no journal, and calls no setter."""

    def __init__(self, gpu: Gpu, loan: _Loan, position: int) -> None:
        super().__init__(gpu, None, None)
        self._loan, self._position = loan, position

    def apply(self, setting: Setting) -> Writes:
        if self._position == 0:  # the lease sets all its GPUs at once
            self._loan.apply(setting)
        return self._loan.writes[self._position]

    def baseline_has_moved(self) -> bool:
        return self._loan.has_moved

    def restore(self, patience_s: float = RESTORE_PATIENCE_S) -> None:
        self._loan.restore()


class BorrowedMeans(Means):
    def __init__(self, order: Order, channel: Channel) -> None:
        super().__init__(order, channel)
        self._client = Client(Path(order.database_url))
        self._loan: _Loan | None = None

    def open_store(self) -> Store:
        home = Home.at(Path(self.order.home))
        channel = self.channel
        return BorrowedStore(self._client, home, lambda wait_s: channel.emit(Beat(extra_s=wait_s)), channel.ask_to_stop)

    def take(self, gpus: Sequence[Gpu], spec: Spec, stack: contextlib.ExitStack) -> list[Custody]:
        if not spec.changes_settings:
            return super().take(gpus, spec, stack)
        for gpu in gpus:
            if reason := rights.forbidden(gpu.info.uuid):  # the caller's environment binds the daemon too
                raise RefusedError(f"{gpu.info}: {reason}.")
        assert spec.workload
        terms = Terms(
            name=spec.name[:LONGEST_NAME],
            kind=LeaseKind.SWEEP,
            gpus=[gpu.info.uuid for gpu in gpus],
            wait=True,
            attach=spec.workload.attach if self.order.config.policy.allow_attaching_others else (),
            mechanism=spec.sweep.mechanism,
        )
        self._loan = loan = _Loan(self._client, terms, gpus, self.channel, _CutShort(self.order))
        stack.enter_context(loan.lasting())
        return [_LentCustody(gpu, loan, position) for position, gpu in enumerate(gpus)]

    def confirm(self) -> None:
        if self._loan is not None:
            self._loan.confirm()


def main() -> None:
    runner.main(BorrowedMeans)

"""A lease as its borrower sees it, whoever lends it, and one that is asked for again whenever it is lost."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Protocol, Self

from orchestrator.errors import LeaseEndedError, SweepctlError
from orchestrator.leases.events import Cause, Ended, Event, Granted, Notice, Waiting
from orchestrator.leases.records import Account, Applied, Asked, Grant, Terms, asked_for
from orchestrator.records import Setting

RELEASE_TIMEOUT_S = 15.0
"""How long a borrower waits to hear that the GPUs are back. The lender goes on restoring without it."""
LOOK_S = 0.25
RETRY_S = (2.0, 60.0)
RETRY_SHARE = 0.2
"""Each attempt starts a process, so the wait for the next is this share of the time without the lease."""
FINAL_CAUSES = (Cause.EXPIRED, Cause.REVOKED)


class Lender(Protocol):
    """The other end of one lease."""

    def events(self) -> Iterator[Event]:
        """They end with an `Ended`, whatever happens to the lender. A second one may correct `restored`."""

    def apply(self, lease_id: str, setting: Asked) -> Applied: ...

    def report(self, lease_id: str, account: Account) -> None: ...

    def release(self) -> None:
        """Ask for the end. It returns at once, and raises nothing."""

    def close(self) -> None: ...


class Lease:
    """Making one waits for the grant, or raises the refusal. `tell` gets what the user should hear, from any thread."""

    def __init__(
        self, lender: Lender, tell: Callable[[str], None], on_waiting: Callable[[str], None] | None = None
    ) -> None:
        self._lender, self._tell = lender, tell
        self._on_waiting = on_waiting or (lambda reason: tell(f"waiting: {reason}"))
        self._events = lender.events()
        self.ended: Ended | None = None
        """Set once the lease is over."""
        try:
            self.grant = self._await_grant()
        except BaseException:
            lender.release()
            lender.close()
            raise
        self.setting = self.grant.applied.setting
        self.on_end: Callable[[], None] = lambda: None
        self.releasing = False
        self.moves: list[str] = []
        """How others have changed the setting, or what lies beneath it, since the grant."""
        self._reporter = ThreadPoolExecutor(1, thread_name_prefix="sweepctl-account")
        self._unsent: deque[Account] = deque(maxlen=1)
        self._sending: Future[None] | None = None
        self._listener = threading.Thread(target=self._listen, name="sweepctl-lease", daemon=True)
        self._listener.start()

    def _await_grant(self) -> Grant:
        while True:
            match next(self._events):
                case Granted(grant):
                    return grant
                case Waiting(reason=reason):
                    self._on_waiting(reason)
                case Notice(text):
                    self._tell(text)
                case Ended() as ended:
                    raise ended.refusal()

    def _listen(self) -> None:
        for event in self._events:
            if isinstance(event, Notice):
                self.moves += [event.text] * event.moved
                self._tell(event.text)
            elif isinstance(event, Ended):
                is_news, self.ended = self.ended is None, event
                self.on_end()
                if is_news and self.ended_early is not None:
                    self._tell(f"The lease has ended, and the job runs on. {event.reason}")
                elif not event.restored:
                    self._tell(event.reason)

    @property
    def ended_early(self) -> str | None:
        """Why the lease ended, unless it is still in force or we released it."""
        if self.ended is None or self.ended.cause == Cause.RELEASED:
            return None
        return self.ended.reason

    def apply(self, setting: Setting) -> Applied:
        """Leave the GPUs under exactly this setting. A refusal is an InputError, and leaves the last one in force."""
        if self.ended:
            raise LeaseEndedError(self.ended.reason)
        applied = self._lender.apply(self.grant.id, asked_for(setting))
        self.setting = applied.setting
        return applied

    def report(self, account: Account) -> None:
        """Pass on the account so far, also after the end. It neither waits nor raises: the next one replaces it."""
        self._unsent.append(account)
        if self._sending is None or self._sending.running() or self._sending.done():  # else one waits its turn
            self._sending = self._reporter.submit(self._send_latest)

    def _send_latest(self) -> None:
        if self._unsent:
            with contextlib.suppress(SweepctlError, OSError):
                self._lender.report(self.grant.id, self._unsent.pop())

    def release(self) -> None:
        """Give the GPUs back, and wait until they are."""
        self.releasing = True
        if self.ended is None:  # or its id may by now be that of the lease that resumed it
            self._lender.release()
        self._listener.join(RELEASE_TIMEOUT_S)
        if self._listener.is_alive():
            self._tell("The GPU is not back yet, and restoring goes on. `sweepctl doctor` shows how it stands.")

    def close(self, account: Account | None = None) -> None:
        """Release, and pass on the last account."""
        if not self.releasing:
            self.release()
        self._reporter.shutdown()
        try:
            if account is not None:
                self._lender.report(self.grant.id, account)
        except (SweepctlError, OSError) as error:
            self._tell(f"The last figures of this lease could not be recorded, so `savings` lacks them. {error}")
        finally:
            self._lender.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class KeptLease:
    """However often it is regained, it has one id and one record. `tell` is called from any thread."""

    def __init__(self, terms: Terms, open_lease: Callable[[Terms], Lease], tell: Callable[[str], None]) -> None:
        self.terms = terms
        self.latest: Lease | None = None
        """The last one granted, which takes accounts also after its end."""
        self.regained = 0
        self._first_loss: str | None = None
        self._open, self._tell = open_lease, tell
        self._wanted = list(terms.gpus)
        self._ends_at: float | None = None
        self._missing_since_s: float | None = None
        self._retry_at_s = 0.0
        self._closing = threading.Event()
        self._news = threading.Event()
        self._changing = threading.Lock()
        self._thread = threading.Thread(target=self._keep, name="sweepctl-keep", daemon=True)

    @property
    def in_force(self) -> Lease | None:
        lease = self.latest
        return lease if lease and lease.ended is None and not lease.releasing else None

    @property
    def first_loss(self) -> str | None:
        """Why it was refused at first, or else why it first ended before its job."""
        if self._first_loss is None and self.latest:
            self._first_loss = self.latest.ended_early
        return self._first_loss

    @property
    def final_cause(self) -> Cause | None:
        """Why it is no longer being kept, if it is not."""
        if self._thread.is_alive() or self._thread.ident is None or self._closing.is_set():
            return None
        has_expired = self._ends_at is not None and time.time() >= self._ends_at
        return Cause.EXPIRED if has_expired or self._last_cause is Cause.EXPIRED else Cause.REVOKED

    @property
    def _last_cause(self) -> Cause | None:
        return self.latest.ended.cause if self.latest and self.latest.ended else None

    def take(self) -> Lease:
        """Wait for the grant, or raise the refusal."""
        duration_s = self.terms.duration_s if self._ends_at is None else self._ends_at - time.time()
        earlier = self.latest
        resumes = earlier.grant.id if earlier else None
        wait = self.terms.wait and not self._thread.is_alive()
        lease = self._open(replace(self.terms, gpus=self._wanted, wait=wait, duration_s=duration_s, resumes=resumes))
        lease.on_end = self._news.set
        with self._changing:
            self._first_loss = self.first_loss
            self.latest, self._ends_at = lease, self._ends_at or lease.grant.ends_at
            if self._closing.is_set():
                lease.release()
        self._news.set()  # other GPUs may have come to be wanted meanwhile
        if earlier:
            earlier.close()
        return lease

    def keep(self) -> None:
        """From now on, take it in the background whenever it is wanted and not held."""
        self._thread.start()

    def want(self, uuids: Sequence[str]) -> None:
        """Hold these GPUs from now on. With none, give all back until some are wanted again."""
        if list(uuids) != self._wanted:
            self._wanted = list(uuids)
            self._news.set()

    def refused(self, refusal: Exception) -> None:
        if self.first_loss is None and self.latest is None:
            self._first_loss = str(refusal)
            self._tell(f"Nothing is set until that becomes possible, and the job runs on. {refusal}")
        self._wait_to_retry()

    def _wait_to_retry(self) -> None:
        now_s = time.monotonic()
        self._missing_since_s = self._missing_since_s or now_s
        self._retry_at_s = now_s + min(max(RETRY_S[0], RETRY_SHARE * (now_s - self._missing_since_s)), RETRY_S[1])

    def _rest(self) -> bool:
        """False once it is to be given back for good."""
        self._news.wait(None if self.in_force else LOOK_S)
        self._news.clear()
        return not self._closing.is_set()

    def _keep(self) -> None:
        while self._rest():
            if lease := self.in_force:
                if [gpu.uuid for gpu in lease.grant.gpus] != self._wanted:
                    lease.release()
            elif self._is_over():
                return
            elif self.latest and self.latest.ended_early and self._missing_since_s is None:
                self._wait_to_retry()
            elif self._wanted and time.monotonic() >= self._retry_at_s and not self._try_again():
                return

    def _is_over(self) -> bool:
        return self._last_cause in FINAL_CAUSES or (self._ends_at is not None and time.time() >= self._ends_at)

    def _try_again(self) -> bool:
        """False if it never can be had."""
        try:
            self.take()
        except LeaseEndedError:
            return False
        except (SweepctlError, OSError) as refusal:
            self.refused(refusal)
            return True
        if self._missing_since_s is not None and not self._closing.is_set():
            self._missing_since_s, self.regained = None, self.regained + 1
            self._tell("The lease is now in force.")
        return True

    def report(self, account: Account) -> None:
        if self.latest:
            self.latest.report(account)

    def release(self) -> None:
        """Give the GPUs back for good, and wait until they are."""
        with self._changing:
            self._closing.set()
        self._news.set()
        if self._thread.is_alive():
            self._thread.join(RELEASE_TIMEOUT_S)
        if self.latest and not self.latest.releasing:
            self.latest.release()

    def close(self, account: Account | None) -> None:
        """Release, and pass on the last account."""
        self.release()
        if self.latest:
            self.latest.close(account)

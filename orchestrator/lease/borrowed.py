"""A lease as its borrower sees it. It is the same whether a daemon lends or this process does."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol, Self

from orchestrator.errors import SweepctlError
from orchestrator.lease.events import Cause, Ended, Event, Granted, LeaseEndedError, Notice, Waiting
from orchestrator.lease.records import Account, Applied, Asked, Grant, asked_for
from orchestrator.records import Setting

RELEASE_PATIENCE_S = 15.0
"""How long a borrower waits to hear that the GPUs are back. The lender goes on restoring without it."""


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
        self._listener.join(RELEASE_PATIENCE_S)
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

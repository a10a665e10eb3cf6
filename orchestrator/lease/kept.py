"""A lease that is asked for again whenever it is lost, for as long as its job runs."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from orchestrator.errors import LeaseEndedError, SweepctlError
from orchestrator.lease.borrowed import RELEASE_PATIENCE_S, Lease
from orchestrator.lease.events import Cause
from orchestrator.lease.records import Account, Terms

LOOK_S = 0.25
RETRY_S = (2.0, 60.0)
RETRY_SHARE = 0.2
"""Each attempt starts a process, so the wait for the next is this share of the time without the lease."""
FINAL_CAUSES = (Cause.EXPIRED, Cause.REVOKED)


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

    def take(self) -> Lease:
        """Wait for the grant, or raise the refusal."""
        duration_s = self.terms.duration_s if self._ends_at is None else self._ends_at - time.time()
        earlier = self.latest
        resumes = earlier.grant.id if earlier else None
        wait = self.terms.wait and not self._thread.is_alive()
        lease = self._open(replace(self.terms, gpus=self._wanted, wait=wait, duration_s=duration_s, resumes=resumes))
        with self._changing:
            self._first_loss = self.first_loss
            self.latest, self._ends_at = lease, self._ends_at or lease.grant.ends_at
            if self._closing.is_set():
                lease.release()
        if earlier:
            earlier.close()
        return lease

    def keep(self) -> None:
        """From now on, take it in the background whenever it is wanted and not held."""
        self._thread.start()

    def want(self, uuids: Sequence[str]) -> None:
        """Hold these GPUs from now on. With none, give all back until some are wanted again."""
        self._wanted = list(uuids)

    def refused(self, refusal: Exception) -> None:
        if self.first_loss is None and self.latest is None:
            self._first_loss = str(refusal)
            self._tell(f"Nothing is set until that becomes possible, and the job runs on. {refusal}")
        self._wait_to_retry()

    def _wait_to_retry(self) -> None:
        now_s = time.monotonic()
        self._missing_since_s = self._missing_since_s or now_s
        self._retry_at_s = now_s + min(max(RETRY_S[0], RETRY_SHARE * (now_s - self._missing_since_s)), RETRY_S[1])

    def _keep(self) -> None:
        while not self._closing.wait(LOOK_S):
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
        ended = self.latest and self.latest.ended
        return bool(ended and ended.cause in FINAL_CAUSES) or (
            self._ends_at is not None and time.time() >= self._ends_at
        )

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
        if self._thread.is_alive():
            self._thread.join(RELEASE_PATIENCE_S)
        if self.latest and not self.latest.releasing:
            self.latest.release()

    def close(self, account: Account | None) -> None:
        """Release, and pass on the last account."""
        self.release()
        if self.latest:
            self.latest.close(account)

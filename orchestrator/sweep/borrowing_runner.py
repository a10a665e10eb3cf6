"""The runner of a sweep without root. It is its owner's own process, and a lease changes the GPUs for it."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError, LeaseEndedError, RejectedError, SweepctlError
from orchestrator.gpu import rights
from orchestrator.gpu.device import Gpu, RefusedError, Writes
from orchestrator.gpu.journal import Entry, Journal
from orchestrator.leases.borrower import RELEASE_TIMEOUT_S, Lease
from orchestrator.leases.daemon_lender import DaemonLender
from orchestrator.leases.events import Cause
from orchestrator.leases.records import Account, LeaseKind, Terms
from orchestrator.paths import Home
from orchestrator.records import LONGEST_NAME, Json, Run, Sample, Setting
from orchestrator.results.sources import Source
from orchestrator.spec.model import Spec
from orchestrator.sweep.borrowed_reports import PIECE_CHARACTERS
from orchestrator.sweep.channel import BEAT_S, Channel, Interrupted
from orchestrator.sweep.measuring import runner
from orchestrator.sweep.measuring.measurer import run_name
from orchestrator.sweep.measuring.setter import AppliedToGpu, Setter, take_custody
from orchestrator.sweep.messages import Beat, RunnerOrder, RunnerOutcome, Stalled
from orchestrator.transport import TIMEOUT_S, Client

SAMPLES_IN_A_PIECE = 5000
SLOWEST_SAMPLES_PER_S = 10_000
"""A tenth of what Postgres was measured to take."""
OUTCOMES = {
    Cause.BUSY: RunnerOutcome.BUSY,
    Cause.EXPIRED: RunnerOutcome.BUSY,
    Cause.DENIED: RunnerOutcome.REFUSED,
    Cause.INVALID: RunnerOutcome.REFUSED,
    Cause.REVOKED: RunnerOutcome.STOPPED,
}
"""After any other cause, the sweep waits for the daemon."""
MOST_CUT_SHORT = 3
ALWAYS_CUT_SHORT = (
    f"Another user's process has cut {MOST_CUT_SHORT} runs in a row short. If it is the job's own, as one that Docker "
    "starts is, name it in workload.attach, which needs allow_attaching_others. Otherwise resume later."
)


class DaemonSink:
    """The daemon's store, as a runner's `RunSink`. `waiting` is told how long each request may take."""

    def __init__(
        self, client: Client, home: Home, waiting: Callable[[float], None], on_cancelled: Callable[[], None]
    ) -> None:
        self._client, self._home, self._waiting, self._on_cancelled = client, home, waiting, on_cancelled

    def _post(self, sweep_id: str, what: str, body: Json, timeout_s: float = TIMEOUT_S) -> Any:
        self._waiting(timeout_s)
        return self._client.call("borrowed", sweep_id, what, body=body, timeout_s=timeout_s)

    def require_row(self, sweep_id: str) -> None:
        self._waiting(TIMEOUT_S)
        self._client.call("sweeps", sweep_id)

    def runs(self, sweep_id: str) -> Iterator[Run]:
        self._waiting(TIMEOUT_S)
        return Source(self._client).runs(sweep_id)

    def add_run(self, sweep_id: str, run: Run, rows: Iterable[Sample]) -> bool:
        count, unsent = 0, iter(rows)
        try:
            while piece := list(itertools.islice(unsent, SAMPLES_IN_A_PIECE)):
                self._post(sweep_id, "samples", {"first": count == 0, "rows": piece})
                count += len(piece)
            timeout_s = TIMEOUT_S + count / SLOWEST_SAMPLES_PER_S
            answer = self._post(sweep_id, "runs", {"run": vars(run), "samples": count}, timeout_s)
        except InputError as error:
            raise RejectedError(f"The daemon refused a run. {error}") from None
        run.id = answer["id"]
        if answer["cancelled"]:
            self._on_cancelled()
        with contextlib.suppress(SweepctlError, OSError):  # only `extract` needs it, and says so if it is missing
            self._hand_over_output(sweep_id, run_name(run))
        return bool(answer["added"])

    def _hand_over_output(self, sweep_id: str, name: str) -> None:
        path = self._home.output(sweep_id, name)
        with path.open() as file:
            path.unlink()
            for number, text in enumerate(iter(lambda: file.read(PIECE_CHARACTERS), "")):
                self._post(sweep_id, "outputs", {"name": name, "first": number == 0, "text": text})


class _CutShort:
    """Counts the runs in a row that lost their lease to a stranger. Each has a runner of its own, so it is a file."""

    def __init__(self, order: RunnerOrder) -> None:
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


class _LeasedSetter:
    """A `Setter` that is one lease on all the GPUs. Its thread only notes what it hears, for the runner to act on."""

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
        self._writes: list[Writes] = []
        channel.emit(Beat(extra_s=TIMEOUT_S))
        self._lease = self._await_grant(DaemonLender(client, terms))
        self._found = [gpu.controls() for gpu in gpus]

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
            return Interrupted(RunnerOutcome.UNAVAILABLE, self._over or "The lease has ended.")
        if ended.cause == Cause.EXPIRED and not self._runs:
            return Interrupted(RunnerOutcome.FAILED, "The site's max_lease_time ran out before one run had finished.")
        if ended.cause == Cause.BUSY and self._cut_short.count() >= MOST_CUT_SHORT:
            self._cut_short.forget()
            return Interrupted(RunnerOutcome.FAILED, f"{ended.reason} {ALWAYS_CUT_SHORT}")
        return Interrupted(OUTCOMES.get(ended.cause, RunnerOutcome.UNAVAILABLE), f"its lease has ended: {ended.reason}")

    def _ask(self, setting: Setting) -> None:
        assert self._lease
        self._channel.emit(Beat(extra_s=TIMEOUT_S))
        try:
            self._writes = self._lease.apply(setting).writes
        except LeaseEndedError as error:
            self._over = str(error)
            raise self._interruption() from None
        except InputError as refusal:
            raise RefusedError(str(refusal)) from None

    def _has_moved(self) -> bool:
        return bool(self._lease and self._lease.moves)

    def apply(self, setting: Setting) -> list[AppliedToGpu]:
        self._pass_on()
        self._ask(setting)
        self._entries = [_roots_entry(gpu) for gpu in self._gpus]
        return [
            AppliedToGpu(gpu, writes, gpu.controls(), found, self._has_moved)
            for gpu, writes, found in zip(self._gpus, self._writes, self._found, strict=True)
        ]

    def restore(self) -> None:
        """A lease that is over has been put back by its holder."""
        if any(self._writes):
            with contextlib.suppress(Interrupted, RefusedError):
                self._ask(Setting())
            self._writes = []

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
            if self._stopped_by_us and interruption.outcome == RunnerOutcome.STOPPED:
                raise self._interruption() from None
            raise
        finally:
            self._channel.emit(Beat(extra_s=2 * RELEASE_TIMEOUT_S))
            self._lease.close(Account(final=True))


def _daemons_store(order: RunnerOrder, channel: Channel) -> DaemonSink:
    client, home = Client(Path(order.store_at)), Home.at(Path(order.home))
    return DaemonSink(client, home, lambda wait_s: channel.emit(Beat(extra_s=wait_s)), channel.ask_to_stop)


def _borrow(
    order: RunnerOrder, channel: Channel, gpus: Sequence[Gpu], spec: Spec, stack: contextlib.ExitStack
) -> Setter:
    if not spec.changes_settings:
        return take_custody(order, channel, gpus, spec, stack)
    for gpu in gpus:
        if reason := rights.refusal_to_sweep(gpu.info.uuid):  # the caller's environment binds the daemon too
            raise RefusedError(f"{gpu.info}: {reason}.")
    assert spec.workload
    terms = Terms(
        name=spec.name[:LONGEST_NAME],
        kind=LeaseKind.SWEEP,
        gpus=[gpu.info.uuid for gpu in gpus],
        wait=True,
        attach=spec.workload.attach if order.config.policy.allow_attaching_others else (),
        mechanism=spec.sweep.mechanism,
    )
    loan = _LeasedSetter(Client(Path(order.store_at)), terms, gpus, channel, _CutShort(order))
    stack.enter_context(loan.lasting())
    return loan


def main() -> None:
    runner.main(_daemons_store, _borrow)

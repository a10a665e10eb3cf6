"""The node's watcher: the daemon's one child that reads every card, and tunes the jobs that it adopts.

A card that hangs costs only its own figures. When this process dies its leases end, and
the daemon starts another.
"""

import contextlib
import gc
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from orchestrator.auto.adoption import Adopter
from orchestrator.auto.cards import LOOK_S, SETTLED_S, CardWatch
from orchestrator.auto.messages import NodeOrder, NodeReport
from orchestrator.children import Link
from orchestrator.errors import SweepctlError
from orchestrator.gpu.backend import backend_for
from orchestrator.job.wrapper import THREAD_STACK_BYTES
from orchestrator.paths import Home
from orchestrator.tuning.sources.source import start_thread
from orchestrator.usage.records import CardReading

PERIODS_S = (1.0, 4.0)
"""Between reports: while jobs come and go, and once they have settled."""
RETRY_S = 10.0
COLLECT_PERIOD_S = 60.0
"""Only a full collection empties the interpreter's lists of free objects, which grow to several MB."""
HANG_S = 1.5
SILENT_S = 10.0
END_TIMEOUT_S = 5.0


class _Reader:
    """A thread that looks at some cards in turn. With one for each card, they would fight for the interpreter."""

    def __init__(self, addresses: Sequence[str], look: Callable[[str], None], ending: threading.Event) -> None:
        self._addresses, self._look, self._ending = addresses, look, ending
        self._looking: tuple[str, float] | None = None
        self.thread = start_thread("cards", self._run)

    def _run(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._ending.is_set()
            for address in self._addresses:
                if address in self._addresses:  # it may have gone to another thread meanwhile
                    self._looking = address, time.monotonic()
                    self._look(address)
            self._looking = None
            self._ending.wait(LOOK_S - time.monotonic() % LOOK_S)

    def past_any_hang(self) -> "_Reader":
        """If a card keeps this thread waiting, it has it to itself from now on, and a new one reads the others."""
        looking = self._looking
        if looking is None or time.monotonic() - looking[1] < HANG_S or len(self._addresses) == 1:
            return self
        others, self._addresses = [one for one in self._addresses if one != looking[0]], [looking[0]]
        return _Reader(others, self._look, self._ending)


class _Node:
    def __init__(self, order: NodeOrder) -> None:
        self.order = order
        self._adopter = Adopter(Home.at(Path(order.home)))
        self._cards: dict[str, CardWatch] = {}
        self._problems: dict[str, str] = {}
        """By a card's address, or under "" for the driver."""
        self._reader: _Reader | None = None
        self._retry_at_s: dict[str, float] = {}
        self._ending = threading.Event()
        self.changed_fd = os.eventfd(0, os.EFD_NONBLOCK)
        start_thread("driver", self._start_driver)

    def _start_driver(self) -> None:
        while True:
            try:
                addresses, _ = backend_for().start()
            except SweepctlError as error:
                self._problems[""] = str(error)
                time.sleep(RETRY_S)
                continue
            self._problems.pop("", None)
            self._reader = _Reader(addresses, self._look, self._ending)
            return

    def _ignore_patterns(self) -> Sequence[str] | None:
        config = self.order.config
        return None if config.auto.mode == "off" else config.policy.ignore_processes

    def _look(self, address: str) -> None:
        if time.monotonic() < self._retry_at_s.get(address, 0.0):
            return
        try:
            if (card := self._cards.get(address)) is None:
                self._cards[address] = CardWatch(backend_for().open([address], False)[0], self._ignore_patterns)
            elif self._ending.is_set():
                card.read(card.processes or [], is_last=True)
            elif card.look():
                os.eventfd_write(self.changed_fd, 1)
            self._problems.pop(address, None)
        except Exception as error:  # whatever it is, the other cards are still counted
            self._problems[address], self._retry_at_s[address] = f"GPU {address}: {error}", time.monotonic() + RETRY_S

    def _is_silent(self, card: CardWatch) -> bool:
        return time.monotonic() - card.answered_s > SILENT_S

    def _refusal(self, card: CardWatch) -> str | None:
        info = card.gpu.info
        if card.processes is None or self._is_silent(card):
            return "the processes on its GPU cannot be listed"
        if info.uuid in self.order.taken:
            return "a sweep, exec or tune had its GPU"
        if info.mig:
            return "its GPU is divided by MIG"
        # Where the site only watches, the estimate is of what a daemon with the rights would save.
        return info.refusal and f"its GPU cannot be changed: {info.refusal}" if self._tunes else None

    @property
    def _tunes(self) -> bool:
        return self.order.config.auto.mode == "tune"

    def _readings(self) -> Iterator[CardReading]:
        for card in list(self._cards.values()):
            while card.readings:
                yield self._adopter.annotated(card.readings.popleft())

    def report(self) -> NodeReport:
        adopter, cards = self._adopter, list(self._cards.values())
        self._reader = self._reader and self._reader.past_any_hang()
        readings = list(self._readings())  # under the notes of the time that they cover
        if not self._ending.is_set():
            present = {card.gpu.info.uuid: card.processes or [] for card in cards}
            refusals = {card.gpu.info.uuid: why for card in cards if (why := self._refusal(card))}
            adopter.step(present, refusals, self.order.config.auto)
            for card in cards:
                card.is_tuned = adopter.tunes(card.gpu.info.uuid)
        silent = [f"{card.gpu.info} does not answer." for card in cards if self._is_silent(card)]
        tuned = [adopter.tuned.popleft() for _ in range(len(adopter.tuned))]
        return NodeReport(readings, tuned, list(self._problems.copy().values()) or silent)

    def end(self) -> None:
        self._ending.set()
        self._adopter.close(END_TIMEOUT_S)
        if self._reader:
            self._reader.thread.join(HANG_S)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    threading.stack_size(THREAD_STACK_BYTES)
    link = Link.to_parent()
    with contextlib.suppress(EOFError):
        gc.freeze()
        node, changed_s, collect_at_s = _Node(link.receive()), time.monotonic(), 0.0
        try:
            while True:
                with contextlib.suppress(BlockingIOError):
                    os.eventfd_read(node.changed_fd)
                    changed_s = time.monotonic()
                period_s = PERIODS_S[time.monotonic() - changed_s > SETTLED_S]
                link.post(node.report())
                if time.monotonic() > collect_at_s:
                    collect_at_s = time.monotonic() + COLLECT_PERIOD_S
                    gc.collect()
                node.order = link.receive(period_s, [node.changed_fd]) or node.order
        finally:
            node.end()
            link.send(node.report())
    os._exit(0)  # a thread may be stuck in the driver

"""The daemon's store, for a runner that reaches it only through the socket."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from orchestrator.daemon.client import TIMEOUT_S, Client
from orchestrator.errors import InputError, SweepctlError
from orchestrator.paths import Home
from orchestrator.records import Json, Run, Sample
from orchestrator.results.sources import Remote
from orchestrator.store.database import RejectedError
from orchestrator.store.store import Store
from orchestrator.sweep.measurer import run_name

SAMPLES_IN_A_PIECE = 5000
LETTERS_IN_A_PIECE = 128 << 10
"""JSON takes up to 12 bytes for a letter, and a request may have 2 MiB."""
SLOWEST_SAMPLES_PER_S = 10_000
"""A tenth of what Postgres was measured to take."""


class BorrowedStore(Store):
    """It has only the methods that a runner uses. `waiting` is told how long each request may take."""

    def __init__(
        self,
        client: Client,
        home: Home,
        waiting: Callable[[float], None] = lambda _: None,
        on_cancelled: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(f"sqlite:///{os.devnull}", may_create=False)
        self._client, self._home, self._waiting = client, home, waiting
        self._on_cancelled = on_cancelled

    def _post(self, sweep_id: str, what: str, body: Json, timeout_s: float = TIMEOUT_S) -> Any:
        self._waiting(timeout_s)
        return self._client.call("borrowed", sweep_id, what, body=body, timeout_s=timeout_s)

    def runs_done(self, sweep_id: str) -> int | None:
        self._waiting(TIMEOUT_S)
        return int(self._client.call("sweeps", sweep_id)["runs_done"])

    def runs(self, sweep_id: str) -> Iterator[Run]:
        self._waiting(TIMEOUT_S)
        return Remote(self._client).runs(sweep_id)

    def add_run(self, sweep_id: str, run: Run, rows: Iterable[Sample]) -> bool:
        count, unsent = 0, iter(rows)
        try:
            while piece := list(itertools.islice(unsent, SAMPLES_IN_A_PIECE)):
                self._post(sweep_id, "samples", {"first": count == 0, "rows": piece})
                count += len(piece)
            patience_s = TIMEOUT_S + count / SLOWEST_SAMPLES_PER_S
            answer = self._post(sweep_id, "runs", {"run": vars(run), "samples": count}, patience_s)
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
            for number, text in enumerate(iter(lambda: file.read(LETTERS_IN_A_PIECE), "")):
                self._post(sweep_id, "outputs", {"name": name, "first": number == 0, "text": text})

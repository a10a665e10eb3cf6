"""Reading results from wherever the results service is, and finding the study that an id or a name means."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from orchestrator.errors import NotFoundError, SweepctlWarning, UnavailableError
from orchestrator.paths import Home
from orchestrator.records import Run, Sample, Sweep
from orchestrator.status import Listed, Status
from orchestrator.store import packed
from orchestrator.transport import Client, InProcess, Route, Transport, transports, unreadable_results
from orchestrator.users import caller_name

T = TypeVar("T")
R = TypeVar("R")


class LogChunk(NamedTuple):
    text: str
    offset: int
    """Where the next one begins."""


def _own_routes(home: Home) -> list[Route]:
    from orchestrator.results.service import ResultsService
    from orchestrator.store.archive import Archive

    return ResultsService(Archive(home)).routes()


class Source:
    """The results service of one home, in typed values."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport

    @classmethod
    def in_process(cls, home: Home) -> "Source":
        return cls(InProcess(_own_routes(home)))

    @property
    def daemon(self) -> Client | None:
        """The daemon that keeps these results. Whatever changes them must be sent there too."""
        return self.transport if isinstance(self.transport, Client) else None

    def read_ahead(self, read: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """As `map`. A daemon is asked for the next while the caller works; a thread of our own would only slow both."""
        if self.daemon is None:
            yield from map(read, items)
            return
        with ThreadPoolExecutor(1, thread_name_prefix="read-ahead") as reader:
            asked = itertools.chain((reader.submit(read, item) for item in items), [Future[R]()])
            yield from (answer.result() for answer, _ in itertools.pairwise(asked))

    def statuses(self, limit: int) -> list[Status]:
        """The last `limit` sweeps, or with 0 all, and every unfinished one."""
        try:
            found = self.transport.call("sweeps", limit=limit, whole=1)
        except UnavailableError as error:
            if not (found := self.transport.call("sweeps", limit=limit)):
                raise
            warnings.warn(f"Only the daemon's queue is listed. {error}", SweepctlWarning, stacklevel=2)
        return list(map(Status.from_json, found))

    def study(self, reference: str) -> list[Status]:
        """The sweeps that an id or a name means, oldest first."""
        return list(map(Status.from_json, self.transport.call("sweeps", reference, "study", user=caller_name())))

    def sweep(self, sweep_id: str) -> Sweep:
        return Sweep(**self.transport.call("sweeps", sweep_id, "record"))

    def records(self, sweep_ids: Sequence[str]) -> Iterator[Sweep]:
        """Those that exist, as the database has them."""
        for first in range(0, len(sweep_ids), packed.MOST_SWEEPS):
            some = list(sweep_ids[first : first + packed.MOST_SWEEPS])
            yield from (Sweep(**record) for record in self.transport.call("records", body={"sweeps": some}))

    def runs(self, sweep_id: str) -> Iterator[Run]:
        return (run for _, run in self.runs_of([sweep_id]))

    def runs_of(self, sweep_ids: Sequence[str]) -> Iterator[tuple[str, Run]]:
        """The runs of up to `packed.MOST_SWEEPS`, each with its sweep's id."""
        after = 0
        while True:
            page = packed.unpack(self.transport.call("runs", body={"sweeps": list(sweep_ids), "after": after})["rows"])
            yield from page
            if len(page) < packed.PAGE:
                return
            after = page[-1][1].id or 0

    def samples(self, run_id: int) -> Iterator[Sample]:
        return (Sample._make(row) for page in self.sample_pages(run_id) for row in page)

    def sample_pages(self, run_id: int) -> Iterator[list[Sequence[Any]]]:
        """Each row has the fields of `Sample`."""
        gpu, t_us = -1, 0
        while page := self.transport.call("runs", run_id, "samples", gpu=gpu, t_us=t_us):
            yield page
            if len(page) < packed.SAMPLES_IN_A_PAGE:
                return
            gpu, t_us = page[-1][:2]

    def log(self, sweep_id: str, offset: int) -> LogChunk:
        return LogChunk(**self.transport.call("sweeps", sweep_id, "log", offset=offset))

    def output(self, sweep_id: str, name: str) -> Any:
        return self.transport.call("sweeps", sweep_id, "outputs", name)


def sources(home: Home) -> list[Source]:
    return list(map(Source, transports(home, lambda: _own_routes(home))))


class FoundStudy(NamedTuple):
    source: Source
    statuses: list[Status]


def look_up(reference: str) -> FoundStudy | NotFoundError:
    """The study that an id or a name means, by the rule of `lookup.resolve`, or else the error that says so."""
    home, caller = Home.find(), caller_name()
    candidates, missing = [], []
    for source in sources(home) if reference else ():
        try:
            candidates.append(FoundStudy(source, source.study(reference)))
        except NotFoundError as error:
            missing.append(str(error))
    if not candidates:
        why = missing[0] if missing else "Name a sweep by its id or name. `sweepctl status` lists them."
        if unreadable := unreadable_results(home):
            why = f"There is no sweep {reference[:200]!r} that you can read. {unreadable}"
        return NotFoundError(why)

    def rank(found: FoundStudy) -> tuple[bool, bool, bool, float]:
        newest = found.statuses[-1]
        return newest.id == reference, newest.name == reference, newest.owner == caller, newest.created_at

    return max(candidates, key=rank)


def _is_anothers_name(reference: str, found: Listed) -> bool:
    return found.name == reference != found.id and found.owner not in (caller_name(), None)


def warn_if_anothers(reference: str, study: FoundStudy) -> None:
    if _is_anothers_name(reference, newest := study.statuses[-1]):
        warnings.warn(
            f"You have no sweep named {reference!r}; this is {newest.owner}'s.", SweepctlWarning, stacklevel=3
        )


def check_is_meant(reference: str, found: Listed) -> None:
    """Refuse another user's result that was chosen by name, since it may be for quite another job."""
    if _is_anothers_name(reference, found):
        raise NotFoundError(
            f"--best: you have nothing named {reference!r}. To apply {found.owner}'s, give its id: {found.id}."
        )


def find_study(reference: str, to_apply: bool = False) -> FoundStudy:
    """Someone else's study of that name draws a warning, and is refused if its answer is `to_apply`."""
    found = look_up(reference)
    if isinstance(found, NotFoundError):
        raise found
    if to_apply:
        check_is_meant(reference, found.statuses[-1])
    warn_if_anothers(reference, found)
    return found

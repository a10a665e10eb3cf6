"""The wrapper of `exec` and `tune`: this process only launches the job, and a child does all that can fail.

That child, the watcher, reads the driver, holds the lease and keeps the account. It has a session of its own, so no
signal for the job reaches it. When it dies the GPUs go back and the job runs on; when we die, it gives them back.
"""

import contextlib
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import psutil

from orchestrator.children import Child, Link, any_readable
from orchestrator.errors import InputError, SweepctlError, SweepctlWarning
from orchestrator.job.launcher import EVERY_SIGNAL, Exit, LaunchedJob
from orchestrator.job.relay import JobStreams

END_TIMEOUT_S = 60.0
"""How long the last figures may take. Each step of the watcher's end has a shorter limit of its own."""
LEAN = {"MALLOC_ARENA_MAX": "1", "OPENBLAS_NUM_THREADS": "1"}
THREAD_STACK_BYTES = 1 << 20
"""Each thread would otherwise reserve 72 MB of addresses, which `ulimit -v` counts."""

Tell = Callable[[str], None]


class Say(NamedTuple):
    text: str


class Environment(NamedTuple):
    """What to add to the job's."""

    variables: Mapping[str, str]


class WatcherReady(NamedTuple):
    """The job may start."""


class Refused(NamedTuple):
    error: SweepctlError


class Figures(NamedTuple):
    """The account so far, which replaces the one before."""

    value: Any
    final: bool = False


class Started(NamedTuple):
    pid: int


class JobEnded(NamedTuple):
    exit_status: int | None


class Watcher:
    """Our end of a watcher. `module` is what it runs, with `request`."""

    def __init__(self, module: str, request: object, tell: Tell, fds: Sequence[int] = ()) -> None:
        self.variables: dict[str, str] = {}
        self.figures: Any = None
        self.ready = self.final = self.gone = False
        self._tell = tell
        # The mask is inherited, so not even a signal to every process, sent while it starts, can end it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, EVERY_SIGNAL)
        try:
            self._child: Child | None = Child(module, LEAN, fds=fds, quiet=True)
        except OSError:
            self._child, self.gone = None, True
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self.send(request)

    def send(self, message: object) -> None:
        if self._child:
            self._child.post(message)

    def hear(self, timeout_s: float | None, other_fds: Sequence[int] = ()) -> bool:
        """Take in one message, or wait until another descriptor is readable. True in the second case."""
        if self._child and not self.gone:
            try:
                self._take(self._child.receive(timeout_s, other_fds))
            except EOFError:
                self.gone = True
            timeout_s = 0.0
        return any_readable(other_fds, timeout_s)

    def _take(self, message: object) -> None:
        match message:
            case Say(text):
                self._tell(text)
            case Environment(variables):
                self.variables |= variables
            case WatcherReady():
                self.ready = True
            case Refused(error) if not self.ready:
                self.close()
                raise error
            case Refused(error):
                self._tell(str(error))
            case Figures(value, final):
                self.figures, self.final = value, final

    def _hear_until(self, done: Callable[[], bool], timeout_s: float | None) -> None:
        deadline_s = None if timeout_s is None else time.monotonic() + timeout_s
        while not done() and not self.gone and (deadline_s is None or time.monotonic() < deadline_s):
            self.hear(None if deadline_s is None else max(0.0, deadline_s - time.monotonic()))

    def await_ready(self, timeout_s: float | None) -> bool:
        """False if it has died or is too slow. Its refusal is raised, and after this call no longer can be."""
        try:
            self._hear_until(lambda: self.ready, timeout_s)
        except KeyboardInterrupt:
            self.close()
            raise
        in_time, self.ready = self.ready, True
        return in_time

    def finish(self, exit_status: int | None) -> None:
        """Wait for the GPUs to go back, and for the last figures."""
        self.send(JobEnded(exit_status))
        self._hear_until(lambda: False, END_TIMEOUT_S)
        if not self.gone and self._child:
            self._child.kill()
        self.close()

    def close(self) -> None:
        """A watcher that still lives gives the GPUs back, and ends."""
        if self._child:
            self._child.close()
            self._child.exit_status(1.0)


WATCHER_DIED = "The process that watches the GPU has ended. The job runs on, with the GPU as it was found."


def run_job(
    command: Sequence[str], variables: Mapping[str, str], watcher: Watcher, output: JobStreams, tell: Tell
) -> Exit:
    """Nothing but a job that cannot be started is an error."""
    try:
        with output.streams() as (stdout, stderr):
            job = LaunchedJob(command, variables, stdout, stderr)
    except InputError:
        watcher.finish(None)
        raise
    watcher.send(Started(job.pid))
    mourned = False
    while (exit_ := job.attend()) is None:
        output.attend()
        if watcher.gone and not mourned:
            mourned = True
            tell(WATCHER_DIED)
        watcher.hear(job.look_in_s, [job.fd])
    watcher.send(JobEnded(exit_.status))
    output.finish()
    watcher.finish(exit_.status)
    return exit_


class Wrapper:
    """The watcher's end. Any thread may send."""

    def __init__(self) -> None:
        self.pid = os.getppid()
        self.job_pid: int | None = None
        self.ended: JobEnded | None = None
        self.has_died = False
        self._link = Link.to_parent()
        self.send, self.offer = self._link.send, self._link.offer
        self.request: Any = self._link.receive()

    @property
    def is_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        return False

    def tell(self, text: str) -> None:
        self.offer(Say(text))

    def wait(self, timeout_s: float | None) -> bool:
        """Take in one message. True once the job has ended, or the wrapper has."""
        try:
            if self.ended is None:
                match self._link.receive(timeout_s):
                    case Started(pid):
                        self.job_pid = pid
                    case JobEnded() as ended:
                        self.ended = ended
        except EOFError:
            self.has_died = True
        # A process that the wrapper has forked can hold the link open after it.
        self.has_died = self.has_died or os.getppid() != self.pid
        if self.has_died and self.ended is None:
            self.ended = JobEnded(None)
        return self.ended is not None

    @contextlib.contextmanager
    def abandonable(self) -> Iterator[None]:
        """For a wait that has no end of its own: if the wrapper goes meanwhile, so does this process."""
        over = threading.Event()

        def look() -> None:
            while not over.wait(0.1):
                if os.getppid() != self.pid or self._link.has_news():
                    os._exit(0)

        looker = threading.Thread(target=look, daemon=True)
        looker.start()
        try:
            yield
        finally:
            over.set()
            looker.join()


def serve(watch: Callable[[Wrapper], None]) -> NoReturn:
    """The life of a watcher. It ends with its wrapper, so a signal to every process of the job is left to the job."""
    for number in EVERY_SIGNAL:
        signal.signal(number, signal.SIG_DFL if number == signal.SIGCHLD else signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    threading.stack_size(THREAD_STACK_BYTES)
    wrapper = Wrapper()
    warnings.simplefilter("default", SweepctlWarning)
    warnings.showwarning = lambda message, *_, **__: wrapper.tell(str(message))
    try:
        watch(wrapper)
    except SweepctlError as refusal:
        wrapper.send(Refused(refusal))
    except Exception as error:
        wrapper.tell(f"The GPU could not be watched: {error or type(error).__name__}.")
    os._exit(0)  # a thread may be stuck in the driver

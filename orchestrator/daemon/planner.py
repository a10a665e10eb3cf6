"""Planning submissions in a child with limited time and memory, so that no spec can hurt the daemon."""

import asyncio
import os
import resource
import signal
from collections.abc import Callable
from typing import TypeVar

from orchestrator import boot
from orchestrator.children import Child, Link
from orchestrator.errors import InputError, SweepctlError, UnavailableError

T = TypeVar("T")

CPU_LIMIT_S = 10
WALL_LIMIT_S = 45.0
MEMORY_LIMIT_BYTES = 384 << 20
TOO_LARGE = (
    f"The spec takes more than the limit of {CPU_LIMIT_S} s or {MEMORY_LIMIT_BYTES >> 20} MiB to plan. "
    "Use fewer points, GPUs or patterns in one submission."
)


class Planner:
    """The child stays between submissions, because starting it takes far longer than planning."""

    def __init__(self) -> None:
        self._child: Child | None = None
        self._turn = asyncio.Lock()

    async def carry_out(self, planning: Callable[[], T]) -> T:
        async with self._turn:
            answer = await asyncio.to_thread(self._ask, planning)
        if isinstance(answer, SweepctlError):
            raise answer
        return answer

    def _ask(self, planning: Callable[[], T]) -> T | SweepctlError:
        if self._child is None or self._child.process.poll() is not None:
            self._child = Child(__name__, env={"OPENBLAS_NUM_THREADS": "1"})
        child, has_died = self._child, False
        child.post(planning)
        try:
            answer: T | SweepctlError | None = child.receive(WALL_LIMIT_S)
            if answer is not None:
                return answer
        except EOFError:
            has_died = True
        self._child = None
        child.kill()
        if not has_died:
            return UnavailableError(f"Planning took over {WALL_LIMIT_S:g} s. The node may be overloaded; try again.")
        if child.process.wait() in (-signal.SIGPROF, -signal.SIGABRT, -signal.SIGSEGV):
            return InputError(TOO_LARGE)
        return UnavailableError("The daemon could not plan the sweep; it may be being upgraded. Try again.")


def _answer(planning: Callable[[], T]) -> T | SweepctlError:
    try:
        return planning()
    except SweepctlError as error:
        return error
    except MemoryError:
        return InputError(TOO_LARGE)
    except ImportError:
        return UnavailableError(boot.NOT_INSTALLED)
    except Exception as error:
        return InputError(f"The spec cannot be planned: {str(error)[:500] or type(error).__name__}")


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ceiling = resource.getrlimit(resource.RLIMIT_DATA)[1]
    if ceiling == resource.RLIM_INFINITY or ceiling > MEMORY_LIMIT_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, ceiling))
    daemon = Link.to_parent()
    while True:
        try:
            planning = daemon.receive()
        except EOFError:
            os._exit(0)
        signal.setitimer(signal.ITIMER_PROF, CPU_LIMIT_S)
        daemon.send(_answer(planning))
        signal.setitimer(signal.ITIMER_PROF, 0)

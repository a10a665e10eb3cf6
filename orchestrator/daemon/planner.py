"""Planning submissions in a child with limited time and memory, so that no spec can hurt the daemon."""

import asyncio
import os
import resource
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import TypeVar

from orchestrator import boot
from orchestrator.errors import InputError, SweepctlError, UnavailableError
from orchestrator.gpu.device import GpuInfo
from orchestrator.records import Json
from orchestrator.scheduler import admission, extending
from orchestrator.scheduler.admission import Study
from orchestrator.spec.load import validate
from orchestrator.spec.model import Spec
from orchestrator.spec.policy import Config

T = TypeVar("T")
CPU_LIMIT_S = 10
WALL_LIMIT_S = 45.0
MEMORY_LIMIT_BYTES = 384 << 20
TOO_LARGE = (
    f"The spec takes more than the limit of {CPU_LIMIT_S} s or {MEMORY_LIMIT_BYTES >> 20} MiB to plan. "
    "Use fewer points, GPUs or patterns in one submission."
)


def _plan(spec: Json, simulate: str | None, present: list[GpuInfo], config: Json) -> Study:
    site = Config.model_validate(config)
    return admission.preflight(validate(Spec, spec), simulate, lambda: present, site, for_daemon=True)


def _plan_extension(wish: extending.Wish, config: Json) -> extending.Reopening:
    return extending.preflight(wish, Config.model_validate(config), for_daemon=True)


class Planner:
    """The child stays between submissions, because starting it takes far longer than planning."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._connection: Connection | None = None
        self._turn = asyncio.Lock()

    async def plan(self, spec: Json, simulate: str | None, present: list[GpuInfo], config: Config) -> Study:
        return await self._in_child(partial(_plan, spec, simulate, present, config.model_dump(by_alias=True)))

    async def plan_extension(self, wish: extending.Wish, config: Config) -> extending.Reopening:
        return await self._in_child(partial(_plan_extension, wish, config.model_dump(by_alias=True)))

    async def _in_child(self, request: Callable[[], T]) -> T:
        async with self._turn:
            answer = await asyncio.to_thread(self._ask, request)
        if isinstance(answer, SweepctlError):
            raise answer
        return answer

    def _start(self) -> Connection:
        ours, theirs = socket.socketpair()
        with theirs:
            argv = boot.command(__name__)
            env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
            self._child = subprocess.Popen(argv, stdin=theirs.fileno(), env=env, start_new_session=True)
        return Connection(ours.detach())

    def _ask(self, request: Callable[[], T]) -> T | SweepctlError:
        if self._child is None or self._connection is None or self._child.poll() is not None:
            self._connection = self._start()
        assert self._child
        try:
            self._connection.send(request)
            if self._connection.poll(WALL_LIMIT_S):
                answer: T | SweepctlError = self._connection.recv()
                return answer
            self._child.kill()
            self._child.wait()
            return UnavailableError(f"Planning took over {WALL_LIMIT_S:g} s. The node may be overloaded; try again.")
        except (OSError, EOFError):
            pass  # how it died says why
        self._child.kill()
        if self._child.wait() in (-signal.SIGPROF, -signal.SIGABRT, -signal.SIGSEGV):
            return InputError(TOO_LARGE)
        return UnavailableError("The daemon could not plan the sweep; it may be being upgraded. Try again.")


def _answer(request: Callable[[], T]) -> T | SweepctlError:
    try:
        return request()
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
    connection = Connection(sys.stdin.fileno())
    while True:
        try:
            request = connection.recv()
        except (EOFError, OSError):
            os._exit(0)  # the daemon has gone
        signal.setitimer(signal.ITIMER_PROF, CPU_LIMIT_S)
        connection.send(_answer(request))
        signal.setitimer(signal.ITIMER_PROF, 0)

"""What the driver says of the GPUs that a request names. A GPU that hangs holds up only those who ask for it."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

from orchestrator import boot
from orchestrator.errors import UnavailableError
from orchestrator.gpu import probe
from orchestrator.hardware import GpuInfo
from orchestrator.spec.policy import Site

FRESH_S = 1.0
Wanted = tuple[int | str, ...]


class Surveys:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._threads = ThreadPoolExecutor(32, thread_name_prefix="survey")
        self._threads_for_all = ThreadPoolExecutor(2, thread_name_prefix="survey-all")
        self._recent: dict[Wanted, tuple[float, list[GpuInfo]]] = {}

    def forget(self) -> None:
        """A hold has changed what the GPUs are found at."""
        self._recent.clear()

    async def of(self, wanted: Wanted) -> list[GpuInfo]:
        now_s = time.monotonic()
        self._recent = {key: entry for key, entry in self._recent.items() if now_s - entry[0] < FRESH_S}
        if wanted not in self._recent:
            if not boot.installed():  # the child's failure would look like the driver's
                raise UnavailableError("sweepctl's own files are missing, as happens during an upgrade. Try again.")
            timeout_s = self._site.config.driver_timeout_s
            gpus = await asyncio.wrap_future(self._threads.submit(probe.survey, timeout_s, wanted))
            self._recent[wanted] = (time.monotonic(), gpus)
        return self._recent[wanted][1]

    async def of_all(self) -> probe.Survey:
        timeout_s = self._site.config.driver_timeout_s
        return await asyncio.wrap_future(self._threads_for_all.submit(probe.full_survey, timeout_s))

"""Waiting for a child that talks to the driver, without holding up the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
# A pool of its own, so that nothing that users ask for can make a restore wait for a thread.
_threads = ThreadPoolExecutor(64, thread_name_prefix="driver")


async def in_driver_thread(call: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(_threads, call, *arguments)

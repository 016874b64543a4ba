"""Keeps bulk work off the event loop, and small work out of the queue behind it."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import TypeVar
from weakref import WeakValueDictionary

Result = TypeVar("Result")

# About a millisecond's worth of bytes to tokenize or of logprobs to format.
_INLINE_ITEMS = 4096
_MEDIUM_ITEMS = 1 << 18

current_owner = ContextVar("current_owner", default="")
"""Whose request the running task serves."""


class _Lane:
    """One thread, so that the memory of large requests does not add up. Owners take turns."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(max_workers=1)
        self._turns = WeakValueDictionary[str, asyncio.Lock]()

    async def run(self, work: Callable[[], Result]) -> Result:
        # The thread's queue thus holds at most one piece of work of each owner.
        async with self._turns.setdefault(current_owner.get(), asyncio.Lock()):
            return await asyncio.wrap_future(self.thread.submit(work))


_medium, _bulk, _waiting, _blocking = _Lane(), _Lane(), _Lane(), _Lane()


async def offload(work: Callable[[], Result], items: int, may_wait: bool = False) -> Result:
    """Work that `may_wait` for another process can take seconds, however small it is."""
    if items <= _INLINE_ITEMS and not may_wait:
        return work()
    lane = _bulk if items > _MEDIUM_ITEMS else _waiting if may_wait else _medium
    return await lane.run(work)


async def offload_holding_gil(work: Callable[[], Result], items: int) -> Result:
    """For work that stops the event loop on any thread. The loop then gets as long to itself."""
    if items <= _MEDIUM_ITEMS:
        return work()

    def work_then_rest() -> Result:
        started = time.thread_time()
        try:
            return work()
        finally:
            _blocking.thread.submit(time.sleep, time.thread_time() - started)

    return await _blocking.run(work_then_rest)

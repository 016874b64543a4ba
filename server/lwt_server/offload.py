"""Keeps bulk work off the event loop, and small work out of the queue behind it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

# About a millisecond's worth of bytes to tokenize or of logprobs to format.
_INLINE_ITEMS = 4096
_MEDIUM_ITEMS = 1 << 18
# One at a time, so that the memory of large requests does not add up.
_medium, _bulk = ThreadPoolExecutor(max_workers=1), ThreadPoolExecutor(max_workers=1)
_waiting = ThreadPoolExecutor(max_workers=1)


async def offload(work: Callable[[], Result], items: int, may_wait: bool = False) -> Result:
    """Work that `may_wait` for another process can take seconds, however small it is."""
    if items <= _INLINE_ITEMS and not may_wait:
        return work()
    queue = _bulk if items > _MEDIUM_ITEMS else _waiting if may_wait else _medium
    return await asyncio.wrap_future(queue.submit(work))

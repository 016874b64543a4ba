"""Keeps bulk work off the event loop, and small work out of the queue behind it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

# About a millisecond's worth of bytes to tokenize or of logprobs to format.
_INLINE_ITEMS = 4096
# One at a time, so that the memory of large requests does not add up.
_bulk = ThreadPoolExecutor(max_workers=1)


async def offload(work: Callable[[], Result], items: int) -> Result:
    if items <= _INLINE_ITEMS:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_bulk, work)

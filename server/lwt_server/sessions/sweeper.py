"""Keeps the store within its budgets, in the background."""

import asyncio
import contextlib
import itertools

from lwt_server.errors import ApiError
from lwt_server.sessions.sessions import Sessions
from lwt_server.store import log

_SWEEP_SECONDS = 3600
_EXPIRED_PER_QUERY = 10_000


async def sweep(sessions: Sessions, response_budget: int) -> None:
    for tick in itertools.count():
        if tick % _SWEEP_SECONDS == 0 or sessions.response_bytes_added > response_budget / 10:
            sessions.response_bytes_added = 0
            with contextlib.suppress(ApiError):
                await _expire(sessions, response_budget)
                await sessions.saver.make_room()
        await sessions.scrub()
        await asyncio.sleep(1)


async def _expire(sessions: Sessions, budget: int) -> None:
    """A transaction for each, so that turns get in between."""
    while expired := await sessions.database.read(log.expired, budget, _EXPIRED_PER_QUERY):
        for session in expired:
            await sessions.database.write_alone(log.delete, session)
            sessions.forget(session)

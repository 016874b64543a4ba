"""Keeps the store within its budgets, in the background."""

import asyncio
import contextlib
import itertools
import logging
from collections import Counter

from lwt_server.errors import ApiError
from lwt_server.sessions import pages
from lwt_server.sessions.sessions import Sessions
from lwt_server.store import responses

logger = logging.getLogger(__name__)

_SWEEP_SECONDS = 3600
_LOG_SECONDS = 60
# For the pages of saves that crashed.
_COLLECT_SECONDS = 60


class Sweeper:
    def __init__(self, sessions: Sessions, response_budget: int) -> None:
        self._sessions, self._database = sessions, sessions.database
        self._response_budget = response_budget
        self._unlogged = Counter[str]()
        """How many responses each owner has lost to the budget."""

    async def run(self) -> None:
        was_full, next_log = False, 0
        try:
            for second in itertools.count():
                is_full = self._database.dialect.is_full
                if is_full and not was_full:
                    logger.error("The session store's disk is full. It takes only deletions.")
                # A full disk is reported by now, and a failure of the store by the database.
                with contextlib.suppress(ApiError):
                    if second % _SWEEP_SECONDS == 0 or is_full != was_full:
                        await self._sweep()
                    elif self._sessions.has_new_responses:
                        await self._evict()
                    if second % _COLLECT_SECONDS == 0:
                        await pages.collect(self._database)
                if self._unlogged and second >= next_log:
                    self._log_evictions()
                    next_log = second + _LOG_SECONDS
                was_full = is_full
                await self._sessions.scrub()
                await asyncio.sleep(1)
        finally:
            self._log_evictions()

    async def _sweep(self) -> None:
        while expired := await self._database.write_alone(responses.expire):
            for session in expired:
                self._sessions.forget(session)
        await self._evict()
        await self._sessions.saver.make_room()
        await self._sessions.models.recall()
        await self._sessions.models.remember_served()

    async def _evict(self) -> None:
        self._sessions.has_new_responses = False
        budget = self._response_budget
        # A read first, since writing alone holds up every turn.
        if not await self._database.read(responses.exceed, budget):
            return
        while evicted := await self._database.write_alone(responses.evict, budget):
            for session in evicted:
                self._sessions.forget(session)
                self._unlogged[session.owner] += 1

    def _log_evictions(self) -> None:
        for owner, count in self._unlogged.items():
            logger.warning(
                "Stored responses exceeded --response-disk, so the oldest %d of %s were deleted.",
                count,
                f"the owner {owner!r}" if owner else "those made without a key",
            )
        self._unlogged.clear()

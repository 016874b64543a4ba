"""Lets one turn of a session run at a time, and answers a repeated turn from the store."""

import asyncio
from dataclasses import dataclass, field

from lwt_server.errors import ApiError
from lwt_server.store import transactions
from lwt_server.store.database import Database
from lwt_server.store.records import Idempotency, Session, StoredReply

# A client that drops a stream may send its next turn before the last has been cleared away.
_UNWINDING_SECONDS = 0.2


@dataclass(eq=False)
class Claim:
    """A turn in progress."""

    owner: str
    session_id: str
    request: bytes
    """A digest of what is asked."""
    idempotency_key: str | None = None
    is_retry: bool = False
    """Whether the client says that it has sent this request before."""
    ended: asyncio.Future[bool] = field(default_factory=asyncio.Future)
    """With whether the turn was committed."""

    @property
    def idempotency(self) -> Idempotency | None:
        return Idempotency(self.idempotency_key, self.request) if self.idempotency_key else None


class Claims:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._by_session: dict[tuple[str, str], Claim] = {}

    async def take(self, claim: Claim) -> tuple[Session, StoredReply | None]:
        """The session and, if it has had this very turn, the reply. The caller must `release`."""
        place = claim.owner, claim.session_id
        if other := self._by_session.get(place):
            await asyncio.wait([other.ended], timeout=_UNWINDING_SECONDS)
            if place in self._by_session or not other.ended.done() or other.ended.result():
                session, stored = await self._find(claim)
                if stored:
                    return session, stored
                is_retry = claim.idempotency is not None and other.idempotency == claim.idempotency
                message = "Another turn of this session is in progress."
                raise ApiError(409, message, "session", "session_busy", retry=is_retry)
        self._by_session[place] = claim
        return await self._find(claim)

    def release(self, claim: Claim, committed: bool) -> None:
        claim.ended.set_result(committed)
        if self._by_session.get(place := (claim.owner, claim.session_id)) is claim:
            del self._by_session[place]

    def drop(self, session: Session) -> Claim | None:
        """Free the id of a deleted session, whose turn may still be running."""
        return self._by_session.pop((session.owner, session.id), None)

    async def _find(self, claim: Claim) -> tuple[Session, StoredReply | None]:
        key = claim.idempotency_key or None
        session, stored = await self._database.read(
            transactions.find_with_reply, claim.owner, claim.session_id, "session", key
        )
        if stored and not claim.request.startswith(stored.request):
            message = "This Idempotency-Key was used for another request in this session."
            raise ApiError(400, message, code="idempotency_key_reused")
        if key is None and claim.is_retry and session.last_request == claim.request:
            message = (
                "This is a retry of the session's last turn, which is stored, so nothing was "
                "appended. The session's /text has the reply. With an Idempotency-Key header on "
                "each turn, a retry gets the reply itself."
            )
            raise ApiError(409, message, "session", "turn_already_stored")
        return session, stored

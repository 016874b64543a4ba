"""One budget, shared among owners, and a deadline for the bodies and replies in memory."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from lwt_server import limits
from lwt_server.api.error_handlers import error_response
from lwt_server.errors import ApiError

PIECE_BYTES = 64 << 10
"""What a connection buffers anyway. No more than this is not counted, so it is never refused."""


class Budget:
    """An owner may use all that is free. When it runs short, whoever holds the most gives way."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.held: dict[Transfer, int] = {}
        """Oldest first."""

    def take(self, transfer: "Transfer", size: int, before_own: bool = False) -> bool:
        """In place of what it held. `before_own` lets it displace its own owner's transfers."""
        others = {other: held for other, held in self.held.items() if other is not transfer}
        by_owner = Counter({transfer.owner: size})
        for other, held in others.items():
            by_owner[other.owner] += held
        displaced = []
        while others and by_owner.total() > self._max_bytes:
            ((heaviest, _),) = by_owner.most_common(1)
            oldest = next((other for other in others if other.owner == heaviest), None)
            if oldest is None or (heaviest == transfer.owner and not before_own):
                return False
            by_owner[heaviest] -= others.pop(oldest)
            displaced.append(oldest)
        for other in displaced:
            other.give_way()
        self.held[transfer] = size
        return True


_budget = Budget(limits.MAX_BYTES_IN_FLIGHT)


class Transfer:
    """One request's body and reply. Whoever makes one must `release` it."""

    def __init__(self, owner: str, scope: Scope, send: Send, budget: Budget = _budget) -> None:
        self.owner, self._scope, self._send, self._budget = owner, scope, send, budget
        self._deadline: asyncio.Timeout | None = None
        self._gave_way = False

    def hold(self, size: int) -> None:
        if not self._take(size):
            raise _no_room()

    def release(self) -> None:
        self._budget.held.pop(self, None)

    def give_way(self) -> None:
        """Ends a wait for the client. The server's own work on the bytes soon ends by itself."""
        self.release()
        self._gave_way = True
        if self._deadline and not self._deadline.expired():
            self._deadline.reschedule(0)

    async def read_body(self, receive: Receive, max_bytes: int) -> bytes:
        """Its bytes stay held."""
        body, has_more = bytearray(), True
        size = _content_length(Headers(scope=self._scope))
        try:
            self._hold_body(size, max_bytes)
            async with self._pacing() as note_progress:
                while has_more:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise ClientDisconnect
                    piece, has_more = message.get("body", b""), message.get("more_body", False)
                    note_progress(len(piece))
                    body += piece
                    if len(body) > size:
                        self._hold_body(size := len(body), max_bytes)
            return bytes(body)
        except TimeoutError:
            raise (_no_room() if self._gave_way else _too_slow()) from None
        finally:
            # An error's traceback would keep it.
            body.clear()

    async def send(self, message: Message) -> None:
        """Raises `ClientDisconnect` if the reply is given up."""
        if message["type"] == "http.response.start":
            await self._start(message)
        elif len(message.get("body", b"")) > PIECE_BYTES:
            await self._send_in_pieces(message["body"], message.get("more_body", False))
        else:
            await self._send(message)

    def _hold_body(self, size: int, max_bytes: int) -> None:
        if size > max_bytes:
            raise ApiError(413, f"The body exceeds {max_bytes >> 20} MiB.")
        self.hold(size)

    async def _start(self, message: Message) -> None:
        if self._take_for_reply(_content_length(Headers(raw=message["headers"]))):
            return await self._send(message)
        refusal = error_response(_no_room())
        kept = [field for field in message["headers"] if not field[0].startswith(b"content-")]
        await self._send({**message, "status": 429, "headers": kept + refusal.raw_headers})
        await self._send({"type": "http.response.body", "body": refusal.body})
        raise ClientDisconnect

    async def _send_in_pieces(self, data: bytes, has_more: bool) -> None:
        """A connection would take it all at once, and keep it for as long as it goes unread."""
        if not self._take_for_reply(len(data)):
            raise ClientDisconnect
        try:
            async with self._pacing() as note_progress:
                for start in range(0, len(data), PIECE_BYTES):
                    end = start + PIECE_BYTES
                    piece = {"body": data[start:end], "more_body": has_more or end < len(data)}
                    await self._send({"type": "http.response.body"} | piece)
                    note_progress(PIECE_BYTES)
        except TimeoutError:
            raise ClientDisconnect from None
        finally:
            self.release()

    def _take_for_reply(self, size: int) -> bool:
        # A GET can be asked for again, but what a POST has generated would be lost.
        return self._take(size, before_own=self._scope["method"] == "POST")

    def _take(self, size: int, before_own: bool = False) -> bool:
        self._gave_way = False
        if size <= PIECE_BYTES:
            self.release()
            return True
        return self._budget.take(self, size, before_own)

    @contextlib.asynccontextmanager
    async def _pacing(self) -> AsyncIterator[Callable[[int], None]]:
        """Times out on a client that stalls, or that falls that long behind the least rate."""
        clock = asyncio.get_running_loop().time

        def note_progress(size: int) -> None:
            if self._gave_way:
                raise TimeoutError
            if not deadline.expired():
                earned = (deadline.when() or 0) + size / limits.MIN_BYTES_PER_SECOND
                deadline.reschedule(min(earned, clock() + limits.STALL_SECONDS))

        try:
            async with asyncio.timeout(limits.STALL_SECONDS) as deadline:
                self._deadline = deadline
                yield note_progress
        finally:
            self._deadline = None


def _content_length(headers: Headers) -> int:
    return int(headers.get("content-length", 0))


def _no_room() -> ApiError:
    message = "Too many large bodies and replies are under way; try again shortly."
    return ApiError(429, message, code="rate_limit_exceeded")


def _too_slow() -> ApiError:
    return ApiError(408, "The body came too slowly.", code="request_timeout")

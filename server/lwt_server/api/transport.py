"""How replies go out, so that no ending leaves a sequence running."""

import asyncio
import contextlib
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import Depends, Header, Request, Response
from sse_starlette import EventSourceResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from lwt_server.errors import ApiError
from lwt_server.generation.deltas import Delta, join
from lwt_server.generation.job import Reply
from lwt_server.pipeline.pipeline import AnyBody, Pipeline
from lwt_server.pipeline.plan import Caller

Result = TypeVar("Result")

_CLIENT_CLOSED_REQUEST = 499


class Later(Response):
    """A reply that is made after its route has returned, and so has let go of the body."""

    def __init__(self, make: Callable[[], Awaitable[Response]]) -> None:
        super().__init__()
        self._make = make

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._make()
        await response(scope, receive, send)


class EventStream(EventSourceResponse):
    def __init__(
        self, reply: Reply, events: AsyncIterator[str], error_events: Callable[[ApiError], str]
    ) -> None:
        async def encoded() -> AsyncIterator[bytes]:
            try:
                async for batch in events:
                    if batch:
                        yield batch.encode()
                self._outcome = self.status_code
            except ApiError as error:
                self._outcome = error.status
                yield error_events(error).encode()

        # No pings and no CRLF, which both break simple parsers. The grace period lets a
        # shutdown's error event out.
        super().__init__(encoded(), ping=0, sep="\n", shutdown_grace_period=2)
        self._reply, self._outcome = reply, _CLIENT_CLOSED_REQUEST

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Not in the generator, whose `finally` does not run if it was never started.
        with contextlib.closing(self._reply), contextlib.suppress(ClientDisconnect):
            await super().__call__(scope, receive, send)
        scope["state"]["stream_status"] = self._outcome


def json_reply(payload: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(payload), status, media_type="application/json")


def or_events(whole: type) -> dict[int | str, dict[str, Any]]:
    """For OpenAPI."""
    return {200: {"model": whole, "content": {"text/event-stream": {}}}}


async def _owner_of(request: Request) -> str:
    return str(request.state.owner)


Owner = Annotated[str, Depends(_owner_of)]
IdempotencyKey = Annotated[str | None, Header(max_length=255)]


def affinity_in(request: Request) -> str:
    """The key that a cluster routed it by, if any."""
    return str(request.scope["state"].get("affinity", ""))


async def begin(
    pipeline: Pipeline, request: Request, body: AnyBody, idempotency_key: str | None = None
) -> Reply:
    size = request.state.body_bytes
    is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
    caller = Caller(await _owner_of(request), size, idempotency_key, affinity_in(request), is_retry)
    request.state.reply = reply = await unless_gone(request, pipeline.begin(caller, body))
    return reply


async def collect(reply: Reply, request: Request) -> list[Delta]:
    """The whole reply, as one delta for each choice."""

    async def joined() -> list[Delta]:
        return join([delta async for deltas in reply.stream() for delta in deltas])

    with contextlib.closing(reply):
        return await unless_gone(request, joined())


async def unless_gone(request: Request, work: Coroutine[Any, Any, Result]) -> Result:
    """Wait for it, or cancel it if the client leaves first."""
    task = asyncio.create_task(_leaving_no_locals(work))
    # The body has been read, so the next message can only be the disconnect.
    gone = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ApiError(_CLIENT_CLOSED_REQUEST, "The client closed the connection.")
        return task.result()
    finally:
        task.cancel()
        gone.cancel()
        # Its error's traceback holds this frame, and the cycle would keep the body.
        del task


async def _leaving_no_locals(work: Coroutine[Any, Any, Result]) -> Result:
    """A task keeps its error, and so the bytes in its frames. A timeout there makes it a cycle."""
    try:
        return await work
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        raise

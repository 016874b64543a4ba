"""How bodies come in and replies go out, so that no ending leaves a sequence running."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import Depends, Header, HTTPException, Request, Response
from fastapi.routing import APIRoute
from sse_starlette import EventSourceResponse
from starlette.datastructures import MutableHeaders
from starlette.types import Message, Receive, Scope, Send

from lwt_server.errors import ApiError
from lwt_server.generation.deltas import Delta, join
from lwt_server.generation.job import Reply
from lwt_server.limits import MAX_BODY_BYTES
from lwt_server.pipeline.pipeline import AnyBody, Pipeline
from lwt_server.pipeline.plan import Caller

Result = TypeVar("Result")

SEND_SECONDS = 30
_CLIENT_CLOSED_REQUEST = 499


class JsonRoute(APIRoute):
    """Reads the body as JSON whatever it is labelled: `curl -d` calls it a form."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def relabel(request: Request) -> Response:
            MutableHeaders(scope=request.scope)["content-type"] = "application/json"
            return await handler(Request(request.scope, limited(request, MAX_BODY_BYTES)))

        return relabel


def limited(request: Request, max_bytes: int) -> Receive:
    """FastAPI's own `max_body_size` answers in plain text, which no handler can replace."""
    size, declared = 0, int(request.headers.get("content-length", 0))

    async def counting() -> Message:
        nonlocal size
        message = await request.receive()
        size += len(message.get("body", b""))
        if max(size, declared) > max_bytes:
            raise HTTPException(413, f"The body exceeds {max_bytes >> 20} MiB.")
        return message

    return counting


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
        super().__init__(
            encoded(), ping=0, sep="\n", send_timeout=SEND_SECONDS, shutdown_grace_period=2
        )
        self._reply, self._outcome = reply, _CLIENT_CLOSED_REQUEST

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Not in the generator, whose `finally` does not run if it was never started.
        with contextlib.closing(self._reply), contextlib.suppress(TimeoutError):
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
    size = len(await request.body())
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
    task = asyncio.create_task(work)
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

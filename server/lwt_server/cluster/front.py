"""Passes each request to a replica that Ray's router picks, and its reply back."""

import asyncio
import contextlib
import logging

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException, RequestCancelledError
from ray.serve.handle import DeploymentHandle
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope, Send

from lwt_server.api.access import Access, Gate, guarded
from lwt_server.api.error_handlers import error_response
from lwt_server.api.events import ResponseEvents, chunk_error_ending
from lwt_server.api.request_log import Observed
from lwt_server.api.transport import SEND_SECONDS, unless_gone
from lwt_server.cluster.affinity import affinity_of
from lwt_server.cluster.status import MERGERS, Answer, health_of_none
from lwt_server.errors import ApiError
from lwt_server.limits import MAX_BODY_BYTES

logger = logging.getLogger(__name__)

_ARRIVAL_SECONDS = 15
_STATUS_SECONDS = 3
_PASSED_ON = "type", "http_version", "method", "scheme", "path", "query_string", "headers"
_LOST = RayError, RayServeException, TimeoutError


class Front:
    def __init__(self, access: Access, replicas: DeploymentHandle | None = None) -> None:
        self._gate, self.replicas = Gate(self._refuse, access), replicas
        """None while they start."""
        self._without_replica = guarded(self._refuse, access)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        is_polled = scope["path"] in MERGERS
        if self.replicas is not None:
            relay = _Relay(scope, send)
            try:
                # `unless_gone` raises an ApiError.
                with contextlib.suppress(ClientDisconnect, ApiError):
                    await self._pass_on(self.replicas, Request(scope, receive), relay)
                return
            except _LOST as error:
                if not is_polled:
                    logger.error(
                        "A request lost its replica, or found none (%s).", type(error).__name__
                    )
                if relay.has_begun:
                    return await relay.fail(self._failure)
        app = self._without_replica
        await (app if is_polled else Observed(app))(scope, receive, send)

    @property
    def _failure(self) -> ApiError:
        if self.replicas is None:
            return ApiError(503, "The server is loading; try again shortly.")
        return ApiError(503, "No replica answered to the end; try again shortly.")

    async def _refuse(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_health = scope["path"] == "/health"
        reply = (
            health_of_none(self.replicas is None) if is_health else error_response(self._failure)
        )
        await reply(scope, receive, send)

    async def _pass_on(self, replicas: DeploymentHandle, request: Request, relay: "_Relay") -> None:
        scope = {key: request.scope[key] for key in _PASSED_ON}
        method, path = scope["method"], scope["path"]
        # Replicas do the refusing, so that every request is logged and counted in one way.
        is_admitted = self._gate.admits(scope)
        if is_admitted and method == "GET" and path in MERGERS:
            answers = await _ask_all(replicas, scope)
            return await relay.send(MERGERS[path](answers))
        body, is_whole = await _read_body(replicas, request) if is_admitted else (b"", False)
        scope["state"] = {"affinity": (key := affinity_of(method, path, body))}
        batches = replicas.options(stream=True, session_id=key).answer.remote(scope, body)

        async def relay_all() -> None:
            async with asyncio.timeout(_ARRIVAL_SECONDS) as deadline:
                try:
                    async for batch in batches:
                        deadline.reschedule(None)
                        await relay.send(batch)
                except RequestCancelledError:
                    # Ray's word for this task's own cancellation, or the deadline's.
                    raise asyncio.CancelledError from None

        try:
            await unless_gone(request, relay_all()) if is_whole else await relay_all()
        finally:
            if not relay.has_ended:
                batches.cancel()


async def _read_body(replicas: DeploymentHandle, request: Request) -> tuple[bytes, bool]:
    """And whether that is all. Of one too large, only enough for a replica to refuse it."""
    max_bytes = MAX_BODY_BYTES
    if request.scope["path"] == "/v1/sessions/import":
        max_bytes = await asyncio.wait_for(replicas.max_import_bytes.remote(), _ARRIVAL_SECONDS)
    if int(request.headers.get("content-length", 0)) > max_bytes:
        return b"", False
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > max_bytes:
            break
    return bytes(body), len(body) <= max_bytes


async def _ask_all(replicas: DeploymentHandle, scope: Scope) -> list[Answer]:
    """Of those that answer in time. Ray's `results_async` gives none if one replica hangs."""
    broadcast = replicas.broadcast("answer_whole", scope)
    calls = await asyncio.wait_for(broadcast._fetch_replica_results_async(), _STATUS_SECONDS)
    results = await asyncio.gather(
        *(asyncio.wait_for(call.get_async(), _STATUS_SECONDS) for call in calls),
        return_exceptions=True,
    )
    if answers := [Answer.of(*r) for r in results if not isinstance(r, BaseException)]:
        return answers
    raise TimeoutError


class _Relay:
    """Sends a reply, and can end a stream with an error."""

    def __init__(self, scope: Scope, send: Send) -> None:
        self._scope, self._send = scope, send
        self._start: Message | None = None
        self.has_ended = False

    @property
    def has_begun(self) -> bool:
        return self._start is not None

    async def send(self, messages: list[Message]) -> None:
        try:
            async with asyncio.timeout(SEND_SECONDS):
                for message in messages:
                    self._start = self._start or message
                    self.has_ended = "body" in message and not message.get("more_body")
                    await self._send(message)
        except TimeoutError:
            raise ClientDisconnect from None

    async def fail(self, error: ApiError) -> None:
        assert self._start
        kind = Headers(raw=self._start["headers"]).get("content-type", "")
        if self.has_ended or not kind.startswith("text/event-stream"):
            return
        if self._scope["path"] == "/v1/responses":
            ending = ResponseEvents().error_ending(error)
        else:
            ending = chunk_error_ending(error)
        with contextlib.suppress(ClientDisconnect):
            await self.send([{"type": "http.response.body", "body": ending.encode()}])

"""Passes each request to a replica that Ray's router picks, and its reply back."""

import asyncio
import contextlib
import logging
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException, RequestCancelledError
from ray.serve.handle import DeploymentHandle
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope, Send

from lwt_server.api.access import Access, Gate, guarded
from lwt_server.api.error_handlers import error_response
from lwt_server.api.events import ResponseEvents, chunk_error_ending
from lwt_server.api.in_flight import PIECE_BYTES, Transfer
from lwt_server.api.request_log import Observed
from lwt_server.api.routing import BODY_REFUSAL
from lwt_server.api.transport import unless_gone
from lwt_server.cluster.affinity import affinity_of
from lwt_server.cluster.status import MERGERS, Answer, health_of_none
from lwt_server.errors import ApiError
from lwt_server.limits import MAX_BODY_BYTES
from lwt_server.service import fix_malloc_threshold

logger = logging.getLogger(__name__)

_ARRIVAL_SECONDS = 15
_STATUS_SECONDS = 3
_PASSED_ON = "type", "http_version", "method", "scheme", "path", "query_string", "headers"
_LOST = RayError, RayServeException, TimeoutError


class Front:
    def __init__(self, access: Access, replicas: DeploymentHandle | None = None) -> None:
        fix_malloc_threshold()
        self._gate, self.replicas = Gate(_discard, access), replicas
        """None while they start."""
        self._without_replica = guarded(self._refuse, access)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        is_polled = scope["path"] in MERGERS
        if self.replicas is not None:
            await self._gate(scope, receive, _discard)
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
            finally:
                relay.transfer.release()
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
        state: dict[str, Any] = {}
        scope = {key: request.scope[key] for key in _PASSED_ON} | {"state": state}
        method, path = request.method, request.scope["path"]
        # Replicas do the refusing, so that every request is logged and counted in one way.
        body, is_whole = b"", False
        if relay.is_admitted:
            if method == "GET" and path in MERGERS:
                answers = await _ask_all(replicas, scope)
                return await relay.send(MERGERS[path](answers))
            max_bytes = await _max_body_bytes(replicas, path)
            try:
                body, is_whole = await relay.transfer.read_body(request.receive, max_bytes), True
            except ApiError as error:
                state[BODY_REFUSAL] = error.status, str(error), error.param, error.code
        state["affinity"] = affinity_of(method, path, body)
        handing_over = _hand_over(
            replicas.options(session_id=state["affinity"]), scope, body, relay
        )
        del body
        await unless_gone(request, handing_over) if is_whole else await handing_over


async def _discard(*_: object) -> None:
    """The gate here is asked only whose a request is."""


async def _max_body_bytes(replicas: DeploymentHandle, path: str) -> int:
    if path != "/v1/sessions/import":
        return MAX_BODY_BYTES
    return int(await asyncio.wait_for(replicas.max_import_bytes.remote(), _ARRIVAL_SECONDS))


async def _hand_over(handle: DeploymentHandle, scope: Scope, body: bytes, relay: "_Relay") -> None:
    """Ray keeps a call's arguments until it ends, so a large body goes ahead in a short call."""
    answer, batches = handle.options(stream=True).answer, None
    try:
        async with asyncio.timeout(_ARRIVAL_SECONDS) as deadline:
            try:
                parcel = await handle.deposit.remote(body) if len(body) > PIECE_BYTES else body
                batches = answer.remote(scope, parcel)
                if await anext(batches, None) is None:
                    # The router chose another replica for the second call.
                    batches = answer.remote(scope, body)
                    await anext(batches)
                deadline.reschedule(None)
                del body
                relay.transfer.release()
                async for batch in batches:
                    await relay.send(batch)
            except RequestCancelledError:
                # Ray's word for this task's own cancellation, or the deadline's.
                raise asyncio.CancelledError from None
    finally:
        if batches is not None and not relay.has_ended:
            batches.cancel()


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
        state = scope.get("state", {})
        self._scope, self.is_admitted = scope, "owner" in state
        self.transfer = Transfer(state.get("owner") or "", scope, send)
        self._start: Message | None = None
        self.has_ended = False

    @property
    def has_begun(self) -> bool:
        return self._start is not None

    async def send(self, messages: list[Message]) -> None:
        for message in messages:
            self._start = self._start or message
            self.has_ended = "body" in message and not message.get("more_body")
            await self.transfer.send(message)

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

"""Gives each request an id, a log line and its counts, with nothing that a client wrote."""

import logging
import time
import uuid
from http import HTTPMethod

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lwt_server import metrics
from lwt_server.generation.job import Reply

logger = logging.getLogger(__name__)

TOOLS_HEADER = "x-lwt-tools"
_POLLED = ("/health", "/metrics")


class Observed:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request_id, started, status = f"req_{uuid.uuid4().hex}", time.perf_counter(), 499

        async def labelled(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
                if scope.get("state", {}).get("hides_tools"):
                    message["headers"].append((TOOLS_HEADER.encode(), b"not-shown"))
            await send(message)

        try:
            await self._app(scope, receive, labelled)
        finally:
            state = scope.get("state", {})
            status = state.get("stream_status", status)
            route = getattr(scope.get("route"), "path", "-")
            metrics.REQUESTS.labels(route, status).inc()
            tokens = _count(state["reply"]) if "reply" in state else ""
            if state.get("hides_tools"):
                tokens += " tools=not-shown"
            method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "-"
            milliseconds = 1000 * (time.perf_counter() - started)
            level = logging.DEBUG if route in _POLLED else logging.INFO
            line = "%s %s %s %d %.0fms%s"
            logger.log(level, line, request_id, method, route, status, milliseconds, tokens)


def _count(reply: Reply) -> str:
    model, (prompt, cached, generated, _) = reply.model.name, reply.usage
    metrics.PROMPT_TOKENS.labels(model).inc(prompt)
    metrics.CACHED_TOKENS.labels(model).inc(cached)
    metrics.GENERATED_TOKENS.labels(model).inc(generated)
    metrics.CACHE_LOOKUPS.labels("hit" if cached else "miss").inc()
    return f" model={model} prompt={prompt} cached={cached} generated={generated}"

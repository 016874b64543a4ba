"""`POST /v1/trace`."""

from fastapi import APIRouter, Request, Response

from lwt_server.api.routing import StrictRoute
from lwt_server.api.transport import Owner, json_reply, unless_gone
from lwt_server.catalog.catalog import Catalog
from lwt_server.engine_link.client import EngineClient
from lwt_server.offload import offload
from lwt_server.pipeline.trace import TraceRun, tokens_to_trace
from lwt_server.schema import replies
from lwt_server.schema.trace import TraceBody


def router(catalog: Catalog, engine: EngineClient) -> APIRouter:
    routes = APIRouter(route_class=StrictRoute)

    @routes.post("/v1/trace", responses={200: {"model": replies.Trace}})
    async def trace(body: TraceBody, request: Request, owner: Owner) -> Response:
        model, size = catalog.find(body.model), len(body.prompt)
        with engine.admitting(owner, size):
            tokens = await offload(lambda: tokens_to_trace(body.prompt, model), size)
        run = await unless_gone(request, TraceRun.of(tokens, model, engine, owner))
        numbers = len(tokens) * model.config.layers * max(1, model.config.timescales)
        return await offload(lambda: json_reply(run.report()), numbers)

    return routes

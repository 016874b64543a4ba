"""The models, `/health` and `/metrics`."""

import prometheus_client
from fastapi import APIRouter, Response

from lwt_server import metrics
from lwt_server.api.events import Json
from lwt_server.api.transport import json_reply
from lwt_server.catalog.catalog import Catalog, ServedModel
from lwt_server.schema import replies
from lwt_server.sessions.sessions import Sessions, StoreStatus


def router(catalog: Catalog, sessions: Sessions) -> APIRouter:
    routes, engine = APIRouter(), sessions.engine

    def snapshot_bytes(store: StoreStatus) -> dict[str, int | None]:
        return {**engine.cached._asdict(), "disk": store.snapshot_bytes}

    @routes.get(
        "/health",
        responses={status: {"model": replies.Health} for status in (200, 503)},
        openapi_extra={"security": []},
    )
    async def health() -> Response:
        store, loaded = await sessions.store_status(), engine.loaded
        # Still a 200: requests that store nothing are served, and a deletion must get through.
        is_degraded = engine.status == "ok" and store.state != "ok"
        report = {
            "status": "degraded" if is_degraded else engine.status,
            "store": store.state,
            "device": loaded and loaded.device,
            "path": loaded and loaded.compute_path,
            "fallbacks": engine.launcher.fallbacks,
            "slots": loaded and dict(zip(catalog.models, loaded.slots, strict=True)),
            "running": engine.running,
            "waiting": engine.waiting + engine.held_back,
            "snapshot_bytes": snapshot_bytes(store),
        }
        return json_reply(report, 200 if engine.status == "ok" else 503)

    @routes.get(
        "/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}}
    )
    async def prometheus_metrics() -> Response:
        metrics.RUNNING.set(engine.running)
        metrics.WAITING.set(engine.waiting + engine.held_back)
        for tier, size in snapshot_bytes(await sessions.store_status()).items():
            metrics.SNAPSHOT_BYTES.labels(tier).set(float("nan") if size is None else size)
        text = prometheus_client.generate_latest()
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

    def describe(model: ServedModel) -> Json:
        return _describe(model, engine.max_context(model))

    @routes.get("/v1/models", response_model=replies.Models)
    async def list_models() -> Json:
        return {"object": "list", "data": [describe(model) for model in catalog.models.values()]}

    @routes.get("/v1/models/{model:path}", response_model=replies.Model | replies.Models)
    async def get_model(model: str) -> Json:
        return describe(catalog.find(model)) if model else await list_models()

    return routes


def _describe(model: ServedModel, max_context: int | None) -> Json:
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "lwt-server",
        "root": model.name,
        # Clients look for one or the other: vLLM's name, and OpenRouter's.
        "max_model_len": max_context,
        "context_length": max_context,
    }

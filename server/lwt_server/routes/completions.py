"""`POST /v1/completions`."""

import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from lwt_server.catalog import Catalog
from lwt_server.engine_client import EngineClient
from lwt_server.generation import Generation
from lwt_server.job import Delta, Job, ScoredToken
from lwt_server.offload import offload
from lwt_server.prompts import completion_job
from lwt_server.routes.transport import EventStream, JsonRoute, collect
from lwt_server.schema import CompletionBody
from lwt_server.vocabulary import Vocabulary

Json = dict[str, Any]


def router(catalog: Catalog, engine: EngineClient) -> APIRouter:
    routes = APIRouter(route_class=JsonRoute)

    @routes.post("/v1/completions", responses={"4XX": {"description": "An OpenAI error"}})
    async def create_completion(body: CompletionBody, request: Request) -> Response:
        model = catalog.find(body.model)
        job = await offload(lambda: completion_job(body, model), len(await request.body()))
        generation = Generation(job, engine)
        head = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model.name,
        }
        if body.stream:
            chunks = _chunks(generation, job, head, body.stream_options.include_usage)
            return EventStream(generation, chunks)
        deltas = await collect(generation, request)
        logprobs = sum(len(delta.scored) for delta in deltas) * (2 + (job.top_logprobs or 0))
        choices = await offload(lambda: [_encoded_choice(delta, job) for delta in deltas], logprobs)
        reply = head | {"choices": choices, "usage": _usage(generation)}
        return Response(msgspec.json.encode(reply), media_type="application/json")

    return routes


async def _chunks(
    generation: Generation, job: Job, head: Json, include_usage: bool
) -> AsyncIterator[list[Json]]:
    if include_usage:
        head = head | {"usage": None}
    async for deltas in generation.stream():
        yield [head | {"choices": [_choice(delta, job)]} for delta in deltas]
    if include_usage:
        yield [head | {"choices": [], "usage": _usage(generation)}]


def _encoded_choice(delta: Delta, job: Job) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(_choice(delta, job)))


def _choice(delta: Delta, job: Job) -> Json:
    scoring = job.top_logprobs is not None
    return {
        "index": delta.index,
        "text": delta.text,
        "logprobs": _logprobs(delta.scored, job.model.vocabulary) if scoring else None,
        "finish_reason": delta.finish,
    }


def _logprobs(scored: list[ScoredToken], vocabulary: Vocabulary) -> Json:
    label = vocabulary.labels.__getitem__
    return {
        "tokens": [label(token) for token, _, _ in scored],
        "token_logprobs": [score and score.logprob for _, _, score in scored],
        "top_logprobs": [
            score
            and dict(zip(map(label, score.top_tokens), score.top_logprobs, strict=True))
            | {label(token): score.logprob}
            for token, _, score in scored
        ],
        "text_offset": [offset for _, offset, _ in scored],
    }


def _usage(generation: Generation) -> Json:
    return {
        "prompt_tokens": generation.prompt_tokens,
        "completion_tokens": generation.completion_tokens,
        "total_tokens": generation.prompt_tokens + generation.completion_tokens,
    }

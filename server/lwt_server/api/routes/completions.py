"""`POST /v1/completions`."""

from fastapi import APIRouter, Request, Response

from lwt_server.api.choices import Kind, streamed_choices, whole_choices
from lwt_server.api.events import Json
from lwt_server.api.routing import JsonRoute
from lwt_server.api.transport import IdempotencyKey, begin, or_events
from lwt_server.generation.deltas import Delta, ScoredToken
from lwt_server.pipeline.pipeline import Pipeline
from lwt_server.schema import replies
from lwt_server.schema.completions import CompletionBody
from lwt_server.text.vocabulary import Vocabulary

_KIND = Kind(id_prefix="cmpl-", object="text_completion")


def router(pipeline: Pipeline) -> APIRouter:
    routes = APIRouter(route_class=JsonRoute)

    @routes.post("/v1/completions", responses=or_events(replies.Completion))
    async def create_completion(
        body: CompletionBody, request: Request, idempotency_key: IdempotencyKey = None
    ) -> Response:
        reply = await begin(pipeline, request, body, idempotency_key)
        vocabulary, scoring = reply.model.vocabulary, body.logprobs is not None

        def choice(delta: Delta) -> Json:
            return {
                "index": delta.index,
                "text": delta.text,
                "logprobs": _logprobs(delta.scored, vocabulary) if scoring else None,
                "finish_reason": delta.finish,
            }

        if body.stream:
            return streamed_choices(reply, body.stream_options, _KIND, lambda d: [choice(d)])
        return whole_choices(reply, request, _KIND, choice)

    return routes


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

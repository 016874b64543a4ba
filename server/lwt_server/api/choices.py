"""The parts of replies that several routes share."""

from collections.abc import AsyncIterator, Callable, Iterable
from typing import NamedTuple

import msgspec
from fastapi import Request, Response

from lwt_server.api.events import DONE, Json, chunk, chunk_error_ending
from lwt_server.api.transport import EventStream, Later, collect, json_reply
from lwt_server.generation.deltas import Delta, ScoredToken
from lwt_server.generation.job import Reply
from lwt_server.offload import offload
from lwt_server.schema.common import StreamOptions
from lwt_server.sessions.models import TokenTexts
from lwt_server.text.vocabulary import Vocabulary


class Kind(NamedTuple):
    """What a route calls its replies."""

    id_prefix: str
    object: str
    can_reason: bool = False


def whole_choices(
    reply: Reply, request: Request, kind: Kind, choice: Callable[[Delta], Json]
) -> Response:
    async def whole() -> Response:
        deltas = await collect(reply, request)
        choices = await offload(
            lambda: [msgspec.Raw(msgspec.json.encode(choice(delta))) for delta in deltas],
            logprobs_in(deltas),
        )
        return json_reply(_head(reply, kind) | {"choices": choices, "usage": _usage(reply, kind)})

    return Later(whole)


def streamed_choices(
    reply: Reply,
    options: StreamOptions,
    kind: Kind,
    choices: Callable[[Delta], Iterable[Json]],
) -> Response:
    """A chunk for each of `choices` of each delta."""
    shared = _head(reply, kind) | ({"usage": None} if options.include_usage else {})

    async def chunks() -> AsyncIterator[str]:
        async for deltas in reply.stream():
            yield "".join([chunk(shared | {"choices": [c]}) for d in deltas for c in choices(d)])
        if options.include_usage:
            yield chunk(shared | {"choices": [], "usage": _usage(reply, kind)})
        yield DONE

    return EventStream(reply, chunks(), chunk_error_ending)


def logprobs_in(deltas: list[Delta]) -> int:
    scores = (score for delta in deltas for _, _, score in delta.scored if score)
    return sum(2 + len(score.top_tokens) for score in scores)


def page(data: list[Json], limit: int) -> Json:
    """`data` may hold one more than `limit`, to show that there are more."""
    shown = data[:limit]
    return {
        "object": "list",
        "data": shown,
        "first_id": shown[0]["id"] if shown else None,
        "last_id": shown[-1]["id"] if shown else None,
        "has_more": len(data) > limit,
    }


class ShownLogprobs:
    """One choice's logprobs. A token's come with its text, so EOS and stop strings have none."""

    def __init__(self, vocabulary: Vocabulary | TokenTexts) -> None:
        self._vocabulary, self._characters = vocabulary, 0
        self._held: list[ScoredToken] = []

    def take(self, delta: Delta) -> list[Json]:
        self._characters += len(delta.text)
        pending = self._held + delta.scored
        self._held = [token for token in pending if token.offset >= self._characters]
        return [
            self._entry(token, score.logprob)
            | {"top_logprobs": list(map(self._entry, score.top_tokens, score.top_logprobs))}
            for token, offset, score in pending
            if score and offset < self._characters
        ]

    def _entry(self, token: int, logprob: float) -> Json:
        label, data = self._vocabulary.labels[token], self._vocabulary.reply_bytes[token]
        return {"token": label, "logprob": logprob, "bytes": list(data)}


def _head(reply: Reply, kind: Kind) -> Json:
    return {
        "id": kind.id_prefix + reply.id,
        "object": kind.object,
        "created": reply.created,
        "model": reply.model.name,
    }


def _usage(reply: Reply, kind: Kind) -> Json:
    usage = reply.usage
    details = {"completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens}}
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    } | (details if kind.can_reason else {})

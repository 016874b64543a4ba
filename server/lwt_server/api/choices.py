"""The parts of replies that several routes share."""

from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

import msgspec
from fastapi import Request, Response

from lwt_server.api.transport import EventStream, collect, json_reply, to_json
from lwt_server.errors import ApiError
from lwt_server.generation.deltas import Delta, ScoredToken
from lwt_server.generation.job import Reply
from lwt_server.offload import offload
from lwt_server.schema.common import StreamOptions
from lwt_server.text.vocabulary import Vocabulary

Json = dict[str, Any]

_DONE = "data: [DONE]\n\n"


async def whole_choices(
    reply: Reply, request: Request, head: tuple[str, str], choice: Callable[[Delta], Json]
) -> Response:
    """`head` is the id's prefix and the kind of object."""
    deltas = await collect(reply, request)
    choices = await offload(
        lambda: [msgspec.Raw(msgspec.json.encode(choice(delta))) for delta in deltas],
        logprobs_in(deltas),
    )
    whole = _head(reply, *head) | {"choices": choices, "usage": _usage(reply)}
    return json_reply(whole)


def streamed_choices(
    reply: Reply,
    options: StreamOptions,
    head: tuple[str, str],
    choices: Callable[[Delta], Iterable[Json]],
) -> Response:
    """A chunk for each of `choices` of each delta."""
    shared = _head(reply, *head) | ({"usage": None} if options.include_usage else {})

    async def chunks() -> AsyncIterator[str]:
        async for deltas in reply.stream():
            yield "".join([_data(shared | {"choices": [c]}) for d in deltas for c in choices(d)])
        if options.include_usage:
            yield _data(shared | {"choices": [], "usage": _usage(reply)})
        yield _DONE

    return EventStream(reply, chunks(), error_ending)


def error_ending(error: ApiError) -> str:
    return _data(error.envelope()) + _DONE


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

    def __init__(self, vocabulary: Vocabulary) -> None:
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


def _data(payload: Json) -> str:
    return f"data: {to_json(payload)}\n\n"


def _head(reply: Reply, prefix: str, kind: str) -> Json:
    return {
        "id": prefix + reply.id,
        "object": kind,
        "created": reply.created,
        "model": reply.model.name,
    }


def _usage(reply: Reply) -> Json:
    usage = reply.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }

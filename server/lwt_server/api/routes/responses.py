"""`/v1/responses`."""

from collections.abc import AsyncIterator
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from lwt_server.api.choices import ShownLogprobs, logprobs_in, page
from lwt_server.api.events import Json, ResponseEvents
from lwt_server.api.output_items import ItemEvents, input_items, output_items, status_of
from lwt_server.api.routing import JsonRoute
from lwt_server.api.transport import (
    EventStream,
    Later,
    Owner,
    begin,
    collect,
    json_reply,
    or_events,
)
from lwt_server.errors import ApiError
from lwt_server.generation.deltas import Delta, Usage
from lwt_server.generation.job import Reply
from lwt_server.offload import offload
from lwt_server.pipeline.chat import repeated_fields
from lwt_server.pipeline.pipeline import Pipeline
from lwt_server.pipeline.replies import hides_tools
from lwt_server.schema import replies
from lwt_server.schema.messages import ResponseBody
from lwt_server.sessions.models import TokenTexts
from lwt_server.sessions.responses import ID_PREFIX, find_response
from lwt_server.sessions.sessions import Sessions
from lwt_server.store.log import previous_not_found
from lwt_server.text.vocabulary import Vocabulary


def router(pipeline: Pipeline, sessions: Sessions) -> APIRouter:
    routes = APIRouter(prefix="/v1/responses", route_class=JsonRoute)

    @routes.post("", responses=or_events(replies.Response))
    async def create_response(body: ResponseBody, request: Request) -> Response:
        try:
            reply = await begin(pipeline, request, body)
        except ApiError as error:
            # The only response that this route looks up is the previous one.
            raise (previous_not_found() if error.code == "response_not_found" else error) from None
        request.state.hides_tools = hides_tools(body, reply.model)
        begun = _begun(reply.id, reply.created, repeated_fields(body, reply.model))

        async def whole() -> Response:
            (delta,) = await collect(reply, request)
            return await _whole(begun, delta, reply.usage, reply.model.vocabulary)

        return _stream(reply, begun) if body.stream else Later(whole)

    @routes.get("/{response_id}", responses={200: {"model": replies.Response}})
    async def get_response(
        response_id: str, owner: Owner, stream: Literal["false", "False"] = "false"
    ) -> Response:
        session, stored, reply = await find_response(sessions.database, owner, response_id)
        (delta,) = reply.deltas
        vocabulary = await sessions.models.token_texts(session) if delta.scored else None
        return await _whole(
            _begun(reply.id, reply.created, stored.repeated), delta, reply.usage, vocabulary
        )

    @routes.delete("/{response_id}", response_model=replies.Deleted)
    async def delete_response(response_id: str, owner: Owner) -> Json:
        await sessions.delete(owner, response_id, "response")
        return {"id": response_id, "object": "response", "deleted": True}

    @routes.get("/{response_id}/input_items", response_model=replies.ItemPage)
    async def list_input_items(
        response_id: str,
        owner: Owner,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        after: str | None = None,
        order: Literal["asc", "desc"] = "desc",
    ) -> Json:
        _, stored, reply = await find_response(sessions.database, owner, response_id)
        items = {
            item["id"]: item
            for place, message in enumerate(stored.messages)
            for item in input_items(f"{reply.id}_{place}", message)
        }
        ids = list(reversed(items) if order == "desc" else items)
        if after and after not in items:
            raise ApiError(404, "This response has no such item.", "after")
        first = ids.index(after) + 1 if after else 0
        return page([items[i] for i in ids[first : first + limit + 1]], limit)

    return routes


async def _whole(
    begun: Json, delta: Delta, usage: Usage, vocabulary: Vocabulary | TokenTexts | None
) -> Response:
    def encode() -> Response:
        logprobs = ShownLogprobs(vocabulary).take(delta) if vocabulary else []
        output = output_items(begun["id"].removeprefix(ID_PREFIX), delta, logprobs)
        return json_reply(_ended(begun, output, delta, usage))

    return await offload(encode, logprobs_in([delta]))


def _stream(reply: Reply, begun: Json) -> Response:
    stream = ResponseEvents(begun)

    async def events() -> AsyncIterator[str]:
        kinds = "response.created", "response.in_progress"
        yield "".join(stream.event(kind, response=begun) for kind in kinds)
        shown, items = ShownLogprobs(reply.model.vocabulary), ItemEvents(reply.id, stream)
        async for deltas in reply.stream():
            yield "".join([event for d in deltas for event in items.take(d, shown.take(d))])
        for event in items.finish():
            yield event
        ended = _ended(begun, items.output(), deltas[-1], reply.usage)
        yield items.with_logprobs(stream.event(f"response.{ended['status']}", response=ended))

    return EventStream(reply, events(), stream.error_ending)


def _begun(reply_id: str, created: int, repeated: Json) -> Json:
    return (
        {"tools": [], "parallel_tool_calls": False}
        | repeated
        | {
            "id": ID_PREFIX + reply_id,
            "object": "response",
            "created_at": created,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "truncation": "disabled",
            "usage": None,
        }
    )


def _ended(begun: Json, output: list[Json], last: Delta, usage: Usage) -> Json:
    is_cut = last.finish == "length"
    return begun | {
        "status": status_of(last),
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "output": output,
        "usage": {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        },
    }

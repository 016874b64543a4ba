"""`POST /v1/chat/completions`."""

from collections.abc import Iterator

from fastapi import APIRouter, Request, Response

from lwt_server.api.choices import Kind, ShownLogprobs, streamed_choices, whole_choices
from lwt_server.api.events import Json
from lwt_server.api.routing import JsonRoute
from lwt_server.api.transport import IdempotencyKey, begin, or_events
from lwt_server.generation.deltas import Delta
from lwt_server.pipeline.pipeline import Pipeline
from lwt_server.pipeline.replies import hides_tools
from lwt_server.schema import replies
from lwt_server.schema.messages import ChatBody
from lwt_server.text.messages import ToolCall

_WHOLE = Kind(id_prefix="chatcmpl-", object="chat.completion", can_reason=True)
_CHUNK = Kind(id_prefix="chatcmpl-", object="chat.completion.chunk", can_reason=True)


def router(pipeline: Pipeline) -> APIRouter:
    routes = APIRouter(route_class=JsonRoute)

    @routes.post("/v1/chat/completions", responses=or_events(replies.ChatCompletion))
    async def create_chat_completion(
        body: ChatBody, request: Request, idempotency_key: IdempotencyKey = None
    ) -> Response:
        reply = await begin(pipeline, request, body, idempotency_key)
        request.state.hides_tools = hides_tools(body, reply.model)
        scoring = body.logprobs
        begun: dict[int, ShownLogprobs] = {}

        def logprobs(delta: Delta) -> Json | None:
            if delta.index not in begun:
                begun[delta.index] = ShownLogprobs(reply.model.vocabulary)
            if not scoring:
                return None
            return {"content": begun[delta.index].take(delta), "refusal": None}

        def whole(delta: Delta) -> Json:
            return {
                "index": delta.index,
                "message": _message(delta),
                "logprobs": logprobs(delta),
                "finish_reason": delta.finish,
            }

        def pieces(delta: Delta) -> Iterator[Json]:
            plain = {"index": delta.index, "logprobs": None, "finish_reason": None}
            # Not before the first token, which clients would then time wrongly.
            if delta.index not in begun:
                yield plain | {"delta": {"role": "assistant", "content": ""}}
            scored = logprobs(delta)
            if delta.reasoning:
                yield plain | {"delta": {"reasoning_content": delta.reasoning}}
            if delta.text:
                yield plain | {"delta": {"content": delta.text}, "logprobs": scored}
            for index, call in enumerate(delta.calls):
                yield plain | {"delta": {"tool_calls": [{"index": index} | _call(call)]}}
            if delta.finish:
                yield plain | {"delta": {}, "finish_reason": delta.finish}

        if body.stream:
            return streamed_choices(reply, body.stream_options, _CHUNK, pieces)
        return whole_choices(reply, request, _WHOLE, whole)

    return routes


def _message(delta: Delta) -> Json:
    message: Json = {"role": "assistant", "content": delta.text, "refusal": None}
    if delta.reasoning:
        message["reasoning_content"] = delta.reasoning
    if delta.calls:
        message |= {"content": delta.text or None, "tool_calls": list(map(_call, delta.calls))}
    return message


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}

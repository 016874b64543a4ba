"""A response's items, and the events that open, fill and close each."""

import uuid
from collections.abc import Iterator

from lwt_server.api.events import Json, ResponseEvents, to_json
from lwt_server.generation.deltas import Delta, join
from lwt_server.text.messages import Message, ToolCall


def status_of(delta: Delta) -> str:
    return "incomplete" if delta.finish == "length" else "completed"


def output_items(reply_id: str, whole: Delta, logprobs: list[Json] | list[str]) -> list[Json]:
    """Only the last can have been cut short, and never a call."""
    items = [_reasoning(f"rs_{reply_id}", whole.reasoning)] if whole.reasoning else []
    if whole.text or not (whole.reasoning or whole.calls):
        items.append(_message(f"msg_{reply_id}", "assistant", _text_part(whole.text, logprobs)))
    if not whole.calls:
        items[-1]["status"] = status_of(whole)
    return items + [_call(f"fc_{reply_id}_{i}", call) for i, call in enumerate(whole.calls)]


def input_items(item_id: str, message: Message) -> Iterator[Json]:
    if message.reasoning:
        yield _reasoning(f"rs_{item_id}", message.reasoning)
    if message.tool_call_id:
        yield {
            "type": "function_call_output",
            "id": f"fco_{item_id}",
            "call_id": message.tool_call_id,
            "output": message.content,
            "status": "completed",
        }
    elif message.content or not (message.reasoning or message.calls):
        part = {"type": "input_text", "text": message.content}
        if message.role == "assistant":
            part = _text_part(message.content, [])
        yield _message(f"msg_{item_id}", message.role, part)
    for place, call in enumerate(message.calls):
        yield _call(f"fc_{item_id}_{place}", call)


class ItemEvents:
    """An item is opened when its first text comes, and closed when the next is opened."""

    def __init__(self, reply_id: str, stream: ResponseEvents) -> None:
        self._reply_id, self._stream = reply_id, stream
        self._deltas: list[Delta] = []
        self._index = -1
        self._open: Json | None = None
        # Four closing events repeat all the logprobs, so they are encoded once and put in for this.
        self._placeholder = uuid.uuid4().hex
        self._logprobs: list[str] = []

    def take(self, delta: Delta, logprobs: list[Json]) -> Iterator[str]:
        self._deltas.append(Delta(0, delta.text, [], delta.finish, delta.reasoning, delta.calls))
        if logprobs:
            self._logprobs.append(to_json(logprobs)[1:-1])
        if delta.reasoning:
            if not self._open:
                yield from self._begin(_reasoning(f"rs_{self._reply_id}", ""))
            yield self._event("reasoning_text.delta", **self._place, delta=delta.reasoning)
        if delta.text:
            if self._open and self._open["type"] == "reasoning":
                yield from self._close(self.output()[0])
            if not self._open:
                part = _text_part("", [])
                yield from self._begin(_message(f"msg_{self._reply_id}", "assistant", part))
            yield self._event(
                "output_text.delta", **self._place, delta=delta.text, logprobs=logprobs
            )

    def output(self) -> list[Json]:
        """So far. An event that holds it goes through `with_logprobs`."""
        (whole,) = join(self._deltas)
        return output_items(self._reply_id, whole, [self._placeholder])

    def finish(self) -> Iterator[str]:
        for index, item in enumerate(self.output()):
            if index > self._index:
                yield from self._begin(item)
            if index == self._index:
                yield from map(self.with_logprobs, self._close(item))

    def with_logprobs(self, event: str) -> str:
        return event.replace(to_json(self._placeholder), ",".join(self._logprobs))

    @property
    def _place(self) -> Json:
        assert self._open
        place = {"item_id": self._open["id"], "output_index": self._index}
        return place | ({"content_index": 0} if "content" in self._open else {})

    def _begin(self, item: Json) -> Iterator[str]:
        self._open, self._index = item, self._index + 1
        empty: Json = {"content": []} if "content" in item else {"arguments": ""}
        begun = item | empty | {"status": "in_progress"}
        yield self._event("output_item.added", output_index=self._index, item=begun)
        if "content" in item:
            part = _text_part("", []) if item["type"] == "message" else item["content"][0]
            yield self._event("content_part.added", **self._place, part=part)

    def _close(self, item: Json) -> Iterator[str]:
        place, self._open = self._place, None
        if item["type"] == "function_call":
            arguments, name = item["arguments"], item["name"]
            yield self._event("function_call_arguments.delta", **place, delta=arguments)
            yield self._event(
                "function_call_arguments.done", **place, arguments=arguments, name=name
            )
        else:
            (part,) = item["content"]
            fields = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield self._event(f"{part['type']}.done", **place, **fields)
            yield self._event("content_part.done", **place, part=part)
        yield self._event("output_item.done", output_index=self._index, item=item)

    def _event(self, kind: str, **fields: object) -> str:
        return self._stream.event(f"response.{kind}", **fields)


def _reasoning(item_id: str, text: str) -> Json:
    return {
        "type": "reasoning",
        "id": item_id,
        "status": "completed",
        "summary": [],
        "content": [{"type": "reasoning_text", "text": text}],
    }


def _message(item_id: str, role: str, part: Json) -> Json:
    return {
        "type": "message",
        "id": item_id,
        "role": role,
        "status": "completed",
        "content": [part],
    }


def _text_part(text: str, logprobs: list[Json] | list[str]) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def _call(item_id: str, call: ToolCall) -> Json:
    return {
        "type": "function_call",
        "id": item_id,
        "status": "completed",
        "call_id": call.id,
        "name": call.name,
        "arguments": call.arguments,
    }

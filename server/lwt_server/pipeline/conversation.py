"""The messages and template options in the body of a chat completion or a response."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from lwt_server.errors import ApiError
from lwt_server.schema.items import Item, MessageParam, Part, ReasoningPart
from lwt_server.schema.messages import ChatBody, ConversationBody, ResponseBody
from lwt_server.text.messages import Message, TemplateOptions, ToolCall


def messages_of(body: ChatBody | ResponseBody) -> list[Message]:
    """Without a response's `instructions`, which later responses do not inherit."""
    if isinstance(body, ChatBody):
        messages = [_message(message) for message in body.messages]
    elif isinstance(body.input, str):
        messages = [Message("user", body.input)]
    else:
        messages = list(_joined(body.input))
    if body.continue_final_message and (messages[-1].role != "assistant" or messages[-1].calls):
        param = "continue_final_message"
        reason = "the last message must be the assistant's, with no tool calls"
        raise ApiError(400, f"Invalid '{param}': {reason}.", param)
    return messages


def options_of(body: ConversationBody) -> TemplateOptions:
    tools = tuple({"type": "function", "function": function} for function in body.functions_listed)
    return TemplateOptions(
        tools, body.chat_template_kwargs, body.effort, body.continue_final_message
    )


def _message(message: MessageParam) -> Message:
    calls = tuple(
        ToolCall(call.get("id", ""), call["function"]["name"], call["function"]["arguments"])
        for call in message.get("tool_calls") or ()
    )
    return Message(
        message["role"],
        _text(message.get("content")),
        message.get("reasoning_content") or message.get("reasoning") or "",
        calls,
        message.get("tool_call_id") or "",
    )


def _joined(items: list[Item]) -> Iterator[Message]:
    """One reply is several items: its reasoning, then its text, then its calls."""
    reply: Message | None = None
    calls: list[ToolCall] = []
    for item in items:
        if item["type"] == "function_call":
            reply = reply or Message("assistant", "")
            calls.append(ToolCall(item["call_id"], item["name"], item["arguments"]))
            continue
        if item["type"] == "reasoning":
            message = Message("assistant", "", _text(item.get("content") or item.get("summary")))
        elif item["type"] == "function_call_output":
            message = Message("tool", _text(item["output"]), tool_call_id=item["call_id"])
        else:
            message = Message(item["role"], _text(item.get("content")))
        is_text = item["type"] == "message" and message.role == "assistant"
        if reply and is_text and not reply.content:
            reply = replace(reply, content=message.content)
            continue
        if reply:
            yield replace(reply, calls=tuple(calls))
        reply, calls = None, []
        if message.role == "assistant":
            reply = message
        else:
            yield message
    if reply:
        yield replace(reply, calls=tuple(calls))


def _text(content: str | Sequence[Part | ReasoningPart] | None) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content or ())

"""A chat's messages and a response's items, as plain dicts, which are quick to check."""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import AfterValidator, BeforeValidator, Field
from typing_extensions import TypedDict

from lwt_server.schema.fields import Text, expecting

MAX_MESSAGES = 65_536

Role = Literal["system", "developer", "user", "assistant", "tool", "function"]


class Part(TypedDict):
    type: Literal["text", "input_text", "output_text"]
    text: Text


Content = Text | Annotated[list[Part], Field(fail_fast=True)]


class FunctionParam(TypedDict):
    name: Text
    arguments: Text


class CallParam(TypedDict):
    id: NotRequired[Text]
    function: FunctionParam


class MessageParam(TypedDict):
    role: Role
    content: NotRequired[Content | None]
    reasoning_content: NotRequired[Text | None]
    reasoning: NotRequired[Text | None]
    tool_calls: NotRequired[Annotated[list[CallParam], Field(fail_fast=True)] | None]
    tool_call_id: NotRequired[Text | None]


class MessageItem(TypedDict):
    type: NotRequired[Literal["message"]]
    role: Role
    content: NotRequired[Content | None]


class ReasoningPart(TypedDict):
    text: Text


class ReasoningItem(TypedDict):
    type: Literal["reasoning"]
    content: NotRequired[Annotated[list[ReasoningPart], Field(fail_fast=True)] | None]
    summary: NotRequired[Annotated[list[ReasoningPart], Field(fail_fast=True)] | None]


class CallItem(FunctionParam):
    type: Literal["function_call"]
    call_id: Text


class CallOutputItem(TypedDict):
    type: Literal["function_call_output"]
    call_id: Text
    output: Content


Item = MessageItem | ReasoningItem | CallItem | CallOutputItem


def _typed(item: Any) -> Any:
    """A message may leave its type out."""
    return item | {"type": "message"} if isinstance(item, dict) and "role" in item else item


def _have_content(messages: list[Any]) -> list[Any]:
    """Only a call to a tool, or its result, may have none."""
    for message in messages:
        is_needed = message.get("role") in ("system", "developer", "user")
        if is_needed and message.get("content") is None:
            raise ValueError("a message has no content")
    return messages


def _have_no_attachments(messages: Any) -> Any:
    """Ollama's are beside the content."""
    for message in messages[:MAX_MESSAGES] if isinstance(messages, list) else ():
        if isinstance(message, dict) and message.get("images"):
            raise ValueError("a message has images")
    return messages


_LENGTH = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
_EXPECTED = (
    f"1 to {MAX_MESSAGES} messages, each with a role and a content of text or text parts only"
)
Messages = Annotated[
    list[MessageParam],
    _LENGTH,
    BeforeValidator(_have_no_attachments),
    AfterValidator(_have_content),
    expecting(f"{_EXPECTED}, and any tool calls with their arguments as a string"),
]
_Items = Annotated[
    list[Annotated[Item, Field(discriminator="type"), BeforeValidator(_typed)]],
    _LENGTH,
    BeforeValidator(_have_no_attachments),
    AfterValidator(_have_content),
]
Input = Annotated[
    Text | _Items,
    expecting(f"text, or {_EXPECTED}, or items of reasoning, function calls and their outputs"),
]

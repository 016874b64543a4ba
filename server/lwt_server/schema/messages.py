"""The bodies of chat completions and of responses."""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
)
from typing_extensions import TypedDict

from lwt_server.schema.common import GenerationBody
from lwt_server.schema.constraints import Constraint, JsonSchema, PlainFormat
from lwt_server.schema.fields import (
    Body,
    Count,
    Text,
    TopLogprobs,
    at_most,
    expecting,
)

MAX_MESSAGES = 65_536


# Plain dicts, which are checked many times faster than models.
class Part(TypedDict):
    type: Literal["text", "input_text", "output_text"]
    text: Text


class MessageParam(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: NotRequired[Text | Annotated[list[Part], Field(fail_fast=True)] | None]


def _have_content(messages: list[MessageParam]) -> list[MessageParam]:
    """Only a call to a tool, or its result, may have none."""
    for message in messages:
        if message.get("content") is None and message["role"] in ("system", "developer", "user"):
            raise ValueError("a message has no content")
    return messages


def _have_no_attachments(messages: Any) -> Any:
    """Ollama's are beside the content."""
    for message in messages[:MAX_MESSAGES] if isinstance(messages, list) else ():
        if isinstance(message, dict) and message.get("images"):
            raise ValueError("a message has images")
    return messages


Messages = Annotated[
    list[MessageParam],
    Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
    BeforeValidator(_have_no_attachments),
    AfterValidator(_have_content),
]
_MESSAGES = (
    f"1 to {MAX_MESSAGES} messages, each with a role and a content of text or text parts only"
)

NoCall = Annotated[Literal["auto", "none"], expecting("auto or none, as no model here calls tools")]
Never = Annotated[None, expecting("none, as this server does not support it")]


class ChatBody(GenerationBody):
    max_tokens: Count = Field(
        256, validation_alias=AliasChoices("max_completion_tokens", "max_tokens")
    )
    messages: Annotated[Messages, expecting(_MESSAGES)]
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tool_choice: NoCall = "auto"
    function_call: NoCall = "auto"
    audio: Never = None

    @field_validator("top_logprobs")
    @classmethod
    def _needs_logprobs(cls, count: int, info: ValidationInfo) -> int:
        if count and not info.data.get("logprobs"):
            raise ValueError("it needs logprobs: true")
        return count

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class FlatSchemaFormat(JsonSchema):
    type: Literal["json_schema"]


class TextOptions(Body):
    format: Annotated[
        PlainFormat | FlatSchemaFormat,
        expecting("a format of type text, json_object, or json_schema with a schema"),
    ] = PlainFormat(type="text")


class ResponseBody(GenerationBody):
    max_tokens: Annotated[Count, Field(ge=1)] = Field(
        256,
        validation_alias=AliasChoices("max_output_tokens", "max_completion_tokens", "max_tokens"),
    )
    input: Annotated[Text | Messages, expecting(f"text, or {_MESSAGES}")]
    instructions: Text | None = None
    previous_response_id: Text | None = None
    text: TextOptions = TextOptions()
    metadata: Annotated[
        dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
        Field(max_length=16),
        at_most(16),
    ] = Field({})
    include: list[Text] = Field([], max_length=64, fail_fast=True)
    truncation: Literal["auto", "disabled"] = "disabled"
    top_logprobs: TopLogprobs = 0
    tool_choice: NoCall = "auto"
    n: Annotated[int, Field(ge=1, le=1)] = 1
    background: Annotated[Literal[False], expecting("false, as every response runs at once")] = (
        False
    )
    conversation: Never = None
    prompt: Never = None
    response_format: Annotated[None, expecting("none; use text.format")] = None
    session: Annotated[None, expecting("none; use previous_response_id")] = None

    @property
    def messages(self) -> list[MessageParam]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        return self.input

    @property
    def alternatives(self) -> int | None:
        is_wanted = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.top_logprobs if is_wanted else None

    @property
    def _formats(self) -> list[Constraint]:
        schema = self.text.format.as_schema
        return [] if schema is None else [Constraint("text", schema)]

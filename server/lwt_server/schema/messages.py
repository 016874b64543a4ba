"""The bodies of chat completions and of responses."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, Field, ValidationInfo, field_validator

from lwt_server.schema.common import GenerationBody
from lwt_server.schema.constraints import Constraint, JsonSchema, PlainFormat
from lwt_server.schema.fields import Body, Limit, Text, TopLogprobs, at_most, expecting
from lwt_server.schema.items import Input, Messages
from lwt_server.schema.tools import JsonObject, ToolChoice, Tools, function_of

Never = Annotated[None, expecting("none, as this server does not support it")]


class ReasoningOptions(Body):
    effort: Text = ""


def _not_reserved(kwargs: dict[str, Any]) -> dict[str, Any]:
    for name in ("messages", "tools", "add_generation_prompt"):
        if name in kwargs:
            raise ValueError(f"the server sets {name}")
    return kwargs


class ConversationBody(GenerationBody):
    tools: Tools = Field([], exclude=True)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = Field(True, exclude=True)
    reasoning_effort: Text = Field("", exclude=True)
    reasoning: ReasoningOptions = Field(ReasoningOptions(), exclude=True)
    chat_template_kwargs: Annotated[JsonObject, AfterValidator(_not_reserved)] = Field(
        {}, exclude=True
    )
    continue_final_message: bool = False
    add_generation_prompt: bool = Field(True, exclude=True)

    @field_validator("tool_choice")
    @classmethod
    def _is_listed(cls, choice: Any, info: ValidationInfo) -> Any:
        functions = filter(None, map(function_of, info.data.get("tools", ())))
        names = [function["name"] for function in functions]
        if choice == "required" and not names:
            raise ValueError("it needs a function in tools")
        if isinstance(choice, dict) and function_of(choice)["name"] not in names:
            raise ValueError("that function is not in tools")
        return choice

    @field_validator("add_generation_prompt")
    @classmethod
    def _is_implied(cls, is_added: bool, info: ValidationInfo) -> bool:
        if not is_added and not info.data.get("continue_final_message"):
            raise ValueError("false needs continue_final_message")
        return is_added

    @property
    def effort(self) -> str:
        return self.reasoning_effort or self.reasoning.effort

    @property
    def functions_listed(self) -> list[dict[str, Any]]:
        return list(filter(None, map(function_of, self.tools)))

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")


class ChatBody(ConversationBody):
    max_tokens: Limit = Field(
        -1, validation_alias=AliasChoices("max_completion_tokens", "max_tokens")
    )
    messages: Messages
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    function_call: Annotated[Literal["auto", "none"], expecting("none; use tool_choice")] = "auto"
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

    def _format_1_fields(self) -> dict[str, Any]:
        fields = super()._format_1_fields()
        fields["messages"] = [
            {key: message[key] for key in ("role", "content") if key in message}
            for message in fields["messages"]
        ]
        return fields

    def _later_fields(self) -> dict[str, Any]:
        return super()._later_fields() | {
            "messages": [{**message, "content": None} for message in self.messages],
            "tools": self.tools,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.effort,
            "chat_template_kwargs": self.chat_template_kwargs,
        }


class FlatSchemaFormat(JsonSchema):
    type: Literal["json_schema"]


class TextOptions(Body):
    format: Annotated[
        PlainFormat | FlatSchemaFormat,
        expecting("a format of type text, json_object, or json_schema with a schema"),
    ] = PlainFormat(type="text")


class ResponseBody(ConversationBody):
    max_tokens: Limit = Field(
        -1,
        validation_alias=AliasChoices("max_output_tokens", "max_completion_tokens", "max_tokens"),
    )
    input: Input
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
    n: Annotated[int, Field(ge=1, le=1)] = 1
    background: Annotated[Literal[False], expecting("false, as every response runs at once")] = (
        False
    )
    conversation: Never = None
    prompt: Never = None
    response_format: Annotated[None, expecting("none; use text.format")] = None
    session: Annotated[None, expecting("none; use previous_response_id")] = None

    @field_validator("max_tokens")
    @classmethod
    def _not_zero(cls, limit: int) -> int:
        if not limit:
            raise ValueError("it must be at least 1")
        return limit

    @property
    def alternatives(self) -> int | None:
        is_wanted = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.top_logprobs if is_wanted else None

    @property
    def _formats(self) -> list[Constraint]:
        schema = self.text.format.as_schema
        return [] if schema is None else [Constraint("text", schema)]

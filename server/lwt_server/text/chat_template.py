"""Messages as tokens, by a model's own Jinja template."""

import contextlib
import json
import re
import uuid
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from lwt_server.errors import ApiError
from lwt_server.text.messages import NO_OPTIONS, Message, TemplateOptions, ToolCall, system_messages
from lwt_server.text.reply_format import reply_format_of
from lwt_server.text.template_sandbox import RenderError, Sandbox
from lwt_server.text.vocabulary import Vocabulary

_ROLES = {"developer": "system", "function": "tool"}
# Stands in for a session's frozen prefix, which has tokens and no messages.
_EARLIER_REPLY = uuid.uuid4().hex
_EARLIER_TURN = [Message("user", "Hello"), Message("assistant", _EARLIER_REPLY)]
_END_OF_CONTENT = uuid.uuid4().hex
_TAG = re.compile(r"<[^<>\s]+>")
# Templates refuse the efforts that they do not know. These stand in, the nearest first.
_NEAREST_EFFORTS = {
    "minimal": ["low"],
    "low": ["minimal", "medium"],
    "medium": ["high", "low"],
    "high": ["xhigh", "medium"],
    "xhigh": ["high", "max"],
    "max": ["xhigh", "high"],
}

_sandbox = Sandbox()


def text_after_reply(source: str, named_tokens: dict[str, str]) -> str:
    """What a template puts between a reply and the next message. It begins with an end of turn."""
    turns = [*_EARLIER_TURN, Message("user", _END_OF_CONTENT)]
    messages = [{"role": message.role, "content": message.content} for message in turns]
    try:
        text = _sandbox.render(source, named_tokens | {"messages": messages, "tools": None})
    except RenderError:
        return ""
    return text.partition(_EARLIER_REPLY)[2].partition(_END_OF_CONTENT)[0].lstrip()


class ChatTemplate:
    def __init__(
        self, source: str, named_tokens: dict[str, str], vocabulary: Vocabulary, after_reply: str
    ) -> None:
        self.source, self._named_tokens, self._vocabulary = source, named_tokens, vocabulary
        self.reply_format = reply_format_of(source)
        tag = _TAG.match(after_reply)
        self.stops = [tag[0]] if tag and tag[0] not in vocabulary.labels else []
        """Its end of turn, if the tokenizer has no token for that."""
        self._efforts: dict[str, str | None] = {}

    def encode(
        self,
        messages: Sequence[Message],
        options: TemplateOptions = NO_OPTIONS,
        *,
        generation_prompt: bool = True,
        is_first: bool = True,
    ) -> list[int]:
        """Up to the start of the next reply. Unless they are first, they follow a frozen prefix."""
        text = self.text(messages, options, generation_prompt, is_first)
        return self._vocabulary.encode_escaped(text, continues=not is_first)

    def text(
        self,
        messages: Sequence[Message],
        options: TemplateOptions,
        generation_prompt: bool,
        is_first: bool,
    ) -> str:
        """What `encode` tokenizes. A frozen prefix is ended as a reply would be."""
        if is_first:
            return self.render(messages, options, generation_prompt)
        bos = self._named_tokens.get("bos_token", "")
        has_tools = options.tools and self.reply_format.calls
        if has_tools or _ROLES.get(messages[0].role, messages[0].role) == "system":
            # Templates write these only at the start.
            _, found, ending = self.render(_EARLIER_TURN, NO_OPTIONS, False).partition(
                _EARLIER_REPLY
            )
            text = self.render(messages, options, generation_prompt).removeprefix(bos)
            return ending + text if found else text
        text = self.render([*_EARLIER_TURN, *messages], options, generation_prompt)
        _, found, after = text.rpartition(_EARLIER_REPLY)
        # A template that forgets earlier turns would begin anew, which a session cannot.
        return after if found else text.removeprefix(bos)

    def render(
        self,
        messages: Sequence[Message],
        options: TemplateOptions = NO_OPTIONS,
        generation_prompt: bool = True,
    ) -> str:
        """Text for `Vocabulary.encode_escaped`."""
        system = system_messages(messages)
        if len(system) > 1 and not self._takes_several_system_messages:
            joined = Message("system", "\n\n".join(message.content for message in system))
            messages = [joined, *messages[len(system) :]]
        if not (options.continues and generation_prompt):
            return self._render(messages, options, generation_prompt)
        last = replace(messages[-1], content=f"{messages[-1].content}{_END_OF_CONTENT} ")
        text = self._render([*messages[:-1], last], options, generation_prompt=False)
        before, found, after = text.rpartition(_END_OF_CONTENT)
        if not found:
            raise _refusal("it leaves out the message that is to be continued")
        is_trimmed = not after.startswith(" ")
        return before.rstrip() if is_trimmed else before

    @cached_property
    def reply_padding(self) -> bytes:
        """A space that it puts before each reply, but leaves the model to write before the next."""
        with contextlib.suppress(ApiError):
            padded = f"{self.render(_EARLIER_TURN[:1])} {_EARLIER_REPLY}"
            if self.render([*_EARLIER_TURN, Message("user", "Go on")]).startswith(padded):
                return b" "
        return b""

    @cached_property
    def _takes_several_system_messages(self) -> bool:
        """At the start, where agents send both `instructions` and a developer's message."""
        system = Message("system", "Be brief")
        try:
            self._render([system, system, *_EARLIER_TURN[:1]], NO_OPTIONS, generation_prompt=True)
        except ApiError:
            return False
        return True

    def _render(
        self, messages: Sequence[Message], options: TemplateOptions, generation_prompt: bool
    ) -> str:
        tools = list(options.tools) if self.reply_format.calls else []
        try:
            variables = {
                "documents": None,
                **self._effort_variables(options.reasoning_effort),
                **self._escaped(options.kwargs),
                **self._named_tokens,
                "messages": [self._fields(message) for message in messages],
                "tools": self._escaped(tools) or None,
                "add_generation_prompt": generation_prompt,
            }
            return _sandbox.render(self.source, variables)
        except (RenderError, RecursionError) as error:
            raise _refusal(str(error)) from None

    def _fields(self, message: Message) -> dict[str, Any]:
        has_calls = self.reply_format.calls is not None
        role, escape = _ROLES.get(message.role, message.role), self._vocabulary.escape
        # Some clients keep a reply's reasoning in its content, where templates look for it.
        inline = self.reply_format.reasoning if role == "assistant" else None
        kept = inline if inline and not message.reasoning else ()
        content = escape(message.content if has_calls else message.plain_text, kept)
        fields: dict[str, Any] = {"role": role, "content": content}
        if message.reasoning:
            fields["reasoning_content"] = fields["thinking"] = escape(message.reasoning)
        if message.calls and has_calls:
            fields["tool_calls"] = [self._call_fields(call) for call in message.calls]
        if message.tool_call_id:
            fields["tool_call_id"] = escape(message.tool_call_id)
        return fields

    def _call_fields(self, call: ToolCall) -> dict[str, Any]:
        arguments = {
            self._escaped_name(key): self._escaped(value)
            for key, value in _arguments_of(call).items()
        }
        function = {"name": self._escaped_name(call.name), "arguments": arguments}
        return {"id": self._escaped(call.id), "type": "function", "function": function}

    def _escaped_name(self, name: str) -> str:
        """XML calls put a `>` after it, which could complete a marker."""
        return self._vocabulary.escape(f"{name}>").removesuffix(">")

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escaped(item) for item in value]
        return self._vocabulary.escape(value) if isinstance(value, str) else value

    def _effort_variables(self, effort: str) -> dict[str, Any]:
        if effort not in _NEAREST_EFFORTS:
            return {"enable_thinking": False} if effort == "none" else {}
        if effort not in self._efforts:
            candidates = [effort, *_NEAREST_EFFORTS[effort]]
            self._efforts[effort] = next(filter(self._takes_effort, candidates), None)
        taken = self._efforts[effort]
        return {"enable_thinking": True} | ({"reasoning_effort": taken} if taken else {})

    def _takes_effort(self, effort: str) -> bool:
        options = TemplateOptions(kwargs={"enable_thinking": True, "reasoning_effort": effort})
        try:
            self.render(_EARLIER_TURN[:1], options)
        except ApiError:
            return False
        return True


def _arguments_of(call: ToolCall) -> dict[str, Any]:
    """Templates take the arguments as a mapping."""
    try:
        arguments = json.loads(call.arguments or "{}")
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        raise _refusal("the arguments of a tool call are not a JSON object")
    return arguments


def _refusal(cause: str) -> ApiError:
    cause = cause[:500].rstrip(".").encode(errors="replace").decode()
    message = f"This model's chat template cannot render these messages: {cause}."
    return ApiError(400, message, "messages", "chat_template_error")

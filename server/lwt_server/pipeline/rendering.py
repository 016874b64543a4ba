"""A whole conversation as tokens, and the places that later requests will want to resume from.

What a template rewrites is found by asking it: the conversation is rendered again, with made-up
messages after it or in place of its first question.
"""

import contextlib
import uuid
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from lwt_engine.shared.chain import common_length
from lwt_server.catalog.catalog import ServedModel
from lwt_server.errors import ApiError
from lwt_server.text.messages import Message, TemplateOptions, system_messages

_MADE_UP_REPLY = Message("assistant", "Yes", reasoning=uuid.uuid4().hex)
# They differ in kind, since a space before a letter is tokenized with it, and before a digit not.
_MADE_UP_QUESTIONS = Message("user", "Why"), Message("user", "1")


class Rendering(NamedTuple):
    tokens: list[int]
    snapshot_at: list[int]
    lasting: int
    """How many of the tokens stay as they are when a reply and a new user message follow."""
    settled: int
    """How many of those do not depend on the reply."""


def before_any_question(
    system: list[Message], encode: Callable[[list[Message]], list[int]]
) -> list[int]:
    """No tokens, if the made-up questions are refused."""
    try:
        first, second = (encode([*system, question]) for question in _MADE_UP_QUESTIONS)
    except ApiError:
        return []
    return first[: common_length(first, second)]


class Renderer:
    def __init__(self, model: ServedModel, options: TemplateOptions, is_first: bool) -> None:
        """`is_first` unless the messages follow a frozen prefix."""
        assert model.chat_template
        self._template, self._vocabulary = model.chat_template, model.vocabulary
        self._options, self._is_first = options, is_first

    def render(self, messages: list[Message], generation_prompt: bool) -> Rendering:
        system = system_messages(messages)
        if system == messages and not generation_prompt:
            # Some templates refuse a conversation with no question, or move the system message.
            if tokens := before_any_question(system, self._encode):
                return Rendering(tokens, [len(tokens) - 1], len(tokens), len(tokens) - 1)
            generation_prompt = True
        text = self._template.text(messages, self._options, generation_prompt, self._is_first)
        tokens = self._tokenize(text)
        end = settled = len(tokens) - 1
        places, lasting = {end}, len(tokens)
        # A template that refuses what is made up costs only time.
        with contextlib.suppress(ApiError):
            if (later := self._rewritten(messages, text)) is not None:
                lasting = common_length(tokens, self._tokenize(later))
                answered = self._shared(messages, text, tokens)
                asked = [n for n, message in enumerate(messages, 1) if message.role == "user"]
                is_in_loop = asked and asked[-1] < len(messages)
                question = (
                    self._shared(messages[: asked[-1]], text, tokens) if is_in_loop else answered
                )
                settled = min(question, lasting, end)
                places = {settled, min(answered, end) if generation_prompt else end}
        if system or (self._options.tools and self._template.reply_format.calls):
            opening = before_any_question(system, self._encode)
            places.add(min(common_length(tokens, opening), end))
        return Rendering(tokens, sorted(places), lasting, settled)

    def _rewritten(self, messages: list[Message], text: str) -> str | None:
        """The text after the next question. None if the template only ever appends."""
        reply = [] if messages[-1].role == "assistant" else [_MADE_UP_REPLY]
        later = self._text([*messages, *reply, _MADE_UP_QUESTIONS[0]])
        has_reasoning = self._template.reply_format.reasoning is not None
        drops_reasoning = has_reasoning and _MADE_UP_REPLY.reasoning not in later
        return later if drops_reasoning or not later.startswith(text) else None

    def _shared(self, messages: list[Message], text: str, tokens: list[int]) -> int:
        """How many of the tokens these messages give. Only the shorter part is tokenized."""
        start = self._text(messages)
        if text.startswith(start) and 2 * len(start) > len(text):
            rest = self._vocabulary.encode_escaped(text[len(start) :], continues=True)
            if tokens[len(tokens) - len(rest) :] == rest:
                return len(tokens) - len(rest)
        return common_length(tokens, self._tokenize(start))

    def _text(self, messages: list[Message]) -> str:
        options = replace(self._options, continues=False)
        return self._template.text(
            messages, options, generation_prompt=False, is_first=self._is_first
        )

    def _tokenize(self, text: str) -> list[int]:
        return self._vocabulary.encode_escaped(text, continues=not self._is_first)

    def _encode(self, messages: list[Message]) -> list[int]:
        return self._tokenize(self._text(messages))

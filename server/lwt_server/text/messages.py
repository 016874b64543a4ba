"""A conversation, whichever route it came by. As JSON, these are part of the store's format."""

import json
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from msgspec import Struct


class ToolCall(Struct, frozen=True, array_like=True):
    id: str
    name: str
    arguments: str
    """The text of a JSON object."""


class Message(Struct, frozen=True, array_like=True, omit_defaults=True):
    role: str
    content: str
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    """Of the call that a tool's message answers."""

    @property
    def plain_text(self) -> str:
        """For a format that has no calls: they follow the content, as such a model writes them."""
        calls = [
            f'{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}}}'
            for call in self.calls
        ]
        return "\n".join(filter(None, [self.content, *calls]))


def system_messages(messages: Sequence[Message]) -> list[Message]:
    """Those that it begins with."""
    return list(takewhile(lambda message: message.role in ("system", "developer"), messages))


class TemplateOptions(Struct, frozen=True, omit_defaults=True):
    """All that a chat template is given beside the messages."""

    tools: tuple[dict[str, Any], ...] = ()
    """As a chat completion lists them."""
    kwargs: dict[str, Any] = {}
    reasoning_effort: str = ""
    continues: bool = False
    """Whether the reply goes on with the last message, in place of beginning a new one."""


NO_OPTIONS = TemplateOptions()

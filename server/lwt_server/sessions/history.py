"""The messages that turns hold. Each turn has only its own, and a chat is those of them all."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from lwt_server.text.messages import Message

ReplyPlace = Literal["new message", "last message", "nowhere"]


class NewMessages(NamedTuple):
    messages: Sequence[Message]
    reply_place: ReplyPlace = "new message"

    def with_reply(self, reply: Message) -> list[Message]:
        if self.reply_place == "nowhere":
            return list(self.messages)
        if self.reply_place == "new message":
            return [*self.messages, reply]
        *earlier, last = self.messages
        content, reasoning = last.content + reply.content, last.reasoning + reply.reasoning
        return [*earlier, replace(reply, content=content, reasoning=reasoning)]


def without_reply(messages: list[Message], reply: Message, place: ReplyPlace) -> list[Message]:
    """Undoes `NewMessages.with_reply`."""
    if place == "nowhere":
        return messages
    *earlier, last = messages
    if place == "new message":
        return earlier
    content = last.content.removesuffix(reply.content)
    return [*earlier, Message(last.role, content, last.reasoning.removesuffix(reply.reasoning))]


def encode_messages(messages: Sequence[Message]) -> bytes:
    return msgspec.json.encode(messages)


def decode_messages(turns: Iterable[bytes]) -> list[Message]:
    return [message for turn in turns for message in msgspec.json.decode(turn, type=list[Message])]

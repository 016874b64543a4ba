"""Stored responses. Each is a session of one turn, forked from the response before it."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from lwt_server.store import transactions
from lwt_server.store.database import Database
from lwt_server.store.records import Idempotency, Session, StoredReply
from lwt_server.text.chat_template import Message

ID_PREFIX = "resp_"
EARLIER_MESSAGES = "earlier_messages"
# A response has one stored reply, whose `request` is its `StoredRequest`.
_REPLY_KEY = ""


class StoredRequest(NamedTuple):
    """As JSON, this is part of the store's format."""

    settings: dict[str, Any]
    """The fields that a response object repeats and, under a chat template, `EARLIER_MESSAGES`."""
    messages: Sequence[Message]
    instruction_tokens: int
    """How many of the log's first tokens are its instructions."""

    @property
    def repeated(self) -> dict[str, Any]:
        return {key: value for key, value in self.settings.items() if key != EARLIER_MESSAGES}

    def as_record(self) -> Idempotency:
        return Idempotency(_REPLY_KEY, json.dumps(self).encode())


class StoredResponse(NamedTuple):
    session: Session
    request: StoredRequest
    reply: StoredReply

    @property
    def transcript(self) -> list[Message]:
        (delta,) = self.reply.deltas
        earlier = self.request.settings[EARLIER_MESSAGES]
        return [*earlier, *self.request.messages, ("assistant", delta.text)]


async def find_response(database: Database, owner: str, response_id: str) -> StoredResponse:
    session, reply = await database.read(
        transactions.find_with_reply, owner, response_id, "response", _REPLY_KEY
    )
    assert reply is not None
    return StoredResponse(session, StoredRequest(*json.loads(reply.request)), reply)

"""Stored responses. Each is a session of one turn, forked from the response before it."""

import json
from collections.abc import Sequence
from hashlib import sha256
from typing import Any, NamedTuple

from lwt_engine.shared import chain
from lwt_server.sessions.history import ReplyPlace, decode_messages, without_reply
from lwt_server.store import responses
from lwt_server.store.database import Database
from lwt_server.store.records import Idempotency, Session, StoredReply
from lwt_server.text.messages import Message

ID_PREFIX = "resp_"


class StoredRequest(NamedTuple):
    """As JSON, part of the store's format. It is the `request` of a response's one reply."""

    repeated: dict[str, Any]
    """The fields that a response object repeats."""
    messages: Sequence[Message]
    """Its turn holds these, with the reply, for as long as a later response needs them."""
    is_templated: bool
    instruction_tokens: int = 0
    """Without a chat template: how many of its history's first tokens are instructions."""
    unlogged_tokens: int = 0
    unlogged_digest: str = ""
    """Of its session's `unlogged`, by which a rendering of the history is known to be the same."""
    reply_place: ReplyPlace = "new message"

    def with_unlogged(self, packed_tokens: bytes) -> "StoredRequest":
        digest = sha256(packed_tokens).hexdigest() if packed_tokens else ""
        count = len(packed_tokens) // chain.TOKEN_BYTES
        return self._replace(unlogged_tokens=count, unlogged_digest=digest)

    def unlogged_in(self, rendered: list[int]) -> bytes | None:
        """None if those tokens do not begin as its log does."""
        packed = chain.pack(rendered[: self.unlogged_tokens])
        return packed if self.with_unlogged(packed) == self else None

    def as_record(self) -> Idempotency:
        fields = self._asdict()
        fields["input_messages"] = len(fields.pop("messages"))
        return Idempotency(responses.REPLY_KEY, json.dumps(fields).encode())


class StoredResponse(NamedTuple):
    session: Session
    request: StoredRequest
    reply: StoredReply


async def find_response(database: Database, owner: str, response_id: str) -> StoredResponse:
    session, reply, encoded = await database.read(responses.find, owner, response_id)
    fields = json.loads(reply.request)
    count, request = fields.pop("input_messages"), StoredRequest(messages=[], **fields)
    said = reply.deltas[0].as_message()
    sent = without_reply(decode_messages([encoded]), said, request.reply_place)
    return StoredResponse(session, request._replace(messages=sent[len(sent) - count :]), reply)

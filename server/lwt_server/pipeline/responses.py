"""Stored responses. Each is a session of one turn, forked from the response before it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace
from sqlalchemy import Connection

from lwt_engine.shared import chain
from lwt_server.catalog.catalog import ServedModel
from lwt_server.errors import ApiError
from lwt_server.generation.job import Job, Reply
from lwt_server.pipeline import chat
from lwt_server.pipeline.chat import messages_of
from lwt_server.pipeline.jobs import instructed, job_of
from lwt_server.pipeline.pipeline import Caller, Pipeline, prepare
from lwt_server.schema.messages import ResponseBody
from lwt_server.sessions.sessions import Sessions, empty_session
from lwt_server.sessions.turns import Turn
from lwt_server.store import log
from lwt_server.store.records import Idempotency, Session, StoredReply, new_key, now
from lwt_server.text.chat_template import Message

ID_PREFIX = "resp_"
# A response has one stored reply, whose `request` is its `StoredRequest`.
_REPLY_KEY = ""
_EARLIER = "earlier_messages"


class StoredRequest(NamedTuple):
    """As JSON, this is part of the store's format."""

    settings: dict[str, Any]
    """The fields that a response object repeats and, under a chat template, `_EARLIER`."""
    messages: Sequence[Message]
    instruction_tokens: int
    """How many of the log's first tokens are its instructions."""

    @property
    def repeated(self) -> dict[str, Any]:
        return {key: value for key, value in self.settings.items() if key != _EARLIER}


class Stored(NamedTuple):
    session: Session
    asked: StoredRequest
    reply: StoredReply

    @property
    def transcript(self) -> list[Message]:
        (delta,) = self.reply.deltas
        return [*self.asked.settings[_EARLIER], *self.asked.messages, ("assistant", delta.text)]


@dataclass(frozen=True)
class Responses:
    _pipeline: Pipeline
    _sessions: Sessions

    async def begin(self, caller: Caller, body: ResponseBody) -> tuple[Reply, StoredRequest]:
        try:
            with self._pipeline.engine.admitting(caller.body_bytes):
                return await self._begin(caller, body)
        except ApiError as error:
            raise (
                log.previous_not_found() if error.code == "response_not_found" else error
            ) from None

    async def find(self, owner: str, response_id: str) -> Stored:
        def read(connection: Connection) -> Stored:
            session = log.find(connection, owner, response_id, "response")
            reply = log.find_reply(connection, session, _REPLY_KEY)
            assert reply is not None
            return Stored(session, StoredRequest(*json.loads(reply.request)), reply)

        return await self._sessions.database.read(read)

    async def _begin(self, caller: Caller, body: ResponseBody) -> tuple[Reply, StoredRequest]:
        previous_id = body.previous_response_id
        previous = None if previous_id is None else await self.find(caller.owner, previous_id)
        default_model = previous.session.model if previous else None
        model = self._pipeline.catalog.find(default_model if body.model is None else body.model)
        base = empty_session(caller.owner, None, model, _seed(caller, body, previous))
        if previous and (_EARLIER in previous.asked.settings) != bool(model.chat_template):
            message = "The previous response's model has another chat format than this one."
            raise ApiError(400, message, "previous_response_id")
        plan = self._by_template if model.chat_template else self._by_sections
        base, job, asked = await plan(caller, body, model, previous, base)
        if not (body.store or base.length):
            return self._pipeline.stateless(caller, body, job), asked
        key = new_key() if body.store else ""
        generation = await self._pipeline.turns.resume(base, job, referrer=key)
        if not body.store:
            return generation, asked
        generation.id = caller.affinity + generation.id[len(caller.affinity) :]
        response_id = ID_PREFIX + generation.id
        session = replace(base, key=key, kind="response", id=response_id, created_at=now())
        record = Idempotency(_REPLY_KEY, json.dumps(asked).encode())
        max_tokens = len(job.prompts[0].tokens) + body.max_tokens
        self._sessions.response_bytes_added += (
            log.RESPONSE_OVERHEAD + len(record.request) + max_tokens * chain.TOKEN_BYTES
        )
        return Turn(self._sessions, session, generation, record), asked

    async def _by_sections(
        self,
        caller: Caller,
        body: ResponseBody,
        model: ServedModel,
        previous: Stored | None,
        base: Session,
    ) -> tuple[Session, Job, StoredRequest]:
        history = b""
        if previous and _shares_states(previous, base) and _same_instructions(previous, body):
            base = previous.session
        elif previous:
            # Instructions are not inherited, and a state cannot unlearn them: read it all anew.
            history = await self._history(previous, base)

        def plan() -> tuple[Session, Job, StoredRequest]:
            opening = chat.encode_instructions(body.instructions, model)
            tokens = chat.encode_sections(body.messages, model, is_first=not previous)
            if not base.length:
                tokens = opening + chain.unpack(history) + tokens
            job = _job(tokens, body, model)
            return (
                base,
                job,
                StoredRequest(_settings(body, job), messages_of(body.messages), len(opening)),
            )

        return await prepare(plan, caller, body, model, len(history))

    async def _by_template(
        self,
        caller: Caller,
        body: ResponseBody,
        model: ServedModel,
        previous: Stored | None,
        base: Session,
    ) -> tuple[Session, Job, StoredRequest]:
        """A template may move or rewrite what was said, so it is given all of it each time."""
        earlier, said, logged = (
            previous.transcript if previous else [],
            messages_of(body.messages),
            b"",
        )
        if previous and _shares_states(previous, base):
            logged = await self._sessions.database.read(log.tokens_from, previous.session, 0)

        def plan() -> tuple[Session, Job, StoredRequest]:
            assert model.chat_template
            system = [("system", body.instructions)] if body.instructions else []
            tokens, start = model.chat_template.encode(system + earlier + said, is_first=True), base
            if (
                previous
                and logged
                and (new := model.vocabulary.after(chain.unpack(logged), tokens))
            ):
                tokens, start = new, previous.session
            job = _job(tokens, body, model)
            return start, job, StoredRequest(_settings(body, job) | {_EARLIER: earlier}, said, 0)

        return await prepare(plan, caller, body, model, sum(len(text) for _, text in earlier))

    async def _history(self, previous: Stored, base: Session) -> bytes:
        if previous.session.tokenizer != base.tokenizer:
            message = "The previous response was made with another tokenizer than this model's."
            raise ApiError(400, message, "previous_response_id", "tokenizer_changed")
        start = previous.asked.instruction_tokens
        return await self._sessions.database.read(log.tokens_from, previous.session, start)


def _seed(caller: Caller, body: ResponseBody, previous: Stored | None) -> bytes:
    if not body.cache_prompt:
        return chain.seed(caller.owner, import_id=new_key())
    if previous and not body.cache_salt:
        return previous.session.seed
    return chain.seed(caller.owner, body.cache_salt)


def _shares_states(previous: Stored, base: Session) -> bool:
    fields = "model", "tokenizer", "seed"
    return all(getattr(previous.session, field) == getattr(base, field) for field in fields)


def _same_instructions(previous: Stored, body: ResponseBody) -> bool:
    return (previous.asked.settings["instructions"] or "") == (body.instructions or "")


def _job(tokens: list[int], body: ResponseBody, model: ServedModel) -> Job:
    return job_of(body, model, [instructed(tokens, body, model)], body.alternatives, "text")


def _settings(body: ResponseBody, job: Job) -> dict[str, Any]:
    repeated = {"instructions", "previous_response_id", "metadata", "top_p", "store", "tool_choice"}
    return body.model_dump(include=repeated) | {
        "model": job.model.name,
        "temperature": job.prompts[0].sampling.temperature,
        "max_output_tokens": body.max_tokens,
        "text": body.text.model_dump(by_alias=True, exclude_none=True),
    }

"""Plans a response: what it follows, which tokens are new, and what is stored."""

import dataclasses
from typing import Any, NamedTuple

from msgspec.structs import replace

from lwt_engine.shared import chain
from lwt_server.catalog.catalog import ServedModel
from lwt_server.errors import ApiError
from lwt_server.generation.job import Job
from lwt_server.pipeline import chat
from lwt_server.pipeline.jobs import instructed, job_of
from lwt_server.pipeline.plan import Caller, Plan, off_the_loop, stateless_plan
from lwt_server.schema.messages import ResponseBody
from lwt_server.sessions.responses import (
    EARLIER_MESSAGES,
    ID_PREFIX,
    StoredRequest,
    StoredResponse,
    find_response,
)
from lwt_server.sessions.sessions import Sessions, empty_session
from lwt_server.sessions.turns import Commit
from lwt_server.store import log
from lwt_server.store.database import Database
from lwt_server.store.records import Session, new_key, now


class _Draft(NamedTuple):
    follows: Session
    job: Job
    request: StoredRequest


async def response_plan(caller: Caller, body: ResponseBody, sessions: Sessions) -> Plan:
    previous, model_name = None, body.model
    if body.previous_response_id is not None:
        previous = await find_response(sessions.database, caller.owner, body.previous_response_id)
        model_name = previous.session.model if model_name is None else model_name
    model = sessions.catalog.find(model_name)
    if previous and (EARLIER_MESSAGES in previous.request.settings) != bool(model.chat_template):
        message = "The previous response's model has another chat format than this one."
        raise ApiError(400, message, "previous_response_id")
    empty = empty_session(caller.owner, None, model, _seed(caller, body, previous))
    make_draft = _by_template if model.chat_template else _by_sections
    follows, job, request = await make_draft(
        caller, body, model, previous, empty, sessions.database
    )
    if not body.store:
        return Plan(job, follows) if follows.length else stateless_plan(caller, body, job)

    # A cluster routes a whole chain by the start of each id.
    job = dataclasses.replace(job, id=caller.affinity + job.id[len(caller.affinity) :])
    row = replace(follows, key=new_key(), kind="response", id=ID_PREFIX + job.id, created_at=now())
    record, max_tokens = request.as_record(), len(job.prompts[0].tokens) + body.max_tokens
    sessions.response_bytes_added += (
        log.RESPONSE_OVERHEAD + len(record.request) + max_tokens * chain.TOKEN_BYTES
    )
    return Plan(job, follows, Commit(row, record))


def repeated_fields(body: ResponseBody, model: ServedModel) -> dict[str, Any]:
    """What a response object repeats of its request."""
    as_sent = {"instructions", "previous_response_id", "metadata", "top_p", "store", "tool_choice"}
    return body.model_dump(include=as_sent) | {
        "model": model.name,
        "temperature": instructed([], body, model).sampling.temperature,
        "max_output_tokens": body.max_tokens,
        "text": body.text.model_dump(by_alias=True, exclude_none=True),
    }


async def _by_sections(
    caller: Caller,
    body: ResponseBody,
    model: ServedModel,
    previous: StoredResponse | None,
    empty: Session,
    database: Database,
) -> _Draft:
    follows, history = empty, b""
    if previous and _shares_states(previous, empty) and _same_instructions(previous, body):
        follows = previous.session
    elif previous:
        # Instructions are not inherited, and a state cannot unlearn them: read it all anew.
        if previous.session.tokenizer != empty.tokenizer:
            message = "The previous response was made with another tokenizer than this model's."
            raise ApiError(400, message, "previous_response_id", "tokenizer_changed")
        start = previous.request.instruction_tokens
        history = await database.read(log.tokens_from, previous.session, start)

    def draft() -> _Draft:
        opening = chat.encode_instructions(body.instructions, model)
        tokens = chat.encode_sections(body.messages, model, is_first=not previous)
        if not follows.length:
            tokens = opening + chain.unpack(history) + tokens
        messages = chat.messages_of(body.messages)
        request = StoredRequest(repeated_fields(body, model), messages, len(opening))
        return _Draft(follows, _job(tokens, body, model), request)

    return await off_the_loop(draft, caller, body, model, len(history))


async def _by_template(
    caller: Caller,
    body: ResponseBody,
    model: ServedModel,
    previous: StoredResponse | None,
    empty: Session,
    database: Database,
) -> _Draft:
    """A template may move or rewrite what was said, so it is given all of it each time."""
    earlier, logged = previous.transcript if previous else [], b""
    if previous and _shares_states(previous, empty):
        logged = await database.read(log.tokens_from, previous.session, 0)

    def draft() -> _Draft:
        assert model.chat_template
        system = [("system", body.instructions)] if body.instructions else []
        messages, follows = chat.messages_of(body.messages), empty
        tokens = model.chat_template.encode(system + earlier + messages, is_first=True)
        if previous and logged and (new := model.vocabulary.after(chain.unpack(logged), tokens)):
            tokens, follows = new, previous.session
        settings = repeated_fields(body, model) | {EARLIER_MESSAGES: earlier}
        return _Draft(follows, _job(tokens, body, model), StoredRequest(settings, messages, 0))

    return await off_the_loop(draft, caller, body, model, sum(len(text) for _, text in earlier))


def _seed(caller: Caller, body: ResponseBody, previous: StoredResponse | None) -> bytes:
    if not body.cache_prompt:
        return chain.seed(caller.owner, import_id=new_key())
    if previous and not body.cache_salt:
        return previous.session.seed
    return chain.seed(caller.owner, body.stateless_salt)


def _shares_states(previous: StoredResponse, session: Session) -> bool:
    fields = "model", "tokenizer", "seed"
    return all(getattr(previous.session, field) == getattr(session, field) for field in fields)


def _same_instructions(previous: StoredResponse, body: ResponseBody) -> bool:
    return (previous.request.settings["instructions"] or "") == (body.instructions or "")


def _job(tokens: list[int], body: ResponseBody, model: ServedModel) -> Job:
    return job_of(body, model, [instructed(tokens, body, model)], body.alternatives, "text")

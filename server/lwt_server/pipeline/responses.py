"""Plans a response: what it follows, which tokens are new, and what is stored.

History is stored once. A response goes on from the state of the one before if it can. If not, as
with new instructions, its prompt is rendered from the history, and only what is new is stored.
"""

import dataclasses
from typing import NamedTuple

from msgspec.structs import replace

from lwt_engine.shared import chain
from lwt_server.catalog.catalog import ServedModel
from lwt_server.errors import ApiError
from lwt_server.generation.job import Job
from lwt_server.pipeline import chat
from lwt_server.pipeline.chat import repeated_fields, reply_job
from lwt_server.pipeline.chat_turns import new_messages, render, with_preamble
from lwt_server.pipeline.conversation import messages_of
from lwt_server.pipeline.plan import Caller, Plan, off_the_loop, stateless_plan
from lwt_server.schema.messages import ResponseBody
from lwt_server.sessions.history import NewMessages, decode_messages
from lwt_server.sessions.responses import (
    ID_PREFIX,
    StoredRequest,
    StoredResponse,
    find_response,
)
from lwt_server.sessions.sessions import Sessions, empty_session
from lwt_server.sessions.turns import Commit
from lwt_server.store import log, responses
from lwt_server.store.database import Database
from lwt_server.store.records import Session, new_key, now
from lwt_server.text.messages import Message


class _Draft(NamedTuple):
    job: Job
    request: StoredRequest
    follows: Session | None
    """The previous response, as far as it goes on from that. Without it, its prompt is all."""
    unlogged: bytes
    """The first tokens of its log, which the history gives and the store need not hold."""
    lasting: int | None = None


async def response_plan(caller: Caller, body: ResponseBody, sessions: Sessions) -> Plan:
    previous = previous_model = None
    if body.previous_response_id is not None:
        previous = await find_response(sessions.database, caller.owner, body.previous_response_id)
        previous_model = sessions.models.served_for(previous.session)
    if previous and body.model in (None, previous.session.model):
        model = previous_model or sessions.catalog.find(previous.session.model)
    else:
        model = sessions.catalog.find(body.model)
    if previous and previous.request.is_templated != bool(model.chat_template):
        message = "The previous response's model has another chat format than this one."
        raise ApiError(400, message, "previous_response_id")
    follows = row = empty_session(caller.owner, None, model, _seed(caller, body, previous))
    may_follow = bool(previous and model is previous_model and previous.session.seed == row.seed)
    make_draft = _by_template if model.chat_template else _by_sections
    draft = await make_draft(caller, body, model, previous, may_follow, sessions.database)
    job, request = draft.job, draft.request
    if draft.follows:
        follows = row = replace(draft.follows, model=model.name, unlogged=draft.unlogged)
    elif previous:
        row = replace(row, head=previous.session.head, turn=previous.session.turn)
        row = replace(row, length=request.unlogged_tokens, unlogged=draft.unlogged)
    if not body.store:
        return Plan(job, follows) if draft.follows else stateless_plan(caller, body, job)

    new_tokens = len(job.prompts[0].tokens) - (0 if draft.follows else row.length)
    await sessions.database.read(responses.check_room, row, new_tokens * chain.TOKEN_BYTES)
    # A cluster routes a whole chain by the start of each id.
    job = dataclasses.replace(job, id=caller.affinity + job.id[len(caller.affinity) :])
    row = replace(row, key=new_key(), kind="response", id=ID_PREFIX + job.id, created_at=now())
    restarts = previous is not None and not draft.follows
    messages = NewMessages(request.messages, request.reply_place)
    commit = Commit(
        row, request.as_record(), messages=messages, restarts=restarts, lasting=draft.lasting
    )
    return Plan(job, follows, commit)


async def _by_sections(
    caller: Caller,
    body: ResponseBody,
    model: ServedModel,
    previous: StoredResponse | None,
    may_follow: bool,
    database: Database,
) -> _Draft:
    # Instructions are not inherited, and a state cannot unlearn them.
    may_follow &= bool(previous and _same_instructions(previous, body))
    history = b""
    if previous and (not may_follow or previous.request.unlogged_tokens):
        if previous.session.tokenizer != model.vocabulary.fingerprint:
            message = "The previous response was made with another tokenizer than this model's."
            raise ApiError(400, message, "previous_response_id", "tokenizer_changed")
        history = await database.read(responses.history_tokens, previous.session)
        history = history[previous.request.instruction_tokens * chain.TOKEN_BYTES :]

    def draft() -> _Draft:
        opening = chat.encode_instructions(body.instructions, model)
        earlier = opening + chain.unpack(history)
        new = chat.encode_sections(
            messages_of(body), model, not previous, body.continue_final_message
        )
        request = StoredRequest(
            repeated_fields(body, model),
            messages_of(body),
            is_templated=False,
            instruction_tokens=previous.request.instruction_tokens if previous else len(opening),
            reply_place=new_messages(body).reply_place,
        )
        unlogged = previous.request.unlogged_in(earlier) if previous and may_follow else None
        if previous and unlogged is not None:
            job = reply_job(new, body, model)
            return _Draft(job, request.with_unlogged(unlogged), previous.session, unlogged)
        job = with_preamble(reply_job(earlier + new, body, model), len(opening))
        unlogged = chain.pack(earlier if previous else [])
        return _Draft(job, request.with_unlogged(unlogged), None, unlogged)

    return await off_the_loop(draft, caller, body, model, len(history))


async def _by_template(
    caller: Caller,
    body: ResponseBody,
    model: ServedModel,
    previous: StoredResponse | None,
    may_follow: bool,
    database: Database,
) -> _Draft:
    """A template may move or rewrite what was said, so it is given all of it each time."""
    history, logged, repeated = [], b"", repeated_fields(body, model)
    if previous:
        history = await database.read(responses.history_messages, previous.session)
    # After a change at its very start, the log would be stored again whole.
    may_follow &= bool(previous and _same_instructions(previous, body))
    may_follow &= bool(previous and previous.request.repeated.get("tools", []) == repeated["tools"])
    if previous and may_follow:
        start = previous.request.unlogged_tokens
        logged = await database.read(log.tokens_from, previous.session, start)

    def draft() -> _Draft:
        system = [Message("system", body.instructions)] if body.instructions else []
        new = new_messages(body)
        messages = [*system, *decode_messages(history), *new.messages]
        rendered = render(body, model, messages, is_stored=body.store)
        job, follows, tokens = rendered.job, None, rendered.job.prompts[0].tokens
        unlogged = previous.request.unlogged_in(tokens[:-1]) if previous and may_follow else None
        if previous and unlogged is not None:
            job, follows = rendered.following(previous.session, unlogged + logged)
        else:
            unlogged = chain.pack(tokens[: rendered.settled] if previous else [])
        request = StoredRequest(
            repeated, new.messages, is_templated=True, reply_place=new.reply_place
        )
        return _Draft(job, request.with_unlogged(unlogged), follows, unlogged, rendered.lasting)

    return await off_the_loop(draft, caller, body, model, sum(map(len, history)))


def _seed(caller: Caller, body: ResponseBody, previous: StoredResponse | None) -> bytes:
    if not body.cache_prompt:
        return chain.seed(caller.owner, import_id=new_key())
    if previous and not body.cache_salt:
        return previous.session.seed
    return chain.seed(caller.owner, body.stateless_salt)


def _same_instructions(previous: StoredResponse, body: ResponseBody) -> bool:
    return (previous.request.repeated["instructions"] or "") == (body.instructions or "")

"""Plans a response: what it follows, which tokens are new, and what is stored.

History is stored once. A response goes on from the state of the one before if it can. If not, as
with new instructions, its prompt is rendered from the history, and only what is new is stored.
"""

import dataclasses
import json
from bisect import bisect_left
from itertools import accumulate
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
from lwt_server.sessions.responses import ID_PREFIX, StoredRequest, StoredResponse, find_response
from lwt_server.sessions.sessions import Sessions, empty_session
from lwt_server.sessions.turns import Commit
from lwt_server.store import log, responses
from lwt_server.store.database import Database
from lwt_server.store.records import new_key, now
from lwt_server.text.vocabulary import Vocabulary


class _Draft(NamedTuple):
    job: Job
    request: StoredRequest
    follows: bool
    """Whether it goes on from the previous response's state. If not, its prompt is all of it."""
    unlogged: bytes
    """The first tokens of its log, which the history gives and the store need not hold."""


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
    if previous and draft.follows:
        follows = row = replace(previous.session, model=model.name, unlogged=draft.unlogged)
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
    commit = Commit(row, request.as_record(), messages=request.messages, restarts=restarts)
    return Plan(job, follows, commit)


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
        new = chat.encode_sections(body.messages, model, is_first=not previous)
        request = StoredRequest(
            repeated_fields(body, model),
            chat.messages_of(body.messages),
            is_templated=False,
            instruction_tokens=previous.request.instruction_tokens if previous else len(opening),
        )
        unlogged = previous.request.unlogged_in(earlier) if previous and may_follow else None
        follows, tokens = unlogged is not None, new
        if unlogged is None:
            tokens, unlogged = earlier + new, chain.pack(earlier if previous else [])
        return _Draft(_job(tokens, body, model), request.with_unlogged(unlogged), follows, unlogged)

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
    history, logged = [], b""
    if previous:
        history = await database.read(responses.history_messages, previous.session)
    if previous and may_follow:
        start = previous.request.unlogged_tokens
        logged = await database.read(log.tokens_from, previous.session, start)

    def draft() -> _Draft:
        assert model.chat_template
        system = [("system", body.instructions)] if body.instructions else []
        earlier = [message for turn in history for message in json.loads(turn)]
        messages = chat.messages_of(body.messages)
        tokens = model.chat_template.encode(system + earlier + messages, is_first=True)
        request = StoredRequest(repeated_fields(body, model), messages, is_templated=True)
        unlogged = previous.request.unlogged_in(tokens) if previous and may_follow else None
        new = [] if unlogged is None else _after(unlogged + logged, tokens, model.vocabulary)
        if unlogged is None or not new:
            # The log keeps the prompt's last token, which its snapshot has not read.
            unlogged = chain.pack(tokens[:-1] if previous else [])
        job = _job(new or tokens, body, model)
        return _Draft(job, request.with_unlogged(unlogged), bool(new), unlogged)

    return await off_the_loop(draft, caller, body, model, sum(map(len, history)))


def _after(packed_log: bytes, tokens: list[int], vocabulary: Vocabulary) -> list[int]:
    """Those that follow the log's text, however that was tokenized. None of them if it differs."""
    text = vocabulary.spell(chain.unpack(packed_log))
    starts = list(accumulate((len(vocabulary.spellings[token]) for token in tokens), initial=0))
    count = bisect_left(starts, len(text))
    return tokens[count:] if vocabulary.spell(tokens[:count]) == text else []


def _seed(caller: Caller, body: ResponseBody, previous: StoredResponse | None) -> bytes:
    if not body.cache_prompt:
        return chain.seed(caller.owner, import_id=new_key())
    if previous and not body.cache_salt:
        return previous.session.seed
    return chain.seed(caller.owner, body.stateless_salt)


def _same_instructions(previous: StoredResponse, body: ResponseBody) -> bool:
    return (previous.request.repeated["instructions"] or "") == (body.instructions or "")


def _job(tokens: list[int], body: ResponseBody, model: ServedModel) -> Job:
    return job_of(body, model, [instructed(tokens, body, model)], body.alternatives)

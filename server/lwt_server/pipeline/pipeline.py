"""The one way from a request's body to a running reply: admit it, plan it, and run the plan."""

from dataclasses import replace
from functools import partial

from lwt_server.catalog.catalog import ServedModel
from lwt_server.generation.generation import Generation
from lwt_server.generation.job import Reply
from lwt_server.offload import offload
from lwt_server.pipeline.chat_turns import new_messages, render, resent_job, sections_job
from lwt_server.pipeline.completions import completion_job
from lwt_server.pipeline.plan import Caller, Plan, off_the_loop, stateless_plan, turn_plan
from lwt_server.pipeline.responses import response_plan
from lwt_server.schema.completions import CompletionBody
from lwt_server.schema.messages import ChatBody, ResponseBody
from lwt_server.sessions.characters import with_open_character
from lwt_server.sessions.claims import Claim
from lwt_server.sessions.history import decode_messages
from lwt_server.sessions.resume import Resumer
from lwt_server.sessions.sessions import Sessions
from lwt_server.sessions.turns import Commit, Replay, Turn
from lwt_server.store import transactions
from lwt_server.store.records import Session

AnyBody = CompletionBody | ChatBody | ResponseBody


class Pipeline:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions, self._engine = sessions, sessions.engine
        self._resumer = Resumer(sessions.database, sessions.engine)

    async def begin(self, caller: Caller, body: AnyBody) -> Reply:
        with self._engine.admitting(caller.owner, caller.body_bytes):
            if isinstance(body, ResponseBody):
                return await self._run(caller, await response_plan(caller, body, self._sessions))
            if body.session is not None:
                return await self._begin_turn(caller, body, body.session)
            model = self._sessions.catalog.find(body.model)
            if isinstance(body, ChatBody):
                work = partial(resent_job, body, model)
            else:
                work = partial(completion_job, body, model, is_first=True)
            job = await off_the_loop(work, caller, body, model)
            return await self._run(caller, stateless_plan(caller, body, job))

    async def _run(self, caller: Caller, plan: Plan) -> Reply:
        if plan.follows is None:
            return await Generation.start(plan.job, self._engine, caller.owner)
        referrer = plan.commit.session.key if plan.commit else ""
        generation = await self._resumer.resume(plan.follows, plan.job, referrer)
        return Turn(self._sessions, generation, plan.commit) if plan.commit else generation

    async def _begin_turn(
        self, caller: Caller, body: CompletionBody | ChatBody, session_id: str
    ) -> Reply:
        """The session is claimed before the plan is made, so that it cannot change meanwhile."""
        request = await offload(body.digest, caller.body_bytes)
        claim = Claim(caller.owner, session_id, request, caller.idempotency_key, caller.is_retry)
        claims, turn = self._sessions.claims, None
        try:
            session, stored = await claims.take(claim)
            model = self._sessions.model_of(session)
            if stored:
                return Replay(stored, model)
            if isinstance(body, ChatBody) and model.chat_template:
                plan = await self._rendered_turn(caller, body, model, session, claim)
            else:
                plan = await self._appended_turn(caller, body, model, session, claim)
            turn = await self._run(caller, plan)
            return turn
        finally:
            if turn is None:
                claims.release(claim, committed=False)

    async def _rendered_turn(
        self, caller: Caller, body: ChatBody, model: ServedModel, session: Session, claim: Claim
    ) -> Plan:
        history, log = await self._sessions.database.read(transactions.history_with_tokens, session)

        def plan() -> Plan:
            new = new_messages(body)
            messages = [*decode_messages(history.messages), *new.messages]
            rendered = render(body, model, messages, history.frozen)
            job, kept = rendered.following(session, log)
            commit = Commit(kept, claim.idempotency, claim, new, lasting=rendered.lasting)
            return turn_plan(body, job, commit)

        return await off_the_loop(plan, caller, body, model, sum(map(len, history.messages)))

    async def _appended_turn(
        self,
        caller: Caller,
        body: CompletionBody | ChatBody,
        model: ServedModel,
        session: Session,
        claim: Claim,
    ) -> Plan:
        def plan() -> Plan:
            commit, is_first = Commit(session, claim.idempotency, claim), not session.length
            if isinstance(body, CompletionBody):
                return turn_plan(body, completion_job(body, model, is_first), commit)
            commit = replace(commit, messages=new_messages(body))
            return turn_plan(body, sections_job(body, model, is_first), commit)

        made = await off_the_loop(plan, caller, body, model)
        job = await with_open_character(made.job, session, self._sessions.database)
        return replace(made, job=job)

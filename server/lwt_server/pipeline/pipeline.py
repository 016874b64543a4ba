"""The one way from a request's body to a running reply: admit it, plan it, and run the plan."""

from dataclasses import replace
from functools import partial

from lwt_server.catalog.catalog import ServedModel
from lwt_server.generation.generation import Generation
from lwt_server.generation.job import Job, Reply
from lwt_server.offload import offload
from lwt_server.pipeline.chat import chat_job
from lwt_server.pipeline.completions import completion_job
from lwt_server.pipeline.plan import Caller, Plan, off_the_loop, stateless_plan, turn_plan
from lwt_server.pipeline.responses import response_plan
from lwt_server.schema.completions import CompletionBody
from lwt_server.schema.messages import ChatBody, ResponseBody
from lwt_server.sessions.characters import with_open_character
from lwt_server.sessions.claims import Claim
from lwt_server.sessions.resume import Resumer
from lwt_server.sessions.sessions import Sessions
from lwt_server.sessions.turns import Replay, Turn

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
            job = await _job_of(caller, body, model, is_first=True)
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
            job = await _job_of(caller, body, model, is_first=not session.length)
            plan = turn_plan(body, job, session, claim)
            job = await with_open_character(plan.job, session, self._sessions.database)
            turn = await self._run(caller, replace(plan, job=job))
            return turn
        finally:
            if turn is None:
                claims.release(claim, committed=False)


async def _job_of(
    caller: Caller, body: CompletionBody | ChatBody, model: ServedModel, is_first: bool
) -> Job:
    """`is_first` if nothing comes before the prompt."""
    if isinstance(body, ChatBody):
        work = partial(chat_job, body, model, is_first)
    else:
        work = partial(completion_job, body, model, is_first)
    return await off_the_loop(work, caller, body, model)

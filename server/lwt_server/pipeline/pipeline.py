"""The one way from a request's body to a reply, with or without a session."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from lwt_engine.messages import Origin
from lwt_engine.shared import chain
from lwt_server.catalog.catalog import Catalog, ServedModel
from lwt_server.engine_link.client import EngineClient
from lwt_server.errors import ApiError
from lwt_server.generation.generation import Generation
from lwt_server.generation.job import Context, Job, Reply
from lwt_server.offload import Result, offload
from lwt_server.schema.common import GenerationBody
from lwt_server.schema.completions import CompletionBody
from lwt_server.sessions.turns import Turns
from lwt_server.store.records import Idempotency, Session

MakeJob = Callable[[ServedModel, bool], Job]
"""Takes the model, and whether nothing comes before the prompt."""


@dataclass(frozen=True)
class Caller:
    owner: str
    body_bytes: int
    idempotency_key: str | None = None
    affinity: str = ""


@dataclass(frozen=True)
class Pipeline:
    catalog: Catalog
    engine: EngineClient
    turns: Turns

    async def begin(self, caller: Caller, body: GenerationBody, make_job: MakeJob) -> Reply:
        with self.engine.admitting(caller.body_bytes):
            return await self._begin(caller, body, make_job)

    async def _begin(self, caller: Caller, body: GenerationBody, make_job: MakeJob) -> Reply:
        if body.session is None:
            model = self.catalog.find(body.model)
            job = await prepare(lambda: make_job(model, True), caller, body, model)
            return self.stateless(caller, body, job)

        async def turn_job(session: Session, model: ServedModel) -> Job:
            job = await prepare(lambda: make_job(model, not session.length), caller, body, model)
            _check_turn(body, job, session)
            return job

        idempotency = None
        if key := caller.idempotency_key:
            idempotency = Idempotency(key, await offload(body.digest, caller.body_bytes))
        return await self.turns.begin(caller.owner, body.session, idempotency, turn_job)

    def stateless(self, caller: Caller, body: GenerationBody, job: Job) -> Generation:
        origin = Origin(chain.seed(caller.owner, body.cache_salt)) if body.cache_prompt else None
        prompts = [replace(prompt, context=Context(origin)) for prompt in job.prompts]
        return Generation(replace(job, prompts=prompts), self.engine)


async def prepare(
    work: Callable[[], Result],
    caller: Caller,
    body: GenerationBody,
    model: ServedModel,
    history_bytes: int = 0,
) -> Result:
    """Even a short schema can take long to compile, and a short chat to render."""
    items = caller.body_bytes + history_bytes + (0 if body.output_schema is None else 1 << 16)
    is_rendered = model.chat_template is not None and not isinstance(body, CompletionBody)
    return await offload(work, items, may_wait=is_rendered)


def _check_turn(body: GenerationBody, job: Job, session: Session) -> None:
    salted = chain.seed(session.owner, body.cache_salt)
    names = None, session.model, job.model.alias
    for is_wrong, param, message in (
        (body.model not in names, "model", f"This session is of {session.model}."),
        (len(job.prompts) > 1, "prompt", "A session takes one prompt at a time."),
        (body.n > 1, "n", "A session takes one reply; fork it for more."),
        (not body.store, "store", "A session's turns are stored; fork it to try one out."),
        (not body.cache_prompt, "cache_prompt", "A session always uses its snapshots."),
        (body.cache_salt and salted != session.seed, "cache_salt", "It is not this session's."),
    ):
        if is_wrong:
            raise ApiError(400, f"Invalid '{param}': {message}", param)

"""What completions, chat and responses are each turned into, so that one function can run them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from lwt_engine.messages import Origin
from lwt_engine.shared import chain
from lwt_server.catalog.catalog import ServedModel
from lwt_server.errors import ApiError
from lwt_server.generation.job import Context, Job
from lwt_server.offload import Result, offload
from lwt_server.schema.common import GenerationBody
from lwt_server.schema.completions import CompletionBody
from lwt_server.sessions.turns import Commit
from lwt_server.store.records import Session


@dataclass(frozen=True)
class Caller:
    owner: str
    body_bytes: int
    idempotency_key: str | None = None
    affinity: str = ""
    """The key that a cluster routed the request by, if any."""
    is_retry: bool = False
    """Whether the client says that it has sent this request before."""


@dataclass(frozen=True)
class Plan:
    job: Job
    follows: Session | None = None
    """Whose state the prompt continues. Without one, the prompt is all there is."""
    commit: Commit | None = None
    """Without one, nothing is stored."""


def stateless_plan(caller: Caller, body: GenerationBody, job: Job) -> Plan:
    origin = Origin(chain.seed(caller.owner, body.stateless_salt)) if body.cache_prompt else None
    prompts = [replace(prompt, context=Context(origin)) for prompt in job.prompts]
    return Plan(replace(job, prompts=prompts))


def turn_plan(body: GenerationBody, job: Job, commit: Commit) -> Plan:
    session = commit.session

    def refusal(param: str, reason: str) -> ApiError:
        return ApiError(400, f"Invalid '{param}': {reason}", param)

    if body.model not in (None, session.model, job.model.name, job.model.alias):
        raise refusal("model", f"This session is of {session.model}.")
    if len(job.prompts) > 1:
        raise refusal("prompt", "A session takes one prompt at a time.")
    if body.n > 1:
        raise refusal("n", "A session takes one reply; fork it for more.")
    if not body.store:
        raise refusal("store", "A session's turns are stored; fork it to try one out.")
    if not body.cache_prompt:
        raise refusal("cache_prompt", "A session always uses its snapshots.")
    if body.cache_salt and not session.has_salt(body.cache_salt):
        raise refusal("cache_salt", "It is not this session's.")
    return Plan(job, follows=session, commit=commit)


async def off_the_loop(
    work: Callable[[], Result],
    caller: Caller,
    body: GenerationBody,
    model: ServedModel,
    history_bytes: int = 0,
) -> Result:
    """For making a job. Even a short chat can take long to render."""
    items = caller.body_bytes + history_bytes
    is_rendered = model.chat_template is not None and not isinstance(body, CompletionBody)
    return await offload(work, items, may_wait=is_rendered)

"""Makes jobs: their limits, their sampling and their grammar."""

from collections.abc import Collection
from dataclasses import replace

from msgspec.structs import asdict

from lwt_engine.errors import RequestError
from lwt_engine.messages import Sampling
from lwt_server import limits
from lwt_server.catalog.catalog import ServedModel
from lwt_server.errors import ApiError
from lwt_server.generation.job import Job, Prompt
from lwt_server.pipeline.grammar import grammar_for
from lwt_server.schema.common import GenerationBody
from lwt_server.schema.messages import ConversationBody
from lwt_server.text import alpaca


def job_of(
    body: GenerationBody,
    model: ServedModel,
    prompts: list[Prompt],
    top_logprobs: int | None,
    before: int = 0,
) -> Job:
    """`before` counts the tokens that come before the prompts."""
    check_ids(body.bias_by_token, model, "logit_bias")
    check_ids(body.stop_token_ids, model, "stop_token_ids")
    limits.check_prompt(sum(len(prompt.tokens) for prompt in prompts))
    lengths = [before + len(prompt.tokens) for prompt in prompts]
    limits.check_window(max(lengths), model.config.max_context)
    max_tokens = _fitted_limit(body, model, prompts, top_logprobs or 0)
    if window := model.config.max_context:
        max_tokens = min(max_tokens, window - min(lengths) + 1)
    job = Job(
        model,
        prompts,
        body.n,
        max_tokens,
        top_logprobs,
        stop_tokens=frozenset(body.stop_token_ids),
    )
    if (constraint := body.constraint) is None:
        return job
    param = constraint.param
    if body.ignore_eos or body.min_tokens or body.stops or body.stop_token_ids:
        message = f"Invalid '{param}': it cannot go with stops, ignore_eos or min_tokens."
        raise ApiError(400, message, param)
    return replace(job, grammar=grammar_for(constraint), grammar_param=param)


def reply_limit(body: GenerationBody, model: ServedModel) -> int:
    """The request's, or else the default."""
    if body.max_tokens >= 0:
        return body.max_tokens
    is_chat = isinstance(body, ConversationBody)
    limit = model.chat_max_tokens if is_chat else limits.DEFAULT_MAX_TOKENS
    if body.min_tokens > limit:
        raise ApiError(400, "Invalid 'min_tokens': it exceeds max_tokens.", "min_tokens")
    return limit


def _fitted_limit(
    body: GenerationBody, model: ServedModel, prompts: list[Prompt], top_logprobs: int
) -> int:
    choices = body.n * len(prompts)
    echoed = body.n * sum(len(prompt.tokens) for prompt in prompts if prompt.echo)
    # A stated limit does not give way to the bound on logprobs: the caller can ask for fewer.
    total = limits.max_reply_tokens(top_logprobs if body.max_tokens < 0 else 0)
    limit = min(reply_limit(body, model), max(1, (total - echoed) // choices))
    limits.check_reply(echoed + choices * limit, top_logprobs)
    return limit


def instructed(tokens: list[int], body: GenerationBody, model: ServedModel) -> Prompt:
    """A prompt that ends where the reply of an Alpaca section begins."""
    return Prompt(tokens, instructed_sampling(body, model), with_own_stops(body, alpaca.STOPS))


def with_own_stops(body: GenerationBody, own: list[str]) -> list[str]:
    """A format's own stops apply unless the request says where the reply ends."""
    return body.stops if body.ignore_eos or body.constraint else body.stops + own


def instructed_sampling(body: GenerationBody, model: ServedModel) -> Sampling:
    return body.sampling(asdict(model.config.sampling) if model.config.template else model.sampling)


def check_ids(tokens: Collection[int], model: ServedModel, param: str) -> None:
    try:
        model.config.check_tokens(tokens)
    except RequestError as error:
        raise ApiError(400, f"Invalid '{param}': {error}", param) from None

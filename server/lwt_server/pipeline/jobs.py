"""Makes jobs, and decides whether a completion's prompt is an instruction or raw."""

from collections.abc import Collection
from dataclasses import replace

from lwt_engine.errors import RequestError
from lwt_server import limits
from lwt_server.catalog.catalog import ServedModel
from lwt_server.errors import ApiError
from lwt_server.generation.job import Job, Prompt
from lwt_server.pipeline.grammar import grammar_for
from lwt_server.schema.common import GenerationBody
from lwt_server.text import alpaca


def job_of(
    body: GenerationBody,
    model: ServedModel,
    prompts: list[Prompt],
    top_logprobs: int | None,
) -> Job:
    check_ids(body.bias_by_token, model, "logit_bias")
    check_ids(body.stop_token_ids, model, "stop_token_ids")
    limits.check_prompt(sum(len(prompt.tokens) for prompt in prompts))
    limits.check_window(max(len(prompt.tokens) for prompt in prompts), model.config.max_context)
    limits.check_reply(
        body.n * sum(body.max_tokens + (len(p.tokens) if p.echo else 0) for p in prompts),
        top_logprobs or 0,
    )
    job = Job(
        model,
        prompts,
        body.n,
        body.max_tokens,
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


def instructed(tokens: list[int], body: GenerationBody, model: ServedModel) -> Prompt:
    """A prompt that ends where the assistant's reply begins."""
    if template := model.chat_template:
        return Prompt(tokens, body.sampling(), body.stops, reply_padding=template.reply_padding)
    defaults = model.config.sampling
    sampling = body.sampling(defaults.temperature, defaults.repetition_penalty)
    ends_at_headers = not body.ignore_eos and body.constraint is None
    stops = body.stops + alpaca.STOPS if ends_at_headers else body.stops
    return Prompt(tokens, sampling if model.config.template else body.sampling(), stops)


def check_ids(tokens: Collection[int], model: ServedModel, param: str) -> None:
    try:
        model.config.check_tokens(tokens)
    except RequestError as error:
        raise ApiError(400, f"Invalid '{param}': {error}", param) from None

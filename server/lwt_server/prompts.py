"""Makes jobs, and decides whether a completion's prompt is an instruction or raw."""

from collections.abc import Collection

from lwt_engine.errors import RequestError
from lwt_server import alpaca, limits
from lwt_server.catalog import ServedModel
from lwt_server.errors import ApiError
from lwt_server.grammar import grammar_for
from lwt_server.job import Job, Prompt
from lwt_server.schema.common import GenerationBody
from lwt_server.schema.completions import CompletionBody


def completion_job(body: CompletionBody, model: ServedModel, is_first: bool) -> Job:
    limits.check_choices(len(body.prompts), body.n)
    instruct = model.config.template and not (body.raw or body.echo or body.max_tokens == 0)
    prompts, tokens = [], 0
    for prompt in body.prompts:
        if instruct and isinstance(prompt, str) and prompt:
            prompts.append(_instruction(prompt, body, model, is_first))
        else:
            prompts.append(_raw(prompt, body, model, is_first))
        limits.check_prompt(tokens := tokens + len(prompts[-1].tokens))
    return job_of(body, model, prompts, body.logprobs)


def job_of(
    body: GenerationBody,
    model: ServedModel,
    prompts: list[Prompt],
    top_logprobs: int | None,
    format_param: str = "response_format",
) -> Job:
    check_ids(body.bias_by_token, model, "logit_bias")
    check_ids(body.stop_token_ids, model, "stop_token_ids")
    limits.check_prompt(sum(len(prompt.tokens) for prompt in prompts))
    limits.check_window(max(len(prompt.tokens) for prompt in prompts), model.config.max_context)
    limits.check_reply(
        body.n * sum(body.max_tokens + (len(p.tokens) if p.echo else 0) for p in prompts),
        top_logprobs or 0,
    )
    grammar = None
    if (schema := body.output_schema) is not None:
        if body.ignore_eos or body.min_tokens or body.stops or body.stop_token_ids:
            message = (
                f"Invalid '{format_param}': it cannot go with stops, ignore_eos or min_tokens."
            )
            raise ApiError(400, message, format_param)
        grammar = grammar_for(schema, model.grammars, format_param)
    stop_tokens = frozenset(body.stop_token_ids)
    return Job(model, prompts, body.n, body.max_tokens, top_logprobs, grammar, stop_tokens)


def instructed(tokens: list[int], body: GenerationBody, model: ServedModel) -> Prompt:
    """A prompt that ends where the assistant's reply begins."""
    if template := model.chat_template:
        return Prompt(tokens, body.sampling(), body.stops, reply_padding=template.reply_padding)
    defaults = model.config.sampling
    sampling = body.sampling(defaults.temperature, defaults.repetition_penalty)
    ends_at_headers = not body.ignore_eos and body.output_schema is None
    stops = body.stops + alpaca.STOPS if ends_at_headers else body.stops
    return Prompt(tokens, sampling if model.config.template else body.sampling(), stops)


def _instruction(text: str, body: CompletionBody, model: ServedModel, is_first: bool) -> Prompt:
    if alpaca.is_rendered(text):
        _refuse_input(body, "already ends in '### Response:'")
        text = alpaca.complete(text)
    else:
        text = alpaca.render(text, body.input)
    text = text if is_first else alpaca.BETWEEN + text
    tokens = model.vocabulary.encode(text, special_tokens=False, continues=True)
    return instructed(model.vocabulary.opening + tokens if is_first else tokens, body, model)


def _raw(
    prompt: str | list[int], body: CompletionBody, model: ServedModel, is_first: bool
) -> Prompt:
    _refuse_input(body, "is raw")
    vocabulary, added = model.vocabulary, b""
    opening = vocabulary.opening if is_first and isinstance(prompt, str) else []
    if isinstance(prompt, str):
        tokens = vocabulary.encode(prompt, special_tokens=True, continues=not is_first)
        added = vocabulary.added_space if is_first and not prompt.startswith(" ") else b""
    else:
        check_ids(tokens := prompt, model, "prompt")
    if not tokens:
        start = (opening or [model.config.eos_token_id]) if is_first else []
        return Prompt(start, body.sampling(), body.stops)
    tokens = opening + tokens
    if not body.echo:
        return Prompt(tokens, body.sampling(), body.stops)
    scored = body.logprobs is not None
    # A tokenizer may change the text that it reads, and offsets must point into its tokens.
    spelled = vocabulary.spell(tokens)
    own = spelled.removeprefix(vocabulary.spell(opening)).removeprefix(added)
    echo = prompt.encode() if isinstance(prompt, str) and not scored else own
    unechoed = len(spelled) - len(own)
    return Prompt(tokens, body.sampling(), body.stops, echo, scored, unechoed=unechoed)


def _refuse_input(body: CompletionBody, reason: str) -> None:
    if body.input:
        raise ApiError(
            400, f"'input' needs the Alpaca template, but this prompt {reason}.", "input"
        )


def check_ids(tokens: Collection[int], model: ServedModel, param: str) -> None:
    try:
        model.config.check_tokens(tokens)
    except RequestError as error:
        raise ApiError(400, f"Invalid '{param}': {error}", param) from None

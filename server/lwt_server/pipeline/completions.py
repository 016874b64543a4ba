"""Plans a completion, and decides whether its prompt is an instruction or raw."""

from lwt_server import limits
from lwt_server.catalog.catalog import ServedModel
from lwt_server.errors import ApiError
from lwt_server.generation.job import Job, Prompt
from lwt_server.pipeline.jobs import check_ids, instructed, job_of
from lwt_server.schema.completions import CompletionBody
from lwt_server.text import alpaca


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


def _instruction(text: str, body: CompletionBody, model: ServedModel, is_first: bool) -> Prompt:
    if alpaca.is_rendered(text):
        _refuse_input(body, "already ends in '### Response:'")
        text = alpaca.complete(text)
    else:
        text = alpaca.render(text, body.input)
    text = text if is_first else alpaca.BETWEEN + text
    tokens = model.vocabulary.encode(text, special_tokens=False, continues=True)
    opening = model.vocabulary.opening if is_first and body.add_special_tokens else []
    return instructed(opening + tokens, body, model)


def _raw(
    prompt: str | list[int], body: CompletionBody, model: ServedModel, is_first: bool
) -> Prompt:
    _refuse_input(body, "is raw")
    vocabulary, sampling, added = model.vocabulary, body.sampling(model.sampling), b""
    is_opened = is_first and isinstance(prompt, str) and body.add_special_tokens
    opening = vocabulary.opening if is_opened else []
    if isinstance(prompt, str):
        tokens = vocabulary.encode(prompt, special_tokens=True, continues=not is_first)
        added = vocabulary.added_space if is_first and not prompt.startswith(" ") else b""
    else:
        check_ids(tokens := prompt, model, "prompt")
    if not tokens:
        start = (opening or [model.config.eos_token_id]) if is_first else []
        return Prompt(start, sampling, body.stops)
    tokens = opening + tokens
    if not body.echo:
        return Prompt(tokens, sampling, body.stops)
    scored = body.logprobs is not None
    # A tokenizer may change the text that it reads, and offsets must point into its tokens.
    spelled = vocabulary.spell(tokens)
    own = spelled.removeprefix(vocabulary.spell(opening)).removeprefix(added)
    echo = prompt.encode() if isinstance(prompt, str) and not scored else own
    unechoed = len(spelled) - len(own)
    return Prompt(tokens, sampling, body.stops, echo, scored, unechoed=unechoed)


def _refuse_input(body: CompletionBody, reason: str) -> None:
    if body.input:
        raise ApiError(
            400, f"'input' needs the Alpaca template, but this prompt {reason}.", "input"
        )

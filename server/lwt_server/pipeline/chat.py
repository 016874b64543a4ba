"""Messages as tokens: by the model's chat template, or else as Alpaca sections.

Sections are tokenized so that each turn extends the tokens of the last.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from lwt_server import limits
from lwt_server.catalog.catalog import ServedModel
from lwt_server.errors import ApiError
from lwt_server.generation.job import Job, Prompt
from lwt_server.pipeline.conversation import messages_of, options_of
from lwt_server.pipeline.jobs import (
    instructed,
    instructed_sampling,
    job_of,
    reply_limit,
    with_own_stops,
)
from lwt_server.pipeline.replies import with_rules
from lwt_server.schema.messages import ChatBody, ResponseBody
from lwt_server.text import alpaca
from lwt_server.text.messages import NO_OPTIONS, Message, TemplateOptions

_SPEAKERS = {"system": "system", "developer": "system", "assistant": "assistant"}


def chat_job(body: ChatBody, model: ServedModel, is_first: bool) -> Job:
    tokens = encode_messages(messages_of(body), model, is_first, options_of(body))
    return reply_job(tokens, body, model)


def reply_job(
    tokens: list[int], body: ChatBody | ResponseBody, model: ServedModel, before: int = 0
) -> Job:
    """`tokens` end with the whole generation prompt, and `before` counts those that they follow."""
    if template := model.chat_template:
        padding = b"" if body.continue_final_message else template.reply_padding
        stops = with_own_stops(body, template.stops)
        prompt = Prompt(tokens, instructed_sampling(body, model), stops, reply_padding=padding)
    elif body.chat_template_kwargs not in ({}, {"enable_thinking": False}):
        param = "chat_template_kwargs"
        message = f"Invalid '{param}': this model has no chat template."
        raise ApiError(400, message, param, "unsupported_parameter")
    else:
        prompt = instructed(tokens, body, model)
    return with_rules(job_of(body, model, [prompt], body.alternatives, before), body)


def repeated_fields(body: ResponseBody, model: ServedModel) -> dict[str, Any]:
    """What a response object repeats of its request."""
    as_sent = {"instructions", "previous_response_id", "metadata", "store", "tool_choice"}
    sampling = instructed_sampling(body, model)
    unstated = {"type": "function", "parameters": None, "strict": None}
    return body.model_dump(include=as_sent) | {
        "model": model.name,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "max_output_tokens": reply_limit(body, model),
        "text": body.text.model_dump(by_alias=True, exclude_none=True),
        "tools": [unstated | function for function in body.functions_listed],
        "parallel_tool_calls": body.parallel_tool_calls,
    }


def encode_messages(
    messages: Sequence[Message],
    model: ServedModel,
    is_first: bool,
    options: TemplateOptions = NO_OPTIONS,
) -> list[int]:
    """Up to the start of the next reply."""
    if model.chat_template:
        return model.chat_template.encode(messages, options, is_first=is_first)
    opening = model.vocabulary.opening if is_first else []
    return opening + encode_sections(messages, model, is_first, options.continues)


def encode_sections(
    messages: Sequence[Message], model: ServedModel, is_first: bool, continues: bool = False
) -> list[int]:
    tokens: list[int] = []
    for piece in _pieces(messages, is_first, continues):
        tokens += model.vocabulary.encode(piece, special_tokens=False, continues=True)
        limits.check_prompt(len(tokens))
    return tokens


def encode_instructions(instructions: str | None, model: ServedModel) -> list[int]:
    """What goes before the sections, on its own so that it can be exchanged."""
    text = alpaca.tidy(instructions or "").lstrip()
    text += alpaca.BETWEEN if text else ""
    vocabulary = model.vocabulary
    return vocabulary.opening + vocabulary.encode(text, special_tokens=False, continues=True)


def _pieces(messages: Sequence[Message], is_first: bool, continues: bool) -> Iterator[str]:
    """A reply is a piece of its own, unchanged, as it was when the model wrote it."""
    sections = [] if is_first else [""]
    for speaker, run in groupby(messages, lambda message: _SPEAKERS.get(message.role)):
        if speaker == "assistant":
            yield alpaca.ask(sections)
            yield alpaca.BETWEEN.join(message.plain_text for message in run)
            sections = [""]
            continue
        text = alpaca.BETWEEN.join(alpaca.tidy(message.content) for message in run)
        if speaker != "system":
            sections.append(alpaca.instruction(text))
        elif text:
            sections.append(text.lstrip())
    if not continues:
        yield alpaca.ask(sections)

"""Messages as tokens: by the model's chat template, or else as Alpaca sections.

Sections are tokenized so that each turn extends the tokens of the last.
"""

from collections.abc import Iterator
from itertools import groupby

from lwt_server import limits
from lwt_server.catalog.catalog import ServedModel
from lwt_server.generation.job import Job
from lwt_server.pipeline.jobs import instructed, job_of
from lwt_server.schema.messages import ChatBody, MessageParam
from lwt_server.text import alpaca
from lwt_server.text.chat_template import Message

_SPEAKERS = {"system": "system", "developer": "system", "assistant": "assistant"}


def chat_job(body: ChatBody, model: ServedModel, is_first: bool) -> Job:
    prompt = instructed(encode_messages(body.messages, model, is_first), body, model)
    return job_of(body, model, [prompt], body.alternatives)


def encode_messages(messages: list[MessageParam], model: ServedModel, is_first: bool) -> list[int]:
    """Up to the start of the next reply."""
    if model.chat_template:
        return model.chat_template.encode(messages_of(messages), is_first)
    opening = model.vocabulary.opening if is_first else []
    return opening + encode_sections(messages, model, is_first)


def encode_sections(messages: list[MessageParam], model: ServedModel, is_first: bool) -> list[int]:
    tokens: list[int] = []
    for piece in _pieces(messages, is_first):
        tokens += model.vocabulary.encode(piece, special_tokens=False, continues=True)
        limits.check_prompt(len(tokens))
    return tokens


def encode_instructions(instructions: str | None, model: ServedModel) -> list[int]:
    """What goes before the sections, on its own so that it can be exchanged."""
    text = alpaca.tidy(instructions or "").lstrip()
    text += alpaca.BETWEEN if text else ""
    vocabulary = model.vocabulary
    return vocabulary.opening + vocabulary.encode(text, special_tokens=False, continues=True)


def messages_of(messages: list[MessageParam]) -> list[Message]:
    return [(message["role"], text_of(message)) for message in messages]


def text_of(message: MessageParam) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _pieces(messages: list[MessageParam], is_first: bool) -> Iterator[str]:
    """A reply is a piece of its own, unchanged, as it was when the model wrote it."""
    sections = [] if is_first else [""]
    for speaker, run in groupby(messages, lambda message: _SPEAKERS.get(message["role"])):
        if speaker == "assistant":
            yield alpaca.ask(sections)
            yield alpaca.BETWEEN.join(map(text_of, run))
            sections = [""]
            continue
        text = alpaca.BETWEEN.join(alpaca.tidy(text_of(message)) for message in run)
        if speaker != "system":
            sections.append(alpaca.instruction(text))
        elif text:
            sections.append(text.lstrip())
    yield alpaca.ask(sections)

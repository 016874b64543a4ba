"""The one way to continue a chat, whether by a session, a response or a history sent again.

Under a template the whole conversation is rendered, and a stored log is replaced from where it
differs. Alpaca sections only append.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from lwt_engine.shared import chain
from lwt_server.catalog.catalog import ServedModel
from lwt_server.generation.job import Job
from lwt_server.pipeline import chat
from lwt_server.pipeline.conversation import messages_of, options_of
from lwt_server.pipeline.rendering import Renderer, before_any_question
from lwt_server.schema.messages import ChatBody, ResponseBody
from lwt_server.sessions.history import NewMessages, ReplyPlace
from lwt_server.store.records import Session
from lwt_server.text import alpaca
from lwt_server.text.messages import Message, system_messages

# Reading a shorter Alpaca preamble again is about as quick as taking a snapshot of it.
_MIN_PREAMBLE_TOKENS = 64


class Rendered(NamedTuple):
    job: Job
    """Its prompt is all after the frozen prefix. The counts here include that prefix."""
    frozen: int
    lasting: int
    settled: int

    def following(self, session: Session, packed_log: bytes) -> tuple[Job, Session]:
        """What is new, and the session as far as it is kept. The log lacks the frozen prefix."""
        (prompt,) = self.job.prompts
        kept = chain.common_length(chain.unpack(packed_log), prompt.tokens[:-1])
        job = replace(self.job, prompts=[replace(prompt, tokens=prompt.tokens[kept:])])
        return job, session.cut(self.frozen + kept)


def new_messages(body: ChatBody | ResponseBody) -> NewMessages:
    if body.max_tokens == 0:
        return NewMessages(messages_of(body), "nowhere")
    place: ReplyPlace = "last message" if body.continue_final_message else "new message"
    return NewMessages(messages_of(body), place)


def render(
    body: ChatBody | ResponseBody,
    model: ServedModel,
    messages: list[Message],
    frozen: int = 0,
    is_stored: bool = True,
) -> Rendered:
    """A request that only counts its tokens gets the generation prompt, and a stored turn not."""
    only_loads = body.max_tokens == 0 and (is_stored or system_messages(messages) == messages)
    renderer = Renderer(model, options_of(body), is_first=not frozen)
    tokens, snapshot_at, lasting, settled = renderer.render(messages, not only_loads)
    job = chat.reply_job(tokens, body, model, before=frozen)
    job = _with_snapshots(job, [frozen + length for length in snapshot_at])
    return Rendered(job, frozen, frozen + lasting, frozen + settled)


def resent_job(body: ChatBody, model: ServedModel) -> Job:
    messages = messages_of(body)
    if model.chat_template:
        return render(body, model, messages, is_stored=False).job
    job = chat.chat_job(body, model, is_first=True)
    if not (system := system_messages(messages)):
        return job
    opening = before_any_question(system, partial(chat.encode_messages, model=model, is_first=True))
    return with_preamble(job, chain.common_length(job.prompts[0].tokens, opening))


def sections_job(body: ChatBody, model: ServedModel, is_first: bool) -> Job:
    """Of a session's turn. One that only loads messages opens no response after them."""
    messages = messages_of(body)
    if body.max_tokens == 0 and system_messages(messages) == messages:
        text = alpaca.BETWEEN.join(alpaca.tidy(message.content) for message in messages).lstrip()
        text = text if is_first else alpaca.BETWEEN + text
        tokens = model.vocabulary.encode(text, special_tokens=False, continues=True)
    elif body.max_tokens == 0 and messages[-1].role == "assistant":
        tokens = chat.encode_sections(messages, model, is_first, continues=True)
    else:
        return resent_job(body, model) if is_first else chat.chat_job(body, model, is_first)
    opening = model.vocabulary.opening if is_first else []
    return chat.reply_job(opening + tokens or [model.config.eos_token_id], body, model)


def with_preamble(job: Job, length: int) -> Job:
    """With a snapshot after the first tokens, which other questions will follow too."""
    end = len(job.prompts[0].tokens) - 1
    return _with_snapshots(job, [length, end]) if _MIN_PREAMBLE_TOKENS <= length < end else job


def _with_snapshots(job: Job, lengths: list[int]) -> Job:
    (prompt,) = job.prompts
    return replace(job, prompts=[replace(prompt, snapshot_at=lengths)])

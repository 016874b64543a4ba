"""The one internal request that routes translate to, and the deltas they translate from."""

import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Protocol

from lwt_engine.messages import Origin, Sampling
from lwt_server.catalog.catalog import ServedModel
from lwt_server.generation.deltas import Delta, Usage
from lwt_server.generation.reply_parser import ReplyRules


class LostPagesError(Exception):
    """A stored snapshot lacks a page, and has been dropped."""


@dataclass(frozen=True)
class Context:
    """What comes before a prompt: a state that has read `skipped` tokens, and then `tokens`."""

    origin: Origin | None = None
    skipped: int = 0
    tokens: list[int] = field(default_factory=list)
    read_pages: Callable[[], AsyncIterator[bytes]] | None = None
    """The pages of a state that comes with the origin. Raises `LostPagesError` if one is bad."""


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    sampling: Sampling
    stops: list[str]
    echo: bytes = b""
    """UTF-8 to put before the reply, which may complete its last character."""
    scored: bool = False
    """Whether logprobs cover the prompt's tokens too."""
    context: Context = field(default_factory=Context)
    unechoed: int = 0
    """How many bytes at the start of its tokens the client did not write."""
    reply_padding: bytes = b""
    """The template's, and so not shown where a reply begins with it."""
    open_character: bytes = b""
    """The first bytes of a character that came before, which `echo` or the reply may complete."""
    may_go_on: bool = False
    """Whether a later turn can complete a character that the reply leaves open."""
    rules: ReplyRules | None = None
    """Without them the reply is all answer, and nothing parses it."""
    snapshot_at: list[int] = field(default_factory=list)
    """As the engine's, counting the context's tokens too."""


@dataclass(frozen=True)
class Job:
    model: ServedModel
    prompts: list[Prompt]
    choices_per_prompt: int
    max_tokens: int
    top_logprobs: int | None
    grammar: str | None = None
    stop_tokens: frozenset[int] = frozenset()
    grammar_param: str = "response_format"
    """The field that an error in the grammar names."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Of its reply."""


class Reply(Protocol):
    """Its owner must `close` it, however the request ends."""

    @property
    def id(self) -> str: ...

    @property
    def created(self) -> int: ...

    @property
    def model(self) -> ServedModel: ...

    @property
    def usage(self) -> Usage: ...

    def stream(self) -> AsyncIterator[list[Delta]]:
        """Yields all that has arrived at once, so that a reader who lags catches up cheaply."""

    def close(self) -> None: ...

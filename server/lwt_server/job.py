"""The one internal request that routes translate to, and the deltas they translate from."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from lwt_engine.messages import FinishReason, Origin, Sampling, Score
from lwt_server.catalog import ServedModel


@dataclass(frozen=True)
class Context:
    """What comes before a prompt: a state that has read `skipped` tokens, and then `tokens`."""

    origin: Origin | None = None
    skipped: int = 0
    tokens: list[int] = field(default_factory=list)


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


@dataclass(frozen=True)
class Job:
    model: ServedModel
    prompts: list[Prompt]
    choices_per_prompt: int
    max_tokens: int
    top_logprobs: int | None
    grammar: str | None = None
    stop_tokens: frozenset[int] = frozenset()


class ScoredToken(NamedTuple):
    token: int
    offset: int
    """Where it starts in the choice's text, in characters."""
    score: Score | None
    """None for a text's first token, which nothing predicts."""


@dataclass(slots=True)
class Delta:
    """More of one choice. A choice's last delta, and no other, has `finish`."""

    index: int
    text: str
    scored: list[ScoredToken]
    finish: FinishReason | None = None


class Usage(NamedTuple):
    prompt_tokens: int
    """The whole context, counted once for each prompt."""
    cached_tokens: int
    completion_tokens: int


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


def join(deltas: list[Delta]) -> list[Delta]:
    """One delta for each choice, in order."""
    by_index: dict[int, list[Delta]] = {}
    for delta in deltas:
        by_index.setdefault(delta.index, []).append(delta)
    return [
        Delta(
            index,
            "".join(delta.text for delta in parts),
            [token for delta in parts for token in delta.scored],
            parts[-1].finish,
        )
        for index, parts in sorted(by_index.items())
    ]

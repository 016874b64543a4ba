"""The one internal request that routes translate to, and the deltas they translate from."""

from dataclasses import dataclass
from typing import NamedTuple

from lwt_engine.messages import FinishReason, Sampling, Score
from lwt_server.catalog import ServedModel


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    sampling: Sampling
    stops: list[str]
    echo: bytes = b""
    """UTF-8 to put before the reply, which may complete its last character."""
    scored: bool = False
    """Whether logprobs cover the prompt's tokens too."""


@dataclass(frozen=True)
class Job:
    model: ServedModel
    prompts: list[Prompt]
    choices_per_prompt: int
    max_tokens: int
    top_logprobs: int | None


class ScoredToken(NamedTuple):
    token: int
    offset: int
    """Where it starts in the choice's text, in characters."""
    score: Score | None
    """None for a prompt's first token, which nothing predicts."""


@dataclass(slots=True)
class Delta:
    """More of one choice. A choice's last delta, and no other, has `finish`."""

    index: int
    text: str
    scored: list[ScoredToken]
    finish: FinishReason | None = None

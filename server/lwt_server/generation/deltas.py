"""The pieces that a reply arrives in. The store keeps them, so their fields are its format."""

from dataclasses import dataclass
from typing import NamedTuple

from lwt_engine.messages import FinishReason, Score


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

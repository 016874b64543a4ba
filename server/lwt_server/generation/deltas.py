"""The pieces that a reply arrives in. The store keeps them, so their fields are its format."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from lwt_engine.messages import FinishReason, Score
from lwt_server.text.messages import Message, ToolCall

Finish = FinishReason | Literal["tool_calls"]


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
    finish: Finish | None = None
    reasoning: str = ""
    """All of it comes before any text."""
    calls: tuple[ToolCall, ...] = ()
    """They come whole, with the last delta."""

    def as_message(self) -> Message:
        """Of a joined delta."""
        return Message("assistant", self.text, self.reasoning, self.calls)


class Usage(NamedTuple):
    prompt_tokens: int
    """The whole context, counted once for each prompt."""
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int = 0
    """Of the completion's."""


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
            "".join(delta.reasoning for delta in parts),
            parts[-1].calls,
        )
        for index, parts in sorted(by_index.items())
    ]

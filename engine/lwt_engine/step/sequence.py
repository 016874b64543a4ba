"""A request, from when the engine takes it until it ends."""

from dataclasses import dataclass, field
from typing import NamedTuple

from lwt_engine.messages import Request, SavedSnapshot
from lwt_engine.shared import chain
from lwt_engine.shared.grammars import Matcher

NO_SLOT = -1


@dataclass(eq=False, slots=True)
class Sequence:
    request: Request
    output: list[int]
    """The tokens generated so far."""
    num_scored: int
    """How many of the prompt's first tokens need no score, or have had theirs."""
    grammar: Matcher | None = None
    """Its start, which other sequences share."""
    matcher: Matcher | None = None
    """Its own place in the grammar."""
    awaits_mask: bool = False
    slot: int = NO_SLOT
    num_computed: int = 0
    """How many tokens of the prompt and the output its state has read."""
    snapshot_positions: list[int] = field(default_factory=list)
    """Places in the prompt, ascending, at which a step must end."""
    saved: list[SavedSnapshot] = field(default_factory=list)
    """Not yet reported."""
    missing_pages: int = 0
    """Of its origin, still to come from the server. Until then it only holds its slot."""
    overtaken_by: set[str] = field(default_factory=set)
    """The owners who have run while it waited for pages."""
    was_paused: bool = False
    is_recomputing: bool = False
    """Whether it lost its state while paused, and has generated nothing since."""
    steps_in_slot: int = 0
    """Since it last got one, not counting those that recomputed."""

    _packed_prompt: bytes = b""

    @classmethod
    def of(cls, request: Request, grammar: Matcher | None = None) -> "Sequence":
        output, was_paused = list(request.output or ()), request.output is not None
        return cls(request, output, request.unscored, grammar, was_paused=was_paused)

    @property
    def is_running(self) -> bool:
        return self.slot != NO_SLOT

    @property
    def num_tokens(self) -> int:
        return len(self.request.prompt) + len(self.output)

    @property
    def context_length(self) -> int:
        """With the tokens that came before its prompt."""
        return self.request.position + self.num_tokens

    @property
    def num_pending(self) -> int:
        """Tokens left to read. The last one is read only to choose the next."""
        end = self.num_tokens if self.request.max_tokens else self.num_tokens - 1
        return end - self.num_computed

    @property
    def max_chunk(self) -> int:
        """The most tokens that its next step may read."""
        if self.snapshot_positions:
            return self.snapshot_positions[0] - self.num_computed
        return self.num_pending

    @property
    def is_decoding(self) -> bool:
        return bool(self.output) and self.num_computed == self.num_tokens - 1

    @property
    def position(self) -> int:
        """Of its next token, in all that the state has read."""
        return self.request.position + self.num_computed

    def packed_prompt(self, end: int) -> bytes:
        """Packed once, since one that waits for pages looks for a snapshot at every step."""
        self._packed_prompt = self._packed_prompt or chain.pack(self.request.prompt)
        return self._packed_prompt[: end * chain.TOKEN_BYTES]

    def tokens(self, start: int, end: int) -> list[int]:
        """A slice of the prompt and the output. They stay apart, since choices share a prompt."""
        prompt = self.request.prompt
        if end <= len(prompt):
            return prompt[start:end]
        return prompt[start:] + self.output[max(0, start - len(prompt)) : end - len(prompt)]


class Chunk(NamedTuple):
    """A sequence's next `length` tokens."""

    sequence: Sequence
    length: int

    @property
    def wants_token(self) -> bool:
        return self.length == self.sequence.num_pending and self.sequence.request.max_tokens > 0

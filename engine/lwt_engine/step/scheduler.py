"""Decides which tokens each step reads. There are no tensors here."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from lwt_engine.messages import Request, SavedSnapshot

# A reply's token costs about this many of a prompt's, since its state comes from memory.
# Further prompts count too, or one reply would hold a whole burst to a quarter of its speed.
_PREFILL_PER_EXTRA_SEQUENCE = 2


@dataclass(eq=False, slots=True)
class Sequence:
    request: Request
    slot: int
    tokens: list[int]
    """The prompt, then what has been generated."""
    num_computed: int = 0
    """How many of `tokens` the state has read."""
    snapshot_positions: list[int] = field(default_factory=list)
    """Places in the prompt, ascending, at which a step must end."""
    saved: list[SavedSnapshot] = field(default_factory=list)
    """Not yet reported."""

    @property
    def unread(self) -> int:
        """The last token is read only to choose the next."""
        return len(self.tokens) - self.num_computed - (self.request.max_tokens == 0)

    @property
    def position(self) -> int:
        """Of its next token, in all that the state has read."""
        return self.request.position + self.num_computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)


class Chunk(NamedTuple):
    """A sequence's next `length` tokens."""

    sequence: Sequence
    length: int

    @property
    def wants_token(self) -> bool:
        return self.length == self.sequence.unread and self.sequence.request.max_tokens > 0


@dataclass
class Scheduler:
    slots: int
    prefill_budget: int
    """The most prompt tokens that a step reads."""
    prefill_budget_while_decoding: int
    """A smaller budget, so that running replies stay smooth."""
    waiting: OrderedDict[int, Request] = field(default_factory=OrderedDict)
    running: OrderedDict[int, Sequence] = field(default_factory=OrderedDict)

    def __post_init__(self) -> None:
        self.free_slots = list(reversed(range(self.slots)))

    def add(self, request: Request, is_next: bool = False) -> None:
        self.waiting[request.id] = request
        self.waiting.move_to_end(request.id, last=not is_next)

    def remove(self, request_id: int) -> None:
        """The one way out, whether finished or aborted. An unknown id has already left."""
        self.waiting.pop(request_id, None)
        if sequence := self.running.pop(request_id, None):
            self.free_slots.append(sequence.slot)

    def admit(self) -> list[Sequence]:
        """Give free slots to the requests that have waited longest."""
        admitted = []
        while self.waiting and self.free_slots:
            _, request = self.waiting.popitem(last=False)
            sequence = Sequence(request, self.free_slots.pop(), list(request.prompt))
            self.running[request.id] = sequence
            admitted.append(sequence)
        return admitted

    @property
    def is_decoding(self) -> bool:
        return any(sequence.generated for sequence in self.running.values())

    def schedule(self, others_decoding: bool = False) -> list[Chunk]:
        """`others_decoding` if a reply of another model waits for this step too."""
        chunks = []
        budget = self.prefill_budget
        if others_decoding or self.is_decoding:
            further = max(0, len(self.running) - 2)
            budget = min(
                budget, self.prefill_budget_while_decoding + _PREFILL_PER_EXTRA_SEQUENCE * further
            )
        for sequence in list(self.running.values()):
            if sequence.generated:
                chunks.append(Chunk(sequence, 1))
            elif budget:
                to_snapshots = (
                    position - sequence.num_computed for position in sequence.snapshot_positions
                )
                length = min(sequence.unread, budget, *to_snapshots)
                chunks.append(Chunk(sequence, length))
                budget -= length
                # Prompts take turns, so a long one does not hold up those behind it.
                self.running.move_to_end(sequence.request.id)
        return chunks

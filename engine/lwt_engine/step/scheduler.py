"""Decides which sequences hold a slot, and which tokens each step reads. It holds no tensors.

An owner may use all that is free, and is always sure of an equal share of slots and of each step.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

from lwt_engine.step.sequence import NO_SLOT, Chunk, Sequence

# A decode costs about this many tokens of prefill, since its state comes from memory.
# Further prompts count too, or one reply would hold a whole burst to a quarter of its speed.
_PREFILL_PER_EXTRA_SEQUENCE = 2
# With more owners than slots, they take turns of this many steps.
_STEPS_PER_TURN = 8


@dataclass
class Scheduler:
    slots: int
    prefill_budget: int
    """The most prompt tokens that a step reads."""
    prefill_budget_while_decoding: int
    """A smaller budget, so that running replies stay smooth."""

    def __post_init__(self) -> None:
        self.free_slots = list(reversed(range(self.slots)))
        self.running = OrderedDict[int, Sequence]()
        self.waiting: dict[int, Sequence] = {}
        self._queues = OrderedDict[str, OrderedDict[int, Sequence]]()
        """The waiting sequences of each owner who has any."""
        self.slots_held = Counter[str]()

    @property
    def is_decoding(self) -> bool:
        return any(sequence.is_decoding for sequence in self.running.values())

    def add(self, sequence: Sequence, is_next: bool = False) -> None:
        request = sequence.request
        queue = self._queues.setdefault(request.owner, OrderedDict())
        self.waiting[request.id] = queue[request.id] = sequence
        queue.move_to_end(request.id, last=not is_next)

    def remove(self, request_id: int) -> None:
        """From the queue or from its slot. An unknown id has already left."""
        if sequence := self.waiting.pop(request_id, None):
            queue = self._queues[sequence.request.owner]
            del queue[request_id]
            if not queue:
                del self._queues[sequence.request.owner]
        elif sequence := self.running.pop(request_id, None):
            self.free_slots.append(sequence.slot)
            sequence.slot = NO_SLOT
            self.slots_held -= Counter([sequence.request.owner])

    def next_waiting(self, except_of: Container[str]) -> Sequence | None:
        """The first in line of the owner who holds the fewest slots."""
        owners = (owner for owner in self._queues if owner not in except_of)
        owner = min(owners, key=self.slots_held.__getitem__, default=None)
        return None if owner is None else next(iter(self._queues[owner].values()))

    def admit(self, sequence: Sequence) -> None:
        request = sequence.request
        self._queues.move_to_end(request.owner)
        self.remove(request.id)
        sequence.slot, sequence.steps_in_slot = self.free_slots.pop(), 0
        self.running[request.id] = sequence
        self.slots_held[request.owner] += 1

    def pause(self, sequence: Sequence) -> None:
        self.remove(sequence.request.id)
        sequence.was_paused = True
        self.add(sequence, is_next=True)

    def pausable(self) -> list[Sequence]:
        return [sequence for sequence in self.running.values() if not sequence.missing_pages]

    def victim_for(self, owner: str) -> Sequence | None:
        """The running sequence that should give its slot to this owner, if any."""
        ((richest, most),), held = self.slots_held.most_common(1), self.slots_held[owner]
        if most > held + 1:
            theirs = (s for s in self.pausable() if s.request.owner == richest)
            return min(theirs, key=lambda sequence: sequence.num_computed, default=None)
        if held == 0:
            due = (s for s in self.running.values() if s.steps_in_slot >= _STEPS_PER_TURN)
            return max(due, key=lambda sequence: sequence.steps_in_slot, default=None)
        return None

    def schedule(self, others_decoding: bool = False) -> list[Chunk]:
        """`others_decoding` if a reply of another model waits for this step too."""
        decodes: list[Sequence] = []
        prefills: list[Sequence] = []
        for sequence in self.running.values():
            if not (sequence.missing_pages or sequence.awaits_mask):
                (decodes if sequence.is_decoding else prefills).append(sequence)
        # Beside other owners, one's hundreds of decodes may not make every step long.
        owners = len(self.slots_held)
        max_decodes = max(owners, self.prefill_budget // _PREFILL_PER_EXTRA_SEQUENCE)
        if owners > 1 and len(decodes) > max_decodes:
            chunks = list(self._share(max_decodes, decodes, lambda _: 1))
        else:
            chunks = [Chunk(sequence, 1) for sequence in decodes]
        if prefills:
            budget = self.prefill_budget
            if decodes or others_decoding:
                extra = _PREFILL_PER_EXTRA_SEQUENCE * max(0, len(self.running) - 2)
                budget = min(budget, self.prefill_budget_while_decoding + extra)
            chunks += self._share(budget, prefills, lambda sequence: sequence.max_chunk)
        return chunks

    def _share(
        self, budget: int, sequences: list[Sequence], wanted: Callable[[Sequence], int]
    ) -> Iterator[Chunk]:
        """Equally among owners. Those who want least go first, and leave the rest to the others."""
        by_owner = defaultdict[str, list[Sequence]](list)
        for sequence in sequences:
            by_owner[sequence.request.owner].append(sequence)
        groups = sorted(by_owner.values(), key=lambda group: sum(map(wanted, group)))
        for served, group in enumerate(groups):
            share = -(-budget // (len(groups) - served))
            for sequence in group:
                if not share:
                    break
                length = min(wanted(sequence), share)
                share, budget = share - length, budget - length
                # An owner's sequences take turns, so a long one does not hold up those behind it.
                self.running.move_to_end(sequence.request.id)
                yield Chunk(sequence, length)

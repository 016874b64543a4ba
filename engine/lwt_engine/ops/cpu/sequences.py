"""How a kernel finds the sequences of a batch."""

from typing import NamedTuple

from lwt_engine.ops.cpu.jit import Indices, inline
from lwt_engine.ops.interface import Packing


class Sequences(NamedTuple):
    starts: Indices
    slots: Indices
    most: int

    @classmethod
    def of(cls, packing: Packing) -> "Sequences":
        return cls(packing.starts, packing.slots, len(packing.slots))


@inline
def beginning_in(sequences: Sequences, start: int, stop: int) -> range:
    """A cell runs to their ends the sequences that begin in its rows."""
    first = 0
    while first < sequences.most and sequences.starts[first] < start:
        first += 1
    end = first
    while end < sequences.most and sequences.starts[end] < stop:
        end += 1
    return range(first, end)

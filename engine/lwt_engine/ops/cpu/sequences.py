"""How a kernel finds the sequences of a batch."""

from typing import NamedTuple

from lwt_engine.ops.cpu.jit import Indices, inline
from lwt_engine.ops.interface import Batch


class Sequences(NamedTuple):
    starts: Indices
    slots: Indices
    max_num_seqs: int

    @classmethod
    def of(cls, batch: Batch) -> "Sequences":
        return cls(batch.starts, batch.slots, len(batch.slots))


@inline
def beginning_in(sequences: Sequences, start: int, stop: int) -> range:
    """A cell runs to their ends the sequences that begin in its rows."""
    first = 0
    while first < sequences.max_num_seqs and sequences.starts[first] < start:
        first += 1
    end = first
    while end < sequences.max_num_seqs and sequences.starts[end] < stop:
        end += 1
    return range(first, end)


@inline
def overlapping(sequences: Sequences, start: int, stop: int) -> range:
    """Those that own any of a cell's rows."""
    begun = beginning_in(sequences, start + 1, stop)
    return range(begun.start - 1, begun.stop)


@inline
def rows_within(sequences: Sequences, sequence: int, start: int, stop: int) -> range:
    return range(max(sequences.starts[sequence], start), min(sequences.starts[sequence + 1], stop))

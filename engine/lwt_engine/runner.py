"""Runs a step's chunks through the model, in buffers that are allocated once."""

from typing import Any

import torch
from torch import Tensor

from lwt_engine.models.lwt import LWT
from lwt_engine.ops.interface import Packing
from lwt_engine.sampler import Sampler
from lwt_engine.scheduler import Chunk

_NO_DRAW = -1.0


class Runner:
    logits: Tensor
    """After each chunk of the last step."""

    def __init__(self, model: LWT[Any], sampler: Sampler, slots: int, most_tokens: int) -> None:
        self._model, self._sampler = model, sampler
        # Left untouched, so that a slot costs no memory until it is first used.
        self.pool = torch.empty(slots, model.config.layers, *model.state_shape)
        self._tokens = torch.zeros(most_tokens, dtype=torch.int64)
        self._starts = torch.zeros(slots + 1, dtype=torch.int64)
        self._slots = torch.zeros(slots, dtype=torch.int64)
        self._last_rows = torch.zeros(slots, dtype=torch.int64)
        self._draws = torch.zeros(slots)
        self._scored_rows = torch.zeros(most_tokens, dtype=torch.int64)
        inputs = self._tokens, self._starts, self._slots, self._last_rows, self._draws
        # NumPy fills a slice from a list several times faster than torch does.
        self._inputs = [buffer.numpy() for buffer in inputs]
        self._step = model.ops.prepare((self._read, most_tokens), (self._choose, slots))
        self._rescore = model.ops.prepare((self._project, most_tokens))

    def run(self, chunks: list[Chunk]) -> list[int]:
        """Advance the states; return a token for each chunk, of use where it wants one."""
        tokens: list[int] = []
        ends, slots, draws = [], [], []
        for chunk in chunks:
            sequence = chunk.sequence
            tokens += sequence.tokens[sequence.consumed : sequence.consumed + chunk.length]
            ends.append(len(tokens))
            slots.append(sequence.slot)
            draws.append(self._sampler.draw(sequence.slot) if chunk.wants_token else _NO_DRAW)
        starts = [0, *ends] + [len(tokens)] * (len(self._slots) - len(chunks))
        last_rows = [end - 1 for end in ends]
        inputs: tuple[list[Any], ...] = tokens, starts, slots, last_rows, draws
        for buffer, values in zip(self._inputs, inputs, strict=True):
            buffer[: len(values)] = values
        self._step(len(tokens), len(chunks))
        return self._chosen.tolist()[: len(chunks)]

    def logits_within(self, chunk_index: int, count: int) -> Tensor:
        """The logits after each of the first `count` tokens of a chunk of the last step."""
        self._scored_rows[:count] = self._starts[chunk_index] + torch.arange(count)
        self._rescore(count)
        return self._scored_logits[:count]

    def _read(self, rows: int) -> None:
        packing = Packing(self._starts, self._slots)
        self._hidden = self._model.forward(self._tokens[:rows], packing, self.pool)

    def _choose(self, rows: int) -> None:
        self.logits = self._logits_at(self._last_rows[:rows])
        self._chosen = self._model.ops.sample(
            self.logits, self._slots[:rows], self._draws[:rows], self._sampler.state
        )

    def _project(self, rows: int) -> None:
        self._scored_logits = self._logits_at(self._scored_rows[:rows])

    def _logits_at(self, rows: Tensor) -> Tensor:
        return self._model.logits(self._model.ops.take_rows(self._hidden, rows))

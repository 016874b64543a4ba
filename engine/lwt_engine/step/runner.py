"""Runs a step's chunks through the model, in buffers that are allocated once."""

from collections.abc import Collection
from itertools import accumulate

import torch
from torch import Tensor

from lwt_engine.messages import Sampling
from lwt_engine.models.base import AnyModel
from lwt_engine.models.cache import Cache, empty_kv
from lwt_engine.ops.interface import Batch
from lwt_engine.shared.settings import pages_for
from lwt_engine.step.inputs import StepInputs
from lwt_engine.step.sampler import Sampler
from lwt_engine.step.sequence import Chunk

MAX_SCORED_ROWS = 256
_NO_DRAW = -1.0


class Runner:
    logits: Tensor
    """After each chunk of the last step."""

    def __init__(
        self,
        model: AnyModel,
        slots: int,
        max_num_tokens: int,
        max_draws: int,
        end_tokens: Collection[int],
        num_token_ids: int | None,
        pages: int,
        page_size: int,
    ) -> None:
        self._model, config, ops = model, model.config, model.ops
        # A sequence that has ended between two host syncs runs on in an extra slot and page.
        self._scratch = slots
        self.sampler = Sampler(slots + 1, config.vocab_size, ops.device, num_token_ids)
        self.sampler.reset(self._scratch, Sampling())
        # Left untouched, so that on a CPU a slot costs no memory until it is first used.
        self.states = torch.empty(slots + 1, *config.state_shape, device=ops.device)
        self.states[self._scratch].zero_()
        self.kv = self.page_table = None
        if config.kv and config.max_context:
            self.kv = empty_kv(config.kv, pages + 1, page_size, ops.device)
            self.kv[pages].zero_()
            shape = slots + 1, min(pages, pages_for(config.max_context, page_size))
            self.page_table = torch.full(shape, pages, dtype=torch.int32, device=ops.device)
        self._inputs = StepInputs(slots, max_num_tokens, max_draws, ops.device)
        max_scored = min(max_num_tokens, MAX_SCORED_ROWS)
        self._scored_rows = torch.zeros(max_scored, dtype=torch.int64, device=ops.device)
        self.ends = frozenset({model.config.eos_token_id, *end_tokens})
        self._is_end = torch.zeros_like(self.sampler.state.allowed[0])
        self._is_end[list(self.ends)] = True
        self.decode = ops.prepare((self._decode, slots))
        self.mixed = ops.prepare((self._read, max_num_tokens), (self._choose, slots))
        self.rescore = ops.prepare((self._project, max_scored))

    def run(self, chunks: list[Chunk], steps: int = 1) -> list[list[int]]:
        """Advance the states; for each step, a token for each chunk, of use where it wants one.

        Only replies take several steps. One that draws its last token leaves its state as it is.
        """
        rows = len(chunks)
        self._stage(chunks, steps)
        if all(chunk.sequence.is_decoding for chunk in chunks):
            self.decode(rows)
            self.logits, chosen = self._decoded
        else:
            self.mixed(self._starts[-1], rows)
            self.logits, chosen = self._chosen
        if steps == 1:
            return [chosen[:rows].tolist()]
        return self._run_ahead(chunks, steps).tolist()

    def logits_within(self, chunk_index: int, first: int, count: int) -> Tensor:
        """The logits after each of `count` tokens of a prompt's chunk in the last step."""
        start = self._starts[chunk_index] + first
        torch.arange(start, start + count, out=self._scored_rows[:count])
        self.rescore(count)
        return self._scored_logits[:count]

    def _stage(self, chunks: list[Chunk], steps: int) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        for sequence, length in chunks:
            tokens += sequence.tokens(sequence.num_computed, sequence.num_computed + length)
            positions += range(first := sequence.position, first + length)
        self._starts = [0, *accumulate(chunk.length for chunk in chunks)]
        draws = [
            self.sampler.draw(chunk.sequence.slot) if chunk.wants_token else _NO_DRAW
            for chunk in chunks * steps
        ]
        slots = [chunk.sequence.slot for chunk in chunks]
        slots_after_end = [
            sequence.slot if sequence.request.sampling.ignore_eos else self._scratch
            for sequence, _ in chunks
        ]
        self._inputs.upload(tokens, positions, self._starts, slots, draws, slots_after_end)

    def _run_ahead(self, chunks: list[Chunk], steps: int) -> Tensor:
        """Feed the step just launched into more, without waiting for the device."""
        rows, inputs = len(chunks), self._inputs
        tokens, slots = inputs.tokens[:rows], inputs.slots[:rows]
        draws = inputs.draws[: steps * rows].view(steps, rows)
        history = []
        for step in range(1, steps):
            history.append(chosen := self._decoded[1][:rows].clone())
            # A row whose logits were not finite has failed, but must stay in bounds.
            torch.clamp(chosen, 0, len(self._is_end) - 1, out=tokens)
            torch.where(self._is_end[tokens], inputs.slots_after_end[:rows], slots, out=slots)
            inputs.positions[:rows].add_(1)
            draws[0].copy_(draws[step])
            self.decode(rows)
        return torch.stack([*history, self._decoded[1][:rows]])

    def _decode(self, rows: int) -> None:
        hidden = self._forward(rows, is_decode=True)
        self._decoded = self._sample(hidden)

    def _read(self, rows: int) -> None:
        self._hidden = self._forward(rows, is_decode=False)

    def _choose(self, rows: int) -> None:
        last = self._model.ops.take_rows(self._hidden, self._inputs.last_rows[:rows])
        self._chosen = self._sample(last)

    def _project(self, rows: int) -> None:
        hidden = self._model.ops.take_rows(self._hidden, self._scored_rows[:rows])
        self._scored_logits = self._model.logits(hidden)

    def _forward(self, rows: int, is_decode: bool) -> Tensor:
        inputs = self._inputs
        batch = Batch(inputs.starts, inputs.slots, is_decode, inputs.positions, self.page_table)
        return self._model.forward(inputs.tokens[:rows], batch, Cache(self.states, self.kv))

    def _sample(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        logits, rows = self._model.logits(hidden), len(hidden)
        slots, draws = self._inputs.slots[:rows], self._inputs.draws[:rows]
        return logits, self._model.ops.sample(logits, slots, draws, self.sampler.state)

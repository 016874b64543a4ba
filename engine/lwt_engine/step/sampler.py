"""Keeps each slot's sampling settings, token mask and random numbers for the `sample` op."""

import random
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from lwt_engine.messages import GREEDY_BELOW, Sampling
from lwt_engine.ops.interface import SamplerState

BYTES_PER_TOKEN = 9
"""What a slot's tables hold for each token of the vocabulary."""
_DRAW_BITS = 24


class Sampler:
    def __init__(
        self, slots: int, vocab_size: int, device: torch.device, num_token_ids: int | None = None
    ) -> None:
        """Ids from `num_token_ids` on are spare rows of the model, and are never drawn."""
        self._num_token_ids = num_token_ids or vocab_size

        def table(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.empty(slots, *shape, dtype=dtype, device=device)

        self.state = SamplerState(
            temperature=table(),
            top_k=table(dtype=torch.int64),
            top_p=table(),
            min_p=table(),
            repetition_penalty=table(),
            presence_penalty=table(),
            frequency_penalty=table(),
            bias=table(vocab_size),
            allowed=table(vocab_size, dtype=torch.bool),
            counts=table(vocab_size, dtype=torch.int32),
        )
        self._generators = [random.Random() for _ in range(slots)]

    def reset(self, slot: int, sampling: Sampling, output: Sequence[int] = ()) -> None:
        """`output` is what has been drawn so far, if the sequence was paused."""
        # Assigning a number to an element would be a blocking copy to a GPU.
        state = self.state
        greedy = sampling.temperature < GREEDY_BELOW
        state.temperature[slot].fill_(0 if greedy else sampling.temperature)
        state.top_k[slot].fill_(min(sampling.top_k, state.bias.shape[1]))
        state.top_p[slot].fill_(sampling.top_p)
        state.min_p[slot].fill_(sampling.min_p)
        state.repetition_penalty[slot].fill_(sampling.repetition_penalty)
        state.presence_penalty[slot].fill_(sampling.presence_penalty)
        state.frequency_penalty[slot].fill_(sampling.frequency_penalty)
        state.allowed[slot].fill_(True)
        if self._num_token_ids < state.allowed.shape[1]:
            state.allowed[slot, self._num_token_ids :].fill_(False)
        state.counts[slot].fill_(0)
        state.bias[slot].fill_(0)
        if bias := sampling.logit_bias:
            state.bias[slot, list(bias)] = state.bias.new_tensor(list(bias.values()))
        self._generators[slot].seed(sampling.seed)
        if output:
            drawn = torch.tensor(output).bincount(minlength=state.counts.shape[1])
            state.counts[slot].copy_(drawn)
            for _ in output:
                self.draw(slot)

    def allow(self, slot: int, tokens: Iterable[int], allowed: bool) -> None:
        for token in tokens:
            self.state.allowed[slot, token].fill_(allowed)

    def allow_only(self, slot: int, mask: np.ndarray) -> None:
        self.state.allowed[slot].copy_(torch.from_numpy(mask))

    def draw(self, slot: int) -> float:
        """Uniform in [0, 1), and exact in float32, so it cannot round up to 1."""
        return self._generators[slot].getrandbits(_DRAW_BITS) / (1 << _DRAW_BITS)

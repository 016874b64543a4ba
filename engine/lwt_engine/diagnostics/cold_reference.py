"""The reference's reading of whole texts, with no copy of the model in memory.

Each matrix is fetched from the checkpoint when an op needs it, and every text starts from nothing
and is read in one pass, so a layer's states and pages can go as soon as the layer is done.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from lwt_engine.diagnostics.near_ties import CautiousOps
from lwt_engine.models.base import Loader
from lwt_engine.models.cache import Cache, empty_kv
from lwt_engine.models.checkpoint import Checkpoint
from lwt_engine.ops.interface import CPU, Activation, Batch, Experts, Norm
from lwt_engine.shared.configs.base import ModelConfig

_MAX_ELEMENTS = 1 << 24
"""Of a matrix that is converted at once."""
_MAX_LOGITS = 1 << 26


def reference_logprobs(
    folder: Path, weight_format: torch.dtype, texts: Sequence[Sequence[int]]
) -> list[list[float]]:
    """Of each text's tokens but the first. NaN follows a near tie between experts."""
    checkpoint = Checkpoint(folder)
    config, ops = checkpoint.config, _ColdOps(weight_format=weight_format)
    model = checkpoint.family(config, checkpoint.read, ops, _DeferringLoader)
    lengths, slots = [len(text) - 1 for text in texts], torch.arange(len(texts))
    batch = Batch(
        torch.tensor([0, *accumulate(lengths)]),
        slots,
        positions=torch.cat([torch.arange(length) for length in lengths]),
        page_table=slots[:, None].int(),
    )
    tokens = torch.tensor([token for text in texts for token in text[:-1]])
    following = torch.tensor([[token] for text in texts for token in text[1:]])
    hidden = model.forward(tokens, batch, _stand_in(config, len(texts), max(lengths)))
    rows = max(1, _MAX_LOGITS // config.vocab_size)
    logprobs = [
        model.logits(hidden[at : at + rows]).log_softmax(1).gather(1, following[at : at + rows])
        for at in range(0, len(hidden), rows)
    ]
    return [part.tolist() for part in torch.cat(logprobs).flatten().split_with_sizes(lengths)]


def _stand_in(config: ModelConfig, texts: int, longest: int) -> Cache:
    """States that give only their shape, and a page for each text that every layer overwrites."""
    states = torch.empty(1, *config.state_shape).expand(texts, *config.state_shape)
    if config.kv is None:
        return Cache(states)
    kv = empty_kv(msgspec.structs.replace(config.kv, layers=1), texts, longest, CPU)
    return Cache(states, kv.expand(texts, config.kv.layers, *kv.shape[2:]))


class _Deferred(NamedTuple):
    read: Callable[[], Tensor]
    dtype: torch.dtype | None


class _DeferringLoader(Loader[Any]):
    def matrix_in_order(
        self, names: Sequence[str], order: Tensor | None, dtype: torch.dtype | None = None
    ) -> _Deferred:
        def read() -> Tensor:
            # An embedding stays in its file.
            is_as_stored = len(names) == 1 and order is None
            return self._read(names[0]) if is_as_stored else self._joined(names, order)

        return _Deferred(read, dtype or self._dtype)


class _ColdOps(CautiousOps):
    def embed(self, tokens: Tensor, table: Any) -> Tensor:
        return self.pack(table.read()[tokens], table.dtype)

    def linear(
        self,
        x: Tensor,
        weight: Any,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        gate_bias: Tensor | None = None,
    ) -> Tensor:
        linear, stored = super().linear, weight.read()
        if residual is not None or gate_bias is not None:
            return linear(x, self.pack(stored, weight.dtype), norm, residual, gate_bias)
        parts = stored.split(max(1, _MAX_ELEMENTS // stored.shape[1]))
        return torch.cat([linear(x, self.pack(part, weight.dtype), norm) for part in parts], dim=1)

    def experts(self, x: Tensor, experts: Experts[Any], norm: Norm) -> Tensor:
        packed: dict[str, Any] = {
            name: self.pack(value.read(), value.dtype)
            for name, value in vars(experts).items()
            if isinstance(value, _Deferred)
        }
        return super().experts(x, replace(experts, **packed), norm)

    def convolve(
        self,
        x: Tensor,
        taps: Tensor,
        bias: Tensor,
        states: Tensor,
        batch: Batch,
        function: Activation | None = None,
    ) -> Tensor:
        return super().convolve(x, taps, bias, torch.zeros(states.shape), batch, function)

    def recurrence(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_gate: Tensor,
        scale: float,
        states: Tensor,
        batch: Batch,
        beta: Tensor | None = None,
    ) -> Tensor:
        return super().recurrence(q, k, v, log_gate, scale, torch.zeros(states.shape), batch, beta)

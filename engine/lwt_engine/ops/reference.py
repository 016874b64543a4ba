"""The ops in plain torch. This is the specification that kernels are tested against."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from lwt_engine.ops.interface import (
    CPU,
    NOT_FINITE,
    Activation,
    Batch,
    Experts,
    KVPages,
    Norm,
    SamplerState,
    Stage,
    TimeSteps,
)
from lwt_engine.ops.quantization import dequantize, quantize

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "elu+1": lambda x: functional.elu(x) + 1,
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
    "sigmoid": torch.sigmoid,
}


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * gain


class ReferenceOps:
    def __init__(
        self, device: torch.device = CPU, weight_format: torch.dtype = torch.float32
    ) -> None:
        self.device, self.weight_format = device, weight_format

    def pack(self, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        if (dtype := dtype or self.weight_format) == torch.int8:
            weight = dequantize(*quantize(weight))
        elif self.weight_format != torch.float32:
            weight = weight.to(dtype)
        return weight.to(self.device, torch.float32)

    def embed(self, tokens: Tensor, table: Tensor) -> Tensor:
        return functional.embedding(tokens, table)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        gate_bias: Tensor | None = None,
    ) -> Tensor:
        if norm is not None:
            x = rms_norm(x, norm.gain, norm.eps)
        y = functional.linear(x, weight)
        if residual is not None:
            y = residual + y
        if gate_bias is None:
            return y
        plain, gate = y.tensor_split([-len(gate_bias)], dim=1)
        return torch.cat([plain, functional.logsigmoid(gate + gate_bias)], dim=1)

    def normalize(self, x: Tensor, norm: Norm, size: int) -> Tensor:
        return rms_norm(x.view(len(x), -1, size), norm.gain.view(-1, size), norm.eps).flatten(1)

    def activate(self, x: Tensor, function: Activation) -> Tensor:
        return _ACTIVATIONS[function](x)

    def multiply(
        self,
        a: Tensor,
        b: Tensor,
        function: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        product = a * (self.activate(b, function) if function else b)
        return product if residual is None else residual + product

    def add_up(self, x: Tensor, parts: int, residual: Tensor | None = None) -> Tensor:
        total = x.view(len(x), parts, -1).sum(1)
        return total if residual is None else residual + total

    def convolve(
        self,
        x: Tensor,
        taps: Tensor,
        bias: Tensor,
        states: Tensor,
        batch: Batch,
        function: Activation | None = None,
    ) -> Tensor:
        y = x.new_empty(x.shape)
        for slot, start, end in _sequences(batch):
            inputs = torch.cat([states[slot], x[start:end]])
            y[start:end] = (inputs.unfold(0, len(taps), 1) * taps.T).sum(-1)
            states[slot] = inputs[end - start :]
        return self.activate(y + bias, function) if function else y + bias

    def discretize(self, x: Tensor | None, step: Tensor, steps: TimeSteps) -> Tensor:
        step = functional.softplus(step + steps.bias).clamp(steps.min_step, steps.max_step)
        if x is None:
            return -steps.rate * step
        scaled = x.view(*step.shape, -1) * step[..., None]
        return torch.cat([scaled.flatten(1), -steps.rate * step], dim=1)

    def gate(self, y: Tensor, x: Tensor, skip: Tensor, z: Tensor) -> Tensor:
        return (y + skip.repeat_interleave(x.shape[1] // len(skip)) * x) * functional.silu(z)

    def rotate(
        self, x: Tensor, positions: Tensor, inverse_frequencies: Tensor, head_dim: int
    ) -> Tensor:
        pairs = len(inverse_frequencies)
        angles = positions[: len(x), None, None].float() * inverse_frequencies
        cos, sin = angles.cos(), angles.sin()
        first, second, rest = x.view(len(x), -1, head_dim).tensor_split([pairs, 2 * pairs], dim=2)
        turned = first * cos - second * sin, second * cos + first * sin
        return torch.cat([*turned, rest], dim=2).flatten(1)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, pages: KVPages, batch: Batch
    ) -> Tensor:
        assert batch.positions is not None
        assert batch.page_table is not None
        _, heads, page_size, head_dim = pages.values.shape
        q, largest = q.view(len(q), heads, -1, head_dim), torch.finfo(pages.values.dtype).max
        y = q.new_empty(q.shape)
        for slot, start, end in _sequences(batch):
            positions = batch.positions[start:end]
            context = torch.arange(int(positions[-1]) + 1, device=self.device)
            page, place = batch.page_table[slot, context // page_size], context % page_size
            read = []
            for stored, new in (pages.keys.mT, k), (pages.values, v):
                rows = new[start:end].view(-1, heads, head_dim).clamp(-largest, largest)
                stored[page[positions], :, place[positions]] = rows.to(stored.dtype)
                read.append(stored[page, :, place].float())
            keys, values = read
            scores = scale * torch.einsum("thgd,chd->hgtc", q[start:end], keys)
            weights = scores.masked_fill(context > positions[:, None], -torch.inf).softmax(-1)
            y[start:end] = torch.einsum("hgtc,chd->thgd", weights, values)
        return y.flatten(1)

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
        y = q.new_empty(len(q), *states.shape[1:3], states.shape[4])
        gate = log_gate.exp()
        for slot, start, end in _sequences(batch):
            for t in range(start, end):
                state, value = states[slot].mul_(gate[t, ..., None]), v[t]
                if beta is not None:
                    value = beta[t] * (value - (k[t, ..., None, :] @ state).squeeze(-2))
                state.addcmul_(k[t, ..., None], value[..., None, :])
                y[t] = (q[t, ..., None, :] @ state).squeeze(-2)
        return y * scale

    def route(self, scores: Tensor, experts: Experts[Tensor]) -> tuple[Tensor, Tensor]:
        """Each token's chosen experts, and their weights."""
        best, chosen = scores.topk(experts.active)
        if experts.softmax_over_all:
            return chosen, scores.softmax(-1).gather(1, chosen)
        return chosen, best.softmax(-1)

    def experts(self, x: Tensor, experts: Experts[Tensor], norm: Norm) -> Tensor:
        h = rms_norm(x, norm.gain, norm.eps)
        chosen, weights = self.route(functional.linear(h, experts.router), experts)
        stacks = experts.premix, experts.premix_norm.gain, experts.up, experts.down
        premix, gain, up, down = (stack.unbind() for stack in stacks)
        x = x.clone()
        for expert in sorted(set(chosen.flatten().tolist())):
            rows, ranks = torch.where(chosen == expert)
            mixed = functional.linear(h.index_select(0, rows), premix[expert])
            z = rms_norm(mixed, gain[expert], experts.premix_norm.eps).tanh()
            y = functional.linear(z * functional.linear(2 * z * z - 1, up[expert]), down[expert])
            x.index_add_(0, rows, y * weights[rows, ranks, None].float())
        return x

    def sample(self, logits: Tensor, slots: Tensor, draws: Tensor, state: SamplerState) -> Tensor:
        tokens = torch.zeros_like(slots)
        for row, (slot, draw) in enumerate(zip(slots.tolist(), draws.tolist(), strict=True)):
            if draw >= 0 and not logits[row].isfinite().all():
                tokens[row] = NOT_FINITE
            elif draw >= 0:
                tokens[row] = _choose(_adjust(logits[row], state, slot), state, slot, draw)
                state.counts[slot, tokens[row]] += 1
        return tokens

    def prepare(self, *stages: tuple[Stage, int]) -> Callable[..., None]:
        def run(*row_counts: int) -> None:
            for (stage, _), rows in zip(stages, row_counts, strict=True):
                stage(rows)

        return run


def _sequences(batch: Batch) -> Iterator[tuple[int, int, int]]:
    """The slot, first row and end of each that has any rows."""
    spans = zip(batch.slots.tolist(), pairwise(batch.starts.tolist()), strict=True)
    return ((slot, start, end) for slot, (start, end) in spans if start < end)


def _adjust(logits: Tensor, state: SamplerState, slot: int) -> Tensor:
    """Bias, then the penalties, then the mask."""
    scores = logits + state.bias[slot]
    counts, penalty = state.counts[slot], state.repetition_penalty[slot]
    penalized = torch.where(scores > 0, scores / penalty, scores * penalty)
    penalized -= state.presence_penalty[slot] + state.frequency_penalty[slot] * counts
    return torch.where(counts > 0, penalized, scores).masked_fill(~state.allowed[slot], -torch.inf)


def _choose(scores: Tensor, state: SamplerState, slot: int, draw: float) -> Tensor:
    """Temperature, top_k, top_p and min_p. Tokens that tie with the last one kept stay too."""
    if state.temperature[slot] == 0:
        return scores.argmax()
    weights = ((scores - scores.max()) / state.temperature[slot]).exp().double()
    if 0 < (top_k := int(state.top_k[slot])) < len(weights):
        weights[weights < weights.topk(top_k).values[-1]] = 0
    if (top_p := float(state.top_p[slot])) < 1:
        ranked = weights.sort(descending=True).values
        mass = ranked.cumsum(0)
        weights[weights < ranked[torch.searchsorted(mass, top_p * mass[-1])]] = 0
    weights[weights < state.min_p[slot]] = 0
    # Drawing in token order lets a kernel skip the sort.
    mass = weights.cumsum(0)
    return torch.searchsorted(mass, draw * mass[-1], right=True)

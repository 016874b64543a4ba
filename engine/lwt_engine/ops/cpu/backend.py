"""`Ops` for the CPU: each op records its kernel calls in the program being prepared."""

import math
from collections.abc import Callable

import numba
import torch
from torch import Tensor

from lwt_engine.ops.cpu import (
    activations,
    attention,
    convolution,
    delta_rule,
    matmul,
    panels,
    recurrence,
    rotation,
    rowwise,
    sampling,
)
from lwt_engine.ops.cpu import experts as routed
from lwt_engine.ops.cpu.integers import BLOCK_BYTES, BLOCK_WORDS
from lwt_engine.ops.cpu.pages import Pages, WritePages, write_pages
from lwt_engine.ops.cpu.panels import Panels
from lwt_engine.ops.cpu.program import ALL_ROWS, Program
from lwt_engine.ops.cpu.sequences import Sequences
from lwt_engine.ops.interface import (
    CPU,
    Activation,
    Batch,
    Experts,
    KVPages,
    Norm,
    SamplerState,
    Stage,
    TimeSteps,
    grid_strides,
)

# Rows in a grid cell: enough to outweigh claiming it, few enough to share the work out.
_ROWWISE_ROWS = 8
_RECURRENCE_ROWS = 4
_CHANNEL_BLOCK = 512


class CpuOps:
    device = CPU
    _program: Program
    """Exists only inside `prepare`."""

    def __init__(self, threads: int, weight_format: torch.dtype = torch.float16) -> None:
        self.weight_format, self._slabs = weight_format, panels.Slabs()
        self.threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self.threads)

    def prepare(self, *stages: tuple[Stage, int]) -> Callable[..., None]:
        self._program = program = Program(self.threads)
        for stage, max_rows in stages:
            program.begin_stage(max_rows)
            stage(max_rows)
        del self._program
        return program

    def pack(self, weight: Tensor, dtype: torch.dtype | None = None) -> Panels:
        return Panels.pack(weight, dtype or self.weight_format, self._slabs)

    def embed(self, tokens: Tensor, table: Panels) -> Tensor:
        out = self._program.empty(len(tokens), table.inputs)
        arguments = panels.Embed(tokens, table.data, table.size, table.inputs, out)
        self._program.add(panels.embed, arguments, 1)
        return out

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        out = self._program.empty(len(rows), x.shape[1])
        arguments = rowwise.TakeRows(x, x.stride(0), rows, x.shape[1], out)
        self._program.add(rowwise.take_rows, arguments, _ROWWISE_ROWS)
        return out

    def linear(
        self,
        x: Tensor,
        weight: Panels,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        gate_bias: Tensor | None = None,
    ) -> Tensor:
        product = self._product(x, weight, norm, residual)
        self._program.add(matmul.linear, product, matmul.MAX_ROWS, weight.count, weight.data)
        out: Tensor = product.out
        if gate_bias is not None:
            size = len(gate_bias)
            gates = rowwise.LogGate(out[:, -size:], out.stride(0), gate_bias, size)
            self._program.add(rowwise.log_gate, gates, _ROWWISE_ROWS)
        return out

    def normalize(self, x: Tensor, norm: Norm, size: int) -> Tensor:
        out = self._program.empty(*x.shape)
        arguments = rowwise.Normalize(x, x.stride(0), norm.gain, norm.eps, x.shape[1], size, out)
        self._program.add(rowwise.normalize, arguments, _ROWWISE_ROWS)
        return out

    def activate(self, x: Tensor, function: Activation) -> Tensor:
        out = self._program.empty(*x.shape)
        arguments = activations.Activate(x, x.stride(0), x.shape[1], out)
        self._program.add(activations.activate[function], arguments, _ROWWISE_ROWS)
        return out

    def multiply(
        self,
        a: Tensor,
        b: Tensor,
        function: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        out, inputs = self._program.empty(*a.shape), (a, a.stride(0), b, b.expand_as(a).stride(0))
        arguments = activations.Multiply(*inputs, a.shape[1], _dense(residual), out)
        self._program.add(activations.multiply[function], arguments, _ROWWISE_ROWS)
        return out

    def add_up(self, x: Tensor, parts: int, residual: Tensor | None = None) -> Tensor:
        out = self._program.empty(len(x), size := x.shape[1] // parts)
        arguments = rowwise.AddUp(x, x.stride(0), parts, size, _dense(residual), out)
        self._program.add(rowwise.add_up, arguments, _ROWWISE_ROWS)
        return out

    def convolve(
        self,
        x: Tensor,
        taps: Tensor,
        bias: Tensor,
        states: Tensor,
        batch: Batch,
        function: Activation | None = None,
    ) -> Tensor:
        out, (width, channels) = self._program.empty(*x.shape), taps.shape
        inputs = x, x.stride(0), taps, bias, states, states.stride(0), Sequences.of(batch)
        arguments = convolution.Convolve(*inputs, width, channels, _CHANNEL_BLOCK, out)
        columns = math.ceil(channels / _CHANNEL_BLOCK)
        self._program.add(convolution.convolve[function], arguments, _ROWWISE_ROWS, columns)
        return out

    def discretize(self, x: Tensor | None, step: Tensor, steps: TimeSteps) -> Tensor:
        rows, heads = step.shape
        width, stride = (0, 0) if x is None else (x.shape[1], x.stride(0))
        out = self._program.empty(rows, width + heads)
        # The kernels are compiled on the promise of no infinities.
        settings = steps.bias, steps.rate, steps.min_step, min(steps.max_step, torch.finfo().max)
        inputs = x, stride, step, step.stride(0)
        arguments = rowwise.Discretize(*inputs, *settings, heads, width // heads, out)
        self._program.add(rowwise.discretize, arguments, _ROWWISE_ROWS)
        return out

    def gate(self, y: Tensor, x: Tensor, skip: Tensor, z: Tensor) -> Tensor:
        out, sizes = self._program.empty(*y.shape), (len(skip), y.shape[1] // len(skip))
        arguments = rowwise.Gate(y, x, x.stride(0), skip, z, z.stride(0), *sizes, out)
        self._program.add(rowwise.gate, arguments, _ROWWISE_ROWS)
        return out

    def rotate(
        self, x: Tensor, positions: Tensor, inverse_frequencies: Tensor, head_dim: int
    ) -> Tensor:
        out, sizes = self._program.empty(*x.shape), (len(inverse_frequencies), head_dim, x.shape[1])
        arguments = rotation.Rotate(x, x.stride(0), positions, inverse_frequencies, *sizes, out)
        self._program.add(rotation.rotate, arguments, _ROWWISE_ROWS)
        return out

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, pages: KVPages, batch: Batch
    ) -> Tensor:
        add, empty, located = self._program.add, self._program.empty, Pages.of(pages, batch)
        heads, head_dim = located.heads, located.head_dim
        group, partial_size = q.shape[1] // k.shape[1], attention.partial_size(head_dim)
        queries, out = len(q) * group, empty(*q.shape)
        arguments = attention.Attention(
            q=q,
            q_stride=q.stride(0),
            scale=scale,
            pages=located,
            group=group,
            partials=empty(heads, attention.SPLITS, queries, partial_size),
            queries=queries,
            partial_size=partial_size,
            scaled_q=empty(heads, queries, head_dim),
            out=out,
        )
        add(write_pages, WritePages(k, k.stride(0), v, v.stride(0), located), _ROWWISE_ROWS, heads)
        add(attention.scale_queries, arguments, _ROWWISE_ROWS, heads)
        block_rows = 1 if batch.is_decode else max(attention.MAX_QUERIES // group, 1)
        add(attention.attend, arguments, block_rows, heads * attention.SPLITS)
        add(attention.merge, arguments, _ROWWISE_ROWS, heads)
        return out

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
        _, outer, inner, key_size, value_size = states.shape
        y = self._program.empty(len(q), outer, inner, value_size)
        columns = min(outer * inner, 2 * self.threads) if beta is None else outer * inner
        arguments = recurrence.Recurrence(
            q=_grid(q),
            k=_grid(k),
            v=_grid(v),
            log_gate=_grid(log_gate),
            states=_grid(states),
            y=_grid(y),
            scale=scale,
            sequences=Sequences.of(batch),
            outer_size=outer,
            inner_size=inner,
            key_size=key_size,
            value_size=value_size,
            columns=columns,
        )
        if beta is None:
            self._program.add(recurrence.recurrence, arguments, _RECURRENCE_ROWS, columns)
        elif key_size <= delta_rule.MAX_KEY_SIZE:
            rule = delta_rule.DeltaRule(arguments, _grid(beta))
            self._program.add(
                delta_rule.delta_rule,
                rule,
                ALL_ROWS,
                columns,
                repeats_per_row=1,
                max_repeats=len(batch.slots),
            )
        else:
            raise ValueError(
                f"The delta rule takes keys of up to {delta_rule.MAX_KEY_SIZE} channels."
            )
        return y

    def experts(self, x: Tensor, experts: Experts[Panels], norm: Norm) -> Tensor:
        add, empty = self._program.add, self._program.empty
        (tokens, dim), hidden = x.shape, experts.premix.outputs
        count, active = experts.router.outputs, experts.active
        routing = routed.Routing(
            experts=count,
            active=active,
            softmax_over_all=experts.softmax_over_all,
            chosen=empty(tokens, active, dtype=torch.int64),
            weights=empty(tokens, active),
            places=empty(tokens, active, dtype=torch.int64),
            bounds=empty(count + 1, dtype=torch.int64),
        )

        def grouped_linear(sorted_rows: Tensor, weight: Panels) -> Tensor:
            product = self._product(sorted_rows, weight, rows_per_token=active)
            product = product._replace(bounds=routing.bounds, matrices=count)
            add(
                matmul.linear,
                product,
                ALL_ROWS,
                weight.count,
                repeats_per_row=active,
                max_repeats=count,
            )
            result: Tensor = product.out
            return result

        h = self.normalize(x, norm, dim)
        scores, sorted_h = self.linear(h, experts.router), empty(tokens * active, dim)
        add(routed.route, routed.Route(routing, scores, h, dim, sorted_h), ALL_ROWS)
        z, second_order = grouped_linear(sorted_h, experts.premix), empty(tokens * active, hidden)
        gain, eps = experts.premix_norm.gain, experts.premix_norm.eps
        chebyshev = routed.Chebyshev(routing, gain, eps, hidden, z, second_order)
        add(routed.chebyshev, chebyshev, _ROWWISE_ROWS)
        lifted = grouped_linear(second_order, experts.up)
        add(routed.modulate, routed.Modulate(z, lifted, active * hidden), _ROWWISE_ROWS)
        sorted_y, out = grouped_linear(z, experts.down), empty(tokens, dim)
        combine = routed.Combine(routing, x, x.stride(0), sorted_y, dim, out)
        add(routed.combine, combine, _ROWWISE_ROWS)
        return out

    def sample(self, logits: Tensor, slots: Tensor, draws: Tensor, state: SamplerState) -> Tensor:
        rows, vocab = logits.shape
        # Rows take turns with a few columns' scratch space, which then stays in cache.
        empty, columns = self._program.empty, min(rows, 2 * self.threads)
        tokens, blocks = empty(rows, dtype=torch.int64), sampling.max_blocks(vocab)
        arguments = sampling.Sample(
            logits=logits,
            stride=logits.stride(0),
            vocab=vocab,
            slots=slots,
            draws=draws,
            columns=columns,
            weights=empty(columns, vocab),
            peaks=empty(columns, blocks),
            first_tokens=empty(columns, blocks, dtype=torch.int64),
            tokens=tokens,
            **vars(state),
        )
        self._program.add(
            sampling.sample, arguments, ALL_ROWS, repeats_per_row=1, max_repeats=columns
        )
        return tokens

    def _product(
        self,
        x: Tensor,
        weight: Panels,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        rows_per_token: int = 1,
    ) -> matmul.Product:
        if weight.data.dtype == torch.int8:
            words = weight.size // BLOCK_BYTES * BLOCK_WORDS
            blocks = self._program.empty(len(x), words, dtype=torch.int32)
            gain, eps = (None, 0.0) if norm is None else (norm.gain, norm.eps)
            rounding = matmul.RoundRows(
                x, x.stride(0), gain, eps, x.shape[1], rows_per_token, blocks
            )
            self._program.add(matmul.round_rows, rounding, _ROWWISE_ROWS)
            x = blocks
        elif norm is not None:
            x = self.normalize(x, norm, x.shape[1])
        out = self._program.empty(len(x), weight.outputs)
        matrix = weight.data, weight.size, matmul.slice_size(weight), weight.outputs
        return matmul.Product(x, x.stride(0), *matrix, _dense(residual), out)


def _dense(residual: Tensor | None) -> Tensor | None:
    if residual is not None and not residual.is_contiguous():
        raise TypeError("A residual must be dense.")
    return residual


def _grid(x: Tensor) -> recurrence.Grid:
    return recurrence.Grid(x, *grid_strides(x))

"""`Ops` for a GPU: each op records its launches, for every bucket of the stage being prepared."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from lwt_engine.ops.arena import Arena
from lwt_engine.ops.gpu import attention, convolution, matmul, recurrence, rowwise, sampling
from lwt_engine.ops.gpu import experts as routed
from lwt_engine.ops.gpu.program import EXACT_ROWS, Bucket, Program, RecordedStage
from lwt_engine.ops.gpu.tiles import SMALL, choose_tile
from lwt_engine.ops.interface import (
    Activation,
    Batch,
    Experts,
    Norm,
    SamplerState,
    Stage,
    TimeSteps,
    grid_strides,
)
from lwt_engine.ops.quantization import quantize

_MIN_DOT = 16
_STEP_ELEMENTS = 4096
_SCAN = {"BAND": 16, "VALUES": 32, "CHUNK": 16, "num_warps": 4}
_SCAN_LANES = 8
_ANY_LENGTH = 1 << 30
_SAMPLE_BLOCK = 8192
_ROWWISE_BLOCK = 512
_CONVOLVED_CHANNELS = 64
_CONVOLVED_TOKENS = 32


class Matrix(NamedTuple):
    values: Tensor
    scales: Tensor | None = None
    """Of int8, as `int8.py` makes them."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


class GpuOps:
    _stage: RecordedStage
    _arena: Arena
    """These exist only inside `prepare`."""

    def __init__(
        self, device: torch.device, graphs: bool, weight_format: torch.dtype = torch.float16
    ) -> None:
        self.device, self.weight_format = device, weight_format
        self._graphs = graphs

    def prepare(self, *stages: tuple[Stage, int]) -> Program:
        program, self._arena = Program(self._graphs), Arena(self.device)
        for stage, max_rows in stages:
            self._stage = RecordedStage(max_rows, self._arena, self.device)
            program.stages.append(self._stage)
            stage(max_rows)
        del self._stage, self._arena
        return program

    def pack(self, weight: Tensor, dtype: torch.dtype | None = None) -> Matrix:
        if (dtype := dtype or self.weight_format) == torch.int8:
            return Matrix(*(part.to(self.device).contiguous() for part in quantize(weight)))
        return Matrix(weight.to(self.device, dtype).contiguous())

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return self.embed(rows, Matrix(x))

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        size, stride = table.shape[1], table.values.stride(0)
        out = self._arena.empty(len(tokens), size)
        arguments = *table, tokens, out, self._stage.count, stride, size, next_power_of_2(size)
        for bucket in self._stage.buckets:
            bucket.add(matmul.take_rows, (bucket.rows,), *arguments)
        return out

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        gate_bias: Tensor | None = None,
    ) -> Tensor:
        outputs, inputs = weight.shape
        out = self._arena.empty(len(x), outputs)
        gain, eps = (None, 0.0) if norm is None else (norm.gain, norm.eps)
        first_gate = outputs - (0 if gate_bias is None else len(gate_bias))
        buffers = x, *weight, gain, eps, residual, gate_bias, out, self._stage.count
        sizes = x.stride(0), inputs, outputs, first_gate
        for bucket in self._stage.buckets:
            tile = choose_tile(bucket, weight.values)
            grid = tile.grid(bucket.rows, outputs)
            bucket.add(matmul.linear, grid, *buffers, *sizes, **tile._asdict())
        return out

    def normalize(self, x: Tensor, norm: Norm, size: int) -> Tensor:
        arguments = x, x.stride(0), norm.gain, norm.eps, size
        return self._map_rows(rowwise.normalize, x.shape, *arguments, run=size)

    def activate(self, x: Tensor, function: Activation) -> Tensor:
        return self._map_rows(rowwise.activate, x.shape, x, x.stride(0), function)

    def add_up(self, x: Tensor, parts: int, residual: Tensor | None = None) -> Tensor:
        shape = len(x), x.shape[1] // parts
        return self._map_rows(rowwise.add_up, shape, x, x.stride(0), parts, residual)

    def convolve(
        self, x: Tensor, taps: Tensor, bias: Tensor, states: Tensor, batch: Batch
    ) -> Tensor:
        out, (width, channels) = self._arena.empty(*x.shape), taps.shape
        buffers = x, taps, bias, states, batch.starts, batch.slots, out
        sizes = x.stride(0), states.stride(0), width, channels, next_power_of_2(width - 1)
        tile = 1 if batch.is_decode else _CONVOLVED_TOKENS, _CONVOLVED_CHANNELS
        for bucket in self._stage.buckets:
            grid = cdiv(channels, _CONVOLVED_CHANNELS), min(bucket.rows, len(batch.slots))
            warps = 1 if batch.is_decode else 4
            bucket.add(convolution.convolve, grid, *buffers, *sizes, *tile, num_warps=warps)
        return out

    def discretize(self, x: Tensor, step: Tensor, steps: TimeSteps) -> Tensor:
        heads, inputs = step.shape[1], (x, x.stride(0), step, step.stride(0))
        settings = steps.bias, steps.rate, float(steps.min_step), float(steps.max_step)
        shape = len(x), x.shape[1] + heads
        return self._map_rows(rowwise.discretize, shape, *inputs, *settings, heads)

    def gate(self, y: Tensor, x: Tensor, skip: Tensor, z: Tensor) -> Tensor:
        arguments = y, x, x.stride(0), skip, z, z.stride(0), y.shape[1] // len(skip)
        return self._map_rows(rowwise.gate, y.shape, *arguments)

    def attend(self, q_k_v: Tensor, states: Tensor, batch: Batch) -> Tensor:
        window, heads, size = states.shape[2:]
        out = self._arena.empty(len(q_k_v), heads * size)
        buffers = q_k_v, states, batch.starts, batch.slots, batch.positions, out, size**-0.5
        sizes = states.stride(0), window, heads * size, size, *map(next_power_of_2, (window, size))
        for bucket in self._stage.buckets:
            grid = heads, min(bucket.rows, len(batch.slots))
            bucket.add(attention.attend, grid, *buffers, *sizes)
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
    ) -> Tensor:
        _, outer, inner, key_size, value_size = states.shape
        y = self._arena.empty(len(q), outer, inner, value_size)
        buffers = q, k, v, log_gate, scale, states, batch.starts, batch.slots, y
        keys = next_power_of_2(key_size)
        layout = (*map(grid_strides, (q, k, v, log_gate, states)), inner, key_size, value_size)
        # The chunked form of a gate for each channel is no matrix product, and no faster.
        scans = not batch.is_decode and log_gate.shape[3] == 1
        longest = EXACT_ROWS if scans else _ANY_LENGTH
        for bucket in self._stage.buckets:
            sequences = min(bucket.rows, len(batch.slots))
            # A few sequences fill a GPU only if their states are cut finely.
            elements = _STEP_ELEMENTS // 4 if bucket.is_exact else _STEP_ELEMENTS
            values = min(cdiv(elements, keys), next_power_of_2(value_size))
            grid = cdiv(value_size, values), outer * inner, sequences
            bucket.add(recurrence.step, grid, *buffers, *layout, keys, values, longest)
            if bucket.rows > longest:
                grid = cdiv(value_size, _SCAN["VALUES"]), outer * inner, min(sequences, _SCAN_LANES)
                arguments = *buffers, sequences, *layout
                bucket.add(recurrence.scan, grid, *arguments, LONGER_THAN=longest, **_SCAN)
        return y

    def experts(self, x: Tensor, experts: Experts[Matrix], norm: Norm) -> Tensor:
        dim, (count, hidden, _), active = x.shape[1], experts.premix.shape, experts.active
        empty, capacity, pairs = self._arena.empty, len(x), len(x) * active
        chosen, shares = empty(pairs, dtype=torch.int32), empty(pairs)
        mixed, lifted = empty(pairs, hidden), empty(pairs, hidden)
        outputs, out = empty(pairs, dim), empty(*x.shape)
        # The lengths are zero between steps, so no other call may borrow them.
        lengths = torch.zeros(count, dtype=torch.int32, device=self.device)
        queues = empty(count, capacity, dtype=torch.int32), lengths
        normed, router_block = (norm.gain, norm.eps), next_power_of_2(count)
        choice = count, active, experts.softmax_over_all
        up = mixed, *experts.up, experts.premix_norm.gain, experts.premix_norm.eps
        up_arguments = *up, chosen, shares, *queues, lifted, hidden

        def by_row(bucket: Bucket) -> None:
            def add(kernel: Any, rows: int, weight: Matrix, *arguments: Any) -> None:
                tile = choose_tile(bucket, weight.values)
                bucket.add(kernel, tile.grid(rows, weight.shape[1]), *arguments, **tile._asdict())

            premix = x, experts.router.values, *experts.premix, *normed, chosen, shares, mixed
            sizes = dim, hidden, *choice, router_block
            add(routed.premix, bucket.rows * active, experts.premix, *premix, *sizes)
            add(routed.up, bucket.rows * active, experts.up, *up_arguments, capacity)
            down = x, lifted, *experts.down, chosen, out, dim, hidden, active
            add(routed.down_and_add, bucket.rows, experts.down, *down)

        def by_expert(bucket: Bucket) -> None:
            def add(kernel: Any, weight: Matrix, *arguments: Any) -> None:
                tile = choose_tile(bucket, weight.values, active)
                grid = *tile.grid(bucket.rows, weight.shape[1]), count
                bucket.add(kernel, grid, *arguments, capacity, **tile._asdict())

            route = x, experts.router.values, *normed, shares, *queues, self._stage.count, capacity
            sizes = dim, *choice, SMALL.ROWS, max(router_block, _MIN_DOT), SMALL.DEPTH
            bucket.add(
                routed.route,
                (cdiv(bucket.rows, SMALL.ROWS),),
                *route,
                *sizes,
                num_warps=SMALL.num_warps,
            )
            premix = x, *experts.premix, *normed, *queues, mixed, active, dim, hidden
            add(routed.queued_linear, experts.premix, *premix)
            add(routed.up, experts.up, *up_arguments)
            down = lifted, *experts.down, None, 0.0, *queues, outputs, 1, hidden, dim
            add(routed.queued_linear, experts.down, *down)
            add_pairs = x, outputs, lengths, out, self._stage.count, dim, count, active
            bucket.add(
                routed.add_pairs, (bucket.rows,), *add_pairs, next_power_of_2(max(dim, count))
            )

        for bucket in self._stage.buckets:
            (by_row if bucket.is_exact else by_expert)(bucket)
        return out

    def sample(self, logits: Tensor, slots: Tensor, draws: Tensor, state: SamplerState) -> Tensor:
        rows, vocab = logits.shape
        scratch, tokens = self._arena.empty(rows, vocab), self._arena.empty(rows, dtype=torch.int64)
        buffers = logits, slots, draws, scratch, tokens, self._stage.count, *vars(state).values()
        block = min(next_power_of_2(vocab), _SAMPLE_BLOCK)
        sizes = logits.stride(0), vocab, block, next_power_of_2(cdiv(vocab, block))
        for bucket in self._stage.buckets:
            bucket.add(sampling.sample, (bucket.rows,), *buffers, *sizes, num_warps=16)
        return tokens

    def _map_rows(
        self, kernel: Any, shape: tuple[int, ...], *arguments: Any, run: int = _ROWWISE_BLOCK
    ) -> Tensor:
        """A program writes `run` channels of one row."""
        out, width = self._arena.empty(*shape), shape[1]
        common = out, self._stage.count, width, next_power_of_2(min(run, width))
        for bucket in self._stage.buckets:
            bucket.add(kernel, (bucket.rows, cdiv(width, run)), *common, *arguments)
        return out

"""`Ops` for a GPU: each op records its launches, for every bucket of the stage being prepared.

A kernel's module holds the `record_*` function that chooses its grid and names its arguments.
"""

import torch
from torch import Tensor

from lwt_engine.ops.arena import Arena
from lwt_engine.ops.gpu.attention import record_attention
from lwt_engine.ops.gpu.convolution import record_convolve
from lwt_engine.ops.gpu.embedding import record_take_rows
from lwt_engine.ops.gpu.experts import record_experts
from lwt_engine.ops.gpu.linear import record_linear
from lwt_engine.ops.gpu.matmul import Matrix
from lwt_engine.ops.gpu.program import Program, RecordedStage
from lwt_engine.ops.gpu.recurrence import record_recurrence
from lwt_engine.ops.gpu.rope import record_rotate
from lwt_engine.ops.gpu.rowwise import (
    record_activate,
    record_add_up,
    record_multiply,
    record_normalize,
)
from lwt_engine.ops.gpu.sampling import record_sample
from lwt_engine.ops.gpu.state_space import record_discretize, record_gate
from lwt_engine.ops.interface import (
    Activation,
    Batch,
    Experts,
    KVPages,
    Norm,
    SamplerState,
    Stage,
    TimeSteps,
)
from lwt_engine.ops.quantization import quantize


class GpuOps:
    _stage: RecordedStage
    """It exists only inside `prepare`."""

    def __init__(
        self, device: torch.device, graphs: bool, weight_format: torch.dtype = torch.float16
    ) -> None:
        self.device, self.weight_format = device, weight_format
        self._graphs = graphs

    def prepare(self, *stages: tuple[Stage, int]) -> Program:
        program, arena = Program(self._graphs), Arena(self.device)
        for stage, max_rows in stages:
            self._stage = RecordedStage(max_rows, arena, self.device)
            program.stages.append(self._stage)
            stage(max_rows)
        del self._stage
        return program

    def pack(self, weight: Tensor, dtype: torch.dtype | None = None) -> Matrix:
        if (dtype := dtype or self.weight_format) == torch.int8:
            return Matrix(*(part.to(self.device).contiguous() for part in quantize(weight)))
        return Matrix(weight.to(self.device, dtype).contiguous())

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return record_take_rows(self._stage, Matrix(x), rows)

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        return record_take_rows(self._stage, table, tokens)

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        gate_bias: Tensor | None = None,
    ) -> Tensor:
        return record_linear(self._stage, x, weight, norm, residual, gate_bias)

    def normalize(self, x: Tensor, norm: Norm, size: int) -> Tensor:
        return record_normalize(self._stage, x, norm, size)

    def activate(self, x: Tensor, function: Activation) -> Tensor:
        return record_activate(self._stage, x, function)

    def multiply(
        self,
        a: Tensor,
        b: Tensor,
        function: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        return record_multiply(self._stage, a, b, function, residual)

    def add_up(self, x: Tensor, parts: int, residual: Tensor | None = None) -> Tensor:
        return record_add_up(self._stage, x, parts, residual)

    def convolve(
        self,
        x: Tensor,
        taps: Tensor,
        bias: Tensor,
        states: Tensor,
        batch: Batch,
        function: Activation | None = None,
    ) -> Tensor:
        return record_convolve(self._stage, x, taps, bias, states, batch, function)

    def discretize(self, x: Tensor | None, step: Tensor, steps: TimeSteps) -> Tensor:
        return record_discretize(self._stage, x, step, steps)

    def gate(self, y: Tensor, x: Tensor, skip: Tensor, z: Tensor) -> Tensor:
        return record_gate(self._stage, y, x, skip, z)

    def rotate(
        self, x: Tensor, positions: Tensor, inverse_frequencies: Tensor, head_dim: int
    ) -> Tensor:
        return record_rotate(self._stage, x, positions, inverse_frequencies, head_dim)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, pages: KVPages, batch: Batch
    ) -> Tensor:
        return record_attention(self._stage, q, k, v, scale, pages, batch)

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
        return record_recurrence(self._stage, q, k, v, log_gate, scale, states, batch, beta)

    def experts(self, x: Tensor, experts: Experts[Matrix], norm: Norm) -> Tensor:
        return record_experts(self._stage, x, experts, norm)

    def sample(self, logits: Tensor, slots: Tensor, draws: Tensor, state: SamplerState) -> Tensor:
        return record_sample(self._stage, logits, slots, draws, state)

"""Routed Chebyshev experts, with no host sync.

A pair is one token with one of its experts, numbered `row * ACTIVE + rank`. A few rows take
three launches: `premix` routes for itself, and `down_and_add` sums a token's pairs. More rows
take five: `route` queues the pairs by expert, so that a tile shares its weights, and `add_pairs`
sums them. A pair's place in its queue varies from run to run, but its result does not.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from lwt_engine.ops.gpu import expert_kernels as kernels
from lwt_engine.ops.gpu.matmul import MIN_DOT, Matrix
from lwt_engine.ops.gpu.program import Bucket, RecordedStage
from lwt_engine.ops.gpu.tiles import SMALL, Tile, choose_tile
from lwt_engine.ops.interface import Experts, Norm


def record_experts(stage: RecordedStage, x: Tensor, experts: Experts[Matrix], norm: Norm) -> Tensor:
    (max_rows, dim), (num_experts, hidden, _) = x.shape, experts.premix.shape
    empty, pairs = stage.arena.empty, max_rows * experts.active
    call = _ExpertsCall(
        x=x,
        experts=experts,
        norm=norm,
        row_count=stage.count,
        max_rows=max_rows,
        dim=dim,
        hidden=hidden,
        num_experts=num_experts,
        chosen=empty(pairs, dtype=torch.int32),
        shares=empty(pairs),
        mixed=empty(pairs, hidden),
        lifted=empty(pairs, hidden),
        outputs=empty(pairs, dim),
        out=empty(max_rows, dim),
        queues=empty(num_experts, max_rows, dtype=torch.int32),
        # The lengths are zero between steps, so no other call may borrow them.
        lengths=torch.zeros(num_experts, dtype=torch.int32, device=x.device),
    )
    for bucket in stage.buckets:
        if bucket.is_exact:
            call.record_by_row(bucket)
        else:
            call.record_by_expert(bucket)
    return call.out


class _ExpertsCall(NamedTuple):
    """One call's inputs and sizes, and the buffers that its launches pass results through."""

    x: Tensor
    experts: Experts[Matrix]
    norm: Norm
    row_count: Tensor
    max_rows: int
    dim: int
    hidden: int
    num_experts: int
    chosen: Tensor
    shares: Tensor
    mixed: Tensor
    lifted: Tensor
    outputs: Tensor
    out: Tensor
    queues: Tensor
    lengths: Tensor

    def record_by_row(self, bucket: Bucket) -> None:
        experts, pairs = self.experts, bucket.rows * self.experts.active
        tile = choose_tile(bucket, experts.premix.values)
        bucket.add(
            kernels.premix,
            tile.grid(pairs, self.hidden),
            x=self.x,
            router=experts.router.values,
            weight=experts.premix.values,
            scales=experts.premix.scales,
            gain=self.norm.gain,
            eps=self.norm.eps,
            chosen=self.chosen,
            shares=self.shares,
            mixed=self.mixed,
            DIM=self.dim,
            HIDDEN=self.hidden,
            EXPERTS=self.num_experts,
            ACTIVE=experts.active,
            OVER_ALL=experts.softmax_over_all,
            BLOCK=next_power_of_2(self.num_experts),
            **tile._asdict(),
        )
        tile = choose_tile(bucket, experts.up.values)
        self._record_up(bucket, tile, tile.grid(pairs, self.hidden))
        tile = choose_tile(bucket, experts.down.values)
        bucket.add(
            kernels.down_and_add,
            tile.grid(bucket.rows, self.dim),
            x=self.x,
            lifted=self.lifted,
            weight=experts.down.values,
            scales=experts.down.scales,
            chosen=self.chosen,
            out=self.out,
            DIM=self.dim,
            HIDDEN=self.hidden,
            ACTIVE=experts.active,
            **tile._asdict(),
        )

    def record_by_expert(self, bucket: Bucket) -> None:
        experts = self.experts
        bucket.add(
            kernels.route,
            (cdiv(bucket.rows, SMALL.ROWS),),
            x=self.x,
            router=experts.router.values,
            gain=self.norm.gain,
            eps=self.norm.eps,
            shares=self.shares,
            queues=self.queues,
            lengths=self.lengths,
            count=self.row_count,
            capacity=self.max_rows,
            DIM=self.dim,
            EXPERTS=self.num_experts,
            ACTIVE=experts.active,
            OVER_ALL=experts.softmax_over_all,
            ROWS=SMALL.ROWS,
            BLOCK=max(next_power_of_2(self.num_experts), MIN_DOT),
            DEPTH=SMALL.DEPTH,
            num_warps=SMALL.num_warps,
        )
        self._record_queued_linear(
            bucket, self.x, experts.premix, self.norm, self.mixed, pairs_per_row=experts.active
        )
        self._record_up(bucket, *self._tile_and_grid(bucket, experts.up))
        self._record_queued_linear(
            bucket, self.lifted, experts.down, norm=None, out=self.outputs, pairs_per_row=1
        )
        bucket.add(
            kernels.add_pairs,
            (bucket.rows,),
            x=self.x,
            outputs=self.outputs,
            lengths=self.lengths,
            out=self.out,
            count=self.row_count,
            DIM=self.dim,
            EXPERTS=self.num_experts,
            ACTIVE=experts.active,
            BLOCK=next_power_of_2(max(self.dim, self.num_experts)),
        )

    def _tile_and_grid(self, bucket: Bucket, weight: Matrix) -> tuple[Tile, tuple[int, ...]]:
        """Of a product of queued pairs. Every row may be in any one expert's queue."""
        tile = choose_tile(bucket, weight.values, self.experts.active)
        return tile, (*tile.grid(bucket.rows, weight.shape[1]), self.num_experts)

    def _record_queued_linear(
        self,
        bucket: Bucket,
        x: Tensor,
        weight: Matrix,
        norm: Norm | None,
        out: Tensor,
        pairs_per_row: int,
    ) -> None:
        tile, grid = self._tile_and_grid(bucket, weight)
        _, outputs, inputs = weight.shape
        bucket.add(
            kernels.queued_linear,
            grid,
            x=x,
            weight=weight.values,
            scales=weight.scales,
            gain=None if norm is None else norm.gain,
            eps=0.0 if norm is None else norm.eps,
            queues=self.queues,
            lengths=self.lengths,
            out=out,
            PAIRS_PER_ROW=pairs_per_row,
            INPUTS=inputs,
            OUTPUTS=outputs,
            capacity=self.max_rows,
            **tile._asdict(),
        )

    def _record_up(self, bucket: Bucket, tile: Tile, grid: tuple[int, ...]) -> None:
        bucket.add(
            kernels.up,
            grid,
            mixed=self.mixed,
            weight=self.experts.up.values,
            scales=self.experts.up.scales,
            gains=self.experts.premix_norm.gain,
            eps=self.experts.premix_norm.eps,
            chosen=self.chosen,
            shares=self.shares,
            queues=self.queues,
            lengths=self.lengths,
            lifted=self.lifted,
            HIDDEN=self.hidden,
            capacity=self.max_rows,
            **tile._asdict(),
        )

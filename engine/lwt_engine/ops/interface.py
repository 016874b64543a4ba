"""What a back end provides. `reference.py` defines what each op computes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Literal, Protocol, TypeVar

import torch
from torch import Tensor

CPU = torch.device("cpu")

NOT_FINITE = -1
"""What `Ops.sample` chooses from logits that hold NaN or infinity."""

Matrix = TypeVar("Matrix")
"""A weight matrix, or a stack of them, in a back end's own layout."""

Activation = Literal["silu", "elu+1", "relu", "relu2", "sigmoid"]

Stage = Callable[[int], None]
"""Calls ops on the given number of leading rows of buffers that never move."""


@dataclass(frozen=True)
class Norm:
    """RMSNorm."""

    gain: Tensor
    eps: float


@dataclass(frozen=True)
class Experts(Generic[Matrix]):
    """Routed Chebyshev experts. All but the router are stacked along the first axis."""

    router: Matrix
    premix: Matrix
    premix_norm: Norm
    up: Matrix
    down: Matrix
    active: int
    softmax_over_all: bool = False
    """Or else over the chosen, whose weights then sum to 1."""


@dataclass(frozen=True)
class TimeSteps:
    """Each head's `step = clamp(softplus(x + bias), min_step, max_step)`, and its rate of decay."""

    bias: Tensor
    rate: Tensor
    min_step: float
    max_step: float


@dataclass(frozen=True)
class Batch:
    """Sequence `i` owns rows `starts[i]:starts[i + 1]` and the state in `slots[i]`.

    Trailing sequences may be empty, so the buffers keep one size from step to step.
    """

    starts: Tensor
    slots: Tensor
    is_decode: bool = False
    """A promise that no sequence has more than one row."""
    positions: Tensor | None = None
    """For each row, how many tokens its state has read before it."""
    page_table: Tensor | None = None
    """[slots, max pages], int32: the pages that hold each slot's keys and values, in order."""


@dataclass(frozen=True)
class KVPages:
    """One attention layer's part of every page, in float16 or float32.

    A page holds a power of two of tokens, at least 16. Only the first axis is strided. Places
    that a sequence has not written hold anything, NaN and other owners' keys included.
    """

    keys: Tensor
    """[pages, heads, head_dim, page_size]: tokens come last, so that scores vectorize over them."""
    values: Tensor
    """[pages, heads, page_size, head_dim]"""


def grid_strides(x: Tensor) -> tuple[int, ...]:
    """The first four strides of an input of `Ops.recurrence`, with 0 where it is shared."""
    return tuple(x.stride(axis) if x.shape[axis] > 1 else 0 for axis in range(4))


@dataclass(frozen=True)
class SamplerState:
    """Sampling settings and history, one row for each slot."""

    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    repetition_penalty: Tensor
    presence_penalty: Tensor
    frequency_penalty: Tensor
    bias: Tensor
    """[slots, vocab], added to the logits."""
    allowed: Tensor
    """[slots, vocab], the token mask. Each row must allow a token."""
    counts: Tensor
    """[slots, vocab], how often each token has been drawn."""


class Ops(Protocol[Matrix]):
    """Activations are float32 with one row a token; indices are int64.

    A back end may only record a call and run it later, so callers may take views of a
    result but must leave all arithmetic to the ops. A residual, and the input of `experts`, must
    be dense.
    """

    device: torch.device
    weight_format: torch.dtype
    """Of the matrices whose model leaves it open. With int8, see `quantization.py`; a back end
    may then also round a product's input to 8 bits, in the same blocks."""

    def pack(self, weight: Tensor, dtype: torch.dtype | None = None) -> Matrix:
        """Take over a weight of shape [..., outputs, inputs], in the back end's type or this."""

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor: ...

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor: ...

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        gate_bias: Tensor | None = None,
    ) -> Tensor:
        """`y = residual + weight · norm(x)`.

        The last `len(gate_bias)` outputs are log gates: `log sigmoid(y + gate_bias)`.
        """

    def normalize(self, x: Tensor, norm: Norm, size: int) -> Tensor:
        """Each run of `size` channels on its own. The gain spans the row."""

    def activate(self, x: Tensor, function: Activation) -> Tensor: ...

    def multiply(
        self,
        a: Tensor,
        b: Tensor,
        function: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """`residual + a · function(b)`, where `b` has `a`'s shape or is one row for all tokens."""

    def add_up(self, x: Tensor, parts: int, residual: Tensor | None = None) -> Tensor:
        """`residual` plus the sum of the equal parts that each row is cut into."""

    def convolve(
        self,
        x: Tensor,
        taps: Tensor,
        bias: Tensor,
        states: Tensor,
        batch: Batch,
        function: Activation | None = None,
    ) -> Tensor:
        """`function` of a causal convolution of each channel. `taps` is [width, channels], oldest
        first.

        `states` is [slots, width - 1, channels], and is left with each sequence's last inputs.
        """

    def discretize(self, x: Tensor | None, step: Tensor, steps: TimeSteps) -> Tensor:
        """Each head's part of `x`, if any, times its step; then the log gates, `-rate · step`."""

    def gate(self, y: Tensor, x: Tensor, skip: Tensor, z: Tensor) -> Tensor:
        """`(y + skip · x) · SiLU(z)`, where `skip` has a number for each head. `y` is dense."""

    def rotate(
        self, x: Tensor, positions: Tensor, inverse_frequencies: Tensor, head_dim: int
    ) -> Tensor:
        """RoPE. With n frequencies, each head's channels i and i + n turn by the float32 angle
        `position · inverse_frequencies[i]`, and those from 2n on stay.

        `positions` may have more rows than `x`.
        """

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, pages: KVPages, batch: Batch
    ) -> Tensor:
        """Write `k` and `v` to the pages at their rows' positions, then attend causally.

        Rows are [heads · head_dim], and consecutive query heads share a key head. Keys and values
        are read back from the pages, so results do not depend on how a text is cut into steps.
        In float16 they saturate at its largest number.
        """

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
        """For each token, `S = exp(log_gate) · S + kᵀv` in place, then `y = scale · q · S`.

        `states` is [slots, A, B, K, V]: each slot holds an A by B grid of states. `q`, `k` and
        `log_gate` broadcast to [tokens, A, B, K], and `v` to [tokens, A, B, V], so an axis of
        size 1 is shared by that group of states or, in the gate, by all key channels.
        Returns `y` unmerged, as [tokens, A, B, V].

        With `beta` [tokens, A, B, 1] the update is the delta rule: after the decay,
        `S += kᵀ · beta · (v - k · S)`.
        """

    def experts(self, x: Tensor, experts: Experts[Matrix], norm: Norm) -> Tensor:
        """`x` plus the softmax-weighted outputs of the experts chosen for `norm(x)`."""

    def sample(self, logits: Tensor, slots: Tensor, draws: Tensor, state: SamplerState) -> Tensor:
        """Choose a token for each row with its uniform draw in [0, 1), and count it.

        A negative draw marks a row that wants no token; its result is 0 and is not counted.
        Nor is `NOT_FINITE`.
        """

    def prepare(self, *stages: tuple[Stage, int]) -> Callable[..., None]:
        """Turn stages, each with its most rows, into one call that takes their row counts."""

"""The shapes that each role may have, and the ways that a stored tensor can hold one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, product
from operator import mul
from typing import NamedTuple

from lwt_server.importing.names import Group


class Stack(NamedTuple):
    """The shape of one layer's tensors of a role, as a stack of matrices."""

    parts: int
    """Experts, banks, or q, k and v."""
    outputs: int
    inputs: int
    """A vector has one."""


# Orders of a stack's three axes in memory. The last two lay the parts side by side.
_ORDERS = (0, 1, 2), (0, 2, 1), (1, 0, 2), (2, 0, 1)


class Form(NamedTuple):
    """One way to read a stored tensor: as this stack, with its axes in this order in memory."""

    stack: Stack
    order: tuple[int, int, int]

    @property
    def storage(self) -> str:
        return "out_in" if self.order.index(1) < self.order.index(2) else "in_out"


@dataclass(frozen=True)
class Sizes:
    vocab: int
    dim: int
    heads: int
    head_dim: int
    banks: int
    experts: int
    expert_dim: int

    def stacks(self, role: str) -> list[Stack]:
        dim, banks, channels = self.dim, self.banks, self.heads * self.head_dim
        experts, hidden, gates = self.experts, self.expert_dim, (1, self.heads, channels)
        match role:
            case "embed" | "lm_head":
                return [Stack(parts=1, outputs=self.vocab, inputs=dim)]
            case "final_norm" | "mix_norm" | "moe_norm":
                return [Stack(parts=1, outputs=dim, inputs=1)]
            case "q" | "k" | "v":
                return [Stack(parts=1, outputs=channels, inputs=dim)]
            case "qkv":
                return [Stack(parts=3, outputs=channels, inputs=dim)]
            case "gate":
                return [Stack(parts=banks, outputs=count, inputs=dim) for count in gates]
            case "gate_bias":
                return [Stack(parts=banks, outputs=count, inputs=1) for count in gates]
            case "head_norm":
                return [
                    Stack(parts=parts, outputs=size, inputs=1)
                    for parts, size in product((1, banks), (channels, self.head_dim))
                ]
            case "out":
                return [Stack(parts=parts, outputs=dim, inputs=channels) for parts in (1, banks)]
            case "router":
                return [Stack(parts=experts, outputs=1, inputs=dim)]
            case "premix":
                return [Stack(parts=experts, outputs=hidden, inputs=dim)]
            case "premix_norm":
                return [Stack(parts=parts, outputs=hidden, inputs=1) for parts in (experts, 1)]
            case "up":
                return [Stack(parts=experts, outputs=hidden, inputs=hidden)]
            case "down":
                return [Stack(parts=experts, outputs=dim, inputs=hidden)]
        raise KeyError(role)

    def forms(self, role: str, group: Group) -> list[Form]:
        """Empty if it cannot have the role, and two if its shape leaves the storage open."""
        for stack in self.stacks(role):
            if group.size != math.prod(stack):
                continue
            if forms := _forms(stack, group):
                return forms
            has_row_per_head = group.parts == 1 and group.shape[1:] == (self.head_dim,)
            if has_row_per_head and role in ("head_norm", "gate_bias"):
                return [Form(stack, _ORDERS[0])]
        return []


def possible_sizes(groups: list[Group], head_dim: int, banks: int) -> Iterator[Sizes]:
    """Every set of sizes that the shapes suggest. What they do not suggest is 0."""
    tables = [group for group in groups if not group.in_layers and len(group.shape) == 2]
    embedding = max(tables, key=lambda group: group.size).shape if tables else (0, 0)
    counts = sorted({group.size for group in groups if group.in_layers and group.size})
    for dim, vocab in sorted(embedding), sorted(embedding, reverse=True):
        rows = [count // dim for count in counts if dim and count % dim == 0]
        heads = {n // size for n in rows for size in (head_dim, 3 * head_dim) if n % size == 0}
        # premix has E·X rows and up has E·X·X numbers.
        experts = {
            (n * n // up, up // n)
            for n, up in product(rows, counts)
            if up % n == 0 and n * n % up == 0
        }
        for count, mixture in product(sorted(heads) or [0], sorted(experts) or [(0, 0)]):
            yield Sizes(vocab, dim, count, head_dim, banks, *mixture)


def _forms(stack: Stack, group: Group) -> list[Form]:
    if not group.size or group.parts not in (1, stack.parts):
        return []
    cuts = set(accumulate(group.shape[:-1], mul))
    exact: dict[tuple[int, ...], Form] = {}
    reshaped: dict[tuple[int, ...], Form] = {}
    for order in _ORDERS if group.parts == 1 else _ORDERS[:2]:
        first, second, _ = (stack[axis] for axis in order)
        # Orders that differ only in axes of size 1 are the same.
        axes = tuple(axis for axis in order if stack[axis] > 1)
        if group.shape == tuple(stack[axis] for axis in axes):
            exact.setdefault(axes, Form(stack, order))
        elif (first * second in cuts or cuts <= {first}) if order[0] == 0 else cuts == {first}:
            reshaped.setdefault(axes, Form(stack, order))
    return list((exact or reshaped).values())

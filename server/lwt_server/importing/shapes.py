"""The shapes that each role may have, and the ways that a stored tensor can hold one."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, product
from operator import mul
from typing import NamedTuple

from lwt_server.importing.names import Group

Stack = tuple[int, int, int]
"""Parts (experts, banks, or q, k and v), outputs, inputs. A vector has one input."""

# Orders of those three axes in memory. The last two lay the parts side by side.
_ORDERS = (0, 1, 2), (0, 2, 1), (1, 0, 2), (2, 0, 1)


class Form(NamedTuple):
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
        table: dict[str, list[Stack]] = {
            "embed lm_head": [(1, self.vocab, dim)],
            "final_norm mix_norm moe_norm": [(1, dim, 1)],
            "q k v": [(1, channels, dim)],
            "qkv": [(3, channels, dim)],
            "gate": [(banks, count, dim) for count in gates],
            "gate_bias": [(banks, count, 1) for count in gates],
            "head_norm": [(n, size, 1) for n in (1, banks) for size in (channels, self.head_dim)],
            "out": [(1, dim, channels), (banks, dim, channels)],
            "router": [(experts, 1, dim)],
            "premix": [(experts, hidden, dim)],
            "premix_norm": [(experts, hidden, 1), (1, hidden, 1)],
            "up": [(experts, hidden, hidden)],
            "down": [(experts, dim, hidden)],
        }
        return next(stacks for roles, stacks in table.items() if role in roles.split())

    def forms(self, role: str, group: Group) -> list[Form]:
        """None if it cannot have the role, and two if its shape leaves the storage open."""
        for stack in self.stacks(role):
            if group.size != stack[0] * stack[1] * stack[2]:
                continue
            if forms := _forms(stack, group):
                return forms
            has_a_row_a_head = group.parts == 1 and group.shape[1:] == (self.head_dim,)
            if has_a_row_a_head and role in ("head_norm", "gate_bias"):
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
    if not group.size or group.parts not in (1, stack[0]):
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

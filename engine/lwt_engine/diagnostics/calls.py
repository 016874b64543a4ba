"""Calls one op on any back end, with arguments that are given on the CPU."""

from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lwt_engine.ops.interface import Ops


@dataclass(frozen=True)
class Weight:
    """A matrix for the back end to pack."""

    values: Tensor
    dtype: torch.dtype | None = None


@dataclass(frozen=True)
class Rows:
    """A buffer with a row for each token. It may have more than are used."""

    values: Tensor


def call_op(ops: Ops[Any], name: str, rows: int, *arguments: Any) -> tuple[Tensor, list[Any]]:
    """Return the result, and the back end's copies of the arguments as the op left them."""
    copies, results = [_copy_to(ops, argument) for argument in arguments], []

    def stage(count: int) -> None:
        cut = (copy.values[:count] if isinstance(copy, Rows) else copy for copy in copies)
        results.append(getattr(ops, name)(*cut))

    max_rows = next(len(copy.values) for copy in copies if isinstance(copy, Rows))
    program = ops.prepare((stage, max_rows))
    program(rows)
    return results[-1][:rows].cpu(), copies


def _copy_to(ops: Ops[Any], argument: Any) -> Any:
    if isinstance(argument, Weight):
        return ops.pack(argument.values, argument.dtype)
    if isinstance(argument, Tensor):
        # The whole storage, to keep the strides.
        whole = argument.new_empty(0).set_(argument.untyped_storage()).to(ops.device, copy=True)
        return whole.as_strided(argument.shape, argument.stride(), argument.storage_offset())
    if is_dataclass(argument) and not isinstance(argument, type):
        return replace(argument, **{k: _copy_to(ops, v) for k, v in vars(argument).items()})
    return argument

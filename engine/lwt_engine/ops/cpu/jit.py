"""How kernels are declared, compiled, cached and handed their arguments."""

import hashlib
import os
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, get_type_hints

import numba
import torch
from numba import types
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

# A tensor where a call is recorded, and a bare pointer inside the kernel.
Floats = Annotated[Any, torch.float32, types.float32]
Halves = Annotated[Any, torch.float16, types.uint16]
Indices = Annotated[Any, torch.int64, types.int64]
Counts = Annotated[Any, torch.int32, types.int32]
Flags = Annotated[Any, torch.bool, types.uint8]

_OPTIONS = {"fastmath": True, "error_model": "numpy"}


def _cache_folder() -> Path:
    """Named by all our sources: Numba notices edits to a kernel's file, not to its imports."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    root = os.environ.get("NUMBA_CACHE_DIR") or Path("~/.cache/lwt/kernels").expanduser()
    return Path(root, hashlib.sha256(sources).hexdigest()[:16])


numba.config.CACHE_DIR = str(_cache_folder())


def inline(function: Function) -> Function:
    """A helper that is compiled into the kernels that call it."""
    return cast(Function, register_jitable(forceinline=True, **_OPTIONS)(function))


@dataclass(frozen=True)
class Kernel:
    compiled: Any

    @property
    def address(self) -> int:
        return int(self.compiled.address)


def kernel(arguments: type) -> Callable[[Callable[[Any, int, int, int], None]], Kernel]:
    """Compile `function(pointer to arguments, start, stop, column)`.

    One call does one cell of a grid: rows `start:stop` of one column, where each kernel says
    what its columns are. Cells run in any order, on any thread, and check no bounds.
    """
    signature = types.void(types.CPointer(_numba_type(arguments)), *[types.int64] * 3)
    return lambda function: Kernel(numba.cfunc(signature, cache=True, **_OPTIONS)(function))


def as_struct(value: Any, hint: Any) -> bytes:
    """Lay a value out as `_numba_type(hint)`, in which every field takes eight bytes."""
    if hint in (int, float):
        return struct.pack("q" if hint is int else "d", value)
    if isinstance(value, tuple):
        fields = zip(value, _field_hints(hint), strict=True)
        return b"".join(as_struct(field, field_hint) for field, field_hint in fields)
    if value is None:
        return struct.pack("P", 0)
    dtype, _ = hint.__metadata__
    if value.dtype != dtype or (value.shape[-1] > 1 and value.stride(-1) != 1):
        raise TypeError(f"A kernel needs {dtype} with a dense last axis.")
    return struct.pack("P", value.data_ptr())


def _numba_type(hint: Any) -> Any:
    if hint in (int, float):
        return types.int64 if hint is int else types.float64
    if hasattr(hint, "__metadata__"):
        return types.CPointer(hint.__metadata__[1])
    return types.NamedTuple([_numba_type(field) for field in _field_hints(hint)], hint)


def _field_hints(named_tuple: type) -> list[Any]:
    return list(get_type_hints(named_tuple, include_extras=True).values())

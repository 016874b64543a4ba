"""How kernels are declared, compiled, cached and handed their arguments."""

import hashlib
import os
import struct
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar, cast, get_type_hints

import numba
import torch
from numba import types
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])
KernelFunction = Callable[[Any, int, int, int], None]

_ELEMENTS = {
    torch.float32: types.float32,
    torch.float16: types.uint16,
    torch.int8: types.int8,
    torch.int64: types.int64,
    torch.int32: types.int32,
    torch.bool: types.uint8,
}

# A tensor where a call is recorded, and a bare pointer inside the kernel. Where several types
# are listed, the kernel is compiled for each that it meets.
Floats = Annotated[Any, torch.float32]
Weights = Annotated[Any, torch.float16, torch.float32, torch.int8]
Indices = Annotated[Any, torch.int64]
Counts = Annotated[Any, torch.int32]
Flags = Annotated[Any, torch.bool]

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


def subroutine(function: Function) -> Function:
    """A helper that is too large to compile again for each call of it."""
    return cast(Function, register_jitable(**_OPTIONS)(function))


class Kernel:
    """A `function(pointer to arguments, start, stop, column)`, compiled when it is first needed.

    One call does one cell of a grid: rows `start:stop` of one column, where each kernel says
    what its columns are. Cells run in any order, on any thread, and check no bounds.
    """

    compiled: ClassVar[dict[tuple["Kernel", Any], Any]] = {}
    """For each kernel and type of arguments. Programs rely on these staying alive."""

    def __init__(self, function: KernelFunction, cache: bool = True) -> None:
        self._function, self._options = function, _OPTIONS | {"cache": cache}

    def bind(self, arguments: tuple[Any, ...]) -> tuple[int, bytes]:
        """The address to call, and the named tuple as a struct."""
        kind, packed = _lay_out(arguments, type(arguments))
        if (self, kind) not in self.compiled:
            signature = types.void(types.CPointer(kind), *[types.int64] * 3)
            self.compiled[self, kind] = numba.cfunc(signature, **self._options)(self._function)
        return int(self.compiled[self, kind].address), packed


def _lay_out(value: Any, hint: Any) -> tuple[Any, bytes]:
    """Its type in Numba, and its bytes. Every field takes eight."""
    if hint is int:
        return types.int64, struct.pack("q", value)
    if hint is float:
        return types.float64, struct.pack("d", value)
    if isinstance(value, tuple):
        kinds, fields = zip(*map(_lay_out, value, _field_hints(type(value))), strict=True)
        return types.NamedTuple(kinds, type(value)), b"".join(fields)
    allowed = hint.__metadata__
    if value is None:
        return types.CPointer(_ELEMENTS[allowed[0]]), struct.pack("P", 0)
    if value.dtype not in allowed or (value.shape[-1] > 1 and value.stride(-1) != 1):
        raise TypeError(f"A kernel needs one of {allowed}, with a dense last axis.")
    return types.CPointer(_ELEMENTS[value.dtype]), struct.pack("P", value.data_ptr())


@cache
def _field_hints(named_tuple: type) -> list[Any]:
    return list(get_type_hints(named_tuple, include_extras=True).values())

"""What Numba lacks for pointers and threads."""

from collections.abc import Callable
from typing import Any

import numba.extending
from llvmlite import ir
from numba import types
from numba.core import cgutils

from lwt_engine.ops.cpu.target import CACHE_LINE

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
FLOAT = ir.FloatType()
_BYTES = I8.as_pointer()

intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = numba.extending.intrinsic


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


@intrinsic
def at(_: Any, pointer: Any, offset: Any) -> Any:
    """`pointer + offset`, in elements."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.gep(values[0], [values[1]])

    return pointer(pointer, types.int64), emit


@intrinsic
def is_null(_: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return cgutils.is_null(builder, values[0])

    return types.boolean(pointer), emit


@intrinsic
def float_from_bits(_: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], FLOAT)

    return types.float32(types.int32), emit


@intrinsic
def bits_at(_: Any, floats: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], I32.as_pointer())

    return types.CPointer(types.int32)(floats), emit


@intrinsic
def stack_floats(_: Any, count: Any) -> Any:
    """Scratch space of a constant size."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        space = cgutils.alloca_once(builder, FLOAT, size=count.literal_value)
        space.align = CACHE_LINE
        return space

    return types.CPointer(types.float32)(count), emit


def _prefetcher(locality: int) -> Callable[..., Any]:
    def prefetch(_: Any, place: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
            convert = builder.inttoptr if isinstance(place, types.Integer) else builder.bitcast
            for_reading, of_data = I32(0), I32(1)
            hints = for_reading, I32(locality), of_data
            call(builder, "llvm.prefetch.p0", ir.VoidType(), convert(values[0], _BYTES), *hints)

        return types.void(place), emit

    return intrinsic(prefetch)


# These start reading the cache line at a pointer or an address. Any is safe.
prefetch = _prefetcher(locality=3)
"""Into the first-level cache."""
prefetch_for_later = _prefetcher(locality=2)
"""Into the second-level cache."""


@intrinsic
def fetch_add(_: Any, counters: Any, index: Any, amount: Any) -> Any:
    """Atomically add to an array's element; return what it held."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(counters)(context, builder, values[0]).data
        return builder.atomic_rmw("add", builder.gep(data, [values[1]]), values[2], "acq_rel")

    return types.int64(counters, types.int64, types.int64), emit


@intrinsic
def acquire(_: Any, counters: Any, index: Any) -> Any:
    """Read an element, and see all that was written before it was added to."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(counters)(context, builder, values[0]).data
        return builder.load_atomic(builder.gep(data, [values[1]]), "acquire", 8)

    return types.int64(counters, types.int64), emit


@intrinsic
def call_kernel(_: Any, address: Any, arguments: Any, start: Any, stop: Any, column: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, I64, I64, I64])
        function = builder.inttoptr(values[0], kind.as_pointer())
        builder.call(function, [builder.inttoptr(values[1], _BYTES), *values[2:]])

    return types.void(*[types.int64] * 5), emit

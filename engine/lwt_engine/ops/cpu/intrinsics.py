"""What Numba lacks: vectors that stay in registers, pointer arithmetic and atomics.

All of it is generic LLVM, which each target lowers to its own instructions.
"""

from collections.abc import Callable
from typing import Any

import numba.extending
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

_TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()

# Floats in a vector, and how many vectors of sums fit in registers beside one of weights.
# A vector spans at least four registers, so that even one row hides the latency of an FMA.
WIDTH, TILE_ROWS = (64, 6) if "+avx512f" in _FEATURES else (32, 2)

CACHE_LINE = 64

_I32, _I64, _FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()
_VECTOR = ir.VectorType(_FLOAT, WIDTH)
_BYTES = ir.IntType(8).as_pointer()

intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = numba.extending.intrinsic


class _VectorType(types.Type):  # type: ignore[misc]
    pass


vector = _VectorType(f"float32x{WIDTH}")
numba.extending.register_model(_VectorType)(
    lambda manager, kind: numba.extending.models.PrimitiveModel(manager, kind, _VECTOR)
)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _splat(builder: Any, value: Any) -> Any:
    empty = ir.VectorType(value.type, WIDTH)(ir.Undefined)
    first = builder.insert_element(empty, value, _I32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(_I32, WIDTH)(None))


def _fma(builder: Any, *operands: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{WIDTH}f32", _VECTOR, *operands)


def _widen(builder: Any, halves: Any) -> Any:
    if "+f16c" in _FEATURES or not _TRIPLE.startswith("x86"):
        return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), WIDTH)), _VECTOR)
    # Virtual machines often hide F16C, and LLVM would then call a routine that Numba lacks.
    # Move the fields into place, then correct the exponent's bias.
    bits = builder.shl(builder.sext(halves, ir.VectorType(_I32, WIDTH)), _splat(builder, _I32(13)))
    fields = builder.and_(bits, _splat(builder, _I32(~0x7000_0000)))
    return builder.fmul(builder.bitcast(fields, _VECTOR), _splat(builder, _FLOAT(2.0**112)))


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
        return builder.bitcast(values[0], _FLOAT)

    return types.float32(types.int32), emit


@intrinsic
def splat(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _splat(builder, values[0])

    return vector(types.float32), emit


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _fma(builder, *values)

    return vector(vector, vector, vector), emit


@intrinsic
def add_outer(_: Any, tile: Any, column: Any, stride: Any, row: Any) -> Any:
    """For a tuple of vectors: `tile[i] + column[i * stride] * row`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        sums, pointer, step, weights = values
        for i in range(tile.count):
            factor = builder.load(builder.gep(pointer, [builder.mul(step, _I64(i))]))
            total = _fma(builder, _splat(builder, factor), weights, builder.extract_value(sums, i))
            sums = builder.insert_value(sums, total, i)
        return sums

    return tile(tile, column, types.int64, vector), emit


@intrinsic
def load(_: Any, pointer: Any) -> Any:
    """A vector of float32, or of float16 (which Numba sees as uint16) widened."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if pointer.dtype == types.float32:
            return builder.load(builder.bitcast(values[0], _VECTOR.as_pointer()), align=4)
        halves = builder.bitcast(values[0], ir.VectorType(ir.IntType(16), WIDTH).as_pointer())
        return _widen(builder, builder.load(halves, align=2))

    return vector(pointer), emit


@intrinsic
def store(_: Any, pointer: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[1], builder.bitcast(values[0], _VECTOR.as_pointer()), align=4)

    return types.void(pointer, vector), emit


@intrinsic
def lane(_: Any, value: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_element(*values)

    return types.float32(vector, types.int64), emit


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Start reading a vector's worth of elements. Any address is safe."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        start = builder.bitcast(values[0], _BYTES)
        for offset in range(0, WIDTH * pointer.dtype.bitwidth // 8, CACHE_LINE):
            line = builder.gep(start, [_I64(offset)])
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(3), _I32(1))

    return types.void(pointer), emit


@intrinsic
def increment(_: Any, counters: Any, index: Any) -> Any:
    """Atomically add one to an array's element; return what it held."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(counters)(context, builder, values[0]).data
        return builder.atomic_rmw("add", builder.gep(data, [values[1]]), _I64(1), "acq_rel")

    return types.int64(counters, types.int64), emit


@intrinsic
def acquire(_: Any, counters: Any, index: Any) -> Any:
    """Read an element, and see all that was written before it was incremented."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(counters)(context, builder, values[0]).data
        return builder.load_atomic(builder.gep(data, [values[1]]), "acquire", 8)

    return types.int64(counters, types.int64), emit


@intrinsic
def call_kernel(_: Any, address: Any, arguments: Any, start: Any, stop: Any, column: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, _I64, _I64, _I64])
        function = builder.inttoptr(values[0], kind.as_pointer())
        builder.call(function, [builder.inttoptr(values[1], _BYTES), *values[2:]])

    return types.void(*[types.int64] * 5), emit

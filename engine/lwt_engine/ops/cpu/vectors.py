"""Vectors that stay in registers, in generic LLVM that each target lowers in its own way.

A tile is a tuple of vectors, one for each of a few rows.
"""

from collections.abc import Callable
from typing import Any

import numba.extending
from llvmlite import ir
from numba import types

from lwt_engine.ops.cpu.intrinsics import FLOAT, I16, I32, I64, call, intrinsic
from lwt_engine.ops.cpu.target import WIDENS_HALVES


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, lanes: int, is_integer: bool = False) -> None:
        self.lanes, self.is_integer = lanes, is_integer
        super().__init__(f"{'int' if is_integer else 'float'}32x{lanes}")


numba.extending.register_model(Vector)(
    lambda manager, kind: numba.extending.models.PrimitiveModel(
        manager, kind, ir.VectorType(I32 if kind.is_integer else FLOAT, kind.lanes)
    )
)


def emit_splat(builder: Any, value: Any, lanes: int) -> Any:
    empty = ir.VectorType(value.type, lanes)(ir.Undefined)
    first = builder.insert_element(empty, value, I32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(I32, lanes)(None))


def emit_fma(builder: Any, *operands: Any) -> Any:
    kind = operands[0].type
    return call(builder, f"llvm.fmuladd.v{kind.count}f32", kind, *operands)


def emit_load(builder: Any, pointer: Any, element: Any, lanes: int) -> Any:
    return builder.load(
        builder.bitcast(pointer, ir.VectorType(element, lanes).as_pointer()), align=1
    )


def emit_store(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def emit_tile(
    builder: Any, kind: Any, column: Any, stride: Any, row: Callable[[int, Any], Any]
) -> Any:
    """Of `row(i, column[i * stride])`."""
    factors = (
        builder.load(builder.gep(column, [builder.mul(stride, I64(i))])) for i in range(kind.count)
    )
    rows = [row(i, factor) for i, factor in enumerate(factors)]
    tile = ir.ArrayType(rows[0].type, len(rows))(ir.Undefined)
    for i, value in enumerate(rows):
        tile = builder.insert_value(tile, value, i)
    return tile


def _emit_floats(builder: Any, pointer: Any, dtype: Any, lanes: int) -> Any:
    """From float32, or else from float16, whatever integers Numba takes those for."""
    element = FLOAT if dtype == types.float32 else I16
    return _widen(builder, emit_load(builder, pointer, element, lanes))


def _widen(builder: Any, loaded: Any) -> Any:
    if loaded.type.element == FLOAT:
        return loaded
    lanes = loaded.type.count
    floats = ir.VectorType(FLOAT, lanes)
    if WIDENS_HALVES:
        return builder.fpext(builder.bitcast(loaded, ir.VectorType(ir.HalfType(), lanes)), floats)
    # Virtual machines often hide F16C, and LLVM would then call a routine that Numba lacks.
    # Move the fields into place, then correct the exponent's bias.
    bits = builder.sext(loaded, ir.VectorType(I32, lanes))
    bits = builder.shl(bits, emit_splat(builder, I32(13), lanes))
    fields = builder.and_(bits, emit_splat(builder, I32(~0x7000_0000), lanes))
    return builder.fmul(
        builder.bitcast(fields, floats), emit_splat(builder, FLOAT(2.0**112), lanes)
    )


def _first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    counts = emit_splat(builder, builder.trunc(count, I32), lanes)
    return builder.icmp_signed("<", counts.type(list(range(lanes))), counts)


@intrinsic
def splat(_: Any, value: Any, lanes: Any) -> Any:
    if not isinstance(lanes, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_splat(builder, values[0], lanes.literal_value)

    return Vector(lanes.literal_value)(types.float32, lanes), emit


@intrinsic
def lanes_of(_: Any, vector: Any) -> Any:
    return types.int64(vector), lambda *_: I64(vector.lanes)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`."""
    return c(c, c, c), lambda context, builder, signature, values: emit_fma(builder, *values)


@intrinsic
def multiply(_: Any, a: Any, b: Any) -> Any:
    return b(b, b), lambda context, builder, signature, values: builder.fmul(*values)


@intrinsic
def add(_: Any, a: Any, b: Any) -> Any:
    return b(b, b), lambda context, builder, signature, values: builder.fadd(*values)


@intrinsic
def add_outer(_: Any, tile: Any, column: Any, stride: Any, row: Any) -> Any:
    """`tile[i] + column[i * stride] * row`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def total(i: int, factor: Any) -> Any:
            factors = emit_splat(builder, factor, row.lanes)
            return emit_fma(builder, factors, values[3], builder.extract_value(values[0], i))

        return emit_tile(builder, tile, values[1], values[2], total)

    return tile(tile, column, types.int64, row), emit


@intrinsic
def load(_: Any, pointer: Any, like: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_floats(builder, values[0], pointer.dtype, like.lanes)

    return like(pointer, like), emit


@intrinsic
def load_some(_: Any, pointer: Any, count: Any, like: Any) -> Any:
    """At most `count` elements, and zeros after them."""
    element, name = (FLOAT, "f32") if pointer.dtype == types.float32 else (I16, "i16")
    kind = ir.VectorType(element, like.lanes)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        place, loaded = builder.bitcast(values[0], kind.as_pointer()), []
        # Most processors have no masked load, or a slow one.
        with builder.if_else(builder.icmp_signed(">=", values[1], I64(like.lanes))) as (
            whole,
            part,
        ):
            with whole:
                loaded.append((_widen(builder, builder.load(place, align=1)), builder.block))
            with part:
                operands = place, I32(1), _first_lanes(builder, values[1], like.lanes), kind(None)
                some = call(builder, f"llvm.masked.load.v{like.lanes}{name}.p0", kind, *operands)
                loaded.append((_widen(builder, some), builder.block))
        result = builder.phi(ir.VectorType(FLOAT, like.lanes))
        for value, block in loaded:
            result.add_incoming(value, block)
        return result

    return like(pointer, types.int64, like), emit


@intrinsic
def load_tile(_: Any, pointer: Any, stride: Any, like: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def row(i: int, _first: Any) -> Any:
            place = builder.gep(values[0], [builder.mul(values[1], I64(i))])
            return emit_load(builder, place, FLOAT, like.dtype.lanes)

        return emit_tile(builder, like, values[0], values[1], row)

    return like(pointer, types.int64, like), emit


@intrinsic
def load_one(_: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_element(_emit_floats(builder, values[0], pointer.dtype, 1), I32(0))

    return types.float32(pointer), emit


@intrinsic
def store(_: Any, pointer: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        emit_store(builder, *values)

    return types.void(pointer, value), emit


@intrinsic
def store_some(_: Any, pointer: Any, count: Any, value: Any) -> Any:
    """At most `count` lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        place, lanes = builder.bitcast(values[0], values[2].type.as_pointer()), value.lanes
        with builder.if_else(builder.icmp_signed(">=", values[1], I64(lanes))) as (whole, part):
            with whole:
                builder.store(values[2], place, align=1)
            with part:
                operands = values[2], place, I32(1), _first_lanes(builder, values[1], lanes)
                call(builder, f"llvm.masked.store.v{lanes}f32.p0", ir.VoidType(), *operands)

    return types.void(pointer, types.int64, value), emit


@intrinsic
def store_tile(_: Any, pointer: Any, stride: Any, tile: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for i in range(tile.count):
            row = builder.gep(values[0], [builder.mul(values[1], I64(i))])
            emit_store(builder, row, builder.extract_value(values[2], i))

    return types.void(pointer, types.int64, tile), emit

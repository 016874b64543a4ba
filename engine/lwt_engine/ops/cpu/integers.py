"""Dot products of int8 weights with rows that are rounded to integers a block at a time.

A row's block is `DOTS` 32-bit words of `GROUP` integers each, then its scale, then where its sums
start. With VNNI the integers are bytes, and the weights are made unsigned by adding `OFFSET`, which
that start takes away again. Elsewhere products of 16 bits are as fast, so rows keep that many.
"""

from typing import Any

from llvmlite import ir
from numba import types

from lwt_engine.ops.cpu.intrinsics import FLOAT, I8, I16, I32, call, intrinsic
from lwt_engine.ops.cpu.target import VNNI_LANES, WIDTH
from lwt_engine.ops.cpu.vectors import (
    Vector,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
    emit_tile,
)
from lwt_engine.ops.quantization import BLOCK

GROUP, OFFSET, ROW_PEAK = (4, 128, 127) if VNNI_LANES else (2, 0, 32767)
DOTS = BLOCK // GROUP
BLOCK_WORDS = DOTS + 2
BLOCK_BYTES = (BLOCK + 2) * WIDTH
"""Of a panel's block of weights: [DOTS, WIDTH, GROUP] integers, then `WIDTH` float16 scales."""
# Of 2^-107, by which `ROW_PEAK` can be divided without overflow.
_MIN_PEAK_BITS = 20 << 23


def _select(builder: Any, vector: Any, lanes: range, second: Any = None) -> Any:
    other = vector.type(ir.Undefined) if second is None else second
    return builder.shuffle_vector(vector, other, ir.VectorType(I32, len(lanes))(list(lanes)))


def _vnni(builder: Any, sums: Any, word: Any, weights: Any) -> Any:
    lanes = sums.type.count
    words, factors = builder.bitcast(weights, sums.type), emit_splat(builder, word, VNNI_LANES)
    parts = []
    for first in range(0, lanes, VNNI_LANES):
        operands = (_select(builder, v, range(first, first + VNNI_LANES)) for v in (sums, words))
        name = f"llvm.x86.avx512.vpdpbusd.{32 * VNNI_LANES}"
        parts.append(call(builder, name, factors.type, *operands, factors))
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [_select(builder, a, range(2 * a.type.count), b) for a, b in pairs]
    return parts[0]


def _pairs(builder: Any, sums: Any, word: Any, weights: Any) -> Any:
    count = weights.type.count
    shorts = builder.bitcast(emit_splat(builder, word, count // 2), ir.VectorType(I16, count))
    products = builder.mul(*(builder.sext(v, ir.VectorType(I32, count)) for v in (shorts, weights)))
    even, odd = (_select(builder, products, range(first, count, 2)) for first in (0, 1))
    return builder.add(sums, builder.add(even, odd))


@intrinsic
def store_block(_: Any, block: Any, vector: Any, factor: Any) -> Any:
    """`factor * vector`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        words, floats, times = values
        integers = ir.VectorType(I32, BLOCK)
        # By the bits, so that NaN wins and spoils the scale.
        sizes = builder.and_(builder.bitcast(floats, integers), integers(0x7FFF_FFFF))
        sizes = call(builder, f"llvm.vector.reduce.smax.v{BLOCK}i32", I32, sizes)
        peak = builder.bitcast(
            call(builder, "llvm.smax.i32", I32, sizes, I32(_MIN_PEAK_BITS)), FLOAT
        )
        stretched = builder.fmul(
            floats, emit_splat(builder, builder.fdiv(FLOAT(ROW_PEAK), peak), BLOCK)
        )
        rounded = call(builder, f"llvm.rint.v{BLOCK}f32", floats.type, stretched)
        whole = builder.fptosi(rounded, integers)
        total = call(builder, f"llvm.vector.reduce.add.v{BLOCK}i32", I32, whole)
        scale = builder.fmul(builder.fmul(peak, times), FLOAT(1 / ROW_PEAK))
        emit_store(
            builder, words, builder.trunc(whole, ir.VectorType(ir.IntType(32 // GROUP), BLOCK))
        )
        emit_store(builder, builder.gep(words, [I32(DOTS)]), scale)
        emit_store(builder, builder.gep(words, [I32(DOTS + 1)]), builder.mul(total, I32(-OFFSET)))

    return types.void(block, Vector(BLOCK), types.float32), emit


@intrinsic
def begin_dots(_: Any, tile: Any, block: Any, stride: Any) -> Any:
    """A tile of integers of the same shape, for this block of each row."""
    lanes = tile.dtype.lanes

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        starts = builder.gep(values[1], [I32(DOTS + 1)])
        return emit_tile(
            builder, tile, starts, values[2], lambda _, start: emit_splat(builder, start, lanes)
        )

    return types.UniTuple(Vector(lanes, True), tile.count)(tile, block, types.int64), emit


@intrinsic
def add_dots(_: Any, dots: Any, words: Any, stride: Any, weights: Any) -> Any:
    """Add each row's word times the `GROUP` weights of each lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        loaded = emit_load(builder, values[3], I8, GROUP * dots.dtype.lanes)

        def total(i: int, word: Any) -> Any:
            sums = builder.extract_value(values[0], i)
            return (_vnni if VNNI_LANES else _pairs)(builder, sums, word, loaded)

        return emit_tile(builder, dots, values[1], values[2], total)

    return dots(dots, words, types.int64, weights), emit


@intrinsic
def end_dots(_: Any, tile: Any, dots: Any, block: Any, stride: Any, scales: Any) -> Any:
    """`tile` plus the dots, at each row's scale and each lane's."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def total(i: int, bits: Any) -> Any:
            sums = builder.extract_value(values[0], i)
            scale = emit_splat(builder, builder.bitcast(bits, FLOAT), tile.dtype.lanes)
            floats = builder.sitofp(builder.extract_value(values[1], i), sums.type)
            return emit_fma(builder, scale, builder.fmul(floats, values[4]), sums)

        return emit_tile(builder, tile, builder.gep(values[2], [I32(DOTS)]), values[3], total)

    return tile(tile, dots, block, types.int64, scales), emit

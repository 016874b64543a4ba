"""Kernels that map each row to a row. They have one column."""

from typing import Any, NamedTuple

from numpy import float32

from lwt_engine.ops.cpu.intrinsics import at, is_null
from lwt_engine.ops.cpu.jit import Floats, Indices, Kernel
from lwt_engine.ops.cpu.scalar import inverse_rms, silu, softplus


class TakeRows(NamedTuple):
    x: Floats
    stride: int
    rows: Indices
    size: int
    out: Floats


@Kernel
def take_rows(arguments: Any, start: int, stop: int, _: int) -> None:
    a = arguments[0]
    for row in range(start, stop):
        x, out = at(a.x, a.rows[row] * a.stride), at(a.out, row * a.size)
        for i in range(a.size):
            out[i] = x[i]


class Normalize(NamedTuple):
    x: Floats
    stride: int
    gain: Floats
    eps: float
    width: int
    size: int
    out: Floats


@Kernel
def normalize(arguments: Any, start: int, stop: int, _: int) -> None:
    a = arguments[0]
    for row in range(start, stop):
        for first in range(0, a.width, a.size):
            x, out = at(a.x, row * a.stride + first), at(a.out, row * a.width + first)
            scale, gain = inverse_rms(x, a.size, a.eps), at(a.gain, first)
            for i in range(a.size):
                out[i] = x[i] * scale * gain[i]


class LogGate(NamedTuple):
    x: Floats
    stride: int
    bias: Floats
    size: int


@Kernel
def log_gate(arguments: Any, start: int, stop: int, _: int) -> None:
    a = arguments[0]
    for row in range(start, stop):
        x = at(a.x, row * a.stride)
        for i in range(a.size):
            x[i] = -softplus(-x[i] - a.bias[i])


class AddUp(NamedTuple):
    x: Floats
    stride: int
    parts: int
    size: int
    residual: Floats
    """Or null."""
    out: Floats


@Kernel
def add_up(arguments: Any, start: int, stop: int, _: int) -> None:
    a = arguments[0]
    for row in range(start, stop):
        out = at(a.out, row * a.size)
        for i in range(a.size):
            out[i] = float32(0) if is_null(a.residual) else a.residual[row * a.size + i]
        for part in range(a.parts):
            x = at(a.x, row * a.stride + part * a.size)
            for i in range(a.size):
                out[i] += x[i]


class Discretize(NamedTuple):
    x: Floats
    stride: int
    step: Floats
    step_stride: int
    bias: Floats
    rate: Floats
    min_step: float
    max_step: float
    heads: int
    size: int
    out: Floats


@Kernel
def discretize(arguments: Any, start: int, stop: int, _: int) -> None:
    a = arguments[0]
    for row in range(start, stop):
        x, out = at(a.x, row * a.stride), at(a.out, row * a.heads * (a.size + 1))
        given, steps = at(a.step, row * a.step_stride), at(out, a.heads * a.size)
        for head in range(a.heads):
            step = softplus(given[head] + a.bias[head])
            steps[head] = min(max(step, float32(a.min_step)), float32(a.max_step))
        for head in range(a.heads):
            step, source, scaled = steps[head], at(x, head * a.size), at(out, head * a.size)
            for i in range(a.size):
                scaled[i] = source[i] * step
            steps[head] = -a.rate[head] * step


class Gate(NamedTuple):
    y: Floats
    x: Floats
    stride: int
    skip: Floats
    z: Floats
    z_stride: int
    heads: int
    size: int
    out: Floats


@Kernel
def gate(arguments: Any, start: int, stop: int, _: int) -> None:
    a = arguments[0]
    width = a.heads * a.size
    for row in range(start, stop):
        for head in range(a.heads):
            first, skip = head * a.size, a.skip[head]
            y, out = at(a.y, row * width + first), at(a.out, row * width + first)
            x, z = at(a.x, row * a.stride + first), at(a.z, row * a.z_stride + first)
            for i in range(a.size):
                out[i] = (y[i] + skip * x[i]) * silu(z[i])

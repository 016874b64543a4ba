"""The activation functions, and the kernels that are compiled once for each."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import float32

from lwt_engine.ops.cpu.intrinsics import at, is_null
from lwt_engine.ops.cpu.jit import Floats, Kernel, KernelFunction, inline
from lwt_engine.ops.cpu.scalar import exp, sigmoid, silu
from lwt_engine.ops.interface import Activation

Function = Callable[[Any], Any]


@inline
def _identity(x: Any) -> Any:
    return x


@inline
def _elu_plus_one(x: Any) -> Any:
    return max(x, float32(0)) + exp(min(x, float32(0)))


@inline
def _relu(x: Any) -> Any:
    return max(x, float32(0))


@inline
def _relu_squared(x: Any) -> Any:
    return _relu(x) * _relu(x)


_FUNCTIONS: dict[Activation | None, Function] = {
    None: _identity,
    "silu": silu,
    "elu+1": _elu_plus_one,
    "relu": _relu,
    "relu2": _relu_squared,
    "sigmoid": sigmoid,
}


def for_each_activation(
    define: Callable[[Function], KernelFunction],
) -> dict[Activation | None, Kernel]:
    kernels = {}
    for name, function in _FUNCTIONS.items():
        defined = define(function)
        # Numba names machine code by this, and cached code of one name could be mixed up.
        defined.__qualname__ = f"{define.__name__}_{function.__name__}"
        kernels[name] = Kernel(defined)
    return kernels


class Activate(NamedTuple):
    x: Floats
    stride: int
    size: int
    out: Floats


@for_each_activation
def activate(function: Function) -> KernelFunction:
    def kernel(arguments: Any, start: int, stop: int, _: int) -> None:
        a = arguments[0]
        for row in range(start, stop):
            x, out = at(a.x, row * a.stride), at(a.out, row * a.size)
            for i in range(a.size):
                out[i] = function(x[i])

    return kernel


class Multiply(NamedTuple):
    x: Floats
    stride: int
    by: Floats
    by_stride: int
    size: int
    residual: Floats
    """Or null."""
    out: Floats


@for_each_activation
def multiply(function: Function) -> KernelFunction:
    def kernel(arguments: Any, start: int, stop: int, _: int) -> None:
        a = arguments[0]
        for row in range(start, stop):
            x, by = at(a.x, row * a.stride), at(a.by, row * a.by_stride)
            residual, out = at(a.residual, row * a.size), at(a.out, row * a.size)
            if is_null(a.residual):
                for i in range(a.size):
                    out[i] = x[i] * function(by[i])
            else:
                for i in range(a.size):
                    out[i] = residual[i] + x[i] * function(by[i])

    return kernel

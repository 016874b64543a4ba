"""A GPU for the tests: the real one, or else Triton's interpreter, made as unforgiving as one."""

import contextlib
import dataclasses
import functools
import os

import numpy as np
import torch

from lwt_engine.devices.backends import Gpu, find_gpu
from lwt_engine.ops.interface import CPU

INTERPRETED = not torch.cuda.is_available()


def some_gpu():
    return Gpu(CPU, "Interpreter", "none") if INTERPRETED else find_gpu()


class RecordedGraph:
    """As in a real graph, capturing runs nothing, and a replay sees only the old arguments."""

    capturing = None

    def __init__(self):
        self.calls = []

    def replay(self):
        for call in self.calls:
            call()


@contextlib.contextmanager
def _capture(graph, capture_error_mode):
    RecordedGraph.capturing = graph
    yield
    RecordedGraph.capturing = None


def _install():
    # Only while importing, so that the processes that tests start do not inherit it.
    os.environ["TRITON_INTERPRET"] = "1"
    import triton
    from triton.runtime import interpreter

    del os.environ["TRITON_INTERPRET"]
    triton.knobs.runtime.__dict__["interpret"] = True

    builder, spans = interpreter.interpreter_builder, []
    launch, load = interpreter.GridExecutor.__call__, builder.create_masked_load
    store, atomic = builder.create_masked_store, builder.create_atomic_rmw
    patch_language, patched = interpreter._patch_lang, set()
    # A third of the time goes into testing integers for overflow, and the verdict is ignored.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    numpy_type = functools.cache(interpreter._get_np_dtype)

    def checked_launch(executor, **arguments):
        if graph := RecordedGraph.capturing:
            return graph.calls.append(lambda: checked_launch(executor, **arguments))
        spans[:] = [_span(value) for value in arguments.values() if torch.is_tensor(value)]
        patched.clear()
        with np.errstate(all="ignore"):
            launch(executor, **arguments)

    def check(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if addresses.size:
            low, high = addresses.min(), addresses.max()
            assert any(first <= low and high <= last for first, last in spans), "out of bounds"

    def checked_load(pointers, mask, other, *options):
        check(pointers, mask)
        loaded = load(pointers, mask, other, *options)
        if other is None:
            undefined = np.nan if loaded.data.dtype.kind == "f" else 1
            np.putmask(loaded.data, ~np.broadcast_to(mask.data, loaded.data.shape), undefined)
        return loaded

    def checked_store(pointers, values, mask, *options):
        check(pointers, mask)
        return store(pointers, values, mask, *options)

    def checked_atomic(operation, pointers, values, mask, *options):
        check(pointers, mask)
        return atomic(operation, pointers, values, mask, *options)

    def last_program_first(*place):
        builder.grid_idx = tuple(n - 1 - i for n, i in zip(builder.grid_dim, place, strict=True))

    def patch_once_a_launch(function):
        """Triton does it again for every call of a function, which is most of its time."""
        package = function.__module__.partition(".")[0]
        if package not in patched:
            patched.add(package)
            return patch_language(function)

    def quick_numpy_type(dtype):
        """Triton builds a table of types for every call."""
        return np.dtype(np.uint64) if dtype.scalar.is_ptr() else numpy_type(dtype.scalar)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = checked_launch, patch_once_a_launch
    builder.create_masked_load, builder.create_masked_store = checked_load, checked_store
    builder.create_atomic_rmw, builder.set_grid_idx = checked_atomic, last_program_first
    interpreter._get_np_dtype = quick_numpy_type
    torch.cuda.CUDAGraph, torch.cuda.graph = RecordedGraph, _capture


def _span(tensor):
    """The addresses of its first and last elements."""
    extent = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + extent * tensor.element_size()


if INTERPRETED:
    _install()

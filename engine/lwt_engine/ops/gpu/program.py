"""Recorded kernel launches, and their replay as graphs.

A graph fixes its grids, so a stage is recorded for each of a few buckets of rows and runs in the
smallest that holds it. Kernels read the real number of rows from the device and skip the padding.
"""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lwt_engine.ops.arena import Arena
from lwt_engine.ops.interface import Batch

EXACT_ROWS = 4
"""Up to here every number of rows is a bucket, with kernels that take a row at a time."""
_GROWTH = 4
_COMPILER_OPTIONS = frozenset({"num_warps", "num_stages"})


def bucket_sizes(max_rows: int) -> list[int]:
    sizes = [1]
    while (last := sizes[-1]) < max_rows:
        sizes.append(min(last + 1 if last < EXACT_ROWS else last * _GROWTH, max_rows))
    return sizes


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]


@dataclass
class Bucket:
    rows: int
    arena: Arena
    launches: list[Launch] = field(default_factory=list)
    graph: torch.cuda.CUDAGraph | None = None

    @property
    def is_exact(self) -> bool:
        return self.rows <= EXACT_ROWS

    def max_sequences(self, batch: Batch) -> int:
        return min(self.rows, len(batch.slots))

    def add(self, kernel: Any, grid: tuple[int, ...], /, **arguments: Any) -> None:
        """Record a launch. Triton would notice a wrong name only when the bucket first runs."""
        given, expected = arguments.keys() - _COMPILER_OPTIONS, set(kernel.arg_names)
        if given != expected:
            missing, unknown = sorted(expected - given), sorted(given - expected)
            raise TypeError(f"Wrong arguments for {kernel.__name__}: {missing=}, {unknown=}.")
        for name, value in arguments.items():
            if isinstance(value, Tensor):
                arguments[name] = self.arena.unleased(value)
        self.launches.append(Launch(kernel, grid, arguments))

    def launch(self) -> None:
        for kernel, grid, arguments in self.launches:
            kernel[grid](**arguments)

    def replay(self) -> None:
        """The first run launches, which also compiles and loads what a capture must find ready."""
        if self.graph is not None:
            self.graph.replay()
            return
        self.launch()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
            self.launch()


class RecordedStage:
    def __init__(self, max_rows: int, arena: Arena, device: torch.device) -> None:
        self.arena = arena
        self.buckets = [Bucket(rows, arena) for rows in bucket_sizes(max_rows)]
        self.count = torch.zeros(1, dtype=torch.int32, device=device)
        """The number of rows that are real, where kernels can read it."""
        self._rows = 0

    def select(self, rows: int) -> Bucket:
        """Tell the device the number of rows, and return their bucket."""
        if not 0 < rows <= self.buckets[-1].rows:
            raise ValueError(f"{rows} rows do not fit buffers of {self.buckets[-1].rows}.")
        if rows != self._rows:
            self.count.fill_(rows)
            self._rows = rows
        return self.buckets[bisect_left(self.buckets, rows, key=lambda bucket: bucket.rows)]


@dataclass
class Program:
    graphs: bool
    stages: list[RecordedStage] = field(default_factory=list)

    def __call__(self, *row_counts: int) -> None:
        for stage, rows in zip(self.stages, row_counts, strict=True):
            bucket = stage.select(rows)
            if self.graphs:
                bucket.replay()
            else:
                bucket.launch()

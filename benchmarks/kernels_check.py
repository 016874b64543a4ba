"""Compiles every GPU kernel for every supported GPU, with none present, and prints its costs.

The kernels are those that an engine records for each of `MODELS`, specialized by Triton's own
launcher for their real arguments.
"""

import multiprocessing
import re
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import joblib
import triton
import typer
from msgspec.structs import replace
from triton.backends.compiler import GPUTarget

from lwt_engine.devices.backends import Gpu, gpu_backend
from lwt_engine.devices.sizing import start_engine
from lwt_engine.diagnostics.untrained import LWT_80M, MAMBA2_130M, MICROGPT, save_untrained
from lwt_engine.ops.gpu.program import Launch, Program
from lwt_engine.ops.interface import CPU
from lwt_engine.shared.configs.base import ModelConfig
from lwt_engine.shared.settings import DEFAULT_POOL_BYTES, WeightFormat

TARGETS = {
    "gfx1151": GPUTarget("hip", "gfx1151", 32),
    "gfx1100": GPUTarget("hip", "gfx1100", 32),
    "gfx1201": GPUTarget("hip", "gfx1201", 32),
    "gfx90a": GPUTarget("hip", "gfx90a", 64),
    "gfx942": GPUTarget("hip", "gfx942", 64),
    "sm_90": GPUTarget("cuda", 90, 32),
}
_WIRED = replace(LWT_80M, layers=1, gate="channel", merge="sum", router_softmax="all")
MODELS: dict[str, tuple[ModelConfig, WeightFormat]] = {
    "LWT-80M": (LWT_80M, "float16"),
    "LWT-80M in int8": (replace(LWT_80M, layers=1), "int8"),
    "another wiring": (replace(_WIRED, qk_map="silu", head_norm="each_bank"), "float16"),
    "Mamba-2": (replace(MAMBA2_130M, layers=1), "float16"),
    "microgpt": (MICROGPT, "float16"),
}
NO_SPILLS_ON = "gfx1151"
MAX_SHARED_BYTES = {"hip": 64 << 10, "cuda": 227 << 10}


class Cost(NamedTuple):
    kernel: str
    registers: int
    spilled_bytes: int
    shared_bytes: int


@dataclass
class _AbsentGpu:
    """As much of a Triton driver as compiling needs."""

    name: str

    def get_current_device(self) -> str:
        return self.name

    def get_current_stream(self, device: str) -> None:
        return None

    def get_current_target(self) -> GPUTarget:
        return TARGETS[self.name]


def _launches(folder: Path, weights: WeightFormat) -> Iterator[Launch]:
    backend = gpu_backend(Gpu(CPU, "absent", "any"), "kernels", weights)
    # A pool over 2 GiB is addressed with other instructions.
    for pool_bytes in (DEFAULT_POOL_BYTES, 3 << 30):
        runner = start_engine(folder, backend, pool_bytes, None).runner
        for program in (runner.decode, runner.mixed, runner.rescore):
            assert isinstance(program, Program)
            for stage in program.stages:
                for bucket in stage.buckets:
                    yield from bucket.launches


def _label(launch: Launch) -> str:
    shown = "INPUTS", "OUTPUTS", "ROWS", "COLUMNS", "VALUES", "LONGEST"
    sizes = [
        f"{name.lower()}={launch.arguments[name]}" for name in shown if name in launch.arguments
    ]
    return " ".join([launch.kernel.__name__, *sizes])


def _registers_and_spill(compiled: Any) -> tuple[int, int]:
    if "amdgcn" in compiled.asm:
        report, names = compiled.asm["amdgcn"], (r"\.vgpr_count", r"\.private_segment_fixed_size")
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(compiled.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            report, names = subprocess.check_output(command, text=True), ("REG", "STACK")
    registers, spilled = (int(re.findall(rf"{name}:\s*(\d+)", report)[0]) for name in names)
    return registers, spilled


def compile_for(target: str, launches: list[Launch]) -> list[Cost]:
    triton.runtime.driver.set_active(_AbsentGpu(target))
    costs = {}
    for launch in launches:
        compiled = launch.kernel.warmup(grid=launch.grid, **launch.arguments)
        if compiled.hash not in costs:
            usage = *_registers_and_spill(compiled), compiled.metadata.shared
            costs[compiled.hash] = Cost(_label(launch), *usage)
    return sorted(costs.values())


def _compile_model(target: str, folder: Path) -> list[Cost]:
    return compile_for(target, list(_launches(folder, MODELS[folder.name][1])))


def faults(target: str, costs: list[Cost]) -> Iterator[str]:
    for cost in costs:
        if cost.spilled_bytes and target == NO_SPILLS_ON:
            yield f"{cost.kernel} spills {cost.spilled_bytes} bytes on {target}."
        if cost.shared_bytes > MAX_SHARED_BYTES[TARGETS[target].backend]:
            yield f"{cost.kernel} needs more shared memory than {target} has."


def main(
    targets: Annotated[list[str] | None, typer.Argument(help="By default, all.")] = None,
    every_model: Annotated[
        bool, typer.Option(help=f"Or else only LWT-80M, on all but {NO_SPILLS_ON}.")
    ] = False,
) -> None:
    if unknown := set(targets or ()) - TARGETS.keys():
        raise typer.BadParameter(f"{min(unknown)} is not one of {', '.join(TARGETS)}.")
    found = list[str]()
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(joblib.cpu_count(), multiprocessing.get_context("spawn")) as pool,
    ):
        folders = [save_untrained(Path(scratch, name), MODELS[name][0]) for name in MODELS]
        jobs = {
            (target, folder.name): pool.submit(_compile_model, target, folder)
            for target in targets or TARGETS
            for folder in (folders if every_model or target == NO_SPILLS_ON else folders[:1])
        }
        for (target, model), job in jobs.items():
            title, costs = f"{target}, {model}", job.result()
            print(f"\n{title:<64}{'registers':>10}{'spilled B':>10}{'shared B':>10}")
            for kernel, *usage in costs:
                print(f"{kernel:<64}" + "".join(f"{amount:>10}" for amount in usage))
            found += faults(target, costs)
    if found:
        raise SystemExit("\n".join(found))


if __name__ == "__main__":
    typer.run(main)

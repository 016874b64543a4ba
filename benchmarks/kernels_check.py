"""Compiles every GPU kernel for every supported GPU, with none present, and prints its costs.

The kernels are those that an engine records for each of `MODELS`, specialized by Triton's own
launcher for their real arguments.
"""

import multiprocessing
import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import joblib
import triton
import typer
from triton.backends.compiler import GPUTarget

from benchmarks.kernel_launches import MODELS, recorded_launches
from lwt_engine.ops.gpu.program import Launch

TARGETS = {
    "gfx1151": GPUTarget("hip", "gfx1151", 32),
    "gfx1100": GPUTarget("hip", "gfx1100", 32),
    "gfx1201": GPUTarget("hip", "gfx1201", 32),
    "gfx90a": GPUTarget("hip", "gfx90a", 64),
    "gfx942": GPUTarget("hip", "gfx942", 64),
    "sm_90": GPUTarget("cuda", 90, 32),
}
ON_EVERY_TARGET = "LWT-80M", "Qwen3.5-0.8B"
QUICK = *ON_EVERY_TARGET, "LWT-80M in int8", "another wiring", "Mamba-2", "microgpt"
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


def _compile_model(target: str, model: str) -> list[Cost]:
    return compile_for(target, list(recorded_launches(MODELS[model])))


def faults(target: str, costs: list[Cost]) -> Iterator[str]:
    for cost in costs:
        if cost.spilled_bytes and target == NO_SPILLS_ON:
            yield f"{cost.kernel} spills {cost.spilled_bytes} bytes on {target}."
        if cost.shared_bytes > MAX_SHARED_BYTES[TARGETS[target].backend]:
            yield f"{cost.kernel} needs more shared memory than {target} has."


def main(
    targets: Annotated[
        list[str] | None,
        typer.Argument(help=f"By default all, and then {NO_SPILLS_ON} gets every model."),
    ] = None,
    every_model: Annotated[bool, typer.Option(help="Every model on each target.")] = False,
) -> None:
    if unknown := set(targets or ()) - TARGETS.keys():
        raise typer.BadParameter(f"{min(unknown)} is not one of {', '.join(TARGETS)}.")

    def models_for(target: str) -> Iterable[str]:
        if every_model:
            return MODELS
        if target != NO_SPILLS_ON:
            return ON_EVERY_TARGET
        return QUICK if targets else MODELS

    found = list[str]()
    with ProcessPoolExecutor(joblib.cpu_count(), multiprocessing.get_context("spawn")) as pool:
        jobs = {
            (target, model): pool.submit(_compile_model, target, model)
            for target in targets or TARGETS
            for model in models_for(target)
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

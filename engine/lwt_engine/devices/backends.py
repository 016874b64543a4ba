"""Opens the back end for a path, and starts engines on it."""

from dataclasses import dataclass
from typing import Any

import torch

from lwt_engine.devices.host import Host, access_faults
from lwt_engine.errors import DeviceError
from lwt_engine.ops.interface import Ops
from lwt_engine.ops.reference import ReferenceOps
from lwt_engine.shared.settings import ComputePath, WeightFormat

# A GPU needs long steps to be kept busy, and a few rows cannot hide the host's work on a step.
GPU_PREFILL_BUDGET = 2048
GPU_TOKENS_PER_SYNC = 8
GPU_PREFILL_BUDGET_WHILE_DECODING = 256

_TYPES: dict[WeightFormat, torch.dtype] = {"float16": torch.float16, "int8": torch.int8}


@dataclass(frozen=True)
class Gpu:
    device: torch.device
    name: str
    architecture: str


@dataclass(frozen=True)
class Backend:
    compute_path: ComputePath
    ops: Ops[Any]
    description: str
    prefill_budget: int = 256
    tokens_per_sync: int = 1
    prefill_budget_while_decoding: int = 6
    """Prompt tokens that take about as long as one reply's step."""


def find_gpu() -> Gpu:
    """The first visible one, or a `DeviceError` that says why there is none."""
    if not torch.cuda.is_available():
        causes = " ".join(access_faults(Host.inspect()))
        raise DeviceError(causes or f"torch {torch.__version__} does not support it or its driver.")
    card = torch.cuda.get_device_properties(0)
    architecture = card.gcnArchName if torch.version.hip else f"sm_{card.major}{card.minor}"
    return Gpu(torch.device("cuda", 0), card.name, architecture.partition(":")[0])


def cpu_backend(threads: int | None, weight_format: WeightFormat = "float16") -> Backend:
    # Each back end's libraries are imported only for it: a machine may have just one's.
    import joblib

    from lwt_engine.ops.cpu.backend import CpuOps

    # joblib's count respects affinity and a container's CPU quota.
    ops = CpuOps(threads or joblib.cpu_count(only_physical_cores=True), _TYPES[weight_format])
    torch.set_num_threads(ops.threads)
    return Backend("cpu", ops, f"cpu, {ops.threads} thread{'s' if ops.threads > 1 else ''}")


def gpu_backend(
    gpu: Gpu, compute_path: ComputePath, weight_format: WeightFormat = "float16"
) -> Backend:
    description = f"{gpu.name}, {gpu.architecture}"
    if compute_path == "torch":
        return Backend(compute_path, ReferenceOps(gpu.device, _TYPES[weight_format]), description)

    from lwt_engine.ops.gpu.backend import GpuOps

    ops = GpuOps(gpu.device, compute_path == "graphs", _TYPES[weight_format])
    return Backend(
        compute_path,
        ops,
        description,
        GPU_PREFILL_BUDGET,
        GPU_TOKENS_PER_SYNC,
        GPU_PREFILL_BUDGET_WHILE_DECODING,
    )


def explain(error: Exception) -> str:
    """Why a path failed, in one line."""
    if isinstance(error, torch.OutOfMemoryError):
        return "The GPU is out of memory; stop its other users, or serve with less --pool-memory."
    message = " ".join(str(error).split())
    if isinstance(error, DeviceError):
        return message
    # A compiler's message quotes the source first and gives the cause last.
    brief = message if len(message) <= 400 else f"{message[:200]} ... {message[-200:]}"
    return f"{type(error).__name__}: {brief}"

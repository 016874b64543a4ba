"""Reports the machine's faults with their remedies, checks the kernels, and times them.

This is most of `lwt doctor`. With only the engine's package: `python -m lwt_engine.doctor`.
"""

import argparse
import platform
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from importlib.metadata import packages_distributions, version
from pathlib import Path

import torch

from lwt_engine.devices import backends
from lwt_engine.devices.host import Host, kernel_faults
from lwt_engine.devices.sizing import pool_budgets, pool_size, start_engine
from lwt_engine.diagnostics import each_op
from lwt_engine.diagnostics.timing import decode_rate, prefill_rate
from lwt_engine.diagnostics.untrained import LWT_80M, save_untrained
from lwt_engine.diagnostics.whole_model import check_engine
from lwt_engine.engine import Engine
from lwt_engine.errors import DeviceError, EngineError, ModelError
from lwt_engine.models.families import parameter_count
from lwt_engine.shared.configs.read import read_config
from lwt_engine.shared.settings import PATHS, Device

# Streams, and the steps that they are timed for.
_TIMINGS = {1: 128, 32: 32, 256: 8}
_PROMPT_TOKENS = 4096
_MIN_STEPS, _MIN_PROMPT_TOKENS = 2, 256
_REPEATS = 3
_PATIENCE_SECONDS = 3
"""After this a measure is not repeated."""


class Doctor:
    def __init__(self) -> None:
        self.faults = 0
        self._wants_verdict = False

    def examine(self, device: Device, folder: Path, judge: bool = False) -> None:
        self._wants_verdict = judge
        host = Host.inspect()
        _describe(host)
        gpu = None if device == "cpu" else self._find_gpu(host, required=device == "gpu")
        if gpu:
            for compute_path in ("kernels", "graphs"):
                self._try(compute_path, partial(backends.gpu_backend, gpu, compute_path), folder)
        elif device != "gpu":
            self._try("cpu", partial(backends.cpu_backend, None), folder)

    def judge_model(self, engine: Engine, folder: Path) -> None:
        """Of the model's own quality, which takes a tokenizer: `lwt doctor` has one."""

    def _find_gpu(self, host: Host, required: bool) -> backends.Gpu | None:
        try:
            gpu = backends.find_gpu()
        except DeviceError as error:
            if required or host.has_gpu:
                self.fault([str(error)])
            else:
                say("GPU", str(error))
            return None
        say("GPU", f"{gpu.name}, {gpu.architecture}")
        self.fault(kernel_faults(host, gpu.architecture))
        return gpu

    def _try(
        self, compute_path: str, open_backend: Callable[..., backends.Backend], folder: Path
    ) -> None:
        print(
            f"\nPath: {compute_path}. Largest errors against the reference, then tokens a second."
        )
        try:
            backend = open_backend()
            # A graph holds the same kernels.
            if compute_path != "graphs":
                self._check_ops(backend, folder)
            engine = _start(backend, open_backend, folder)
            # In int8 a CPU rounds activations too, which the reference does not.
            if engine.weight_format != torch.int8:
                error = check_engine(engine, folder, every_bucket=compute_path != "cpu")
                say("whole model", f"{error:.1e}")
            if self._wants_verdict:
                self.judge_model(engine, folder)
                self._wants_verdict = False
            _time(engine)
        except ModelError:
            raise
        except Exception as error:
            self.fault([backends.explain(error)])

    def _check_ops(self, backend: backends.Backend, folder: Path) -> None:
        row_counts = tuple(n for n in each_op.ROW_COUNTS if n <= 2 * backend.prefill_budget)
        errors = each_op.op_errors(backend.ops, read_config(folder), row_counts)
        for name, error in errors.items():
            say(name, f"{error:.1e}")
            if error > each_op.TOLERANCE:
                self.fault([f"{name} gives wrong results. Please report it, with this output."])

    def fault(self, messages: Iterable[str]) -> None:
        for message in messages:
            self.faults += 1
            say("FAULT", message)


def _describe(host: Host) -> None:
    say("System", f"{platform.system()} {host.kernel}, Python {platform.python_version()}")
    build = f"ROCm {host.rocm}" if host.rocm else f"CUDA {host.cuda}" if host.cuda else "CPU only"
    say("torch", f"{torch.__version__}, {build}")
    tritons = [f"{name} {version(name)}" for name in packages_distributions().get("triton", ())]
    say("Triton", f"{' and '.join(tritons) or 'none'}, cache in {host.kernel_cache}")
    for file in host.amd_files + host.nvidia_files:
        say(file.path, f"group {file.group}, {'open' if file.is_open_to_us else 'closed'} to us")


def _start(
    backend: backends.Backend, open_backend: Callable[..., backends.Backend], folder: Path
) -> Engine:
    """In the memory that serving takes by default."""
    try:
        (budget,) = pool_budgets([folder], backend, None)
    except ModelError:
        backend = open_backend("int8")
        (budget,) = pool_budgets([folder], backend, None)
        say("weights", "int8, since in float16 they do not fit")
    slots = min(pool_size(read_config(folder), budget, None).slots, max(_TIMINGS))
    return start_engine(folder, backend, budget, slots)


def _time(engine: Engine) -> None:
    """A model larger than the usual one does less work."""
    share = min(1, parameter_count(LWT_80M) / parameter_count(engine.config))
    measures = {
        f"{streams} {'stream' if streams == 1 else 'streams'}": partial(
            decode_rate, engine, streams, max(_MIN_STEPS, round(share * steps))
        )
        for streams, steps in _TIMINGS.items()
        if streams <= engine.scheduler.slots
    }
    prompt_tokens = max(_MIN_PROMPT_TOKENS, round(share * _PROMPT_TOKENS))
    prompt_tokens = min(prompt_tokens, engine.max_context or prompt_tokens)
    measures["prefill"] = partial(prefill_rate, engine, prompt_tokens)
    for label, measure in measures.items():
        deadline, rates = time.monotonic() + _PATIENCE_SECONDS, [measure()]
        while len(rates) < _REPEATS and time.monotonic() < deadline:
            rates.append(measure())
        spread = f"({min(rates):,.0f} to {max(rates):,.0f})" if len(rates) > 1 else "(one run)"
        say(label, f"{statistics.median(rates):,.0f} {spread}")


def say(label: str, text: str) -> None:
    # Flushed, so that a crash in a driver leaves a report of how far it got.
    print(f"{label:<20} {text}", flush=True)


def main(doctor: Doctor) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", type=Path, help="by default, an untrained LWT-80M")
    parser.add_argument("--device", choices=PATHS, default="auto")
    options = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            folder = options.model or save_untrained(Path(scratch), LWT_80M)
            doctor.examine(options.device, folder, judge=options.model is not None)
    except EngineError as error:
        raise SystemExit(f"Error: {error}") from None
    print(f"\nFaults: {doctor.faults or 'none'}.")
    raise SystemExit(bool(doctor.faults))


if __name__ == "__main__":
    main(Doctor())

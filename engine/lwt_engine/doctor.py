"""Reports the machine's faults with their remedies, checks the kernels, and times them.

This is `lwt doctor`. With only the engine's package: `python -m lwt_engine.doctor`.
"""

import argparse
import platform
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from importlib.metadata import packages_distributions, version
from pathlib import Path

import torch

from lwt_engine.devices import backends
from lwt_engine.devices.host import Host, kernel_faults
from lwt_engine.devices.sizing import start_engine
from lwt_engine.diagnostics import each_op
from lwt_engine.diagnostics.timing import decode_rate, prefill_rate
from lwt_engine.diagnostics.untrained import LWT_80M, save_untrained
from lwt_engine.diagnostics.whole_model import check_engine
from lwt_engine.engine import Engine
from lwt_engine.errors import DeviceError, EngineError, ModelError
from lwt_engine.shared.configs.read import read_config
from lwt_engine.shared.settings import PATHS, Device

# Streams, and the steps that they are timed for.
_TIMINGS = {1: 128, 32: 32, 256: 8}
_PROMPT_TOKENS = 4096
_REPEATS = 3


class Doctor:
    def __init__(self) -> None:
        self.faults = 0

    def examine(self, device: Device, folder: Path) -> None:
        host = Host.inspect()
        _describe(host)
        gpu = None if device == "cpu" else self._find_gpu(host, required=device == "gpu")
        if gpu:
            for compute_path in ("kernels", "graphs"):
                self._try(compute_path, partial(backends.gpu_backend, gpu, compute_path), folder)
        elif device != "gpu":
            self._try("cpu", partial(backends.cpu_backend, None), folder)

    def _find_gpu(self, host: Host, required: bool) -> backends.Gpu | None:
        try:
            gpu = backends.find_gpu()
        except DeviceError as error:
            if required or host.has_gpu:
                self._fault([str(error)])
            else:
                _say("GPU", str(error))
            return None
        _say("GPU", f"{gpu.name}, {gpu.architecture}")
        self._fault(kernel_faults(host, gpu.architecture))
        return gpu

    def _try(
        self, compute_path: str, open_backend: Callable[[], backends.Backend], folder: Path
    ) -> None:
        print(
            f"\nPath: {compute_path}. Largest errors against the reference, then tokens a second."
        )
        try:
            backend = open_backend()
            # A graph holds the same kernels.
            if compute_path != "graphs":
                self._check_ops(backend, folder)
            engine = start_engine(folder, backend, sys.maxsize, max(_TIMINGS))
            _say("whole model", f"{check_engine(engine, folder):.1e}")
            _time(engine)
        except ModelError:
            raise
        except Exception as error:
            self._fault([backends.explain(error)])

    def _check_ops(self, backend: backends.Backend, folder: Path) -> None:
        errors = each_op.op_errors(backend.ops, read_config(folder), each_op.ROW_COUNTS)
        for name, error in errors.items():
            _say(name, f"{error:.1e}")
            if error > each_op.TOLERANCE:
                self._fault([f"{name} gives wrong results. Please report it, with this output."])

    def _fault(self, messages: Iterable[str]) -> None:
        for message in messages:
            self.faults += 1
            _say("FAULT", message)


def _describe(host: Host) -> None:
    _say("System", f"{platform.system()} {host.kernel}, Python {platform.python_version()}")
    build = f"ROCm {host.rocm}" if host.rocm else f"CUDA {host.cuda}" if host.cuda else "CPU only"
    _say("torch", f"{torch.__version__}, {build}")
    tritons = [f"{name} {version(name)}" for name in packages_distributions().get("triton", ())]
    _say("Triton", f"{' and '.join(tritons) or 'none'}, cache in {host.kernel_cache}")
    for file in host.amd_files + host.nvidia_files:
        _say(file.path, f"group {file.group}, {'open' if file.is_open_to_us else 'closed'} to us")


def _time(engine: Engine) -> None:
    measures = {
        f"{streams} {'stream' if streams == 1 else 'streams'}": partial(
            decode_rate, engine, streams, steps
        )
        for streams, steps in _TIMINGS.items()
    }
    prompt_tokens = min(_PROMPT_TOKENS, engine.config.max_context or _PROMPT_TOKENS)
    measures["prefill"] = partial(prefill_rate, engine, prompt_tokens)
    for label, measure in measures.items():
        rates = [measure() for _ in range(_REPEATS)]
        _say(label, f"{statistics.median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})")


def _say(label: str, text: str) -> None:
    # Flushed, so that a crash in a driver leaves a report of how far it got.
    print(f"{label:<20} {text}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", type=Path, help="by default, an untrained LWT-80M")
    parser.add_argument("--device", choices=PATHS, default="auto")
    options, doctor = parser.parse_args(), Doctor()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            doctor.examine(options.device, options.model or save_untrained(Path(scratch), LWT_80M))
    except EngineError as error:
        raise SystemExit(f"Error: {error}") from None
    print(f"\nFaults: {doctor.faults or 'none'}.")
    raise SystemExit(bool(doctor.faults))


if __name__ == "__main__":
    main()

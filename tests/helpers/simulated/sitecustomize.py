"""On PYTHONPATH, gives the engine's processes the tests' GPU, with the faults in $GPU_FAULTS.

That is a list of `path:fault`. A path that it names computes with the CPU kernels, to be quick.
"""

import os
import sys

ENGINE_PROCESSES = {"lwt_engine.process.worker", "lwt_engine.doctor", "lwt_server.importing.doctor"}

if ENGINE_PROCESSES & set(sys.orig_argv):
    import signal
    from dataclasses import replace

    import torch

    from lwt_engine.devices import backends
    from tests.helpers.interpreter import some_gpu

    faults = dict(pair.split(":") for pair in os.environ.get("GPU_FAULTS", "").split())
    real_backend = backends.gpu_backend

    def gpu_backend(gpu, path, *weights):
        if path not in faults:
            return real_backend(gpu, path, *weights)
        if faults[path] == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if faults[path] == "hang":
            signal.pause()
        if faults[path] == "full":
            raise torch.OutOfMemoryError
        backend = replace(backends.cpu_backend(1), compute_path=path)
        if faults[path] == "wrong":
            pack = backend.ops.pack
            backend.ops.pack = lambda weight, dtype: pack(1.02 * weight, dtype)
        return backend

    backends.find_gpu, backends.gpu_backend = some_gpu, gpu_backend
    backends.GPU_PREFILL_BUDGET, backends.GPU_TOKENS_PER_SYNC = 5, 3

"""A contender without HTTP, in its own process: `python -m benchmarks.worker KIND PATH WEIGHTS`.

Each line of its input is a method and its arguments as JSON, and each of its output a result.
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

from lwt_engine.diagnostics import timing
from lwt_engine.shared.settings import WeightFormat

SLOTS, POOL_BYTES = 128, 4 << 30
ENGINE, PEER, PLAIN, LIMITS = "engine", "llama.cpp", "plain torch", "limits"


def _methods(kind: str, path: Path, weights: WeightFormat) -> dict[str, Callable[..., Any]]:
    # Only the one kind's libraries, so that its memory and its threads are its own.
    if kind == LIMITS:
        from benchmarks.limits import Machine

        machine = Machine()
        return {"bytes_read": machine.bytes_read, "operations": machine.operations}
    if kind == PEER:
        from benchmarks.llama import Llama

        peer = Llama(path)
        return {
            "decode": lambda streams, steps, _: peer.decode_rate(streams, steps),
            "prefill": peer.prefill,
            "logprobs": peer.logprobs,
        }
    from lwt_engine.devices.backends import Backend, cpu_backend
    from lwt_engine.devices.sizing import start_engine
    from lwt_engine.ops.reference import ReferenceOps

    plain = Backend("torch", ReferenceOps(), kind)
    engine = start_engine(
        path, plain if kind == PLAIN else cpu_backend(None, weights), POOL_BYTES, SLOTS
    )
    return {
        "decode": partial(timing.decode_rate, engine),
        "prefill": lambda length: {"rate": timing.prefill_rate(engine, length)},
    }


if __name__ == "__main__":
    methods = _methods(sys.argv[1], Path(sys.argv[2]), cast(WeightFormat, sys.argv[3]))
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(methods[name](*arguments)), flush=True)

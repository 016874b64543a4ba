"""Compiles every CPU kernel for processors other than this one, and looks at the instructions."""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lwt_engine.shared.configs.base import ModelConfig

_AVX2 = "+avx,+avx2,+fma,+f16c"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"

# The features that Numba is told of, and what the products must be made of. Numba compiles only
# for the machine's own architecture, so Arm gets the portable code that AVX2 does, retargeted.
TARGETS = {
    "AVX-512": (_AVX512, ("vfmadd.*zmm", "vcvtph2ps.*zmm", "vpmaddwd.*zmm")),
    "AVX-512 VNNI": (f"{_AVX512},+avx512vnni", ("vpdpbusd.*zmm",)),
    "AVX-VNNI": (f"{_AVX2},+avxvnni", ("vfmadd.*ymm", "vpdpbusd.*ymm")),
    "Arm": (_AVX2, (r"fmla.*\.4s", r"fcvtl.*\.4s", r"smull.*\.4s", "prfm")),
}
# Routines that LLVM calls where a processor lacks an instruction, and that Numba does not have.
_MISSING_ROUTINE = re.compile(r"__(extend|trunc)\w+2|__gnu_[fh]2[fh]_ieee")


def _configs() -> list[ModelConfig]:
    """Small models that between them call every kernel that any family does."""
    from msgspec.structs import replace

    from lwt_engine.diagnostics.untrained import LWT_80M, MAMBA2_130M, MICROGPT, QWEN3_5_0_8B
    from lwt_engine.shared.configs.lfm2 import Lfm2Config
    from lwt_engine.shared.configs.nemotron_h import NemotronHConfig
    from lwt_engine.shared.configs.rope import Rope

    qwen = replace(QWEN3_5_0_8B.reduced(), vocab_size=64, dim=64, window=64)
    shared = "vocab_size", "dim", "layers", "heads", "kv_heads", "head_dim", "window"
    ends = "bos_token_id", "eos_token_id"
    sizes = {name: getattr(qwen, name) for name in shared + ends}
    return [
        replace(LWT_80M.reduced(), vocab_size=64, qk_map="elu+1"),
        replace(MAMBA2_130M.reduced(), vocab_size=64),
        MICROGPT,
        qwen,
        Lfm2Config(
            model_type="lfm2",
            layer_types=("conv", "full_attention"),
            intermediate_size=64,
            rope=Rope(rope_theta=1e6),
            **sizes,
        ),
        NemotronHConfig(
            model_type="nemotron_h", layer_types=("attention", "mlp"), mlp_dim=64, **sizes
        ),
    ]


def _assembly(target: str) -> str:
    """Run in a process whose Numba was told of the target."""
    import llvmlite.binding as llvm

    from lwt_engine.devices.backends import cpu_backend
    from lwt_engine.devices.sizing import start_engine
    from lwt_engine.diagnostics.untrained import save_untrained
    from lwt_engine.ops.cpu.jit import Kernel

    with tempfile.TemporaryDirectory() as scratch:
        for config in _configs():
            start_engine(save_untrained(Path(scratch), config), cpu_backend(1, "int8"), 1 << 30, 1)
    if target != "Arm":
        return "".join(function._library.get_asm_str() for function in Kernel.compiled.values())
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine("neoverse-n1")
    modules = [llvm.parse_assembly(f.inspect_llvm()) for f in Kernel.compiled.values()]
    for module in modules:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return "".join(map(machine.emit_assembly, modules))


def _check(target: str) -> str:
    features, instructions = TARGETS[target]
    command = [sys.executable, "-m", __spec__.name, target]
    with tempfile.TemporaryDirectory() as cache:
        told = {
            "NUMBA_CPU_NAME": "x86-64",
            "NUMBA_CPU_FEATURES": features,
            "NUMBA_CACHE_DIR": cache,
        }
        assembly = subprocess.check_output(command, env=os.environ | told, text=True)
    if absent := [pattern for pattern in instructions if not re.search(pattern, assembly)]:
        raise SystemExit(f"The kernels for {target} have no {', '.join(absent)}.")
    if routine := _MISSING_ROUTINE.search(assembly):
        raise SystemExit(f"The kernels for {target} call {routine[0]}.")
    return f"{target}: compiled, with {', '.join(instructions)}"


if __name__ == "__main__":
    if sys.argv[1:]:
        print(_assembly(sys.argv[1]))
    else:
        print(*ThreadPoolExecutor(2).map(_check, TARGETS), sep="\n")

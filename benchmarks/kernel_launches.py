"""The launches that a GPU engine records for models of published sizes, with no weights read."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from lwt_engine.devices.backends import Gpu, gpu_backend
from lwt_engine.devices.sizing import pool_size
from lwt_engine.diagnostics.untrained import LWT_80M, MAMBA2_130M, MICROGPT, QWEN3_5_0_8B
from lwt_engine.engine import Engine
from lwt_engine.models.base import Loader
from lwt_engine.models.families import FAMILIES, tensor_shapes
from lwt_engine.ops.gpu.matmul import Matrix
from lwt_engine.ops.gpu.program import Launch, Program
from lwt_engine.ops.interface import CPU
from lwt_engine.ops.quantization import BLOCK
from lwt_engine.shared.configs.base import ModelConfig
from lwt_engine.shared.configs.granite import GraniteConfig
from lwt_engine.shared.configs.lfm2 import Lfm2Config
from lwt_engine.shared.configs.llama import LlamaConfig
from lwt_engine.shared.configs.nemotron_h import NemotronHConfig
from lwt_engine.shared.configs.rope import Rope
from lwt_engine.shared.settings import DEFAULT_POOL_BYTES, WeightFormat

# A pool over 2 GiB is addressed with other instructions.
_LARGE_POOL_BYTES = 6 << 30


class CheckedModel(NamedTuple):
    config: ModelConfig
    weights: WeightFormat = "float16"


_TOKEN_IDS: dict[str, Any] = {"bos_token_id": 0, "eos_token_id": 0}
_WIRED = replace(LWT_80M, layers=1, gate="channel", merge="sum", router_softmax="all")
_QWEN3_5_27B = replace(
    QWEN3_5_0_8B.reduced(), dim=5120, mlp_dim=17408, heads=24, kv_heads=4, linear_num_value_heads=48
)
_LFM2_1_2B = Lfm2Config(
    model_type="lfm2",
    vocab_size=65536,
    dim=2048,
    intermediate_size=12288,
    layers=2,
    layer_types=("conv", "full_attention"),
    heads=32,
    kv_heads=8,
    head_dim=64,
    rope=Rope(rope_theta=1e6),
    **_TOKEN_IDS,
)
_GRANITE_H_350M = GraniteConfig(
    model_type="granitemoehybrid",
    vocab_size=100352,
    dim=768,
    mlp_dim=2048,
    layers=2,
    layer_types=("mamba", "attention"),
    heads=12,
    kv_heads=4,
    head_dim=64,
    window=32768,
    mamba_n_heads=48,
    mamba_d_state=128,
    embedding_multiplier=12.0,
    **_TOKEN_IDS,
)
_NEMOTRON_H_4B = NemotronHConfig(
    model_type="nemotron_h",
    vocab_size=131072,
    dim=3136,
    mlp_dim=12544,
    layers=3,
    layer_types=("mamba", "attention", "mlp"),
    heads=40,
    kv_heads=8,
    head_dim=128,
    window=262144,
    mamba_num_heads=96,
    mamba_head_dim=80,
    **_TOKEN_IDS,
)
_SMOLLM2_135M = LlamaConfig(
    model_type="llama",
    vocab_size=49152,
    dim=576,
    mlp_dim=1536,
    layers=1,
    heads=9,
    kv_heads=3,
    head_dim=64,
    window=8192,
    rope=Rope(rope_theta=1e5),
    **_TOKEN_IDS,
)
MODELS = {
    "LWT-80M": CheckedModel(LWT_80M),
    "LWT-80M in int8": CheckedModel(LWT_80M.reduced(), "int8"),
    "another wiring": CheckedModel(replace(_WIRED, qk_map="silu", head_norm="each_bank")),
    "Mamba-2": CheckedModel(MAMBA2_130M.reduced()),
    "microgpt": CheckedModel(MICROGPT),
    "Qwen3.5-0.8B": CheckedModel(QWEN3_5_0_8B.reduced()),
    "Qwen3.5-0.8B in int8": CheckedModel(QWEN3_5_0_8B.reduced(), "int8"),
    "Qwen3.5-27B": CheckedModel(_QWEN3_5_27B),
    "Qwen3.5-27B in int8": CheckedModel(_QWEN3_5_27B, "int8"),
    "LFM2.5-1.2B": CheckedModel(_LFM2_1_2B),
    "Granite-4.0-H-350M": CheckedModel(_GRANITE_H_350M),
    "Nemotron-3-Nano-4B": CheckedModel(_NEMOTRON_H_4B),
    "SmolLM2-135M": CheckedModel(_SMOLLM2_135M),
}


class _EmptyMatrices(Loader[Matrix]):
    """Their memory is never touched, so a model of any size takes almost none."""

    def matrix_in_order(
        self, names: Sequence[str], order: Tensor | None, dtype: torch.dtype | None = None
    ) -> Matrix:
        parts = [self._read(name) for name in names]
        *outputs, inputs = sum(map(len, parts)), *parts[0].shape[1:]
        values = torch.empty(
            *outputs, inputs, dtype=dtype or self._dtype or self._ops.weight_format
        )
        if values.dtype != torch.int8:
            return Matrix(values)
        return Matrix(values, torch.empty(*outputs, -(-inputs // BLOCK), dtype=torch.float16))


def recorded_launches(model: CheckedModel) -> Iterator[Launch]:
    config, shapes = model.config, tensor_shapes(model.config)
    backend = gpu_backend(Gpu(CPU, "absent", "any"), "kernels", model.weights)
    loaded = FAMILIES[config.model_type](
        config, lambda name: torch.zeros(()).expand(shapes[name]), backend.ops, _EmptyMatrices
    )
    for pool_bytes in (DEFAULT_POOL_BYTES, _LARGE_POOL_BYTES):
        size = pool_size(config, pool_bytes, slots=None)
        runner = Engine(loaded, size.slots, backend.prefill_budget, pages=size.pages).runner
        for program in (runner.decode, runner.mixed, runner.rescore):
            assert isinstance(program, Program)
            for stage in program.stages:
                for bucket in stage.buckets:
                    yield from bucket.launches

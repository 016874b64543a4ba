"""Models with random weights, for checks and timings. Speed does not depend on training."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file

from lwt_engine.models.checkpoint import save_config
from lwt_engine.models.families import FAMILIES, tensor_shapes
from lwt_engine.shared.configs.base import ModelConfig
from lwt_engine.shared.configs.decoder import DecoderConfig
from lwt_engine.shared.configs.lwt import LWTConfig
from lwt_engine.shared.configs.mamba2 import Mamba2Config
from lwt_engine.shared.configs.microgpt import MicroGPTConfig
from lwt_engine.shared.configs.qwen3_5 import Qwen35Config
from lwt_engine.shared.configs.rope import Rope
from lwt_engine.shared.files import WEIGHTS_FILE

LWT_80M = LWTConfig(
    model_type="lwt",
    format=1,
    vocab_size=32768,
    dim=512,
    layers=12,
    heads=8,
    head_dim=64,
    banks=4,
    experts=8,
    active_experts=2,
    expert_dim=320,
    norm_eps=1e-5,
    bos_token_id=0,
    eos_token_id=0,
)
MAMBA2_130M = Mamba2Config(
    model_type="mamba2",
    vocab_size=50288,
    dim=768,
    layers=24,
    heads=24,
    groups=1,
    tie_word_embeddings=True,
    eos_token_id=0,
)
QWEN3_5_0_8B = Qwen35Config(
    model_type="qwen3_5",
    vocab_size=248320,
    dim=1024,
    mlp_dim=3584,
    layers=24,
    layer_types=("linear_attention", "linear_attention", "linear_attention", "full_attention") * 6,
    heads=8,
    kv_heads=2,
    head_dim=256,
    rope=Rope(rope_theta=1e7, partial_rotary_factor=0.25),
    window=262144,
    linear_num_value_heads=16,
    tie_word_embeddings=True,
    bos_token_id=0,
    eos_token_id=0,
)
MICROGPT = MicroGPTConfig(
    model_type="microgpt",
    format=1,
    vocab_size=27,
    layers=1,
    bos_token_id=26,
    eos_token_id=26,
    dim=16,
    mlp_dim=64,
    window=16,
)


def untrained_weights(config: ModelConfig) -> dict[str, torch.Tensor]:
    """The same every time."""
    return dict(_random_tensors(config))


def save_untrained(folder: Path, config: ModelConfig) -> Path:
    """With no tokenizer. Each tensor is rounded as it is made, so this takes little memory."""
    save_config(folder, config)
    dtype = FAMILIES[config.model_type].matrix_type or torch.float16
    weights = {name: weight.to(dtype) for name, weight in _random_tensors(config)}
    save_file(weights, folder / WEIGHTS_FILE)
    # It is written for its owner alone, and a container may serve it as another user.
    shutil.copymode(folder / "config.json", folder / WEIGHTS_FILE)
    return folder


def _random_tensors(config: ModelConfig) -> Iterator[tuple[str, torch.Tensor]]:
    generator = torch.Generator().manual_seed(0)
    gain_offset = config.gain_offset if isinstance(config, DecoderConfig) else 0
    for name, shape in tensor_shapes(config).items():
        noise = torch.randn(shape, generator=generator)
        if "norm" in name:
            yield name, (1 if "linear_attn.norm" in name else 1 - gain_offset) + 0.1 * noise
        elif name.endswith(("gate_bias", "dt_bias")):
            # Either way, a state lasts some tokens.
            yield name, noise + (2 if name.endswith("gate_bias") else -2)
        else:
            yield name, noise.div_(shape[-1] ** 0.5)

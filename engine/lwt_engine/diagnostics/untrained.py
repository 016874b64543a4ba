"""Models with random weights, for checks and timings. Speed does not depend on training."""

from pathlib import Path

import torch

from lwt_engine.models.checkpoint import save_model
from lwt_engine.models.families import tensor_shapes
from lwt_engine.shared.configs.base import ModelConfig
from lwt_engine.shared.configs.lwt import LWTConfig
from lwt_engine.shared.configs.mamba2 import Mamba2Config
from lwt_engine.shared.configs.microgpt import MicroGPTConfig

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
    generator = torch.Generator().manual_seed(0)

    def random_tensor(name: str, shape: tuple[int, ...]) -> torch.Tensor:
        noise = torch.randn(shape, generator=generator)
        if "norm" in name:
            return 1 + 0.1 * noise
        if name.endswith(("gate_bias", "dt_bias")):
            # Either way, a state lasts some tokens.
            return noise + (2 if name.endswith("gate_bias") else -2)
        return noise.div_(shape[-1] ** 0.5)

    return {name: random_tensor(name, shape) for name, shape in tensor_shapes(config).items()}


def save_untrained(folder: Path, config: ModelConfig) -> Path:
    """With no tokenizer."""
    save_model(folder, config, untrained_weights(config))
    return folder

"""Small random models that `transformers` makes and saves, in awkward shapes."""

import torch
import transformers

_COMMON = {
    "vocab_size": 331,
    "hidden_size": 60,
    "intermediate_size": 76,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 600,
    "eos_token_id": 2,
}
_LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 100,
}
_QWEN = {
    "num_hidden_layers": 4,
    "full_attention_interval": 2,
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 12,
    "rms_norm_eps": 0.02,
}
_GRANITE = {
    "num_local_experts": 0,
    "shared_intermediate_size": 52,
    "embedding_multiplier": 2.5,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.7,
    "rms_norm_eps": 0.02,
    "mamba_n_heads": 6,
    "mamba_d_state": 12,
    "mamba_chunk_size": 32,
}
VARIANTS = {
    "llama": ("llama", {"num_hidden_layers": 2, "tie_word_embeddings": True}),
    "llama3": (
        "llama",
        {
            "num_hidden_layers": 2,
            "head_dim": 22,
            "rope_parameters": _LLAMA3,
            "attention_bias": True,
            "mlp_bias": True,
            "rms_norm_eps": 0.02,
        },
    ),
    "qwen3_5": ("qwen3_5", _QWEN | {"tie_word_embeddings": True}),
    "qwen3_5_text": (
        "qwen3_5_text",
        _QWEN | {"attention_bias": True, "partial_rotary_factor": 0.5, "linear_conv_kernel_dim": 3},
    ),
    "lfm2": (
        "lfm2",
        {
            "num_hidden_layers": 3,
            "full_attn_idxs": [1],
            "block_multiple_of": 12,
            "block_ffn_dim_multiplier": 1.3,
            "conv_bias": True,
            "norm_eps": 0.02,
        },
    ),
    "granite": (
        "granitemoehybrid",
        _GRANITE
        | {
            "num_hidden_layers": 3,
            "layer_types": ["mamba", "attention", "mamba"],
            "tie_word_embeddings": True,
        },
    ),
    "granite_rope": (
        "granitemoehybrid",
        _GRANITE
        | {
            "num_hidden_layers": 2,
            "layer_types": ["attention", "mamba"],
            "position_embedding_type": "rope",
            "attention_bias": True,
            "mamba_proj_bias": True,
            "mamba_conv_bias": False,
            "mamba_n_groups": 3,
            "time_step_limit": (0.05, 0.5),
        },
    ),
    "nemotron_h": (
        "nemotron_h",
        {
            "hybrid_override_pattern": "M-*M*-",
            "head_dim": 14,
            "mamba_num_heads": 4,
            "mamba_head_dim": 10,
            "n_groups": 2,
            "ssm_state_size": 12,
            "chunk_size": 32,
            "mlp_bias": True,
            "layer_norm_epsilon": 0.02,
        },
    ),
}
_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}


def random_model(variant, **changes):
    """No gain is 1 and no bias is 0. Weights are exact in float16."""
    torch.manual_seed(0)
    family, keys = VARIANTS[variant]
    keys = _COMMON | keys | changes
    if family == "qwen3_5":
        tied = keys["tie_word_embeddings"]
        config = transformers.Qwen3_5Config(
            text_config=keys, vision_config=_VISION, tie_word_embeddings=tied
        )
        model = transformers.Qwen3_5ForConditionalGeneration(config)
    else:
        config = transformers.AutoConfig.for_model(family, **keys)
        model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.eval().requires_grad_(False).named_parameters():
        noise = torch.randn_like(weight)
        if weight.dim() > 1:
            weight.copy_(noise / weight.shape[-1] ** 0.5)
        elif name.endswith(("A_log", "dt_bias")):
            # Slow decay, so that a wrong state shows many tokens later.
            weight.copy_(noise - 1.5)
        else:
            weight.add_(0.3 * noise)
        weight.copy_(weight.half())
    return model


def logprobs_by(model, text):
    """Of all but the first token."""
    logprobs = model(torch.tensor([text]), use_cache=False).logits[0].log_softmax(1)
    return logprobs[range(len(text) - 1), text[1:]].tolist()

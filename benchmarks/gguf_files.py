"""One of our Mamba-2 or Qwen3.5 folders as a GGUF file with no tokenizer, for llama.cpp."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from safetensors import safe_open

from lwt_engine.shared.configs.mamba2 import Mamba2Config
from lwt_engine.shared.configs.qwen3_5 import Qwen35Config
from lwt_engine.shared.configs.read import read_config
from lwt_engine.shared.files import WEIGHTS_FILE
from lwt_engine.shared.settings import WeightFormat

_TYPES = {"float16": gguf.GGMLQuantizationType.F16, "int8": gguf.GGMLQuantizationType.Q8_0}

# llama.cpp's names, and the checkpoint's.
_QWEN_MLP = {f"ffn_{role}": f"mlp.{role}_proj" for role in ("gate", "up", "down")}
_QWEN_MATRICES = {
    "full_attention": {
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_output": "self_attn.o_proj",
    },
    "linear_attention": {
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_out": "linear_attn.out_proj",
    },
}

Read = Callable[[str], np.ndarray]


class Entry(NamedTuple):
    """Under llama.cpp's name and in its shape."""

    name: str
    values: np.ndarray
    is_matrix: bool = False


def _describe_mamba2(writer: gguf.GGUFWriter, config: Mamba2Config) -> None:
    writer.add_context_length(1 << 20)
    writer.add_feed_forward_length(0)
    writer.add_ssm_conv_kernel(config.conv_kernel)
    writer.add_ssm_inner_size(config.inner_dim)
    writer.add_ssm_state_size(config.state_size)
    writer.add_ssm_time_step_rank(config.heads)
    writer.add_ssm_group_count(config.groups)


def _mamba2_tensors(read: Read, config: Mamba2Config) -> Iterator[Entry]:
    yield Entry("token_embd.weight", read("backbone.embeddings.weight"), is_matrix=True)
    yield Entry("output_norm.weight", read("backbone.norm_f.weight"))
    for index in range(config.layers):
        at, block = f"backbone.layers.{index}.", f"blk.{index}."
        for side in ("in", "out"):
            matrix = read(f"{at}mixer.{side}_proj.weight")
            yield Entry(f"{block}ssm_{side}.weight", matrix, is_matrix=True)
        for name, values in (
            ("attn_norm.weight", read(at + "norm.weight")),
            ("ssm_conv1d.weight", read(at + "mixer.conv1d.weight")[:, 0]),
            ("ssm_conv1d.bias", read(at + "mixer.conv1d.bias")),
            ("ssm_dt.bias", read(at + "mixer.dt_bias")),
            ("ssm_a", -np.exp(read(at + "mixer.A_log"))[:, None]),
            ("ssm_d", read(at + "mixer.D")[:, None]),
            ("ssm_norm.weight", read(at + "mixer.norm.weight").reshape(config.groups, -1)),
        ):
            yield Entry(block + name, values)


def _describe_qwen(writer: gguf.GGUFWriter, config: Qwen35Config) -> None:
    heads, turned = config.linear_num_value_heads, config.rope.channels(config.head_dim)
    if heads != config.linear_num_key_heads:
        raise ValueError("llama.cpp orders value heads that share a key head in another way.")
    writer.add_context_length(config.window)
    writer.add_feed_forward_length(config.mlp_dim)
    writer.add_uint32(
        "qwen35.full_attention_interval", config.layer_types.index("full_attention") + 1
    )
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_freq_base(config.rope.rope_theta)
    writer.add_rope_dimension_count(turned)
    # In text, time, height and width are all the token's position.
    pairs = turned // 2
    writer.add_rope_dimension_sections([(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0])
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_inner_size(heads * config.linear_value_head_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_group_count(heads)


def _qwen_tensors(read: Read, config: Qwen35Config) -> Iterator[Entry]:
    """llama.cpp holds each norm's whole gain, where the checkpoint mostly holds it less 1."""
    root = "model.language_model."
    yield Entry("token_embd.weight", read(root + "embed_tokens.weight"), is_matrix=True)
    yield Entry("output_norm.weight", 1 + read(root + "norm.weight"))
    for index, kind in enumerate(config.layer_types):
        at, block = f"{root}layers.{index}.", f"blk.{index}."
        for theirs, ours in (_QWEN_MATRICES[kind] | _QWEN_MLP).items():
            yield Entry(f"{block}{theirs}.weight", read(f"{at}{ours}.weight"), is_matrix=True)
        norms = {"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"}
        if kind == "full_attention":
            norms |= {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
        else:
            yield Entry(block + "ssm_conv1d.weight", read(at + "linear_attn.conv1d.weight")[:, 0])
            yield Entry(block + "ssm_dt.bias", read(at + "linear_attn.dt_bias"))
            yield Entry(block + "ssm_a", -np.exp(read(at + "linear_attn.A_log")))
            yield Entry(block + "ssm_norm.weight", read(at + "linear_attn.norm.weight"))
        for theirs, ours in norms.items():
            yield Entry(f"{block}{theirs}.weight", 1 + read(f"{at}{ours}.weight"))


def write_gguf(folder: Path, weights: WeightFormat) -> Path:
    """The model's head must be tied."""
    config, path = read_config(folder), folder / f"{weights}.gguf"
    checkpoint: Any = safe_open(folder / WEIGHTS_FILE, "numpy")

    def read(name: str) -> np.ndarray:
        return np.array(checkpoint.get_tensor(name), np.float32)

    if isinstance(config, Mamba2Config):
        writer, tensors = gguf.GGUFWriter(path, "mamba2"), _mamba2_tensors(read, config)
        _describe_mamba2(writer, config)
    else:
        assert isinstance(config, Qwen35Config)
        writer, tensors = gguf.GGUFWriter(path, "qwen35"), _qwen_tensors(read, config)
        _describe_qwen(writer, config)
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.layers)
    writer.add_embedding_length(config.dim)
    writer.add_head_count(config.heads)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_tokenizer_model("none")
    for name, values, is_matrix in tensors:
        kind = _TYPES[weights] if is_matrix else gguf.GGMLQuantizationType.F32
        stored = gguf.quants.quantize(np.ascontiguousarray(values), kind)
        writer.add_tensor(name, stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path

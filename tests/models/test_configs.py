"""A key that changes the arithmetic is honoured or refused by name."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from lwt_engine.diagnostics.untrained import QWEN3_5_0_8B
from lwt_engine.errors import ModelError
from lwt_engine.models.families import parameter_count, tensor_shapes
from lwt_engine.shared.configs.read import CONFIGS, read_config
from lwt_engine.shared.configs.rope import Rope
from tests.helpers.families import TINY_CONFIGS

ATTENDING = "llama", "qwen3_5", "lfm2", "granitemoehybrid", "nemotron_h"
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """A tiny config with these keys changed. None takes one away."""
    folder = tmp_path_factory.mktemp("config")

    def read(family, **changes):
        keys = TINY_CONFIGS[family].published()
        keys.get("text_config", keys).update(changes)
        (folder / "config.json").write_text(json.dumps(keys))
        return read_config(folder)

    return read


def test_every_family_has_a_tiny_config_that_reads_back(read):
    assert {*TINY_CONFIGS, "qwen3_5_text"} == set(CONFIGS)
    assert {family: read(family) for family in TINY_CONFIGS} == TINY_CONFIGS


def test_the_sizes_of_qwen3_5_0_8b():
    config = QWEN3_5_0_8B
    assert parameter_count(config) == 752_393_024
    assert config.state_bytes == 18 * 4 * (16 * 128 * 128 + 3 * 6144)
    assert config.kv.bytes_per_token == 12 * 1024
    assert config.gated_layers == [layer for layer in range(24) if layer % 4 != 3]
    assert config.reduced().layer_types == ("linear_attention", "full_attention")


def test_the_parts_of_a_hybrids_state_start_on_cache_lines_and_mamba2s_have_no_gaps():
    odd = replace(TINY_CONFIGS["nemotron_h"], mamba_head_dim=5, ssm_state_size=3)
    assert odd.state_offsets == [0, 64, 160]
    assert replace(TINY_CONFIGS["mamba2"], head_dim=5, state_size=3).state_shape == (1, 60 + 78)
    assert TINY_CONFIGS["llama"].state_shape == (0,)


@pytest.mark.parametrize(
    ("families", "key", "value"),
    [
        ((*ATTENDING, "mamba2"), "quantization_config", {"quant_method": "fp8"}),
        (ATTENDING, "sliding_window", 128),
        (ATTENDING, "is_causal", False),
        (ATTENDING, "per_layer_config", {"0": {"head_dim": 8}}),
        (ATTENDING, "num_experts", 4),
        (ATTENDING, "num_key_value_heads", 3),
        (ATTENDING[:4], "rope_scaling", {"rope_type": "yarn", "factor": 4}),
        (ATTENDING[:4], "rope_scaling", {"type": "linear", "factor": 4}),
        (ATTENDING[:4], "rope_parameters", {"full_attention": {"rope_theta": 5}}),
        (ATTENDING[:4], "rope_parameters", {"rope_type": "llama3"}),
        (ATTENDING[:4], "layer_types", ["sliding_attention"] * 2),
        (ATTENDING[1:4], "num_hidden_layers", 5),
        (ATTENDING[:4], "num_hidden_layers", 10**12),
        (["llama", "qwen3_5", "granitemoehybrid", "mamba2"], "hidden_act", "gelu"),
        (["llama", "lfm2"], "partial_rotary_factor", 0.5),
        (["llama", "lfm2", "qwen3_5"], "head_dim", 15),
        (["llama"], "rope_interleaved", True),
        (["qwen3_5"], "attn_output_gate", False),
        (["qwen3_5"], "output_gate_type", "sigmoid"),
        (["qwen3_5"], "linear_num_key_heads", 3),
        (["lfm2"], "block_use_swiglu", False),
        (["granitemoehybrid"], "num_local_experts", 64),
        (["granitemoehybrid"], "num_local_experts", None),
        (["granitemoehybrid"], "position_embedding_type", "alibi"),
        (["granitemoehybrid"], "mamba_d_head", 7),
        (["granitemoehybrid"], "residual_multiplier", 0),
        (["granitemoehybrid"], "residual_multiplier", 1e-300),
        (["nemotron_h"], "layers_block_type", ["mamba", "moe"]),
        (["nemotron_h"], "mlp_hidden_act", "gelu"),
        (["nemotron_h"], "mamba_hidden_act", "relu"),
        (["nemotron_h"], "attention_bias", True),
        (["nemotron_h", "granitemoehybrid", "mamba2"], "time_step_limit", [0, math.nan]),
        (["nemotron_h", "granitemoehybrid", "mamba2"], "time_step_limit", [math.inf, math.inf]),
        (["mamba2"], "time_step_limit", [2, 1]),
    ],
)
def test_what_is_not_served_is_refused_by_name(read, families, key, value):
    for family in families:
        with pytest.raises(ModelError, match=key):
            read(family, **{key: value})


def test_nemotrons_experts_are_refused(read):
    with pytest.raises(ModelError, match="hybrid_override_pattern holds 'E'"):
        read("nemotron_h", layers_block_type=None, hybrid_override_pattern="ME*")


@pytest.mark.parametrize("family", TINY_CONFIGS)
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_no_number_may_be_infinite_or_nan(read, family, value):
    keys = TINY_CONFIGS[family].published()
    keys = keys.get("text_config", keys)
    for key in (key for key in keys if isinstance(keys[key], float)):
        with pytest.raises(ModelError, match=key):
            read(family, **{key: value})
    if "rope_parameters" in keys:
        with pytest.raises(ModelError, match="rope_theta"):
            read(family, rope_parameters=None, rope_theta=value)


def test_older_spellings_mean_the_same(read):
    scaling = LLAMA3 | {"original_max_position_embeddings": 64}
    older = {
        "rope_parameters": None,
        "rope_theta": 500,
        "rope_scaling": scaling | {"type": "llama3"},
    }
    assert read("llama", **older).rope == Rope(rope_theta=500, rope_type="llama3", **scaling)
    assert read("llama", sliding_window=9, use_sliding_window=False) == TINY_CONFIGS["llama"]
    assert read("qwen3_5", rope_parameters=None).rope.partial_rotary_factor == 0.25
    older = {"rope_parameters": None, "partial_rotary_factor": 0.5, "layer_types": None}
    assert read("qwen3_5", **older, full_attention_interval=2) == TINY_CONFIGS["qwen3_5"]
    lfm2 = read("lfm2", layer_types=None, full_attn_idxs=[0], block_ff_dim=100, tie_embedding=False)
    assert lfm2.layer_types == ("full_attention", "conv")
    assert (lfm2.mlp_dim, lfm2.tie_word_embeddings) == (80, False)
    older = {"layers_block_type": None, "hybrid_override_pattern": "*-M-", "mamba_d_conv": 3}
    nemotron = read("nemotron_h", **older)
    assert (nemotron.layers, nemotron.gated_layers, nemotron.conv_kernel) == (4, [2], 3)


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 9) | st.floats() | st.sampled_from(["", "M", "x"]),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(st.just("type"), values),
    max_leaves=3,
)


@pytest.mark.parametrize("family", ATTENDING)
@given(data=st.data())
def test_any_value_gives_a_config_or_a_message(read, family, data):
    keys = TINY_CONFIGS[family].published()
    names = [*keys.get("text_config", keys), "rope_scaling", "full_attn_idxs", "theta"]
    changes = data.draw(st.dictionaries(st.sampled_from(names), _VALUES, max_size=2))
    try:
        assert tensor_shapes(read(family, **changes))
    except ModelError as error:
        assert "config.json" in str(error)  # noqa: PT017

"""Names, shapes and folding: all of an import that needs no loss."""

from itertools import product

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from safetensors.torch import save_file

from lwt_engine.diagnostics.untrained import LWT_80M, untrained_weights
from lwt_engine.errors import ModelError
from lwt_engine.models.lwt import LWT
from lwt_server.importing.folding import Checkpoint
from lwt_server.importing.importer import read_roles
from lwt_server.importing.roles import guess_roles
from lwt_server.importing.wiring import Candidate, Overrides, search_space
from tests.helpers.import_disguises import ROLES, STYLES, Disguise, disguised
from tests.helpers.oracle import logprobs_of

SMALL = replace(LWT_80M, vocab_size=50, dim=8, layers=2, heads=2, head_dim=4, expert_dim=5)
STORAGES = "apart", "stacked", "flattened", "joined"
TOKENS = [3, 41, 7, 7, 19]
# Shrinking one of these takes minutes.
UNSHRUNK = [Phase.generate]

disguises = st.builds(
    Disguise,
    style=st.sampled_from(list(STYLES)),
    mixer_transposed=st.booleans(),
    experts_transposed=st.booleans(),
    experts=st.sampled_from(STORAGES),
    banks=st.sampled_from(STORAGES),
    qkv=st.sampled_from(["apart", "whole", "by_head"]),
    heads_outermost=st.booleans(),
    tied_head=st.booleans(),
    first_layer=st.sampled_from([0, 1]),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
)


@st.composite
def authors_models(draw, sizes, device="cpu"):
    """A config, what it has no key for, and weights with their shared or absent tensors."""

    def one_of(*values):
        return draw(st.sampled_from(values))

    config = replace(LWT_80M, **draw(sizes))
    channels = config.heads * config.head_dim
    merge = one_of("concat", "sum", *(["bare_sum"] if channels == config.dim else []))
    config = replace(
        config,
        merge=merge,
        gate=one_of("head", "channel"),
        qk_map=one_of("none", "silu", "elu+1", "l2"),
        head_norm=one_of("none", "each_bank", *([] if merge == "concat" else ["after_sum"])),
        router_softmax=one_of("chosen", "all"),
    )
    folded = {
        "gate_sign": one_of("sigmoid", "exp_softplus"),
        "q_scale": one_of("1/sqrt_k", "1"),
        "sum_scale": "1" if merge == "concat" else one_of("1", "1/banks"),
    }
    gates = one_of(None, config.banks)
    gains = one_of(None, 0)
    kept = {
        "gate": gates,
        "gate_bias": one_of(gates, config.banks, 0),
        "head_norm": 0 if gains == 0 else one_of(None, channels, config.head_dim, 0),
        **dict.fromkeys(["mix_norm", "moe_norm", "final_norm"], gains),
        "premix_norm": one_of(None, 1, 0),
    }
    if device == "meta":
        weights = {n: torch.empty(s, device=device) for n, s in LWT.tensor_shapes(config).items()}
    else:
        # Rounded so that every type holds them.
        weights = {n: (w * 32).round() / 32 for n, w in untrained_weights(config).items()}
    cut = {name: w[: kept.get(name.split(".")[-1])] for name, w in weights.items()}
    return config, folded, {name: w.squeeze(0) for name, w in cut.items() if len(w)}


# The published model has D = H·K and E = H. Small ones add B·H = E, H = B, K = D and X = D.
small_sizes = st.fixed_dictionaries(
    {
        "vocab_size": st.just(50),
        "layers": st.sampled_from([1, 2, 3]),
        "dim": st.sampled_from([6, 12, 24]),
        "head_dim": st.just(6),
        "heads": st.sampled_from([1, 2, 4]),
        "experts": st.sampled_from([4, 8]),
        "expert_dim": st.sampled_from([5, 12, 18]),
    }
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("foreign") / "lwt.safetensors"


def candidates(path, tensors, overrides):
    path.unlink(missing_ok=True)
    save_file(tensors, path)
    guess = read_roles(path, overrides)
    space = search_space(guess, overrides)
    everyone = (Candidate(*values) for values in product(*space.values()))
    return Checkpoint(path, guess, overrides, 0, False), everyone


@settings(max_examples=120, phases=UNSHRUNK)
@given(authors_models(small_sizes), disguises)
def test_some_layout_computes_what_the_authors_model_does(path, model, how):
    config, folded, weights = model
    keys = msgspec.to_builtins(config) | folded
    expected = logprobs_of(keys, {name: w.numpy() for name, w in weights.items()}, TOKENS)
    wiring = folded | {key: keys[key] for key in ("qk_map", "head_norm", "router_softmax")}
    overrides = Overrides(head_dim=config.head_dim, choices=wiring)
    checkpoint, everyone = candidates(path, disguised(config, weights, how), overrides)

    def error(candidate):
        ours = {name: w.numpy() for name, w in checkpoint.weights(candidate).items()}
        actual = logprobs_of(msgspec.to_builtins(checkpoint.config(candidate)), ours, TOKENS)
        return np.abs(actual - expected).max()

    note(f"{config}, {how}")
    assert any(error(candidate) < 1e-4 for candidate in everyone)


@settings(max_examples=40, phases=UNSHRUNK)
@given(authors_models(st.just({"layers": 2}), "meta"), disguises)
def test_names_and_shapes_tell_the_roles_at_the_published_size(model, how):
    config, _, weights = model
    shapes = {name: tuple(w.shape) for name, w in disguised(config, weights, how).items()}
    guess = guess_roles(shapes, 64, 4, {})
    assert guess.faults() == []
    names = dict(zip(ROLES.split(), STYLES[how.style].split(), strict=True))
    right = [
        all(
            piece.strip(".") in g.pattern
            for r, g in assignment.items()
            for piece in names[r].split("#")
        )
        for assignment in guess.assignments
    ]
    # Only loss tells attention_norm from attention.norm.
    assert sorted(right) == [True] or (how.style == "llama" and sorted(right) == [False, True])
    sizes = guess.sizes
    assert (sizes.dim, sizes.heads, sizes.experts, sizes.expert_dim) == (512, 8, 8, 320)


@pytest.mark.parametrize("style", STYLES)
def test_twelve_layers_of_eleven_experts_stay_in_order(path, style):
    config = replace(SMALL, layers=12, experts=11)
    weights = untrained_weights(config)
    tensors = disguised(config, weights, Disguise(style, experts="apart", dtype=torch.float32))
    checkpoint, everyone = candidates(path, tensors, Overrides(head_dim=4))
    likeliest = next(everyone)
    assert checkpoint.config(likeliest) == config
    torch.testing.assert_close(checkpoint.weights(likeliest), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("ours", "theirs", "shape"),
    [
        ("embed", "lm_head.weight", (50, 8)),
        ("head_norm", "head_norm", (-1, 6)),
        ("head_norm", "subln", (-1,)),
        ("gate_bias", "gate_bias", (-1, 6)),
        ("gate_bias", "bgate", (-1,)),
        ("gate_bias", "decayb", (-1,)),
    ],
)
def test_one_tensor_may_have_another_name_or_shape(path, ours, theirs, shape):
    config = replace(SMALL, head_dim=6, gate="channel", head_norm="each_bank")
    weights = {name: w.float() for name, w in untrained_weights(config).items()}
    tensors = {
        name.replace(ours, theirs): w.reshape(shape) if name.endswith(ours) else w
        for name, w in weights.items()
    }
    checkpoint, everyone = candidates(path, tensors, Overrides(head_dim=6))
    torch.testing.assert_close(checkpoint.weights(next(everyone)), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("role", "name"),
    [("mix_norm", "state_norm"), ("mix_norm", "bank_norm"), ("moe_norm", "norm_out")],
)
def test_a_layers_own_norm_is_not_taken_for_a_head_norm(role, name):
    shapes = {n.replace(role, name): s for n, s in LWT.tensor_shapes(LWT_80M).items()}
    [assignment] = guess_roles(shapes, 64, 4, {}).assignments
    assert assignment[role].pattern == f"layers.*.{name}"


def test_norm_out_may_be_the_experts_norm_beside_a_head_norm():
    names = {"mix_norm": "norm_in", "moe_norm": "norm_out", "head_norm": "attn.norm"}
    shapes = LWT.tensor_shapes(LWT_80M) | {f"layers.{n}.head_norm": (512,) for n in range(12)}
    for role, name in names.items():
        shapes = {n.replace(role, name): shape for n, shape in shapes.items()}
    assert any(
        all(assignment[role].pattern == f"layers.*.{name}" for role, name in names.items())
        for assignment in guess_roles(shapes, 64, 4, {}).assignments
    )


def without(ending):
    return lambda tensors: {name: w for name, w in tensors.items() if not name.endswith(ending)}


def with_tensor(name, *shape, value=1.0, dtype=torch.float16):
    return lambda tensors: tensors | {name: torch.full(shape, value, dtype=dtype)}


def in_each_layer(name, *shape):
    return lambda tensors: tensors | {f"layers.{n}.{name}": torch.ones(shape) for n in (0, 1)}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (with_tensor("pos_emb", 50, 8), r"nothing explains pos_emb \[50, 8\]"),
        (with_tensor("step"), r"nothing explains step \[\]"),
        (with_tensor("layers.0.empty", 0, 8), "nothing explains layers.0.empty"),
        (in_each_layer("attention.skip", 8), "nothing explains layers.0.attention.skip"),
        (in_each_layer("attention.q_norm", 4), "nothing explains layers.0.attention.q_norm"),
        (in_each_layer("attention.wo.bias", 8), "nothing explains layers.0.attention.wo.bias"),
        (in_each_layer("attention.conv", 8, 1, 4), "nothing explains layers.0.attention.conv"),
        (without("wk.weight"), "no tensor fits the role of k"),
        (without("1.attention.wv.weight"), r"layer 1 lacks a tensor layers\.\*\.attention\.wv"),
        (without("1.feed_forward.experts.3.w2.weight"), "layer 1 lacks a tensor .*w2"),
        (with_tensor("layers.1.feed_forward.experts.2.w2.weight", 5, 6), r"2.w2.weight is \[5, 6"),
        (with_tensor("output.weight", 50, 8), "output.weight differs from tok_embeddings"),
        (with_tensor("norm.weight", 8, value=torch.nan), "norm.weight holds NaN"),
        (with_tensor("norm.weight", 8, value=1, dtype=torch.int8), "norm.weight is torch.int8"),
        (lambda tensors: {n.replace("s.1.", "s.2."): w for n, w in tensors.items()}, "numbered"),
        (lambda _: {}, "no tensor fits the role of embed, q, k"),
    ],
)
def test_a_refusal_says_what_was_found(path, damage, message):
    tensors = disguised(SMALL, untrained_weights(SMALL), Disguise(experts="apart"))
    with pytest.raises(ModelError, match=message):
        candidates(path, damage(tensors), Overrides(head_dim=4))

"""Our tensors as other authors might name and store them."""

import shutil
from dataclasses import dataclass

import torch
from safetensors.torch import save_file

ROLES = (
    "embed lm_head final_norm | mix_norm q k v qkv gate gate_bias head_norm out "
    "moe_norm router premix premix_norm up down"
)
# A name for each of those. After the bar they follow the layer's prefix, and # is an expert's
# or a bank's index.
STYLES = {
    "transformers": (
        "model.embed_tokens.weight lm_head.weight model.norm.weight model.layers.{}. "
        "input_layernorm.weight self_attn.q_proj.weight self_attn.k_proj.weight "
        "self_attn.v_proj.weight self_attn.qkv_proj.weight self_attn.g_proj.#.weight "
        "self_attn.g_proj.#.bias self_attn.o_norm.weight self_attn.o_proj.weight "
        "post_attention_layernorm.weight mlp.gate.weight mlp.experts.#.premix_proj.weight "
        "mlp.experts.#.norm.weight mlp.experts.#.up_proj.weight mlp.experts.#.down_proj.weight"
    ),
    "llama": (
        "tok_embeddings.weight output.weight norm.weight layers.{}. attention_norm.weight "
        "attention.wq.weight attention.wk.weight attention.wv.weight attention.wqkv.weight "
        "attention.decay.#.weight attention.decay.#.bias attention.norm.weight attention.wo.weight "
        "ffn_norm.weight feed_forward.gate.weight feed_forward.experts.#.w1.weight "
        "feed_forward.experts.#.norm.weight feed_forward.experts.#.w2.weight "
        "feed_forward.experts.#.w3.weight"
    ),
    "gpt2": (
        "transformer.wte.weight lm_head.weight transformer.ln_f.weight transformer.h.{}. "
        "ln_1.weight attn.query.weight attn.key.weight attn.value.weight attn.c_attn.weight "
        "attn.forget.#.weight attn.forget.#.bias attn.ln_y.weight attn.c_proj.weight ln_2.weight "
        "mlp.router.weight mlp.#.fc1.weight mlp.#.ln.weight mlp.#.fc2.weight mlp.#.fc3.weight"
    ),
    "flat": (
        "emb head rms_final l{}_ rms1 wq wk wv wqkv wg# bg# rms_head wo rms2 wr e#_pre e#_rms "
        "e#_up e#_down"
    ),
    "rust": (
        "lwt80m/embedding lwt80m/unembed lwt80m/out_norm/gamma lwt80m/layer_{}/ norm0/gamma "
        "gla/w_q gla/w_k gla/w_v gla/w_qkv gla/bank_#/w_alpha gla/bank_#/b_alpha "
        "gla/head_norm/gamma gla/w_out norm1/gamma moe/w_gate moe/expert_#/w_premix "
        "moe/expert_#/gamma moe/expert_#/w_up moe/expert_#/w_down"
    ),
    "gguf": (
        "token_embd.weight output.weight output_norm.weight blk.{}. attn_norm.weight attn_q.weight "
        "attn_k.weight attn_v.weight attn_qkv.weight attn_gate.#.weight attn_gate.#.bias "
        "attn_sub_norm.weight attn_output.weight ffn_norm.weight ffn_gate_inp.weight "
        "ffn_premix_exps.#.weight ffn_norm_exps.#.weight ffn_up_exps.#.weight "
        "ffn_down_exps.#.weight"
    ),
    "camel": (
        "v2.TokenEmbedding v2.LMHead v2.FinalRMSNorm v2.Block{}. PreNorm Wq Wk Wv Wqkv "
        "ForgetGateW# ForgetGateB# HeadNorm Wo PostNorm Gate Expert#.PreMix Expert#.RMSNorm "
        "Expert#.Up Expert#.Down"
    ),
}


@dataclass(frozen=True)
class Disguise:
    style: str = "llama"
    mixer_transposed: bool = False
    experts_transposed: bool = False
    experts: str = "stacked"
    """Or apart, flattened (a stack of matrices as one), or joined (before any transposition)."""
    banks: str = "joined"
    """Of the gates; the same choices."""
    qkv: str = "apart"
    """Or whole, or by_head."""
    heads_outermost: bool = False
    tied_head: bool = False
    first_layer: int = 0
    dtype: torch.dtype = torch.float16


def disguised(config, weights, how):
    names = dict(zip(ROLES.split(), STYLES[how.style].split(), strict=True))
    tensors = {names[role]: weights[role] for role in ("embed", "final_norm") if role in weights}
    if how.tied_head:
        tensors[names["lm_head"]] = weights["embed"]
    for index in range(config.layers):
        ours, theirs = f"layers.{index}.", names["|"].format(index + how.first_layer)
        layer = {name.removeprefix(ours): w for name, w in weights.items() if name.startswith(ours)}
        for role, weight in _rearranged(config, layer, how).items():
            for part, tensor in _stored(config, role, weight, how):
                tensors[theirs + names[role].replace("#", part).replace("..", ".")] = tensor
    return {name: tensor.to(how.dtype).contiguous().clone() for name, tensor in tensors.items()}


def write_foreign(folder, tensors, tokenizer, name="lwt.safetensors"):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / name)
    shutil.copyfile(tokenizer, folder / "tokenizer.json")
    return folder / name


def _bank_storage(how):
    return "joined" if how.heads_outermost and how.banks == "flattened" else how.banks


def _rearranged(config, layer, how):
    def heads_first(rows, parts):
        return rows.reshape(parts, config.heads, -1).transpose(0, 1).reshape(rows.shape)

    if how.qkv != "apart":
        fused = torch.cat([layer.pop(role) for role in "qkv"])
        layer["qkv"] = heads_first(fused, 3) if how.qkv == "by_head" else fused
    if how.heads_outermost:
        for role in layer.keys() & {"gate", "gate_bias"}:
            if _bank_storage(how) == "joined" and len(layer[role]) > config.banks:
                layer[role] = heads_first(layer[role], config.banks)
        if len(layer.get("head_norm", ())) == config.banks * config.heads * config.head_dim:
            layer["head_norm"] = heads_first(layer["head_norm"], config.banks)
        if config.merge == "concat":
            layer["out"] = heads_first(layer["out"].T, config.banks).T
    return layer


def _stored(config, role, weight, how):
    of_experts = role in ("router", "premix", "premix_norm", "up", "down")
    is_matrix = not role.endswith(("norm", "bias"))
    transposed = is_matrix and (how.experts_transposed if of_experts else how.mixer_transposed)

    def turned(tensor):
        return tensor.mT if transposed else tensor

    if role.startswith("gate"):
        storage, stack = _bank_storage(how), weight.unflatten(0, (config.banks, -1))
    elif of_experts and role != "router" and weight.dim() > 1:
        storage, stack = how.experts, weight
    else:
        return [("", turned(weight))]
    return {
        "apart": [(str(index), part) for index, part in enumerate(turned(stack))],
        "stacked": [("", turned(stack))],
        "flattened": [("", turned(stack).flatten(0, 1))],
        "joined": [("", turned(stack.flatten(0, 1)))],
    }[storage]

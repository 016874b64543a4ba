"""Small models of every family, the usual tokenizers and templates, and microgpt files."""

import json

import numpy as np
from msgspec.structs import replace
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing

from benchmarks.untrained import write_untrained
from lwt_engine.diagnostics.untrained import LWT_80M, MICROGPT, save_untrained
from lwt_engine.shared.configs.granite import GraniteConfig
from lwt_engine.shared.configs.lfm2 import Lfm2Config
from lwt_engine.shared.configs.llama import LlamaConfig
from lwt_engine.shared.configs.mamba2 import Mamba2Config
from lwt_engine.shared.configs.nemotron_h import NemotronHConfig
from lwt_engine.shared.configs.qwen3_5 import Qwen35Config
from lwt_engine.shared.configs.rope import Rope
from lwt_server.pipeline import chat
from lwt_server.pipeline.conversation import messages_of
from lwt_server.schema.messages import ChatBody

MAMBA = Mamba2Config(
    model_type="mamba2",
    vocab_size=320,
    layers=1,
    dim=32,
    heads=4,
    head_dim=16,
    state_size=16,
    groups=1,
    bos_token_id=1,
    eos_token_id=0,
)
_SMALL = {"vocab_size": 330, "dim": 32, "bos_token_id": 0, "eos_token_id": 0}
_ATTENDING = _SMALL | {"heads": 4, "kv_heads": 2, "head_dim": 16, "window": 2048}
TINY_CONFIGS = {
    "lwt": replace(
        LWT_80M, **_SMALL, layers=1, heads=1, head_dim=16, banks=2, experts=4, expert_dim=8
    ),
    "mamba2": replace(MAMBA, **_SMALL),
    "microgpt": replace(MICROGPT, **_SMALL, layers=2, heads=2, window=48),
    "llama": LlamaConfig(
        model_type="llama", **_ATTENDING, layers=2, mlp_dim=48, rope=Rope(rope_theta=1e4)
    ),
    "qwen3_5": Qwen35Config(
        model_type="qwen3_5",
        **_ATTENDING,
        layers=3,
        layer_types=("linear_attention", "full_attention", "linear_attention"),
        mlp_dim=48,
        rope=Rope(rope_theta=1e4, partial_rotary_factor=0.5),
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
        tie_word_embeddings=True,
    ),
    "lfm2": Lfm2Config(
        model_type="lfm2",
        **_ATTENDING,
        layers=2,
        layer_types=("conv", "full_attention"),
        intermediate_size=64,
        block_multiple_of=16,
        rope=Rope(rope_theta=1e4),
    ),
    "granitemoehybrid": GraniteConfig(
        model_type="granitemoehybrid",
        **_ATTENDING,
        layers=2,
        layer_types=("mamba", "attention"),
        mlp_dim=48,
        mamba_n_heads=4,
        mamba_d_state=16,
        embedding_multiplier=3.0,
        residual_multiplier=0.7,
        attention_multiplier=0.2,
        logits_scaling=1.5,
    ),
    "nemotron_h": NemotronHConfig(
        model_type="nemotron_h",
        **_ATTENDING,
        layers=3,
        layer_types=("mamba", "attention", "mlp"),
        mlp_dim=48,
        mamba_num_heads=4,
        mamba_head_dim=16,
        n_groups=2,
        ssm_state_size=16,
    ),
}
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "[INST]", "[/INST]"]
ENDS = {"config.json": 0, "tokenizer_config.json": 2, "generation_config.json": 4}
ALPHABET = ["a", "b", " ", "\n", "é", "日", "😊", "\u0301"]


def _bpe(letters, space, **options):
    merges = [("H", "i"), (space, "Hi"), (space, "a"), ("a", "b"), (space, space)]
    tokens = [*SPECIAL, *letters, *map("".join, merges)]
    return Tokenizer(models.BPE({text: i for i, text in enumerate(tokens)}, merges, **options))


def byte_level():
    """As GPT-NeoX's, with special tokens that are matched after normalizing, as GPT-2's is."""
    tokenizer = _bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ")
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(text, normalized=True) for text in SPECIAL])
    return tokenizer


def sentencepiece():
    letters = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abHi"]
    tokenizer = _bpe(letters, "▁", byte_fallback=True, unk_token="<unk>")
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def older_sentencepiece():
    """It puts a space after each special token, too."""
    tokenizer = sentencepiece()
    tokenizer.pre_tokenizer = None
    steps = normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")
    tokenizer.normalizer = normalizers.Sequence(list(steps))
    return tokenizer


_CHATML = """\
{% if messages[0].role != 'system' %}<|im_start|>system
It is the {{ strftime_now('%Y')[:2] }}00s. {{ {'é': '<b>'} | tojson }}<|im_end|>
{% endif %}
{% for m in messages %}
  {% if m.role == 'tool' %}{% continue %}{% endif %}
<|im_start|>{{ m.role }}
{% generation %}{{ m.content }}{% endgeneration %}<|im_end|>
{% endfor %}
{% if add_generation_prompt and tools is none %}<|im_start|>assistant
{% endif %}"""
_ZEPHYR = """\
{% for m in messages %}{{ '<|' + m['role'] + '|>\n' + m['content'] + eos_token }}
{% endfor %}{% if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}"""
_ALTERNATING = """\
{%- set system = messages[0].content if messages[0].role == 'system' else none -%}
{%- for m in messages[(system is not none) | int:] -%}
  {%- if (m.role == 'user') != (loop.index0 is even) -%}
    {{ raise_exception('Roles must alternate') }}
  {%- elif m.role == 'user' -%} USER {%- else -%} ASSISTANT {%- endif -%}
{%- endfor -%}"""
_LLAMA = _ALTERNATING.replace(
    "USER",
    "{{ bos_token + '[INST] ' + ('<<SYS>>\n' + system + '\n<</SYS>>\n\n' if system and loop.first"
    " else '') + m.content | trim + ' [/INST]' }}",
).replace("ASSISTANT", "{{ ' ' + m.content | trim + ' ' + eos_token }}")
# It moves the system message to the last turn.
_MISTRAL = "{{ bos_token }}" + _ALTERNATING.replace(
    "USER",
    "{{ '[INST] ' + (system + '\n\n' if system and loop.last else '') + m.content + '[/INST]' }}",
).replace("ASSISTANT", "{{ ' ' + m.content + eos_token }}")
TEMPLATES = {
    "chatml": (byte_level, _CHATML),
    "zephyr": (older_sentencepiece, _ZEPHYR),
    "llama": (sentencepiece, _LLAMA),
    "mistral": (sentencepiece, _MISTRAL),
}


def write_tiny(folder, family, template=None, spare_rows=10, **changes):
    """A folder that can be served. Token 0 is the end, and a byte of text is a token."""
    write_untrained(folder, replace(TINY_CONFIGS[family], **changes), spare_rows)
    if template:
        (folder / "chat_template.jinja").write_text(template, "utf-8")
    return folder


def write_mamba(folder, make_tokenizer, template):
    save_untrained(folder, MAMBA)
    make_tokenizer().save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "</s>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    (folder / "generation_config.json").write_text('{"eos_token_id": [0, 4]}')
    if template:
        (folder / "chat_template.jinja").write_text(template, "utf-8")
    return folder


def microgpt_json(uchars, layers, dim=8, window=12):
    random, vocab = np.random.default_rng(0), len(uchars) + 1
    layer = {f"attn_w{role}": (dim, dim) for role in "qkvo"}
    layer |= {"mlp_fc1": (4 * dim, dim), "mlp_fc2": (dim, 4 * dim)}
    shapes = {"wte": (vocab, dim), "wpe": (window, dim), "lm_head": (vocab, dim)}
    shapes |= {f"layer{i}.{role}": shape for i in range(layers) for role, shape in layer.items()}
    weights = {name: random.normal(0, 0.4, shape).tolist() for name, shape in shapes.items()}
    return {"uchars": uchars, "weights": weights}


def encode_messages(messages, model, is_first):
    """Of messages as a client sends them."""
    return chat.encode_messages(messages_of(ChatBody(messages=messages)), model, is_first)


def say(role, content):
    return {"role": role, "content": content}

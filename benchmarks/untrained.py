"""Model folders with random weights. Speed does not depend on training."""

from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lwt_engine.config import LWTConfig
from lwt_engine.models.checkpoint import save_model
from lwt_engine.models.lwt import tensor_shapes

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


def write_untrained(folder: Path, config: LWTConfig, spare_rows: int = 0) -> Path:
    """The tokenizer has EOS, the 256 bytes, then made-up words up to `spare_rows` from the end."""
    generator = torch.Generator().manual_seed(0)

    def random_tensor(name: str, shape: tuple[int, ...]) -> torch.Tensor:
        noise = torch.randn(shape, generator=generator)
        if name.endswith("norm"):
            return 1 + 0.1 * noise
        return 2 + noise if name.endswith("bias") else noise.div_(shape[-1] ** 0.5)

    shapes = tensor_shapes(config)
    save_model(folder, config, {name: random_tensor(name, shapes[name]) for name in shapes})

    tokens = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words = ("Ġ" + "".join(letters) for letters in product(ascii_lowercase, repeat=4))
    tokens += islice(words, config.vocab_size - spare_rows - len(tokens))
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[:1])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder

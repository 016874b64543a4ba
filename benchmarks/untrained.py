"""Model folders with random weights and a made-up tokenizer."""

from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lwt_engine.diagnostics.untrained import save_untrained
from lwt_engine.shared.configs.base import ModelConfig


def write_untrained(folder: Path, config: ModelConfig, spare_rows: int = 0) -> Path:
    """The tokenizer has EOS, the 256 bytes, then made-up words up to `spare_rows` from the end."""
    save_untrained(folder, config)
    tokens = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words = ("Ġ" + "".join(letters) for letters in product(ascii_lowercase, repeat=4))
    tokens += islice(words, config.vocab_size - spare_rows - len(tokens))
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[:1])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder

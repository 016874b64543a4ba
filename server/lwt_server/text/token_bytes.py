"""The bytes that each token stands for, by the kind of tokenizer."""

import re
from typing import Literal

from tokenizers import Tokenizer, decoders, pre_tokenizers

Kind = Literal["byte-level", "sentencepiece", "characters"]

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def kind_of(tokenizer: Tokenizer) -> Kind | None:
    if isinstance(tokenizer.decoder, decoders.ByteLevel):
        return "byte-level"
    if getattr(tokenizer.model, "byte_fallback", False):
        return "sentencepiece"
    added = tokenizer.get_added_tokens_decoder()
    is_alphabet = all(len(text) == 1 or i in added for text, i in tokenizer.get_vocab().items())
    return "characters" if is_alphabet and isinstance(tokenizer.decoder, decoders.Fuse) else None


def spellings_of(tokenizer: Tokenizer, kind: Kind, size: int) -> list[bytes]:
    added, byte_of = tokenizer.get_added_tokens_decoder(), _byte_of_character()
    spellings = [b""] * size
    for text, token in tokenizer.get_vocab().items():
        if kind == "sentencepiece":
            byte = BYTE_TOKEN.fullmatch(text)
            spellings[token] = bytes.fromhex(byte[1]) if byte else text.replace("▁", " ").encode()
        elif kind == "byte-level" and token not in added and byte_of.keys() >= set(text):
            spellings[token] = bytes(map(byte_of.__getitem__, text))
        else:
            spellings[token] = text.encode()
    return spellings


def _byte_of_character() -> dict[str, int]:
    """Printable bytes stand for themselves; the others take U+0100 onwards, in order."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    printable = [ord(character) for character in alphabet if ord(character) < 256]
    return dict(zip(alphabet, printable + sorted(set(range(256)) - set(printable)), strict=True))

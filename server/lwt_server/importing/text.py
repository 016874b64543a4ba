"""The tokenizer beside a file, and the built-in text that candidates are scored on."""

import re
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from lwt_engine.errors import ModelError
from lwt_server.text import alpaca
from lwt_server.text.vocabulary import Vocabulary, read_tokenizer

_END_OF_TEXT = re.compile(r"[<\[]\|?(end_?of_?(text|sequence)|eos|eot|end|/s)\|?[>\]]", re.I)
_NO_END = re.compile("pad|unk|mask|bos|start|begin|<s>|cls", re.I)


class Passage(NamedTuple):
    tokens: list[int]
    first_scored: int
    scored_bytes: int


def find_eos(path: Path, stated: str | None) -> int:
    """`stated` is a token's text or its id."""
    tokenizer = read_tokenizer(path)
    ids: dict[str, int] = tokenizer.get_vocab()
    if stated is not None:
        eos = int(stated) if stated.isdecimal() else ids.get(stated)
        if eos is None or eos not in ids.values():
            raise ModelError(f"{path} has no token {stated}.")
        return eos
    special = [t.content for t in tokenizer.get_added_tokens_decoder().values() if t.special]
    ends = [token for token in ids if _END_OF_TEXT.fullmatch(token)]
    if not ends and len(special) == 1 and not _NO_END.search(special[0]):
        ends = special
    if len(ends) != 1:
        found = ", ".join(sorted({*special, *ends}, key=ids.__getitem__)[:8]) or "none"
        raise ModelError(
            f"It is unclear which token of {path} ends a text (its special tokens: {found}). "
            "Name it with `lwt import --eos TOKEN`."
        )
    return ids[ends[0]]


def read_passages(vocabulary: Vocabulary, is_sft: bool) -> list[Passage]:
    """An SFT model gets each as the response to an instruction, which is what it knows best."""
    passages = []
    for block in files(__package__).joinpath("english.txt").read_text("utf-8").split("\n\n"):
        instruction, *lines = block.splitlines()
        prompt = vocabulary.encode(alpaca.render(instruction), False) if is_sft else []
        tokens, first = prompt + vocabulary.encode(" ".join(lines), False), len(prompt) or 1
        if len(tokens) <= first:
            raise ModelError("The tokenizer cannot spell English text.")
        passages.append(Passage(tokens, first, len(vocabulary.spell(tokens[first:]))))
    return passages

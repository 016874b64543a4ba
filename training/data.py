"""Alpaca-style JSON Lines to packed training batches."""

import gzip
import random
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import msgspec
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor

from lwt_server.text import alpaca

EOS_TOKEN, EOS_ID = "<|endoftext|>", 0
HELD_OUT_ONE_IN = 50
NO_LOSS = -1


class Row(msgspec.Struct):
    instruction: str
    output: str
    input: str | None = None

    @property
    def prompt(self) -> str:
        return alpaca.render(self.instruction, self.input or "")

    @property
    def plain_text(self) -> str:
        return "\n".join(filter(None, [self.input, self.instruction, self.output]))

    @property
    def is_held_out(self) -> bool:
        """Rows about one passage, quoted word or answer fall on the same side of the split."""
        quoted = re.search(r'"([^"]+)"', self.instruction)
        subject = self.input or (quoted[1] if quoted else self.output)
        return zlib.crc32(subject.encode()) % HELD_OUT_ONE_IN == 0


@dataclass(frozen=True)
class Example:
    tokens: list[int]
    prompt_length: int
    """How many leading tokens are read but not predicted."""


@dataclass(frozen=True)
class TrainingBatch:
    tokens: Tensor
    targets: Tensor
    starts: Tensor


def read_rows(path: Path) -> list[Row]:
    opener = gzip.open if path.suffix == ".gz" else open
    rows, place = [], str(path)
    try:
        with opener(path, "rt", encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                place = f"{path}, line {number}"
                if line.strip():
                    rows.append(msgspec.json.decode(line, type=Row))
    except msgspec.DecodeError as error:
        raise SystemExit(f"{place}: {error}") from error
    except (OSError, EOFError, UnicodeError) as error:
        raise SystemExit(f"Cannot read {path}: {error}") from error
    return rows


def train_tokenizer(rows: Iterable[Row], vocab_size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[EOS_TOKEN],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator((row.prompt + row.output for row in rows), trainer)
    return tokenizer


def text_example(row: Row, tokenizer: Tokenizer) -> Example:
    # The leading EOS is what an empty prompt is fed.
    return Example([EOS_ID, *tokenizer.encode(row.plain_text).ids, EOS_ID], prompt_length=1)


def instruction_example(row: Row, tokenizer: Tokenizer) -> Example:
    prompt = tokenizer.encode(row.prompt).ids
    return Example([*prompt, *tokenizer.encode(row.output.strip()).ids, EOS_ID], len(prompt))


def epochs(weighted: list[tuple[Example, float]], rng: random.Random) -> Iterator[Example]:
    """Endless shuffled passes, each holding an example `weight` times on average."""
    while True:
        epoch = [example for example, weight in weighted for _ in range(int(weight + rng.random()))]
        rng.shuffle(epoch)
        yield from epoch


def pack(examples: Iterable[Example], size: int) -> Iterator[TrainingBatch]:
    """Lay whole examples end to end, up to `size` tokens a batch."""
    group: list[Example] = []
    used = 0
    for example in examples:
        if group and used + len(example.tokens) - 1 > size:
            yield _batch(group, size)
            group, used = [], 0
        group.append(example)
        used += len(example.tokens) - 1
    if group:
        yield _batch(group, size)


def _batch(group: list[Example], size: int) -> TrainingBatch:
    tokens: list[int] = []
    targets: list[int] = []
    for example in group:
        tokens += example.tokens[:-1]
        targets += [NO_LOSS] * (example.prompt_length - 1) + example.tokens[example.prompt_length :]
    # One shape for every batch, so that compiled code is reused.
    padding = size - len(tokens)
    return TrainingBatch(
        torch.tensor(tokens + [EOS_ID] * padding),
        torch.tensor(targets + [NO_LOSS] * padding),
        torch.tensor([0, *accumulate(len(example.tokens) - 1 for example in group)]),
    )

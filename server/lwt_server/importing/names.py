"""Groups a file's tensors by name: those that differ only in layer, expert or bank are one."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from lwt_engine.shared.files import open_tensors

Shape = tuple[int, ...]

_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
_LAYER = re.compile(r"layers?|blocks?|blk|[hlb]")
# The digit of norm1 or w2 tells roles apart, and is no index.
_NUMBERED = re.compile(r".*norms?|ln|rms|gamma|gain|scale|fc|linear|dense|proj|mat|[wngm]")
_MAX_NUMBERED = 3


class TensorInfo(NamedTuple):
    shape: Shape
    dtype: str


@dataclass(frozen=True, eq=False)
class Group:
    pattern: str
    """The tensors' name, with `*` for each index."""
    words: frozenset[str]
    layers: Mapping[int | None, list[str]]
    """Each layer's tensors, in order of expert or bank. None is outside the layers."""
    shape: Shape
    """Of one layer's tensors stacked, without its axes of size 1."""
    parts: int

    @property
    def names(self) -> list[str]:
        return [name for names in self.layers.values() for name in names]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def in_layers(self) -> bool:
        return None not in self.layers


class _Name(NamedTuple):
    indices: list[int]
    text: str
    pattern: str
    words: list[str]


def read_header(path: Path) -> dict[str, TensorInfo]:
    """In natural order, where layer 10 follows layer 9."""
    with open_tensors(path, "np") as file:
        names = sorted(file.keys(), key=lambda n: re.sub("[0-9]+", lambda m: m[0].zfill(9), n))
        slices = {name: file.get_slice(name) for name in names}
        return {n: TensorInfo(tuple(s.get_shape()), s.get_dtype()) for n, s in slices.items()}


def group_tensors(shapes: Mapping[str, Shape]) -> list[Group]:
    names = _parse(shapes)
    in_layers = zip(*(name.words for name in names if name.indices), strict=False)
    prefix = [words[0] for words in takewhile(lambda words: len(set(words)) == 1, in_layers)]
    by_pattern: defaultdict[str, list[_Name]] = defaultdict(list)
    for name in names:
        by_pattern[name.pattern].append(name)

    groups = []
    for pattern, members in by_pattern.items():
        layers: dict[int | None, list[str]] = {}
        for name in sorted(members):
            layers.setdefault(name.indices[0] if name.indices else None, []).append(name.text)
        fullest, words = max(layers.values(), key=len), members[0].words
        shape = tuple(size for size in (len(fullest), *shapes[fullest[0]]) if size != 1)
        own_words = words[len(prefix) :] if words[: len(prefix)] == prefix else words
        groups.append(Group(pattern, frozenset(own_words), layers, shape, len(fullest)))
    return groups


def _parse(names: Collection[str]) -> list[_Name]:
    """What a number is shows in the values that it takes in the other names."""

    def place(piece: re.Match[str]) -> str:
        return re.sub("[0-9]+", "*", piece.string[: piece.start()])

    values: defaultdict[str, set[int]] = defaultdict(set)
    for text in names:
        for number in re.finditer("[0-9]+", text):
            values[place(number)].add(int(number[0]))

    def parse(text: str) -> _Name:
        indices: list[int] = []
        words, pattern, copied = [""], "", 0
        for piece in _PIECE.finditer(text):
            if not piece[0].isdigit():
                words.append(piece[0].lower())
                continue
            number, seen = int(piece[0]), values[place(piece)]
            may_be_a_role = len(seen) <= _MAX_NUMBERED and (indices or place(piece)[-1:] != ".")
            if may_be_a_role and _NUMBERED.fullmatch(words[-1]):
                # Counted from 1, whether the file has norm0 and norm1 or norm1 and norm2.
                words.append(str(number + 1 if 0 in seen else number))
            elif len(seen) > 1 or (number <= 1 and _LAYER.fullmatch(words[-1])):
                indices.append(number)
                pattern, copied = f"{pattern}{text[copied : piece.start()]}*", piece.end()
        return _Name(indices, text, pattern + text[copied:], words[1:])

    return [parse(text) for text in names]

"""Between text, token ids and bytes."""

import copy
import re
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import cached_property, lru_cache
from hashlib import sha256
from itertools import groupby, takewhile
from pathlib import Path

import msgspec
from tokenizers import AddedToken, Tokenizer, normalizers

from lwt_engine.errors import ModelError
from lwt_engine.shared.files import read_text
from lwt_server import limits
from lwt_server.errors import ApiError
from lwt_server.text.long_texts import encode_in_pieces
from lwt_server.text.token_bytes import BYTE_TOKEN, kind_of, spellings_of
from lwt_server.text.tokenizer_config import NO_CONVENTIONS, Conventions

# Unicode's noncharacters, which no vocabulary has a word for.
_NONCHARACTERS = [chr(code) for code in range(0xFDD0, 0xFDF0)]
_ESCAPE = "".join(secrets.choice(_NONCHARACTERS) for _ in range(12))
# As `repr` and `json.dumps` write it, which templates apply to lists and objects.
_QUOTED_ESCAPE = ascii(_ESCAPE)[1:-1]
_MARKER = re.compile(r"<\S+>|\[\S+\]")
_ANCHOR = "\ufffe"


class Vocabulary:
    def __init__(
        self, path: Path, size: int, eos: int, conventions: Conventions = NO_CONVENTIONS
    ) -> None:
        """`size` is the model's, and may exceed the tokenizer's."""
        tokenizer = read_tokenizer(path)
        if (kind := kind_of(tokenizer)) is None:
            raise ModelError(f"{path} is not a byte-level tokenizer, nor one with byte fallback.")
        self.num_ids = max(tokenizer.get_vocab().values(), default=0) + 1
        if self.num_ids > size:
            raise ModelError(f"{path} has more tokens than the model's vocab_size of {size}.")
        named_end = tokenizer.token_to_id(conventions.named_tokens.get("eos_token", ""))
        self.ends = conventions.end_ids | {eos, eos if named_end is None else named_end}
        """Each of these ends a reply."""
        self.markers = _markers(tokenizer, conventions.chat_template or "")
        """The added tokens that the chat template writes, special or not, by their text."""
        if end_of_turn := _end_of_turn(tokenizer, conventions.after_reply):
            self.ends |= end_of_turn
        named = (*conventions.named_tokens.values(), *conventions.other_special_tokens)
        _make_special(tokenizer, self.ends, named)
        self._raw, self._literal = tokenizer, copy.copy(tokenizer)
        self._literal.encode_special_tokens = True
        added = tokenizer.get_added_tokens_decoder()
        self._special = {token: details for token, details in added.items() if details.special}
        self.opening = _opening(tokenizer) if conventions.may_open_texts else []
        """The tokens that go before a text."""

        self.spellings = spellings_of(tokenizer, kind, size)
        """Each token's bytes, special tokens spelled out."""
        self.fingerprint = sha256(msgspec.msgpack.encode(self.spellings)).hexdigest()
        """Equal where the same ids mean the same text. Stores and exports hold it."""
        self.reply_bytes = list(self.spellings)
        """What each token adds to a reply: nothing, if it is special."""
        for token in [*self.ends, *self._special]:
            self.reply_bytes[token] = b""
        self.labels = [_label(token, spelling) for token, spelling in enumerate(self.spellings)]
        """Names for logprobs. Tokens that are not whole text get one that cannot collide."""

        self.added_space = b""
        """What the tokenizer puts before a text's first word."""
        self._alphabet: frozenset[str] | None = None
        if kind == "characters":
            self._alphabet = frozenset(text for text in tokenizer.get_vocab() if len(text) == 1)
        elif kind == "sentencepiece":
            self.added_space = self.spell(self.encode("a", False)).removesuffix(b"a")
            uses = Counter(self.spellings)
            for text, token in tokenizer.get_vocab().items():
                if BYTE_TOKEN.fullmatch(text) and uses[self.spellings[token]] > 1:
                    self.labels[token] = _byte_label(self.spellings[token])

    def encode(self, text: str, special_tokens: bool, continues: bool = False) -> list[int]:
        """Adds no `opening`. Without `special_tokens`, the text of one stays text."""
        return self._encode(self._raw if special_tokens else self._literal, text, continues)

    def escape(self, text: str, kept: Collection[str] = ()) -> str:
        """Break up each special token and marker, so that `encode_escaped` leaves it as text.

        Markers that are `kept` stay whole, unless they are special.
        """
        starts = _starts_of(self._special_texts, self._marker_texts.difference(kept))
        return starts.sub(rf"\g<0>{_ESCAPE}", text)

    def encode_escaped(self, text: str, continues: bool) -> list[int]:
        return self._encode(self._unescaping, text.replace(_QUOTED_ESCAPE, _ESCAPE), continues)

    def replace_special_tokens(self, text: str, replacement: Callable[[int], str]) -> str:
        return self._hidden_texts.sub(lambda found: replacement(self._hidden[found[0]]), text)

    def spell(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self.spellings.__getitem__, tokens))

    def _encode(self, tokenizer: Tokenizer, text: str, continues: bool) -> list[int]:
        self._check_alphabet(text, has_special_tokens=tokenizer is not self._literal)
        # In the middle of a text no space may be added, so a character that joins none takes it.
        anchor = _ANCHOR if continues and self.added_space else ""
        tokens: list[int] = []
        for piece in encode_in_pieces(tokenizer, anchor + text):
            tokens += piece
            limits.check_prompt(len(tokens))
        return tokens[len(self.encode(anchor, False)) :] if anchor else tokens

    def _check_alphabet(self, text: str, has_special_tokens: bool) -> None:
        """The tokenizer would drop what it does not know."""
        if self._alphabet is None:
            return
        for details in self._special.values() if has_special_tokens else ():
            text = text.replace(details.content, "")
        text = text.replace(_ESCAPE, "")
        if unknown := set(text) - self._alphabet:
            known = "".join(sorted(self._alphabet))
            shown = repr(known) if len(known) <= 128 else f"{len(known)} characters"
            code = f"U+{ord(next(filter(unknown.__contains__, text))):04X}"
            message = f"The text holds {code}, which is outside this model's alphabet of {shown}."
            raise ApiError(400, message, "prompt", "unknown_character")

    @cached_property
    def _hidden(self) -> dict[str, int]:
        """The tokens that add nothing to a reply, by their text."""
        tokens = [token for token in (*self.ends, *self._special) if self.spellings[token]]
        return {self.labels[token]: token for token in tokens}

    @cached_property
    def _hidden_texts(self) -> re.Pattern[str]:
        longest_first = sorted(self._hidden, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @cached_property
    def _special_texts(self) -> frozenset[str]:
        return frozenset(details.content for details in self._special.values())

    @cached_property
    def _marker_texts(self) -> frozenset[str]:
        return frozenset(self.markers)

    @cached_property
    def _unescaping(self) -> Tokenizer:
        """It finds special tokens before it normalizes, and only then drops the escapes."""
        tokenizer = copy.copy(self._raw)
        steps = [normalizers.Replace(_ESCAPE, ""), *filter(None, [tokenizer.normalizer])]
        tokenizer.normalizer = normalizers.Sequence(steps)
        tokenizer.add_special_tokens(
            [
                AddedToken(token.content, lstrip=token.lstrip, rstrip=token.rstrip, special=True)
                for token in self._raw.get_added_tokens_decoder().values()
                if token.special or token.content in self.markers
            ]
        )
        return tokenizer


def read_tokenizer(path: Path) -> Tokenizer:
    text = read_text(path)
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises nothing narrower
        raise ModelError(f"{path} is cut short or is not a tokenizer: {error}.") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _markers(tokenizer: Tokenizer, template: str) -> dict[str, int]:
    added = {details.content: i for i, details in tokenizer.get_added_tokens_decoder().items()}
    # A template that only strips reasoning names just the closing marker.
    written = template + template.replace("</", "<")
    return {text: i for text, i in added.items() if _MARKER.fullmatch(text) and text in written}


def _end_of_turn(tokenizer: Tokenizer, after_reply: str) -> set[int]:
    return {
        token
        for token, details in tokenizer.get_added_tokens_decoder().items()
        if after_reply.startswith(details.content)
        and (details.special or _MARKER.fullmatch(details.content))
    }


@lru_cache
def _starts_of(special: frozenset[str], markers: frozenset[str]) -> re.Pattern[str]:
    """Matches the first character of each."""
    choices = (
        f"{re.escape(first)}(?={'|'.join(re.escape(text[1:]) for text in group)})"
        for first, group in groupby(sorted(special | markers), lambda text: text[0])
    )
    return re.compile("|".join(choices) or "(?!)")


def _make_special(tokenizer: Tokenizer, ends: Iterable[int], texts: Iterable[str]) -> None:
    added = tokenizer.get_added_tokens_decoder()
    markers = [added[token] for token in ends if token in added]
    for text in texts:
        if (token := tokenizer.token_to_id(text)) is not None:
            markers.append(added.get(token) or AddedToken(text, normalized=False))
    for marker in markers:
        marker.special = True
    tokenizer.add_special_tokens(markers)


def _opening(tokenizer: Tokenizer) -> list[int]:
    encoding = tokenizer.encode("a")
    marked = zip(encoding.ids, encoding.special_tokens_mask, strict=True)
    return [token for token, _ in takewhile(lambda pair: pair[1], marked)]


def _label(token: int, spelling: bytes) -> str:
    try:
        return spelling.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return _byte_label(spelling)


def _byte_label(spelling: bytes) -> str:
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

"""Tokenizes a long text in pieces, with the result of doing it whole.

A tokenizer takes some 200 bytes for each character that it is given at once.
"""

from collections.abc import Iterator

from tokenizers import Tokenizer

from lwt_server.limits import too_long

PIECE_CHARACTERS = 1 << 15
LONGEST_WORD = 1 << 20
# What follows a piece can change the words at its end, and a special token may straddle it.
_MARGIN = 256
_MAX_TRIES = 32


def encode_in_pieces(tokenizer: Tokenizer, text: str) -> Iterator[list[int]]:
    start, size = 0, PIECE_CHARACTERS
    while len(text) - start > size:
        if cut := _cut(tokenizer, text[start : start + size]):
            tokens, characters = cut
            yield tokens
            start, size = start + characters, PIECE_CHARACTERS
        elif size < LONGEST_WORD:
            size *= 2
        else:
            raise too_long("text with no break between words", f"{LONGEST_WORD} characters")
    yield _encode(tokenizer, text[start:])


def _cut(tokenizer: Tokenizer, piece: str) -> tuple[list[int], int] | None:
    """The tokens and characters before a late word that is read the same when it comes first."""
    (encoding,) = tokenizer.encode_batch([piece], add_special_tokens=False)
    tokens, words, offsets, tries = encoding.ids, encoding.word_ids, encoding.offsets, 0
    for index in range(len(tokens) - 1, 0, -1):
        place = offsets[index - 1][1]
        is_settled = words[index] != words[-1] and 0 < place <= len(piece) - _MARGIN
        if is_settled and words[index - 1] != words[index]:
            if _encode(tokenizer, piece[place:]) == tokens[index:]:
                return tokens[:index], place
            if (tries := tries + 1) == _MAX_TRIES:
                break
    return None


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    # Only the batch calls release the interpreter lock.
    (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=False)
    return list(encoding.ids)

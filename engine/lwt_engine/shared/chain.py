"""Names for states: a hash chain over the tokens that they have read. It imports no torch.

Stores and exports hold these names and packed tokens, so neither may change.
"""

from collections.abc import Sequence
from hashlib import sha256

import msgspec
import numpy as np

NAME_BYTES = 32
TOKEN_BYTES = 4


def seed(owner: str, salt: str = "", import_id: str = "") -> bytes:
    """The name of the empty state. Chains from different seeds share nothing."""
    return sha256(msgspec.json.encode(["lwt-server chain seed", owner, salt, import_id])).digest()


def extend(name: bytes, packed_tokens: bytes) -> bytes:
    return sha256(name + packed_tokens).digest() if packed_tokens else name


def pack(tokens: Sequence[int]) -> bytes:
    return np.array(tokens, "<u4").tobytes()


def unpack(packed_tokens: bytes) -> list[int]:
    tokens: list[int] = np.frombuffer(packed_tokens, "<u4").tolist()
    return tokens


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    """Of their common prefix. Give bytes as a `memoryview`, which is compared without a copy."""
    length = min(len(a), len(b))
    differs = np.asarray(a[:length]) != np.asarray(b[:length])
    return int(differs.argmax()) if differs.any() else length

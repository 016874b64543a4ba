"""A session as one safetensors file. Any change needs a new version, and must keep reading this."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import safetensors.numpy
from msgspec import Meta, Struct
from safetensors import SafetensorError

from lwt_engine.shared import chain
from lwt_engine.shared.configs.base import KVSpec, ModelConfig
from lwt_engine.shared.settings import PAGE_SIZE, pages_for
from lwt_server.errors import ApiError
from lwt_server.limits import MAX_SESSION_TOKENS
from lwt_server.sessions.history import decode_messages, encode_messages
from lwt_server.sessions.pages import page_bytes_of

FORMAT_VERSION = 2
_MAX_HEADER_BYTES = 1 << 16
MAX_PAGED_BYTES = 128 << 20
"""Of a state and its pages, since a file is held in memory. Past it, only tokens are exported."""
MAX_MESSAGE_BYTES = 16 << 20
"""Past it, a chat is exported as its tokens alone."""
# A generous guess, since the tokens may lack the reasoning that messages hold.
_MESSAGE_BYTES_PER_TOKEN = 32

Count = Annotated[int, Meta(ge=0, lt=2**30)]


class _Format(Struct):
    format: Literal["lwt-session"]
    version: Annotated[int, Meta(ge=1)]


class Header(Struct, frozen=True):
    """The file's metadata, beside `format`, `version` and `checksum`."""

    model: str
    tokenizer: str
    turn: Count
    weights: str = ""
    consumed: Count = 0
    """How many of the tokens the state has read."""
    frozen: Count = 0
    """With `messages`: how many of the tokens come before the first of them."""


@dataclass(frozen=True)
class Export:
    header: Header
    packed_tokens: bytes
    state: np.ndarray | None
    pages: np.ndarray | None = None
    messages: bytes | None = None
    """As JSON. Without them, all of the tokens are a frozen prefix."""

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    def _tensors(self) -> dict[str, np.ndarray]:
        tokens = np.frombuffer(self.packed_tokens, "<i4")
        messages = None if self.messages is None else np.frombuffer(self.messages, np.uint8)
        named = {"tokens": tokens, "state": self.state, "pages": self.pages, "messages": messages}
        return {name: tensor for name, tensor in named.items() if tensor is not None}

    def encode(self) -> bytes:
        tensors = self._tensors()
        fields = msgspec.structs.asdict(self.header)
        fields |= msgspec.structs.asdict(_Format("lwt-session", FORMAT_VERSION))
        metadata = {key: str(value) for key, value in fields.items()}
        return safetensors.numpy.save(tensors, metadata | {"checksum": checksum(metadata, tensors)})

    @classmethod
    def decode(cls, data: bytes) -> "Export":
        metadata, header = _read_header(data)
        try:
            tensors = safetensors.numpy.load(data)
        except (SafetensorError, KeyError, TypeError, ValueError):
            raise invalid("it is cut short, damaged or of an unknown number type") from None
        is_checked = metadata["version"] != "1" or "checksum" in metadata
        if is_checked and metadata.pop("checksum", None) != checksum(metadata, tensors):
            raise invalid("it is damaged: its checksum does not match its contents")
        tokens, state, pages = (tensors.pop(name, None) for name in ("tokens", "state", "pages"))
        messages = _checked_messages(tensors.pop("messages", None))
        if tensors or tokens is None or tokens.dtype != np.int32 or tokens.ndim != 1:
            raise invalid(
                "it must hold `tokens`, of int32, and nothing else but `messages`, `state` and "
                "`pages`"
            )
        if len(tokens) > MAX_SESSION_TOKENS:
            raise invalid(f"it has more than {MAX_SESSION_TOKENS} tokens")
        if state is not None and not 0 < header.consumed <= len(tokens):
            raise invalid("its state claims to have read other tokens than it has")
        if header.frozen > len(tokens):
            raise invalid("its messages claim to follow more tokens than it has")
        return cls(header, tokens.tobytes(), state, pages, messages)

    def check(self, config: ModelConfig, tokenizer: str) -> None:
        if self.header.tokenizer != tokenizer:
            raise invalid("it was made with another tokenizer than this model's")
        if np.frombuffer(self.packed_tokens, "<u4").max(initial=0) >= config.vocab_size:
            raise invalid("it holds token ids that this model lacks")
        length, window = len(self.packed_tokens) // chain.TOKEN_BYTES, config.max_context
        # A reply's last token is never read.
        if window is not None and max(length - 1, self.header.consumed) > window:
            raise invalid(f"it is longer than this model's maximum context of {window} tokens")
        if self.state is None:
            return
        if self.state.dtype != np.float32 or self.state.shape != config.state_shape:
            raise invalid(f"its state is not float32 of shape {list(config.state_shape)}")
        if not np.isfinite(self.state).all():
            raise invalid("its state holds NaN or infinity")
        if config.kv is None:
            if self.pages is not None:
                raise invalid("it has pages, and this model has none")
            return
        dtype, shape = config.kv.dtype, pages_shape(config.kv, self.header.consumed)
        if self.pages is None or self.pages.dtype != dtype or self.pages.shape != shape:
            raise invalid(f"its pages are not {dtype} of shape {list(shape)}")
        if not np.isfinite(self.pages).all():
            raise invalid("its pages hold NaN or infinity")


def checksum(metadata: dict[str, str], tensors: dict[str, np.ndarray]) -> str:
    """SHA-256 of the other metadata, as compact JSON, and of the tensors' bytes, all by name."""
    digest = hashlib.sha256(msgspec.json.encode(metadata, order="sorted"))
    for name in sorted(tensors):
        digest.update(np.ascontiguousarray(tensors[name]).ravel().data)
    return digest.hexdigest()


def pages_shape(kv: KVSpec, tokens: int) -> tuple[int, ...]:
    return pages_for(tokens), kv.layers, 2, kv.heads, PAGE_SIZE * kv.head_dim


def snapshot_bytes(config: ModelConfig, tokens: int) -> int:
    return config.state_bytes + pages_for(tokens) * page_bytes_of(config)


def max_bytes(configs: Iterable[ModelConfig]) -> int:
    """Of any export."""
    return _MAX_HEADER_BYTES + tensor_bytes(configs, MAX_SESSION_TOKENS)


def tensor_bytes(configs: Iterable[ModelConfig], tokens: int) -> int:
    """Of the tensors in the export of a session of that length."""
    snapshots = (
        min(snapshot_bytes(config, min(tokens, config.max_context or 0)), MAX_PAGED_BYTES)
        if config.kv
        else config.state_bytes
        for config in configs
    )
    messages = min(tokens * _MESSAGE_BYTES_PER_TOKEN, MAX_MESSAGE_BYTES)
    return tokens * chain.TOKEN_BYTES + messages + max(snapshots, default=0)


def invalid(cause: str) -> ApiError:
    return ApiError(400, f"This file cannot be imported: {cause}.", code="invalid_export")


def _checked_messages(tensor: np.ndarray | None) -> bytes | None:
    if tensor is None:
        return None
    try:
        return encode_messages(decode_messages([tensor.tobytes()]))
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise invalid("its `messages` are not a list of messages in JSON") from None


def _read_header(data: bytes) -> tuple[dict[str, Any], Header]:
    """safetensors gives the metadata only of a file on disk."""
    length = min(int.from_bytes(data[:8], "little"), _MAX_HEADER_BYTES)
    try:
        fields = msgspec.json.decode(data[8 : 8 + length])["__metadata__"]
        version = msgspec.convert(fields, _Format, strict=False).version
        if version > FORMAT_VERSION:
            raise invalid(f"it has format {version}, and this release reads up to {FORMAT_VERSION}")
        return fields, msgspec.convert(fields, Header, strict=False)
    except (msgspec.DecodeError, KeyError, TypeError, ValueError, RecursionError):
        raise invalid(
            "it is not a session export. Send the file itself as the body, as curl's "
            "--data-binary does and its -d and -F do not"
        ) from None

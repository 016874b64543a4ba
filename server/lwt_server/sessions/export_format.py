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
from lwt_engine.shared.configs.base import ModelConfig
from lwt_server.errors import ApiError
from lwt_server.limits import MAX_SESSION_TOKENS

FORMAT_VERSION = 2
_MAX_HEADER_BYTES = 1 << 16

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


@dataclass(frozen=True)
class Export:
    header: Header
    packed_tokens: bytes
    state: np.ndarray | None

    @property
    def size(self) -> int:
        return len(self.packed_tokens) + (0 if self.state is None else self.state.nbytes)

    def encode(self) -> bytes:
        tensors: dict[str, np.ndarray] = {"tokens": np.frombuffer(self.packed_tokens, "<i4")}
        if self.state is not None:
            tensors["state"] = self.state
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
        tokens, state = tensors.pop("tokens", None), tensors.pop("state", None)
        if tensors or tokens is None or tokens.dtype != np.int32 or tokens.ndim != 1:
            raise invalid("it must hold `tokens`, a list of int32, and nothing else but `state`")
        if len(tokens) > MAX_SESSION_TOKENS:
            raise invalid(f"it has more than {MAX_SESSION_TOKENS} tokens")
        if state is not None and not 0 < header.consumed <= len(tokens):
            raise invalid("its state claims to have read other tokens than it has")
        return cls(header, tokens.tobytes(), state)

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


def checksum(metadata: dict[str, str], tensors: dict[str, np.ndarray]) -> str:
    """SHA-256 of the other metadata, as compact JSON, and of the tensors' bytes, all by name."""
    digest = hashlib.sha256(msgspec.json.encode(metadata, order="sorted"))
    for name in sorted(tensors):
        digest.update(np.ascontiguousarray(tensors[name]).data)
    return digest.hexdigest()


def max_bytes(configs: Iterable[ModelConfig]) -> int:
    state_bytes = max(config.state_bytes for config in configs)
    return _MAX_HEADER_BYTES + MAX_SESSION_TOKENS * chain.TOKEN_BYTES + state_bytes


def invalid(cause: str) -> ApiError:
    return ApiError(400, f"This file cannot be imported: {cause}.", code="invalid_export")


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

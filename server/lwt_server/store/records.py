"""What the store holds. `ResumeInfo` and `StoredReply`, as MessagePack, are part of its format."""

import functools
import time
import uuid
from typing import Literal, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from lwt_engine.shared import chain
from lwt_server.generation.deltas import Delta, Usage

Kind = Literal["session", "response"]

RESPONSE_LIFETIME = 30 * 24 * 3600


def new_key() -> str:
    """Keys sort in the order that they were made."""
    return f"{time.time_ns():016x}{uuid.uuid4().hex[-15:]}"


def now() -> int:
    return int(time.time())


def seed_after_handover(seed: bytes, recipient: str) -> bytes:
    """No request of another owner can reach it, and so none can probe its cache."""
    return chain.seed(recipient, import_id=seed.hex())


class SnapshotRef(Struct, frozen=True):
    """The name of the state that has read the first `length` tokens of a log."""

    length: int
    name: bytes


class ResumeInfo(Struct, frozen=True):
    """All that a turn needs while the engine has a snapshot, so that it never reads the log."""

    snapshots: list[SnapshotRef] = field(name="points")
    """The latest first."""
    tail: bytes = b""
    """The packed tokens after the last of `snapshots`."""
    earlier: list[SnapshotRef] = []
    """For when a template rewrites what those have read. The latest first, and with no tail."""
    lasting: int | None = None
    """After a turn by a template: how many of the tokens a new user message leaves as they are."""

    @property
    def refs(self) -> list[SnapshotRef]:
        return self.snapshots + self.earlier

    def lasts(self, ref: SnapshotRef) -> bool:
        return self.lasting is None or ref.length <= self.lasting

    def tokens_after(self, ref: SnapshotRef) -> bytes:
        return self.tail[(ref.length - self.snapshots[-1].length) * chain.TOKEN_BYTES :]


class Session(Struct, frozen=True, kw_only=True):
    key: str = field(default_factory=new_key)
    """Unlike `id`, never used again after a deletion."""
    owner: str
    kind: Kind = "session"
    id: str
    model: str
    tokenizer: str
    seed: bytes
    head: str | None = None
    turn: int = 0
    length: int = 0
    resume: ResumeInfo
    created_at: int = field(default_factory=now)
    updated_at: int = field(default_factory=now)
    last_request: bytes | None = None
    """A digest of what its last turn asked."""
    former_owners: list[str] = field(default_factory=list)
    """The oldest first."""
    unlogged: bytes = b""
    """Not stored: the log before a turn that restarts it, as rendered from the history."""

    def has_salt(self, salt: str) -> bool:
        creator, *recipients = *self.former_owners, self.owner
        first_seed = chain.seed(creator, salt)
        return self.seed == functools.reduce(seed_after_handover, recipients, first_seed)

    def cut(self, length: int) -> "Session":
        """As a turn finds it that replaces all after its first `length` tokens."""
        valid = [ref for ref in self.resume.refs if 0 < ref.length <= length]
        return replace(self, length=length, resume=ResumeInfo([], earlier=valid))

    def after_turn(self, packed_tokens: bytes, resume: ResumeInfo) -> "Session":
        length = self.length + len(packed_tokens) // chain.TOKEN_BYTES
        return replace(
            self, head=new_key(), turn=self.turn + 1, length=length, resume=resume, updated_at=now()
        )


class NewTurn(NamedTuple):
    """What a row of `tables.turns` is given."""

    tokens: bytes
    messages: bytes | None = None
    restarts: bool = False


class History(NamedTuple):
    """A session as a chat."""

    frozen: int
    """How many of the log's first tokens are of its last raw turn and all before that."""
    messages: list[bytes]
    """Those of each turn since."""


class ModelName(NamedTuple):
    name: str
    tokenizer: str


class Snapshot(Struct, frozen=True):
    ref: SnapshotRef
    fingerprint: str
    state: bytes | bytearray
    turn: str | None = None
    """Where it is stored, if it came from the store."""


class Idempotency(NamedTuple):
    key: str
    request: bytes
    """A digest of what was asked."""


class StoredReply(Struct, frozen=True):
    """What a repeated `Idempotency-Key` is answered with."""

    request: bytes
    """A digest of the request that it answered, or for a response what was asked."""
    id: str
    created: int
    deltas: list[Delta]
    usage: Usage

"""The store's format. Any change needs a step in `migrations.py`."""

from sqlalchemy import (
    DDL,
    JSON,
    BigInteger,
    Boolean,
    Column,
    Dialect,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    TypeDecorator,
    UniqueConstraint,
    event,
    false,
)

FORMAT_VERSION = 2

metadata = MetaData()


class _Name(TypeDecorator[str]):
    """Text that PostgreSQL sorts and looks up as SQLite does."""

    impl = String().with_variant(String(collation="C"), "postgresql")
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        """PostgreSQL refuses NUL. No stored name holds it, nor the character that sorts next."""
        return value and value.replace("\0", "\1")


store_format = Table("store_format", metadata, Column("version", Integer, primary_key=True))

# A tree: a fork shares the turns before it. A log is the tokens on the way to a session's head.
# A turn replaces all from its `start` on, which is before the log's end if a template rewrote that.
turns = Table(
    "turns",
    metadata,
    Column("key", _Name, primary_key=True),
    Column("parent", ForeignKey("turns.key"), index=True),
    Column("number", Integer, nullable=False),
    Column("start", BigInteger, nullable=False),
    Column("tokens", LargeBinary, nullable=False),
    # Its own messages and its reply, as JSON. A raw turn has none.
    Column("messages", LargeBinary),
    # The tokens before `start` were rendered anew from the history, and are not stored again.
    Column("restarts", Boolean, nullable=False, server_default=false()),
)

# The fields of `records.Session`.
sessions = Table(
    "sessions",
    metadata,
    Column("key", _Name, primary_key=True),
    Column("owner", _Name, nullable=False),
    Column("kind", _Name, nullable=False),
    Column("id", _Name, nullable=False),
    Column("model", _Name, nullable=False),
    Column("tokenizer", _Name, nullable=False),
    Column("seed", LargeBinary, nullable=False),
    Column("head", ForeignKey("turns.key"), index=True),
    Column("turn", Integer, nullable=False),
    Column("length", BigInteger, nullable=False),
    Column("resume", LargeBinary, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("updated_at", BigInteger, nullable=False),
    Column("expiry", BigInteger, index=True),
    Column("resume_checksum", BigInteger),
    Column("last_request", LargeBinary),
    Column("former_owners", JSON, nullable=False, server_default="[]"),
    UniqueConstraint("owner", "kind", "id"),
    Index("sessions_by_age", "owner", "kind", "key"),
)

replies = Table(
    "replies",
    metadata,
    Column("session", ForeignKey("sessions.key", ondelete="CASCADE"), primary_key=True),
    Column("idempotency_key", _Name, primary_key=True),
    Column("reply", LargeBinary, nullable=False),
)

# A state that has read `length` tokens of the log through `turn`.
snapshots = Table(
    "snapshots",
    metadata,
    Column("turn", ForeignKey("turns.key", ondelete="CASCADE"), primary_key=True),
    Column("weights", _Name, nullable=False),
    Column("name", LargeBinary, nullable=False),
    Column("length", BigInteger, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("saved_at", BigInteger, nullable=False),
    Column("checksum", BigInteger, nullable=False),
    Column("state", LargeBinary, nullable=False),
    Index("snapshots_by_age", "saved_at", "size"),
)

# Whose each snapshot is. Apart from it, since SQLite rewrites all of a row to change one column.
snapshot_shares = Table(
    "snapshot_shares",
    metadata,
    Column("turn", ForeignKey("snapshots.turn", ondelete="CASCADE"), primary_key=True),
    Column("owner", _Name, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("saved_at", BigInteger, nullable=False),
    Index("snapshot_shares_by_age", "owner", "saved_at", "size"),
)

# A tree of the keys and values that snapshots have beside their states. See `pages.py`.
pages = Table(
    "pages",
    metadata,
    Column("key", _Name, primary_key=True),
    Column("parent", ForeignKey("pages.key"), index=True),
    Column("number", Integer, nullable=False),
    Column("owner", _Name, nullable=False),
    Column("name", LargeBinary, nullable=False),
    Column("size", BigInteger, nullable=False),
    Index("pages_by_name", "owner", "name", "size"),
)

page_contents = Table(
    "page_contents",
    metadata,
    Column("page", ForeignKey("pages.key", ondelete="CASCADE"), primary_key=True),
    Column("checksum", BigInteger, nullable=False),
    Column("content", LargeBinary, nullable=False),
)

# The last page of a snapshot, or of a save for a turn. However those go, the end stays, loose.
page_ends = Table(
    "page_ends",
    metadata,
    Column("key", _Name, primary_key=True),
    Column("page", ForeignKey("pages.key"), index=True),
    Column("snapshot", ForeignKey("snapshots.turn", ondelete="SET NULL"), index=True),
    Column("saving", ForeignKey("turns.key", ondelete="SET NULL"), index=True),
    Column("held_until", BigInteger, nullable=False),
)

# What each owner's responses take, with all the history that they need.
response_shares = Table(
    "response_shares",
    metadata,
    Column("owner", _Name, primary_key=True),
    Column("size", BigInteger, nullable=False),
)

# How much of that does not count until `expiry`, since an older format did not count it.
response_allowances = Table(
    "response_allowances",
    metadata,
    Column("owner", _Name, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("expiry", BigInteger, nullable=False),
)

# The weights that each model was last served with, by which it is known under another name.
models = Table(
    "models",
    metadata,
    Column("name", _Name, primary_key=True),
    Column("tokenizer", _Name, primary_key=True),
    Column("weights", _Name, nullable=False),
)

# So that logs can be read without their models.
vocabularies = Table(
    "vocabularies",
    metadata,
    Column("tokenizer", _Name, primary_key=True),
    Column("token_texts", LargeBinary, nullable=False),
)

# Neither compresses.
for _column in snapshots.c.state, page_contents.c.content:
    _uncompressed = DDL(f"ALTER TABLE %(table)s ALTER {_column.name} SET STORAGE EXTERNAL")  # type: ignore[no-untyped-call]
    event.listen(_column.table, "after_create", _uncompressed.execute_if(dialect="postgresql"))

"""The store's format. Any change needs a new version, and a migration from each older one."""

from sqlalchemy import (
    DDL,
    BigInteger,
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
)

FORMAT_VERSION = 1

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
turns = Table(
    "turns",
    metadata,
    Column("key", _Name, primary_key=True),
    Column("parent", ForeignKey("turns.key"), index=True),
    Column("number", Integer, nullable=False),
    Column("start", BigInteger, nullable=False),
    Column("tokens", LargeBinary, nullable=False),
)

# The columns are the fields of `records.Session`.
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
    Column("expires_at", BigInteger, index=True),
    UniqueConstraint("owner", "kind", "id"),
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

# States do not compress.
_uncompressed = DDL("ALTER TABLE snapshots ALTER state SET STORAGE EXTERNAL")  # type: ignore[no-untyped-call]
event.listen(snapshots, "after_create", _uncompressed.execute_if(dialect="postgresql"))

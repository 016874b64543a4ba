"""Brings a store to the present format, in the caller's one transaction: all of it, or none.

To change the format, change `tables.py`. New tables, columns and indexes are added as they are
defined there; anything else takes a step below. A step must not rewrite snapshots or sessions'
turns, which may fill most of the disk.
"""

import contextlib
import json
import logging
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection, bindparam, func, inspect, select
from sqlalchemy.schema import CreateColumn

from lwt_server.store import models, shares
from lwt_server.store.records import ModelName
from lwt_server.store.tables import (
    FORMAT_VERSION,
    metadata,
    replies,
    response_allowances,
    sessions,
    snapshot_shares,
    snapshots,
    store_format,
    turns,
)

logger = logging.getLogger(__name__)

Step = Callable[[Connection], None]

_ROWS_PER_QUERY = 100
_FORMAT_1_RESPONSE_OVERHEAD = 1024
# Between its sweeps, format 1 let responses take this much of their budget.
_FORMAT_1_OVERRUN = 1.1


class Migration(NamedTuple):
    before: list[Step]
    """These see the tables as they were."""
    after: list[Step]
    """These see the tables of `tables.py`, and fill in what is new."""


def bring_up_to_date(connection: Connection, version: int | None) -> None:
    if version == FORMAT_VERSION:
        return
    if version is None:
        # Another program's table of the same name is an error, and is left alone.
        metadata.create_all(connection, checkfirst=False)
    else:
        logger.info("Migrating the session store from format %d to %d.", version, FORMAT_VERSION)
        due = [MIGRATIONS[target] for target in range(version + 1, FORMAT_VERSION + 1)]
        before = [step for migration in due for step in migration.before]
        after = [step for migration in due for step in migration.after]
        for step in *before, _add_what_is_new, *after:
            step(connection)
        connection.execute(store_format.delete())
    connection.execute(store_format.insert().values(version=FORMAT_VERSION))


def _add_what_is_new(connection: Connection) -> None:
    metadata.create_all(connection)
    for table in metadata.sorted_tables:
        present = {column["name"] for column in inspect(connection).get_columns(table.name)}
        for column in table.columns:
            if column.name not in present:
                definition = CreateColumn(column).compile(connection)
                connection.exec_driver_sql(f"ALTER TABLE {table.name} ADD COLUMN {definition}")
        for index in table.indexes:
            index.create(connection, checkfirst=True)


def _shut_out_format_1(connection: Connection) -> None:
    """A server of format 1 that still runs would misread the store. Now its queries fail."""
    connection.exec_driver_sql("DROP INDEX ix_sessions_expires_at")
    connection.exec_driver_sql("ALTER TABLE sessions RENAME COLUMN expires_at TO expiry")


def _add_resume_checksums(connection: Connection) -> None:
    query = select(sessions.c.key, sessions.c.resume).order_by(sessions.c.key)
    update, last = sessions.update().where(sessions.c.key == bindparam("session")), ""
    while rows := connection.execute(
        query.where(sessions.c.key > last).limit(_ROWS_PER_QUERY)
    ).all():
        checksums = [
            {"session": key, "resume_checksum": zlib.crc32(resume)}
            for key, resume in rows
            if isinstance(resume, bytes)
        ]
        if checksums:
            connection.execute(update, checksums)
        last = rows[-1].key


def _note_snapshots_owners_and_models(connection: Connection) -> None:
    """A snapshot is of the owner, and of the model, of any session that has its turn."""
    heads = select(*sessions.c["owner", "model", "tokenizer"], sessions.c.head.label("turn"))
    users = heads.cte(recursive=True)
    parents = select(*users.c["owner", "model", "tokenizer"], turns.c.parent)
    users = users.union(parents.where(turns.c.key == users.c.turn))
    is_used, share = users.c.turn == snapshots.c.turn, snapshots.c["turn", "size", "saved_at"]
    owned = select(*share, func.min(users.c.owner)).where(is_used).group_by(*share)
    connection.execute(
        snapshot_shares.insert().from_select(["turn", "size", "saved_at", "owner"], owned)
    )
    made_by = users.c.model, users.c.tokenizer, snapshots.c.weights
    oldest_first = select(*made_by).where(is_used).group_by(*made_by)
    oldest_first = oldest_first.order_by(func.max(snapshots.c.saved_at))
    for name, tokenizer, weights in connection.execute(oldest_first).all():
        models.remember_weights(connection, ModelName(name, tokenizer), weights)


def _convert_responses(connection: Connection) -> None:
    """They now count for more. What is over is allowed until they expire, so that all still fit."""
    size = func.length(replies.c.reply) + func.length(turns.c.tokens) + _FORMAT_1_RESPONSE_OVERHEAD
    totals = select(sessions.c.owner, func.sum(size), func.max(sessions.c.expiry))
    totals = totals.select_from(sessions.join(replies).join(turns, turns.c.key == sessions.c.head))
    before = connection.execute(totals.where(sessions.c.kind == "response").group_by("owner")).all()
    _move_messages_to_turns(connection)
    shares.recount_responses(connection)
    held = shares.of_responses(connection)
    for owner, counted, expiry in before:
        if (excess := held[owner] - int(int(counted) / _FORMAT_1_OVERRUN)) > 0:
            allowance = {"owner": owner, "size": excess, "expiry": expiry}
            connection.execute(response_allowances.insert(), allowance)


def _move_messages_to_turns(connection: Connection) -> None:
    """Format 1 kept them in each response's request: under a chat template, with all before."""
    responses = select(sessions.c.key, sessions.c.head).filter_by(kind="response")
    messages_through: dict[str, int] = {}
    for key, head in connection.execute(responses.order_by(sessions.c.turn)).all():
        encoded = connection.execute(select(replies.c.reply).filter_by(session=key)).scalar()
        # One that is damaged must not keep the rest from being served.
        with contextlib.suppress(msgspec.DecodeError, LookupError, TypeError, ValueError):
            reply: dict[str, Any] = msgspec.msgpack.decode(encoded or b"")
            settings, own, instruction_tokens = json.loads(reply["request"])
            earlier = settings.pop("earlier_messages", None)
            messages = [*(earlier or []), *own, ("assistant", reply["deltas"][0]["text"])]
            stored = _messages_before(connection, head, messages_through) if earlier else 0
            messages_through[head] = len(messages)
            request = {
                "repeated": settings,
                "input_messages": len(own),
                "is_templated": earlier is not None,
                "instruction_tokens": instruction_tokens,
            }
            encoded = msgspec.msgpack.encode(reply | {"request": json.dumps(request).encode()})
            connection.execute(replies.update().filter_by(session=key), {"reply": encoded})
            new = json.dumps(messages[stored:]).encode()
            connection.execute(turns.update().filter_by(key=head), {"messages": new})


def _messages_before(connection: Connection, turn: str, messages_through: dict[str, int]) -> int:
    """How many the turns before it hold. Those of deleted responses hold none."""
    passed = []
    while parent := connection.scalar(select(turns.c.parent).filter_by(key=turn)):
        if parent in messages_through:
            break
        passed.append(turn := parent)
    count = messages_through[parent] if parent else 0
    messages_through |= dict.fromkeys(passed, count)
    return count


MIGRATIONS = {
    2: Migration(
        before=[_shut_out_format_1],
        after=[
            _add_resume_checksums,
            _note_snapshots_owners_and_models,
            _convert_responses,
        ],
    ),
}
"""By the format that each leads to."""

"""What each owner holds of the store's budgets.

An owner may use all that is free. When a budget runs short, whoever holds the most gives way, so
each is sure of an equal share.
"""

from collections import Counter

from sqlalchemy import Connection, func, select

from lwt_server.errors import ApiError
from lwt_server.store.ancestry import ancestry, climb
from lwt_server.store.dialect import Dialect
from lwt_server.store.pages import sizes as sizes_of_pages
from lwt_server.store.records import Session, now
from lwt_server.store.tables import (
    pages,
    replies,
    response_allowances,
    response_shares,
    sessions,
    snapshot_shares,
    turns,
)

# About what their rows and indexes take beside their contents.
RESPONSE_OVERHEAD, TURN_OVERHEAD = 768, 256

RESPONSE_SIZE = func.length(replies.c.reply) + func.length(sessions.c.resume) + RESPONSE_OVERHEAD
_TURN_SIZE = (
    func.length(turns.c.tokens) + func.coalesce(func.length(turns.c.messages), 0) + TURN_OVERHEAD
)
TURNS_SIZE = select(func.coalesce(func.sum(_TURN_SIZE), 0))
_IS_RESPONSE = sessions.c.kind == "response"
_HISTORY = select(climb(ancestry()).c.key)
IN_HISTORY = turns.c.key.in_(_HISTORY)
_RESPONSES_SIZE = select(func.coalesce(func.sum(RESPONSE_SIZE), 0)).join_from(sessions, replies)
_CHAIN_SIZES = TURNS_SIZE.where(IN_HISTORY), _RESPONSES_SIZE.where(sessions.c.head.in_(_HISTORY))


def limit_chains(dialect: Dialect, response_budget: int) -> None:
    """From now on, each of its transactions refuses a response that does not fit."""
    dialect.engine.update_execution_options(response_budget=response_budget)


def check_chain(connection: Connection, response: Session, incoming: int = 0) -> None:
    """Its chain, with `incoming` bytes more, must fit beside what other owners are sure of."""
    if (budget := connection.get_execution_options().get("response_budget")) is None:
        return
    held = of_responses(connection)
    own = held.pop(response.owner, 0)
    room = budget - sum(min(size, budget / (len(held) + 1)) for size in held.values())
    # A chain is no larger than all that its owner holds, so most need not be measured.
    if own + incoming <= room:
        return
    head = {"head": response.head}
    if sum(connection.scalar(query, head) or 0 for query in _CHAIN_SIZES) + incoming > room:
        message = (
            "This response, with those that it follows, does not fit in the server's "
            "--response-disk. Send it with `store: false`, or start a shorter chain."
        )
        raise ApiError(400, message, "store", "chain_too_large")


def response_size(connection: Connection, response: Session) -> int:
    """Without its turn, which stays for as long as a later response needs it."""
    query = select(RESPONSE_SIZE).select_from(sessions.join(replies))
    return connection.scalar(query.where(sessions.c.key == response.key)) or 0


def charge_for(connection: Connection, response: Session) -> None:
    own_turn = connection.execute(TURNS_SIZE.where(turns.c.key == response.head)).scalar_one()
    charge(connection, response.owner, response_size(connection, response) + own_turn)
    check_chain(connection, response)


def charge(connection: Connection, owner: str, size: int) -> None:
    update = response_shares.update().filter_by(owner=owner)
    if not connection.execute(update.values(size=response_shares.c.size + size)).rowcount:
        connection.execute(response_shares.insert(), {"owner": owner, "size": size})


def of_responses(connection: Connection) -> dict[str, int]:
    rows = connection.execute(select(response_shares).where(response_shares.c.size > 0))
    return {row.owner: row.size for row in rows}


def against_response_budget(connection: Connection) -> dict[str, int]:
    held = Counter(of_responses(connection))
    allowances = select(response_allowances).where(response_allowances.c.expiry > now())
    for allowance in connection.execute(allowances):
        held[allowance.owner] -= allowance.size
    return {owner: size for owner, size in held.items() if size > 0}


def recount_responses(connection: Connection) -> None:
    heads = select(sessions.c.owner, sessions.c.head.label("turn")).where(_IS_RESPONSE)
    needed = heads.cte(recursive=True)
    needed = needed.union(
        select(needed.c.owner, turns.c.parent).where(turns.c.key == needed.c.turn)
    )
    history = select(needed.c.owner, func.sum(_TURN_SIZE)).where(turns.c.key == needed.c.turn)
    own = select(sessions.c.owner, func.sum(RESPONSE_SIZE)).select_from(sessions.join(replies))
    connection.execute(response_shares.delete())
    for query in history.group_by(needed.c.owner), own.where(_IS_RESPONSE).group_by("owner"):
        for owner, size in connection.execute(query).all():
            charge(connection, owner, int(size))


def hand_over(connection: Connection, giver: str, recipient: str) -> None:
    """After the giver's sessions and responses have become the recipient's."""
    for table in snapshot_shares, pages, response_allowances:
        connection.execute(table.update().filter_by(owner=giver).values(owner=recipient))
    recount_responses(connection)


def snapshot_to_evict(connection: Connection, incoming: dict[str, int]) -> str | None:
    """The turn of the oldest one of whoever would hold the most with what is `incoming`."""
    owner, size, saved_at = snapshot_shares.c["owner", "size", "saved_at"]
    totals = select(owner, func.sum(size).label("size"), func.min(saved_at).label("oldest"))

    rows = connection.execute(totals.group_by(owner)).all()
    held = Counter(incoming)
    held.update(sizes_of_pages(connection))
    held.update({row.owner: int(row.size) for row in rows})
    largest = max(rows, key=lambda row: (held[row.owner], -row.oldest), default=None)
    if largest is None or any(held[largest.owner] < held[newcomer] for newcomer in incoming):
        return None
    oldest = select(snapshot_shares.c.turn).filter_by(owner=largest.owner, saved_at=largest.oldest)
    turn: str | None = connection.scalar(oldest)
    return turn

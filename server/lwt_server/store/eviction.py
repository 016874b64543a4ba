"""Which stored responses give way when their budget is exceeded.

Deleting a chain's older responses frees little, and deleting its last frees the whole history. So
each choice is weighed before anything is deleted.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, Select, exists, func, select

from lwt_server.store import shares
from lwt_server.store.ancestry import ancestry, climb
from lwt_server.store.tables import replies, sessions, turns

_ROWS_PER_QUERY = 32
# An owner with this many chains that are too large to spare is taken to have no smaller one.
_MAX_PASSED_CHAINS = 16


class Loss(NamedTuple):
    responses: list[str]
    """Their keys, the oldest first."""
    size: int


def _branch() -> tuple[Select[str, int], Select[int]]:
    """The responses, and the size of the turns, from a chain's last fork to `head`."""
    ancestors, sibling = ancestry(), turns.alias()
    forks = exists().where(sibling.c.parent == ancestors.c.parent, sibling.c.key != ancestors.c.key)
    keys = select(climb(ancestors, ~forks).c.key)
    responses = _SIZES.where(sessions.c.head.in_(keys)).order_by(sessions.c.key)
    return responses, shares.TURNS_SIZE.where(turns.c.key.in_(keys))


_SIZE = func.coalesce(shares.RESPONSE_SIZE, 0).label("size")
_SIZES = select(sessions.c.key, _SIZE).select_from(sessions.outerjoin(replies))
_IS_FOLLOWED = exists().where(turns.c.parent == sessions.c.head).label("is_followed")
_RESPONSES = _SIZES.add_columns(sessions.c.head, _IS_FOLLOWED).where(sessions.c.kind == "response")
_BRANCH_RESPONSES, _BRANCH_TURNS_SIZE = _branch()


def next_to_go(connection: Connection, held: dict[str, int], budget: int) -> list[str]:
    """The keys of some responses of one owner. Empty if `held` counts an owner who has none."""
    excess, share = sum(held.values()) - budget, budget / len(held)
    largest_first = sorted(held, key=held.__getitem__, reverse=True)
    newest = {owner: _newest(connection, owner) for owner in largest_first}
    if not all(newest.values()):
        return []
    writer = max(newest, key=newest.__getitem__)
    for owner in largest_first:
        spare = held[owner] - share
        if spare > 0 and (loss := _oldest(connection, owner, excess, spare, newest[writer])):
            return loss.responses

    # Someone must go below an equal share: if it can, the owner whose response caused the excess.
    if loss := _oldest(connection, writer, excess, kept=newest[writer]):
        return loss.responses
    others = (owner for owner in largest_first if owner != writer)
    losses = {owner: loss for owner in others if (loss := _oldest(connection, owner, excess))}
    if losses and held[writer] <= budget:
        return losses[max(losses, key=lambda owner: held[owner] - losses[owner].size)].responses
    # During a transfer, the last of a chain may be another owner's already.
    loss = _oldest(connection, writer, excess) or _oldest(connection, writer, excess=0)
    return loss.responses if loss else []


def _oldest(
    connection: Connection, owner: str, excess: int, spare: float = math.inf, kept: str = ""
) -> Loss | None:
    """The oldest that are worth deleting, and free no more than `spare`.

    Those that others follow go only if that ends the excess or uses up `spare`, or with the last
    of their chain. The response `kept` stays.
    """
    followed, size, passed = list[str](), 0, 0
    for response in _oldest_first(connection, owner):
        if response.key == kept or passed == _MAX_PASSED_CHAINS:
            break
        if not response.is_followed:
            if (loss := _whole_branch(connection, response)).size <= spare:
                return loss
            passed += 1
        elif size + response.size > spare:
            return Loss(followed, size) if followed else None
        else:
            followed.append(response.key)
            if (size := size + response.size) >= excess:
                return Loss(followed, size)
    return None


def _whole_branch(connection: Connection, last: Row[Any]) -> Loss:
    head = {"head": last.head}
    responses: Sequence[Any] = connection.execute(_BRANCH_RESPONSES, head).all() or [last]
    size = connection.execute(_BRANCH_TURNS_SIZE, head).scalar_one()
    return Loss([row.key for row in responses], size + sum(row.size for row in responses))


def _oldest_first(connection: Connection, owner: str) -> Iterator[Row[Any]]:
    theirs = _RESPONSES.where(sessions.c.owner == owner).order_by(sessions.c.key)
    theirs, last = theirs.limit(_ROWS_PER_QUERY), ""
    while rows := connection.execute(theirs.where(sessions.c.key > last)).all():
        yield from rows
        last = rows[-1].key


def _newest(connection: Connection, owner: str) -> str:
    newest = select(func.max(sessions.c.key)).filter_by(owner=owner, kind="response")
    return connection.scalar(newest) or ""

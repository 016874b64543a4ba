"""Ways up the tree of turns, from the parameter `head`.

Make each query of these once, at import: SQLAlchemy's aliases and CTEs are slow to build, and
only the cycle collector frees them.
"""

from typing import Any

from sqlalchemy import CTE, ColumnElement, bindparam, exists, literal, select

from lwt_server.store.tables import sessions, turns

HEAD = bindparam("head", type_=turns.c.key.type)

_COLUMNS = "key", "parent", "start", "restarts"


def ancestry() -> CTE:
    """Just the head, for `climb` to go on from."""
    return select(*turns.c[_COLUMNS]).where(turns.c.key == HEAD).cte(recursive=True)


def climb(ancestors: CTE, *conditions: ColumnElement[bool]) -> CTE:
    """Add the parent of each turn on the way that meets the conditions."""
    parent = turns.alias()
    step = select(*parent.c[_COLUMNS]).where(parent.c.key == ancestors.c.parent, *conditions)
    return ancestors.union_all(step)


def leads_only_to_child(ancestors: CTE) -> ColumnElement[bool]:
    return ~_is_needed(ancestors.c.parent, ancestors.c.key)


def head_is_needed() -> ColumnElement[bool]:
    return _is_needed(HEAD, except_child=literal(""))


def _is_needed(turn: ColumnElement[Any], except_child: ColumnElement[Any]) -> ColumnElement[bool]:
    child = turns.alias()
    has_other_child = exists().where(child.c.parent == turn, child.c.key != except_child)
    return has_other_child | exists().where(sessions.c.head == turn)

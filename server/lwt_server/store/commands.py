"""`lwt store`. Each command imports what it needs, so that `--help` answers at once.

No error repeats an owner that was typed, since it could be a key.
"""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from lwt_server.errors import StartError
from lwt_server.flags.keys import (
    KEYLESS_LABEL,
    KEYLESS_OWNER,
    NAME_RULE,
    Key,
    is_hashed_owner,
    is_name,
)
from lwt_server.options import DEFAULT_DATA_DIR, DataDir, NamedKeys, Options, PlainKeys, StoreUrl

if TYPE_CHECKING:
    from lwt_server.store.dialect import Dialect
    from lwt_server.store.owners import Counts

_SCRUB_TRIES, _SCRUB_PAUSE_SECONDS = 20, 0.1
_ROW = "{:<{width}}  {:>9}  {:>9}  {:>10}  {:>10}  {}"

Owner = Annotated[str, Argument(help="As `lwt store owners` shows it.", show_default=False)]


def list_owners(
    data_dir: DataDir = DEFAULT_DATA_DIR,
    store: StoreUrl = None,
    api_key: PlainKeys = None,
    api_keys_file: NamedKeys = None,
) -> None:
    """List the owners, what each has stored, and which of the given keys reach it."""
    from rich.filesize import decimal

    from lwt_server.store import owners
    from lwt_server.store.offline import existing_store

    keys = Options(api_key=api_key, api_keys_file=api_keys_file).keys
    with existing_store(data_dir, store) as dialect, dialect.transaction("read") as connection:
        counts, sizes = owners.counts(connection), owners.sizes(connection)
    rows = [("OWNER", "SESSIONS", "RESPONSES", "LOGS", "SNAPSHOTS", "KEYS" if keys else "")]
    for owner in sorted(counts.keys() | {key.owner for key in keys}):
        held, size = counts.get(owner, owners.Counts()), sizes.get(owner, owners.Sizes())
        numbers = f"{held.sessions:,}", f"{held.responses:,}"
        amounts = decimal(size.log_bytes), decimal(size.snapshot_bytes)
        rows.append((owner or KEYLESS_LABEL, *numbers, *amounts, _keys_of(owner, keys)))
    width = max(len(label) for label, *_ in rows)
    for row in rows:
        print(_ROW.format(*row, width=width).rstrip())


def transfer(
    owner: Owner,
    recipient: Annotated[str, Argument(help="Another owner, or a new name.", show_default=False)],
    data_dir: DataDir = DEFAULT_DATA_DIR,
    store: StoreUrl = None,
    api_key: PlainKeys = None,
    api_keys_file: NamedKeys = None,
) -> None:
    """Hand all of an owner's sessions and responses to another. Ids that clash get a number."""
    from lwt_server.store import owners
    from lwt_server.store.offline import existing_store

    keys = Options(api_key=api_key, api_keys_file=api_keys_file).keys
    if any(key.secret == recipient for key in keys):
        raise StartError("The recipient is a key. Give its owner, as `lwt store owners` shows it.")
    if not (recipient == KEYLESS_LABEL or is_hashed_owner(recipient) or is_name(recipient)):
        raise StartError(f"The recipient is neither an owner nor a name, which is {NAME_RULE}.")
    if owner == recipient:
        raise StartError("The owner and the recipient are the same.")
    with existing_store(data_dir, store, to_change=True) as dialect:
        held = _held_by(dialect, owner)
        for session in owners.hand_over(dialect, _stored(owner), _stored(recipient)):
            if session.new_id != session.old_id:
                print(f"{session.old_id} was taken, and is now {session.new_id}")
    print(f"Handed over {held}.")
    if keys and _keys_of(_stored(recipient), keys) == "none":
        print("No configured key reaches the recipient yet.")


def delete(
    owner: Owner,
    yes: Annotated[bool, Option("--yes", help="Do not ask first.")] = False,
    data_dir: DataDir = DEFAULT_DATA_DIR,
    store: StoreUrl = None,
) -> None:
    """Delete all of an owner's sessions and responses. Its keys go on working."""
    from lwt_server.store import owners
    from lwt_server.store.offline import existing_store

    with existing_store(data_dir, store, to_change=True) as dialect:
        held = _held_by(dialect, owner)
        if not yes:
            typer.confirm(f"Delete the {held} of {owner}?", abort=True)
        owners.delete(dialect, _stored(owner))
        print(f"Deleted {held}.")
        for _ in range(_SCRUB_TRIES):
            if dialect.scrub():
                return
            time.sleep(_SCRUB_PAUSE_SECONDS)
        print("The store is busy, so its write-ahead log keeps copies until it is next emptied.")


def backup(
    file: Annotated[Path, Argument(help="The file to write; it must not exist.")],
    data_dir: DataDir = DEFAULT_DATA_DIR,
    store: StoreUrl = None,
) -> None:
    """Copy an SQLite store as it is at one moment, even while a server runs."""
    from lwt_server.store.backup import back_up
    from lwt_server.store.offline import existing_file

    if store:
        raise StartError("This store is in PostgreSQL. Back it up with pg_dump.")
    back_up(source := existing_file(data_dir), file)
    print(f"Wrote {file}. To restore it, make it {source.name} in a new data folder.")


def _stored(label: str) -> str:
    return KEYLESS_OWNER if label == KEYLESS_LABEL else label


def _held_by(dialect: "Dialect", label: str) -> "Counts":
    from lwt_server.store import owners

    with dialect.transaction("read") as connection:
        held = owners.counts(connection).get(_stored(label))
    # An empty argument is an unset shell variable, and does not mean the keyless owner.
    if not (label and held):
        raise StartError("That owner has nothing stored. `lwt store owners` lists those that do.")
    return held


def _keys_of(owner: str, keys: Sequence[Key]) -> str:
    for number, key in enumerate(keys, start=1):
        if is_hashed_owner(owner) and key.hashed_owner == owner:
            return f"goes to {key.name} at the next start" if key.name else f"plain key {number}"
    count = sum(key.name == owner for key in keys)
    return str(count or "none") if keys else ""

"""Exports a session as a file, and makes a session of one."""

import dataclasses
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from lwt_engine.shared import chain
from lwt_engine.shared.settings import pages_for
from lwt_server.catalog.catalog import ServedModel
from lwt_server.generation.job import LostPagesError
from lwt_server.offload import offload
from lwt_server.sessions.export_format import (
    MAX_MESSAGE_BYTES,
    MAX_PAGED_BYTES,
    Export,
    Header,
    pages_shape,
    snapshot_bytes,
)
from lwt_server.sessions.history import decode_messages, encode_messages
from lwt_server.sessions.pages import PageSource, page_bytes_of, read_pages
from lwt_server.sessions.sessions import Sessions, empty_session
from lwt_server.store import snapshots, transactions
from lwt_server.store.records import (
    ModelName,
    NewTurn,
    Session,
    Snapshot,
    SnapshotRef,
    new_key,
)


class _Found(NamedTuple):
    snapshot: Snapshot
    pages: bytes | bytearray | memoryview


async def export_session(
    sessions: Sessions, owner: str, session_id: str, with_state: bool
) -> Export:
    """The log can always be had, even when the session's model is gone."""
    session, tokens, history = await sessions.database.read(
        transactions.find_whole, owner, session_id
    )
    weights = sessions.models.last_weights.get(ModelName(session.model, session.tokenizer), "")
    header = Header(session.model, session.tokenizer, session.turn, weights)
    export, max_length = Export(header, tokens, None), session.length
    if 0 < (size := sum(map(len, history.messages))) <= MAX_MESSAGE_BYTES:
        messages = await offload(lambda: decode_messages(history.messages), size)
        header = replace(header, frozen=history.frozen)
        export = Export(header, tokens, None, messages=encode_messages(messages))
        awaits_results = any(message.calls for message in messages[-1:])
        if session.resume.lasting is not None and not awaits_results:
            max_length = session.resume.lasting
    if not with_state or (model := sessions.models.served_for(session)) is None:
        return export
    config = model.config
    if config.kv and snapshot_bytes(config, session.length) > MAX_PAGED_BYTES:
        return export
    found = await _from_engine(sessions, session, model, max_length)
    if (found := found or await _from_store(sessions, session, model, max_length)) is None:
        return export
    snapshot, data = found
    header = replace(header, weights=snapshot.fingerprint, consumed=snapshot.ref.length)
    state, pages = np.frombuffer(snapshot.state, "<f4").reshape(config.state_shape), None
    if kv := config.kv:
        pages = np.frombuffer(data, kv.dtype).reshape(pages_shape(kv, header.consumed))
    return dataclasses.replace(export, header=header, state=state, pages=pages)


async def _from_engine(
    sessions: Sessions, session: Session, model: ServedModel, max_length: int
) -> _Found | None:
    resume = session.resume
    refs = [ref for ref in resume.earlier or resume.snapshots if ref.length <= max_length]
    if (snapshot := await sessions.saver.fetch(refs, model)) is None:
        return None
    if (source := sessions.saver.pages_of(snapshot, model)) is None:
        return _Found(snapshot, b"")
    data = await source.fetch(0, pages_for(snapshot.ref.length))
    return None if data is None else _Found(snapshot, data)


async def _from_store(
    sessions: Sessions, session: Session, model: ServedModel, max_length: int
) -> _Found | None:
    fingerprint, data = sessions.engine.fingerprint(model.index), bytearray()
    snapshot = await sessions.database.read(snapshots.latest, session, fingerprint, max_length)
    if snapshot is None:
        return None
    if page_bytes := page_bytes_of(model.config):
        try:
            async for batch in read_pages(sessions.database, snapshot, page_bytes):
                data += batch
        except LostPagesError:
            return None
    return _Found(snapshot, data)


async def import_session(
    sessions: Sessions, owner: str, session_id: str | None, model_name: str | None, export: Export
) -> Session:
    model = _model_for(sessions, export.header, model_name)
    fingerprint = sessions.engine.fingerprint(model.index)
    if export.header.weights != fingerprint:
        # The first turn reads the tokens, as after any change of weights.
        export = dataclasses.replace(export, state=None, pages=None)
    await offload(lambda: export.check(model.config, model.vocabulary.fingerprint), export.size)
    # Nothing proves that the state follows from the tokens, so it gets a chain of its own.
    empty = empty_session(owner, session_id, model, chain.seed(owner, import_id=new_key()))
    tokens = export.packed_tokens
    turns = [NewTurn(tokens, export.messages)]
    if export.messages and (cut := export.header.frozen * chain.TOKEN_BYTES):
        turns = [NewTurn(tokens[:cut]), NewTurn(tokens[cut:], export.messages)]
    empty = replace(empty, turn=export.header.turn - len(turns))
    session = await sessions.database.write(transactions.create_with_turns, empty, turns)
    if export.state is not None and session.head:
        length = export.header.consumed
        ref = SnapshotRef(length, chain.extend(empty.seed, tokens[: length * chain.TOKEN_BYTES]))
        snapshot = Snapshot(ref, fingerprint, export.state.tobytes())
        pages = None if export.pages is None else _source_of(export.pages)
        await sessions.saver.store(session, snapshot, pages)
    return session


def _source_of(pages: np.ndarray) -> PageSource:
    async def fetch(first: int, count: int) -> memoryview:
        return pages[first : first + count].ravel().view(np.uint8).data

    return PageSource(pages[0].nbytes, fetch)


def _model_for(sessions: Sessions, header: Header, name: str | None) -> ServedModel:
    """Unless told: the one with the same weights, whatever it is called, or else the same name."""
    if name is not None:
        return sessions.catalog.find(name)
    named = sessions.catalog.models.get(header.model)
    if named and sessions.engine.fingerprint(named.index) == header.weights:
        return named
    same_weights = sessions.models.with_weights(header.weights, header.tokenizer)
    return same_weights or sessions.catalog.find(header.model)

"""Exports a session as a file, and makes a session of one."""

import dataclasses

import numpy as np
from msgspec.structs import replace

from lwt_engine.shared import chain
from lwt_server.catalog.catalog import ServedModel
from lwt_server.sessions.export_format import Export, Header
from lwt_server.sessions.sessions import Sessions, empty_session
from lwt_server.store import snapshots, transactions
from lwt_server.store.records import (
    ModelName,
    NewTurn,
    ResumeInfo,
    Session,
    Snapshot,
    SnapshotRef,
    new_key,
)


async def export_session(
    sessions: Sessions, owner: str, session_id: str, with_state: bool
) -> Export:
    """The log can always be had, even when the session's model is gone."""
    session, tokens = await sessions.database.read(transactions.find_with_tokens, owner, session_id)
    weights = sessions.models.last_weights.get(ModelName(session.model, session.tokenizer), "")
    header = Header(session.model, session.tokenizer, session.turn, weights)
    if with_state and (model := sessions.models.served_for(session)):
        fingerprint = sessions.engine.fingerprint(model.index)
        snapshot = await sessions.saver.fetch(session, model.index) or await sessions.database.read(
            snapshots.latest, session, fingerprint
        )
        if snapshot:
            header = replace(header, weights=snapshot.fingerprint, consumed=snapshot.ref.length)
            state = np.frombuffer(snapshot.state, "<f4").reshape(model.config.state_shape)
            return Export(header, tokens, state)
    return Export(header, tokens, None)


async def import_session(
    sessions: Sessions, owner: str, session_id: str | None, model_name: str | None, export: Export
) -> Session:
    model = _model_for(sessions, export.header, model_name)
    fingerprint = sessions.engine.fingerprint(model.index)
    if export.header.weights != fingerprint:
        # The first turn reads the tokens, as after any change of weights.
        export = dataclasses.replace(export, state=None)
    export.check(model.config, model.vocabulary.fingerprint)
    # Nothing proves that the state follows from the tokens, so it gets a chain of its own.
    empty = empty_session(owner, session_id, model, chain.seed(owner, import_id=new_key()))
    tokens = export.packed_tokens
    # The engine has no snapshot: the first turn finds the stored one, or else reads the log.
    session = replace(empty.after_turn(tokens, ResumeInfo([])), turn=export.header.turn)
    await sessions.database.write(
        transactions.commit_turn, empty, session, NewTurn(tokens), replies={}, is_new=True
    )
    if export.state is not None and session.head:
        length = export.header.consumed
        ref = SnapshotRef(length, chain.extend(empty.seed, tokens[: length * chain.TOKEN_BYTES]))
        await sessions.saver.store(session, Snapshot(ref, fingerprint, export.state.tobytes()))
    return session


def _model_for(sessions: Sessions, header: Header, name: str | None) -> ServedModel:
    """Unless told: the one with the same weights, whatever it is called, or else the same name."""
    if name is not None:
        return sessions.catalog.find(name)
    named = sessions.catalog.models.get(header.model)
    if named and sessions.engine.fingerprint(named.index) == header.weights:
        return named
    same_weights = sessions.models.with_weights(header.weights, header.tokenizer)
    return same_weights or sessions.catalog.find(header.model)

"""Lets a character that one turn cut be completed by the next."""

import codecs
from dataclasses import replace

from lwt_engine.shared import chain
from lwt_server.generation.job import Job
from lwt_server.store import log
from lwt_server.store.database import Database
from lwt_server.store.records import Session

# An open character has at most this many bytes, and so at most this many tokens.
_MAX_OPEN_BYTES = 3
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


async def with_open_character(job: Job, session: Session, database: Database) -> Job:
    (prompt,), spell = job.prompts, job.model.vocabulary.spell
    before = spell(chain.unpack(session.resume.tail[-_MAX_OPEN_BYTES * chain.TOKEN_BYTES :]))
    if session.length and not before.lstrip(_CONTINUATION_BYTES):
        start = max(0, session.length - _MAX_OPEN_BYTES)
        before = spell(chain.unpack(await database.read(log.tokens_from, session, start)))
    if not prompt.echo:
        before += spell(prompt.tokens[-_MAX_OPEN_BYTES:])
    elif prompt.echo[0] not in _CONTINUATION_BYTES:
        before = b""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    decoder.decode(before)
    open_character, _ = decoder.getstate()
    return replace(job, prompts=[replace(prompt, open_character=open_character, may_go_on=True)])

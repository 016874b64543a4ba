"""A session's turn: a reply that is committed before its last delta is let out."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

from msgspec.structs import replace

from lwt_engine.shared import chain
from lwt_server.catalog.catalog import ServedModel
from lwt_server.errors import ApiError
from lwt_server.generation.choice import Choice
from lwt_server.generation.deltas import Delta, Usage, join
from lwt_server.generation.generation import Generation
from lwt_server.sessions.claims import Claim
from lwt_server.sessions.history import NewMessages, encode_messages
from lwt_server.sessions.sessions import Sessions
from lwt_server.store import transactions
from lwt_server.store.records import (
    Idempotency,
    NewTurn,
    ResumeInfo,
    Session,
    SnapshotRef,
    StoredReply,
)


@dataclass(frozen=True)
class Commit:
    """Where a reply is to be stored."""

    session: Session
    """The row to append to. A response's is new, and is created with its one turn."""
    idempotency: Idempotency | None = None
    """With one, the reply itself is kept too."""
    claim: Claim | None = None
    """Released when the turn ends."""
    messages: NewMessages | None = None
    """To be kept with the reply. Without them the turn is raw."""
    restarts: bool = False
    """Whether the prompt begins with the session's `length` tokens, rendered from its history."""
    lasting: int | None = None
    """As `ResumeInfo` has it."""


class Turn:
    def __init__(self, sessions: Sessions, generation: Generation, commit: Commit) -> None:
        self.id, self.created, self.model = generation.id, generation.created, generation.model
        self._sessions, self._generation, self._commit = sessions, generation, commit
        self._is_ending = False

    @property
    def usage(self) -> Usage:
        return self._generation.usage

    async def stream(self) -> AsyncIterator[list[Delta]]:
        kept: list[Delta] = []
        async for deltas in self._generation.stream():
            if self._commit.idempotency or self._commit.messages:
                kept += deltas
            if deltas[-1].finish:
                self._is_ending = True
                # A disconnect cannot stop a commit, so it must not end the turn before one does.
                if errors := await asyncio.shield(self._store(kept)):
                    # No name keeps it, or it and this frame would refer to each other.
                    raise errors.pop()
            yield deltas

    def close(self) -> None:
        self._generation.close()
        if not self._is_ending:
            self._is_ending = True
            self._release(committed=False)

    async def _store(self, deltas: list[Delta]) -> list[ApiError]:
        """Its error is returned, since nobody may be left to catch it."""
        try:
            after = await self._write(join(deltas))
        except BaseException as error:
            self._release(committed=False)
            if isinstance(error, ApiError):
                return [error]
            raise
        self._release(committed=True)
        self._sessions.pin(after)
        self._sessions.has_new_responses |= after.kind == "response"
        usage = self.usage
        tokens_read = usage.prompt_tokens - usage.cached_tokens + usage.completion_tokens
        self._sessions.saver.note(after, self.model, tokens_read, self._to_store(after.resume))
        return []

    async def _write(self, deltas: list[Delta]) -> Session:
        commit, before = self._commit, self._commit.session
        (choice,) = self._generation.choices
        shown = choice.shown()
        tokens = chain.pack(choice.prompt.tokens[before.length if commit.restarts else 0 :] + shown)
        resume = _resume_info(choice, shown)
        if commit.lasting is not None:
            carried = [] if commit.restarts else before.resume.earlier
            resume = _for_rewriting(resume, choice, carried, commit.lasting)
        after = before.after_turn(tokens, resume)
        replies, messages = {}, None
        if commit.claim:
            after = replace(after, last_request=commit.claim.request)
        if commit.idempotency:
            key, request = commit.idempotency
            replies[key] = StoredReply(request, self.id, self.created, deltas, self.usage)
        if commit.messages is not None:
            messages = encode_messages(commit.messages.with_reply(deltas[0].as_message()))
        new, is_new = NewTurn(tokens, messages, commit.restarts), before.kind == "response"
        await self._sessions.database.write(
            transactions.commit_turn, before, after, new, replies, is_new
        )
        return after

    def _to_store(self, resume: ResumeInfo) -> list[SnapshotRef]:
        """A template may rewrite the reply, so a chat's is of its prompt: a new one that lasts."""
        if resume.lasting is None:
            return resume.snapshots
        new = [ref for ref in resume.earlier if ref not in self._commit.session.resume.earlier]
        return [ref for ref in new if resume.lasts(ref)] or resume.earlier[:1]

    def _release(self, committed: bool) -> None:
        if self._commit.claim:
            self._sessions.claims.release(self._commit.claim, committed)


def _resume_info(choice: Choice, shown: list[int]) -> ResumeInfo:
    """Of the snapshots that the engine took, those that the next turn can start from."""
    context = choice.prompt.context
    logged = context.tokens + choice.prompt.tokens + shown
    reply_start = context.skipped + len(logged) - len(shown)
    # A stop string can leave the log with other tokens than the engine read.
    agreed = reply_start + chain.common_length(choice.sampled, shown)
    # One from inside the prompt would put the rest of the prompt in the session's row.
    usable = [saved for saved in choice.saved if reply_start - 1 <= saved.length <= agreed]
    if not usable:
        return ResumeInfo([])
    refs = [SnapshotRef(saved.length, saved.name) for saved in reversed(usable)]
    return ResumeInfo(refs, chain.pack(logged[refs[-1].length - context.skipped :]))


def _for_rewriting(
    resume: ResumeInfo, choice: Choice, carried: list[SnapshotRef], lasting: int
) -> ResumeInfo:
    """With the last snapshot of the prompt, and the last that a new user message leaves valid."""
    context = choice.prompt.context
    reply_start = context.skipped + len(context.tokens) + len(choice.prompt.tokens)
    taken = [SnapshotRef(saved.length, saved.name) for saved in choice.saved]
    by_length = {ref.length: ref for ref in carried + taken if ref.length < reply_start}
    that_lasts = max((length for length in by_length if length <= lasting), default=0)
    wanted = {max(by_length, default=0), that_lasts} - {0}
    earlier = [by_length[length] for length in sorted(wanted, reverse=True)]
    in_reply = [ref for ref in resume.snapshots if ref.length >= reply_start][:1]
    tail = resume.tokens_after(in_reply[0]) if in_reply else b""
    return ResumeInfo(in_reply, tail, earlier, lasting)


class Replay:
    """A stored turn, given again."""

    def __init__(self, stored: StoredReply, model: ServedModel) -> None:
        self.id, self.created, self.usage = stored.id, stored.created, stored.usage
        self.model, self._deltas = model, stored.deltas

    async def stream(self) -> AsyncIterator[list[Delta]]:
        yield self._deltas

    def close(self) -> None:
        pass

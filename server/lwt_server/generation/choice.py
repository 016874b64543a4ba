"""Turns one sequence's tokens into text: whole characters, cut at stop strings."""

import codecs
from collections.abc import Container

from lwt_engine.messages import SavedSnapshot, Score, Update
from lwt_server.generation.deltas import Delta, ScoredToken
from lwt_server.generation.job import Prompt
from lwt_server.generation.stops import StopScanner
from lwt_server.text.vocabulary import Vocabulary


class _Cursor:
    """Decodes bytes as they come, and counts the characters."""

    def __init__(self) -> None:
        self.offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    @property
    def is_between_characters(self) -> bool:
        return not self._decoder.getstate()[0]

    def advance(self, data: bytes, final: bool = False) -> str:
        text = self._decoder.decode(data, final)
        self.offset += len(text)
        return text


class Choice:
    def __init__(
        self, index: int, prompt: Prompt, vocabulary: Vocabulary, stop_tokens: Container[int] = ()
    ) -> None:
        self.sampled: list[int] = []
        self.cached = 0
        self.saved: list[SavedSnapshot] = []
        self._ended_by_token = self._stopped = False
        self._characters_shown = 0
        self._index, self.prompt, self._vocabulary = index, prompt, vocabulary
        self._stop_tokens = stop_tokens
        self._prompt_tokens_scored, self._unechoed = 0, prompt.unechoed
        self._in_prompt, self._in_reply = _Cursor(), _Cursor()
        self._unsent_echo = self._in_reply.advance(prompt.echo)
        self._scanner = StopScanner(prompt.stops)

    def take(self, update: Update) -> Delta:
        self.saved += update.saved
        scored = self._score_prompt(update.prompt_scores) if self.prompt.scored else []
        data, finish = b"", update.finish
        if update.token is not None:
            self.sampled.append(update.token)
            data = self._bytes_at(len(self.sampled) - 1)
            if update.token in self._stop_tokens and self._may_stop:
                data, finish = b"", "stop"
            if update.score is not None:
                scored.append(ScoredToken(update.token, self._in_reply.offset, update.score))
        piece = self._in_reply.advance(data, final=finish is not None)
        text, stopped = self._scanner.feed(piece, self._may_stop)
        if finish:
            text += self._scanner.flush()
            self._ended_by_token = finish == "stop"
        self._characters_shown += len(text)
        self._stopped = stopped
        text, self._unsent_echo = self._unsent_echo + text, ""
        return Delta(self._index, text, scored, "stop" if stopped else finish)

    @property
    def _may_stop(self) -> bool:
        return len(self.sampled) > self.prompt.sampling.min_tokens

    def _bytes_at(self, place: int) -> bytes:
        data = self._vocabulary.reply_bytes[self.sampled[place]]
        return data if place else data.removeprefix(self.prompt.reply_padding)

    def shown(self) -> list[int]:
        """The reply's tokens as the client saw it: without the EOS or stop string that ended it."""
        if not self._stopped:
            return self.sampled[:-1] if self._ended_by_token else self.sampled
        cursor, pieces, whole_tokens, covered = _Cursor(), [], 0, 0
        for place in range(len(self.sampled)):
            pieces.append(cursor.advance(self._bytes_at(place)))
            if cursor.offset <= self._characters_shown and cursor.is_between_characters:
                whole_tokens, covered = place + 1, cursor.offset
        rest = "".join(pieces)[covered : self._characters_shown]
        if not whole_tokens:
            rest = self.prompt.reply_padding.decode() + rest
        cut = self._vocabulary.encode(rest, special_tokens=False, continues=True)
        return self.sampled[:whole_tokens] + cut

    def _score_prompt(self, scores: list[Score]) -> list[ScoredToken]:
        is_first = not (self._prompt_tokens_scored or self.prompt.context.tokens)
        unpredicted: list[Score | None] = [None] if is_first else []
        scored = []
        for score in unpredicted + scores:
            token = self.prompt.tokens[self._prompt_tokens_scored]
            scored.append(ScoredToken(token, self._in_prompt.offset, score))
            spelling = self._vocabulary.spellings[token]
            self._in_prompt.advance(spelling[self._unechoed :])
            self._unechoed = max(0, self._unechoed - len(spelling))
            self._prompt_tokens_scored += 1
        return scored

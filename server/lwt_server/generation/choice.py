"""Turns one sequence's tokens into text: whole characters, cut at stop strings."""

import codecs
from collections.abc import Container

from lwt_engine.messages import SavedSnapshot, Score, Update
from lwt_server.generation.deltas import Delta, ScoredToken
from lwt_server.generation.job import Prompt
from lwt_server.generation.reply_parser import ReplyParser
from lwt_server.generation.stops import StopScanner, mark_special_tokens
from lwt_server.text.vocabulary import Vocabulary


class _Cursor:
    """Decodes bytes as they come, and counts the characters."""

    def __init__(self, open_character: bytes) -> None:
        self.offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._decoder.setstate((open_character, 0))

    @property
    def open_character(self) -> bytes:
        return self._decoder.getstate()[0]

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
        self._in_prompt = _Cursor(prompt.open_character)
        self._in_reply = _Cursor(prompt.open_character)
        self._unsent_echo = self._in_reply.advance(prompt.echo)
        self._open_before_reply = self._in_reply.open_character
        self._stops = mark_special_tokens(tuple(prompt.stops), vocabulary)
        self._scanner = StopScanner(self._stops.stops)
        self._parser = ReplyParser(prompt.rules) if prompt.rules else None
        self._before_answer: list[ScoredToken] = []

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.reasoning_tokens if self._parser else 0

    def take(self, update: Update) -> Delta:
        self.saved += update.saved
        scored = self._score_prompt(update.prompt_scores) if self.prompt.scored else []
        data, mark, finish = b"", "", update.finish
        if update.token is not None:
            self.sampled.append(update.token)
            data = self._bytes_at(len(self.sampled) - 1)
            mark = self._stops.marks.get(update.token, "")
            if update.token in self._stop_tokens and self._may_stop:
                data, finish = b"", "stop"
            if update.score is not None:
                scored.append(ScoredToken(update.token, self._in_reply.offset, update.score))
        piece = self._in_reply.advance(data, final=finish is not None and not self.prompt.may_go_on)
        parser, reasoning = self._parser, ""
        if parser:
            # Stop strings and logprobs are of the answer alone.
            mark = "" if parser.is_outside_answer else mark
            token = None if finish == "stop" else update.token
            reasoning, piece = parser.feed(token, piece + mark, is_last=finish is not None)
            scored, mark = self._in_answer(scored, parser.answer_start), ""
        text, stopped = self._scanner.feed(piece + mark, self._may_stop)
        if finish:
            text += self._scanner.flush()
            self._ended_by_token = finish == "stop"
        self._characters_shown += len(text)
        self._stopped = stopped
        text, self._unsent_echo = self._unsent_echo + self._stops.unmarked(text), ""
        delta = Delta(self._index, text, scored, "stop" if stopped else finish, reasoning)
        if parser and finish and not stopped:
            delta.calls = parser.calls()
            if delta.calls and finish == "stop":
                delta.finish = "tool_calls"
        return delta

    def _in_answer(self, scored: list[ScoredToken], start: int | None) -> list[ScoredToken]:
        """With offsets from its start, which is known only some tokens after it."""
        self._before_answer += scored
        if start is None or not self._before_answer:
            return []
        pending, self._before_answer = self._before_answer, []
        ends = [token.offset for token in pending[1:]] + [self._in_reply.offset]
        return [
            token._replace(offset=max(0, token.offset - start))
            for token, end in zip(pending, ends, strict=True)
            if token.offset >= start or end > start
        ]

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
        before_answer = (self._parser.answer_start or 0) if self._parser else 0
        end = before_answer + self._characters_shown
        cursor, pieces, whole_tokens, covered = _Cursor(self._open_before_reply), [], 0, 0
        for place, token in enumerate(self.sampled):
            mark = self._stops.marks.get(token, "")
            pieces.append(cursor.advance(self._bytes_at(place)) + mark)
            cursor.offset += len(mark)
            if cursor.offset <= end and not cursor.open_character:
                whole_tokens, covered = place + 1, cursor.offset
        rest = self._stops.unmarked("".join(pieces)[covered:end])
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

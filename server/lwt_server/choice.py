"""Turns one sequence's tokens into text: whole characters, cut at stop strings."""

import codecs

from lwt_engine.messages import Score, Update
from lwt_server.job import Delta, Prompt, ScoredToken
from lwt_server.stops import StopScanner
from lwt_server.vocabulary import Vocabulary


class _Cursor:
    """Decodes bytes as they come, and counts the characters."""

    def __init__(self) -> None:
        self.offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def advance(self, data: bytes, final: bool = False) -> str:
        text = self._decoder.decode(data, final)
        self.offset += len(text)
        return text


class Choice:
    def __init__(self, index: int, prompt: Prompt, vocabulary: Vocabulary) -> None:
        self.generated = 0
        self._index, self._prompt, self._vocabulary = index, prompt, vocabulary
        self._prompt_tokens_scored = 0
        self._in_prompt, self._in_reply = _Cursor(), _Cursor()
        self._unsent_echo = self._in_reply.advance(prompt.echo)
        self._scanner = StopScanner(prompt.stops)

    def take(self, update: Update) -> Delta:
        scored = self._score_prompt(update.prompt_scores) if self._prompt.scored else []
        data = b""
        if update.token is not None:
            self.generated += 1
            data = self._vocabulary.reply_bytes[update.token]
            if update.score is not None:
                scored.append(ScoredToken(update.token, self._in_reply.offset, update.score))
        piece = self._in_reply.advance(data, final=update.finish is not None)
        text, stopped = self._scanner.feed(piece, self.generated > self._prompt.sampling.min_tokens)
        if update.finish:
            text += self._scanner.flush()
        text, self._unsent_echo = self._unsent_echo + text, ""
        return Delta(self._index, text, scored, "stop" if stopped else update.finish)

    def _score_prompt(self, scores: list[Score]) -> list[ScoredToken]:
        unpredicted: list[Score | None] = [] if self._prompt_tokens_scored else [None]
        scored = []
        for score in unpredicted + scores:
            token = self._prompt.tokens[self._prompt_tokens_scored]
            scored.append(ScoredToken(token, self._in_prompt.offset, score))
            self._in_prompt.advance(self._vocabulary.spellings[token])
            self._prompt_tokens_scored += 1
        return scored

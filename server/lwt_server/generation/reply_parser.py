"""Parts a reply into its reasoning, its answer and its calls, which come in that order."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lwt_server.generation.calls import read_calls
from lwt_server.generation.parameters import Schema
from lwt_server.text.messages import ToolCall
from lwt_server.text.reply_format import BARE_CALL, CallFormat, Markers

BLANKS = " \n"


@dataclass(frozen=True)
class ReplyRules:
    """What one request's reply may hold. Its grammar and its parser both follow these."""

    reasoning: Markers | None = None
    starts_in_reasoning: bool = False
    calls: CallFormat | None = None
    schemas: Mapping[str, Schema] = field(default_factory=dict)
    """Of the arguments of each function that may be called."""
    calls_after_text: bool = True
    """If not, the reply is calls or an answer, in which a marker is then plain text."""
    marker_tokens: Mapping[str, int] = field(default_factory=dict)
    """A marker that has a token is found only as that token, and any other as text."""


class Parts(NamedTuple):
    reasoning: str
    answer: str


class ReplyParser:
    def __init__(self, rules: ReplyRules) -> None:
        self.reasoning_tokens = 0
        self.answer_start: int | None = None
        """How many of the characters that it was fed come before the answer."""
        self._rules = rules
        self._markers = {token: text for text, token in rules.marker_tokens.items()}
        self._state: Literal["opening", "reasoning", "answer", "calls"] = "opening"
        if rules.starts_in_reasoning:
            self._state = "reasoning"
        self._has_reasoned = self._has_shown_reasoning = False
        self._characters = 0
        self._blanks = ""
        """Held back, since those before a call are the template's."""
        self._held = ""
        """It may be the start of a marker."""
        self._reasoning = self._answer = ""
        self._call_pieces: list[str] = []

    @property
    def is_outside_answer(self) -> bool:
        return self._state in ("reasoning", "calls")

    def feed(self, token: int | None, text: str, is_last: bool = False) -> Parts:
        """`text` is what the token adds to a reply: nothing, if it is special."""
        was_reasoning = self._state == "reasoning"
        if token is not None and (marker := self._markers.get(token)):
            self._read(before := text.removesuffix(marker))
            self._read_marker(marker, text[len(before) :])
        else:
            self._read(text)
        if token is not None and (was_reasoning or self._state == "reasoning"):
            self.reasoning_tokens += 1
        if is_last:
            self._release_held()
            if self._state == "opening":
                self._begin_answer(0)
            self._answer += self._blanks
        parts = Parts(self._reasoning, self._answer)
        self._reasoning = self._answer = ""
        return parts

    def calls(self) -> tuple[ToolCall, ...]:
        """Those that are whole, once the reply has ended."""
        if self._rules.calls is None:
            return ()
        text = "".join(self._call_pieces)
        return tuple(read_calls(text, self._rules.calls, self._rules.schemas))

    def _awaited(self) -> list[str]:
        reasoning, calls = self._rules.reasoning, self._rules.calls
        opens_call = [calls.markers.start] if calls and calls != BARE_CALL else []
        if self._state == "opening":
            return opens_call + ([reasoning.start] if reasoning and not self._has_reasoned else [])
        if self._state == "reasoning" and reasoning:
            return [reasoning.end]
        return opens_call if self._state == "answer" and self._rules.calls_after_text else []

    def _read_marker(self, marker: str, spelled: str) -> None:
        self._release_held()
        if marker in self._awaited():
            self._characters += len(spelled)
            self._pass(marker)
        else:
            self._read(marker if self._state == "calls" else spelled)

    def _read(self, text: str) -> None:
        self._characters += len(text)
        text, self._held = self._held + text, ""
        while text:
            sought = [each for each in self._awaited() if each not in self._rules.marker_tokens]
            step = self._open if self._state == "opening" else self._go_on
            text = step(text, sought)

    def _open(self, text: str, sought: list[str]) -> str:
        """Like `_go_on`, it returns what is left for the next state."""
        rest = text.lstrip(BLANKS)
        self._blanks += text[: len(text) - len(rest)]
        for marker in sought:
            if rest.startswith(marker):
                self._pass(marker)
                return rest.removeprefix(marker)
        if not rest or any(marker.startswith(rest) for marker in sought):
            self._held = rest
            return ""
        self._begin_answer(len(rest))
        return rest

    def _go_on(self, text: str, sought: list[str]) -> str:
        for marker in sought:
            before, found, after = text.partition(marker)
            if found:
                self._put(before)
                self._pass(marker)
                return after
            # A marker's first character comes only once in it.
            if (start := text.rfind(marker[0])) >= 0 and marker.startswith(text[start:]):
                text, self._held = text[:start], text[start:]
        self._put(text)
        return ""

    def _pass(self, marker: str) -> None:
        self._blanks = ""
        if self._state == "reasoning":
            self._state, self._has_reasoned = "opening", True
        elif self._rules.reasoning and marker == self._rules.reasoning.start:
            self._state = "reasoning"
        else:
            self._state = "calls"

    def _begin_answer(self, unread: int) -> None:
        if self._rules.calls == BARE_CALL:
            self._state, self._blanks = "calls", ""
            return
        if self._has_reasoned:
            self._blanks = self._blanks.lstrip("\n")
        self._state, self.answer_start = "answer", self._characters - unread - len(self._blanks)

    def _release_held(self) -> None:
        held, self._held = self._held, ""
        if held and self._state == "opening":
            self._begin_answer(len(held))
        self._put(held)

    def _put(self, text: str) -> None:
        if self._state == "calls":
            self._call_pieces.append(text)
        elif self._state == "reasoning":
            self._reasoning += text if self._has_shown_reasoning else text.lstrip("\n")
            self._has_shown_reasoning |= bool(self._reasoning)
        elif shown := text.rstrip(BLANKS) if self._awaited() else text:
            self._answer += self._blanks + shown
            self._blanks = text[len(shown) :]
        else:
            self._blanks += text

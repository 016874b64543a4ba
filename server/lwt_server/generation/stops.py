"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from lwt_server.text.vocabulary import Vocabulary

# Lone surrogates, which neither a stop string nor decoded text can hold.
_FIRST_MARK = 0xD800


class MarkedStops(NamedTuple):
    """A special token adds no text, so one that a stop string names is scanned as a mark."""

    stops: list[str]
    marks: dict[int, str]
    """By token."""

    def unmarked(self, text: str) -> str:
        for mark in self.marks.values():
            text = text.replace(mark, "")
        return text


@lru_cache(maxsize=4)  # the choices of one request have the same stops
def mark_special_tokens(stops: tuple[str, ...], vocabulary: Vocabulary) -> MarkedStops:
    marks: dict[int, str] = {}

    def mark(token: int) -> str:
        return marks.setdefault(token, chr(_FIRST_MARK + len(marks)))

    marked = [vocabulary.replace_special_tokens(stop, mark) for stop in stops]
    # A model may also spell one out in ordinary tokens.
    return MarkedStops(list(dict.fromkeys([*stops, *marked])), marks)


class StopScanner:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._held = ""

    def feed(self, piece: str, armed: bool = True) -> tuple[str, bool]:
        """Return the text that is now safe to show, and whether a stop string ended it.

        A stop string that is completed while not `armed` is ordinary text.
        """
        text, seen = self._held + piece, len(self._held)
        if self._initials.isdisjoint(text):
            return text, False
        if armed:
            starts = (text.find(stop, max(0, seen - len(stop) + 1)) for stop in self._stops)
            if (first := min((start for start in starts if start >= 0), default=None)) is not None:
                self._held = ""
                return text[:first], True
        cut = next((i for i in range(len(text)) if self._could_begin(text[i:])), len(text))
        self._held = text[cut:]
        return text[:cut], False

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _could_begin(self, tail: str) -> bool:
        return tail[0] in self._initials and any(
            stop.startswith(tail) and stop != tail for stop in self._stops
        )

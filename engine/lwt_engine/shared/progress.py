"""Says how far a long job has got, on standard error."""

import sys
import time

QUIET_SECONDS = 3.0
"""A job that ends sooner prints nothing. It is also the time between a log's lines."""
_TERMINAL_SECONDS = 0.1


class Progress:
    """One line that is rewritten in a terminal, and a line now and then in a log."""

    def __init__(self, label: str, total: int) -> None:
        self._label, self._total, self._done = label, total, 0
        self._in_terminal = sys.stderr.isatty()
        self._due = time.monotonic() + QUIET_SECONDS
        self._has_printed = False

    def advance(self, amount: int) -> None:
        self._done += amount
        is_finished = self._done >= self._total
        if time.monotonic() < self._due and not (is_finished and self._has_printed):
            return
        end = "\r" if self._in_terminal and not is_finished else "\n"
        print(f"{self._label}: {100 * self._done // self._total}%", end=end, file=sys.stderr)
        self._due = time.monotonic() + (_TERMINAL_SECONDS if self._in_terminal else QUIET_SECONDS)
        self._has_printed = True

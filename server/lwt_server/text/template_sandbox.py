"""Renders chat templates, which are other people's code, in a process that can be lost.

Jinja's sandbox keeps a template from the system, but bounds neither its time nor its memory.
"""

import contextlib
import json
import resource
import signal
import subprocess
import sys
import threading
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_SECONDS = 3.0
"""Of processor time, so that a busy machine fails no template."""
_MAX_MEMORY = 1 << 30
_MAX_CHARACTERS = 1 << 25


class RenderError(Exception):
    """The template refused, failed or ran away."""


class Sandbox:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def render(self, source: str, variables: dict[str, Any]) -> str:
        with self._lock:
            answer = self._exchange(json.dumps([source, variables, MAX_SECONDS]).encode() + b"\n")
        text, failure = json.loads(answer)
        if failure is not None:
            raise RenderError(failure)
        return str(text)

    def _exchange(self, request: bytes) -> bytes:
        if self._process is None or self._process.poll() is not None:
            # It ends when its input does. Ctrl-C is for the server.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        assert self._process.stdin
        assert self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(request)
            self._process.stdin.flush()
        answer: bytes = self._process.stdout.readline()
        if not answer.endswith(b"\n"):
            self._process.communicate()
            raise RenderError(f"it did not finish in {MAX_SECONDS:g} seconds")
        return answer


class _GenerationTag(Extension):
    """`{% generation %}` marks replies for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@lru_cache
def _compile(source: str) -> Template:
    """With all that `transformers` gives a template."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment.from_string(source)


def _answer(source: str, variables: dict[str, Any], seconds: float) -> tuple[str, str | None]:
    # Its signal ends the process, even inside one long multiplication.
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        text = _compile(source).render(variables)
        # A lone surrogate could not be tokenized.
        text = text.encode(errors="replace").decode()
    except Exception as error:  # a template can raise anything
        return "", str(error) or repr(error)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    if not 0 < len(text) <= _MAX_CHARACTERS:
        return "", "its text is too long" if text else "it makes no text of them"
    return text, None


if __name__ == "__main__":
    # A lower limit may be in force already.
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY, _MAX_MEMORY))
    for line in sys.stdin:
        print(json.dumps(_answer(*json.loads(line))), flush=True)

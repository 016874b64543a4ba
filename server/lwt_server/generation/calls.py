"""Reads tool calls in each syntax. It follows their structure, so a value may quote any marker."""

import contextlib
import json
import re
import uuid
from collections.abc import Iterator, Mapping
from functools import cache

from lwt_server.generation.parameters import (
    PYTHON_CONSTANTS,
    Schema,
    Value,
    kind_of,
    properties_of,
    value_of,
)
from lwt_server.text.messages import ToolCall
from lwt_server.text.reply_format import CallFormat

_XML_TEXT = r"\n((?s:.*?)\n)??<\/parameter>\n"
# The grammar has it too, so it keeps to what both kinds of regex share.
SINGLE_QUOTED = r"'([^'\\]|\\(?s:.))*'"

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "'": "'", '"': '"', "\\": "\\"}
# Values are passed on as they were written, so only their kind is wanted of a number.
_decoder = json.JSONDecoder(parse_int=float, parse_constant=int)


def read_calls(text: str, format: CallFormat, schemas: Mapping[str, Schema]) -> list[ToolCall]:
    """The whole ones, up to the first that is not. `text` follows the first opening marker."""
    reader = _Reader(format.markers.start + text, schemas)
    read = {"xml": reader.xml, "json": reader.json, "python": reader.python}[format.syntax]
    calls: list[ToolCall] = []
    with contextlib.suppress(ValueError, RecursionError):
        while True:
            reader.expect(rf"\s*{re.escape(format.markers.start)}\s*")
            block = list(read())
            reader.expect(rf"\s*{re.escape(format.markers.end)}")
            calls += [ToolCall(f"call_{uuid.uuid4().hex[:24]}", *call) for call in block]
    return calls


class _Reader:
    """Each syntax yields names with their arguments, and raises `ValueError` where it breaks."""

    def __init__(self, text: str, schemas: Mapping[str, Schema]) -> None:
        self._text, self._place, self._schemas = text, 0, schemas
        self._value_of = cache(self._look_up)

    def expect(self, pattern: str) -> re.Match[str]:
        if found := self._take(pattern):
            return found
        raise ValueError(pattern)

    def json(self) -> Iterator[tuple[str, str]]:
        name = self._name(r'\{"name": "([^"]+)", "arguments": (?=\{)')
        arguments = self._json_value()
        self.expect(r"\}")
        yield name, arguments

    def xml(self) -> Iterator[tuple[str, str]]:
        name, arguments = self._name(r"<function=([^>]+)>\n"), {}
        while key := self._take(r"<parameter=([^\n]*)>(?=\n)"):
            text = (self.expect(_XML_TEXT)[1] or "").removesuffix("\n")
            arguments[key[1]] = _typed(text, self._value_of(name, key[1]))
        self.expect("</function>")
        yield name, _as_object(arguments)

    def python(self) -> Iterator[tuple[str, str]]:
        self.expect(r"\[")
        while not self._take(r"\]"):
            name, arguments = self._name(r"(?:, )?([^(]+)\("), {}
            while not self._take(r"\)"):
                key = self.expect(r"(?:, )?([^=]*)=")[1]
                arguments[key] = self._python_value()
            yield name, _as_object(arguments)

    def _take(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(pattern).match(self._text, self._place):
            self._place = found.end()
        return found

    def _name(self, pattern: str) -> str:
        if (name := self.expect(pattern)[1]) not in self._schemas:
            raise ValueError(name)
        return name

    def _json_value(self) -> str:
        start, (_, self._place) = self._place, _decoder.raw_decode(self._text, self._place)
        return self._text[start : self._place]

    def _python_value(self) -> str:
        if quoted := self._take(SINGLE_QUOTED):
            inner = quoted[0][1:-1]
            return _quoted(re.sub(r"\\(.)", lambda pair: _ESCAPES.get(pair[1], pair[0]), inner))
        if constant := self._take("|".join(PYTHON_CONSTANTS)):
            return PYTHON_CONSTANTS[constant[0]]
        return self._json_value()

    def _look_up(self, name: str, key: str) -> Value:
        schema = self._schemas[name]
        return value_of(properties_of(schema).get(key, schema.get("additionalProperties")), schema)


def _typed(text: str, value: Value) -> str:
    """As JSON. Only the schema tells 1 from "1"."""
    if text in value.texts:
        return _quoted(text)
    if text in value.constants:
        return PYTHON_CONSTANTS[text]
    with contextlib.suppress(ValueError, RecursionError):
        kind = kind_of(_decoder.decode(text))
        if not value.is_free_text or kind in value.kinds - {"string"}:
            return text
    return _quoted(text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _as_object(arguments: dict[str, str]) -> str:
    return "{" + ", ".join(f"{_quoted(key)}: {value}" for key, value in arguments.items()) + "}"

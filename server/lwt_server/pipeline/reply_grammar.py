"""A Lark grammar for a whole reply: free reasoning, and then an answer, calls or both."""

import json
import re
from collections.abc import Collection

from lwt_server import limits
from lwt_server.errors import ApiError
from lwt_server.generation.calls import SINGLE_QUOTED
from lwt_server.generation.parameters import Schema, properties_of, required_in, value_of
from lwt_server.generation.reply_parser import ReplyRules
from lwt_server.pipeline.grammar import JSON_OPTIONS, check_cost
from lwt_server.text.reply_format import BARE_CALL, THINK, Markers

# A lazy rule ends at its first match, as the parser does.
_COMMON = rf"""
TEXT: /(?s:.+)/
BLANK: /[ \n]{{1,2}}/
KEY: /[A-Za-z0-9_-]+/
xml_plain[lazy]: /\n((?s:.*)\n)?<\/parameter>\n/
XML_START: /\n(?s:.*)/
xml_rest[lazy]: /(?s:.*)\n<\/parameter>\n/
SINGLE_QUOTED: /{SINGLE_QUOTED}/
"""
# Tools are written for servers that enforce nothing, so a keyword that cannot be is passed over.
_LENIENT = JSON_OPTIONS | {"lenient": True, "coerce_one_of": True}
_XML_KEY, _PYTHON_KEY = re.compile(r"[^\n]*"), re.compile(r"(?!, |\))[^=]*")


def reply_grammar(
    rules: ReplyRules,
    answer: str | None,
    must_call: bool = False,
    is_parallel: bool = True,
    strict: Collection[str] = (),
) -> str:
    """`answer` is the grammar of a constraint, and `strict` names functions."""
    lark = _Lark(rules, strict)
    try:
        text = lark.of_reply(answer is not None, must_call, is_parallel)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"Invalid 'tools': {error}", "tools") from None
    grammars = [{"name": "reply", "lark_grammar": text}]
    if answer is not None:
        (inner,) = json.loads(answer)["grammars"]
        grammars.append(inner | {"name": "answer"})
    return json.dumps({"grammars": grammars})


class _Lark:
    def __init__(self, rules: ReplyRules, strict: Collection[str]) -> None:
        self._rules, self._strict = rules, strict
        self._lines: list[str] = []
        self._size = 0

    def of_reply(self, has_constraint: bool, must_call: bool, is_parallel: bool) -> str:
        rules = self._rules
        choices = [] if must_call else ["@answer" if has_constraint else "TEXT?"]
        if rules.calls:
            check_cost({"tools": list(rules.schemas.values())}, limits.MAX_TOOL_SCHEMA_BYTES)
            start = rules.calls.markers.start
            opening = self._text_until(start) if rules.calls_after_text else self._marker(start)
            choices.append(f"{opening} {self._calls(is_parallel)}")
        reply = rest = self._rule(" | ".join(choices))
        if rules.reasoning:
            gap = "" if rules.calls_after_text and rules.calls else "BLANK?"
            reply = f"{self._text_until(rules.reasoning.end)} {gap} {rest}"
            if not rules.starts_in_reasoning:
                reply = f"{self._opening(rules.reasoning.start, not gap)} {reply} | {rest}"
        return "\n".join([f"start: {reply}", *self._lines, _COMMON])

    def _rule(self, body: str, attributes: str = "") -> str:
        self._size += len(body)
        if self._size > limits.MAX_TOOL_GRAMMAR_BYTES:
            raise ValueError("Their schemas would be too slow to enforce.")
        name = f"rule_{len(self._lines)}"
        self._lines.append(f"{name}{attributes}: {body}")
        return name

    def _marker(self, marker: str) -> str:
        token = self._rules.marker_tokens.get(marker)
        return _literal(marker) if token is None else f"<[{token}]>"

    def _text_until(self, marker: str) -> str:
        if marker in self._rules.marker_tokens:
            return f"TEXT? {self._marker(marker)}"
        return self._rule(f"TEXT? {_literal(marker)}", "[lazy]")

    def _opening(self, marker: str, after_blanks: bool) -> str:
        """Lazy, or free text would run on over it."""
        blanks = r"/[ \n]+/?" if after_blanks else ""
        if marker in self._rules.marker_tokens:
            return f"{blanks} {self._marker(marker)}"
        return self._rule(f"{blanks} {_literal(marker)}", "[lazy]")

    def _calls(self, is_parallel: bool) -> str:
        """From after the first opening marker."""
        format = self._rules.calls
        assert format
        of_function = {"xml": self._xml, "json": self._json, "python": self._python}[format.syntax]
        call = self._rule(" | ".join(of_function(*named) for named in self._rules.schemas.items()))
        start, end = map(self._marker, format.markers)
        if format == BARE_CALL:
            return call
        if format.syntax == "python":
            return (
                f'"[" {call} (", " {call})* "]" {end}' if is_parallel else f'"[" {call} "]" {end}'
            )
        if format.syntax == "xml":
            self._lines.append(f"xml_text: {self._xml_text(format.markers)}")
        block = self._rule(rf'"\n" {call} "\n" {end} "\n"?')
        return f"{block} ({start} {block})*" if is_parallel else block

    def _xml_text(self, markers: Markers) -> str:
        """A value may quote a marker as its token, which no pattern of text matches."""
        tokens = [each for each in (*markers, *THINK) if each in self._rules.marker_tokens]
        if not tokens:
            return "xml_plain"
        quoted = self._rule(" | ".join(map(self._marker, tokens)))
        return f"xml_plain | XML_START {quoted} (TEXT? {quoted})* xml_rest"

    def _json(self, name: str, schema: Schema) -> str:
        head = _literal(f'{{"name": "{name}", "arguments": ')
        return f'{head} {self._json_value(name, schema)} "}}"'

    def _xml(self, name: str, schema: Schema) -> str:
        parameters = {}
        for key, described in _properties(schema, _XML_KEY).items():
            value, head = value_of(described, schema), _literal(f"<parameter={key}>")
            if value.is_free_text:
                parameters[key] = f"{head} xml_text"
                continue
            bare = [text for text in value.texts if "</parameter>\n" not in f"{text}\n"]
            choices = [_literal(f"{text}\n") for text in (*bare, *value.constants)]
            if not value.texts or value.kinds != {"string"} or len(bare) < len(value.texts):
                choices.append(rf'{self._json_value(name, _inside(described, schema))} "\n"')
            parameters[key] = rf'{head} "\n" ({" | ".join(choices)}) "</parameter>\n"'
        listed = self._in_order(parameters, schema, "", '"<parameter=" KEY ">" xml_text')
        head = _literal(f"<function={name}>\n")
        return f'{head} {listed} "</function>"'

    def _python(self, name: str, schema: Schema) -> str:
        parameters = {}
        for key, described in _properties(schema, _PYTHON_KEY).items():
            value = value_of(described, schema)
            plain = [f"'{text}'" for text in value.texts if not {"'", "\\"} & set(text)]
            choices = [*map(_literal, [*plain, *value.constants])]
            choices += ["SINGLE_QUOTED"] if value.is_free_text else []
            choices.append(self._json_value(name, _inside(described, schema)))
            parameters[key] = f"{_literal(f'{key}=')} ({' | '.join(choices)})"
        any_value = f'SINGLE_QUOTED | "True" | "False" | "None" | {self._json_value(name, {})}'
        listed = self._in_order(parameters, schema, '", "', f'KEY "=" ({any_value})')
        return f'{_literal(f"{name}(")} {listed} ")"'

    def _in_order(
        self, parameters: dict[str, str], schema: Schema, separator: str, unlisted: str
    ) -> str:
        """As JSON has them: in the schema's order, without any that are optional and left out."""
        if not parameters and schema.get("additionalProperties") is not False:
            return f"({unlisted} ({separator} {unlisted})*)?"
        # What can come from here on, as the first parameter and after another.
        as_first = as_later = '""'
        required = set(required_in(schema))
        for key, body in reversed(parameters.items()):
            own = self._rule(body)
            if key in required:
                as_first = self._rule(f"{own} {as_later}")
                as_later = self._rule(f"{separator} {as_first}")
            else:
                as_first = self._rule(f"{own} {as_later} | {as_first}")
                as_later = self._rule(f"({separator} {own})? {as_later}")
        return as_first

    def _json_value(self, name: str, schema: Schema) -> str:
        options = JSON_OPTIONS if name in self._strict else _LENIENT
        return self._rule(f"%json {json.dumps(schema | {'x-guidance': options})}")


def _properties(schema: Schema, key_pattern: re.Pattern[str]) -> dict[str, object]:
    properties = properties_of(schema)
    if not all(map(key_pattern.fullmatch, properties)):
        raise ValueError("This model's calls cannot spell the name of one of the parameters.")
    return {key: described for key, described in properties.items() if described is not False}


def _inside(described: object, root: Schema) -> Schema:
    """A property's schema on its own, with all that its references can point to."""
    if not isinstance(described, dict):
        return {}
    if '"$ref": "#' not in json.dumps(described):
        return described
    both = json.dumps(described | {"$defs": {"root": root}})
    moved: Schema = json.loads(both.replace('"$ref": "#', '"$ref": "#/$defs/root'))
    return moved


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)

"""Constraints as llguidance grammars. The engine compiles them."""

import json
import math
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from llguidance import LLMatcher

from lwt_server import limits
from lwt_server.errors import ApiError
from lwt_server.schema.constraints import Constraint

# Free white space is where a small model gets stuck, and a lenient grammar would not enforce all.
JSON_OPTIONS: Any = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "coerce_one_of": False,
    "lenient": False,
}
_NOTES = "title", "description", "$comment"


def grammar_for(constraint: Constraint) -> str:
    param, rule = constraint
    try:
        text = _as_json(rule, limits.MAX_SCHEMA_BYTES)
        if isinstance(rule, str):
            _check(len(rule), limits.MAX_PATTERN_CHARACTERS, "characters")
            return LLMatcher.grammar_from_regex(rule)
        if isinstance(rule, list):
            _check(max(map(len, rule)), limits.MAX_LITERAL_CHARACTERS, "characters in one choice")
            choices = (json.dumps(choice, ensure_ascii=False) for choice in rule)
            lark = "start: CHOICE\nCHOICE: " + " | ".join(choices)
            return json.dumps({"grammars": [{"lark_grammar": lark}]})
        _check_counts(rule)
        return LLMatcher.grammar_from_json_schema(text, overrides=JSON_OPTIONS)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"Invalid '{param}': {error}", param) from None


def check_cost(schema: dict[str, Any], max_bytes: int) -> None:
    _as_json(schema, max_bytes)
    _check_counts(schema)


def _as_json(rule: object, max_bytes: int) -> str:
    text = json.dumps(rule, allow_nan=False, separators=(",", ":"))
    if len(text) > max_bytes:
        raise ValueError(f"It exceeds {max_bytes >> 10} KiB.")
    return text


def _check_counts(schema: dict[str, Any]) -> None:
    """Of what llguidance does not bound itself. Schemas can be combined, so most counts add up."""
    properties = patterns = pattern_characters = 0
    modulus = 1
    for key, value in _entries(schema):
        match key, value:
            case ("properties", dict()) | ("required", list()):
                _check(len(value), limits.MAX_OBJECT_PROPERTIES, "properties in one object")
                properties += len(value)
            case "patternProperties", dict():
                patterns += len(value)
                pattern_characters += sum(map(len, value))
            case "pattern", str():
                pattern_characters += len(value)
            case "anyOf" | "oneOf" | "prefixItems", list():
                _check(len(value), limits.MAX_SCHEMA_BRANCHES, f"entries in one {key}")
            case "minItems" | "minProperties", int() | float():
                _check(value, limits.MAX_REQUIRED_ITEMS, f"for {key}")
            case "multipleOf", int() | float() if value > 0:
                digits = f"{Decimal(str(value)).normalize():f}".replace(".", "")
                modulus = math.lcm(modulus, int(digits))
                # The compiler has a state for each remainder, but for powers of ten.
                if str(modulus).rstrip("0") != "1":
                    _check(modulus, limits.MAX_MODULUS, "as the common multiple of multipleOf")
            case _, str() if key not in _NOTES:
                _check(len(value), limits.MAX_LITERAL_CHARACTERS, "characters in one string")
        _check(len(key), limits.MAX_LITERAL_CHARACTERS, "characters in one name")
    _check(properties, limits.MAX_SCHEMA_PROPERTIES, "entries of properties and required in all")
    _check(patterns, limits.MAX_PATTERN_PROPERTIES, "patternProperties")
    _check(pattern_characters, limits.MAX_PATTERN_CHARACTERS, "characters of patterns")


def _entries(schema: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """At every depth, since a reference can point anywhere. A list's items have no key."""
    pending: list[tuple[str, Any]] = list(schema.items())
    while pending:
        yield (entry := pending.pop())
        if isinstance(value := entry[1], dict):
            pending += value.items()
        elif isinstance(value, list):
            pending += [("", item) for item in value]


def _check(count: float, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"It has more than {limit:,} {what}, which would be too slow to enforce.")
